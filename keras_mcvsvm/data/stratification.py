"""Stratified selection of samples, for class indices `(N,)` and for multi-hot rows `(N, K)`."""

from collections.abc import Iterator

import numpy as np


def compute_class_ranks(labels: np.ndarray) -> np.ndarray:
    """Returns, for each label, the number of equal labels that precede it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def count_classes(labels: np.ndarray, num_classes: int = 0) -> np.ndarray:
    """Returns the number of samples of each class."""
    if labels.ndim == 2:
        return labels.sum(axis=0, dtype=int)
    return np.bincount(labels, minlength=num_classes)


def get_class_mask(labels: np.ndarray, index: int) -> np.ndarray:
    """Returns a mask of the samples of class `index`."""
    return labels[:, index] > 0 if labels.ndim == 2 else labels == index


def compute_strata(labels: np.ndarray) -> np.ndarray:
    """Returns one class index per sample: its rarest class, or K if it has none."""
    if labels.ndim == 1:
        return labels
    order = np.argsort(count_classes(labels), kind="stable")
    return np.where(labels.any(axis=1), order[labels[:, order].argmax(axis=1)], labels.shape[1])


def shuffle_stratified(labels: np.ndarray) -> np.ndarray:
    """Returns a permutation of which every prefix has about the class distribution of `labels`."""
    strata, order = compute_strata(labels), np.random.RandomState(0).permutation(len(labels))
    quantiles = compute_class_ranks(strata[order]) / np.bincount(strata)[strata[order]]
    return order[np.argsort(quantiles, kind="stable")]


def select_held_out(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a mask of the first `fraction` of each class's samples. A class keeps at least one.

    A class of two or more also contributes at least one, unless another class needs to keep it.
    """

    def compute_quotas(counts: np.ndarray | int) -> np.ndarray:
        return np.minimum(np.maximum(np.round(fraction * counts), 1), counts - 1)

    if labels.ndim == 1:
        return compute_class_ranks(labels) < compute_quotas(np.bincount(labels))[labels]
    mask = np.zeros(len(labels), bool)
    for members, unassigned in _iter_rarest_first(labels):
        missing_count = int(compute_quotas(len(members))) - mask[members].sum()
        mask[unassigned[: max(missing_count, 0)]] = True
        if mask[members].all():
            mask[members[-1]] = False
    return mask


def assign_multi_label_folds(labels: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns fold indices that spread each class evenly."""
    order = np.random.default_rng(0).permutation(len(labels))
    folds, sizes = np.full(len(labels), -1), np.zeros(fold_count)
    for members, unassigned in _iter_rarest_first(labels[order]):
        counts = np.bincount(folds[order[members]] + 1, minlength=fold_count + 1)[1:]
        for index in order[unassigned]:
            folds[index] = fold = np.argmin(counts + sizes / len(labels))
            counts[fold] += 1
            sizes[fold] += 1
    return folds


def _iter_rarest_first(labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the indices of each class's samples, and of those that are in no rarer class.

    The samples without a class come last, as one more class.
    """
    is_assigned, counts = np.zeros(len(labels), bool), count_classes(labels)
    columns = [labels[:, index] for index in np.argsort(counts, kind="stable")]
    for members in map(np.flatnonzero, [*columns, ~labels.any(axis=1)]):
        if len(members):
            yield members, members[~is_assigned[members]]
            is_assigned[members] = True
