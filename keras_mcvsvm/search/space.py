"""The search space."""

import math
from collections.abc import Collection
from typing import Any

import keras_tuner
from keras_tuner.engine.hyperparameters import Fixed

from keras_mcvsvm.training.config import ModelConfig
from keras_mcvsvm.training.loss_specs import LogRange

RATE_RANGE = 3  # The learning rate is searched within this factor of its default.
# For each setting: the schedule that it belongs to, and the fractions of the steps to try.
_SCHEDULE_FRACTIONS = {
    "warmup": ("cosine", [0.03, 0.1, 0.25]),
    "first_drop": ("steps", [0.25, 0.5]),
    "second_drop": ("steps", [0.75, 0.9]),
}

type Values = dict[str, Any]


def get_loss_range(base: ModelConfig) -> LogRange | None:
    spec = base.loss_spec
    return spec.search_range if base.uses_gradient_descent else spec.solver_search_range


def declare_space(
    hp: keras_tuner.HyperParameters, base: ModelConfig, fixed: Collection[str] = ()
) -> Values:
    """Declares the space, with `base` as its defaults, and returns the values that `hp` holds.

    The names in `fixed` are omitted: the loss's setting, `learning_rate` or `schedule`.
    """
    values = {}
    if (grid := get_loss_range(base)) and grid.setting not in fixed:
        values[grid.setting] = _declare_loss_range(hp, grid, base)
    if not base.uses_gradient_descent:
        hp.Fixed("solver", "exact")  # KerasTuner needs a non-empty space.
        return values
    if "learning_rate" not in fixed:
        rate = base.learning_rate
        bounds = rate / RATE_RANGE, rate * RATE_RANGE
        values["learning_rate"] = hp.Float("learning_rate", *bounds, sampling="log", default=rate)
    return values if "schedule" in fixed else values | _declare_schedule(hp, base)


def _declare_schedule(hp: keras_tuner.HyperParameters, base: ModelConfig) -> Values:
    schedules = list(dict.fromkeys([base.schedule, "cosine", "steps"]))
    values = {"schedule": hp.Choice("schedule", schedules)}
    overridden = {entry.name for entry in hp.space if not entry.conditions}
    for name, (schedule, fractions) in _SCHEDULE_FRACTIONS.items():
        if name in overridden:
            values[name] = hp.get(name)
            continue
        default, scope = (
            getattr(base, name),
            {"parent_name": "schedule", "parent_values": [schedule]},
        )
        values[name] = hp.Choice(name, sorted({default, *fractions}), default=default, **scope)
    return {name: value for name, value in values.items() if value is not None}


def _declare_loss_range(
    hp: keras_tuner.HyperParameters, grid: LogRange, base: ModelConfig
) -> float:
    default = getattr(base, grid.setting)
    if base.uses_gradient_descent and default > 0:
        return hp.Float(*grid, "log", default=default)
    # A log scale cannot hold 0, and a grid search needs an order: the nearest values come first.
    others = _list_other_values(grid, default)
    others.sort(key=lambda value: abs(math.log(value / (default or grid.min_value))))
    return hp.Choice(grid.setting, [default, *others])


def is_searched_by_builder(hp: keras_tuner.HyperParameters, name: str, value: float) -> bool:
    """Whether a builder took the setting `name` from a hyperparameter, such as its own `lr`."""
    ours = {"penalty", "l2", "label_smoothing", "learning_rate", *_SCHEDULE_FRACTIONS}
    others = [x.name for x in hp.space if x.name not in ours and not isinstance(x, Fixed)]
    candidates = [hp.values.get(key) for key in ([name] if name in hp else others)]
    return any(isinstance(x, float) and math.isclose(x, value, rel_tol=1e-6) for x in candidates)


def get_rate_factor(hp: keras_tuner.HyperParameters, rate: float) -> float:
    """Returns `rate` relative to the rate around which `declare_space` first declared its range.

    They differ if a builder searches optimisers. A range that the user declared is absolute.
    """
    entry = next(entry for entry in hp.space if entry.name == "learning_rate")
    bounds = [getattr(entry, name, None) for name in ("min_value", "max_value")]
    is_ours = bounds == [entry.default / RATE_RANGE, entry.default * RATE_RANGE]
    return rate / entry.default if is_ours else 1.0


def _list_other_values(grid: LogRange, excluded: float) -> list[float]:
    count = round(math.log(grid.max_value / grid.min_value, grid.step)) + 1
    values = (grid.min_value * grid.step**index for index in range(count))
    return [value for value in values if not math.isclose(value, excluded)]


def get_neighbors(grid: LogRange, value: float) -> list[float]:
    """Returns the next lower and the next higher grid value, where they exist."""
    others = _list_other_values(grid, value)
    return [x for x in others if x < value][-1:] + [x for x in others if x > value][:1]


def apply_values[Config: ModelConfig](values: Values, base: Config) -> Config:
    """Returns `base` with a trial's values. The two drops are sampled independently, so sorted."""
    drops = sorted(values.get(name, getattr(base, name)) for name in ("first_drop", "second_drop"))
    return base.replace(**{**values, "first_drop": drops[0], "second_drop": drops[1]})
