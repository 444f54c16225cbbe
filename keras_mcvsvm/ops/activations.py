"""Recovers the logits of a model's final softmax or sigmoid.

On TensorFlow and torch, Keras attaches them to the activation's output. It cannot on JAX, and a
reshape or cast drops them. The model's last layers then identify the activation: a sigmoid is
inverted, and a softmax, which is invertible only up to a constant, raises `ValueError`.
"""

import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
from keras import layers, ops

from keras_mcvsvm.ops import model_utils
from keras_mcvsvm.ops.backend import Tensor, assert_valid

_MISSING_LOGITS_MESSAGE = (
    "Cannot recover logits from the model's final softmax, because of a later reshape or cast, "
    "or because the backend is JAX. Remove the softmax, which these losses do not need. For the "
    "loss, `keras_mcvsvm.layers.SVMHead(classes, activation='softmax')` works on every backend."
)
# Operations whose output has the same activation as their input.
_PASSTHROUGH_OPERATIONS = {
    *("Cast", "Dropout", "ExpandDims", "Flatten", "Identity", "Permute", "Reshape", "Squeeze"),
    *("Transpose", "Cropping1D", "Cropping2D", "UpSampling1D", "UpSampling2D", "Resizing"),
    *("GlobalAveragePooling1D", "GlobalAveragePooling2D"),
}
_ROWS_TO_INSPECT = 8
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-30, 1 - 1e-7  # Keeps the logarithms finite in float32.
_logits_by_output_id: dict[int, Tensor] = {}


def apply_activation(logits: Tensor, activation: str) -> Tensor:
    """Applies `"softmax"` or `"sigmoid"` so that `get_logits` can invert it on every backend."""
    output = keras.activations.get(activation)(logits)
    if not hasattr(output, "_keras_logits"):
        _logits_by_output_id[id(output)] = logits
        weakref.finalize(output, _logits_by_output_id.pop, id(output), None)
    return output


def get_attached_logits(output: Tensor) -> Tensor | None:
    """Returns the logits attached to an activation's output, or None."""
    return getattr(output, "_keras_logits", _logits_by_output_id.get(id(output)))


def get_logits(output: Tensor, dtype: str, ranking_only: bool = False) -> Tensor:
    """Returns the logits of a model output. With `ranking_only`, softmax output is accepted."""
    if (logits := get_attached_logits(output)) is not None:
        return ops.cast(logits, dtype)
    activation, values = _find_caller_activation(output), ops.cast(output, dtype)
    if activation == "sigmoid":
        return invert_activation(values, activation)
    if ranking_only or (activation != "linear" and _is_inferring_shapes()):
        return values
    if activation in ("softmax", "log_softmax"):
        raise ValueError(_MISSING_LOGITS_MESSAGE)
    return values if activation == "linear" else _reject_probabilities(values, output.dtype)


def reject_softmax(output: Tensor) -> None:
    """Raises if a multi-label model ends in a softmax, under which its labels would compete."""
    if (activation := _find_caller_activation(output)) in ("softmax", "log_softmax"):
        raise ValueError(
            "Expected a model that ends in a sigmoid or in no activation, as multi_label=True. "
            f"Received: activation={activation!r}"
        )


def invert_activation(values: Tensor, activation: str | None) -> Tensor:
    """Returns the logits of an activation's output; for a softmax, up to a constant."""
    if activation == "softmax":
        return ops.log(ops.maximum(values, _MIN_PROBABILITY))
    if activation == "sigmoid":
        clipped = ops.clip(values, _MIN_PROBABILITY, _MAX_PROBABILITY)
        return ops.log(clipped) - ops.log1p(-clipped)
    return values


def get_output_activations(model: keras.Model, units: int = 1) -> list[str | None]:
    """Returns the name of each output's final activation, or None if it is unknown.

    `units` is the width of the output, which only a subclassed model needs.
    Do not cache the result: `add`, `pop` and assigning a layer's `activation` all change it.
    """
    if not model_utils.is_graph_model(model):
        return [_get_subclassed_activation(model, units)]
    return [_get_graph_activation(part) for part in model_utils.split_by_output(model)]


def _get_graph_activation(model: Any) -> str | None:
    for step in model_utils.iter_layers_reversed(model):
        name = model_utils.get_activation_name(step)
        is_identity = isinstance(step, layers.Activation) and name == "linear"
        if not (is_identity or type(step).__name__ in _PASSTHROUGH_OPERATIONS):
            return name if name in ("softmax", "log_softmax", "sigmoid", "linear") else None
    return None


def _get_subclassed_activation(model: keras.Model, units: int) -> str | None:
    """A subclassed model has no graph, so only a last layer of `units` sigmoids is recognised."""
    last = model.layers[-1] if model.layers else None
    is_output = getattr(last, "units", None) == units
    return "sigmoid" if is_output and model_utils.get_activation_name(last) == "sigmoid" else None


def _iter_caller_frames(*names: str) -> Iterator[FrameType]:
    """Yields the stack frames of the functions in `names`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names:
            yield frame


def _is_inferring_shapes() -> bool:
    """Before it trains, Keras may call a loss on placeholders, which have no attached logits."""
    return any(_iter_caller_frames("compute_output_spec"))


def _find_caller_activation(output: Tensor) -> str | None:
    """Finds the model on the call stack, because Keras does not pass it to a loss."""
    for frame in _iter_caller_frames("compute_loss", "compute_metrics"):
        model, outputs = frame.f_locals.get("self"), frame.f_locals.get("y_pred")
        if isinstance(model, keras.Model):
            outputs = keras.tree.flatten(outputs)
            names = get_output_activations(model, output.shape[-1])
            if len(outputs) != len(names):
                return None
            matches = (
                name for tensor, name in zip(outputs, names, strict=True) if tensor is output
            )
            # Keras may have cast a single output, but a user's method may pass something else.
            is_keras = frame.f_globals["__name__"].startswith("keras.")
            return names[0] if len(names) == 1 and is_keras else next(matches, None)
    return None


def _reject_probabilities(values: Tensor, dtype: Any) -> Tensor:
    """Raises, or returns NaN in compiled code, if the first rows of `values` are softmax output."""
    if values.shape[-1] == 1:
        return values
    rows = ops.stop_gradient(ops.reshape(values, (-1, values.shape[-1]))[:_ROWS_TO_INSPECT])
    tolerance = 1e-2 if "16" in keras.backend.standardize_dtype(dtype) else 1e-5
    sums = ops.sum(rows, axis=1)
    is_distribution = ops.logical_and(ops.abs(sums - 1) < tolerance, ops.min(rows, axis=1) > 0)
    # One or two rows of logits can resemble a distribution by chance.
    invalid = ops.logical_and(
        ops.all(is_distribution), ops.sum(ops.cast(is_distribution, "int32")) > 2
    )
    invalid = assert_valid(
        invalid[None], ops.sum(sums[:1])[None], f"{_MISSING_LOGITS_MESSAGE} Its rows sum to"
    )
    return values + ops.cast(ops.where(invalid[0], float("nan"), 0.0), values.dtype)
