"""ResNet-18, for training from scratch or with timm's ImageNet weights."""

import functools
import itertools

import keras
import numpy as np
from keras import layers

from keras_mcvsvm.applications import hub
from keras_mcvsvm.applications.alexnet_vgg import (
    apply_same_convolution,
    is_small_input,
    normalize_pixels,
)
from keras_mcvsvm.applications.builder import ImageNetVariant, NetworkSpec, scale_width
from keras_mcvsvm.applications.preprocessing import apply_preprocessing, standardize_imagenet_pixels
from keras_mcvsvm.layers import GlobalBatchNormalization
from keras_mcvsvm.ops.backend import Tensor

PRETRAINED_WEIGHTS = hub.PretrainedWeights(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    megabytes=47,
)
_FILTERS = (64, 128, 256, 512)
_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_PRETRAINED_MOVING_COUNT = 1000.0


def _apply_resnet18(x: Tensor, width: float, pretrained: bool = False) -> Tensor:
    """With `pretrained`, the padding, the input scaling and the layer names are timm's."""

    def apply_conv_bn(x: Tensor, filters: int, size: int, stride: int, *names: str) -> Tensor:
        conv, norm = names if pretrained else (None, None)
        options = {"use_bias": False, "kernel_initializer": "he_normal", "name": conv}
        if pretrained and stride > 1:  # "same" would pad the far side more than the near one.
            x = layers.ZeroPadding2D(size // 2)(x)
            x = layers.Conv2D(filters, size, stride, **options)(x)
        else:
            x = apply_same_convolution(x, filters, size, stride, **options)
        return GlobalBatchNormalization(name=norm)(x)

    is_small = is_small_input(x) and not pretrained
    x = apply_preprocessing(x, standardize_imagenet_pixels) if pretrained else normalize_pixels(x)
    size, stride = (3, 1) if is_small else (7, 2)
    x = layers.ReLU()(apply_conv_bn(x, scale_width(64, width), size, stride, "conv1", "bn1"))
    if pretrained:
        x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    elif not is_small:
        x = layers.MaxPooling2D(3, 2, "same")(x)
    for (stage, size), block in itertools.product(enumerate(_FILTERS, 1), range(2)):
        filters, prefix, shortcut = scale_width(size, width), f"layer{stage}_{block}", x
        stride = 2 if stage > 1 and block == 0 else 1
        if stride > 1:  # As one strided 1x1 convolution, oneDNN corrupts memory on narrow layers.
            names = (f"{prefix}_downsample_0", f"{prefix}_downsample_1")
            shortcut = apply_conv_bn(layers.MaxPooling2D(1, stride)(x), filters, 1, 1, *names)
        x = layers.ReLU()(apply_conv_bn(x, filters, 3, stride, f"{prefix}_conv1", f"{prefix}_bn1"))
        x = apply_conv_bn(x, filters, 3, 1, f"{prefix}_conv2", f"{prefix}_bn2")
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    return x


def _assign_weights(model: keras.Model, tensors: hub.Tensors) -> None:
    # On the torch backend, a layer's name cannot hold a dot.
    tensors = {key.replace(".", "_", key.count(".") - 1): value for key, value in tensors.items()}
    for layer in model.layers:
        if layer.name == "predictions":
            layer.set_weights([tensors["fc.weight"].T, tensors["fc.bias"]])
        elif f"{layer.name}.running_mean" in tensors:
            values = [tensors[f"{layer.name}.{name}"] for name in _STATISTICS]
            layer.set_weights([*values, np.array(_PRETRAINED_MOVING_COUNT)])
        elif f"{layer.name}.weight" in tensors:
            layer.set_weights([tensors[f"{layer.name}.weight"].transpose(2, 3, 1, 0)])


RESNET = NetworkSpec(
    "ResNet18",
    _apply_resnet18,
    lambda x, _: layers.GlobalAveragePooling2D()(x),
    imagenet=ImageNetVariant(
        functools.partial(_apply_resnet18, pretrained=True), PRETRAINED_WEIGHTS, _assign_weights
    ),
)
ResNet18 = RESNET.make_application(
    "ResNet-18. Without ImageNet's weights and below 96 pixels, its stem is 3x3 with no pooling."
)
