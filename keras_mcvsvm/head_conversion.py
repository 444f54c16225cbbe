"""Turns a softmax classifier into one with an SVM head."""

import functools
from typing import Any

import keras
from keras import layers

from keras_mcvsvm.layers import GlobalBatchNormalization, SVMHead
from keras_mcvsvm.ops import activations, model_utils
from keras_mcvsvm.validation import check_choice

# The layer types allowed between a classifier's last kernel and its output.
_DROPPED_LAYERS = (
    layers.Dropout,
    layers.Identity,
    layers.BatchNormalization,
    GlobalBatchNormalization,
)
_KEPT_LAYERS = (layers.Flatten, layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)


def with_svm_head(
    model: keras.Model,
    num_classes: int | None = None,
    kernel_regularizer: Any = None,
    activation: str | None = "auto",
) -> keras.Model:
    """Returns a copy of a classifier that ends in a new `SVMHead`.

    The head takes the place of the last `Dense` layer or 1x1 convolution, and of the softmax or
    sigmoid, whether that is fused, a layer of its own or inside a nested model. All other weights
    are copied, so training the result leaves `model` untouched. What is frozen stays so until the
    copy's `trainable` is set. The result is not compiled.

    Args:
        model: A built Sequential or Functional model with one output.
        num_classes: The number of scores. Defaults to the model's own.
        kernel_regularizer: For the head. Defaults to that of the layer that it replaces.
        activation: The head's: None, `"softmax"` or `"sigmoid"`. `"auto"` is None, except that one
            output unit keeps the model's sigmoid, because Keras' metrics threshold at 0.5.

    Returns:
        An uncompiled model with the same inputs.

    Raises:
        ValueError: If `model` is subclassed, unbuilt, has several outputs, does not end in a
            classifier, or has a layer that cannot be rebuilt from its config.

    Example:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, "softmax")])
        >>> with_svm_head(model, num_classes=5).output_shape
        (None, 5)
    """
    check_choice("activation", activation, ["auto", None, "softmax", "sigmoid"])
    changes, output_activation = _plan_changes(model, num_classes, kernel_regularizer, activation)
    copies: dict[int, tuple[keras.Layer, keras.Layer]] = {}
    nested: list[tuple[keras.Model, keras.Model]] = []

    def is_dropped(step: Any) -> bool:
        if model_utils.is_graph_model(step):
            return all(map(is_dropped, model_utils.get_operations(step)))
        return changes.get(id(step), step) is None

    def clone_layer(layer: keras.Layer) -> keras.Layer:
        # An operation or a Lambda has no weights, and a Lambda cannot be rebuilt from a config.
        is_stateless = isinstance(layer, layers.Lambda) or not isinstance(layer, keras.Layer)
        if is_stateless or is_dropped(layer):
            return layer
        if id(layer) in changes:
            return changes[id(layer)]
        if model_utils.is_graph_model(layer):
            return rebuild_model(layer)
        if id(layer) not in copies:
            copies[id(layer)] = layer, _clone_unbuilt_layer(layer)
        return copies[id(layer)][1]

    def call_layer(step: Any, *args: Any, **kwargs: Any) -> Any:
        return args[0] if is_dropped(step) else step(*args, **kwargs)

    def rebuild_model(graph: keras.Model) -> keras.Model:
        if isinstance(graph, keras.Sequential):
            kept = [clone_layer(layer) for layer in graph.layers if not is_dropped(layer)]
            if graph is model:
                source = graph.inputs[0]
                options = {"batch_shape": source.shape, "dtype": source.dtype, "name": source.name}
                kept.insert(0, keras.Input(**options))
            rebuilt = keras.Sequential(kept, name=graph.name)
        else:
            rebuilt = keras.models.clone_model(graph, None, clone_layer, call_layer)
        nested.append((graph, rebuilt))
        return rebuilt

    converted = rebuild_model(model)
    # A model's flag overwrites those inside it, so the outermost goes first.
    for original, copy in reversed(nested):
        has_head = any(id(step) in changes for step in model_utils.iter_layers_reversed(original))
        copy.trainable = original.trainable or has_head
    for original, copy in copies.values():
        _copy_trainable_flags(original, copy)
        copy.set_weights(original.get_weights())
        if isinstance(copy, layers.Normalization):
            copy.finalize_state()
    if output_activation:
        output = layers.Activation(output_activation, dtype="float32")(converted.outputs[0])
        inputs = getattr(converted, "input", converted.inputs[0])  # A Sequential has no `input`.
        converted = keras.Model(inputs, output, name=model.name)
    for graph in {converted, *(copy for _, copy in nested)}:
        _enable_unfreezing(graph)
    return converted


def _plan_changes(
    model: keras.Model, num_classes: int | None, regularizer: Any, activation: str | None
) -> tuple[dict[int, keras.Layer | None], str | None]:
    """Maps the id of each layer that must change to its replacement, or to None to drop it.

    It also returns the activation if that cannot be the head's, because pooling follows the head.
    """
    if not model_utils.is_graph_model(model):
        raise _make_error(f"it is a {type(model).__name__}, not a Sequential or Functional model")
    if not model.built:
        raise _make_error("it is not built. Start it with `keras.Input(shape)`")
    if not model_utils.has_one_output(model):
        raise _make_error(f"{model.name!r} has {len(model.outputs)} outputs, not one")
    changes: dict[int, keras.Layer | None] = {}
    for step in model_utils.iter_layers_reversed(model):
        if _is_classifier(step):
            units = num_classes if num_classes is not None else step.kernel.shape[-1]
            if activation == "auto":
                is_binary = units == 1 and activations.get_output_activations(model) != ["linear"]
                activation = "sigmoid" if is_binary else None
            head_is_last = not any(changes.values())
            regularizer = regularizer or step.kernel_regularizer
            head_activation = activation if head_is_last else None
            changes[id(step)] = SVMHead(units, regularizer, activation=head_activation)
            return changes, None if head_is_last else activation
        if isinstance(step, _DROPPED_LAYERS) or _is_final_activation(step):
            changes[id(step)] = None
        elif isinstance(step, layers.Reshape) and len(step.target_shape) == 1:
            changes[id(step)] = layers.Flatten(dtype="float32")
        elif isinstance(step, _KEPT_LAYERS):
            changes[id(step)] = type(step).from_config({**step.get_config(), "dtype": "float32"})
        else:
            raise _make_error(
                f"its output comes from {step.name!r} ({type(step).__name__}), where a Dense layer "
                "or 1x1 convolution with a softmax, a sigmoid or no activation was expected"
            )
    raise _make_error("it has no Dense layer")


def _is_classifier(step: Any) -> bool:
    if isinstance(step, SVMHead):
        return True
    pointwise = isinstance(step, layers.Conv1D | layers.Conv2D) and (
        {*step.kernel_size, *step.strides} == {1} and step.data_format == "channels_last"
    )
    return (pointwise or isinstance(step, layers.Dense)) and _has_final_activation(step)


def _has_final_activation(step: Any) -> bool:
    return model_utils.get_activation_name(step) in model_utils.FINAL_ACTIVATIONS


def _is_final_activation(step: Any) -> bool:
    is_only_activation = isinstance(step, layers.Activation) or not hasattr(step, "activation")
    return is_only_activation and _has_final_activation(step)


def _clone_unbuilt_layer(layer: keras.Layer) -> keras.Layer:
    try:
        return type(layer).from_config(_unfreeze_config(layer.get_config()))
    except (NotImplementedError, TypeError, ValueError) as error:
        reason = f"layer {layer.name!r} cannot be rebuilt from its `get_config()`"
        raise _make_error(reason) from error


def _make_error(reason: str) -> ValueError:
    return ValueError(f"Cannot give this model an SVM head: {reason}.")


def _unfreeze_config(config: Any) -> Any:
    """Sets every `trainable` in a config. Keras cannot unfreeze weights created frozen."""
    if isinstance(config, dict):
        return {k: True if k == "trainable" else _unfreeze_config(v) for k, v in config.items()}
    return [_unfreeze_config(item) for item in config] if isinstance(config, list) else config


def _copy_trainable_flags(original: keras.Layer, copy: keras.Layer) -> None:
    """Copies the `trainable` flags of a layer, of its weights and of the layers inside it."""
    copy.trainable = original.trainable
    for name, inner in vars(original).items():
        pairs = zip(*map(keras.tree.flatten, (inner, vars(copy).get(name))), strict=False)
        for source, target in pairs:
            if isinstance(source, keras.Layer) and isinstance(target, keras.Layer):
                _copy_trainable_flags(source, target)
    for source, target in zip(original.weights, copy.weights, strict=True):
        target.trainable = source.trainable


def _enable_unfreezing(model: keras.Model) -> None:
    """Makes `model.trainable = True` reach frozen layers, although the model's own flag is set.

    On TensorFlow, Keras skips an assignment of the value that an attribute already has.
    """
    if model.trainable and not all(layer.trainable for layer in model.layers):
        base: Any = type(model)
        object.__setattr__(model, "__class__", _create_assigning_subclass(base))


@functools.cache
def _create_assigning_subclass(base: type) -> type:
    def set_attribute(self: keras.Model, name: str, value: Any) -> None:
        setter: Any = object.__setattr__ if name == "trainable" else base.__setattr__
        setter(self, name, value)

    # The model still reports Keras' class, so it is saved and cloned as an ordinary one.
    members = {"__setattr__": set_attribute, "__class__": property(lambda _: base)}
    return type(base.__name__, (base,), {**members, "__module__": base.__module__})
