"""Holds out the splits that a source lacks from its training images."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from keras_mcvsvm.data import groups
from keras_mcvsvm.data.dataset import Dataset, RawDataset, Split, encode_multi_hot
from keras_mcvsvm.data.duplicates import GroupFinder, assign_duplicate_groups
from keras_mcvsvm.data.preprocessing import UINT8_RANGE, PixelRange, convert_to_uint8
from keras_mcvsvm.data.signatures import compute_digests
from keras_mcvsvm.data.stratification import count_classes, select_held_out
from keras_mcvsvm.formatting import format_names

# The fraction of the training data that each missing split takes, and its maximum size.
_HOLDOUT_SIZES = {"test": (0.2, 10_000), "val": (0.1, 5_000)}
type Splits = dict[str, Split]
type Digests = dict[str, np.ndarray]  # A 64-bit hash of each image's pixels, by split.


def split_dataset(
    raw: RawDataset,
    multi_label: bool | None = None,
    find_groups: GroupFinder = assign_duplicate_groups,
    may_regroup: bool = False,
) -> Dataset:
    """With `multi_label`, class indices are converted to multi-hot rows."""
    if multi_label:
        converted = {
            name: dataclasses.replace(s, labels=encode_multi_hot(s.labels, len(raw.class_names)))
            for name, s in raw.splits.items()
        }
        raw = dataclasses.replace(raw, splits=converted)
    splits, digests = create_supplied_splits(raw, find_groups)
    fingerprint = hash_content(splits, digests, raw.class_names)
    # The sort keys depend on an image's content, but not on its resizing or its pixel range.
    keys, pixel_range = raw.splits["train"].digests, raw.preprocessing.pixel_range
    if keys is None and pixel_range == UINT8_RANGE and splits["train"].store.dtype == "uint8":
        keys = digests["train"]
    elif keys is None:
        chunks = splits["train"].iter_chunks()
        keys = compute_digests(convert_to_uint8(chunk, pixel_range) for chunk in chunks)
    data = create_dataset(raw, *_complete_splits(splits, keys, fingerprint))
    return dataclasses.replace(
        data, sort_keys=keys if may_regroup and not raw.group_source else None
    )


def list_unsplit_parts(data: Dataset) -> tuple[list[Split], np.ndarray]:
    """Returns the splits made from the supplied training images, and the order to rejoin them."""
    parts = [s for n, s in data.splits.items() if n == "train" or n not in data.supplied_splits]
    return parts, np.argsort(np.concatenate([split.rows for split in parts]))


def regroup_dataset(data: Dataset, feature_groups: list[int]) -> Dataset:
    """Splits the data again, given the cluster of each supplied training image."""
    parts, order = list_unsplit_parts(data)
    fields = "rows", "labels", "origins", "duplicate_group_ids"
    columns = [
        np.concatenate([getattr(split, field) for split in parts])[order] for field in fields
    ]
    splits = {name: data.splits[name] for name in data.supplied_splits}
    splits = {
        name: dataclasses.replace(split, group_names=np.full(len(split), "", object))
        for name, split in splits.items()
    }
    names = np.array([f"cluster {index}" for index in feature_groups], object)
    splits["train"] = Split(data.train.store, *columns, names)  # type: ignore[call-arg]
    splits, fingerprint = _complete_splits(
        _attach_group_ids(splits),
        np.asarray(data.sort_keys),
        hashlib.sha256(data.fingerprint.encode()),
    )
    changes: dict[str, Any] = {"group_source": "clusters of similar features", "sort_keys": None}
    changes |= {"fingerprint": fingerprint, "feature_groups": feature_groups}
    changes.update(splits)
    return dataclasses.replace(data, **changes)


def _complete_splits(
    splits: Splits, keys: np.ndarray, fingerprint: hashlib._Hash
) -> tuple[Splits, str]:
    """Holds out the missing splits, in the order of the training images' `keys`."""
    if (ids := groups.concatenate_group_ids(list(splits.values()))) is not None:
        fingerprint.update(ids.astype("<i8").tobytes())
    for name in list_missing_splits(splits):
        train = splits["train"]
        # The two splits take opposite ends, so an image added to one moves none in the other.
        split_keys = keys[train.rows] if name == "test" else ~keys[train.rows]
        if ids is None:
            order = np.argsort(split_keys, kind="stable")
            splits |= hold_out_split(train, name, order, np.asarray(train.group_ids))
        else:
            splits |= _hold_out_groups(train, name, split_keys)
        fingerprint.update(splits[name].rows.astype("<i8").tobytes())
    return splits, fingerprint.hexdigest()


def create_supplied_splits(raw: RawDataset, find_groups: GroupFinder) -> tuple[Splits, Digests]:
    """Returns the non-empty splits of `raw`, with their duplicate groups, and their digests."""
    splits = {name: Split.from_raw(name, s) for name, s in raw.splits.items() if len(s.labels)}
    count = np.count_nonzero(count_classes(splits["train"].labels)) if "train" in splits else 0
    if count < 2:
        raise ValueError(f"Expected training images of two or more classes. Received: {count}")
    digests = {name: compute_digests(split.iter_chunks()) for name, split in splits.items()}
    return attach_duplicate_groups(splits, raw.preprocessing.pixel_range, find_groups), digests


def hash_content(splits: Splits, digests: Digests, class_names: list[str]) -> hashlib._Hash:
    content_hash = hashlib.sha256(json.dumps(class_names).encode())
    for name in sorted(splits):
        content_hash.update(name.encode() + digests[name].tobytes())
        content_hash.update(splits[name].labels.astype("<i8").tobytes())
    return content_hash


def list_missing_splits(splits: Splits) -> list[str]:
    return [name for name in _HOLDOUT_SIZES if name not in splits]


def hold_out_split(train: Split, name: str, order: np.ndarray, ids: np.ndarray) -> Splits:
    """Moves the first duplicate groups of each class, in `order`, from `train` to the split `name`.

    A class with two or more groups contributes at least one and keeps at least one.
    """
    fraction = _get_holdout_fraction(name, len(train))
    first_indices = order[np.sort(np.unique(ids[order], return_index=True)[1])]
    held_out = first_indices[select_held_out(train.labels[first_indices], fraction)]
    mask = np.isin(ids, ids[held_out])
    if not mask.any():
        raise ValueError(
            f"Too few distinct images to hold out a {name} split. Expected three or more in at "
            "least one class."
        )
    return {name: train.subset(mask), "train": train.subset(~mask)}


def _hold_out_groups(train: Split, name: str, keys: np.ndarray) -> Splits:
    """Moves a fraction of each class's groups to the split `name`. Every class keeps a group."""
    ids = np.unique(np.asarray(train.group_ids), return_inverse=True)[1]
    order = groups.order_groups(train.labels, ids, keys)
    labels = groups.compute_group_labels(train.labels, ids)[order]
    mask = np.isin(ids, order[select_held_out(labels, _get_holdout_fraction(name, len(train)))])
    if not mask.any():
        examples = format_names(filter(None, dict.fromkeys(np.asarray(train.group_names))))
        raise ValueError(
            f"Too few groups to hold out a {name} split. Expected three or more in at least one "
            f"class. The training groups are: {examples}. --no-groups splits by image, which "
            "overstates the accuracy on new groups."
        )
    return {name: train.subset(mask), "train": train.subset(~mask)}


def _get_holdout_fraction(name: str, image_count: int) -> float:
    fraction, max_size = _HOLDOUT_SIZES[name]
    return min(fraction, max_size / image_count)


def create_dataset(raw: RawDataset, splits: Splits, fingerprint: str) -> Dataset:
    train, val, test = splits["train"], splits["val"], splits["test"]
    for name, split in splits.items():
        if not count_classes(split.labels).any():
            raise ValueError(
                f"No image of the {name} split has a class, so its average precision is undefined. "
                "Expected three or more distinct images in at least one class."
            )
    supplied = tuple(name for name, split in raw.splits.items() if len(split.labels))
    return Dataset(
        train,
        val,
        test,
        raw.class_names,
        fingerprint,
        raw.preprocessing,
        supplied,
        raw.group_source,
    )


def attach_duplicate_groups(
    splits: Splits, pixel_range: PixelRange, find_groups: GroupFinder = assign_duplicate_groups
) -> Splits:
    """Sets each split's `duplicate_group_ids` and `group_ids`."""
    ids = find_groups(list(splits.values()), pixel_range)
    return _attach_group_ids(_attach_column(splits, "duplicate_group_ids", ids))


def _attach_group_ids(splits: Splits) -> Splits:
    ids = np.concatenate([np.asarray(split.duplicate_group_ids) for split in splits.values()])
    if names := [split.group_names for split in splits.values() if split.group_names is not None]:
        ids = groups.merge_duplicate_groups(np.concatenate(names), ids)
    return _attach_column(splits, "group_ids", ids)


def _attach_column(splits: Splits, field: str, values: np.ndarray) -> Splits:
    parts: list[Any] = np.split(values, np.cumsum([len(split) for split in splits.values()]))
    return {
        name: dataclasses.replace(split, **{field: part})
        for (name, split), part in zip(splits.items(), parts, strict=False)
    }
