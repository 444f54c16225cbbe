"""Replaces a SavedModel by renaming, and preserves user files in its directory."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from keras_mcvsvm.runs.file_io import PARTIAL_PREFIX, acquire_lock

# TensorFlow writes these files, and no other file in the directory is ever deleted.
FILES = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-*",
)


def check_replaceable(path: Path) -> None:
    is_replaceable = path.is_dir() and ((path / FILES[0]).exists() or not any(path.iterdir()))
    if path.exists() and not is_replaceable:
        raise FileExistsError(f"{path} exists and is not a SavedModel. Choose another path.")


@contextlib.contextmanager
def replace_saved_model(path: Path) -> Iterator[Path]:
    """Yields a hidden directory to write to, and renames it to `path` on success."""
    path = path.resolve()
    partial = _get_partial_directory(path)
    partial.mkdir(parents=True, exist_ok=True)
    with acquire_lock(partial, f"Another process is exporting to {path}."):
        try:
            _roll_back_export(path)
            yield partial / "new"
            if path.exists():
                _copy_user_files(path, partial / "new")
                path.rename(partial / "old")
            (partial / "new").rename(path)
        finally:
            remove_partial_export(path)


def remove_partial_export(path: Path) -> None:
    """Removes the temporary files of an export to `path`, even of a killed one."""
    _roll_back_export(path)
    shutil.rmtree(_get_partial_directory(path), ignore_errors=True)


def _get_partial_directory(path: Path) -> Path:
    return path.with_name(PARTIAL_PREFIX + path.name)


def _roll_back_export(path: Path) -> None:
    old = _get_partial_directory(path) / "old"
    if old.exists() and not path.exists():  # The export stopped between its two renames.
        old.rename(path)
    for name in ("old", "new"):
        shutil.rmtree(_get_partial_directory(path) / name, ignore_errors=True)


def _copy_user_files(old: Path, new: Path) -> None:
    replaced = {file for pattern in FILES for file in old.glob(pattern)}
    replaced |= {old / file.relative_to(new) for file in new.rglob("*") if file.is_file()}

    def list_ignored(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(directory, name) in replaced]

    shutil.copytree(old, new, symlinks=True, ignore=list_ignored, dirs_exist_ok=True)
