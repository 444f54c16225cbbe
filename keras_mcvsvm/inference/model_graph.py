"""Inspects a user's Keras model: its inputs, its features and its scaling of pixels."""

import inspect
from typing import Any

import keras
import numpy as np

from keras_mcvsvm.data.model_data import InputSignature
from keras_mcvsvm.ops import model_utils

# Standardised pixels stay within this magnitude, and pixels minus their mean exceed it.
_MAX_SCALED_MAGNITUDE = 10


def get_input_signature(model: keras.Model) -> InputSignature:
    if not getattr(model, "inputs", None):  # A subclassed model records its first call's shapes.
        shape: Any = (model.get_build_config() or {}).get("input_shape")
        is_shape = shape and all(size is None or isinstance(size, int) for size in shape)
        return InputSignature(tuple(shape[1:]) if is_shape else None)
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    if isinstance(inputs, dict):
        return InputSignature(keys=tuple(inputs))
    shape = tuple(model.inputs[0].shape[1:]) if len(model.inputs) == 1 else None
    return InputSignature(shape, input_count=len(model.inputs))


def trace_model(model: keras.Model, inputs: Any) -> keras.Model | None:
    """Returns a graph model that shares the layers, or None if `call` cannot be traced.

    `inputs` are the symbolic inputs for a subclassed model.
    """
    if model_utils.is_graph_model(model):
        return model
    takes_training = "training" in inspect.signature(model.call).parameters
    try:
        return keras.Model(
            inputs, model.call(inputs, **{"training": False} if takes_training else {})
        )
    except Exception:  # A backend's own operations raise many exception types on a KerasTensor.
        return None


def list_kernel_layers(graph: keras.Model) -> list[keras.Layer]:
    """Returns the layers with a weight matrix or a convolution kernel, from input to output."""
    steps = reversed(list(model_utils.iter_layers_reversed(graph)))
    return [s for s in steps if any(w.ndim > 1 for w in getattr(s, "weights", ()))]


def expose_layer_input(graph: keras.Model, target: keras.Layer) -> keras.Model:
    """Returns a model with the output of `graph`, and the input of its layer `target`."""
    captured = []

    def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer is target:
            captured.append(keras.tree.flatten([args, kwargs])[0])
        elif model_utils.is_graph_model(layer) and target in list_kernel_layers(layer):
            output, layer_input = expose_layer_input(layer, target)(*args, **kwargs)
            captured.append(layer_input)
            return output
        return layer(*args, **kwargs)

    if isinstance(graph, keras.Sequential):
        source = graph.inputs[0]
        output = inputs = keras.Input(
            batch_shape=source.shape, dtype=source.dtype, name=source.name
        )
        for layer in graph.layers:
            output = call_layer(layer, output)
    else:
        clone = keras.models.clone_model(
            graph, clone_function=lambda layer: layer, call_function=call_layer
        )
        inputs, output = clone.input, clone.outputs[0]
    # Without the copy, a nested model that returned its own input would form a cycle.
    return keras.Model(inputs, [output, keras.ops.copy(captured[-1])], name=graph.name)


def has_pixel_scaling(model: keras.Model, shape: tuple[int, ...]) -> bool:
    """Whether the model scales or centres pixels from 0 to 255 before its first kernel."""
    graph = trace_model(model, keras.Input(shape))
    if graph is None or not (layers := list_kernel_layers(graph)):
        return False
    exposed = expose_layer_input(graph, layers[0])
    images = np.stack([np.full(shape, level, "float32") for level in (0, 128, 255)])
    scaled = keras.Model(exposed.input, exposed.outputs[1])(images, training=False)
    black, gray, white = keras.ops.convert_to_numpy(keras.ops.cast(scaled, "float32"))
    magnitude = np.abs([black, white]).max()
    is_centered = np.abs(black).max() > _MAX_SCALED_MAGNITUDE and magnitude < 255
    return bool((magnitude <= _MAX_SCALED_MAGNITUDE or is_centered) and (gray != white).any())
