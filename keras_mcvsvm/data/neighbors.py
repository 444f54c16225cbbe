"""Approximate nearest neighbours in O(N log N) time, with random projection trees.

An exact index, such as a k-d tree, takes quadratic time if all points are about equally far apart.
"""

import numpy as np
from threadpoolctl import threadpool_limits

NEIGHBOR_COUNT = 6
_TREE_COUNT, _LEAF_SIZE = 8, 256


def find_neighbors(
    points: np.ndarray, radii: np.ndarray, query_count: int | None = None
) -> np.ndarray:
    """Returns pairs of indices: a point, and one of its nearest points within its radius.

    With `query_count`, only that many first points are paired, and only with the other points.
    """
    count = len(points) if query_count is None else query_count

    def search_tree(seed: int) -> np.ndarray:
        found = [np.empty((0, 2), int)]
        for leaf in _build_leaves(points, seed):
            queries = leaf[leaf < count]
            others = leaf if query_count is None else leaf[leaf >= count]
            if len(queries) and len(others):
                found.append(_search_leaf(points, radii, queries, others))
        return np.concatenate(found)

    if len(points) <= _LEAF_SIZE:
        return search_tree(0)
    with threadpool_limits(1):  # The matrix products are too small for threads to help.
        return _keep_nearest(points, np.concatenate([*map(search_tree, range(_TREE_COUNT))]))


def _build_leaves(points: np.ndarray, seed: int) -> list[np.ndarray]:
    """Splits the points recursively near their median along a random direction for each depth."""
    max_depth = (len(points) // _LEAF_SIZE).bit_length() + 1
    directions = np.random.default_rng(seed).standard_normal(
        (max_depth, points.shape[1]), "float32"
    )
    leaves, nodes = [], [(np.arange(len(points)), 0)]
    projections = directions @ points.T
    while nodes:
        indices, depth = nodes.pop()
        if len(indices) <= _LEAF_SIZE:
            leaves.append(indices)
            continue
        # Full leaves keep the time per point constant.
        middle = (-(-len(indices) // _LEAF_SIZE) // 2) * _LEAF_SIZE
        indices = indices[np.argpartition(projections[depth, indices], middle)]
        nodes += [(indices[:middle], depth + 1), (indices[middle:], depth + 1)]
    return leaves


def _search_leaf(
    points: np.ndarray, radii: np.ndarray, queries: np.ndarray, others: np.ndarray
) -> np.ndarray:
    center = points[others].mean(axis=0)  # Centering avoids cancellation in float32.
    first, second = points[queries] - center, points[others] - center
    distances = np.square(second).sum(axis=1) - 2 * first @ second.T
    distances[queries[:, None] == others] = np.inf
    limits = np.square(radii[queries]) - np.square(first).sum(axis=1)
    rows = np.flatnonzero(distances.min(axis=1) <= limits)
    distances, last = distances[rows], min(NEIGHBOR_COUNT, len(others)) - 1
    columns = np.argpartition(distances, last)[:, : last + 1]
    is_near = np.take_along_axis(distances, columns, axis=1) <= limits[rows, None]
    return np.column_stack([queries[rows][is_near.nonzero()[0]], others[columns[is_near]]])


def _keep_nearest(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns the nearest unique pairs of each first index."""
    first, second = np.divmod(np.unique(pairs[:, 0] * len(points) + pairs[:, 1]), len(points))
    distances = np.empty(len(first), "float32")
    for start in range(0, len(first), 4096):
        chunk = slice(start, start + 4096)
        distances[chunk] = np.square(points[first[chunk]] - points[second[chunk]]).sum(axis=1)
    order = np.lexsort((distances, first))
    ranks = np.arange(len(first)) - np.searchsorted(first, first)
    return np.column_stack([first, second[order]])[ranks < NEIGHBOR_COUNT]
