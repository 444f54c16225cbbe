"""Atomic writes, directory locks, and reads that detect corrupt files."""

import contextlib
import csv
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import filelock
import numpy as np

from keras_mcvsvm.formatting import format_csv_cell

PARTIAL_PREFIX = ".partial-"
_RETRY_DELAYS_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


class CorruptFileError(ValueError):
    """An output file is missing, truncated or unparsable."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or corrupt. Restore it from a backup, or repeat the command that "
            "wrote it with --overwrite."
        )


def retry_on_permission_error[T](operation: Callable[[], T]) -> T:
    """Retries a file operation with backoff, and raises the last attempt's error.

    Windows raises PermissionError on replacing or deleting a file that another process has open,
    and on opening a file that is being replaced or deleted.
    """
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return operation()
        except PermissionError:
            time.sleep(delay)
    return operation()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden path with the same suffix, and renames it to `path` on success."""
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        retry_on_permission_error(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)


def acquire_lock(directory: Path, message: str) -> contextlib.AbstractContextManager[Any]:
    """Takes the lock that all commands share, or raises `FileExistsError(message)`."""
    try:
        return filelock.FileLock(directory / ".keras-mcvsvm.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(message) from None


def find_unused_path(directory: Path, names: Iterable[str]) -> Path:
    return next(directory / name for name in names if not (directory / name).exists())


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(retry_on_permission_error(path.read_bytes))
    except (ValueError, FileNotFoundError) as error:
        raise CorruptFileError(path) from error


def read_arrays(path: Path) -> list[np.ndarray]:
    verify_file(path)
    with np.load(path, allow_pickle=False) as file:
        return list(file.values())


def verify_file(path: Path) -> None:
    """Raises `CorruptFileError` for invalid JSON, or an archive that fails its checksums."""
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix in (".npz", ".keras"):
        try:
            with zipfile.ZipFile(path) as archive:
                is_intact = archive.testzip() is None
        except zipfile.BadZipFile, FileNotFoundError, EOFError:
            is_intact = False
        if not is_intact:
            raise CorruptFileError(path)


def compute_content_key(content: Any, length: int) -> str:
    """Hashes JSON content. Stored directories are named by the result, so it must not change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_csv(rows, file)


def print_csv(rows: Sequence[Mapping[str, Any]], file: TextIO) -> None:
    """Writes rows under the union of their keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    writer.writerows({key: format_csv_cell(value) for key, value in row.items()} for row in rows)
