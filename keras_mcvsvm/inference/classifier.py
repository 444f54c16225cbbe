"""The classifier, which defines the outputs of `predict`, `evaluate` and every export."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mcvsvm.inference.calibration import Calibration
from keras_mcvsvm.inference.features import apply_in_batches
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.layers import UnknownScore
from keras_mcvsvm.ops import activations, model_utils
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import raise_invalid_argument

type AnyCalibration = Calibration | MultiLabelCalibration

_EXPECTED_OUTPUTS = (
    "Expected a model with one output, the scores, and optionally the unknown score."
)


@dataclasses.dataclass(frozen=True)
class Classifier:
    model: keras.Model  # Its first output is the scores, or their softmax or sigmoid.
    class_names: Sequence[str]
    calibration: AnyCalibration | None = None
    unknown: UnknownScore | None = None
    multi_label: bool = False

    @classmethod
    def from_user_model(
        cls, model: keras.Model, class_names: Sequence[str], calibration: AnyCalibration | None
    ) -> Classifier:
        """The model's second output, if it has one, must come from an `UnknownScore`.

        The classifier is multi-label if the model's loss or the calibration is.
        """
        multi_label = isinstance(calibration, MultiLabelCalibration) or is_multi_label(model)
        if multi_label and isinstance(calibration, Calibration):
            expected = "a `MultiLabelCalibration`, as the model's loss has multi_label=True"
            raise_invalid_argument("calibration", expected, calibration)
        if not _has_several_outputs(model):
            return cls(model, class_names, calibration, multi_label=multi_label)
        layers = [layer for layer in model.layers if isinstance(layer, UnknownScore)]
        if not layers or [len(output.shape) for output in model.outputs[1:]] != [1]:
            raise ValueError(
                f"{_EXPECTED_OUTPUTS} Received outputs of shapes {model.output_shape}."
            )
        return cls(model, class_names, calibration, layers[-1], multi_label)

    @functools.cached_property
    def network(self) -> keras.Model:
        """The model with the scores as its only output."""
        model = self.model
        return keras.Model(model.input, model.outputs[0]) if _has_several_outputs(model) else model

    @property
    def head(self) -> keras.Layer:
        return model_utils.get_operations(self.network)[-1]

    @functools.cached_property
    def backbone(self) -> keras.Model:
        return keras.Model(self.network.input, self.head.input)

    @functools.cached_property
    def inference_model(self) -> keras.Model:
        """The network, with the unknown score as a second output if there is one."""
        if self.unknown is None:
            return self.network
        if self.unknown in self.model.layers:
            return keras.Model(self.model.input, self.model.outputs)
        scores = self.head.output
        return keras.Model(self.network.input, [scores, self.unknown([self.head.input, scores])])

    def compute_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the named output tensors for a batch, with augmentation off."""
        return self._name_outputs(self.inference_model(images, training=False))

    def predict(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """As `compute_outputs`, but compiled and as arrays."""
        return self._name_arrays(self.inference_model.predict_on_batch(images))

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        scores = np.empty((len(features), self.network.output_shape[-1]), "float32")
        return apply_in_batches(self.head, scores, features)

    def predict_from_features(self, features: np.ndarray) -> dict[str, np.ndarray]:
        scores, layer = self.compute_scores(features), self.unknown
        if layer is None:
            return self._name_arrays(scores)
        unknown_scores = np.empty(len(scores), "float32")
        apply_in_batches(lambda *inputs: layer(list(inputs)), unknown_scores, features, scores)
        return self._name_arrays([scores, unknown_scores])

    def predict_from_scores(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the outputs that depend on the scores alone."""
        return dataclasses.replace(self, unknown=None)._name_arrays(scores)

    def _name_arrays(self, arrays: Any) -> dict[str, np.ndarray]:
        outputs = self._name_outputs(keras.tree.map_structure(ops.convert_to_tensor, arrays))
        return {name: ops.convert_to_numpy(value) for name, value in outputs.items()}

    def _name_outputs(self, output: Tensor) -> dict[str, Tensor]:
        outputs = {}
        if self.unknown is not None:
            output, score = output
            threshold = ops.convert_to_tensor(self.unknown.limit)
            outputs = {"unknown_score": score, "unknown": ops.greater(score, threshold)}
        scores = self._get_logits(output)
        predict = _predict_labels if self.multi_label else _predict_class
        return outputs | {"scores": scores} | predict(scores, self.calibration)

    def _get_logits(self, output: Tensor) -> Tensor:
        if not ops.is_tensor(output):
            raise ValueError(f"{_EXPECTED_OUTPUTS} Received a {type(output).__name__} of outputs.")
        if (logits := activations.get_attached_logits(output)) is not None:
            return ops.cast(logits, "float32")
        units = output.shape[-1] if self.multi_label else 1
        activation = activations.get_output_activations(self.network, units)[0]
        return activations.invert_activation(ops.cast(output, "float32"), activation)


def is_multi_label(model: keras.Model) -> bool:
    """Whether the model is compiled with a loss that has `multi_label=True`."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return any(getattr(loss, "multi_label", False) for loss in losses)


def _predict_class(scores: Tensor, calibration: Any) -> dict[str, Tensor]:
    logits = ops.concatenate([-scores, scores], axis=-1) if scores.shape[-1] == 1 else scores
    outputs = {"class_id": ops.argmax(logits, axis=-1)}
    if calibration:
        outputs["probabilities"] = ops.softmax(logits / calibration.temperature)
    return outputs


def _predict_labels(scores: Tensor, calibration: Any) -> dict[str, Tensor]:
    if not calibration:
        return {"predicted": ops.greater(scores, 0)}
    if (count := len(calibration.slopes)) != scores.shape[-1]:
        raise_invalid_argument("calibration", f"fitted to {scores.shape[-1]} labels", count)
    slopes, intercepts, thresholds = (
        ops.convert_to_tensor(values, "float32")
        for values in (calibration.slopes, calibration.intercepts, calibration.thresholds)
    )
    probabilities = ops.sigmoid(scores * slopes + intercepts)
    return {"probabilities": probabilities, "predicted": ops.greater(probabilities, thresholds)}


def _has_several_outputs(model: keras.Model) -> bool:
    return model_utils.is_graph_model(model) and not model_utils.has_one_output(model)
