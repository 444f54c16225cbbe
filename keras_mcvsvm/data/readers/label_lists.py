"""Parses the cells of a label column, each of which is a class name or a list of them."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Mapping

from keras_mcvsvm.data.dataset import LoadOptions

_log = logging.getLogger(__name__)
_SEPARATORS = "|;, "  # In order of precedence.
MULTI_LABEL_ADVICE = "Pass --multi-label if an image may have several labels"
type Parts = dict[str, tuple[str, ...]]  # The class names in each distinct cell.


def parse_label_cells(
    locations: Mapping[str, str], options: LoadOptions, has_repeated_rows: bool = False
) -> Parts:
    """Splits the distinct cells of a column, which are the keys of their first `locations`.

    If `has_repeated_rows`, a file has a row for each label, so a space separates no labels. The
    result includes the empty cell, which is an empty list among separated lists.

    Raises:
        ValueError: If the cells could be either lists or class names that contain a separator.
    """
    literals = {cell: names for cell in locations if (names := _parse_literal(cell)) is not None}
    known = set(options.eval_class_names)
    cells: Parts = {cell: (cell,) for cell in locations if cell not in literals}
    cells[""] = ("",)
    if literals or options.multi_label is False:
        return cells | literals
    for separator in _SEPARATORS.rstrip() if has_repeated_rows else _SEPARATORS:
        parts = {
            cell: (cell,) if cell in known else _split_cell(cell, separator) for cell in locations
        }
        lists = [cell for cell in cells if separator in cell and cell not in known]
        if not lists:
            continue
        is_list = _detect_lists([*parts.values(), *((name,) for name in known)], separator, options)
        if is_list is None:
            raise ValueError(
                f"{locations[lists[0]]}: {lists[0]!r} could be one class name or a list of labels. "
                f"{MULTI_LABEL_ADVICE}, or --no-multi-label if each cell is a class name."
            )
        if is_list:
            _log.info("Reading the label cells as lists separated by %r", separator)
            return parts | {"": ()}
    return cells


def _parse_literal(cell: str) -> tuple[str, ...] | None:
    """Parses `['a', 'b']`, `[a, b]`, `[0 3]`, `('a',)` or Label Studio's `{"choices": ["a"]}`."""
    if not re.fullmatch(r"\[[^][]*\]|\(['\"].*\)|\{['\"].*\}", cell):
        return None
    if cell.startswith("[") and not re.match(r"\[\s*['\"]", cell):
        return _split_cell(cell[1:-1], " " if re.fullmatch(r"[][\d ]*", cell) else ",")
    try:
        # NumPy prints an array without commas, which Python would read as one string.
        value = ast.literal_eval(re.sub(r"(['\"])\s+(?=['\"])", r"\1, ", cell))
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None
    value = value.get("choices") if isinstance(value, dict) else value
    return tuple(map(str, value)) if isinstance(value, list | tuple | set) else None


def _split_cell(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(separator))))


def _detect_lists(
    cells: list[tuple[str, ...]], separator: str, options: LoadOptions
) -> bool | None:
    """Returns whether `separator` separates labels, or None if the evidence is inconclusive."""
    cells = list(set(cells))
    counts = Counter(name for cell in cells for name in set(cell))
    combinations = [cell for cell in cells if len(cell) > 1]
    has_shared_names = any(count > 1 for count in counts.values())
    length_count = len(set(map(len, cells)))
    if separator in "|;":
        # Taxonomic paths also share names, but all have one length and one order.
        positions = {(name, index) for cell in cells for index, name in enumerate(cell)}
        is_irregular = length_count > 1 or len(positions) > len(counts)
        return True if options.multi_label or (has_shared_names and is_irregular) else None
    if options.multi_label:
        return has_shared_names
    # Class names can contain a comma or a space. But they rarely consist of other class names, or
    # outnumber their own words.
    single_names = {cell[0] for cell in cells if len(cell) == 1}
    composite_count = sum(single_names.issuperset(cell) for cell in combinations)
    is_composite = 2 * composite_count > len(combinations)
    is_combinatorial = len(cells) > len(counts) and length_count > 2
    if separator == " ":
        return None if is_composite or is_combinatorial else False
    if is_composite or is_combinatorial:
        return True
    is_mostly_shared = 2 * sum(count > 1 for count in counts.values()) > len(counts)
    return None if is_mostly_shared and length_count > 1 else False
