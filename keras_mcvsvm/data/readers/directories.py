"""Reads a directory, whose labels are in its subdirectory names, its tables or its file names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from keras_mcvsvm.data import image_loader, split_detection
from keras_mcvsvm.data.dataset import LoadOptions, RawDataset
from keras_mcvsvm.data.directory_scan import DirectoryTree, scan_directory
from keras_mcvsvm.data.readers import directory_tables
from keras_mcvsvm.data.readers.directory_tables import FoundTable
from keras_mcvsvm.data.readers.group_sources import attach_file_groups
from keras_mcvsvm.data.readers.label_pattern import extract_labels
from keras_mcvsvm.data.readers.samples import Sample, collect_labeled_files
from keras_mcvsvm.data.readers.split_lists import read_split_lists
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.paths import compute_file_digest

_log = logging.getLogger(__name__)


def read_directory(root: Path, options: LoadOptions) -> RawDataset:
    full_tree = scan_directory(root)
    samples = _list_samples(full_tree.drop_annotations(), options)
    used = {sample.file for sample in samples}
    if unused := [file for file in full_tree.list_files() if file not in used]:
        example = escape_text(unused[0])
        _log.warning(
            "Skipped %d file(s) without a label or split, such as %s", len(unused), example
        )
    samples = _merge_identical_files(samples) if options.multi_label else samples
    raw = image_loader.load_image_splits(collect_labeled_files(samples, root, options), options)
    return attach_file_groups(raw, root, samples, options)


def _list_samples(tree: DirectoryTree, options: LoadOptions) -> list[Sample]:
    tables = directory_tables.find_tables(tree, options)
    if options.label_pattern:
        files = tree.list_files()
        splits = split_detection.detect_file_splits(files) or ["train"] * len(files)
        samples = [Sample(f, split, (), str(f)) for f, split in zip(files, splits, strict=True)]
        samples = extract_labels(samples, tree.path, options)
    elif label_tables := directory_tables.select_label_tables(tree, tables, options):
        return directory_tables.list_samples(tree, label_tables, options)
    else:
        samples = _list_class_samples(tree, options)
        directory_tables.check_tables_agree(tables, samples)
    if cells := directory_tables.read_table_groups(tables, options):
        samples = [sample._replace(group_cells=cells.get(sample.file, ())) for sample in samples]
    return _apply_listed_splits(tree, tables, samples, options)


def _list_class_samples(tree: DirectoryTree, options: LoadOptions) -> list[Sample]:
    if name := _find_single_class(tree, options.eval_class_names):
        return [Sample(file, "train", (name,), str(file)) for file in tree.list_files()]
    has_groups = bool(options.group_pattern or options.group_column) or callable(options.groups)
    files = split_detection.detect_splits(tree, 1 if options.eval_preprocessing else 2, has_groups)
    return [Sample(f, split, (str(label),), str(f)) for split in files for f, label in files[split]]


def _find_single_class(tree: DirectoryTree, class_names: Sequence[str]) -> str | None:
    """Returns the name of the only directory named as a class, if it contains all the images."""
    known = {name.casefold() for name in class_names}
    matches = [directory for directory in tree.walk() if directory.name.casefold() in known]
    is_single = len(matches) == 1 and matches[0].list_files() == tree.list_files()
    return matches[0].name if is_single else None


def _apply_listed_splits(
    tree: DirectoryTree, tables: Sequence[FoundTable], samples: list[Sample], options: LoadOptions
) -> list[Sample]:
    """Takes the splits from tables or lists of most images, unless the directories define them."""
    request = (options.split_column or "").lower()
    if request == "none" or (not request and any(sample.split != "train" for sample in samples)):
        return samples
    by_file = {sample.file: sample for sample in samples}
    assignment = directory_tables.read_table_splits(tables, options)
    if not request and 2 * len(by_file.keys() & dict(assignment)) <= len(by_file):
        assignment = read_split_lists(tree, by_file)
    if not assignment:
        return samples
    return sorted(by_file[f]._replace(split=split) for f, split in assignment if f in by_file)


def _merge_identical_files(samples: list[Sample]) -> list[Sample]:
    """Gives one file the labels of its copies, as an image may be in several class directories."""
    first_files: dict[tuple[str, str], Path] = {}
    return [
        s._replace(file=first_files.setdefault((s.split, compute_file_digest(s.file)), s.file))
        if s.file.is_file()
        else s
        for s in samples
    ]
