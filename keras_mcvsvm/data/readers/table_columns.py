"""Selects the columns of a table that hold the file, the split and the labels of each image."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.readers.file_resolver import FileResolver
from keras_mcvsvm.data.readers.group_columns import is_group_column
from keras_mcvsvm.data.readers.table import (
    Column,
    HeaderPredicate,
    Table,
    normalize_column_name,
    normalize_integer,
)
from keras_mcvsvm.data.split_detection import detect_split_name, match_split_name
from keras_mcvsvm.formatting import escape_text, format_names

# The patterns match a column name without its letter case and punctuation.
_FILE_NAMES = r"(image|img|photo|picture|pic|file)+(path|name|id)?s?|(relative)?paths?|fnames?"
_ID_NAMES = r"id(code)?|name|(image|img|photo)?url"
_LABEL_NAMES = (
    r"(label|class|category|target)(name|id|index|idx)?s?|classes|categories|tags?|choice|breed"
    r"|species|diagnosis"
)
_SPLIT_NAMES = r"(data|dataset|traintest)?split|partition"
_FLAG_NAMES = r"is(train(ing)?|val(id|idation)?|test(ing)?)(set|data|image)?"
_INDEX_NAMES = r"|unnamed\d+|index"  # The row index that pandas writes.
_IMAGE_FILE = re.compile(r".+\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|hei[cf]|p[pg]m|jp2)", re.I)
_BOOLEANS = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
_BOOLEANS |= dict.fromkeys(["0", "-1", "false", "no", "n", ""], False)
_SAMPLE_SIZE = 200

type Candidate = list[Column]  # One column, or several 0/1 columns that together fill a role.


class ColumnRole(NamedTuple):
    """How to fill the role `name`. The `LoadOptions` field `{name}_column` overrides the search."""

    name: str
    find_candidates: Callable[[list[Column], FileResolver], list[Candidate]]
    allows_several: bool = False
    is_optional: bool = False  # Whether the option may be "none".


def list_header_predicates(options: LoadOptions) -> list[HeaderPredicate]:
    """A line that also names a label column is preferred, as a title may name a file column."""
    file_names = f"{_FILE_NAMES}|{_ID_NAMES}"
    if options.file_column:
        file_names = re.escape(normalize_column_name(options.file_column))

    def has_column(names: list[str], pattern: str) -> bool:
        columns = [Column(name, ()) for name in names if name]
        return len(columns) > 1 and any(column.has_name(pattern) for column in columns)

    def is_header(names: list[str]) -> bool:
        return has_column(names, file_names) and not any(map(_IMAGE_FILE.fullmatch, names))

    return [lambda names: is_header(names) and has_column(names, _LABEL_NAMES), is_header]


def select_columns(
    table: Table, resolver: FileResolver, options: LoadOptions, roles: Sequence[ColumnRole]
) -> dict[str, Candidate]:
    """Returns the columns of each role that is filled. Raises ValueError if several could serve."""
    selected = {}
    requests = {role: getattr(options, f"{role.name}_column") for role in roles}
    for role, request in requests.items():
        if request:
            selected[role.name] = _find_requested_columns(table, role, request)
    for role in (role for role in roles if role.name not in selected):
        used = [column for candidate in selected.values() for column in candidate]
        used += [column for column in table.columns if _is_requested(column, options.group_column)]
        unused = [column for column in table.columns if column not in used]
        if len(candidates := role.find_candidates(unused, resolver)) > 1:
            raise ValueError(
                f"{table.path} has several columns that could be the {role.name} column: "
                f"{'; '.join(map(_format_candidate, candidates))}. Select one with "
                f"--{role.name}-column."
            )
        selected[role.name] = candidates[0] if candidates else []
    return {role.name: selected[role.name] for role in roles if selected[role.name]}


def format_selection(selected: dict[str, Candidate]) -> str:
    return "; ".join(
        f"{role} column{'s' * (len(columns) > 1)} {format_names(repr(c.name) for c in columns)}"
        for role, columns in selected.items()
    )


def format_column_names(table: Table) -> str:
    return ", ".join(escape_text(column.name) for column in table.columns if column.name)


def list_row_files(table: Table, resolver: FileResolver, options: LoadOptions) -> list[Path | None]:
    """Returns the first file that each row denotes, according to the best file column."""
    candidates = [[c] for c in table.columns if _is_requested(c, options.file_column)]
    candidates = candidates or _find_file_candidates(table.columns, resolver)
    cells = candidates[0][0].cells if candidates else [""] * len(table.line_numbers)
    return [next(iter(resolver.find_files(cell)), None) for cell in cells]


def has_requested_labels(table: Table, request: str) -> bool:
    names = request, request.split(",")[0]
    return any(_is_requested(column, name) for column in table.columns for name in names)


def filter_label_columns(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.has_name(_LABEL_NAMES)]


def is_bijection(pairs: Iterable[tuple[str, str]]) -> bool:
    unique = set(pairs)
    return len(unique) == len({a for a, _ in unique}) == len({b for _, b in unique})


@functools.lru_cache(maxsize=256)
def parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(normalize_integer(cell.lower()))


def list_non_boolean_rows(column: Column) -> list[int]:
    """-1 is false unless 0 occurs too: a third value marks an uncertain label."""
    values = {cell: normalize_integer(cell) for cell in set(column.cells)}
    uncertain = "-1" if "0" in values.values() else None
    invalid = {cell for cell in values if parse_boolean(cell) is None or values[cell] == uncertain}
    return [row for row, cell in enumerate(column.cells) if cell in invalid]


def is_split_flag(column: Column) -> bool:
    return bool(get_flag_split(column)) and not list_non_boolean_rows(column)


def _format_candidate(columns: Candidate) -> str:
    example = next((cell for cell in columns[0].cells if cell), "")
    return f"{format_names(repr(column.name) for column in columns)} (such as {example!r})"


def _is_requested(column: Column, request: str | None) -> bool:
    key = normalize_column_name(request or "")
    return bool(key) and column.has_name(re.escape(key))


def _find_requested_columns(table: Table, role: ColumnRole, request: str) -> Candidate:
    def find_matches(name: str) -> list[Column]:
        exact = [column for column in table.columns if column.name == name.strip()]
        return exact or [column for column in table.columns if _is_requested(column, name)]

    is_list = role.allows_several and not find_matches(request)
    matches = [find_matches(name) for name in (request.split(",") if is_list else [request])]
    if role.is_optional and request.lower() == "none" and not any(matches):
        return []
    if any(len(columns) != 1 for columns in matches):
        raise ValueError(
            f"Expected --{role.name}-column to name exactly one of the columns of {table.path}: "
            f"{format_column_names(table)}. Received: {request!r}"
        )
    return [columns[0] for columns in matches]


def _drop_equivalent(columns: list[Column], key: Callable[[Column], Hashable]) -> list[Candidate]:
    unique: dict[Hashable, Candidate] = {}
    for column in columns:
        unique.setdefault(key(column), [column])
    return list(unique.values())


def _find_file_candidates(columns: list[Column], resolver: FileResolver) -> list[Candidate]:
    """Of the columns whose cells denote files, those with the best name and image suffixes."""
    scores, files = {}, {}
    for column in columns:
        sample = column.cells[:: max(1, len(column.cells) // _SAMPLE_SIZE)]
        name_score = 2 if column.has_name(_FILE_NAMES) else int(column.has_name(_ID_NAMES))
        if score := name_score + any(map(_IMAGE_FILE.fullmatch, sample)):
            scores[column] = score
            files[column] = tuple(tuple(resolver.find_files(cell)) for cell in sample)
    # A row number must not replace a column of file names because those files are missing.
    is_found = {c: any(files[c]) and (scores[c] > 1 or 3 not in scores.values()) for c in scores}
    ranks = {column: (is_found[column], scores[column]) for column in scores}
    best = [column for column in ranks if ranks[column] == max(ranks.values())]
    return _drop_equivalent(best, files.__getitem__)


def _find_split_candidates(columns: list[Column], _: FileResolver) -> list[Candidate]:
    """A column with a name such as `dataset` is a candidate only if its cells are split names."""

    def has_split_names(column: Column) -> bool:
        is_named = column.has_name(r"set|subset|dataset|usage")
        detect = detect_split_name if is_named else match_split_name
        splits = {cell: detect(cell) for cell in set(column.cells)}
        is_majority = 2 * sum(bool(splits[cell]) for cell in column.cells) > len(column.cells)
        return is_majority and (is_named or {"train", None} < {*splits.values(), None})

    columns = [
        column for column in columns if any(column.cells) and not column.has_name(_LABEL_NAMES)
    ]
    named = [c for c in columns if c.has_name(_SPLIT_NAMES) or has_split_names(c)]
    flags = [c for c in columns if c.has_name(_FLAG_NAMES) and is_split_flag(c)]
    candidates = _drop_equivalent(named, lambda c: tuple(map(detect_split_name, c.cells)))
    return [*candidates, flags] if flags else candidates


def get_flag_split(column: Column) -> str | None:
    """Returns the split that a true cell denotes in a column such as `is_valid`."""
    return detect_split_name(column.name) or detect_split_name(
        column.name.lower().removeprefix("is")
    )


def _find_label_candidates(columns: list[Column], _: FileResolver) -> list[Candidate]:
    """The columns named like labels, or else the only other column, or else 0/1 columns."""

    def is_identifier(column: Column) -> bool:
        is_named = column.has_name(f"{_INDEX_NAMES}|{_ID_NAMES}|{_FILE_NAMES}")
        return not column.name or (is_named and len(set(column.cells)) == len(column.cells))

    def is_numeric(column: Column) -> bool:
        return all(re.fullmatch(r"-?\d*", normalize_integer(cell)) for cell in set(column.cells))

    def is_index_of(index: Column, column: Column) -> bool:
        is_named_index = is_numeric(index) and not is_numeric(column)
        return is_named_index and is_bijection(zip(index.cells, column.cells, strict=True))

    named = filter_label_columns(columns)
    named = [column for column in named if not any(is_index_of(column, c) for c in named)]
    if named := [column for column in named if any(column.cells)] or named[:1]:
        return _drop_equivalent(named, lambda column: tuple(column.cells))
    others = [column for column in columns if any(column.cells) and not is_identifier(column)]
    others = [column for column in others if not column.has_name(f"{_SPLIT_NAMES}|{_FLAG_NAMES}")]
    others = [c for c in others if not (is_group_column(c) and list_non_boolean_rows(c))] or others
    # Reading the columns reports the line of an occasional other value.
    are_boolean = all(4 * len(list_non_boolean_rows(c)) < len(c.cells) for c in others)
    return [others] if len(others) == 1 or (others and are_boolean) else []


# The roles are filled in this order, each from the columns that the earlier ones leave.
ROLES = (
    ColumnRole("file", _find_file_candidates),
    ColumnRole("split", _find_split_candidates, allows_several=True, is_optional=True),
    ColumnRole("label", _find_label_candidates, allows_several=True),
)
