"""The search space as functions for a user's own `HyperModel`."""

import keras_tuner

from keras_mcvsvm.losses import DEFAULT_PENALTY
from keras_mcvsvm.optimizers import Schedule
from keras_mcvsvm.search import space
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import ModelConfig
from keras_mcvsvm.training.config_resolution import resolve_model_config
from keras_mcvsvm.training.model_factory import build_schedule
from keras_mcvsvm.training.settings import Settings
from keras_mcvsvm.validation import check_integer

ORDINARY_BACKBONE = "resnet18"  # A user's own network gets the defaults of this one.


def resolve_defaults(settings: Settings) -> ModelConfig:
    return resolve_model_config(settings, get_backbone(settings.backbone))


def build_learning_rate(config: ModelConfig, steps: int | None) -> Schedule | float:
    """A constant rate is a plain number, which callbacks can change."""
    return config.learning_rate if config.schedule == "constant" else build_schedule(config, steps)


def declare_penalty(hp: keras_tuner.HyperParameters, default: float = DEFAULT_PENALTY) -> float:
    """Declares the hyperparameter `penalty`, lambda, from 1/16 to 64 in factors of 4.

    Args:
        hp: The argument of `HyperModel.build`.
        default: The hyperparameter's default.

    Returns:
        The trial's value, for `MCVSVM(penalty=...)`.

    Raises:
        ValueError: If `default` is not above 0.

    Example:
        >>> declare_penalty(keras_tuner.HyperParameters())
        4.0
    """
    base = resolve_defaults(Settings(backbone=ORDINARY_BACKBONE, penalty=default))
    return space.declare_space(hp, base, fixed=("learning_rate", "schedule"))["penalty"]


def declare_schedule(
    hp: keras_tuner.HyperParameters, steps: int, learning_rate: float = 1e-3
) -> Schedule | float:
    """Declares `learning_rate`, `schedule`, and `warmup` or `first_drop` and `second_drop`.

    Args:
        hp: The argument of `HyperModel.build`.
        steps: The number of batches in all epochs; for Hyperband, in `max_epochs`.
        learning_rate: The default peak rate. It is searched from a third to three times this.

    Returns:
        The trial's `learning_rate` argument for any Keras optimiser.

    Raises:
        ValueError: If `steps` or `learning_rate` is not above 0.

    Example:
        >>> declare_schedule(keras_tuner.HyperParameters(), steps=500, learning_rate=0.1).peak
        0.1
    """
    base = resolve_defaults(Settings(backbone=ORDINARY_BACKBONE, learning_rate=learning_rate))
    config = space.apply_values(space.declare_space(hp, base, fixed=["penalty"]), base)
    return build_learning_rate(config, check_integer("steps", steps, 1))
