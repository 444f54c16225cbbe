"""AlexNet and VGG-13, with the layer sizes that torchvision publishes."""

from typing import Any

from keras import layers

from keras_mcvsvm.applications.builder import NetworkSpec, scale_width
from keras_mcvsvm.ops.backend import Tensor

# Below this side, the ImageNet stems would discard most of the image.
_SMALL_SIDE = 96


def is_small_input(images: Tensor) -> bool:
    return min(images.shape[1:3]) < _SMALL_SIDE


def normalize_pixels(images: Tensor) -> Tensor:
    return layers.Rescaling(1 / 64, offset=-2.0)(images)


def apply_same_convolution(
    x: Tensor, filters: int, size: int, stride: int, **options: Any
) -> Tensor:
    """A convolution with "same" padding. A map that is smaller than the kernel is padded first.

    If oneDNN pads such a map itself, the kernel's gradient takes twenty times as long or more.
    """
    sides = x.shape[1:3]
    if min(sides) >= size:
        return layers.Conv2D(filters, size, stride, "same", **options)(x)
    padding = [max(size - 1 - (side - 1) % stride, 0) for side in sides]
    x = layers.ZeroPadding2D([(count // 2, count - count // 2) for count in padding])(x)
    return layers.Conv2D(filters, size, stride, "valid", **options)(x)


def _apply_conv(x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
    options = {"activation": "relu", "kernel_initializer": "he_normal"}
    return apply_same_convolution(x, filters, size, stride, **options)


def _apply_dense_layers(x: Tensor, width: float) -> Tensor:
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dense(scale_width(4096, width), "relu", kernel_initializer="he_normal")(x)
        x = layers.Dropout(0.5)(x)
    return x


def _apply_alexnet(x: Tensor, width: float) -> Tensor:
    size, stride, padding = (3, 1, "same") if is_small_input(x) else (11, 4, "valid")
    x = _apply_conv(normalize_pixels(x), scale_width(64, width), size, stride)
    x = layers.MaxPooling2D(3, 2, padding)(x)
    x = _apply_conv(x, scale_width(192, width), 5)
    x = layers.MaxPooling2D(3, 2, padding)(x)
    for filters in (384, 256, 256):
        x = _apply_conv(x, scale_width(filters, width))
    return layers.MaxPooling2D(3, 2, padding)(x)


def _apply_vgg13(x: Tensor, width: float) -> Tensor:
    x = normalize_pixels(x)
    for filters in (64, 128, 256, 512, 512):
        x = _apply_conv(_apply_conv(x, scale_width(filters, width)), scale_width(filters, width))
        x = layers.MaxPooling2D(padding="same")(x)
    return x


ALEXNET = NetworkSpec("AlexNet", _apply_alexnet, _apply_dense_layers)
VGG = NetworkSpec("VGG13", _apply_vgg13, _apply_dense_layers)

AlexNet = ALEXNET.make_application(
    "AlexNet, in one tower. Below 96 pixels its stem is 3x3, stride 1."
)
VGG13 = VGG.make_application("VGG-13, without batch normalisation.")
