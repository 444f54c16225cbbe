"""Upgrades the `trained_on.npz` of format 3, which has only thumbnails, in memory."""

from collections.abc import Sequence

import numpy as np

_POOL_SIZE = 4  # A thumbnail's side was a quarter of its image's, within bounds.


def migrate_training_index(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Returns an index of model inputs without any detail images, as for a run on arrays."""
    if len(arrays) > 1:
        return arrays
    sizes = np.tile(np.multiply(arrays[0].shape[1:3], _POOL_SIZE), (len(arrays[0]), 1))
    return [arrays[0], sizes, np.empty(0, int), np.empty(0, "uint8"), np.empty(0), np.array(False)]
