"""Temporary directories for TensorFlow to write to, in place of a path that the user chose.

Its checkpoint reader interprets a path as a glob pattern, and on Windows it rejects non-ASCII
directory names, even in the working directory. Its `ram://` file system is unreliable on Windows.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

_GLOB_CHARACTER = re.compile(r"[][*?\\]")


def make_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Creates a temporary directory, if possible at an ASCII path without glob characters."""
    # On Windows the default contains the user name, and `ProgramData` does not.
    parents = [tempfile.gettempdir(), os.environ.get("PROGRAMDATA", "/tmp")]
    parent = next(filter(_is_usable_parent, parents), None)
    return tempfile.TemporaryDirectory("", "keras-mcvsvm-", parent, ignore_cleanup_errors=True)


def _is_usable_parent(directory: str) -> bool:
    path = Path(directory).resolve().as_posix()
    return path.isascii() and not _GLOB_CHARACTER.search(path) and os.access(path, os.W_OK)


def copy_new_bytes(source: Path, destination: Path) -> None:
    """Copies a directory tree. A repeated call appends what each file has gained since the last.

    Unlike `shutil.copytree`, it does not copy a temporary directory's private permissions.
    """
    destination.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if entry.is_dir():
            copy_new_bytes(entry, destination / entry.name)
            continue
        with entry.open("rb") as reader, (destination / entry.name).open("ab") as writer:
            reader.seek(writer.tell())
            shutil.copyfileobj(reader, writer)
