"""Adapts `keras.applications` networks and user models to a given input shape."""

import inspect
import math
import re
from collections.abc import Callable
from types import ModuleType

import keras
import numpy as np

from keras_mcvsvm.applications.preprocessing import apply_preprocessing, build_resizing_layer
from keras_mcvsvm.ops.backend import Tensor

type Application = Callable[..., keras.Model]
_MOMENTUM = 0.8  # With Keras' usual 0.99, a short run ends on stale normalisation statistics.
_LUMINANCE = np.array([0.299, 0.587, 0.114], "float32")
# EfficientNet B0 to B7 were trained on pixels that are divided by the roots of these.
_EFFICIENTNET_DEVIATION = np.array([0.229, 0.224, 0.225])


def list_keras_applications() -> dict[str, tuple[Application, ModuleType]]:
    """Every network in `keras.applications` by lower-case name, with its family's module."""
    return {
        name.lower(): (function, getattr(keras.applications, function.__module__.split(".")[-1]))
        for name, function in inspect.getmembers(keras.applications, inspect.isfunction)
        if "include_top" in inspect.signature(function).parameters
    }


def build_keras_application(
    function: Application, family: ModuleType, shape: tuple[int, ...], weights: str | None
) -> keras.Model:
    """One of Keras' networks, from pixels of this shape (0 to 255) to its pooled features."""

    def build_network(size: tuple[int, ...]) -> keras.Model:
        try:
            return function(
                include_top=False, weights=weights, input_shape=(*size, 3), pooling="avg"
            )
        except Exception as error:  # Keras has no narrower type for a failed download.
            if "URL fetch failure" not in str(error):
                raise
            raise ConnectionError(
                f"Cannot download the ImageNet weights; give a weights file instead. {error}"
            ) from error

    x = inputs = keras.Input(shape)
    try:
        network = build_network(shape[:2])
    except ValueError as error:
        size_match = re.search(r"at least (\d+)x", str(error))  # Keras states the limit only here.
        if not size_match:
            raise
        size = tuple(math.ceil(side * int(size_match[1]) / min(shape[:2])) for side in shape[:2])
        network = build_network(size)
        x = keras.layers.Resizing(*size, dtype="float32")(x)
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = weights is None  # Fine-tuning keeps the pretrained statistics.
            layer.momentum = min(layer.momentum, _MOMENTUM)
    if family is keras.applications.efficientnet and weights not in (None, "imagenet"):
        _restore_efficientnet_scale(network)
    features = network(apply_preprocessing(x, family.preprocess_input))
    return keras.Model(inputs, features, name=function.__name__)


def _restore_efficientnet_scale(network: keras.Model) -> None:
    """Keras adds this step for `weights="imagenet"`, but not for the same weights in a file.

    Those weights are identified by a normalisation layer that stores deviations as variances.
    """
    layer = next(each for each in network.layers if isinstance(each, keras.layers.Normalization))
    mean, variance, count = layer.get_weights()
    if np.allclose(variance, _EFFICIENTNET_DEVIATION, rtol=1e-4):
        layer.set_weights([mean, variance * _EFFICIENTNET_DEVIATION, count])
        layer.finalize_state()


def adapt_user_model(
    network: keras.Model, pixel_range: tuple[float, float], shape: tuple[int, ...], antialias: bool
) -> keras.Model:
    """A user's model that takes pixels in `pixel_range`, for ones of this shape from 0 to 255."""
    height, width, channels = get_input_shape(network)
    x = inputs = keras.Input(shape)
    size = (height or shape[0], width or shape[1])
    if size != tuple(shape[:2]):
        x = build_resizing_layer(shape[:2], size, antialias)(x)
    if channels not in (None, shape[2]):
        x = _convert_channels(x)
    low, high = pixel_range
    if (low, high) != (0, 255):
        x = keras.layers.Rescaling((high - low) / 255, low, dtype="float32")(x)
    return keras.Model(inputs, network(x))


def get_input_shape(network: keras.Model) -> tuple[int | None, ...]:
    """The shape of the images that a model takes. A subclassed model does not say."""
    shapes = [tuple(each.shape[1:]) for each in getattr(network, "inputs", None) or []]
    if len(shapes) > 1 or (shapes and (len(shapes[0]) != 3 or shapes[0][2] not in (1, 3, None))):
        raise ValueError(
            "Expected a backbone with one input of shape (height, width, 1 or 3). "
            f"{network.name!r} takes {', '.join(map(str, shapes))}."
        )
    return shapes[0] if shapes else (None, None, None)


def _convert_channels(x: Tensor) -> Tensor:
    """Converts grayscale to RGB, or RGB to grayscale."""
    kernel = np.ones((1, 3), "float32") if x.shape[-1] == 1 else _LUMINANCE[:, None]
    options = {"use_bias": False, "trainable": False, "name": "preprocess_input_colours"}
    layer = keras.layers.Conv2D(kernel.shape[1], 1, dtype="float32", **options)
    x = layer(x)
    layer.set_weights([kernel[None, None]])
    return x
