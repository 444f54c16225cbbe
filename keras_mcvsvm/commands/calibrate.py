"""`calibrate`: fits the temperature and the unknown score to a user's Keras model."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mcvsvm.data import Source
from keras_mcvsvm.data.eval_data import check_label_kind
from keras_mcvsvm.data.model_data import ModelData
from keras_mcvsvm.data.preprocessing import detect_pixel_range
from keras_mcvsvm.inference import model_graph
from keras_mcvsvm.inference.calibration import Calibration, infer_activation
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.inference.model_scoring import Predictor, ScoringOptions, open_data, score_data
from keras_mcvsvm.inference.ood import generate_outlier_images
from keras_mcvsvm.inference.runtime import Outputs
from keras_mcvsvm.layers import UnknownScore
from keras_mcvsvm.ops import activations
from keras_mcvsvm.ops.backend import Tensor


def calibrate(
    model: keras.Model,
    data: Source,
    train_data: Source = None,
    *,
    class_names: Sequence[str] | None = None,
    pixel_range: tuple[float, float] | None = None,
    pass_rate: float = 0.95,
) -> Classifier:
    """Fits the probabilities of a Keras model and, given training data, its unknown score.

    `model` does not change. The data is read as `evaluate` reads it for a Keras model.

    Args:
        model: A trained Keras classifier.
        data: Labelled samples that the model was not trained on. Of a source with several splits,
            the validation split is used, and the training split is the default `train_data`.
        train_data: Labelled training samples, whose features define the known classes. Without
            them, or for multi-label data, no unknown score is fitted.
        class_names: The name of each class, in the order of the model's outputs.
        pixel_range: For image files, the input values of black and white.
        pass_rate: The fraction of held-out known samples that are not flagged as unknown.

    Returns:
        A classifier for `evaluate` and `export_saved_model`. Its attributes are `model`, which
        shares the weights and has the unknown score as a second output, `calibration`, `unknown`
        and `class_names`.

    Raises:
        ValueError: If the data does not fit the model, or the model's features cannot be found.

    Example:
        ```python
        classifier = km.calibrate(model, val_dataset, train_dataset)
        km.export_saved_model(classifier, "served")
        ```
    """
    unknown, options = UnknownScore(pass_rate), ScoringOptions(class_names, pixel_range)
    original = Classifier.from_user_model(model, [], None)
    held_out, train = _select_splits(open_data(original, data, options))
    if train_data is not None:
        train = open_data(original, train_data, options)
        train = _keep_split(train, "train" if "train" in train.splits else next(iter(train.splits)))
    held_out, example = _peek_inputs(held_out)
    train = None if original.multi_label else train
    graph = _build_graph(original.network, example, with_features=train is not None)
    predictor = Predictor(graph, lambda inputs: _compute_outputs(graph, inputs))

    outputs, labels, names = _score_known_classes(predictor, held_out, class_names)
    scores, activation = graph.outputs[0], activations.get_output_activations(graph)[0]
    is_hidden = activation is None
    activation = infer_activation(outputs["scores"]) if is_hidden else activation
    activation = activation if activation in ("softmax", "sigmoid") else None
    check_label_kind(labels, activation != "softmax")
    fit = MultiLabelCalibration.fit if labels.ndim == 2 else Calibration.fit
    if "logits" in outputs and not is_hidden:
        calibration = fit(outputs["logits"], labels, None)
    else:
        calibration = fit(outputs["scores"], labels, activation)
    if is_hidden and activation:  # The `Classifier` could not find the logits otherwise.
        scores = activations.invert_activation(ops.cast(scores, "float32"), activation)
    calibration = dataclasses.replace(calibration, activation=None if is_hidden else activation)

    if train is None and original.unknown:
        return Classifier.from_user_model(model, names or [], calibration)
    if train is not None and labels.ndim == 1:
        train_outputs, train_labels, _ = _score_known_classes(predictor, train, names)
        unknown.adapt(
            train_outputs["features"],
            train_labels,
            outputs["features"],
            outputs["scores"],
            _compute_outlier_features(predictor, example),
        )
        scores = [scores, unknown(graph.outputs[::-1])]
    return Classifier.from_user_model(keras.Model(graph.input, scores), names or [], calibration)


def _keep_split(data: ModelData, name: str) -> ModelData:
    return dataclasses.replace(data, splits={name: data.splits[name]})


def _select_splits(data: ModelData) -> tuple[ModelData, ModelData | None]:
    """Returns the held-out data, and the training data if there is any. Never uses a test split."""
    if len(data.splits) == 1:
        return data, None
    if "val" not in data.splits:
        raise ValueError(
            f"Expected `data` to have one split or a validation split. Received: {[*data.splits]}"
        )
    return _keep_split(data, "val"), _keep_split(data, "train") if "train" in data.splits else None


def _peek_inputs(data: ModelData) -> tuple[ModelData, Any]:
    """Returns the unconsumed data of one split, and the inputs of its first batch."""
    ((name, batches),) = data.splits.items()
    if (first := next(batches, None)) is None:
        raise ValueError("Expected at least one labelled sample. Received none.")
    return dataclasses.replace(data, splits={name: itertools.chain([first], batches)}), first.inputs


def _build_graph(model: keras.Model, example: Any, with_features: bool) -> keras.Model:
    """Returns a Functional model of the scores and, optionally, the input of the last kernel."""

    def create_input(x: np.ndarray, name: str | None = None) -> keras.KerasTensor:
        dtype = {"O": "string", "i": x.dtype.name}.get(x.dtype.kind, "float32")
        return keras.Input(x.shape[1:], dtype=dtype, name=name)

    if isinstance(example, dict):
        inputs = {name: create_input(x, name) for name, x in example.items()}
    else:
        inputs = keras.tree.map_structure(create_input, example)
    graph = model_graph.trace_model(model, inputs)
    layers = [] if graph is None else model_graph.list_kernel_layers(graph)
    if not layers or (len(layers) == 1 and isinstance(layers[0], keras.Model)):
        if not with_features:
            return keras.Model(inputs, model(inputs))
        raise ValueError(
            f"Cannot find the features of {model.name!r}, which the unknown score needs. Write its "
            "`call` with layers and `keras.ops`, with the last layer outside any nested subclassed "
            "model, or pass only held-out data."
        )
    exposed = model_graph.expose_layer_input(graph, layers[-1])
    scores, features = exposed.outputs[0], ops.cast(exposed.outputs[1], "float32")
    if len(features.shape) > 2:  # The head is a convolution, or is applied at each position.
        features = ops.mean(features, axis=tuple(range(1, len(features.shape) - 1)))
    return keras.Model(exposed.input, [scores, features] if with_features else scores)


def _compute_outputs(graph: keras.Model, inputs: Any) -> dict[str, Tensor]:
    tensors = keras.tree.flatten(graph(inputs, training=False))
    outputs = dict(zip(("scores", "features"), tensors, strict=False))
    if (logits := activations.get_attached_logits(outputs["scores"])) is not None:
        outputs["logits"] = logits
    return {name: ops.cast(tensor, "float32") for name, tensor in outputs.items()}


def _score_known_classes(
    predictor: Predictor, data: ModelData, class_names: Sequence[str] | None
) -> tuple[Outputs, np.ndarray, list[str] | None]:
    """Returns the outputs and the labels of one split, and the model's class names."""
    scored = score_data(predictor, data, class_names, with_thumbnails=False)
    (split,), (outputs,) = scored.splits.values(), scored.outputs.values()
    class_count = max(outputs["scores"].shape[1], 2)
    if split.labels.ndim == 2:
        return outputs, split.labels[:, :class_count], scored.model_class_names
    mask = split.labels < class_count
    known = {name: values[mask] for name, values in outputs.items()}
    return known, split.labels[mask], scored.model_class_names


def _compute_outlier_features(predictor: Predictor, example: Any) -> np.ndarray | None:
    """Returns the features of blank and noisy images, if the inputs are images of a known range."""
    is_image = isinstance(example, np.ndarray) and example.shape[3:] in ((1,), (3,))
    if not (is_image and (pixel_range := detect_pixel_range(example, "val"))):
        return None
    images = generate_outlier_images(example.shape[1:], pixel_range).images()
    return predictor.predict_on_batch(images.astype(example.dtype))["features"]
