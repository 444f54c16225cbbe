"""Reads label tables as 0.3 did: the first column with a known name wins, and labels are literal.

A table that 0.3 rejected began no run, so its checks are not repeated here.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from keras_mcvsvm.data.directory_scan import scan_directory
from keras_mcvsvm.data.image_loader import FilesBySplit
from keras_mcvsvm.data.readers.table import Column, read_table
from keras_mcvsvm.data.split_detection import UNLABELLED, detect_split_name

# Column name patterns in order of precedence.
_FILE_NAMES = (
    r"((image|img|photo|file)+(path|name|file)|path|fname)s?",
    r"(image|img|photo|file)s?",
    r"(image|img|photo)?id(code)?",
    r"name",
)
_LABEL_NAMES = (
    r"(label|class|category)name",
    r"label|class|category|target",
    r"labels|classes|categories|tags",
    r"(label|class|category)id|breed|species|diagnosis",
)
_SPLIT_NAMES = (r"split|set|subset|dataset|usage|partition",)


def read_legacy_tables(paths: Sequence[Path]) -> FilesBySplit:
    files: dict[str, set[tuple[Path, str]]] = defaultdict(set)
    for path in paths:
        files_by_name = defaultdict(list)
        for file in scan_directory(path.parent).list_files():
            for name in {file.name, file.stem}:
                files_by_name[unicodedata.normalize("NFC", name)].append(file)
        for cell, label, split_cell in _iter_rows(path):
            default = path.parent.name if len(paths) > 1 else "train"
            split = detect_split_name(split_cell or default)
            if label and split and split != UNLABELLED:
                files[split].add((_resolve_file(path, cell, split, files_by_name), label))
    if "train" not in files:
        raise ValueError(f"{paths[0]} has changed since the unfinished work began.")
    return {split: [*sorted(labeled_files)] for split, labeled_files in files.items()}


def _find_column(columns: Sequence[Column], patterns: Sequence[str]) -> Column | None:
    return next((column for p in patterns for column in columns if column.has_name(p)), None)


def _iter_rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yields the file, the label and the split of each row."""

    def is_header(names: list[str]) -> bool:
        return bool(_find_column([Column(name, ()) for name in names], _FILE_NAMES))

    columns = table.columns if (table := read_table(path, [is_header])) else []
    file, split = _find_column(columns, _FILE_NAMES), _find_column(columns, _SPLIT_NAMES)
    others = [column for column in columns if column.name and column not in (file, split)]
    label = others[0] if len(others) == 1 else _find_column(columns, _LABEL_NAMES)
    for row, cell in enumerate(file.cells if file else ()):
        one_hot_names = (column.name for column in others if column.cells[row].startswith("1"))
        text = unicodedata.normalize("NFC", label.cells[row] if label else "".join(one_hot_names))
        yield cell, re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text), split.cells[row] if split else ""


def _resolve_file(table: Path, cell: str, split: str, files_by_name: dict[str, list[Path]]) -> Path:
    path = PurePosixPath(cell.replace("\\", "/"))
    if (literal_path := table.parent / path).is_file():
        return literal_path
    files, in_split = [], []
    for file in files_by_name.get(unicodedata.normalize("NFC", path.name), []):
        parents = file.relative_to(table.parent).parent.parts
        if all(a == b for a, b in zip(parents[::-1], path.parent.parts[::-1], strict=False)):
            files.append(file)
            if (detect_split_name(table.stem) or split) in map(detect_split_name, parents):
                in_split.append(file)
    return [*in_split, *files, literal_path][0]
