"""The registry of file readers, and the dispatch among arrays, files, directories and TFDS."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_mcvsvm.data import image_loader
from keras_mcvsvm.data.dataset import FILE_OPTIONS, LoadOptions, RawDataset
from keras_mcvsvm.data.directory_scan import scan_directory
from keras_mcvsvm.data.readers import archives, arrays, fer2013, label_tables, tf_data
from keras_mcvsvm.data.readers.directories import read_directory
from keras_mcvsvm.data.readers.group_sources import attach_file_groups, check_group_options
from keras_mcvsvm.data.readers.samples import collect_labeled_files
from keras_mcvsvm.formatting import format_names
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.validation import raise_invalid_argument

type Reader = Callable[[Path, LoadOptions], RawDataset]
_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")


def read_table(path: Path, options: LoadOptions) -> RawDataset:
    if fer2013.find_header(path):
        _check_no_label_options(options)
        return fer2013.read_fer2013(path, options)
    samples = label_tables.read_label_table(path, options)
    raw = image_loader.load_image_splits(collect_labeled_files(samples, path, options), options)
    return attach_file_groups(raw, path.parent, samples, options)


def read_zip(path: Path, options: LoadOptions) -> RawDataset:
    """Reads the archive as a directory. Its files are reported as `archive.zip/cat/1.jpg`."""
    with archives.extract_zip(path) as root:
        try:
            raw = _read_extracted_files(root, options)
        except ValueError as error:
            raise ValueError(str(error).replace(str(root), str(path))) from error
    for name, split in raw.splits.items():
        files = split.files and [file.replace(str(root), str(path), 1) for file in split.files]
        raw.splits[name] = dataclasses.replace(split, files=files)
    return raw


def _read_extracted_files(root: Path, options: LoadOptions) -> RawDataset:
    if (tree := scan_directory(root)).files or tree.children:
        return read_directory(root, options)
    files = [f for f in tree.documents if f.suffix.lower() in READERS.keys() - {".zip"}]
    if len(files) != 1:
        raise ValueError(
            f"Expected {root} to contain images, or one data file. Extract it, and pass the data "
            f"itself. Received: {format_names(f.name for f in tree.documents) or 'no files'}"
        )
    return read_source(files[0], options)


READERS: dict[str, Reader] = {
    ".npz": arrays.read_npz,
    ".mat": arrays.read_svhn,
    ".csv": read_table,
    ".tsv": read_table,
    ".jsonl": read_table,
    ".zip": read_zip,
}


def read_source(source: Any, options: LoadOptions) -> RawDataset:
    check_group_options(options)
    raw = _dispatch_source(source, options)
    if not isinstance(options.groups, bool) and not raw.group_source:
        expected = "a boolean unless the source has arrays or image files"
        raise_invalid_argument("groups", expected, type(options.groups))
    return raw


def _dispatch_source(source: Any, options: LoadOptions) -> RawDataset:
    path = locate_source(source) if isinstance(source, str | os.PathLike) else None
    if not path or (path.is_file() and READERS[path.suffix.lower()] not in (read_table, read_zip)):
        _check_no_label_options(options)
    if source is None:
        return arrays.read_digits()
    if tf_data.is_tf_source(source):
        return tf_data.read_tf_data(source, options)
    if isinstance(source, tuple | Mapping):
        return arrays.read_mapping(source, options)
    return get_reader(source)(options)


def get_reader(source: str | os.PathLike[str]) -> Callable[[LoadOptions], RawDataset]:
    """Returns the reader of `source` without reading it, or raises FileNotFoundError."""
    if path := locate_source(source):
        reader = read_directory if path.is_dir() else READERS[path.suffix.lower()]
        return functools.partial(reader, path)

    from keras_mcvsvm.data.readers import tfds

    return functools.partial(tfds.read_tfds, get_tfds_builder(source))


def locate_source(source: str | os.PathLike[str]) -> Path | None:
    """Returns the directory or file to read, or None if `source` can only be a TFDS name."""
    path = expand_path(source)
    if path.is_file() and path.suffix.lower() not in READERS:
        is_spreadsheet = path.suffix.lower() in (".xlsx", ".xls", ".ods")
        raise ValueError(
            f"Cannot read {path}: expected a directory, or {', '.join(READERS)}."
            + " Save the sheet as CSV in UTF-8." * is_spreadsheet
        )
    if path.is_dir() or path.is_file():
        return path
    has_parent = len(path.parts) > 1 and path.parent.is_dir()
    if has_parent or path.suffix.lower() in READERS or not _TFDS_NAME.fullmatch(str(source)):
        raise FileNotFoundError(f"There is no file or directory {path}.{_suggest_path(path)}")
    return None


def get_tfds_builder(source: str | os.PathLike[str]) -> Any:
    from keras_mcvsvm.data.readers import tfds

    if (builder := tfds.find_builder(os.fspath(source))) is None:
        raise FileNotFoundError(
            f"There is no file or directory {source}, and no such data set in "
            f"tensorflow-datasets.{_suggest_path(Path(source))}"
        )
    return builder


def _check_no_label_options(options: LoadOptions) -> None:
    for name in FILE_OPTIONS:
        if value := getattr(options, name):
            raise_invalid_argument(name, "unset unless the source is a table or image files", value)


def _suggest_path(path: Path) -> str:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    matches = difflib.get_close_matches(path.name, siblings, 1)
    return f" Did you mean {path.parent / matches[0]}?" if matches else ""
