"""Groups near-duplicates as 0.3 did: by chains of matching thumbnails of the resized images."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from keras_mcvsvm.data import duplicates, signatures, similarity
from keras_mcvsvm.data.dataset import Split
from keras_mcvsvm.data.preprocessing import PixelRange

_NEIGHBOR_COUNT = 6
_MAX_TRUSTED_GROUP_SIZE = 10
_CHUNK_SIZE = 4096


def assign_legacy_groups(splits: Sequence[Split], pixel_range: PixelRange) -> np.ndarray:
    side = min(max(min(splits[0].store.shape[1:3]) // 4, 8), 16)
    arrays = signatures.join_signatures(
        [signatures.compute_array_signatures(split, pixel_range, side) for split in splits]
    )
    _, unique, inverse = np.unique(arrays.digests, return_index=True, return_inverse=True)
    groups = duplicates.label_components(_find_pairs(arrays.thumbnails[unique]), len(unique))
    labels = np.concatenate([split.labels for split in splits])[unique]
    class_sizes = np.bincount(labels)
    # In a group that contains most of a class, only identical images are duplicates.
    for group in np.flatnonzero(np.bincount(groups) > _MAX_TRUSTED_GROUP_SIZE):
        members = np.flatnonzero(groups == group)
        if (2 * np.bincount(labels[members], minlength=len(class_sizes)) > class_sizes).any():
            groups[members] = len(groups) + members
    return groups[inverse]


def _find_pairs(thumbnails: np.ndarray) -> np.ndarray:
    side = similarity.COARSE_SIDE
    points = similarity.compute_descriptors(thumbnails, side, side)
    radius = similarity.COARSE_TOLERANCE * np.sqrt(points.shape[1])
    neighbors = KDTree(points).query(points, _NEIGHBOR_COUNT, distance_upper_bound=radius)[1]
    pairs = np.column_stack([np.arange(len(points)).repeat(_NEIGHBOR_COUNT), neighbors.ravel()])
    pairs = pairs[pairs[:, 1] < len(points)]  # KDTree returns that index for a missing neighbour.
    chunks = np.array_split(pairs, len(pairs) // _CHUNK_SIZE + 1)
    return np.concatenate([c[similarity.match_thumbnails(*thumbnails[c.T])] for c in chunks])
