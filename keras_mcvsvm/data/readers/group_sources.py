"""Names the group of each image: as the user requests, or else from columns or paths."""

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from keras_mcvsvm.data import groups
from keras_mcvsvm.data.dataset import LoadOptions, RawDataset
from keras_mcvsvm.data.readers.group_columns import is_subject_column
from keras_mcvsvm.data.readers.group_paths import GroupCandidate, iter_path_candidates
from keras_mcvsvm.data.readers.label_pattern import format_path_text
from keras_mcvsvm.data.readers.samples import Sample
from keras_mcvsvm.data.stratification import compute_strata
from keras_mcvsvm.formatting import format_names
from keras_mcvsvm.validation import raise_invalid_argument

_log = logging.getLogger(__name__)
# A column with an ambiguous name and fewer values is taken for a category.
_MIN_AMBIGUOUS_VALUES = 5


def check_group_options(options: LoadOptions) -> None:
    given = [name for name in ("group_column", "group_pattern") if getattr(options, name)]
    if len(given := given + ["groups"] * (options.groups is not True)) > 1:
        raise ValueError(f"Expected one way to set the groups. Received: {' and '.join(given)}")
    try:
        re.compile(options.group_pattern or "")
    except re.PatternError as error:
        expected = f"a valid regular expression ({error})"
        raise_invalid_argument("group_pattern", expected, options.group_pattern)


def attach_file_groups(
    raw: RawDataset, root: Path, samples: Sequence[Sample], options: LoadOptions
) -> RawDataset:
    """Returns `raw` with its group names, if it has groups."""
    splits = [split for split in raw.splits.values() if split.files]
    if options.groups is False or not splits:
        return raw
    files = [file for split in splits for file in split.files or ()]
    prefix = str(root / "_")[:-1]
    paths = [PurePath(format_path_text(file.removeprefix(prefix))) for file in files]
    labels = np.concatenate([split.labels for split in splits])
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for sample in samples:
        for column, cell in sample.group_cells:
            columns[column].setdefault(str(sample.file), cell)
    column_candidates = [
        GroupCandidate(
            f"the column {c!r}", [by_file.get(f, "") for f in files], is_subject_column(c)
        )
        for c, by_file in columns.items()
    ]
    if not (selected := _apply_request(paths, column_candidates, options)):
        names = [*raw.class_names, ""]
        classes = [names[index] for index in compute_strata(labels).tolist()]
        selected = _select_column(column_candidates, labels) or next(
            _filter_candidates(iter_path_candidates(paths, classes), labels), None
        )
    return _attach_names(raw, selected) if selected else raw


def attach_array_groups(
    raw: RawDataset, masks: Mapping[str, np.ndarray], request: Any
) -> RawDataset:
    """Attaches the ids in `request`. `masks` select the labelled samples of each split."""
    if isinstance(request, bool):
        return raw
    by_split = request if isinstance(request, Mapping) else {"train": request}
    if not by_split.keys() <= masks.keys():
        raise_invalid_argument("groups", f"ids for some of {list(masks)}", list(by_split))
    names: list[str] = []
    for split in raw.splits:
        mask = masks[split]
        ids = np.asarray(by_split.get(split, [None] * len(mask)), object)
        if ids.shape != mask.shape:
            expected = f"{mask.shape}, for one id per image of the {split} split"
            raise_invalid_argument("groups.shape", expected, ids.shape)
        names += map(_format_group_id, ids[mask])
    return _attach_names(raw, GroupCandidate("`groups`", names, True))


def _format_group_id(value: Any) -> str:
    is_missing = value is None or (isinstance(value, float | np.floating) and np.isnan(value))
    return "" if is_missing else str(value)


def _attach_names(raw: RawDataset, candidate: GroupCandidate) -> RawDataset:
    ends = np.cumsum([len(split.labels) for split in raw.splits.values()])
    parts = np.split(np.array(candidate.names, object), ends)
    splits = {
        name: dataclasses.replace(split, group_names=names)
        for (name, split), names in zip(raw.splits.items(), parts, strict=False)
    }
    return dataclasses.replace(raw, splits=splits, group_source=candidate.source)


def _apply_request(
    paths: Sequence[PurePath], columns: list[GroupCandidate], options: LoadOptions
) -> GroupCandidate | None:
    if options.group_column:
        if not columns:
            expected = "a table's column that has values"
            raise_invalid_argument("group_column", expected, options.group_column)
        return columns[0]
    if options.group_pattern:
        pattern = re.compile(options.group_pattern)
        matches = (pattern.search(path.as_posix()) for path in paths)
        names = [m and "/".join(m.groups("") or [m[0]]) or "" for m in matches]
        if not any(names):
            expected = f"a pattern that matches paths such as {paths[0].as_posix()!r}"
            raise_invalid_argument("group_pattern", expected, pattern.pattern)
        return GroupCandidate(f"the pattern {pattern.pattern}", names, True)
    if options.groups is True:
        return None
    if not callable(options.groups):
        expected = "a function from a relative path to an id, as the source has image files"
        raise_invalid_argument("groups", expected, type(options.groups))
    names = [_format_group_id(options.groups(path.as_posix())) for path in paths]
    return GroupCandidate("`groups`", names, True)


def _filter_candidates(
    candidates: Iterable[GroupCandidate], labels: np.ndarray
) -> Iterator[GroupCandidate]:
    """Drops those that join no images, repeat the classes, or are uncertain and too coarse."""
    rejected = None
    for candidate in candidates:
        mask = np.array(candidate.names, object) != ""
        ids = groups.encode_group_names(filter(None, candidate.names))
        if len(ids) == ids.max(initial=-1) + 1:
            continue
        counts = groups.count_class_groups(labels[mask], ids)
        if counts.max() <= 1:
            continue
        if candidate.is_certain or np.median(counts[counts > 0]) >= groups.MIN_GROUPS_PER_CLASS:
            yield candidate
            rejected = None
        else:
            rejected = candidate
    if rejected:
        _log.warning(
            "Not grouping by %s, which would give most classes under %d groups. If the images "
            "are related, the accuracy is too high: pass --group-column or --group-pattern.",
            rejected.source,
            groups.MIN_GROUPS_PER_CLASS,
        )


def _select_column(candidates: list[GroupCandidate], labels: np.ndarray) -> GroupCandidate | None:
    """Of nested columns, such as patients and their lesions, selects the one with fewest groups."""
    candidates = [
        c for c in candidates if c.is_certain or len({*c.names} - {""}) >= _MIN_AMBIGUOUS_VALUES
    ]
    candidates = list(_filter_candidates(candidates, labels))
    if not (candidates := [c for c in candidates if c.is_certain] or candidates):
        return None
    coarsest = min(candidates, key=lambda c: groups.encode_group_names(c.names).max())
    for other in candidates:
        pairs = {pair for pair in zip(other.names, coarsest.names, strict=True) if all(pair)}
        if len(pairs) > len(dict(pairs)):
            raise ValueError(
                f"The images could be grouped by {format_names(c.source for c in candidates)}. "
                "Select one with --group-column, or pass --no-groups."
            )
    # A row without a patient still has its lesion.
    names = coarsest.names
    for other in candidates:
        parents = {a: b for a, b in zip(other.names, names, strict=True) if a and b}
        names = [
            b or parents.get(a, a and f"{other.source}: {a}")
            for a, b in zip(other.names, names, strict=True)
        ]
    return coarsest._replace(names=names)
