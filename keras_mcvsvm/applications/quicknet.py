"""The default network, built to reach a good result in few epochs and few operations.

The patch-whitening first layer and the identity initialisation are ideas from Keller Jordan's
airbench.
"""

import math

import keras
import numpy as np
from keras import layers

from keras_mcvsvm.applications.builder import NetworkSpec, scale_width
from keras_mcvsvm.layers import GlobalBatchNormalization
from keras_mcvsvm.ops.backend import Tensor

_FILTERS = (24, 72, 192)
_FEATURES = 512
_MAX_MAP_SIDE = 56  # Larger images get a strided first layer.
_MAX_COMPONENTS = 27
_VARIANCE_FLOOR = 5e-4  # A fraction of the mean variance; limits the amplification of noise.
_WHITENING_LAYER_NAME = "whitening"


@keras.saving.register_keras_serializable("keras_mcvsvm")
class PartialIdentity(keras.initializers.Initializer):
    """A convolution kernel whose first filters pass their input on. The others are random."""

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        rows, columns, inputs, filters = shape
        identity = np.zeros(shape, dtype or "float32")
        identity[rows // 2, columns // 2] = np.eye(inputs, filters)
        random = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")(shape, dtype)
        is_random = (np.arange(filters) >= inputs).astype(identity.dtype)
        return keras.ops.add(keras.ops.multiply(random, is_random), identity)

    def get_config(self) -> dict[str, None]:
        return {}


def _apply_convolutions(x: Tensor, width: float) -> Tensor:
    side = min(x.shape[1:3])
    stride = math.ceil(side / _MAX_MAP_SIDE)
    patch = min(stride + 1, side)
    components = min(patch * patch * x.shape[-1], _MAX_COMPONENTS)
    # Whitening takes small differences of large numbers, which half precision would lose.
    x = layers.Rescaling(1 / 255, dtype="float32")(x)
    x = layers.Conv2D(2 * components, patch, stride, name=_WHITENING_LAYER_NAME, dtype="float32")(x)
    x = layers.Activation("silu")(x)
    for filters in _FILTERS:
        x = _apply_conv_block(x, scale_width(filters, width), pool=min(x.shape[1:3]) >= 6)
        x = layers.Add()([x, _apply_conv_block(_apply_conv_block(x, x.shape[-1]), x.shape[-1])])
    # Widening the smallest map costs little, and gives the head room for many classes.
    x = layers.Conv2D(scale_width(_FEATURES, width), 1, use_bias=False)(x)
    return _normalize_and_activate(x)


def _apply_conv_block(x: Tensor, filters: int, pool: bool = False) -> Tensor:
    x = layers.Conv2D(
        filters, 3, padding="same", use_bias=False, kernel_initializer=PartialIdentity()
    )(x)
    if pool:  # Pooling first leaves a quarter as much to normalise.
        x = layers.MaxPooling2D()(x)
    return _normalize_and_activate(x)


def _normalize_and_activate(x: Tensor) -> Tensor:
    # On a CPU, SiLU's gradient takes three times as long in bfloat16.
    x = GlobalBatchNormalization(scale=False, dtype="float32")(x)
    return layers.Activation("silu", dtype="float32")(x)


def whiten(model: keras.Model, images: np.ndarray) -> None:
    """Sets a QuickNet's first layer to whiten the patches of `images` (0 to 255), and freezes it.

    Each principal component gets two filters of opposite sign, so the activation loses nothing.

    Args:
        model: A `QuickNet`, before it is compiled.
        images: A sample of the training images, `(N, H, W, C)`.

    Example:
        ```python
        km.applications.quicknet.whiten(model, x_train[:512])
        ```
    """
    layer = model.get_layer(_WHITENING_LAYER_NAME)
    *patch_shape, filters = layer.kernel.shape
    windows = np.lib.stride_tricks.sliding_window_view(images, patch_shape, axis=(1, 2, 3))
    step = layer.strides[0]
    patches = windows[:, ::step, ::step].reshape(-1, math.prod(patch_shape)) / 255.0
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(patches.T)))
    floor = _VARIANCE_FLOOR * variances.mean() + 1e-12
    kernel = (directions / np.sqrt(np.abs(variances) + floor))[:, -filters // 2 :]
    kernel = np.concatenate([kernel, -kernel], axis=1)
    layer.set_weights([kernel.reshape(layer.kernel.shape), -patches.mean(axis=0) @ kernel])
    layer.trainable = False


QUICKNET = NetworkSpec(
    "QuickNet", _apply_convolutions, lambda x, _: layers.GlobalAveragePooling2D()(x), (32, 32, 3)
)
QuickNet = QUICKNET.make_application("Eleven convolutions, for images of 8 pixels and up.")
