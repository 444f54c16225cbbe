"""The layers of a vision transformer, in the form that DINOv2 has."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_mcvsvm.ops.backend import Tensor

_register = keras.saving.register_keras_serializable("keras_mcvsvm")
type Shape = tuple[Any, ...]
EPSILON = 1e-6
_EXPANSION = 4
_CUBIC = -0.75  # This is the constant of torch's bicubic kernel, with which DINOv2 was trained.


@_register
class PatchTokens(keras.layers.Layer):
    """Maps a grid of patch vectors `(B, H, W, D)` to a class token and H * W patch tokens.

    The positions are stored for one square grid and interpolated, so the weights suit any size.
    """

    def __init__(self, stored_side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stored_side = stored_side

    def build(self, input_shape: Shape) -> None:
        side, width = self.stored_side, input_shape[-1]
        initializer = keras.initializers.TruncatedNormal(stddev=0.02)
        self.class_token = self.add_weight((1, 1, width), initializer, name="class_token")
        self.positions = self.add_weight((side, side, width), initializer, name="positions")

    def call(self, patches: Tensor) -> Tensor:
        rows, columns, width = patches.shape[1:]
        row_matrix, column_matrix = (
            ops.cast(_compute_bicubic_matrix(self.stored_side, size), self.compute_dtype)
            for size in (rows, columns)
        )
        positions = ops.matmul(row_matrix, ops.reshape(self.positions, (self.stored_side, -1)))
        positions = ops.matmul(column_matrix, ops.reshape(positions, (rows, -1, width)))
        tokens = ops.reshape(patches + positions, (-1, rows * columns, width))
        return ops.concatenate([0 * tokens[:, :1] + self.class_token, tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, rows, columns, width = input_shape
        return (batch, 1 + rows * columns, width)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stored_side": self.stored_side}


def _compute_bicubic_matrix(size: int, new_size: int) -> np.ndarray:
    """The matrix `(new_size, size)` that resamples one axis, with edge padding."""
    centers = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    neighbours = np.floor(centers).astype(int) + np.arange(-1, 3)
    d = np.abs(neighbours - centers)
    near, far = ((_CUBIC + 2) * d - _CUBIC - 3) * d**2 + 1, _CUBIC * (((d - 5) * d + 8) * d - 4)
    matrix = np.zeros((new_size, size), "float32")
    indices = (np.arange(new_size)[:, None], neighbours.clip(0, size - 1))
    np.add.at(matrix, indices, np.where(d <= 1, near, far))
    return matrix


@_register
class TransformerBlock(keras.layers.Layer):
    """Self-attention and then a two-layer perceptron, each normalised before and scaled after.

    It holds its weights itself. With Keras' layers inside, its graph would be three times as large,
    and every command would spend seconds more on tracing it.
    """

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]

        def add_affine_weights(name: str, *shape: int) -> list[Tensor]:
            """A kernel, or for one dimension a factor, and a bias."""
            initializer = "ones" if len(shape) == 1 else "glorot_uniform"
            bias = self.add_weight(shape[-1:], "zeros", name=f"{name}_bias")
            return [self.add_weight(shape, initializer, name=name), bias]

        self.attention_norm = add_affine_weights("attention_norm", width)
        self.query_key_value = add_affine_weights("query_key_value", width, 3 * width)
        self.mix = add_affine_weights("mix", width, width)
        self.attention_scale = self.add_weight((width,), "ones", name="attention_scale")
        self.perceptron_norm = add_affine_weights("perceptron_norm", width)
        self.widen = add_affine_weights("widen", width, _EXPANSION * width)
        self.narrow = add_affine_weights("narrow", _EXPANSION * width, width)
        self.perceptron_scale = self.add_weight((width,), "ones", name="perceptron_scale")

    def call(self, tokens: Tensor) -> Tensor:
        count, width = tokens.shape[1:]
        x = ops.reshape(tokens, (-1, width))
        attended = self._apply_attention(_apply_layer_norm(x, *self.attention_norm), count, width)
        x = x + _apply_dense(attended, *self.mix) * self.attention_scale
        hidden = _apply_dense(_apply_layer_norm(x, *self.perceptron_norm), *self.widen)
        x = x + _apply_dense(_apply_gelu(hidden), *self.narrow) * self.perceptron_scale
        return ops.reshape(x, (-1, count, width))

    def _apply_attention(self, x: Tensor, count: int, width: int) -> Tensor:
        size = width // self.heads
        x = ops.reshape(_apply_dense(x, *self.query_key_value), (-1, count, 3 * self.heads, size))
        query, key, value = ops.split(ops.transpose(x, (0, 2, 1, 3)), 3, axis=1)
        weights = ops.softmax(ops.matmul(query * size**-0.5, ops.transpose(key, (0, 1, 3, 2))))
        return ops.reshape(ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3)), (-1, width))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads}


def _apply_dense(rows: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return ops.add(ops.matmul(rows, kernel), bias)  # Unlike `+`, this fuses with the product.


def _apply_gelu(x: Tensor) -> Tensor:
    """TensorFlow's own GELU uses erfc, which ONNX lacks."""
    return 0.5 * x * (1.0 + ops.erf(x * 0.5**0.5))


def _apply_layer_norm(rows: Tensor, factor: Tensor, bias: Tensor) -> Tensor:
    x = ops.cast(rows, "float32")  # A square can overflow in float16.
    x = x - ops.mean(x, axis=-1, keepdims=True)
    x = x * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + EPSILON)
    return ops.cast(x, rows.dtype) * factor + bias
