"""Parses CSV files with any common delimiter, and optional title lines before the header."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_HEADER_LINE = 20
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Returns the first of the leading lines whose cells satisfy `is_header`."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for number, line in enumerate(itertools.islice(file, _MAX_HEADER_LINE), 1):
            delimiter = max(_DELIMITERS, key=line.count)
            line = line[: csv.field_size_limit()]
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [cell.strip() for cell in cells]):
                return Header(number, delimiter, names)
    return None


def iter_rows(
    path: Path, header: Header, errors: str = "strict"
) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of the first line and the cells of each non-empty row."""
    delimiter, number = header.delimiter, header.line + 1
    # Strict parsing would reject spaces that align a column after a closing quote.
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|\r?$)')
    with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
        lines = (padding.sub('"', line) for line in itertools.islice(file, header.line, None))
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in rows:
                if header.line + rows.line_num > number and _contains_rows(row, header):
                    raise csv.Error("a quoted cell contains the following rows")
                if any(cells := [cell.strip() for cell in row]):
                    yield number, cells
                number = header.line + rows.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {number}: {error}. Check the row for an unclosed or stray quote."
            ) from error
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8. Save it again in that encoding.") from error


def _contains_rows(row: list[str], header: Header) -> bool:
    """Whether every line of a multi-line row is a full row, as between two stray quotes."""
    lines = filter(str.strip, header.delimiter.join(row).splitlines())
    return all(line.count(header.delimiter) >= len(header.names) - 1 for line in lines)
