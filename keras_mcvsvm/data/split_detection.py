"""Classifies the directories of a tree as splits, classes and wrappers.

Structure takes precedence: a single subdirectory is a wrapper, and directories with the same class
subdirectories are splits. Names only identify each split. An ambiguous tree raises ValueError.
"""

import functools
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from keras_mcvsvm.data.directory_scan import DirectoryTree
from keras_mcvsvm.data.image_loader import FilesBySplit, LabeledFiles, collect_class_names
from keras_mcvsvm.formatting import escape_text, format_names

_log = logging.getLogger(__name__)
UNLABELLED = "unlabelled"
_SPLIT_PATTERNS = {
    "train": r"train(ing)?",
    "val": r"val|valid|validation|validate|dev",
    "test": r"test(ing)?|holdout",
    UNLABELLED: r"pred(ict(ions?)?)?|unlabell?ed",
}
_SUFFIX_PATTERN = r"set|data|dataset|images?|imgs?"
# With a number, these words identify what was photographed.
SUBJECT_WORDS = (
    "patient|lesion|subject|participant|person|individual|specimen|donor|study|case|slide|wafer"
)
OBJECT_WORDS = "obj|object|instance|clip|video|vid|seq|sequence|scene"
_OTHER_LABEL_SOURCES = (
    "If the labels are in a table, pass that file instead. If they are in the file names, pass "
    r"--label-pattern, such as '^(.+)[._]\d+\.' for cat.1.jpg and cat_1.jpg."
)


@functools.lru_cache(maxsize=4096)
def detect_split_name(name: str) -> str | None:
    """Returns the split that a word in `name` denotes, as in `seg_train`, `TestSet` or `valid`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [
        split
        for split, pattern in _SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"({pattern})({_SUFFIX_PATTERN})?", word) for word in words)
    ]
    return splits[0] if len(splits) == 1 else None


def match_split_name(name: str) -> str | None:
    """A strict `detect_split_name` that allows no other word: `bullet_train` is likely a class."""
    pattern = rf"({'|'.join(_SPLIT_PATTERNS.values())})[ _-]?({_SUFFIX_PATTERN})?"
    return detect_split_name(name) if re.fullmatch(pattern, name.lower()) else None


def detect_splits(
    root: DirectoryTree, min_classes: int = 2, has_groups: bool = False
) -> FilesBySplit:
    """Returns the labelled files of each split. A tree without splits is all `"train"`.

    With `has_groups`, the classes may share the names of their subdirectories.
    """
    top = _skip_wrappers(root)
    _check_no_nested_copy(top)
    if _has_splits_inside_classes(top):
        files = _list_splits_inside_classes(top)
    elif splits := _find_split_directories(top):
        files = _list_split_files(splits)
    else:
        _check_unambiguous_classes(top, has_groups or _has_group_directories(top))
        files = {"train": list_labeled_files(top)}
    if len(classes := collect_class_names(files["train"])) < min_classes:
        raise ValueError(
            f"Expected {root.path}, or train/ in it, to contain an image directory for each of two "
            f"or more classes. Received the classes: {format_names(classes) or 'none'}. "
            + _OTHER_LABEL_SOURCES
        )
    return files


def detect_file_splits(files: Sequence[Path]) -> list[str] | None:
    """Returns each file's split if the directories that separate `files` are named as splits."""
    parents = [file.parts[:-1] for file in files]
    levels = (set(names) for names in zip(*parents, strict=False))
    depth = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    splits = [detect_split_name("".join(parts[depth : depth + 1])) for parts in parents]
    is_split = "train" in splits and None not in splits and len(set(splits)) > 1
    return list(map(str, splits)) if is_split else None


def list_labeled_files(tree: DirectoryTree) -> LabeledFiles:
    """Labels each file with the name of the child of `tree` that contains it."""
    return [(file, child.name) for child in tree.children for file in child.list_files()]


def _skip_wrappers(tree: DirectoryTree) -> DirectoryTree:
    while len(tree.children) == 1 and tree.children[0].children:
        tree = tree.children[0]
    return tree


def _get_child_names(tree: DirectoryTree) -> set[str]:
    return {child.name.casefold() for child in tree.children}


def _find_class_parent(split: DirectoryTree, classes: set[str]) -> DirectoryTree | None:
    """Returns the directory in `split`, below any wrappers, that contains some of `classes`."""
    while not _get_child_names(split) & classes:
        if len(split.children) != 1:
            return None
        split = split.children[0]
    # A wrapper can have the name of one of its classes, as in `train/train/train`.
    inner = _skip_wrappers(split)
    return inner if len(_get_child_names(inner) & classes) > 1 else split


def _has_numbered_subdirectories(top: DirectoryTree, prefix: str = "") -> bool:
    pattern = re.compile(rf"{prefix}\d+", re.IGNORECASE)
    names = [_get_child_names(child) for child in top.children]
    return all(names) and all(pattern.fullmatch(name) for each in names for name in each)


def _has_group_directories(top: DirectoryTree) -> bool:
    """Whether the layout is `CLASS/patient7/`, or `CLASS/7/` with a file name prefix per class."""
    if _has_numbered_subdirectories(top, rf"({SUBJECT_WORDS}|{OBJECT_WORDS})[\W_]?"):
        return True
    if len(top.children) < 3 or not _has_numbered_subdirectories(top):
        return False
    words = [{re.split(r"[\d_-]", f.stem)[0] for f in child.list_files()} for child in top.children]
    return all(len(each) == 1 for each in words) and len(set().union(*words)) == len(words)


def _check_no_nested_copy(top: DirectoryTree) -> None:
    if _has_numbered_subdirectories(top):  # Both the classes and their objects may be numbered.
        return
    names = _get_child_names(top)
    for child in top.children:
        siblings = names - {child.name.casefold()}
        for inner in child.walk():
            if (
                len((inner_names := _get_child_names(inner)) & names) > 1
                and inner_names >= siblings
            ):
                raise ValueError(
                    f"{inner.path} contains the same directories as {top.path}: "
                    f"{format_names(sorted(siblings))}. If it is a duplicate, move it elsewhere. "
                    "If it is a split, move the other directories into train/."
                )


def _has_splits_inside_classes(top: DirectoryTree) -> bool:
    """Whether the layout is `CLASS/train/` beside `CLASS/test/`."""
    splits = [{match_split_name(inner.name) for inner in c.children} for c in top.children]
    are_classes = len(splits) > 1 and not all(detect_split_name(c.name) for c in top.children)
    return are_classes and all("train" in names and None not in names for names in splits)


def _list_splits_inside_classes(top: DirectoryTree) -> FilesBySplit:
    files: FilesBySplit = {}
    for child in top.children:
        for inner in child.children:
            if (split := str(detect_split_name(inner.name))) != UNLABELLED:
                files.setdefault(split, []).extend(
                    (file, child.name) for file in inner.list_files()
                )
    return files


def _find_split_directories(top: DirectoryTree) -> dict[str, DirectoryTree]:
    """Returns the parent of the class directories of each labelled split, or `{}` without any."""
    split_names = {child.name: detect_split_name(child.name) for child in top.children}
    primary_name = "train" if "train" in split_names.values() else "val"
    candidates = (child for child in top.children if split_names[child.name] == primary_name)
    primary = next((c for c in candidates if len(_skip_wrappers(c).children) > 1), None)
    if primary is None:
        return {}
    splits = {primary_name: _skip_wrappers(primary)}
    classes = _get_child_names(splits[primary_name])
    siblings = [child for child in top.children if child is not primary]
    parents = {child.name: _find_class_parent(child, classes) for child in siblings}
    if all(split_names[c.name] in (None, primary_name) and not parents[c.name] for c in siblings):
        if match_split_name(primary.name):
            raise _create_sibling_error(siblings[0], primary)
        return {}

    _check_no_nested_copy(splits[primary_name])
    for sibling in siblings:
        name, parent = split_names[sibling.name], parents[sibling.name]
        if not parent:
            message = "%s shares no class with %s/, so it is treated as unlabelled"
            _log.warning(message, escape_text(sibling.path), escape_text(primary.name))
        elif name is None or name == UNLABELLED or name in splits:
            raise _create_sibling_error(sibling, primary)
        else:
            _check_no_nested_copy(parent)
            splits[name] = parent
    if primary_name == "val":
        _log.warning("Found no training split, so training on %s", escape_text(primary.path))
        splits["train"] = splits.pop("val")
    return splits


def _create_sibling_error(sibling: DirectoryTree, split: DirectoryTree) -> ValueError:
    return ValueError(
        f"{sibling.path} contains images, but is a sibling of the split {split.name}/. Move it "
        "elsewhere, or name the splits train, val and test, with one directory for each."
    )


def _list_split_files(splits: dict[str, DirectoryTree]) -> FilesBySplit:
    """Maps `test/Cat` to the class `train/cat`, unless the training split has both spellings."""
    classes = {child.name for child in splits["train"].children}
    by_casefold = {name.casefold(): name for name in classes}
    return {
        name: [
            (file, c.name if c.name in classes else by_casefold.get(c.name.casefold(), c.name))
            for c in tree.children
            for file in c.list_files()
        ]
        for name, tree in splits.items()
    }


def _check_unambiguous_classes(top: DirectoryTree, has_groups: bool) -> None:
    """Raises ValueError if the directories that would become classes look like splits."""
    if len(top.children) < 2:
        return
    widest = max(top.children, key=lambda child: len(_skip_wrappers(child).children))
    names = _get_child_names(_skip_wrappers(widest))
    parents = [_find_class_parent(child, names) for child in top.children if child is not widest]
    similar = [p for p in parents if p and 2 * len(_get_child_names(p) & names) >= len(p.children)]
    subject = f"The directories in {top.path} ({format_names(c.name for c in top.children)})"
    if len(names) > 1 and 2 * len(similar) >= len(parents) and not has_groups:
        raise ValueError(
            f"{subject} share subdirectory names ({format_names(sorted(names))}), so they may be "
            "splits rather than classes. Name splits train, val and test. If they are classes, "
            "pass a table of file and label, or give their subdirectories distinct names. If those "
            "hold one object each, pass --group-pattern '(.*)/'."
        )
    detected = {detect_split_name(child.name) for child in top.children}
    matched = {match_split_name(child.name) for child in top.children}
    are_all_splits = len(detected) > 1 and None not in detected
    has_split_among_classes = len(top.children) > 2 and bool(matched & {"val", "test"})
    # Beside `test/` or `unlabelled/`, a nested directory may be a training split by another name.
    has_unnamed_split = len(names) > 1 and bool(matched - {None, "train"})
    if are_all_splits or has_split_among_classes or has_unnamed_split:
        raise ValueError(
            f"{subject} include some that are named like splits, but no training split with one "
            f"directory per class. Move the classes into train/. {_OTHER_LABEL_SOURCES}"
        )
