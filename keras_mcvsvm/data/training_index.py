"""The signatures that a run stores, by which `evaluate` recognizes its training images."""

from collections.abc import Sequence

import numpy as np

from keras_mcvsvm.data import similarity
from keras_mcvsvm.data.dataset import Split
from keras_mcvsvm.data.duplicates import match_images
from keras_mcvsvm.data.preprocessing import PixelRange
from keras_mcvsvm.data.signatures import (
    DETAIL_SIDE,
    Signatures,
    compute_array_signatures,
    read_file_signatures,
)
from keras_mcvsvm.migrations.training_index import migrate_training_index


def build_training_index(splits: Sequence[Split], pixel_range: PixelRange) -> list[np.ndarray]:
    """Returns the arrays that `find_training_images` takes.

    A detail image reveals more than a thumbnail, so it is kept only for an image whose thumbnail
    is known to be ambiguous.
    """
    matches = match_images(splits, pixel_range)
    signatures, indices = matches.signatures, np.flatnonzero(matches.has_lookalike)
    details = np.empty((len(indices), DETAIL_SIDE, DETAIL_SIDE), "uint8")
    for row, index in enumerate(indices.tolist()):
        details[row] = signatures.read_detail(index)
    is_from_files = np.array(read_file_signatures(splits[0]) is not None)
    max_distances = matches.max_distances[indices]
    return [signatures.thumbnails, signatures.sizes, indices, details, max_distances, is_from_files]


def find_training_images(
    split: Split, index: Sequence[np.ndarray], pixel_range: PixelRange
) -> np.ndarray:
    """Returns a mask of the images in `split` that are near-duplicates of training images."""
    thumbnails, sizes, indices, details, max_distances, is_from_files = migrate_training_index(
        index
    )
    known = Signatures(
        thumbnails, sizes, np.arange(len(sizes)), lambda i: details[np.searchsorted(indices, i)]
    )
    # Signatures of the model's inputs are comparable only with others of those.
    file_signatures = read_file_signatures(split) if is_from_files else None
    side = max(thumbnails.shape[1:3])
    queries = file_signatures or compute_array_signatures(split, pixel_range, side)
    _, unique, inverse = np.unique(queries.digests, return_index=True, return_inverse=True)
    queries = queries.subset(unique)
    pairs = similarity.find_similar_pairs(queries, known)
    is_match = ~np.isin(pairs[:, 1], indices)
    detailed = pairs[~is_match]
    queries = queries.cache_details(len(np.unique(detailed[:, 0])))
    limits = np.minimum(
        similarity.compute_max_distances(queries, known, detailed),
        max_distances[np.searchsorted(indices, detailed[:, 1])].clip(similarity.MIN_DISTANCE),
    )
    is_match[~is_match] = similarity.compute_distances(queries, known, detailed) <= limits
    return np.isin(inverse, pairs[is_match, 0])
