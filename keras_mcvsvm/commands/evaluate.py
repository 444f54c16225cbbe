"""`evaluate`: scores a finished run or a Keras model on labelled data."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_mcvsvm.data import LoadOptions, Source
from keras_mcvsvm.data.eval_data import check_label_kind, load_evaluation_data, select_splits
from keras_mcvsvm.data.preprocessing import PixelRange
from keras_mcvsvm.data.splitting import attach_duplicate_groups
from keras_mcvsvm.data.training_index import find_training_images
from keras_mcvsvm.evaluation.metrics import (
    compute_classification_metrics,
    compute_subset_metric,
    list_thresholds,
)
from keras_mcvsvm.evaluation.plots import plot_test_results
from keras_mcvsvm.evaluation.predictions import Predictions, concatenate_field
from keras_mcvsvm.evaluation.report import Report
from keras_mcvsvm.evaluation.text_summary import summarize_evaluation
from keras_mcvsvm.inference.calibration import Calibration, get_class_logits, infer_activation
from keras_mcvsvm.inference.classifier import AnyCalibration, Classifier
from keras_mcvsvm.inference.features import FeatureExtractor, compute_weights_digest
from keras_mcvsvm.inference.model_scoring import Predictor, ScoringOptions, open_data, score_data
from keras_mcvsvm.inference.runtime import Outputs
from keras_mcvsvm.ops.activations import get_output_activations
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.file_io import write_json
from keras_mcvsvm.runs.manifest import EVALUATION
from keras_mcvsvm.runs.output_directory import check_output_directory, open_output_directory
from keras_mcvsvm.runs.run import Run
from keras_mcvsvm.training.tasks import get_task
from keras_mcvsvm.validation import raise_invalid_argument


class _Evaluation(NamedTuple):
    """The predictions of a run or a model, from which the metrics and the report follow."""

    title: str
    model_digest: str
    predictions: list[Predictions]
    calibration: AnyCalibration | None
    model_class_names: Sequence[str]
    class_names: Sequence[str]  # The model's classes, followed by the data's other classes.
    pixel_range: PixelRange | None  # None if there are no images to show.
    knows_training_data: bool = False


def evaluate(
    run: str | os.PathLike[str] | keras.Model | Classifier,
    data: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    split: str = "auto",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    class_names: Sequence[str] | None = None,
    pixel_range: tuple[float, float] | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_pattern: str | None = None,
    groups: Any = True,
    group_column: str | None = None,
    group_pattern: str | None = None,
) -> dict[str, Any]:
    """Scores labelled data, and writes `metrics.json`, `predictions.csv` and `report.html`.

    A run preprocesses the data as in its training. A Keras model gets arrays and `tf.data`
    elements unchanged, and files as `keras.utils.image_dataset_from_directory` loads them.

    Args:
        run: A finished run directory, a Keras model or the result of `calibrate`.
        data: Any source that `load_data` accepts; for a Keras model, also inputs that are not
            images. It may have a subset of the classes. Other classes are excluded from the
            accuracy.
        out: The output directory. For a run, the default is a new one, `run/evaluation-1` and so
            on. For a model, nothing is written by default.
        split: `"auto"` scores the data's test split if it has one, and otherwise `"all"`. The
            other values are `"train"`, `"val"` and `"test"`.
        skip_unreadable: Whether to skip files that are missing or cannot be decoded.
        overwrite: Whether to replace an evaluation in `out`, or to write beside other files.
        class_names: For a model, the name of each class in the order of its outputs. Defaults to
            the data's class names, which are in alphabetical order for files.
        pixel_range: For a model and image files, the input values of black and white. It is
            required unless the model itself scales pixels from 0 to 255.
        file_column: As in `load_data`.
        label_column: As in `load_data`.
        split_column: As in `load_data`.
        label_pattern: As in `load_data`.
        groups: As in `load_data`. A run's confidence intervals account for the groups.
        group_column: As in `load_data`.
        group_pattern: As in `load_data`.

    Returns:
        The contents of `metrics.json`, and the output directory or None as `out`.

    Raises:
        ValueError: If the run is unfinished, or the data does not fit the model.
        FileExistsError: If `out` is not empty and `overwrite` is false.

    Example:
        ```python
        accuracy = km.evaluate("runs/photos", "more_photos/")["accuracy"]
        km.evaluate(model, test_dataset, out="evaluation")
        ```
    """
    run_path = expand_path(run) if isinstance(run, str | os.PathLike) else None
    if out is None and run_path:
        candidates = (run_path / f"evaluation-{number}" for number in itertools.count(1))
        out = next(path for path in candidates if not path.exists())
    if out is not None:
        check_output_directory(out := expand_path(out), EVALUATION, overwrite)
    load_options = LoadOptions(
        skip_unreadable=skip_unreadable,
        file_column=file_column,
        label_column=label_column,
        split_column=split_column,
        label_pattern=label_pattern,
        groups=groups,
        group_column=group_column,
        group_pattern=group_pattern,
    )
    if run_path:
        for name, value in (("class_names", class_names), ("pixel_range", pixel_range)):
            if value is not None:
                raise_invalid_argument(name, "None for a run, which records it", value)
        result = _predict_with_run(run_path, data, split, load_options)
    else:
        if group_column or group_pattern or not isinstance(groups, bool):
            raise ValueError("Groups apply only to a run directory. Received a Keras model.")
        load_options = dataclasses.replace(load_options, groups=False)
        options = ScoringOptions(
            class_names, pixel_range, load_options, with_report=out is not None
        )
        result = _predict_with_model(run, data, split, options)

    metrics = compute_classification_metrics(result.predictions, result.model_class_names)
    metrics |= _compute_novelty_metrics(result.predictions, result.knows_training_data)
    metrics |= list_thresholds(result.calibration, result.model_class_names)
    metrics["model_sha256"] = result.model_digest
    if out is not None:
        source = os.fspath(data) if isinstance(data, str | os.PathLike) else None
        metadata = {"run": run_path and str(run_path), "source": source}
        _write_evaluation(out, result, metrics, metadata, overwrite)
    return metrics | {"out": out and str(out)}


def _predict_with_run(path: Path, data: Source, split: str, options: LoadOptions) -> _Evaluation:
    run = Run.load(path)
    digest, index = run.compute_model_digest(), run.load_training_index()
    extractor = FeatureExtractor(run.classifier.backbone, cached=run.has_frozen_backbone())
    pixel_range, predictions = run.preprocessing.pixel_range, []
    options = dataclasses.replace(options, multi_label=run.classifier.multi_label)
    splits, names = load_evaluation_data(data, run.preprocessing, run.class_names, split, options)
    check_label_kind(next(iter(splits.values())).labels, run.classifier.multi_label)
    splits = attach_duplicate_groups(splits, pixel_range)
    extractor.extract_splits(list(splits.values()))
    for name, images in splits.items():
        is_new = index is not None and ~find_training_images(images, index, pixel_range)
        outputs = run.classifier.predict_from_features(extractor.get_features(images))
        predictions.append(Predictions.from_outputs(name, images, outputs, is_new))
    title, has_thumbnails = f"Run {path.resolve().name}", index is not None
    return _Evaluation(
        title,
        digest,
        predictions,
        run.classifier.calibration,
        run.class_names,
        names,
        pixel_range,
        has_thumbnails,
    )


def _predict_with_model(
    model: Any, source: Source, split: str, options: ScoringOptions
) -> _Evaluation:
    if not isinstance(model, keras.Model | Classifier):
        raise_invalid_argument("run", "a run directory or a Keras model", model)
    classifier = (
        model if isinstance(model, Classifier) else Classifier.from_user_model(model, [], None)
    )
    if options.class_names is None and classifier.class_names:
        options = dataclasses.replace(options, class_names=classifier.class_names)
    data = open_data(classifier, source, options)
    data = dataclasses.replace(data, splits=select_splits(data.splits, split))
    predictor = Predictor(classifier.inference_model, classifier.compute_outputs)
    scored = score_data(predictor, data, options.class_names, options.with_report)
    splits = scored.splits
    if scored.pixel_range:
        splits = attach_duplicate_groups(splits, scored.pixel_range)

    labels = next(iter(splits.values())).labels
    scores = np.concatenate([outputs["scores"] for outputs in scored.outputs.values()])
    activation, hidden_activation = get_output_activations(classifier.network)[0], None
    if activation is None and not classifier.calibration:
        # The scores are still probabilities if the backend attached no logits either.
        activation = hidden_activation = infer_activation(scores)
    is_single_label = activation == "softmax" or isinstance(classifier.calibration, Calibration)
    check_label_kind(labels, not is_single_label)
    predictions = []
    for name, outputs in scored.outputs.items():
        logits = get_class_logits(outputs["scores"], hidden_activation)
        if not classifier.calibration:
            outputs = {
                **outputs,
                **_apply_own_activation(logits, scores.shape[1], labels.ndim == 2),
            }
        outputs = {**outputs, "scores": logits}
        predictions.append(Predictions.from_outputs(name, splits[name], outputs, held_out=False))
    return _Evaluation(
        f"Model {classifier.model.name}",
        compute_weights_digest(classifier.model),
        predictions,
        classifier.calibration,
        scored.class_names[: max(scores.shape[1], 2)],
        scored.class_names,
        scored.pixel_range,
    )


def _apply_own_activation(logits: np.ndarray, unit_count: int, multi_label: bool) -> Outputs:
    """Returns the probabilities of an uncalibrated model: the softmax or sigmoid of its logits."""
    from scipy.special import expit, softmax

    if multi_label:
        return {"probabilities": expit(logits), "predicted": logits > 0}
    return {"probabilities": expit(logits) if unit_count == 1 else softmax(logits, axis=1)}


def _write_evaluation(
    out: Path,
    result: _Evaluation,
    metrics: dict[str, Any],
    metadata: dict[str, Any],
    overwrite: bool,
) -> None:
    inputs = [expand_path(metadata["source"])] if metadata["source"] else []
    title = f"{result.title} (model {result.model_digest[:8]}) on "
    title += inputs[0].resolve().name if inputs else "data in memory"
    summary, predictions = summarize_evaluation(metrics), result.predictions
    report = Report(title, summary, metrics, result.class_names, result.pixel_range, predictions)
    with open_output_directory(
        out,
        EVALUATION,
        {},
        metadata,
        overwrite=overwrite,
        output_names=EVALUATION.files,
        inputs=inputs,
    ) as directory:
        with tempfile.TemporaryDirectory() as figures:
            plot_test_results(
                Path(figures).joinpath, predictions, result.model_class_names, metrics
            )
            report.write(directory.register_file, list(Path(figures).iterdir()))
        write_json(directory.register_file(EVALUATION.marker), metrics)


def _compute_novelty_metrics(
    predictions: Sequence[Predictions], knows_training_data: bool
) -> dict[str, Any]:
    """Returns the metrics on unseen images and on unknown classes."""

    def compute_mean(values: np.ndarray | None, mask: np.ndarray) -> float | None:
        return float(values[mask].mean()) if values is not None and mask.any() else None

    is_known, is_new = (concatenate_field(predictions, f) for f in ("is_known", "held_out"))
    metric = get_task(predictions[0].labels.ndim == 2).metric
    flags = None if predictions[0].unknown is None else concatenate_field(predictions, "unknown")
    return {
        "trained_on": int(np.sum(is_known & ~is_new)) if knows_training_data else None,
        f"{metric}_on_new": compute_subset_metric(predictions, is_new[is_known]),
        "unknown_share": compute_mean(flags, is_known),
        "images_of_other_classes": int(np.sum(~is_known)),
        "unknown_share_of_other_classes": compute_mean(flags, ~is_known),
    }
