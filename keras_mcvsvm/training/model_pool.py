"""Reuses one model for the trials of a search, so that TensorFlow traces and compiles it once."""

import gc

import keras
import numpy as np

from keras_mcvsvm.data import Dataset
from keras_mcvsvm.optimizers import unwrap_optimizer
from keras_mcvsvm.training import model_factory
from keras_mcvsvm.training.config import TrainingConfig

_SCHEDULE_SETTINGS = ("learning_rate", "schedule", "warmup", "first_drop", "second_drop")
_LOSS_SETTINGS = ("penalty", "label_smoothing")


class ModelPool:
    def __init__(self) -> None:
        self._key: object = None
        self._models: dict[range, _ReusableModel] = {}

    def get_model(
        self, config: TrainingConfig, data: Dataset, epochs: range, jit: bool
    ) -> keras.Model:
        """As `build_phase_model`, for configurations that differ only in searched settings."""
        searched = dict.fromkeys((*_SCHEDULE_SETTINGS, *_LOSS_SETTINGS))
        key = (config.replace(**searched, l2=config.l2 > 0), data.fingerprint, jit)
        # JAX would compile the variables' initial values into its step, and torch does not trace.
        if key != self._key or keras.backend.backend() != "tensorflow":
            self._key, self._models = key, {}
            gc.collect()  # Reference cycles keep the previous models alive.
        if epochs not in self._models:
            self._models[epochs] = _ReusableModel(config, data, epochs, jit)
        return self._models[epochs].reset_state(config)


class _ReusableModel:
    """A compiled model whose searched settings are variables instead of graph constants."""

    def __init__(self, config: TrainingConfig, data: Dataset, epochs: range, jit: bool) -> None:
        self.model, self.epochs = model_factory.build_phase_model(config, data, epochs, jit), epochs
        variables = [*self.model.variables, *self.model.optimizer.variables]
        self._initial_values = [(variable, np.array(variable.numpy())) for variable in variables]
        self._schedule = _TableSchedule(len(epochs) * config.steps_per_epoch)
        unwrap_optimizer(self.model.optimizer).learning_rate = self._schedule
        loss = keras.tree.flatten(self.model.loss)[0]
        owners = {name: loss for name in _LOSS_SETTINGS if name in config.loss_spec.settings}
        if regularizer := self.model.get_layer("scores").kernel_regularizer:
            owners["l2"] = regularizer
        self._settings = {name: _create_variable(()) for name in owners}
        for name, owner in owners.items():
            setattr(owner, name, self._settings[name])

    def reset_state(self, config: TrainingConfig) -> keras.Model:
        for variable, value in self._initial_values:
            variable.assign(value)
        for name, variable in self._settings.items():
            variable.assign(getattr(config, name))
        schedule = model_factory.build_phase_schedule(config, self.epochs)
        self._schedule.table.assign(schedule(np.arange(self._schedule.table.shape[0])))
        return self.model


class _TableSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, steps: int) -> None:
        self.table = _create_variable((steps + 1,))  # Keras also logs the rate after the last step.

    def __call__(self, step: keras.Variable) -> keras.Variable:
        return keras.ops.take(self.table, step)


def _create_variable(shape: tuple[int, ...]) -> keras.Variable:
    return keras.Variable("zeros", shape, "float32", trainable=False, autocast=False)
