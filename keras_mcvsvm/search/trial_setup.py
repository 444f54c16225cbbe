"""Combines the user's `compile` arguments, the settings and a trial's hyperparameters."""

from collections.abc import Mapping
from typing import Any

import keras
import keras_tuner

from keras_mcvsvm.search import compile_arguments, space
from keras_mcvsvm.search.hyperparameters import resolve_defaults
from keras_mcvsvm.training import model_factory
from keras_mcvsvm.training.config import ModelConfig
from keras_mcvsvm.training.loss_specs import build_loss
from keras_mcvsvm.training.settings import Settings

_SCHEDULE_SETTINGS = {"schedule", "warmup", "first_drop", "second_drop"}


class TrialSetup:
    """What one trial keeps of the user's objects. An explicit setting takes precedence over them.

    Args:
        arguments: The user's arguments for `compile`.
        settings: The fields of `Settings` that the user gave.
        units: The number of the model's scores, or 0 if it is unknown.
    """

    def __init__(
        self, arguments: Mapping[str, Any], settings: Mapping[str, Any], units: int
    ) -> None:
        self.options, self.units = dict(arguments), units
        self.has_metrics = bool(arguments.get("metrics") or arguments.get("weighted_metrics"))
        loss = compile_arguments.standardize_loss(self.options.pop("loss", None))
        self.loss, implied = compile_arguments.read_loss(loss, settings, units)
        self.loss_arguments = compile_arguments.get_reduction_arguments(loss)
        optimizer = self.options.pop("optimizer", None)
        self.optimizer, self.schedule = None if "optimizer" in settings else optimizer, None
        if self.optimizer is not None and "learning_rate" not in settings:
            rate = compile_arguments.get_learning_rate(self.optimizer)
            if not callable(rate):
                implied["learning_rate"] = rate
            elif names := sorted(_SCHEDULE_SETTINGS & settings.keys()):
                raise ValueError(
                    "Expected `learning_rate` too, to replace the optimizer's own schedule. "
                    f"Received only: {names}"
                )
            else:
                self.schedule = rate
        self.implied = {name: value for name, value in implied.items() if name not in settings}
        self.base = resolve_defaults(Settings(**self.implied, **settings))

    def declare_config(self, hp: keras_tuner.HyperParameters, builder_has_hp: bool) -> ModelConfig:
        """Declares what neither the builder searches nor the optimiser's own schedule defines."""
        fixed = {"learning_rate", "schedule"} if self.schedule else set()
        variable = self.implied if builder_has_hp else {}
        for name in variable.keys() & {"learning_rate", self.base.loss_spec.search_range.setting}:
            if space.is_searched_by_builder(hp, name, variable[name]):
                fixed.add(name)
        values = space.declare_space(hp, self.base, fixed)
        if "learning_rate" in variable.keys() & values.keys():
            values["learning_rate"] *= space.get_rate_factor(hp, variable["learning_rate"])
        return space.apply_values(values, self.base)

    def compile_model(
        self, model: keras.Model, source: keras.Model, config: ModelConfig, rate: Any
    ) -> keras.Model:
        """Compiles `model`, which is the builder's model `source` or its copy with a new head."""
        values = {name: getattr(config, name) for name in config.loss_spec.settings}
        template = self.loss or build_loss(config)
        loss = compile_arguments.copy_from_config(template, **values, **self.loss_arguments)
        if self.optimizer is None:
            optimizer = model_factory.OPTIMIZERS[config.optimizer].build(rate)
        else:
            optimizer = compile_arguments.copy_optimizer(self.optimizer, rate, source, model)
        options = self.options | compile_arguments.merge_metrics(self.options, loss, self.units)
        return model_factory.compile_with_optimizer(model, optimizer, loss=loss, **options)
