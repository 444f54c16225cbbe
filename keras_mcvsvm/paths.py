"""Normalises path arguments. The command line's parser imports this, so it imports no framework."""

import hashlib
import os
from pathlib import Path


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Replaces a leading `~` or `~user` with that home directory."""
    # `Path.expanduser` raises RuntimeError for a file name such as `~1.jpg`, which names no user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
