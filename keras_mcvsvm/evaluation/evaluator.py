"""Calibrates a trained classifier on held-out images, and scores the test split."""

import dataclasses
from typing import Any

import numpy as np

from keras_mcvsvm.data import Dataset, duplicates, groups
from keras_mcvsvm.evaluation import metrics
from keras_mcvsvm.evaluation.predictions import Predictions
from keras_mcvsvm.inference import ood
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.layers import UnknownScore
from keras_mcvsvm.training.result import TrainingResult
from keras_mcvsvm.training.tasks import get_task

# These metrics get the prefix `test_` in a run's `metrics.json`.
_PREFIXED_METRICS = (
    *("accuracy", "images", "interval", "balanced_accuracy", "balanced_interval", "groups"),
    *("mean_average_precision", "sample_size", "macro_f1", "micro_f1", "exact_match"),
)


def calibrate_classifier(
    result: TrainingResult, data: Dataset, with_ood: bool = True
) -> Classifier:
    """Returns the classifier with its calibration, and optionally its unknown score.

    A multi-label classifier has no unknown score, as it can predict no class.
    """
    scores, labels = result.get_held_out_scores(data.val)
    calibration = get_task(data.multi_label).calibration_class.fit(scores, labels, activation=None)
    layer = None
    if with_ood and not data.multi_label:
        features = [result.extractor.get_features(split) for split in result.train_splits]
        outliers = result.extractor.compute_features(
            ood.generate_outlier_images(data.image_shape, data.pixel_range)
        )
        if result.out_of_fold and result.is_cross_validated:
            is_supplied = "val" in data.supplied_splits and len(features) > 1
            layer = ood.fit_cross_validated_ood(
                np.concatenate(features), result.out_of_fold, outliers, is_supplied * len(data.val)
            )
        else:
            train_labels, val = (
                result.train_splits[0].labels,
                result.extractor.get_features(data.val),
            )
            layer = UnknownScore().adapt(features[0], train_labels, val, scores, outliers)
    return dataclasses.replace(result.classifier, calibration=calibration, unknown=layer)


def evaluate_test_split(
    result: TrainingResult, classifier: Classifier, data: Dataset
) -> tuple[Predictions, dict[str, Any]]:
    """Returns the test predictions, and the run's metrics."""
    features, task = result.extractor.get_features(data.test), get_task(data.multi_label)
    test = Predictions.from_outputs(
        "test", data.test, classifier.predict_from_features(features), held_out=True
    )
    summary = metrics.compute_classification_metrics([test], data.class_names)
    is_duplicate = duplicates.find_split_leaks(data, "test") | duplicates.find_label_conflicts(
        data, "test"
    )
    val_scores, val_labels = result.get_held_out_scores(data.val)
    return test, {
        **{f"test_{k}" if k in _PREFIXED_METRICS else k: value for k, value in summary.items()},
        f"test_{task.metric}_without_copies": metrics.compute_subset_metric([test], ~is_duplicate),
        "test_images_without_copies": int(np.sum(~is_duplicate)),
        "copies": duplicates.count_duplicates(data),
        **_describe_groups(data),
        f"val_{task.metric}": task.compute_metric(val_scores, val_labels),
        "val_images": len(val_labels),
        **({} if data.multi_label else _compute_feature_metrics(result, data)),
        **metrics.list_thresholds(classifier.calibration, data.class_names),
        **({} if test.unknown is None else {"unknown_share": float(test.unknown.mean())}),
        **({"chosen": result.selection} if result.selection else {}),
    }


def _describe_groups(data: Dataset) -> dict[str, Any]:
    if not data.group_source:
        return {}
    shared_count = int(groups.find_shared_groups(data, "test").sum())
    return {"grouped_by": data.group_source, "test_images_in_shared_groups": shared_count}


def _compute_feature_metrics(result: TrainingResult, data: Dataset) -> dict[str, Any]:
    test, val = map(result.extractor.get_features, (data.test, data.val))
    neighbors = metrics.predict_nearest_neighbor(test, val, data.val.labels)
    return {
        "scatter_ratio": metrics.compute_scatter_ratio(test, data.test.labels),
        "nearest_neighbour_accuracy": float(np.mean(neighbors == data.test.labels)),
    }


def predict_training_splits(
    result: TrainingResult, classifier: Classifier, data: Dataset
) -> list[Predictions]:
    """Returns the training and validation predictions, out of fold where those exist."""
    out_of_fold, start, predictions = result.out_of_fold, 0, []
    probe = classifier
    if out_of_fold and data.multi_label and not result.is_cross_validated:
        # Label issues are ranked by probability, and the fine-tuned model's scale is another.
        calibration = MultiLabelCalibration.fit(out_of_fold.scores, out_of_fold.labels, None)
        probe = dataclasses.replace(classifier, calibration=calibration)
    for name, split in (("train", result.train_splits[0]), ("val", data.val)):
        rows, start = slice(start, start + len(split)), start + len(split)
        held_out: Any = name == "val"
        if out_of_fold and rows.stop <= len(out_of_fold.folds):
            outputs = probe.predict_from_scores(out_of_fold.scores[rows])
            held_out = out_of_fold.folds[rows] >= 0
        else:
            outputs = classifier.predict_from_scores(result.compute_scores(split))
        predictions.append(Predictions.from_outputs(name, split, outputs, held_out))
    return predictions
