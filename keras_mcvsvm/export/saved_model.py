"""Writes a SavedModel for serving, and verifies it against the Keras model."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np

from keras_mcvsvm.data.preprocessing import PixelRange, PreprocessingConfig
from keras_mcvsvm.export.image_loaders import ImageLoader, PillowLoader, select_loader
from keras_mcvsvm.inference.classifier import AnyCalibration, Classifier
from keras_mcvsvm.inference.model_graph import has_pixel_scaling
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.ops.model_utils import iter_nested_layers
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.saved_model_directory import check_replaceable, replace_saved_model
from keras_mcvsvm.runs.temporary_directory import copy_new_bytes, make_temporary_directory
from keras_mcvsvm.validation import raise_invalid_argument

# The maximum error of an export, as a fraction of the largest absolute output.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 0.03


def export_saved_model(
    model: keras.Model | Classifier,
    path: str | os.PathLike[str],
    class_names: Sequence[str] | None = None,
    *,
    calibration: AnyCalibration | None = None,
    resize: bool | Literal["load_data"] = False,
    interpolation: str = "bilinear",
    antialias: bool = False,
    apply_orientation: bool = False,
    pixel_range: PixelRange | None = None,
    example: Any = None,
    freeze: bool = False,
) -> None:
    """Exports a model as a SavedModel that takes batches of any size.

    The signature's inputs have the names of the model's inputs, or their dict keys. A single
    unnamed numeric input is `images`, and other unnamed ones are `input_0`, `input_1` and so on.
    The outputs are `scores`, `class_id`, `class_name` and, given a calibration, `probabilities`.
    A multi-label model has the booleans `predicted` in place of `class_id`.
    The model is called with `training=False`. `path` changes only after the export has been
    reloaded and has matched `model`.

    Args:
        model: A Keras model with one output, on the TensorFlow backend, or the result of
            `calibrate`. If it ends in a softmax or a sigmoid, `scores` are the logits. A second
            output from an `UnknownScore` layer adds the outputs `unknown_score` and `unknown`.
        path: A new or empty directory, or a SavedModel to replace.
        class_names: One name per class; two for a binary SVM. Defaults to "0", "1" and so on.
        calibration: The result of `Calibration.fit` on the model's outputs for held-out data.
        resize: Whether image inputs are uint8 of any size. It also adds the signature
            `serving_bytes`, for encoded files. True decodes and resizes as
            `keras.utils.image_dataset_from_directory` does, and `"load_data"` as `load_data` does.
        interpolation, antialias: With `resize=True`, `tf.image.resize`'s `method` and `antialias`.
        apply_orientation: With `resize=True`, whether `serving_bytes` applies the EXIF or XMP
            orientation, which Keras' loader ignores.
        pixel_range: With `resize`, the input values of black and white that the model takes.
            It is required unless the model itself scales pixels from 0 to 255.
        example: An input batch on which to verify the export; for several inputs, a list or dict
            of arrays. Defaults to random values. A subclassed model requires it.
        freeze: Whether to store the weights as graph constants, which speeds up small batches.
            The model must be well under the 2 GB graph limit, and contain no lookup table.

    Raises:
        ValueError: If the backend is not TensorFlow, or an argument does not fit `model`.
        FileExistsError: If `path` contains something other than a SavedModel.
        RuntimeError: If the export's scores differ from those of `model`.

    Example:
        ```python
        model = keras.Sequential([keras.Input((8,)), km.layers.SVMHead(2)])
        km.export_saved_model(model, "served", ["cat", "dog"])
        ```
    """
    if isinstance(class_names, str):
        raise_invalid_argument("class_names", "a list of names", class_names)
    if isinstance(model, Classifier):
        class_names = model.class_names if class_names is None else class_names
        model, calibration = model.model, calibration or model.calibration
    loader = select_loader(resize, pixel_range, interpolation, antialias, apply_orientation)
    path = expand_path(path)
    check_replaceable(path)
    names = [] if class_names is None else [str(name) for name in class_names]
    classifier = Classifier.from_user_model(model, names, calibration)
    if loader and pixel_range is None:
        _check_pixel_scaling(classifier.network, example)
    export_classifier(classifier, path, loader, example, freeze)


def _check_pixel_scaling(model: keras.Model, example: Any) -> None:
    """A model that does not scale its only image input may have been trained on any range."""
    inputs = getattr(model, "inputs", None) or keras.tree.flatten(example)
    shape = tuple(getattr(inputs[0], "shape", ()))[1:]
    is_image = len(inputs) == 1 and len(shape) == 3 and None not in shape
    if is_image and not has_pixel_scaling(model, shape):
        expected = "the range of the training images, such as (0, 1) or (0, 255), because the model"
        raise_invalid_argument("pixel_range", f"{expected} does not scale its pixels", None)


def export_classifier(
    classifier: Classifier,
    path: Path,
    loader: ImageLoader | PreprocessingConfig | None,
    example: Any,
    freeze: bool,
) -> None:
    """Implements `export_saved_model`, for a `path` that may be replaced.

    Every output of `classifier.compute_outputs` is served, and `class_name`.
    """
    require_tensorflow()
    import tensorflow as tf

    from keras_mcvsvm.export.signatures import Signatures

    model = classifier.inference_model
    loader = PillowLoader(loader) if isinstance(loader, PreprocessingConfig) else loader
    signatures = Signatures(model, loader, example)
    with disable_tf32():
        example, expected_outputs = signatures.run_example(classifier.compute_outputs, example)
    expected = expected_outputs["scores"].numpy()
    class_count = max(1 if classifier.multi_label else 2, expected.shape[-1])
    names = classifier.class_names or [str(index) for index in range(class_count)]
    if len(names) != class_count:
        raise_invalid_argument("class_names", f"a list of {class_count} names", names)

    def compute_outputs(inputs: Any) -> dict[str, Tensor]:
        with freeze_weights(model) if freeze else contextlib.nullcontext():
            outputs = classifier.compute_outputs(inputs)
        if classifier.multi_label:
            return {**outputs, "class_name": tf.where(outputs["predicted"], names, "")}
        class_id = tf.cast(outputs["class_id"], tf.int64)
        return {**outputs, "class_id": class_id, "class_name": tf.gather(names, class_id)}

    archive, layers = keras.export.ExportArchive(), (model, *iter_nested_layers(model))
    if freeze and any(hasattr(layer, "vocabulary_size") for layer in layers):
        raise_invalid_argument("freeze", "False for a model with a lookup table", freeze)
    # Tracking takes seconds, and only lookup tables need it: weights are captured without it.
    if not freeze and any(map(_may_have_lookup_table, layers)):
        archive.track(model)
    signatures.add_endpoints(archive, compute_outputs)
    with replace_saved_model(path) as target, make_temporary_directory() as staging_directory:
        archive.write_out(staging_directory, verbose=False)
        with disable_tf32():
            loaded = tf.saved_model.load(staging_directory)
            for size in (1, len(expected)):
                inputs = {name: values[:size] for name, values in example.items()}
                actual = loaded.signatures["serving_default"](**inputs)["scores"]
                check_outputs_close("scores", actual.numpy(), expected[:size], model)
        copy_new_bytes(Path(staging_directory), target)


def _may_have_lookup_table(layer: keras.Layer) -> bool:
    is_custom = type(layer).__module__.partition(".")[0] not in ("keras", "keras_mcvsvm")
    is_container = isinstance(layer, keras.layers.Pipeline | keras.utils.FeatureSpace)
    return is_custom or is_container or hasattr(layer, "vocabulary_size")


def require_tensorflow() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            "Exporting needs KERAS_BACKEND=tensorflow, which also loads other backends' .keras "
            f"files. Received: KERAS_BACKEND={backend}"
        )


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Disables TensorFloat-32, whose rounding on recent GPUs exceeds `_TOLERANCE`."""
    import tensorflow as tf

    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def freeze_weights(model: keras.Model) -> keras.StatelessScope:
    """Substitutes constants for the weights, so that TensorFlow folds the normalisation factors."""
    import tensorflow as tf

    with tf.init_scope():  # This reads the variables eagerly, although a graph is being traced.
        values = [weight.numpy() for weight in model.weights]
    return keras.StatelessScope(list(zip(model.weights, map(tf.constant, values), strict=True)))


def check_outputs_close(
    name: str, actual: np.ndarray, expected: np.ndarray, model: keras.Model
) -> None:
    is_half = any("16" in layer.compute_dtype for layer in (model, *iter_nested_layers(model)))
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    error, max_error = np.abs(actual - expected).max(), tolerance * np.abs(expected).max() + 1e-5
    if not error <= max_error:  # NaN fails too.
        raise RuntimeError(
            f"The exported {name} differ from the Keras model's by {error:.3g}, above the "
            f"tolerance of {max_error:.3g}, so nothing was written. Check for a layer that is "
            "random at inference, or that mixes the samples of a batch."
        )
