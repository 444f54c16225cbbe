"""Extracts a zip archive to a temporary directory, within stated limits."""

import contextlib
import functools
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from keras_mcvsvm import limits

# An encrypted member raises RuntimeError, and so does an unsupported compression method.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError)


@contextlib.contextmanager
def extract_zip(path: Path) -> Iterator[Path]:
    """Yields a directory with the name and the contents of `path`, and removes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="keras-mcvsvm-") as parent:
        root = Path(parent, path.name)
        root.mkdir()
        try:
            with _open_zip(path) as archive:
                members = [member for member in archive.infolist() if not member.is_dir()]
                _check_size(path, members, root)
                targets = [root / _get_member_path(path, member) for member in members]
                # A symlink becomes a regular file, and no member can replace another.
                for member, target in zip(members, targets, strict=True):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as reader, target.open("xb") as writer:
                        shutil.copyfileobj(reader, writer)
        except _ZIP_ERRORS as error:
            raise ValueError(f"Cannot extract {path}: {error}") from error
        yield root


def read_file_bytes(path: Path) -> bytes:
    """Reads a file, or a member of an archive that is given as `archive.zip/cat/1.jpg`."""
    archive_path = next((parent for parent in path.parents if parent.is_file()), None)
    if archive_path is None:
        return path.read_bytes()
    archive, members = _index_zip(archive_path.resolve(), archive_path.stat().st_mtime_ns)
    return archive.read(members[path.relative_to(archive_path).parts])


@functools.lru_cache(maxsize=1)
def _index_zip(
    path: Path, _: int
) -> tuple[zipfile.ZipFile, dict[tuple[str, ...], zipfile.ZipInfo]]:
    """The second argument is the modification time, which invalidates the cached index."""
    archive = _open_zip(path)
    members = (member for member in archive.infolist() if not member.is_dir())
    return archive, {_get_member_path(path, member).parts: member for member in members}


def _open_zip(path: Path) -> zipfile.ZipFile:
    """macOS writes UTF-8 names without setting the flag that declares them."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _check_size(path: Path, members: list[zipfile.ZipInfo], directory: Path) -> None:
    """`zipfile` reads no more than a member's declared size."""
    if len(members) > limits.MAX_ARCHIVE_FILES:
        raise ValueError(f"{path} has more than {limits.MAX_ARCHIVE_FILES:,} files.")
    size = sum(member.file_size for member in members)
    subject = f"{path} expands to {size / 2**30:.1f} GiB"
    if size > max(limits.MAX_ARCHIVE_RATIO * path.stat().st_size, limits.SMALL_ARCHIVE_BYTES):
        raise ValueError(
            f"{subject}, more than {limits.MAX_ARCHIVE_RATIO} times its size. If you trust it, "
            "extract it and pass the directory."
        )
    if size > shutil.disk_usage(directory).free:
        raise ValueError(
            f"{subject}, more than is free in {tempfile.gettempdir()}. Set TMPDIR to a larger disk."
        )


def _get_member_path(path: Path, member: zipfile.ZipInfo) -> PurePosixPath:
    name = PurePosixPath(member.filename.replace("\\", "/"))
    has_drive = any(PureWindowsPath(part).drive for part in name.parts)
    if name.is_absolute() or has_drive or ".." in name.parts:
        raise ValueError(f"{path} has a member outside its own directory: {member.filename!r}")
    if len(name.parts) > limits.MAX_DIRECTORY_DEPTH:
        raise ValueError(f"{path} has directories more than {limits.MAX_DIRECTORY_DEPTH} deep.")
    return name
