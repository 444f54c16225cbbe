"""Operations on groups: sets of related images, such as those of one patient, object or clip."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from keras_mcvsvm.data.dataset import Dataset, Split
from keras_mcvsvm.data.duplicates import label_components
from keras_mcvsvm.data.stratification import compute_class_ranks, count_classes

MIN_GROUPS_PER_CLASS = 3  # One for each split.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def encode_group_names(names: Iterable[Hashable]) -> np.ndarray:
    """Returns consecutive ids in order of appearance. Each empty name gets an id of its own."""
    ids: dict[Hashable, int] = {}
    keys = (name or (index,) for index, name in enumerate(names))
    return np.array([ids.setdefault(key, len(ids)) for key in keys], int)


def merge_duplicate_groups(names: np.ndarray, duplicate_ids: np.ndarray) -> np.ndarray:
    """Returns a group id per image. Groups that share a near-duplicate are merged.

    They are not if that joins most images, as a blank frame in every clip would.
    """
    ids = encode_group_names(names)
    offset = ids.max() + 1
    pairs = np.column_stack([ids, offset + duplicate_ids])
    merged = label_components(pairs, pairs.max() + 1)[ids]
    is_largest = merged == np.bincount(merged).argmax()
    if is_largest.mean() > 0.5 and len(np.unique(ids[is_largest])) > 2:
        return encode_group_names(np.where(names == "", duplicate_ids + 1, names))
    return merged


def compute_group_labels(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns the class of each id from 0, or multi-hot rows if a group has several classes."""
    firsts = np.unique(ids, return_index=True)[1]
    if labels.ndim == 1 and (labels[firsts][ids] == labels).all():
        return labels[firsts]
    rows, classes = np.nonzero(labels) if labels.ndim == 2 else (slice(None), labels)
    multi_hot = np.zeros((len(firsts), len(count_classes(labels))), "uint8")
    multi_hot[ids[rows], classes] = 1
    return multi_hot


def count_class_groups(labels: np.ndarray, ids: np.ndarray, num_classes: int = 0) -> np.ndarray:
    """Returns the number of groups that contain each class."""
    consecutive_ids = np.unique(ids, return_inverse=True)[1]
    counts = count_classes(compute_group_labels(labels, consecutive_ids))
    return np.pad(counts, (0, max(num_classes - len(counts), 0)))


def order_groups(labels: np.ndarray, ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns the ids in the order to hold them out in, given a 64-bit hash of each image.

    A group with most of a class's images comes last, so that those remain for training.
    """
    group_keys = np.full(ids.max() + 1, np.iinfo("uint64").max, "uint64")
    np.minimum.at(group_keys, ids, keys)
    rows, classes = np.nonzero(labels) if labels.ndim == 2 else (slice(None), labels)
    pairs, counts = np.unique(np.column_stack([ids[rows], classes]), axis=0, return_counts=True)
    is_dominant = np.zeros(len(group_keys), bool)
    is_dominant[pairs[2 * counts > count_classes(labels)[pairs[:, 1]], 0]] = True
    # A large group has a small minimum, so the minimum is hashed again.
    return np.lexsort([group_keys * _HASH_MULTIPLIER, is_dominant])


def rank_within_groups(ids: np.ndarray) -> np.ndarray:
    """Numbers the images of each group from 0, in a seeded random order."""
    order, ranks = np.random.default_rng(0).permutation(len(ids)), np.empty(len(ids), int)
    ranks[order] = compute_class_ranks(ids[order])
    return ranks


def concatenate_group_ids(splits: Sequence[Split]) -> np.ndarray | None:
    """Returns the group id of each image, or None if the data has only near-duplicate groups."""
    if splits[0].group_names is None:
        return None
    return np.concatenate([np.asarray(split.group_ids) for split in splits])


def find_shared_groups(data: Dataset, name: str) -> np.ndarray:
    """Returns a mask of the images in split `name` whose group is also in another split."""
    ids = {key: np.asarray(split.group_ids) for key, split in data.splits.items()}
    return np.isin(ids.pop(name), np.concatenate([*ids.values()]))


def compute_sampling_efficiency(ids: np.ndarray, is_correct: np.ndarray | None = None) -> float:
    """Returns the effective sample size of an accuracy, as a fraction of the image count.

    This is the inverse of the design effect, from the cluster-robust variance. A few groups can
    all be easy by chance, so one correct and one wrong group are added, as Agresti and Coull add
    trials. Without `is_correct`, each group counts as a single trial, which is the lower bound.
    """
    _, inverse, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    lower_bound = float(sizes.sum() / np.square(sizes).sum())
    if is_correct is None:
        return lower_bound
    correct_counts = np.r_[np.bincount(inverse, is_correct), 0, sizes.mean()]
    sizes = np.r_[sizes, sizes.mean(), sizes.mean()]
    mean = correct_counts.sum() / sizes.sum()
    variance = np.square(correct_counts - mean * sizes).sum()
    return float(np.clip(mean * (1 - mean) * sizes.sum() / variance, lower_bound, 1))
