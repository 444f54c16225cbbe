"""Finds groups as clusters of pretrained features, where the clusters are small and distinct."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_mcvsvm.data.stratification import compute_strata

# Each class's tree is cut at one of these fractions of its median distance.
_CUT_FRACTIONS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MIN_SILHOUETTE = 0.3
_MIN_CLUSTERS_PER_CLASS = 5  # Fewer are kinds within a class, rather than objects.
_MIN_DIMENSION = 6  # In fewer dimensions, points without clusters also reach that silhouette.
_MIN_CLASS_SIZE = 2 * _MIN_CLUSTERS_PER_CLASS
_MAX_BLOCK_SIZE = 1000  # Linkage takes quadratic time, so a larger class is partitioned first.
_PARTITION_WIDTH = 32


class _Cut(NamedTuple):
    ids: np.ndarray  # From 0, for each sample of a block.
    silhouettes: np.ndarray


def find_feature_groups(
    features: np.ndarray, labels: np.ndarray, duplicate_ids: np.ndarray
) -> np.ndarray | None:
    """Returns a cluster id per sample, or None if the classes do not consist of clear clusters.

    Each class is clustered by average linkage on the cosine distance. Of the cuts, the one with
    the highest mean silhouette is used. Near-duplicates count as one sample.
    """
    _, firsts, inverse = np.unique(duplicate_ids, return_index=True, return_inverse=True)
    x, classes = features[firsts], compute_strata(labels)[firsts]
    ids = np.tile(np.arange(len(x)), (len(_CUT_FRACTIONS), 1))
    silhouettes, class_rows, dimensions = np.zeros(ids.shape), [], []
    order = np.argsort(classes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        if len(rows) < _MIN_CLASS_SIZE:
            continue
        class_rows.append(rows)
        points = x[rows] - x[rows].mean(axis=0)
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
        dimensions.append(_estimate_dimension(points))
        for block in _partition_points(points):
            for index, cut in enumerate(_iter_cuts(points[block])):
                ids[index, rows[block]] = rows[block][cut.ids]
                silhouettes[index, rows[block]] = cut.silhouettes
    best = silhouettes.mean(axis=1).argmax()
    if silhouettes[best].mean() < _MIN_SILHOUETTE or np.median(dimensions) < _MIN_DIMENSION:
        return None
    if (
        np.median([_count_clusters(ids[best, rows]) for rows in class_rows])
        < _MIN_CLUSTERS_PER_CLASS
    ):
        return None
    return np.unique(ids[best], return_inverse=True)[1][inverse]


def _estimate_dimension(points: np.ndarray) -> float:
    """Returns the participation ratio of unit vectors: the inverse of their mean squared cosine."""
    sample = points[:: len(points) // _MAX_BLOCK_SIZE + 1]
    return 1 / (float(np.square(sample @ sample.T).mean()) or np.inf)


def _count_clusters(ids: np.ndarray) -> float:
    """Returns the number of equal clusters that is as coarse, so that outliers hardly count."""
    return float(len(ids) ** 2 / np.square(np.unique(ids, return_counts=True)[1]).sum())


def _partition_points(points: np.ndarray) -> list[np.ndarray]:
    """Returns the indices of blocks of nearby points, by recursive bisection."""
    from sklearn.cluster import KMeans

    if len(points) <= _MAX_BLOCK_SIZE:
        return [np.arange(len(points))]
    projection = np.random.default_rng(0).normal(size=(points.shape[1], _PARTITION_WIDTH))
    projected = points @ projection.astype(points.dtype)
    pending, blocks = [np.arange(len(points))], []
    while pending:
        if len(rows := pending.pop()) <= _MAX_BLOCK_SIZE:
            blocks.append(rows)
            continue
        mask = KMeans(2, max_iter=5, random_state=0).fit_predict(projected[rows]) == 0
        pending += (
            [rows[mask], rows[~mask]] if 0.02 < mask.mean() < 0.98 else np.array_split(rows, 2)
        )
    return blocks


def _iter_cuts(points: np.ndarray) -> Iterator[_Cut]:
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    distances = np.maximum(1 - points @ points.T, 0)
    np.fill_diagonal(distances, 0)
    condensed = squareform(distances, checks=False)
    tree, median = hierarchy.linkage(condensed, "average"), np.median(condensed)
    for fraction in _CUT_FRACTIONS:
        ids = hierarchy.fcluster(tree, fraction * median, "distance") - 1
        yield _Cut(ids, _compute_silhouettes(distances, ids))


def _compute_silhouettes(distances: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """As `sklearn.metrics.silhouette_samples`, which loops over the samples in Python."""
    from scipy.sparse import csr_array

    sizes, rows = np.bincount(ids), np.arange(len(ids))
    if len(sizes) in (1, len(ids)):
        return np.zeros(len(ids))
    means = csr_array((1 / sizes[ids].astype(distances.dtype), (ids, rows))) @ distances
    within = means[ids, rows] * sizes[ids] / np.maximum(sizes[ids] - 1, 1)
    means[ids, rows] = np.inf
    nearest = means.min(axis=0)
    return (sizes[ids] > 1) * (nearest - within) / np.maximum(nearest, within).clip(1e-12)
