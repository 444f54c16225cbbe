"""Resolves the text that names an image in a table or a list to a file."""

import functools
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from keras_mcvsvm.data.directory_scan import DirectoryTree, scan_directory
from keras_mcvsvm.data.readers.table import normalize_integer
from keras_mcvsvm.data.split_detection import detect_split_name

_FOREIGN_PATH = re.compile(r"/|[A-Za-z][A-Za-z0-9]*:/")  # An absolute path or a URL.


class _Entry(NamedTuple):
    file: Path
    parents: tuple[str, ...]  # The directory names below the root, innermost first.
    split: str | None  # The split that the outermost such name denotes.


class FileResolver:
    """Finds a file below `root` by its path, or by its name with or without the suffix."""

    def __init__(self, root: Path, tree: DirectoryTree | None = None) -> None:
        self.root, self._tree = root, tree

    def find_files(self, cell: str, split: str | None = None) -> list[Path]:
        """Returns the files that `cell` can denote. `split` selects among files of one name."""
        if (literal_path := self.get_literal_path(cell)).is_file():
            return [literal_path]
        text = unicodedata.normalize("NFC", cell).replace("\\", "/")
        entries = self._find_entries(text)
        if not entries and _FOREIGN_PATH.match(text):
            # Label Studio writes `/data/local-files/?d=PATH`, and a signed URL ends in a query.
            url_path = text.replace("?d=", "").partition("?")[0]
            entries = self._find_entries(urllib.parse.unquote(url_path))
        if split and self._ambiguous_splits and not _detect_path_split(PurePosixPath(text).parts):
            # A validation split is often a part of `train/`.
            expected = split if split in self._ambiguous_splits else "train"
            entries = [entry for entry in entries if entry.split in (expected, None)]
            entries = [entry for entry in entries if entry.split] or entries
        return [entry.file for entry in entries]

    def get_literal_path(self, cell: str) -> Path:
        return self.root / cell.replace("\\", "/")

    @functools.cached_property
    def tree(self) -> DirectoryTree:
        return self._tree or scan_directory(self.root).drop_annotations()

    @functools.cached_property
    def _index(self) -> dict[tuple[str | None, str], list[_Entry]]:
        """The files by parent name and key. The parent is "" in the root, and None for any."""
        index = defaultdict(list)
        for directory in self.tree.walk():
            parts = directory.path.relative_to(self.root).parts
            parents = tuple(unicodedata.normalize("NFC", part) for part in reversed(parts))
            split = _detect_path_split((*parts, ""))
            for file in directory.files:
                for key in {_normalize_file_name(file.name), _normalize_file_name(file.stem)}:
                    for parent in (None, "".join(parents[:1])):
                        index[parent, key].append(_Entry(file, parents, split))
        return index

    @functools.cached_property
    def _ambiguous_splits(self) -> set[str | None]:
        """The splits that have a directory, if file names recur across them; otherwise none."""
        splits = [{entry.split for entry in entries} for entries in self._index.values()]
        return set().union(*splits) if any(len(each) > 1 for each in splits) else set()

    def _find_entries(self, text: str) -> list[_Entry]:
        path = PurePosixPath(text)
        parents = [part for part in reversed(path.parent.parts) if part not in ("/", "..")]
        key, is_foreign = _normalize_file_name(path.name), bool(_FOREIGN_PATH.match(text))
        entries = [
            entry
            for parent in ([parents[0], ""] if parents else [None])
            for entry in self._index.get((parent, key), [])
            if _is_compatible(entry, parents, is_foreign)
        ]

        def compute_rank(entry: _Entry) -> tuple[int, bool]:
            names = (unicodedata.normalize("NFC", n) for n in (entry.file.name, entry.file.stem))
            return _count_common_parents(entry, parents), path.name in names

        best_rank = max(map(compute_rank, entries), default=None)
        return [entry for entry in entries if compute_rank(entry) == best_rank]


def _normalize_file_name(name: str) -> str:
    """Ignores letter case, as Windows does, and a number's format, which spreadsheets change."""
    name = normalize_integer(unicodedata.normalize("NFC", name).casefold())
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _detect_path_split(parts: tuple[str, ...]) -> str | None:
    return next(filter(None, map(detect_split_name, parts[:-1])), None)


def _count_common_parents(entry: _Entry, parents: list[str]) -> int:
    matches = [a == b for a, b in zip(entry.parents, parents, strict=False)]
    return [*matches, False].index(False)


def _is_compatible(entry: _Entry, parents: list[str], is_foreign: bool) -> bool:
    """Whether one path ends with the other, or a path of another machine differs in its prefix."""
    count = _count_common_parents(entry, parents)
    if count == min(len(entry.parents), len(parents)):
        return True
    # `/data/test/cat/1.jpg` denotes neither `train/cat/1.jpg` nor a file in a sibling of `test/`.
    is_other_split = detect_split_name(parents[count]) not in (None, entry.split)
    has_sibling = (entry.file.parents[count + 1] / parents[count]).is_dir()
    return is_foreign and not is_other_split and not has_sibling
