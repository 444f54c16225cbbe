"""Reads text files that list the images of a split, such as Food-101's `meta/train.txt`."""

import logging
from collections.abc import Collection
from pathlib import Path

from keras_mcvsvm.data.directory_scan import DirectoryTree
from keras_mcvsvm.data.readers.file_resolver import FileResolver
from keras_mcvsvm.data.split_detection import match_split_name
from keras_mcvsvm.formatting import escape_text, format_names

_log = logging.getLogger(__name__)
type SplitAssignment = list[tuple[Path, str]]  # Pairs of file and split.


def read_split_lists(tree: DirectoryTree, files: Collection[Path]) -> SplitAssignment:
    """Returns the entries of the lists in `tree`, if they divide most of `files` into splits."""
    assignments = {}
    for directory in tree.walk():
        resolver = FileResolver(directory.path, directory)
        for lists in _find_split_lists(directory):
            entries = {path: _read_entries(path, resolver) for path in lists.values()}
            pairs = [(file, split) for split, path in lists.items() for file in entries[path]]
            listed = {file for file, _ in pairs if file in files}
            if 2 * len(listed) > len(files):
                assignments[format_names(lists.values())] = pairs
    if len(assignments) > 1:
        raise ValueError(
            f"Several sets of lists could define the splits: {'; '.join(assignments)}. Keep one "
            "of them, or pass --split-column none."
        )
    for names, pairs in assignments.items():
        _log.info("The splits are those of %s. --split-column none ignores them.", names)
        return pairs
    return []


def _find_split_lists(tree: DirectoryTree) -> list[dict[str, Path]]:
    """Returns the list of each split, for every directory with a training list and another."""
    by_directory: dict[Path, dict[str, Path]] = {}
    # In sorted order `train.txt` precedes `trainval.txt`, which includes it.
    for path in sorted(path for path in tree.documents if path.suffix.lower() == ".txt"):
        if split := "train" if path.stem.lower() == "trainval" else match_split_name(path.stem):
            by_directory.setdefault(path.parent, {}).setdefault(split, path)
    return [lists for lists in by_directory.values() if "train" in lists and len(lists) > 1]


def _read_entries(path: Path, resolver: FileResolver) -> list[Path]:
    """Each line is a file, optionally followed by other fields."""
    files, unmatched = [], []
    for line in map(str.strip, path.read_text("utf-8-sig", "surrogateescape").splitlines()):
        if line and not line.startswith("#"):
            cells = dict.fromkeys([line, line.rsplit(maxsplit=1)[0], line.split()[0]])
            matches: list[Path] = next(filter(None, map(resolver.find_files, cells)), [])
            if len(matches) == 1:
                files += matches
            else:
                unmatched.append(line)
    if files and unmatched:
        message = "Skipped %d line(s) of %s that match no single image, such as %r"
        _log.warning(message, len(unmatched), escape_text(path), unmatched[0])
    return files
