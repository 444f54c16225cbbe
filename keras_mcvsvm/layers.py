"""Layers: the SVM head, the explicit scatter matrix, and the centres of centre loss."""

import math
from typing import Any

import keras
from keras import ops

from keras_mcvsvm.ops import activations, loss_ops
from keras_mcvsvm.ops.backend import Tensor, sum_over_replicas
from keras_mcvsvm.ops.labels import parse_labels
from keras_mcvsvm.ops.normalization import GlobalBatchNormalization
from keras_mcvsvm.ops.ood import UnknownScore
from keras_mcvsvm.validation import (
    check_boolean,
    check_choice,
    check_integer,
    check_optional_integer,
    check_positive,
)

__all__ = [
    "ClassCenters",
    "GlobalBatchNormalization",
    "SVMHead",
    "UnknownScore",
    "WithinClassScatter",
]

_register = keras.saving.register_keras_serializable("keras_mcvsvm")
type Shape = tuple[int | None, ...]
# Normalised features are correlated, so the head's curvature grows with the feature count and falls
# with the class count. Up to this many features per sqrt(num_classes) need no damping.
_MAX_UNDAMPED_FEATURES = 16


class _PerClassLayer(keras.layers.Layer):
    """Base class for layers with `num_classes` that stay in float32 under mixed precision."""

    min_classes = 1

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        policy = kwargs.get("dtype") or keras.config.dtype_policy()
        is_double = keras.dtype_policies.get(policy).variable_dtype == "float64"
        super().__init__(**{**kwargs, "dtype": "float64" if is_double else "float32"})
        self.num_classes = check_integer("num_classes", num_classes, self.min_classes)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (*input_shape[:-1], self.num_classes)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}


@_register
class SVMHead(_PerClassLayer):
    """Maps features `(batch, ..., D)` to float32 scores `(batch, ..., num_classes)`.

    It batch-normalises the features, with no scale or offset, and starts its kernel at zero: random
    initial scores would let the scatter term dominate the first steps. The map stays linear.

    Args:
        num_classes: The number of scores; 1 for a binary SVM.
        kernel_regularizer: A Keras regulariser for the kernel.
        gain: Multiplies the normalised features. By default it is half the gap between the default
            loss's two margins, `(1 + sqrt(K - 1)) / 2`, so that one learning rate suits any K.
        activation: None, `"softmax"` or `"sigmoid"`. The losses recover its logits, and
            Keras' own metrics get the values from 0 to 1 that they expect.
        damping: Multiplies the kernel's gradient. Adam is invariant to it. By default it
            compensates for the gain and the normalisation, which would multiply SGD's rate.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> tuple(SVMHead(10)(keras.ops.ones((4, 32))).shape)
        (4, 10)
    """

    def __init__(
        self,
        num_classes: int,
        kernel_regularizer: Any = None,
        gain: float | None = None,
        activation: str | None = None,
        damping: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, **kwargs)
        choices = [None, "sigmoid", "softmax"] if num_classes > 1 else [None, "sigmoid"]
        self.activation = check_choice("activation", activation, choices)
        self.damping = None if damping is None else check_positive("damping", damping)
        self.gain = (
            loss_ops.compute_score_scale(num_classes)
            if gain is None
            else check_positive("gain", gain)
        )
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.normalization = GlobalBatchNormalization(
            epsilon=1e-3, center=False, scale=False, dtype=self.dtype_policy, name="normalization"
        )
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.normalization.build(input_shape)
        if self.damping is None:
            undamped = _MAX_UNDAMPED_FEATURES * math.sqrt(max(self.num_classes, 2))
            self.damping = min(1, undamped / (input_shape[-1] or 1)) / self.gain**2
        shape = (input_shape[-1], self.num_classes)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="zeros")
        self.set_kernel_regularizer(self.kernel_regularizer)
        self.bias = self.add_weight(name="bias", shape=(self.num_classes,), initializer="zeros")

    def set_kernel_regularizer(self, regularizer: Any) -> None:
        """Replaces the regulariser of a built head. Its gradient is multiplied by `damping`."""
        self.kernel_regularizer = regularizer = keras.regularizers.get(regularizer)
        self.kernel.regularizer = regularizer and _DampedRegularizer(regularizer, self.damping)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor | None = None) -> Tensor:
        kernel = _scale_gradient(self.kernel, self.damping)
        scores = ops.matmul(self.normalize_features(inputs, training, mask), kernel) + self.bias
        return activations.apply_activation(scores, self.activation) if self.activation else scores

    def normalize_features(
        self, inputs: Tensor, training: bool = False, mask: Tensor | None = None
    ) -> Tensor:
        """Returns the normalised features times `gain`: the input of the kernel."""
        return self.normalization(inputs, training=training, mask=mask) * self.gain

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "gain": self.gain,
            "activation": self.activation,
            "damping": self.damping,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> SVMHead:
        # Older configs have no `gain` or `damping`.
        return cls(**{"gain": 1.0, "damping": 1.0, **config})


def _scale_gradient(kernel: Tensor, damping: float | None) -> Tensor:
    """Returns `kernel` unchanged, with its gradient multiplied by `damping`."""
    constant = ops.stop_gradient(ops.convert_to_tensor(kernel))
    return constant + damping * ops.subtract(kernel, constant)


class _DampedRegularizer(keras.Regularizer):
    """Scales a regulariser's gradient like that of the loss, which preserves the optimum."""

    def __init__(self, regularizer: Any, damping: float | None) -> None:
        self.regularizer, self.damping = regularizer, damping

    def __call__(self, kernel: Tensor) -> Tensor:
        return self.regularizer(_scale_gradient(kernel, self.damping))


@_register
class WithinClassScatter(_PerClassLayer):
    """Maps `[features, labels]` to the within-class scatter matrix of the global batch, `(D, D)`.

        S_w = 1/B sum_i (x_i - m_{y_i}) (x_i - m_{y_i})'

    Training with `MCVSVM` does not need it. Labels take the forms that the losses take.

    Args:
        num_classes: The number of classes; 1 for binary labels 0/1 or -1/+1.
        unbiased: Divides by B - C in place of B, for C classes in the batch.
        ignore_class: A label whose positions are ignored.

    Example:
        >>> features, labels = keras.ops.array([[0.0], [2.0]]), keras.ops.array([1, 1])
        >>> float(WithinClassScatter(2)([features, labels])[0, 0])
        1.0
    """

    def __init__(
        self,
        num_classes: int,
        unbiased: bool = False,
        ignore_class: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, **kwargs)
        self.unbiased = check_boolean("unbiased", unbiased)
        self.ignore_class = check_optional_integer("ignore_class", ignore_class)

    def call(self, inputs: list[Tensor], mask: list[Tensor | None] | None = None) -> Tensor:
        features, y_true = inputs
        valid_mask = ops.ones(ops.shape(features)[:-1], self.compute_dtype)
        if mask and mask[0] is not None:
            valid_mask = ops.cast(mask[0], self.compute_dtype)
        positions = tuple(features.shape[:-1])
        labels = parse_labels(
            y_true, positions, self.num_classes, valid_mask, None, self.ignore_class
        )
        features = ops.reshape(ops.cast(features, self.compute_dtype), (-1, features.shape[-1]))
        deviations, factor = loss_ops.compute_within_class_deviations(
            features, labels, self.unbiased
        )
        deviations = deviations * (labels.weights + labels.nan_mask)[:, None]
        scatter, count = sum_over_replicas(
            ops.matmul(ops.transpose(deviations), deviations), ops.sum(labels.valid_mask)
        )
        return scatter * (factor / ops.maximum(count, 1))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (input_shape[0][-1], input_shape[0][-1])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "unbiased": self.unbiased,
            "ignore_class": self.ignore_class,
        }


@_register
class ClassCenters(_PerClassLayer):
    """Maps features to their squared distances from one learned centre per class.

    Make it a second output of a classifier, and train that output with `losses.CenterLoss`.

    Args:
        num_classes: The number of centres.
        gain: The centres are the layer's weights times this. Adam moves a weight by about its
            learning rate per step, so at 1 they would lag behind the class means, and the loss
            would pull all features towards zero.

    Example:
        >>> tuple(ClassCenters(3)(keras.ops.ones((4, 8))).shape)
        (4, 3)
    """

    min_classes = 2

    def __init__(self, num_classes: int, gain: float = 30.0, **kwargs: Any) -> None:
        super().__init__(num_classes, **kwargs)
        self.gain = check_positive("gain", gain)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1], self.num_classes)
        self.kernel = self.add_weight(name="centers", shape=shape, initializer="zeros")

    @property
    def centers(self) -> Tensor:
        """The class centres, of shape `(D, num_classes)`."""
        return ops.multiply(self.kernel, self.gain)

    def call(self, inputs: Tensor) -> Tensor:
        centers = self.centers
        squared_norms = ops.sum(ops.square(inputs), axis=-1, keepdims=True)
        return (
            squared_norms - 2 * ops.matmul(inputs, centers) + ops.sum(ops.square(centers), axis=0)
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "gain": self.gain}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ClassCenters:
        return cls(**{"gain": 1.0, **config})  # Older configs have no `gain`.
