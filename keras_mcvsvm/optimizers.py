"""The optimiser of the default recipe, and the learning-rate schedules."""

import math
from typing import Any

import keras
from keras import ops

from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import (
    check_choice,
    check_fraction,
    check_optional_integer,
    check_positive,
)

__all__ = ["ConvMuon", "Schedule"]

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Keller Jordan's coefficients
_ADAM_BETAS = (0.8, 0.99)
# The fraction of the peak learning rate at which a finished model continues training.
FINAL_RATE_FRACTION = 0.1


@keras.saving.register_keras_serializable("keras_mcvsvm")
class ConvMuon(keras.optimizers.Optimizer):
    """Muon for convolution kernels, and Adam for all else.

    Muon steps along the orthogonalised momentum. Each kernel is also rescaled to a fixed norm, in
    place of weight decay, so every trainable convolution must feed a batch normalisation.

    Args:
        learning_rate: The base rate, or a schedule.
        kernel_rate_factor: The convolution kernels' rate as a multiple of that.
        momentum: Their Nesterov momentum.
        offset_rate_factor: The multiple for vectors: biases and normalisation offsets.
        dense_rate_factor: The multiple for matrices, which is divided by the root of their number
            of inputs, so that a step moves a head's scores as far at any width.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        >>> model.compile(ConvMuon(learning_rate=0.02), "mse")
    """

    def __init__(
        self,
        learning_rate: Any = 0.02,
        kernel_rate_factor: float = 9.0,
        momentum: float = 0.6,
        offset_rate_factor: float = 3.0,
        dense_rate_factor: float = 2.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.kernel_rate_factor = check_positive("kernel_rate_factor", kernel_rate_factor)
        self.momentum = check_fraction("momentum", momentum)
        self.offset_rate_factor = check_positive("offset_rate_factor", offset_rate_factor)
        self.dense_rate_factor = check_positive("dense_rate_factor", dense_rate_factor)

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._means = [self.add_variable_from_reference(v, "mean") for v in variables]
        self._squares = [
            None if len(v.shape) == 4 else self.add_variable_from_reference(v, "square")
            for v in variables
        ]

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        mean, square = self._means[index], self._squares[index]
        rate, gradient = ops.cast(learning_rate, variable.dtype), ops.cast(gradient, variable.dtype)
        if square is None:
            self.assign(mean, self.momentum * mean + gradient)
            direction = _orthogonalize_kernel(gradient + self.momentum * mean)
            rescaled = variable * (variable.shape[-1] ** 0.5 / _compute_norm(variable))
            self.assign(variable, rescaled - rate * self.kernel_rate_factor * direction)
            return
        if len(variable.shape) > 1:
            rate = rate * self.dense_rate_factor / math.sqrt(math.prod(variable.shape[:-1]))
        else:
            rate = rate * self.offset_rate_factor
        beta_1, beta_2 = _ADAM_BETAS
        step = ops.cast(self.iterations + 1, variable.dtype)
        self.assign(mean, beta_1 * mean + (1 - beta_1) * gradient)
        self.assign(square, beta_2 * square + (1 - beta_2) * ops.square(gradient))
        denominator = ops.sqrt(square / (1 - ops.power(beta_2, step))) + 1e-7
        self.assign_sub(variable, rate * mean / (1 - ops.power(beta_1, step)) / denominator)

    def get_config(self) -> dict[str, Any]:
        names = ("kernel_rate_factor", "momentum", "offset_rate_factor", "dense_rate_factor")
        return super().get_config() | {name: getattr(self, name) for name in names}


def unwrap_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the optimiser inside the `LossScaleOptimizer` that Keras adds under float16."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _compute_norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x))) + 1e-7


def _orthogonalize_kernel(kernel: Tensor) -> Tensor:
    """Moves the singular values of the (inputs, filters) matrix towards 1 by Newton-Schulz."""
    a, b, c = _NEWTON_SCHULZ
    x = ops.reshape(kernel, (-1, kernel.shape[-1])) / _compute_norm(kernel)
    for _ in range(3):
        gram = ops.matmul(ops.transpose(x), x)
        x = a * x + ops.matmul(x, b * gram + c * ops.matmul(gram, gram))
    return ops.reshape(x, kernel.shape)


@keras.saving.register_keras_serializable("keras_mcvsvm")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up and a cosine down to zero, or the paper's three steps.

    Args:
        kind: `"cosine"`; `"steps"`, which falls tenfold at each of `drops`; or `"constant"`.
        peak: The highest rate.
        steps: The length of the run. It may be set until training starts; None keeps the peak.
        warmup: The fraction of the steps that warm up, for `"cosine"`.
        drops: The fractions of the steps after which the rate falls, for `"steps"`.
        afterwards: The minimum rate after the last step, as a fraction of the peak.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> round(float(Schedule("steps", peak=1.0, steps=100)(50)), 3)
        0.1
    """

    def __init__(
        self,
        kind: str,
        peak: float,
        steps: int | None,
        warmup: float = 0.03,
        drops: tuple[float, float] = (0.25, 0.75),
        afterwards: float = 0.0,
    ) -> None:
        self.kind = check_choice("kind", kind, ["cosine", "steps", "constant"])
        self.peak = check_positive("peak", peak)
        self.steps = check_optional_integer("steps", steps, 1)
        self.warmup = check_fraction("warmup", warmup)
        self.drops = tuple(check_fraction("drops", drop) for drop in drops)
        self.afterwards = check_fraction("afterwards", afterwards)

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        if self.kind == "constant" or self.steps is None:
            return ops.full_like(step, self.peak)
        is_finished = ops.cast(step >= self.steps, "float32")
        min_rate = is_finished * self.afterwards * self.peak
        return ops.maximum(self._compute_rate(step, self.steps), min_rate)

    def _compute_rate(self, step: Tensor, steps: int) -> Tensor:
        if self.kind == "steps":
            has_dropped = [ops.cast(step >= round(drop * steps), "float32") for drop in self.drops]
            return self.peak * ops.power(0.1, sum(has_dropped))
        warmup_steps = round(self.warmup * steps)
        progress = ops.clip((step - warmup_steps) / max(1, steps - warmup_steps), 0, 1)
        decay = (1 + ops.cos(math.pi * progress)) / 2
        return self.peak * ops.minimum((step + 1) / (warmup_steps + 1), decay)

    def get_config(self) -> dict[str, Any]:
        names = ("kind", "peak", "steps", "warmup", "drops", "afterwards")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Schedule:
        # Older configs have no `afterwards`, and would continue training at a rate of 0.
        return cls(**{"afterwards": FINAL_RATE_FRACTION, **config})
