"""Lists the image files below a directory, excluding system files and command outputs."""

import dataclasses
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_mcvsvm import limits
from keras_mcvsvm.formatting import escape_text

_log = logging.getLogger(__name__)
_SYSTEM_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir")
# Every other file is treated as an image, so that an unsupported format is never dropped silently.
_NON_IMAGES = re.compile(
    r".*\.(7z|aae|cache|csv|db|docx|gz|h5|html?|ini|ipynb|jsonl?|keras|lnk|log|mat|md|mov|mp4"
    r"|np[yz]|ods|onnx|parquet|tflite|safetensors|pdf|pkl|pth?|py|rar|tar|tsv|txt|url|xlsx?|xml|xmp"
    r"|ya?ml|zip)"
    r"|icon\r|license|readme|_ds_store|events\.out\.tfevents\..*",
    re.IGNORECASE,
)
# These files mark an output directory, and list the names that the command wrote there.
_MANIFESTS = ("run.json", "search.json", "compare.json", "evaluation.json")
_OUTPUT_NAMES = re.compile(
    r"saved_model|trials|cells|damaged-\d+|(learning_curves|confusion_matrix|per_class_accuracy"
    r"|features|samples|weights|search_curves|search_best|comparison)\.png"
    r"|(splits|predictions|results|earlier_results.*)\.csv"
)
_IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(
    r"(annotation|label|mask|trimap|segmentation(class|object)?|ground[ _-]?truth)s?", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class DirectoryTree:
    """A directory that contains image files at some depth.

    Attributes:
        path: The directory.
        files: The image files directly in it.
        children: The subdirectories that contain image files.
        documents: The other files in it, and in its subdirectories without image files.
    """

    path: Path
    files: list[Path]
    children: list[DirectoryTree]
    documents: list[Path]

    @property
    def name(self) -> str:
        # macOS and Linux encode an accented name with different code points.
        text = os.fsencode(self.path.name).decode(errors="backslashreplace")
        return unicodedata.normalize("NFC", text)

    def walk(self) -> Iterator[DirectoryTree]:
        yield self
        for child in self.children:
            yield from child.walk()

    def list_files(self) -> list[Path]:
        """Returns the image files at any depth, in a deterministic order."""
        return [file for tree in self.walk() for file in tree.files]

    def drop_annotations(self) -> DirectoryTree:
        """Returns the tree without directories such as `masks/` that are siblings of `images/`."""
        children = self.children
        if any(_IMAGE_DIRECTORY.fullmatch(child.name) for child in children):
            children = [c for c in children if not _ANNOTATION_DIRECTORY.fullmatch(c.name)]
        return dataclasses.replace(self, children=[child.drop_annotations() for child in children])


def scan_directory(root: Path) -> DirectoryTree:
    return _scan_tree(root, [root.resolve()])


def _scan_tree(path: Path, ancestors: list[Path]) -> DirectoryTree:
    """`ancestors` contains the resolved paths from the root down to `path`, inclusive."""
    if len(ancestors) > limits.MAX_DIRECTORY_DEPTH:
        raise ValueError(
            f"{ancestors[0]} has directories more than {limits.MAX_DIRECTORY_DEPTH} deep."
        )
    with os.scandir(path) as iterator:
        entries = sorted((e for e in iterator if not e.name.startswith(".")), key=lambda e: e.name)
    manifests = [_read_manifest(path / e.name) for e in entries if e.name in _MANIFESTS]
    if manifests := [manifest for manifest in manifests if manifest is not None]:
        entries = [entry for entry in entries if not _is_output(entry, manifests)]
    names = [entry.name for entry in entries if not entry.is_dir()]
    files = [path / name for name in names if not _NON_IMAGES.fullmatch(name)]
    documents = [path / name for name in names if _NON_IMAGES.fullmatch(name)]
    children = []
    for entry in (e for e in entries if e.is_dir() and e.name not in _SYSTEM_DIRECTORIES):
        target = Path(entry).resolve() if entry.is_symlink() else ancestors[-1] / entry.name
        if entry.is_symlink() and _is_redundant_link(target, ancestors):
            _log.warning("Skipped %s, a symlink into the data", escape_text(entry.path))
        elif (tree := _scan_tree(path / entry.name, [*ancestors, target])).files or tree.children:
            children.append(tree)
        else:
            documents += tree.documents
    return DirectoryTree(path, files, children, documents)


def _read_manifest(file: Path) -> dict[str, Any] | None:
    """Returns None for a file of another program, and an empty manifest for a corrupt one."""
    with file.open("rb") as stream:
        if b'"keras_mcvsvm"' not in stream.read(200):
            return None
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        return {}


def _is_output(entry: os.DirEntry[str], manifests: list[dict[str, Any]]) -> bool:
    """Whether a command wrote `entry`. An output directory can also be a class directory."""
    if not entry.is_dir() and not any(each.get("shared_directory", True) for each in manifests):
        return True
    is_listed = any(entry.name in each.get("files", [entry.name]) for each in manifests)
    is_listed = is_listed or entry.name.startswith("damaged-")
    return is_listed and bool(_OUTPUT_NAMES.fullmatch(entry.name))


def _is_redundant_link(target: Path, ancestors: list[Path]) -> bool:
    """Whether following a symlink to `target` would list some images twice."""
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return True
    root = ancestors[0]
    is_inside = target.is_relative_to(root)
    return is_inside and not any(part.startswith(".") for part in target.relative_to(root).parts)
