"""Fits a run's out-of-distribution score."""

import itertools
from typing import NamedTuple

import numpy as np

from keras_mcvsvm.data import Split
from keras_mcvsvm.data.preprocessing import UINT8_RANGE, convert_pixel_range
from keras_mcvsvm.layers import UnknownScore

_BLANK_COLORS = [
    *itertools.product((50, 210), repeat=3),
    *((level,) * 3 for level in (0, 128, 255)),
]
_NOISE_DEVIATIONS = (5, 15, 40, 100)
_SIGNIFICANCE_LEVEL = 0.05


class OutOfFold(NamedTuple):
    """Scores of the training images, each from a head fitted without that image's fold."""

    labels: np.ndarray
    scores: np.ndarray
    folds: np.ndarray  # -1 for an image that cannot be held out.

    @property
    def mask(self) -> np.ndarray:
        """The images that were held out; or all, if none could be."""
        return self.folds >= 0 if self.folds.max() >= 0 else np.ones(len(self.folds), bool)


def generate_outlier_images(shape: tuple[int, ...], pixel_range: tuple[float, float]) -> Split:
    """Returns blank and noisy frames, which could otherwise resemble a plain subject."""
    rng = np.random.default_rng(0)
    blanks = [np.broadcast_to(color[: shape[2]], shape) for color in _BLANK_COLORS]
    pixels = np.stack(blanks + [rng.normal(128, sigma, shape) for sigma in _NOISE_DEVIATIONS])
    images = convert_pixel_range(pixels.round().clip(0, 255), UINT8_RANGE, pixel_range)
    return Split(images.astype("float32"), np.arange(len(images)), np.arange(len(images)))


def fit_cross_validated_ood(
    features: np.ndarray, out_of_fold: OutOfFold, outliers: np.ndarray, supplied_count: int = 0
) -> UnknownScore:
    """Sets the threshold from each image's distance to the class means of the other folds.

    The last `supplied_count` images are a validation split that the user supplied. If the
    threshold flags significantly too many of them, as after augmentation, they alone set it.
    """
    from scipy.special import bdtr  # The binomial distribution function.

    (labels, scores, folds), mask = out_of_fold, out_of_fold.mask
    layer, distances = UnknownScore(), np.zeros(len(labels), "float32")
    for fold in np.unique(folds[mask]):
        held_out = folds == fold
        others = ~held_out if fold >= 0 else held_out
        layer.fit_classes(features[others], labels[others], scores.shape[1], outliers)
        distances[held_out] = layer.compute_distances(features[held_out])
    layer.fit_classes(features, labels, scores.shape[1], outliers)
    layer.fit_threshold(distances[mask], scores[mask])
    supplied = mask & (np.arange(len(mask)) >= len(mask) - supplied_count)
    if supplied.any():
        values = np.c_[distances, scores.max(axis=1), np.ones(len(mask))] @ layer.mixture.numpy()
        passed_count = np.sum(values[supplied] <= layer.threshold)
        if bdtr(passed_count, supplied.sum(), layer.pass_rate) < _SIGNIFICANCE_LEVEL:
            layer.fit_threshold(distances[supplied], scores[supplied])
    return layer
