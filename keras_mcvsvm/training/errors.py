"""Training failures that the settings cause: divergence and lack of memory."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

# TensorFlow and torch have classes of these names, and JAX starts its message with the last.
_OOM_MARKERS = ("ResourceExhaustedError", "OutOfMemoryError", "RESOURCE_EXHAUSTED")
_DIVERGENCE_MESSAGE = "Training diverged: {}. Lower the learning rate."


class TrainingError(RuntimeError):
    """A failure after which a search continues with other hyperparameters."""


class DivergenceError(TrainingError):
    """The loss or a weight became NaN or infinite."""


class OutOfMemoryError(TrainingError):
    """The model and its batch do not fit on the device."""


class StopOnDivergence(keras.callbacks.Callback):
    """Raises `DivergenceError`. With Keras' `TerminateOnNaN`, `fit` would return normally."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._check_loss(logs["loss"])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check_loss(logs.get("val_loss", 0))
        # A ReLU can turn NaN into 0, so the loss may stay finite when the weights are not.
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights):
            raise DivergenceError(_DIVERGENCE_MESSAGE.format("a weight is not finite"))

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergenceError(_DIVERGENCE_MESSAGE.format(f"the loss became {loss}"))


@contextlib.contextmanager
def translate_oom_error(advice: str) -> Iterator[None]:
    """Converts each backend's verbose allocation failure to a short `OutOfMemoryError`."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__} {error}"
        if isinstance(error, MemoryError) or any(marker in text for marker in _OOM_MARKERS):
            raise OutOfMemoryError(f"Training ran out of memory. {advice}") from error
        raise
