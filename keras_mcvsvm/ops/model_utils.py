"""Reads the operations of Sequential and Functional models."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
from keras import layers

FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid", "linear")
_ACTIVATION_BY_CLASS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
# A Functional model's topology is immutable, and eager training needs its subgraphs at every step.
_subgraph_cache: MutableMapping[keras.Model, list[keras.Function]] = weakref.WeakKeyDictionary()


def is_graph_model(operation: Any) -> bool:
    """Whether this is a model whose operations are known, unlike those of a subclassed one."""
    return isinstance(operation, keras.Sequential | keras.Function)


def get_operations(model: Any) -> list[Any]:
    """The layers and operations of a graph in their order, without its inputs."""
    operations = model.layers if isinstance(model, keras.Sequential) else model.operations
    return [operation for operation in operations if not isinstance(operation, layers.InputLayer)]


def iter_layers_reversed(model: Any) -> Iterator[Any]:
    """The operations from the output backwards. Nested models of one output are expanded."""
    for operation in reversed(get_operations(model)):
        yield from (
            iter_layers_reversed(operation)
            if is_graph_model(operation) and has_one_output(operation)
            else [operation]
        )


def iter_nested_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """A model's layers, and those of the models among them."""
    for layer in model.layers:
        yield layer
        if isinstance(layer, keras.Model):
            yield from iter_nested_layers(layer)


def has_one_output(model: Any) -> bool:
    return isinstance(model, keras.Sequential) or len(model.outputs) == 1


def split_by_output(model: keras.Model) -> list[Any]:
    """For each output of a graph, the part of the graph that leads to it."""
    if has_one_output(model):
        return [model]
    if model not in _subgraph_cache:
        _subgraph_cache[model] = [
            keras.Function(keras.utils.get_source_inputs(out), out) for out in model.outputs
        ]
    return _subgraph_cache[model]


def get_activation_name(operation: Any) -> str | None:
    """The activation that a layer or an operation ends in, if it is of a kind that has one."""
    activation = getattr(operation, "activation", operation)
    if activation is None or isinstance(activation, str):
        return activation or "linear"
    return _ACTIVATION_BY_CLASS.get(
        type(activation).__name__, getattr(activation, "__name__", None)
    )
