"""Progress bars."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_PROGRESS = 2


def create_progress_bar(title: str, total: int, items: Iterable[Any] | None = None) -> tqdm:
    """Creates a bar that appears only on a terminal, after `_SECONDS_BEFORE_PROGRESS`."""
    return tqdm(items, title, total, leave=False, delay=_SECONDS_BEFORE_PROGRESS, disable=None)


def write_above_bars(line: str) -> None:
    tqdm.write(line)
