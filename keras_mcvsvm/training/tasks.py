"""What differs between single-label and multi-label training: the metric and the decision rule."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_mcvsvm.data import Split, groups
from keras_mcvsvm.formatting import compute_wilson_interval, format_accuracy, format_interval
from keras_mcvsvm.inference.calibration import Calibration
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.ops import average_precision
from keras_mcvsvm.training import logit_adjustment


class Task:
    """Single-label classification, in which the class with the highest score is predicted."""

    metric = "accuracy"  # The key in logs and result files of the metric that selects models.
    calibration_class: Any = Calibration
    head_gain: float | None = None

    @property
    def title(self) -> str:
        return self.metric.replace("_", " ")

    def compute_metric(
        self, scores: np.ndarray, labels: np.ndarray, prior: str = "training"
    ) -> float:
        return logit_adjustment.compute_accuracy(scores, labels, prior)

    def compute_sample_size(self, labels: np.ndarray) -> int:
        """Returns the number of Bernoulli trials whose mean has the variance of the metric."""
        return len(labels)

    def compute_effective_size(self, splits: Sequence[Split]) -> int:
        """Returns the sample size of the splits, in which a group counts as one trial."""
        size = self.compute_sample_size(np.concatenate([split.labels for split in splits]))
        ids = groups.concatenate_group_ids(splits)
        return size if ids is None else math.ceil(size * groups.compute_sampling_efficiency(ids))

    def format_metric(self, value: float, sample_size: int, image_count: int) -> str:
        return format_accuracy(value, image_count, sample_size)

    def describe_metric(self, value: float, splits: Sequence[Split]) -> str:
        return self.format_metric(value, self.compute_effective_size(splits), sum(map(len, splits)))

    def fit_offsets(
        self,
        prior: str,
        train_labels: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        weighted: bool,
    ) -> np.ndarray:
        """Returns what to add to the head's bias, given held-out `scores` and `labels`."""
        return logit_adjustment.fit_logit_adjustment(prior, train_labels, scores, labels, weighted)


class MultiLabelTask(Task):
    """Multi-label classification, in which every class with a positive score is predicted."""

    metric = "mean_average_precision"
    calibration_class = MultiLabelCalibration
    head_gain = 1.0  # That of a binary SVM.

    def compute_metric(
        self, scores: np.ndarray, labels: np.ndarray, prior: str = "training"
    ) -> float:
        return average_precision.compute_mean_average_precision(scores, labels)

    def compute_sample_size(self, labels: np.ndarray) -> int:
        """Each label's average precision is treated as a proportion of its positives."""
        counts = labels.sum(axis=0)[labels.any(axis=0)]
        return round(len(counts) ** 2 / np.sum(1 / counts)) if len(counts) else 1

    def format_metric(self, value: float, sample_size: int, image_count: int) -> str:
        return f"{value:.1%} ({format_interval(*compute_wilson_interval(value, sample_size))})"

    def fit_offsets(
        self,
        prior: str,
        train_labels: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        weighted: bool,
    ) -> np.ndarray:
        """Moves each label's threshold to a score of 0."""
        return -MultiLabelCalibration.fit(scores, labels, None).score_thresholds.astype("float32")


def get_task(multi_label: bool) -> Task:
    return MultiLabelTask() if multi_label else Task()


def find_task(keys: Iterable[str]) -> Task:
    """Returns the task whose results have these keys: metrics, a history or a comparison's row."""
    return get_task(any(key.endswith(MultiLabelTask.metric) for key in keys))
