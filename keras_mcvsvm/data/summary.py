"""Describes a data set, as a log summary and as the rows of `splits.csv`."""

import numpy as np

from keras_mcvsvm.data import groups
from keras_mcvsvm.data.dataset import Dataset, Split, decode_label
from keras_mcvsvm.data.duplicates import count_duplicates
from keras_mcvsvm.data.stratification import count_classes
from keras_mcvsvm.formatting import escape_text, format_names

_MAX_LISTED_CLASSES = 30
_DUPLICATE_MESSAGES = {
    "test_in_another_split": "test images have a near-duplicate in another split",
    "val_in_another_split": "validation images have a near-duplicate in another split",
    "under_two_classes": "images have a near-duplicate in another class",
}


def describe_dataset(data: Dataset) -> list[str]:
    """Returns summary lines with the image count per class and split."""
    names, shape = data.class_names, "x".join(map(str, data.image_shape))
    counts = np.array([count_classes(s.labels, len(names)) for s in data.splits.values()]).T
    table = [(data.splits, "class"), *zip(counts, names[:_MAX_LISTED_CLASSES], strict=False)]
    if len(remainder := counts[_MAX_LISTED_CLASSES:]):
        table.append((remainder.sum(axis=0), f"({len(remainder)} more classes)"))
    suffix = ", any number per image" if data.multi_label else ""
    return [
        f"{len(data.train)} training, {len(data.val)} validation and {len(data.test)} test images "
        f"of {shape} in {len(names)} classes{suffix}",
        *("".join(f"{cell:>7}" for cell in row) + f"  {escape_text(name)}" for row, name in table),
        *(f"{n} {_DUPLICATE_MESSAGES[key]}" for key, n in count_duplicates(data).items() if n),
        *(describe_groups(data) if data.group_source else ()),
    ]


def describe_groups(data: Dataset) -> list[str]:
    """Says what was grouped, and which classes or splits the groups leave without a fair test."""
    splits = list(data.splits.values())
    counts = [len(np.unique(np.asarray(split.group_ids))) for split in splits]
    example = next(filter(None, np.concatenate([np.asarray(s.group_names) for s in splits])), "")
    lines = [
        f"Grouped by {escape_text(data.group_source)}, such as {example!r}: {counts[0]} training, "
        f"{counts[1]} validation and {counts[2]} test groups. --no-groups splits by image."
    ]
    for name, title in (("test", "test"), ("val", "validation")):
        if count := groups.find_shared_groups(data, name).sum():
            lines.append(f"{count} {title} images share a group with another supplied split")
    train, _, test = (count_classes(split.labels, len(data.class_names)) for split in splits)
    untested = [data.class_names[index] for index in np.flatnonzero((train > 0) & (test == 0))]
    if untested and "test" not in data.supplied_splits:
        lines.append(f"These classes have too few groups to be tested: {format_names(untested)}")
    return lines


def list_split_assignments(data: Dataset, trained_on: Split) -> list[dict[str, object]]:
    """Returns a record per image: its class, its split, its first duplicate and its group."""
    used_rows, first_origins = set(trained_on.rows.tolist()), dict[int, str]()
    records: list[dict[str, object]] = []
    for name, split in data.splits.items():
        arrays = split.rows, split.labels, split.origins, split.duplicate_group_ids
        for row, label, origin, group in zip(
            *(np.asarray(a).tolist() for a in arrays), strict=True
        ):
            first = first_origins.setdefault(group, origin)
            record = {"file": origin, "class_name": decode_label(label, data.class_names)}
            record["split"] = "unused" if name == "train" and row not in used_rows else name
            records.append(record | {"copy_of": "" if first == origin else first})
    if data.group_source:
        names = np.concatenate([np.asarray(split.group_names) for split in data.splits.values()])
        records = [record | {"group": name} for record, name in zip(records, names, strict=True)]
    return records
