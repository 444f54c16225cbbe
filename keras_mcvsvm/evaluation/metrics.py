"""Metrics of predictions and of features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_mcvsvm.data import groups
from keras_mcvsvm.evaluation.predictions import Predictions, concatenate_field, select_known_classes
from keras_mcvsvm.formatting import compute_wilson_interval
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.ops.average_precision import compute_average_precisions
from keras_mcvsvm.training.tasks import MultiLabelTask

_CONFIDENCE_BINS = 15


def compute_classification_metrics(
    scored: Sequence[Predictions], class_names: Sequence[str]
) -> dict[str, Any]:
    """Computes accuracy, recall, precision and calibration error over the model's classes."""
    if scored[0].labels.ndim == 2:
        return _compute_multi_label_metrics(scored, class_names)
    labels, predicted, confidence = select_known_classes(
        scored, "labels", "predicted", "probability"
    )
    is_correct, class_count = labels == predicted, len(class_names)
    support = np.bincount(labels, minlength=class_count)
    true_positives = np.bincount(labels, is_correct, minlength=class_count)
    recalls = true_positives[support > 0] / support[support > 0]
    accuracy, balanced_accuracy = float(is_correct.mean()), float(recalls.mean())
    # The mean recall has the variance of an accuracy on this many class-balanced images.
    effective_count = float(len(recalls) ** 2 / np.sum(1 / support[support > 0]))
    efficiency, group_metrics = _compute_group_metrics(scored, is_correct)
    sample_size, effective_count = efficiency * len(labels), efficiency * effective_count

    def divide_true_positives(totals: np.ndarray) -> dict[str, float | None]:
        rows = zip(class_names, true_positives, totals, strict=False)
        return {name: float(count / total) if total else None for name, count, total in rows}

    return {
        "accuracy": accuracy,
        "images": len(labels),
        "interval": list(compute_wilson_interval(accuracy, sample_size)),
        **(group_metrics and group_metrics | {"sample_size": sample_size}),
        "balanced_accuracy": balanced_accuracy,
        "balanced_interval": list(compute_wilson_interval(balanced_accuracy, effective_count)),
        "calibration_error": compute_calibration_error(confidence, is_correct),
        "per_class_accuracy": divide_true_positives(support),
        "per_class_precision": divide_true_positives(np.bincount(predicted, minlength=class_count)),
        "per_class_images": dict(zip(class_names, support.tolist(), strict=False)),
    }


def _compute_group_metrics(
    scored: Sequence[Predictions], is_correct: np.ndarray
) -> tuple[float, dict[str, Any]]:
    """Returns the factor by which groups reduce the sample size, and their entry in the metrics."""
    if (ids := groups.concatenate_group_ids([predictions.split for predictions in scored])) is None:
        return 1, {}
    ids = ids[concatenate_field(scored, "is_known")]
    return groups.compute_sampling_efficiency(ids, is_correct), {"groups": len(np.unique(ids))}


def _compute_multi_label_metrics(
    scored: Sequence[Predictions], class_names: Sequence[str]
) -> dict[str, Any]:
    fields = "labels", "predicted", "scores", "probabilities"
    labels, predicted, scores, probabilities = select_known_classes(scored, *fields)
    task, support, predicted_counts = MultiLabelTask(), labels.sum(axis=0), predicted.sum(axis=0)
    mean, sample_size = task.compute_metric(scores, labels), task.compute_sample_size(labels)
    efficiency, group_metrics = _compute_group_metrics(scored, (predicted == labels).all(axis=1))
    sample_size = math.ceil(efficiency * sample_size)
    true_positives, totals = (predicted & (labels > 0)).sum(axis=0), support + predicted_counts
    with np.errstate(invalid="ignore"):
        per_class = {
            "average_precision": compute_average_precisions(scores, labels),
            "precision": true_positives / predicted_counts,
            "recall": true_positives / support,
            "f1": 2 * true_positives / totals,
            "images": support,
        }
    return {
        task.metric: mean if support.any() else None,
        "images": len(labels),
        "interval": list(compute_wilson_interval(mean, sample_size)) if support.any() else None,
        "sample_size": sample_size,
        **group_metrics,
        "macro_f1": float(per_class["f1"][support > 0].mean()) if support.any() else None,
        "micro_f1": float(2 * true_positives.sum() / totals.sum()) if support.any() else None,
        "exact_match": float((predicted == labels).all(axis=1).mean()),
        # Over all pairs of image and class, the many certain negatives would hide any error.
        "calibration_error": compute_calibration_error(probabilities[predicted], labels[predicted])
        if predicted.any()
        else None,
    } | {
        f"per_class_{key}": {
            name: None if np.isnan(value) else value
            for name, value in zip(class_names, values.tolist(), strict=False)
        }
        for key, values in per_class.items()
    }


def list_thresholds(calibration: object, class_names: Sequence[str]) -> dict[str, Any]:
    """Returns the entry of `metrics.json` for a multi-label calibration's thresholds, if any."""
    if not isinstance(calibration, MultiLabelCalibration):
        return {}
    return {"per_class_threshold": dict(zip(class_names, calibration.thresholds, strict=True))}


def compute_subset_metric(scored: Sequence[Predictions], mask: np.ndarray) -> float | None:
    """Returns the task's metric on the images in `mask`, which has an entry per known image."""
    if not mask.any():
        return None
    labels, predicted = (x[mask] for x in select_known_classes(scored, "labels", "predicted"))
    if labels.ndim == 1:
        return float(np.mean(predicted == labels))
    scores = select_known_classes(scored, "scores")[0][mask]
    return MultiLabelTask().compute_metric(scores, labels) if labels.any() else None


def predict_nearest_neighbor(
    features: np.ndarray, reference: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Returns the label of the nearest row of `reference`, for each row of `features`."""
    from sklearn.metrics import pairwise_distances_argmin

    return labels[pairwise_distances_argmin(features, reference)]


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """The expected calibration error, over equal-width confidence bins."""
    bins = np.minimum((_CONFIDENCE_BINS * confidence).astype(int), _CONFIDENCE_BINS - 1)
    return float(np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(is_correct))


def compute_scatter_ratio(features: np.ndarray, labels: np.ndarray) -> float | None:
    """The trace of the within-class scatter over that of the between-class scatter."""
    within = between = 0.0
    center = features.mean(axis=0, dtype="float64")
    for label in np.unique(labels):
        members = features[labels == label].astype("float64")
        within += len(members) * members.var(axis=0).sum()
        between += len(members) * np.square(members.mean(axis=0) - center).sum()
    return float(within / between) if between > 0 else None
