"""Builds and compiles the model of a configuration."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_mcvsvm import layers, losses, metrics
from keras_mcvsvm.applications.feature_extraction import build_feature_extractor
from keras_mcvsvm.applications.preprocessing import build_resizing_layer
from keras_mcvsvm.data import Dataset
from keras_mcvsvm.ops.average_precision import MeanAveragePrecision
from keras_mcvsvm.ops.base_loss import BatchLoss
from keras_mcvsvm.optimizers import FINAL_RATE_FRACTION, ConvMuon, Schedule
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import ModelConfig, TrainingConfig, get_training_split
from keras_mcvsvm.training.loss_specs import build_loss

_CENTER_NORM, _CENTER_EPSILON = 8, 1e-3  # Center loss sees feature vectors of about this norm.
_UNFROZEN_RATE_FRACTION = 0.1  # The learning rate after `freeze_epochs`, relative to the peak.
_SAMPLE_PIXELS, _MIN_SAMPLE_IMAGES = 2**19, 8
_BATCH_NORMALIZATIONS = (keras.layers.BatchNormalization, layers.GlobalBatchNormalization)
_PREPROCESSING_PREFIXES = ("preprocess_input", "whitening")


class OptimizerSpec(NamedTuple):
    build: Callable[[Any], keras.Optimizer]
    default_rate: float


OPTIMIZERS = {
    "muon": OptimizerSpec(ConvMuon, 0.02),
    "adam": OptimizerSpec(keras.optimizers.Adam, 1e-3),
    "adamw": OptimizerSpec(lambda rate: keras.optimizers.AdamW(rate, weight_decay=0.05), 1e-3),
    "sgd": OptimizerSpec(keras.optimizers.SGD, 0.01),
}


def build_regularizer(config: ModelConfig) -> keras.Regularizer | None:
    """The linear probe's `l2` applies to rescaled features, so its kernel gets no regularizer."""
    return keras.regularizers.L2(config.l2) if config.l2 and not config.uses_linear_probe else None


def sample_images(config: TrainingConfig, data: Dataset) -> np.ndarray:
    """Returns a few training images, from which a backbone initializes its first layer."""
    count = max(_MIN_SAMPLE_IMAGES, _SAMPLE_PIXELS // math.prod(data.image_shape[:2]))
    return get_training_split(config, data).sample(count).images()


def get_input_size(config: ModelConfig, image_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the height and width to which the backbone resizes images of this shape."""
    backbone = get_backbone(config.backbone)
    zoom = max(1, backbone.min_side / max(image_shape[:2]))
    sides = [config.image_size or zoom * side for side in image_shape[:2]]
    return tuple(backbone.patch * max(1, round(side / backbone.patch)) for side in sides)


def build_backbone(
    config: ModelConfig, images: np.ndarray, pixel_range: tuple[float, float], frozen: bool
) -> keras.Model:
    """Returns a model from images like these to features, including scaling and resizing."""
    backbone, (low, high) = get_backbone(config.backbone, config.antialias), pixel_range
    preprocessing = []
    if (low, high) != (0, 255):
        scale = 255 / (high - low)
        preprocessing.append(keras.layers.Rescaling(scale, -low * scale, dtype="float32"))
    if (size := get_input_size(config, images.shape[1:])) != images.shape[1:3]:
        preprocessing.append(build_resizing_layer(images.shape[1:3], size, config.antialias))
    x = inputs = keras.Input(images.shape[1:], name="images")
    for layer in preprocessing:
        x, images = layer(x), keras.ops.convert_to_numpy(layer(images.astype("float32")))
    network = backbone.build(images, config.width, config.weights or None)
    if config.uses_linear_probe or backbone.pretrained:
        network = build_feature_extractor(network, images.shape[1:])
        _unfreeze_later_layers(network, backbone.frozen_fraction)
    if frozen:
        network.trainable = False
    return keras.Model(inputs, network(x))


def _unfreeze_later_layers(network: keras.Model, frozen_fraction: float) -> None:
    """Preprocessing and batch normalization stay frozen."""
    weighted = [layer for layer in network.layers if layer.weights]
    for index, layer in enumerate(weighted):
        is_fixed = isinstance(layer, _BATCH_NORMALIZATIONS) or layer.name.startswith(
            _PREPROCESSING_PREFIXES
        )
        layer.trainable = index >= int(frozen_fraction * len(weighted)) and not is_fixed


def add_head(config: ModelConfig, backbone: keras.Model, num_classes: int) -> keras.Model:
    """Returns the classifier. For center loss, the distances to the centers are a second output."""
    options: dict[str, Any] = {"kernel_regularizer": build_regularizer(config), "name": "scores"}
    if config.mode == "gradient" and not config.loss_spec.dense_head:
        options |= {"gain": config.task.head_gain, "damping": None if config.scale_loss else 1.0}
        head = layers.SVMHead(num_classes, **options)
    else:
        head = keras.layers.Dense(num_classes, dtype="float32", **options)
    outputs = head(backbone.output)
    if config.has_centers:
        # The head is invariant to the features' scale, so they could evade the loss by shrinking.
        options = {"center": False, "scale": False, "dtype": "float32"}
        x = layers.GlobalBatchNormalization(epsilon=_CENTER_EPSILON, **options)(backbone.output)
        x = keras.layers.Rescaling(_CENTER_NORM / math.sqrt(x.shape[-1]), dtype="float32")(x)
        outputs = [outputs, layers.ClassCenters(num_classes, name="centers")(x)]
    return keras.Model(backbone.input, outputs, name="classifier")


def compute_centers(features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the class means `(D, K)` of the features, normalized as in `add_head`."""
    x = (features - features.mean(axis=0)) / np.sqrt(features.var(axis=0) + _CENTER_EPSILON)
    one_hot = np.eye(num_classes, dtype="float32")[labels]
    means = x.T @ one_hot / np.maximum(one_hot.sum(axis=0), 1)
    return means * (_CENTER_NORM / math.sqrt(x.shape[1]))


def build_schedule(config: ModelConfig, steps: int | None, factor: float = 1.0) -> Schedule:
    peak, drops = factor * config.learning_rate, (config.first_drop, config.second_drop)
    return Schedule(config.schedule, peak, steps, config.warmup, drops, FINAL_RATE_FRACTION)


def build_phase_schedule(config: TrainingConfig, epochs: range) -> Schedule:
    factor = _UNFROZEN_RATE_FRACTION if epochs.start else 1.0
    return build_schedule(config, len(epochs) * config.steps_per_epoch, factor)


def build_metrics(loss: BatchLoss) -> list[keras.Metric]:
    """Returns the accuracy, and for `MCVSVM` the two terms of its energy."""
    tracked: list[Any] = [metrics.Accuracy(loss.ignore_class, multi_label=loss.multi_label)]
    if isinstance(loss, losses.MCVSVM):
        tracked += [metrics.HingeTerm(loss), metrics.ScatterTerm(loss)]
    return tracked


def compile_model(
    model: keras.Model, config: ModelConfig, rate: Schedule | float, jit: bool | str = "auto"
) -> keras.Model:
    loss = build_loss(config)
    tracked = build_metrics(loss)
    if config.multi_label:
        tracked.append(MeanAveragePrecision(model.output_shape[-1]))
    options = {"loss": loss, "metrics": tracked}
    if len(model.outputs) > 1:
        options = {"loss": [loss, losses.CenterLoss()], "metrics": [tracked, []]}
        options["loss_weights"] = [1.0, config.center_weight]
    optimizer = OPTIMIZERS[config.optimizer].build(rate)
    return compile_with_optimizer(model, optimizer, jit_compile=jit, **options)


def compile_with_optimizer(
    model: keras.Model, optimizer: keras.Optimizer, **options: Any
) -> keras.Model:
    """Calls `model.compile`, and prepares the model for checkpoints and for saving."""
    model.compile(optimizer, **options)
    model.optimizer.build(model.trainable_variables)  # A checkpoint needs the slot variables.
    object.__setattr__(model, "get_compile_config", functools.partial(_get_compile_config, model))
    return model


def _get_compile_config(model: keras.Model) -> dict[str, Any]:
    """Keras would save the resolved `jit_compile`, but XLA is slow on another machine's CPU."""
    return {**type(model).get_compile_config(model), "jit_compile": "auto"}


def build_phase_model(
    config: TrainingConfig, data: Dataset, epochs: range, jit: bool | str
) -> keras.Model:
    """Returns the compiled model for one of `config.phases`."""
    keras.utils.set_random_seed(config.seed)
    frozen = epochs.start < config.freeze_epochs
    backbone = build_backbone(config, sample_images(config, data), data.pixel_range, frozen)
    model = add_head(config, backbone, len(data.class_names))
    return compile_model(model, config, build_phase_schedule(config, epochs), jit)
