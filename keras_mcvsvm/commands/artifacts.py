"""The last steps of `train` and `tune`: from a configuration to the files of a run."""

import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_mcvsvm.commands.export import export_run_saved_model
from keras_mcvsvm.data import Dataset
from keras_mcvsvm.data.summary import list_split_assignments
from keras_mcvsvm.data.training_index import build_training_index
from keras_mcvsvm.evaluation import evaluator
from keras_mcvsvm.evaluation.predictions import Predictions
from keras_mcvsvm.evaluation.text_summary import summarize_run
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.runs.file_io import write_csv, write_json
from keras_mcvsvm.runs.manifest import (
    CHECKPOINT_FILE,
    EXPORT_FILES,
    LINEAR_MODEL_PLOTS,
    MULTI_LABEL_FILES,
    RUN,
    SINGLE_LABEL_FILES,
)
from keras_mcvsvm.runs.owned_files import OutputDirectory
from keras_mcvsvm.runs.run import Run
from keras_mcvsvm.runs.staging import STAGING
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.model_factory import get_input_size
from keras_mcvsvm.training.result import TrainingResult
from keras_mcvsvm.training.trainer import Trainer

_log = logging.getLogger(__name__)
_EXPORT_CHECK_IMAGES = 4


def list_run_files(config: TrainingConfig, tensorboard: bool = False) -> set[str]:
    """Returns the names that a run with this configuration writes."""
    names = set(RUN.files) - {*EXPORT_FILES.values(), *(() if tensorboard else ["logs"])}
    names -= set(SINGLE_LABEL_FILES if config.multi_label else MULTI_LABEL_FILES)
    return names - set(LINEAR_MODEL_PLOTS) if get_backbone(config.backbone).is_trainable else names


def get_verbosity(verbose: bool) -> int:
    """Returns Keras' `verbose`: a progress bar on a terminal, and one line per epoch in a log."""
    return 0 if not verbose else 1 if sys.stdout.isatty() else 2


def complete_run(
    directory: OutputDirectory,
    config: TrainingConfig,
    trainer: Trainer,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
) -> dict[str, Any]:
    """Trains, calibrates, evaluates, saves, reports and exports. Returns the metrics."""
    data, start_time = trainer.data, time.perf_counter()
    _log.info("%s", _describe_training(config, trainer))
    checkpoint = directory.register_file(CHECKPOINT_FILE)
    result = trainer.fit(config, FitOptions(checkpoint, callbacks, get_verbosity(verbose)))
    seconds = time.perf_counter() - start_time

    run = Run(directory.path, evaluator.calibrate_classifier(result, data), data.preprocessing)
    test, metrics = evaluator.evaluate_test_split(result, run.classifier, data)
    run.save(directory, build_training_index(result.train_splits, data.pixel_range))
    write_csv(
        directory.register_file("splits.csv"), list_split_assignments(data, result.train_splits[0])
    )
    metrics["model_sha256"] = run.compute_model_digest()
    others = evaluator.predict_training_splits(result, run.classifier, data)
    write_run_report(directory, config, result, data, metrics, test, others)

    metrics |= {"history": dict(result.history), "seconds": seconds, "devices": result.devices}
    try:
        _export_run(directory, run, data)
    except Exception as error:  # TensorFlow's errors have no narrower base class.
        write_json(directory.register_file(RUN.marker), metrics)
        raise RuntimeError(_describe_export_failure(directory, error)) from error
    write_json(directory.register_file(RUN.marker), metrics)
    checkpoint.unlink(missing_ok=True)
    return metrics


def _describe_training(config: TrainingConfig, trainer: Trainer) -> str:
    name, devices = escape_text(config.backbone), trainer.devices
    if not config.uses_linear_probe:
        return f"Training {name} with the {config.loss} loss on {devices}"
    size = "x".join(map(str, get_input_size(config, trainer.data.image_shape)))
    text = f"Fitting the {config.loss} linear probe on the features of {name} at {size}; "
    if config.uses_gradient_descent:
        return f"{text}then fine-tuning on {devices}"
    return f"{text}--fine-tune would also train the backbone"


def _get_run_path(directory: OutputDirectory) -> Path:
    return directory.path.parent if directory.path.name == STAGING else directory.path


def _export_run(directory: OutputDirectory, run: Run, data: Dataset) -> None:
    if keras.backend.backend() == "tensorflow":
        export_run_saved_model(directory, run, data.val.images(slice(_EXPORT_CHECK_IMAGES)))
    else:
        advice = "For a SavedModel, run `keras-mcvsvm export %s` on the TensorFlow backend"
        _log.info(advice, _get_run_path(directory))


def _describe_export_failure(directory: OutputDirectory, error: Exception) -> str:
    message = f"The SavedModel export failed: {error}\n"
    message += f"The model, the metrics and the report are complete in {directory.path}. "
    if (path := _get_run_path(directory)) == directory.path:
        return message + f"To retry the export, run `keras-mcvsvm export {path}`."
    return message + f"{path} keeps its previous model. To retry, repeat the command."


def write_run_report(
    directory: OutputDirectory,
    config: TrainingConfig,
    result: TrainingResult,
    data: Dataset,
    metrics: dict[str, Any],
    test: Predictions,
    others: Sequence[Predictions],
) -> None:
    from keras_mcvsvm.evaluation import plots, report  # Matplotlib would delay the first step.

    figures: list[Path] = []

    def add_figure(name: str) -> Path:
        figures.append(directory.register_file(name))
        return figures[-1]

    names, features = data.class_names, result.extractor.get_features(data.test)
    plots.plot_test_results(add_figure, [test], names, metrics)
    if not data.multi_label:
        path = add_figure("features.png")
        plots.plot_features(path, features, data.test.labels, names, metrics["scatter_ratio"])
    if result.history:
        plots.plot_learning_curves(add_figure("learning_curves.png"), result.history)
    if not get_backbone(config.backbone).is_trainable:
        plots.plot_linear_model(add_figure, result.classifier.head, data, config.image_size)
    title = f"Run {_get_run_path(directory).resolve().name} (model {metrics['model_sha256'][:8]})"
    page = report.Report(
        title, summarize_run(metrics), metrics, names, data.pixel_range, [test], others
    )
    page.write(directory.register_file, figures)
