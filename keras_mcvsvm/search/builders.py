"""Calls a user's function that builds a model, with `hp` only if it asks for it."""

import annotationlib
import inspect
from collections.abc import Callable
from typing import Any

import keras
import keras_tuner

from keras_mcvsvm.validation import raise_invalid_argument

_HP_NAMES = ("hp", "hps", "hparams", "hyperparameters")


class Builder:
    """A function, `functools.partial` or other callable that returns a model."""

    def __init__(self, function: Callable[..., keras.Model]) -> None:
        if isinstance(function, keras.Layer) or not callable(function):
            expected = "a name, or a function that builds a model"
            raise_invalid_argument("backbone", expected, function)
        self.function, self.hp_parameter = function, _find_hp_parameter(function)

    def build_model(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        parameter = self.hp_parameter
        if parameter is None:
            model = self.function()
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            model = self.function(hp)
        else:
            model = self.function(**{parameter.name: hp})
        if not isinstance(model, keras.Model):
            raise ValueError(f"Expected `backbone` to return a Keras model. Received: {model!r}")
        return model


def _find_hp_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """Returns the required parameter, or else an optional one with `hp`'s name or annotation."""
    # An annotation may name a class that is imported only for type checking.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    if [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL]:
        # A decorator's wrapper forwards `hp`, whereas a model class would pass it to Keras.
        return None if inspect.isclass(function) else parameters[0]
    candidates = [
        p
        for p in parameters
        if (p.default is p.empty and p.kind != p.VAR_POSITIONAL)
        or (p.default is None and (p.name in _HP_NAMES or "HyperParameters" in str(p.annotation)))
    ]
    if len(candidates) > 1:
        raise ValueError(
            "Expected `backbone` to require no argument other than `hp`. Bind the others with "
            f"`functools.partial`. Received: a function with the parameters {signature}"
        )
    return next(iter(candidates), None)
