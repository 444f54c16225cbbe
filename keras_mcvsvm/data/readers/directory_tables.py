"""Finds the tables in a directory, and decides whether they or its subdirectories give labels."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.directory_scan import DirectoryTree
from keras_mcvsvm.data.readers import table_columns
from keras_mcvsvm.data.readers.file_resolver import FileResolver
from keras_mcvsvm.data.readers.group_columns import GroupCells, list_group_cells
from keras_mcvsvm.data.readers.group_paths import STORAGE_DIRECTORY
from keras_mcvsvm.data.readers.label_tables import LabelTable, list_table_samples
from keras_mcvsvm.data.readers.samples import Sample
from keras_mcvsvm.data.readers.split_lists import SplitAssignment
from keras_mcvsvm.data.readers.table import TABLE_SUFFIXES, Table, read_table
from keras_mcvsvm.data.split_detection import detect_split_name
from keras_mcvsvm.formatting import escape_text, format_names

_log = logging.getLogger(__name__)
_ROBOFLOW_TABLE = "_classes.csv"
_HUGGING_FACE_TABLES = ("metadata.csv", "metadata.jsonl")
_MIN_AGREEMENT = 0.8


class FoundTable(NamedTuple):
    table: Table
    resolver: FileResolver
    row_files: list[Path | None]


def find_tables(tree: DirectoryTree, options: LoadOptions) -> list[FoundTable]:
    """Returns the tables that list images of `tree`, each with a resolver for its cells."""
    tables, predicates = [], table_columns.list_header_predicates(options)
    for path, resolver in _iter_table_paths(tree):
        try:
            table = read_table(path, predicates)
        except ValueError as error:
            is_conventional = path.name in (_ROBOFLOW_TABLE, *_HUGGING_FACE_TABLES)
            if is_conventional or _names_columns(options) or not _has_class_directories(tree):
                raise
            _log.warning("Ignored a table: %s", escape_text(error))
            continue
        if table and any(files := table_columns.list_row_files(table, resolver, options)):
            tables.append(FoundTable(table, resolver, files))
        elif path.name == _ROBOFLOW_TABLE:
            raise ValueError(f"Expected {path} to have a header and a column of image files.")
    if _names_columns(options) and not tables:
        raise ValueError(f"A column was named, but no table in {tree.path} lists its images.")
    return tables


def select_label_tables(
    tree: DirectoryTree, tables: Sequence[FoundTable], options: LoadOptions
) -> list[LabelTable]:
    """Returns the tables that supply the labels, or none if the directories do."""
    if request := options.label_column:
        # Kaggle's `test.csv` lacks the column. If all tables do, selecting it raises an error.
        tables = [
            t for t in tables if table_columns.has_requested_labels(t.table, request)
        ] or tables
    elif _has_class_directories(tree):
        names = {found.table.path.name for found in tables if _overrides_directories(found)}
        tables = [found for found in tables if found.table.path.name in names]
    selected = [LabelTable.from_table(table, resolver, options) for table, resolver, _ in tables]
    labeled = [table for table in selected if "label" in table.columns]
    named = [t for t in labeled if table_columns.filter_label_columns(t.columns["label"])]
    # If none has labels, reading them raises an error that lists their columns.
    return named or labeled or selected


def list_samples(
    tree: DirectoryTree, tables: Sequence[LabelTable], options: LoadOptions
) -> list[Sample]:
    """Each of several tables defaults to the split that its name or its directory denotes."""
    paths = [table.table.path for table in tables]
    splits = [_detect_table_split(path.relative_to(tree.path)) for path in paths]
    if len(tables) == 1:
        splits = [None]
    elif "train" not in splits and None not in splits and not options.eval_preprocessing:
        splits = ["train" if split == "val" else split for split in splits]
    scopes = {(t.resolver.root, split or "train") for t, split in zip(tables, splits, strict=True)}
    labels = [table.columns.get("label", []) for table in tables]
    column_names = {columns[0].name.casefold() for columns in labels if len(columns) == 1}
    if len(scopes) < len(tables) or len(column_names) > 1:
        raise ValueError(
            f"Several tables could supply the labels: {format_names(paths)}. Pass one of those "
            "files instead of the directory."
        )
    roots = [table.resolver.root for table in tables]
    for directory in tree.walk():
        parts = directory.path.relative_to(tree.path).parts
        is_covered = any(directory.path.is_relative_to(root) for root in roots)
        is_held_out = set(map(detect_split_name, parts)) - {None, "train"}
        if parts and directory.files and not is_covered and not is_held_out:
            raise ValueError(
                f"{format_names(paths)} would supply the labels, but not those of the images in "
                f"{directory.path}. Add a table there, pass one table instead of the directory, or "
                "remove the tables to use the directory names as classes."
            )
    return list_table_samples(list(zip(tables, splits, strict=True)), options)


def check_tables_agree(tables: Sequence[FoundTable], samples: Sequence[Sample]) -> None:
    """Raises ValueError if a table gives many images other classes than their directories do.

    A few differences are expected in a table that is outdated, or that holds predictions.
    """
    classes = {sample.file: sample.names[0] for sample in samples}
    for found in tables:
        path, pairs = found.table.path, _pair_labels(found, classes)
        agreements = [[a.casefold() == b.casefold() for a, b in each] for each in pairs]
        is_close = any(sum(each) >= _MIN_AGREEMENT * len(each) for each in agreements)
        if pairs and not is_close and not any(map(table_columns.is_bijection, pairs)):
            raise ValueError(
                f"Both {path} and the directories ({format_names(sorted({*classes.values()}))}) "
                "could supply the labels. For the table, pass that file or --label-column. For "
                "the directories, pass --label-pattern '([^/]+)/[^/]+$'."
            )
        message = "The directories give the classes. To use %s, pass that file or --label-column."
        _log.info(message, escape_text(path))


def read_table_splits(tables: Sequence[FoundTable], options: LoadOptions) -> SplitAssignment:
    """Returns the splits from the split columns of tables that do not supply the labels."""
    assignment: SplitAssignment = []
    roles = [role for role in table_columns.ROLES if role.name != "label"]
    for table, resolver, _ in tables:
        label_table = LabelTable(
            table, resolver, table_columns.select_columns(table, resolver, options, roles)
        )
        if splits := label_table.list_splits(options):
            label_table.log_columns()
            assignment += [(label_table.resolve_file(i, s), s) for i, s in enumerate(splits)]
    return assignment


def read_table_groups(tables: Sequence[FoundTable], options: LoadOptions) -> dict[Path, GroupCells]:
    """Returns the group cells of each file, from tables that do not supply the labels."""
    return {
        file: cells
        for table, _, files in tables
        for file, cells in zip(files, list_group_cells(table, options), strict=True)
        if file and cells
    }


def _iter_table_paths(tree: DirectoryTree) -> Iterator[tuple[Path, FileResolver]]:
    for directory in tree.walk():
        resolver = FileResolver(directory.path, directory)
        for path in directory.documents:
            # Kaggle's sample submission has placeholder labels.
            if path.suffix.lower() in TABLE_SUFFIXES and "submission" not in path.name.lower():
                yield path, resolver


def _names_columns(options: LoadOptions) -> bool:
    names_split = (options.split_column or "none").lower() != "none"
    return bool(options.file_column or options.label_column or names_split)


def _pair_labels(found: FoundTable, classes: Mapping[Path, str]) -> list[list[tuple[str, str]]]:
    """Returns, for each label column, the class and the cell of every row with a known file."""
    actual = {row: classes[f] for row, f in enumerate(found.row_files) if f and f in classes}
    columns = table_columns.filter_label_columns(found.table.columns)
    return [[(name, column.cells[row]) for row, name in actual.items()] for column in columns]


def _overrides_directories(found: FoundTable) -> bool:
    """Whether by convention the table, not the directory names, gives the labels."""
    if found.table.path.name not in _HUGGING_FACE_TABLES:
        return found.table.path.name == _ROBOFLOW_TABLE
    parent_names = {file: file.parent.name for file in found.row_files if file}
    pairs = _pair_labels(found, parent_names)
    is_complete = parent_names.keys() >= set(found.resolver.tree.list_files())
    return bool(pairs) and is_complete and not any(map(table_columns.is_bijection, pairs))


def _has_class_directories(tree: DirectoryTree) -> bool:
    """Whether some sibling directories have names that could be those of classes."""
    for directory in tree.walk():
        names = [c.name for c in directory.children if not STORAGE_DIRECTORY.fullmatch(c.name)]
        splits = list(map(detect_split_name, names))
        are_splits = len(set(splits) - {None}) > 1
        if (splits.count(None) if are_splits else len(names)) > 1:
            return True
    return False


def _detect_table_split(path: Path) -> str | None:
    names = [path.stem, *reversed(path.parent.parts)]
    return next(filter(None, map(detect_split_name, names)), None)
