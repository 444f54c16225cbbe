"""DINOv2's small vision transformer (Oquab et al., 2023), with its published weights."""

import os

import keras
import numpy as np
from keras import layers

from keras_mcvsvm.applications import hub
from keras_mcvsvm.applications.builder import POOLING_LAYERS, build_classifier_layer
from keras_mcvsvm.applications.preprocessing import apply_preprocessing, standardize_imagenet_pixels
from keras_mcvsvm.applications.transformer import EPSILON, PatchTokens, TransformerBlock
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.validation import check_choice, check_integer, raise_invalid_argument

PRETRAINED_WEIGHTS = hub.PretrainedWeights(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    megabytes=88,
)
PATCH = 14
_WIDTH, _HEADS, _BLOCKS, _STORED_SIDE = 384, 6, 12, 37
# Maps each attribute of `TransformerBlock` to its name in the pretrained file.
_PRETRAINED_NAMES = {
    "attention_norm": "norm1",
    "mix": "attention.output.dense",
    "perceptron_norm": "norm2",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
}


def DINOv2Small(
    include_top: bool = False,
    weights: str | os.PathLike[str] | None = "pretrained",
    input_tensor: Tensor | None = None,
    input_shape: tuple[int, ...] | None = None,
    pooling: str | None = "token",
    classes: int = 1000,
    classifier_activation: str | None = "softmax",
    name: str = "dinov2small",
) -> keras.Model:
    """DINOv2's ViT-S/14, for pixels from 0 to 255. Its weights are under the Apache 2.0 licence.

    Args:
        include_top: Whether to end in a new, untrained classifier on the class token.
        weights: `"pretrained"`; the path of a copy of the published `model.safetensors`, or of a
            Keras weights file; or None for a random start.
        input_tensor: A `keras.Input` to build on.
        input_shape: `(height, width, 1 or 3)`, by default `(224, 224, 3)`. Pixels beyond the last
            whole patch of 14 are not seen.
        pooling: Without the top: `"token"` for the class token, `"avg"` or `"max"` over the
            patches, or None for their grid.
        classes: The number of outputs.
        classifier_activation: The activation of the last layer.
        name: The model's name.

    Returns:
        An uncompiled `keras.Model`.

    Raises:
        ValueError: If an argument is invalid or the weights file is corrupt.
        ConnectionError: If the pretrained weights cannot be downloaded.

    Example:
        ```python
        features = km.applications.DINOv2Small(input_shape=(224, 224, 3)).predict(images)
        ```
    """
    check_choice("pooling", pooling, [None, "token", "avg", "max"])
    if weights not in (None, "pretrained") and not expand_path(str(weights)).is_file():
        raise_invalid_argument("weights", "'pretrained', None or a file", weights)
    inputs = keras.Input(input_shape or (224, 224, 3)) if input_tensor is None else input_tensor
    shape = tuple(inputs.shape[1:])
    if len(shape) != 3 or None in shape or min(shape[:2]) < PATCH or shape[2] not in (1, 3):
        expected = f"(height, width, 1 or 3), of {PATCH} pixels or more"
        raise_invalid_argument("input_shape", expected, shape)

    x = apply_preprocessing(inputs, standardize_imagenet_pixels)
    patches = layers.Conv2D(_WIDTH, PATCH, PATCH, name="patches")(x)
    x = PatchTokens(_STORED_SIDE, name="tokens")(patches)
    for number in range(1, _BLOCKS + 1):
        x = TransformerBlock(_HEADS, name=f"block{number}")(x)
    x = layers.LayerNormalization(epsilon=EPSILON, name="norm")(x)
    if include_top or pooling == "token":
        x = layers.Flatten()(layers.Cropping1D((0, x.shape[1] - 1))(x))
    else:
        x = layers.Reshape(patches.shape[1:])(layers.Cropping1D((1, 0))(x))
        x = POOLING_LAYERS[pooling]()(x) if pooling else x
    if include_top:
        check_integer("classes", classes, 1)
        x = build_classifier_layer(classes, classifier_activation)(x)
    model = keras.Model(keras.utils.get_source_inputs(inputs)[0], x, name=name)
    if weights == "pretrained" or hub.is_safetensors_path(weights):
        local_path = None if weights == "pretrained" else weights
        _assign_weights(model, PRETRAINED_WEIGHTS.read(local_path))
    elif weights is not None:
        model.load_weights(expand_path(weights))
    return model


def _assign_weights(model: keras.Model, tensors: hub.Tensors) -> None:
    def get_kernel_and_bias(name: str) -> list[np.ndarray]:
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        return [weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias]

    projection = get_kernel_and_bias("embeddings.patch_embeddings.projection")
    model.get_layer("patches").set_weights(projection)
    positions = tensors["embeddings.position_embeddings"][0]
    grid = positions[1:].reshape(_STORED_SIDE, _STORED_SIDE, _WIDTH)
    model.get_layer("tokens").set_weights([tensors["embeddings.cls_token"] + positions[0], grid])
    for index in range(_BLOCKS):
        block, prefix = model.get_layer(f"block{index + 1}"), f"encoder.layer.{index}"
        values = {
            attribute: get_kernel_and_bias(f"{prefix}.{published}")
            for attribute, published in _PRETRAINED_NAMES.items()
        }
        names = [f"{prefix}.attention.attention.{name}" for name in ("query", "key", "value")]
        kernels, biases = zip(*map(get_kernel_and_bias, names), strict=True)
        values["query_key_value"] = [np.hstack(kernels), np.hstack(biases)]
        for name, arrays in values.items():
            for variable, array in zip(getattr(block, name), arrays, strict=True):
                variable.assign(array)
        block.attention_scale.assign(tensors[f"{prefix}.layer_scale1.lambda1"])
        block.perceptron_scale.assign(tensors[f"{prefix}.layer_scale2.lambda1"])
    model.get_layer("norm").set_weights(get_kernel_and_bias("layernorm"))
