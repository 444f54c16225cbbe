"""Reads a CSV, TSV or JSON Lines file as named columns of text."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from keras_mcvsvm.data.readers import csv_rows

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
type HeaderPredicate = Callable[[list[str]], bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Sequence[str]

    def has_name(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, normalize_column_name(self.name)))


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    columns: list[Column]
    line_numbers: Sequence[int]

    def format_location(self, row: int) -> str:
        return f"{self.path}, line {self.line_numbers[row]}"


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def normalize_integer(text: str) -> str:
    """Converts `3.0`, `3,00` and `3.000e+00`, which floating-point exports produce, to `3`."""
    if match := re.fullmatch(r"(-?[0-9]+)(\.0+|,00?)", text):
        return match[1]
    is_exponential = re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]", text)
    return f"{float(text):.0f}" if is_exponential and float(text).is_integer() else text


def read_table(path: Path, predicates: Sequence[HeaderPredicate]) -> Table | None:
    """Returns None if no header satisfies one of `predicates`, which are in order of preference."""
    if path.suffix.lower() == ".jsonl":
        names, rows = _read_json_lines(path)
        if not any(is_header(names) for is_header in predicates):
            return None
    elif header := next(filter(None, (csv_rows.find_header(path, p) for p in predicates)), None):
        names = header.names
        # Concatenated tables repeat their header.
        rows = {number: row for number, row in csv_rows.iter_rows(path, header) if row != names}
    else:
        return None
    for number, cells in rows.items():
        if any(cells[len(names) :]):
            raise ValueError(f"{path}, line {number}: the row has more cells than the header.")
    transposed = itertools.zip_longest(names, *rows.values(), fillvalue="")
    return Table(path, [Column(name, cells) for name, *cells in transposed], list(rows))


def _read_json_lines(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    records = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                records[number] = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: invalid JSON ({error}).") from error
            if not isinstance(records[number], dict):
                raise ValueError(f"{path}, line {number}: expected a JSON object.")
    names = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    return names, {n: [_format_value(r.get(name)) for name in names] for n, r in records.items()}


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
