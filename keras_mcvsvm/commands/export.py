"""`export`: writes a run's SavedModel, or one file for ONNX Runtime or LiteRT."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from keras_mcvsvm.data import LoadOptions, Source, Split, load_dataset
from keras_mcvsvm.data.dataset import encode_multi_hot
from keras_mcvsvm.data.eval_data import check_label_kind, load_evaluation_data
from keras_mcvsvm.data.image_io import get_inference_batch_size
from keras_mcvsvm.data.preprocessing import convert_to_uint8
from keras_mcvsvm.data.splitting import regroup_dataset
from keras_mcvsvm.export import saved_model
from keras_mcvsvm.inference.runtime import (
    ExportedModel,
    Outputs,
    Predictor,
    import_runtime,
    load_exported_model,
)
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.progress import create_progress_bar
from keras_mcvsvm.runs.file_io import write_atomically
from keras_mcvsvm.runs.manifest import EXPORT_FILES, RUN, SAVED_MODEL_DIRECTORY
from keras_mcvsvm.runs.output_directory import lock_directory
from keras_mcvsvm.runs.owned_files import OutputDirectory
from keras_mcvsvm.runs.run import Run
from keras_mcvsvm.training.settings import LABEL_SETTINGS
from keras_mcvsvm.training.tasks import get_task
from keras_mcvsvm.validation import raise_invalid_argument

_log = logging.getLogger(__name__)
_MAX_FROZEN_WEIGHTS = 2**24  # This keeps the graph far below its limit of 2 GB.
_CHECK_IMAGES = 3
_MIN_AGREEMENT = 0.8  # The minimum agreement of a quantized model's predictions with Keras'.


def export_run(
    path: Path, format: str = "saved_model", quantize: bool = False, data: Source = None
) -> Path:
    """Returns the written path. A quantized model is scored on `data` or on the test split."""
    path = expand_path(path)
    if quantize and format != "litert":
        raise_invalid_argument("quantize", "given only with --format litert", quantize)
    if data is not None and not quantize:
        raise_invalid_argument("data", "given only with --quantize", data)
    saved_model.require_tensorflow()
    RUN.read(path)  # This rejects another directory before a lock file is created in it.
    with lock_directory(path):
        run, directory = Run.load(path), OutputDirectory(path, RUN)
        if format == "saved_model":
            return export_run_saved_model(directory, run)
        from keras_mcvsvm.export import onnx_litert

        import_runtime(format)
        test_splits = _load_test_splits(run, data) if quantize else []
        file = directory.register_file(EXPORT_FILES[format])
        with write_atomically(file) as partial, saved_model.disable_tf32():
            if format == "onnx":
                onnx_litert.write_onnx(run.classifier, run.preprocessing, partial)
            else:
                onnx_litert.write_litert(run.classifier, run.preprocessing, partial, quantize)
            if quantize:
                _check_agreement(load_exported_model(partial), run, test_splits)
            else:
                _check_outputs(load_exported_model(partial), run)
    return file


def export_run_saved_model(
    directory: OutputDirectory, run: Run, example: np.ndarray | None = None
) -> Path:
    path = directory.register_file(SAVED_MODEL_DIRECTORY)
    freeze = run.classifier.network.count_params() <= _MAX_FROZEN_WEIGHTS
    saved_model.export_classifier(run.classifier, path, run.preprocessing, example, freeze)
    return path


def _load_test_splits(run: Run, data: Source) -> list[Split]:
    """Returns the images of `data` in the run's classes; by default, the run's own test split."""
    if data is None:
        manifest, (height, width, _) = RUN.read(run.path), run.preprocessing.image_shape
        stored = {name: manifest["settings"].get(name) for name in LABEL_SETTINGS}
        stored["groups"] = manifest["settings"].get("groups", False) and manifest["method"] > 3
        options = LoadOptions(None, True, photo_shape=(height, width), **stored)
        try:
            data = load_dataset(manifest["source"], options)
        except FileNotFoundError:
            data = None
        ids = manifest.get("feature_groups")
        if data and ids and data.sort_keys is not None and len(ids) == len(data.sort_keys):
            data = regroup_dataset(data, ids)
        if data is None or data.fingerprint != manifest["data"]:
            raise ValueError(
                f"The data of {run.path} has moved or changed. Pass labeled images with --data, "
                "to measure the accuracy after quantization."
            )
    names, options = run.class_names, LoadOptions(multi_label=run.classifier.multi_label)
    splits = load_evaluation_data(data, run.preprocessing, names, options=options).splits.values()
    check_label_kind(next(iter(splits)).labels, run.classifier.multi_label)
    if run.classifier.multi_label:
        return [dataclasses.replace(s, labels=s.labels[:, : len(names)]) for s in splits]
    return [split.subset(split.labels < len(names)) for split in splits]


def _check_outputs(exported: ExportedModel, run: Run) -> None:
    config, model = run.preprocessing, run.classifier.inference_model
    low, high = (0, 255) if config.known_scale else config.pixel_range
    images = np.random.default_rng(0).uniform(low, high, (_CHECK_IMAGES, *config.image_shape))
    images = images.astype("uint8" if config.known_scale else "float32")
    expected = run.classifier.compute_outputs(config.scale_pixels(images.astype("float32")))
    for size in (1, _CHECK_IMAGES):
        actual = exported.predict(images[:size])
        for name in expected.keys() - {"class_id", "predicted", "unknown"}:
            saved_model.check_outputs_close(
                name, actual[name], expected[name].numpy()[:size], model
            )


def _check_agreement(exported: ExportedModel, run: Run, splits: list[Split]) -> None:
    config, labels = run.preprocessing, np.concatenate([split.labels for split in splits])
    task = get_task(run.classifier.multi_label)

    def predict_quantized(x: np.ndarray) -> Outputs:
        return exported.predict(
            convert_to_uint8(x, config.pixel_range) if config.known_scale else x
        )

    def predict_classes(title: str, predict: Predictor) -> tuple[np.ndarray, float]:
        """Returns a mask `(N, K)` of the predicted classes, and the task's metric."""
        size = get_inference_batch_size(config.image_shape)
        batches = [(s, slice(i, i + size)) for s in splits for i in range(0, len(s), size)]
        bar = create_progress_bar("Scoring", len(batches), batches)
        outputs = [predict(split.images(rows).astype("float32")) for split, rows in bar]
        joined = {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
        value = task.compute_metric(joined["scores"], labels)
        text = task.describe_metric(value, splits)
        flagged = f"; {joined['unknown'].mean():.1%} unknown" if "unknown" in joined else ""
        _log.info("%s: %s%s", title, text, flagged)
        predicted = joined["predicted"] if "predicted" in joined else joined["class_id"]
        return encode_multi_hot(predicted, len(run.class_names)), value

    before, before_value = predict_classes("Keras", run.classifier.predict)
    after, after_value = predict_classes("Quantized", predict_quantized)
    # With one class per image, this F1 score is the fraction of equal predictions.
    agreement = 1 - np.sum(before != after) / max(before.sum() + after.sum(), 1)
    change = 100 * (after_value - before_value)
    subject = "predicted labels" if run.classifier.multi_label else "images"
    _log.info(
        "That is %+.1f points. They agree on %.1f%% of the %s.", change, 100 * agreement, subject
    )
    if agreement < _MIN_AGREEMENT:
        raise RuntimeError(
            f"Quantized agreement is {agreement:.2f}, below the minimum of "
            f"{_MIN_AGREEMENT:.2f}, so nothing was written. Export without --quantize."
        )
