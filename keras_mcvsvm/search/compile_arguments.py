"""Reads the user's optimiser, loss and metrics, and makes each trial's copies of them."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from keras_mcvsvm import losses
from keras_mcvsvm.ops.average_precision import MeanAveragePrecision
from keras_mcvsvm.ops.base_loss import BatchLoss
from keras_mcvsvm.optimizers import unwrap_optimizer
from keras_mcvsvm.training import model_factory
from keras_mcvsvm.training.loss_specs import LOSS_SPECS
from keras_mcvsvm.validation import raise_invalid_argument

_LOSS_FUNCTIONS = (
    (losses.mcvsvm, losses.MCVSVM),
    (losses.multiclass_hinge, losses.MulticlassHinge),
    (losses.multiclass_squared_hinge, losses.MulticlassSquaredHinge),
)

type Values = dict[str, Any]


def split_arguments(optimizer: Any, loss: Any, metrics: Any) -> tuple[Values, Values]:
    """Checks the hypermodel's arguments. Returns the objects, and the names for `Settings`."""
    loss = standardize_loss(loss)
    if not isinstance(optimizer, str | keras.Optimizer | None):
        raise_invalid_argument("optimizer", "a name or a Keras optimizer", optimizer)
    if not (isinstance(loss, str | None) or get_loss_name(loss)):
        raise_invalid_argument("loss", "a name, or an SVM loss or Crossentropy of ours", loss)
    if not isinstance(metrics, list | tuple | None):
        raise_invalid_argument("metrics", "a list", metrics)
    given = {"optimizer": optimizer, "loss": loss, "metrics": metrics}
    names = {key: value for key, value in given.items() if isinstance(value, str)}
    return {key: x for key, x in given.items() if not isinstance(x, str | None)}, names


def get_compile_arguments(model: keras.Model | None) -> Values:
    """Returns the arguments of the model's `compile`; none if it is not compiled."""
    if model is None or not model.compiled:
        return {}
    # The public `get_compile_config` serializes them, which loses unregistered custom objects.
    arguments = dict(model._compile_config.config)
    if model.dtype_policy.name == "mixed_float16" and model.optimizer is not None:
        arguments["auto_scale_loss"] = isinstance(model.optimizer, LossScaleOptimizer)
    return {name: value for name, value in arguments.items() if value is not None}


def copy_from_config(original: Any, **changes: Any) -> Any:
    """Returns a new optimiser, loss or metric with the same arguments, except for `changes`."""
    cls, config = type(original), original.get_config()
    message = f"Cannot copy {cls.__name__} for each trial, because its `get_config()`"
    if not cls.__module__.startswith("keras."):
        parameters = inspect.signature(cls).parameters.values()
        names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if missing := sorted(names - config.keys()):
            raise ValueError(f"{message} omits the arguments {missing}.")
    functions = {f.__name__: f for f in vars(original).values() if inspect.isfunction(f)}
    try:
        with keras.saving.custom_object_scope(functions):  # `MeanMetricWrapper` stores a name.
            return cls.from_config(config | changes)
    except TypeError as error:
        raise ValueError(f"{message} does not match its constructor: {error}") from error


def get_loss_name(loss: Any) -> str | None:
    """Returns the name in `LOSS_SPECS` of the loss's class or nearest base class."""
    for cls in type(loss).__mro__:
        for name, spec in LOSS_SPECS.items():
            if getattr(losses, spec.class_name) is cls:
                return name
    return None


def standardize_loss(loss: Any) -> Any:
    """Unwraps a list or dict of one loss, and converts our loss functions to objects."""
    if isinstance(loss, list | tuple | dict) and len(flat := keras.tree.flatten(loss)) == 1:
        loss = flat[0]
    return next((cls() for function, cls in _LOSS_FUNCTIONS if loss is function), loss)


def read_loss(loss: Any, settings: Mapping[str, Any], units: int) -> tuple[Any, Values]:
    """Returns the user's loss, or None if it is to be replaced, and the settings that it implies.

    A Keras cross-entropy is replaced, and so is a loss of another class than `settings` names.
    """
    name = get_loss_name(loss)
    if name and settings.get("loss", name) == name:
        values = {key: getattr(loss, key) for key in (*LOSS_SPECS[name].settings, "multi_label")}
        for key in values.keys() & settings.keys() & {"multi_class", "multi_label"}:
            if settings[key] != values[key]:
                raise_invalid_argument(key, f"the loss object's {values[key]!r}", settings[key])
        return loss, {"loss": name, **values}
    label = _get_keras_loss_name(loss)
    if loss is not None and "crossentropy" not in label and "loss" not in settings:
        raise ValueError(
            "Expected the model to be compiled with a keras_mcvsvm loss, or with a Keras "
            'cross-entropy, which MCVSVM replaces. Pass loss="mcvsvm" to replace this one too. '
            f"Received: loss={loss!r}"
        )
    is_multi_label = getattr(loss, "multi_label", label.startswith("binary") and units > 1)
    return None, {"multi_label": is_multi_label}


def _get_keras_loss_name(loss: Any) -> str:
    if isinstance(loss, str):
        return _get_keras_loss_name(keras.losses.get(loss))
    source = loss if inspect.isfunction(loss) else type(loss)
    return source.__name__.lower() if source.__module__.startswith("keras.") else ""


def get_reduction_arguments(loss: Any) -> Values:
    """Returns the arguments that a loss passes on to its replacement."""
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    return {name: config[name] for name in config.keys() & {"ignore_class", "reduction"}}


def get_learning_rate(optimizer: keras.Optimizer) -> Any:
    """Returns the optimiser's schedule, or its rate without float32's rounding error."""
    rate = unwrap_optimizer(optimizer)._learning_rate  # The public property evaluates a schedule.
    return rate if callable(rate) else float(f"{float(rate):.7g}")


def copy_optimizer(
    optimizer: keras.Optimizer, rate: Any, source: keras.Model, model: keras.Model
) -> keras.Optimizer:
    """Returns a new optimiser for `model`, which is `source` or its copy with a new head."""
    inner = unwrap_optimizer(optimizer)
    copy = copy_from_config(inner, learning_rate=rate)
    # The config omits `exclude_from_weight_decay`, and a copied model has other variables.
    is_excluded = inner._is_excluded_from_weight_decay
    pairs = zip(source.weights, model.weights, strict=False)
    excluded = [new for old, new in pairs if is_excluded(old)]
    copy.exclude_from_weight_decay([*excluded, *filter(is_excluded, model.weights)])
    if optimizer is inner:
        return copy
    return type(optimizer)(copy, optimizer.initial_scale, optimizer.dynamic_growth_steps)


def copy_metrics(metrics: Any) -> list[Any]:
    flat = keras.tree.flatten(metrics)
    return [copy_from_config(x) if isinstance(x, keras.Metric) else x for x in flat]


def merge_metrics(arguments: Mapping[str, Any], loss: BatchLoss, units: int) -> Values:
    """Returns `metrics` and `weighted_metrics`, with the default metrics whose names are free.

    Ours replaces the string `"accuracy"`, which Keras would threshold at 0.5 for one score.
    """
    tracked = model_factory.build_metrics(loss)
    if loss.multi_label and loss.ignore_class is None and units:
        tracked.append(MeanAveragePrecision(units))
    defaults = {metric.name: metric for metric in tracked}
    merged: Values = {"metrics": [], "weighted_metrics": []}
    for key, metrics in merged.items():
        for metric in keras.tree.flatten(arguments.get(key, [])):
            name = getattr(metric, "name", getattr(metric, "__name__", metric))
            default = defaults.pop(name, metric)
            metrics.append(default if metric == "accuracy" else metric)
    merged["metrics"] += defaults.values()
    return merged
