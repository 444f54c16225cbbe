"""Reads the group of each image from a table's column, such as `patient_id`."""

import re
from collections.abc import Collection, Sequence

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.readers.table import Column, Table, normalize_column_name, normalize_integer
from keras_mcvsvm.data.split_detection import OBJECT_WORDS, SUBJECT_WORDS

# These columns can also hold a category, such as a treatment group.
_AMBIGUOUS_WORDS = (
    f"{OBJECT_WORDS}|group|module|panel|series|session|track|burst|animal|plant|product|lot"
)
_ID_SUFFIX = "(instance)?(u?id|no|nr|number|code|name|index)?"
_MISSING_VALUE = re.compile(r"|-|-1|\?|<?#?n/?a>?|nan|null|none|unknown|\\n", re.IGNORECASE)

type GroupCells = tuple[tuple[str, str], ...]  # Pairs of a column's name and one row's cell.


def is_subject_column(name: str) -> bool:
    return Column(name, ()).has_name(f"({SUBJECT_WORDS}|video|clip){_ID_SUFFIX}")


def is_group_column(column: Column, options: LoadOptions | None = None) -> bool:
    """Whether it is the requested column or, without a request, has a group column's name."""
    if options and options.group_column:
        return normalize_column_name(column.name) == normalize_column_name(options.group_column)
    return column.has_name(f"({SUBJECT_WORDS}|{_AMBIGUOUS_WORDS}){_ID_SUFFIX}")


def list_group_cells(
    table: Table, options: LoadOptions, used: Collection[Column] = ()
) -> list[GroupCells]:
    """Returns each row's cells in the candidate columns, without those of missing values."""
    columns: Sequence[Column] = [
        column
        for column in table.columns
        if is_group_column(column, options) and (options.group_column or column not in used)
    ]
    names = [column.name.casefold() for column in columns]
    return [
        tuple(
            (name, cell)
            for name, column in zip(names, columns, strict=True)
            if not _MISSING_VALUE.fullmatch(cell := normalize_integer(column.cells[row]))
        )
        for row in range(len(table.line_numbers))
    ]
