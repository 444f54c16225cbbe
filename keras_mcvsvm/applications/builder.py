"""Turns a description of a network's layers into a function like those of `keras.applications`."""

import dataclasses
import os
from collections.abc import Callable

import keras
from keras import layers

from keras_mcvsvm.applications import hub
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.validation import (
    check_choice,
    check_integer,
    check_positive,
    raise_invalid_argument,
)

type Stage = Callable[[Tensor, float], Tensor]
type Weights = str | os.PathLike[str] | None

_DOCSTRING_SECTIONS = """
    Args:
        include_top: Whether to end in the classifier, and any dense layers before it.
        weights: None, or the path of a Keras weights file. ResNet18 also takes `"imagenet"`, or
            the path of a copy of timm's `model.safetensors`.
        input_tensor: A `keras.Input` to build on.
        input_shape: `(height, width, channels)`, for pixels from 0 to 255.
        pooling: None, `"avg"` or `"max"`; used without the top.
        classes: The number of outputs.
        classifier_activation: The activation of the last layer.
        name: The model's name.
        width: Multiplies the number of filters and units in every layer.

    Returns:
        An uncompiled `keras.Model`.

    Raises:
        ValueError: If an argument is invalid or incompatible with `weights`.

    Example:
        ```python
        model = km.applications.{name}(input_shape=(32, 32, 3), classes=10, width=0.5)
        ```
"""

_IMAGENET_CLASSES = 1000
POOLING_LAYERS = {"avg": layers.GlobalAveragePooling2D, "max": layers.GlobalMaxPooling2D}


@dataclasses.dataclass(frozen=True)
class ImageNetVariant:
    """Published weights, and the form of the convolutions that they were trained in."""

    convolutions: Stage
    published: hub.PretrainedWeights
    assign: Callable[[keras.Model, hub.Tensors], None]


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """A network in two stages, each a function of a tensor and the width multiplier."""

    name: str
    convolutions: Stage  # It turns pixels into a feature map.
    features: Stage  # It turns that map into the vector that the classifier sees.
    default_shape: tuple[int, int, int] = (224, 224, 3)
    imagenet: ImageNetVariant | None = None

    def check_arguments(self, weights: Weights, width: float) -> ImageNetVariant | None:
        """Validates `weights`, and returns `imagenet` if they are the pretrained weights."""
        is_published = weights == "imagenet" or hub.is_safetensors_path(weights)
        if is_published and not self.imagenet:
            expected = f"None or a Keras weights file; {self.name} is not pretrained"
            raise_invalid_argument("weights", expected, weights)
        if weights not in (None, "imagenet") and not expand_path(str(weights)).is_file():
            raise_invalid_argument("weights", "None, 'imagenet' or a file", weights)
        if is_published and width != 1:
            raise_invalid_argument("width", "1 for ImageNet's weights", width)
        return self.imagenet if is_published else None

    def build_backbone(
        self, input_shape: tuple[int, ...], width: float, weights: Weights = None
    ) -> keras.Model:
        """The network up to its classifier."""
        inputs, imagenet = keras.Input(input_shape), self.check_arguments(weights, width)
        outputs = self.features((imagenet or self).convolutions(inputs, width), width)
        return _load_weights(keras.Model(inputs, outputs, name=self.name), weights, imagenet)

    def make_application(self, summary: str) -> Callable[..., keras.Model]:
        def build_model(
            include_top: bool = True,
            weights: Weights = None,
            input_tensor: Tensor | None = None,
            input_shape: tuple[int, ...] | None = None,
            pooling: str | None = None,
            classes: int = 1000,
            classifier_activation: str | None = "softmax",
            name: str = self.name.lower(),
            width: float = 1.0,
        ) -> keras.Model:
            check_positive("width", width)
            check_integer("classes", classes, 1)
            check_choice("pooling", pooling, [None, "avg", "max"])
            imagenet = self.check_arguments(weights, width)
            if imagenet and include_top and classes != _IMAGENET_CLASSES:
                expected = "1000 for ImageNet's top; or leave the top out"
                raise_invalid_argument("classes", expected, classes)
            inputs = input_tensor
            if inputs is None:
                inputs = keras.Input(input_shape or self.default_shape)
            if len(inputs.shape) != 4 or None in inputs.shape[1:]:
                raise_invalid_argument("input_shape", "(height, width, channels)", inputs.shape[1:])
            x = (imagenet or self).convolutions(inputs, width)
            if include_top:
                x = build_classifier_layer(classes, classifier_activation)(self.features(x, width))
            elif pooling:
                x = POOLING_LAYERS[pooling]()(x)
            model = keras.Model(keras.utils.get_source_inputs(inputs)[0], x, name=name)
            return _load_weights(model, weights, imagenet)

        build_model.__name__ = build_model.__qualname__ = self.name
        build_model.__doc__ = summary + "\n" + _DOCSTRING_SECTIONS.format(name=self.name)
        return build_model


def _load_weights(
    model: keras.Model, weights: Weights, imagenet: ImageNetVariant | None
) -> keras.Model:
    if imagenet:
        imagenet.assign(model, imagenet.published.read(None if weights == "imagenet" else weights))
    elif weights is not None:
        model.load_weights(expand_path(weights))
    return model


def build_classifier_layer(classes: int, activation: str | None) -> keras.Layer:
    return layers.Dense(classes, activation, dtype="float32", name="predictions")


def scale_width(size: int, width: float) -> int:
    return max(1, round(size * width))
