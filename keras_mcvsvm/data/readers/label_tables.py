"""Reads tables that assign labels, and optionally a split, to each image file."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.readers import table_columns
from keras_mcvsvm.data.readers.file_resolver import FileResolver
from keras_mcvsvm.data.readers.group_columns import list_group_cells
from keras_mcvsvm.data.readers.label_lists import parse_label_cells
from keras_mcvsvm.data.readers.label_pattern import extract_labels
from keras_mcvsvm.data.readers.samples import Sample
from keras_mcvsvm.data.readers.table import Table, read_table
from keras_mcvsvm.data.readers.table_columns import Candidate, parse_boolean
from keras_mcvsvm.data.split_detection import UNLABELLED, detect_file_splits, detect_split_name
from keras_mcvsvm.formatting import escape_text, format_names

_log = logging.getLogger(__name__)
_NO_FILE = Path()  # For an unlabelled row that matches no single file.


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """A table, with the columns that were selected for each role."""

    table: Table
    resolver: FileResolver
    columns: dict[str, Candidate]

    @classmethod
    def from_table(cls, table: Table, resolver: FileResolver, options: LoadOptions) -> LabelTable:
        roles = [r for r in table_columns.ROLES if r.name != "label" or not options.label_pattern]
        return cls(table, resolver, table_columns.select_columns(table, resolver, options, roles))

    def log_columns(self) -> None:
        selection = table_columns.format_selection(self.columns)
        _log.info("%s: %s", escape_text(self.table.path), selection)

    def list_splits(self, options: LoadOptions) -> list[str] | None:
        """Returns the split of each row, or None without a split column."""
        if not (columns := self.columns.get("split")):
            return None
        if all(map(table_columns.is_split_flag, columns)):
            flagged = self._parse_split_flags(columns)
            if not options.split_column and 2 * flagged.count("val") > len(flagged):
                raise ValueError(
                    f"{self.table.path} has {table_columns.format_selection({'split': columns})}, "
                    "which would put most rows in the validation split. Pass --split-column to "
                    "confirm it, or --split-column none if it marks valid rows."
                )
            return flagged
        splits = list(map(detect_split_name, columns[0].cells))
        if None in splits:
            raise ValueError(
                f"{self.table.format_location(row := splits.index(None))}: expected a split of "
                f"train, val or test in the column {columns[0].name!r}, not "
                f"{columns[0].cells[row]!r}. --split-column none ignores the column."
            )
        return list(map(str, splits))

    def _parse_split_flags(self, columns: Candidate) -> list[str]:
        names = [str(table_columns.get_flag_split(column)) for column in columns]
        default = next((name for name in ("train", "test", "val") if name not in names), UNLABELLED)
        splits = []
        for row, cells in enumerate(zip(*(column.cells for column in columns), strict=True)):
            flagged = {name for name, cell in zip(names, cells, strict=True) if parse_boolean(cell)}
            if len(flagged) > 1:
                location = self.table.format_location(row)
                raise ValueError(f"{location}: expected one split, not {sorted(flagged)}.")
            splits.append(flagged.pop() if flagged else default)
        return splits

    def list_label_cells(self) -> list[str | tuple[str, ...]]:
        """Returns each row's cell in the label column, or the names of its true 0/1 columns."""
        if len(columns := self.columns["label"]) == 1:
            return list(columns[0].cells)
        for column in columns:
            if rows := table_columns.list_non_boolean_rows(column):
                raise ValueError(
                    f"{self.table.format_location(rows[0])}: expected 0 or 1 in the label column "
                    f"{column.name!r}, not {column.cells[rows[0]]!r}."
                )
        return [
            tuple(c.name for c, cell in zip(columns, cells, strict=True) if parse_boolean(cell))
            if any(cells)
            else ""
            for cells in zip(*(column.cells for column in columns), strict=True)
        ]

    def resolve_file(self, row: int, split: str, is_required: bool = True) -> Path:
        """Returns the path in the cell if no file matches, so that decoding reports it."""
        cell, location = self.columns["file"][0].cells[row], self.table.format_location(row)
        files = self.resolver.find_files(cell, split)
        if not is_required and len(files) != 1:
            return _NO_FILE
        if not cell:
            raise ValueError(f"{location}: the file column is empty.")
        if len(files) > 1:
            raise ValueError(
                f"{location}: {cell!r} matches several files: {format_names(files)}. Use its path "
                "relative to the table's directory."
            )
        return files[0] if files else self.resolver.get_literal_path(cell)


def read_label_table(path: Path, options: LoadOptions) -> list[Sample]:
    if not (table := read_table(path, table_columns.list_header_predicates(options))):
        column = repr(options.file_column) if options.file_column else "a file column"
        raise ValueError(
            f"Expected {path} to be UTF-8, with a header that names {column} and a label column, "
            "such as `file,label`; or FER2013's `emotion,pixels,Usage`. --file-column and "
            "--label-column select columns with other names."
        )
    label_table = LabelTable.from_table(table, FileResolver(path.parent), options)
    return list_table_samples([(label_table, None)], options)


def list_table_samples(
    tables: Sequence[tuple[LabelTable, str | None]], options: LoadOptions
) -> list[Sample]:
    """Reads pairs of a table and the split of its rows, which a split column overrides."""
    rows = [row for table, split in tables for row in _list_rows(table, split, options)]
    if options.label_pattern:
        samples = [sample for sample, _ in rows]
        return sorted(extract_labels(samples, tables[0][0].resolver.root, options))
    locations: dict[str, str] = {}
    for sample, cell in rows:
        if isinstance(cell, str) and cell:
            locations.setdefault(cell, sample.location)
    pairs = {(sample.file, cell) for sample, cell in rows if cell and sample.split != UNLABELLED}
    has_repeated_rows = len(pairs) > len(dict(pairs))
    parts = parse_label_cells(locations, options, has_repeated_rows)
    labeled_splits, samples = {sample.split for sample, cell in rows if cell != ""}, []
    for sample, cell in rows:
        names = parts[cell] if isinstance(cell, str) else cell
        is_missing = cell == "" and (sample.file == _NO_FILE or sample.split not in labeled_splits)
        samples.append(sample._replace(names=("",) if is_missing else names))
    return sorted(samples)


def _list_rows(
    label_table: LabelTable, default_split: str | None, options: LoadOptions
) -> list[tuple[Sample, str | tuple[str, ...]]]:
    """Returns each row's sample, which has no class names yet, and its label cell."""
    table, columns = label_table.table, label_table.columns
    if not (row_count := len(table.line_numbers)):
        raise ValueError(f"{table.path} has no rows.")
    for role in ("file",) if options.label_pattern else ("file", "label"):
        if role not in columns:
            raise ValueError(
                f"{table.path} has no {role}s in a column that is recognized by its name. Select "
                f"{'one, or several of 0 and 1,' if role == 'label' else 'one'} with "
                f"--{role}-column: {table_columns.format_column_names(table)}"
            )
    label_table.log_columns()
    splits = label_table.list_splits(options)
    cells = [()] * row_count if options.label_pattern else label_table.list_label_cells()
    directory_split = default_split or detect_split_name(table.path.stem) or "train"
    used = [column for candidate in columns.values() for column in candidate]
    rows, group_cells = [], list_group_cells(table, options, used)
    for row, cell in enumerate(cells):
        split = splits[row] if splits else default_split or "train"
        is_required = cell != "" and split != UNLABELLED
        file = label_table.resolve_file(row, split if splits else directory_split, is_required)
        rows.append((Sample(file, split, (), table.format_location(row), group_cells[row]), cell))
    if splits or default_split or options.split_column:
        return rows
    files = [sample.file for sample, _ in rows if sample.file != _NO_FILE]
    if not (file_splits := detect_file_splits(files)):
        return rows
    _log.info("The splits are those of the files' directories. --split-column none ignores them.")
    by_file = dict(zip(files, file_splits, strict=True))
    return [(s._replace(split=by_file.get(s.file, s.split)), cell) for s, cell in rows]
