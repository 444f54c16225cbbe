"""Puts a pretrained network's input scaling inside the model."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mcvsvm.ops.backend import Tensor

_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = 255 * np.array([0.229, 0.224, 0.225])


def standardize_imagenet_pixels(pixels: np.ndarray) -> np.ndarray:
    return (pixels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION


def apply_preprocessing(x: Tensor, preprocess: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """Applies `preprocess`, an affine map of each RGB pixel, as a frozen layer. Grey works too."""
    black_red_green_blue = 255 * np.eye(4, 3, k=-1, dtype="float32")
    mapped = np.asarray(preprocess(black_red_green_blue[None, None]))[0, 0]
    kernel = (mapped[1:] - mapped[0]) / 255
    if x.shape[-1] == 1:
        kernel = kernel.sum(axis=0, keepdims=True)
    layer = keras.layers.Conv2D(3, 1, trainable=False, dtype="float32", name="preprocess_input")
    x = layer(x)
    layer.set_weights([kernel[None, None], mapped[0]])
    return x


@keras.saving.register_keras_serializable("keras_mcvsvm")
class AntialiasedResizing(keras.layers.Layer):
    """Resizes images `(B, H, W, C)` in float32 with Pillow's bilinear filter.

    It is two matrix products, because TensorFlow's antialiased resize has no kernel for GPUs, XLA
    or LiteRT.

    Args:
        height: The output height.
        width: The output width.
    """

    def __init__(self, height: int, width: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.height, self.width = height, width

    def call(self, images: Tensor) -> Tensor:
        x = ops.cast(images, "float32")
        # Each pass resamples the last axis; the two transposes restore the axis order.
        x = _resample_last_axis(ops.transpose(x, (0, 3, 1, 2)), self.width)
        x = _resample_last_axis(ops.transpose(x, (0, 1, 3, 2)), self.height)
        return ops.transpose(x, (0, 3, 2, 1))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], self.height, self.width, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "height": self.height, "width": self.width}


def _resample_last_axis(x: Tensor, new_size: int) -> Tensor:
    *leading_shape, size = x.shape[1:]
    scale = size / new_size
    distances = np.abs(np.arange(size)[:, None] + 0.5 - (np.arange(new_size) + 0.5) * scale)
    weights = np.maximum(1 - distances / max(scale, 1), 0)
    matrix = ops.convert_to_tensor((weights / weights.sum(axis=0)).astype("float32"))
    resampled = ops.matmul(ops.reshape(x, (-1, size)), matrix)
    return ops.reshape(resampled, (-1, *leading_shape, new_size))


def build_resizing_layer(
    input_size: tuple[int, ...], output_size: tuple[int, ...], antialias: bool = True
) -> keras.Layer:
    """Returns a bilinear resize. Upsampling needs no antialiasing, so it uses Keras' layer."""
    if antialias and any(new < old for new, old in zip(output_size, input_size, strict=True)):
        return AntialiasedResizing(*output_size)
    return keras.layers.Resizing(*output_size, dtype="float32")
