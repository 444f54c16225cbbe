"""Formats values as text, escaping class and file names for terminals and spreadsheets."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_Z_95 = 1.96
_MAX_LISTED_NAMES = 8
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def escape_text(text: object) -> str:
    """Escapes control characters, which would act on a terminal and which a plot cannot draw."""
    return "".join(c if _is_safe_character(c) else ascii(c)[1:-1] for c in str(text))


def _is_safe_character(char: str) -> bool:
    """Allows Unicode spaces (macOS screenshot names) and zero-width joiners (Persian)."""
    return char.isprintable() or char in "\u200c\u200d" or unicodedata.category(char) == "Zs"


def format_csv_cell(value: Any) -> Any:
    """Formats a CSV cell, escaping spreadsheet formulas and control characters."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):  # The class names of one image.
        value = "; ".join(value)
    if not isinstance(value, str):
        return value
    text = escape_text(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not _PLAIN_NUMBER.fullmatch(text) else text


def compute_wilson_interval(fraction: float, count: float) -> tuple[float, float]:
    """Returns the 95% Wilson interval for a `fraction` of `count` trials."""
    z2_over_n = _Z_95**2 / count
    half_width = math.sqrt(z2_over_n * fraction * (1 - fraction) + z2_over_n**2 / 4)
    low, high = (
        (fraction + z2_over_n / 2 + sign * half_width) / (1 + z2_over_n) for sign in (-1, 1)
    )
    return max(low, 0.0), min(high, 1.0)


def format_interval(low: float, high: float) -> str:
    return f"95% interval {low:.1%} to {high:.1%}"


def format_accuracy(fraction: float, count: int, sample_size: float | None = None) -> str:
    """`sample_size` is the effective number of independent images, if it is not `count`."""
    interval = format_interval(*compute_wilson_interval(fraction, sample_size or count))
    return f"{fraction:.1%} of {count:,} images ({interval})"


def format_names(items: Iterable[object]) -> str:
    """Joins the first `_MAX_LISTED_NAMES` names and counts the remainder."""
    names = [escape_text(item) for item in items]
    suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
