"""Average precision: exact for arrays, and as a streaming Keras metric."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.ops.labels import parse_batch
from keras_mcvsvm.validation import check_integer

# Every step sums the whole histogram, so many labels get fewer bins each.
_MIN_BINS, _MAX_BINS, _TOTAL_BINS = 128, 2048, 2**18


def compute_average_precisions(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each column's mean precision at its positives' scores; NaN if it has none."""
    precisions = np.full(scores.shape[1], np.nan)
    for index in np.flatnonzero(labels.any(axis=0)):
        costs = -scores[:, index]
        positives = np.sort(costs[labels[:, index] > 0])
        true_counts, counts = (
            x.searchsorted(positives, "right") for x in (positives, np.sort(costs))
        )
        precisions[index] = np.mean(true_counts / counts)
    return precisions


def compute_mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Averages over the labels that have a positive; 0 if none has."""
    return float(np.nanmean(compute_average_precisions(scores, labels))) if labels.any() else 0.0


@keras.saving.register_keras_serializable("keras_mcvsvm")
class MeanAveragePrecision(keras.metrics.Metric):
    """The mean average precision of multi-label scores, from a histogram of each label's scores.

    Unlike `keras.metrics.AUC`, it takes unbounded scores and skips labels without a positive.

    Args:
        num_classes: The number of labels.

    Example:
        >>> float(MeanAveragePrecision(2)([[1, 0], [0, 1]], [[2.0, 1.0], [-1.0, 0.0]]))
        0.75
    """

    def __init__(
        self, num_classes: int, name: str = "mean_average_precision", dtype: str | None = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_classes = check_integer("num_classes", num_classes, 1)
        self.bin_count = min(max(_TOTAL_BINS // num_classes, _MIN_BINS), _MAX_BINS)
        self._direction = "up"  # This tells EarlyStopping and ModelCheckpoint to maximise it.
        # Per label and bin, by descending score: the weight of the positives, and of all samples.
        shape = (num_classes, self.bin_count, 2)
        self.histogram = self.add_variable(shape, "zeros", name="histogram")

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        scores, labels = parse_batch(
            y_true, y_pred, sample_weight, ranking_only=True, multi_label=True
        )
        size = self.bin_count
        positions = ops.cast((1 - ops.softsign(scores)) * (size / 2), "int32")
        bins = ops.clip(positions, 0, size - 1) + size * ops.arange(self.num_classes)
        weights = (labels.weights + labels.nan_mask)[:, None, None]
        counts = ops.stack([labels.soft_labels, ops.ones_like(scores)], axis=-1) * weights
        shape = (self.num_classes * size, 2)
        sums = ops.scatter(ops.reshape(bins, (-1, 1)), ops.reshape(counts, (-1, 2)), shape)
        self.histogram.assign_add(ops.cast(ops.reshape(sums, self.histogram.shape), self.dtype))

    def result(self) -> Tensor:
        histogram = ops.convert_to_tensor(self.histogram)
        true_counts, counts = ops.unstack(ops.cumsum(histogram, axis=1), axis=-1)
        sums = ops.sum(histogram[..., 0] * ops.divide_no_nan(true_counts, counts), axis=1)
        totals = true_counts[:, -1]
        return ops.divide_no_nan(
            ops.sum(ops.divide_no_nan(sums, totals)), ops.sum(ops.sign(totals))
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}
