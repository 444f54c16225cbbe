"""Proposes groups from the directories and the names of image files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from keras_mcvsvm.data.split_detection import OBJECT_WORDS, SUBJECT_WORDS, detect_split_name

_MAX_DIRECTORY_DEPTH = 3
# A directory that holds images for storage, rather than those of one class or group.
STORAGE_DIRECTORY = re.compile(
    r"((.*[\W_])?(part|shard|batch|chunk|images?|imgs?)[\W_]?\d+|(train|val|test)[\W_]?\d+"
    r"|images?|imgs?|data)",
    re.IGNORECASE,
)
_CAMERA_DIRECTORY = re.compile(r"DCIM|\d{3}[A-Z_]{5}")  # Such as `100APPLE`.
_COUNTER = re.compile(rf"({OBJECT_WORDS})?[\W_]?\d+", re.I)
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.\w+")
_SUBJECT_NAME = re.compile(rf"(?<![a-z])({SUBJECT_WORDS})[_ -]?\d+", re.I)
_FRAME_NAME = re.compile(
    r"(.+?)(?:[\W_]+|(?<=\d))frame[_ -]?\d"
    r"|(\D*\d.*?)[\W_]+(?:view|slice|tile|patch|crop|aug)[_ -]?\d"  # But not `front_view1`.
    r"|(.+?[._](?:mp4|mov|avi|mkv))[_-]\d"
    rf"|((?:{OBJECT_WORDS})[_-]?\d{{1,5}})[_-]+\d",
    re.IGNORECASE,
)
_NUMBERED_OBJECT = re.compile(r"(([^\W\d_]+)\d+)[_-]+\d[\d_-]*")  # Such as `apple1-022-090`.


class GroupCandidate(NamedTuple):
    source: str  # For the log, as in "grouped by {source}".
    names: list[str]  # Empty for an image that is in no group.
    is_certain: bool  # Otherwise it is used only if most classes have enough groups to split.


def iter_path_candidates(
    paths: Sequence[PurePath], classes: Sequence[str]
) -> Iterator[GroupCandidate]:
    """Yields candidates in order of preference. `paths` are relative to the data's root."""
    versions = [_ROBOFLOW_NAME.fullmatch(path.stem) for path in paths]
    stems = [match[1] if match else path.stem for match, path in zip(versions, paths, strict=True)]
    # The versions of a photo share its class, and photos of two classes can share a name.
    photos = [f"{name}/{m[1]}" if m else "" for m, name in zip(versions, classes, strict=True)]
    for source, names, is_certain in _iter_named_candidates(paths, stems, classes):
        if any(names):
            names = [name or photo for name, photo in zip(names, photos, strict=True)]
            yield GroupCandidate(source, names, is_certain)
    yield GroupCandidate("the source photo in Roboflow's file names", photos, True)


def _iter_named_candidates(
    paths: Sequence[PurePath], stems: Sequence[str], classes: Sequence[str]
) -> Iterator[GroupCandidate]:
    subjects = list(map(_find_subject, paths, classes, strict=True))
    yield GroupCandidate("the subject ids in the paths", subjects, False)
    levels = list(map(_list_levels_below_class, paths, classes, strict=True))
    depths = list(map(len, levels))
    for depth in range(1, min(max(depths), _MAX_DIRECTORY_DEPTH) + 1):
        names = ["/".join(level[:depth]) for level in levels]
        if _restarts_in_each_class(names, classes):
            names = _qualify_names(names, paths, depths)
        yield GroupCandidate("the directories below the classes", names, False)
    clips = [m[m.lastindex or 0] if (m := _FRAME_NAME.match(stem)) else "" for stem in stems]
    are_numbered = all(re.search(r"\d", clip) for clip in set(clips) - {""})
    clips = _qualify_repeated_clips(clips, stems, paths)
    yield GroupCandidate("the clip or object in the file names", clips, are_numbered)
    yield GroupCandidate("the object in the file names", _list_objects(stems, classes), False)


def _find_subject(path: PurePath, class_name: str) -> str:
    """In the class `phone case`, `case_1.jpg` only numbers an image."""
    match = _SUBJECT_NAME.search(path.as_posix().lower())
    return match[0] if match and match[1] not in class_name.lower() else ""


def _list_levels_below_class(path: PurePath, class_name: str) -> list[str]:
    parts = path.parts[:-1]
    index = next((i for i, p in enumerate(parts) if p.casefold() == class_name.casefold()), None)
    levels = () if index is None else parts[index + 1 :]
    return [
        name
        for name in levels
        if not (STORAGE_DIRECTORY.fullmatch(name) or _CAMERA_DIRECTORY.fullmatch(name))
        and not detect_split_name(name)
    ]


def _restarts_in_each_class(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether each class counts its objects from one number, so that equal names are unrelated."""
    by_class = defaultdict(set)
    for name, class_name in zip(names, classes, strict=True):
        if name:
            by_class[class_name].add(name.split("/")[0])
    are_counters = all(_COUNTER.fullmatch(name) for each in by_class.values() for name in each)
    firsts = {min(each, key=lambda name: (len(name), name)) for each in by_class.values()}
    return are_counters and len(firsts) == 1


def _qualify_names(names: list[str], paths: Sequence[PurePath], depths: list[int]) -> list[str]:
    """Prefixes each name with its file's directories, except for the last `depths`."""
    return [
        name and "/".join([*path.parts[: -1 - depth], name])
        for name, path, depth in zip(names, paths, depths, strict=True)
    ]


def _qualify_repeated_clips(
    clips: list[str], stems: Sequence[str], paths: Sequence[PurePath]
) -> list[str]:
    """A clip may span classes. But if frame names recur, each directory numbers its own clips."""
    frames = {(s, path.parent) for clip, s, path in zip(clips, stems, paths, strict=True) if clip}
    counts = Counter(stem for stem, _ in frames)
    repeated_count = sum(count for count in counts.values() if count > 1)
    is_local = 4 * repeated_count > len(frames)
    return _qualify_names(clips, paths, [0] * len(paths)) if is_local else clips


def _list_objects(stems: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Accepts `apple1-022` if `apple` occurs in one class, unlike the `cam` of `cam1-022`."""
    matches = list(map(_NUMBERED_OBJECT.fullmatch, stems))
    word_classes = Counter(
        w for w, _ in {(m[2], c) for m, c in zip(matches, classes, strict=True) if m}
    )
    return [m[1] if m and word_classes[m[2]] == 1 else "" for m in matches]
