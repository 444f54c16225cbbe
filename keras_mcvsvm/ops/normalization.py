"""Batch normalisation over the global batch, with running statistics that need no warm-up."""

from typing import Any

import keras
from keras import ops

from keras_mcvsvm.ops import backend
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import check_boolean, check_fraction, check_positive

# Small batches decay more slowly, so that the moving statistics cover this many samples.
_MIN_POOLED_SAMPLES = 100


@keras.saving.register_keras_serializable("keras_mcvsvm")
class GlobalBatchNormalization(keras.layers.Layer):
    """Normalises the last axis by the statistics of the whole batch, across all replicas.

    It differs from `keras.layers.BatchNormalization` in two ways. Whether to synchronise is
    decided at run time, so a saved model loads on any number of devices and on any backend. And
    the running statistics are those of the recent samples pooled, with no trace of their initial
    values, so `predict` is right from the first step.

    Args:
        momentum: The factor by which a sample's weight in the statistics falls with each step.
        epsilon: Added to the variance.
        center: Whether to learn an offset, `beta`.
        scale: Whether to learn a factor, `gamma`.

    Example:
        >>> tuple(GlobalBatchNormalization()(keras.ops.ones((4, 8)), training=True).shape)
        (4, 8)
    """

    def __init__(
        self,
        momentum: float = 0.8,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=kwargs.pop("autocast", False), **kwargs)
        self.momentum = check_fraction("momentum", momentum)
        self.epsilon = check_positive("epsilon", epsilon)
        self.center = check_boolean("center", center)
        self.scale = check_boolean("scale", scale)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def add_vector(
            name: str, initializer: str, trainable: bool, scalar: bool = False
        ) -> Tensor:
            shape = () if scalar else input_shape[-1:]
            return self.add_weight(
                name=name, shape=shape, initializer=initializer, trainable=trainable, autocast=False
            )

        self.gamma = add_vector("gamma", "ones", True) if self.scale else None
        self.beta = add_vector("beta", "zeros", True) if self.center else None
        self.moving_mean = add_vector("moving_mean", "zeros", False)
        self.moving_variance = add_vector("moving_variance", "ones", False)
        self.moving_count = add_vector("moving_count", "zeros", False, scalar=True)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor | None = None) -> Tensor:
        x = ops.cast(inputs, self.variable_dtype)
        if not (training and self.trainable):
            mean, variance = self.moving_mean, self.moving_variance
        elif mask is None and _is_fusable(x):
            return ops.cast(self._normalize_fused(x), self.compute_dtype)
        else:
            mean, variance = self._compute_moments(x, mask)
        outputs = ops.batch_normalization(
            x, mean, variance, -1, offset=self.beta, scale=self.gamma, epsilon=self.epsilon
        )
        return ops.cast(outputs, self.compute_dtype)

    def _normalize_fused(self, x: Tensor) -> Tensor:
        scale = self.gamma if self.scale else ops.ones(x.shape[-1:], x.dtype)
        offset = self.beta if self.center else ops.zeros(x.shape[-1:], x.dtype)
        outputs, mean, variance = backend.apply_fused_normalization(x, scale, offset, self.epsilon)
        count = ops.cast(ops.shape(x)[0], x.dtype) * (x.shape[1] * x.shape[2])
        self._update_moments(count, mean, variance * (count - 1) / count)
        return outputs

    def _compute_moments(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Pools the batch into the running statistics, and returns those to normalise it by."""
        x = ops.reshape(x, (-1, x.shape[-1]))
        if mask is None:
            count = ops.cast(ops.shape(x)[0], x.dtype)
        else:
            mask = ops.reshape(ops.cast(mask, x.dtype), (-1, 1))
            count = ops.sum(mask)

        def sum_unmasked(values: Tensor) -> Tensor:
            return ops.sum(values if mask is None else values * mask, axis=0)

        mean = sum_unmasked(x) / ops.maximum(count, 1)
        squares = sum_unmasked(ops.square(x - ops.stop_gradient(mean)))
        if backend.get_replica_count() > 1:
            count, mean, squares = _merge_replica_moments(count, mean, squares)
        variance = squares / ops.maximum(count, 1)
        pooled_mean, pooled_variance = self._update_moments(count, mean, variance)
        # A single sample would be normalised to zero, and nothing would be learned from it.
        is_single = count < 2
        return ops.where(is_single, pooled_mean, mean), ops.where(
            is_single, pooled_variance, variance
        )

    def _update_moments(
        self, count: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds a batch's statistics to the running ones, and returns those."""
        decay = ops.maximum(self.momentum, 1 - count / _MIN_POOLED_SAMPLES)
        pooled_count = decay * self.moving_count + count
        fraction = ops.divide_no_nan(count, pooled_count)
        shift = mean - self.moving_mean
        pooled_mean = ops.stop_gradient(self.moving_mean + fraction * shift)
        pooled_variance = ops.stop_gradient(
            (1 - fraction) * (self.moving_variance + fraction * ops.square(shift))
            + fraction * variance
        )
        self.moving_count.assign(pooled_count)
        self.moving_mean.assign(pooled_mean)
        self.moving_variance.assign(pooled_variance)
        return pooled_mean, pooled_variance

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
        }


def _merge_replica_moments(
    count: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Turns a shard's count, mean and squared deviations into those of the global batch.

    Each shard is centred on its own mean first, so one exchange suffices and avoids cancellation.
    """
    shards = backend.gather_from_replicas(ops.stack([count + ops.zeros_like(mean), mean, squares]))
    counts, means = shards[:, 0, :1], shards[:, 1]
    count = ops.sum(counts)
    mean = ops.sum(counts * means, axis=0) / ops.maximum(count, 1)
    return count, mean, ops.sum(shards[:, 2] + counts * ops.square(means - mean), axis=0)


def _is_fusable(x: Tensor) -> bool:
    """Whether `x` holds float32 feature maps with several positions, as fusing requires."""
    is_maps = len(x.shape) == 4 and None not in x.shape[1:] and x.shape[1] * x.shape[2] > 1
    return is_maps and x.dtype == "float32" and backend.has_fused_normalization()
