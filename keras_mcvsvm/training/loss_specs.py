"""The registry of the losses that `--loss` names. It imports no framework, for `--help`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class LogRange(NamedTuple):
    """The geometric grid on which a search varies a setting."""

    setting: str
    min_value: float
    max_value: float
    step: float


@dataclasses.dataclass(frozen=True)
class LossSpec:
    """A loss, and what training and searching need to know about it."""

    class_name: str  # A class in `keras_mcvsvm.losses`.
    settings: tuple[str, ...]  # These are passed to it under the same names.
    search_range: LogRange
    solver_search_range: LogRange | None = None  # For the exact solver, which selects `l2` itself.
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For unset settings.
    dense_head: bool = False  # Whether a `Dense` layer replaces `SVMHead`.
    centers: bool = False  # Whether center loss is added, on a second output.

    @property
    def used_settings(self) -> set[str]:
        return {*self.settings, *["center_weight"] * self.centers}


_PENALTY = LogRange("penalty", 1 / 16, 64.0, 4)
_L2 = LogRange("l2", 1e-6, 0.1, 10)
_SMOOTHING = LogRange("label_smoothing", 0.0125, 0.4, 2)
_CENTER_WEIGHT = LogRange("center_weight", 3e-4, 0.3, 10)
_MCVSVM = LossSpec("MCVSVM", ("penalty", "multi_class"), _PENALTY, _PENALTY)
_CROSSENTROPY = LossSpec("Crossentropy", ("label_smoothing",), _SMOOTHING, _SMOOTHING)

LOSS_SPECS = {
    "mcvsvm": _MCVSVM,
    "svm": LossSpec("MulticlassSquaredHinge", ("multi_class",), _L2, defaults={"l2": 1e-4}),
    "hinge": LossSpec("MulticlassHinge", ("multi_class",), _L2, defaults={"l2": 1e-4}),
    "crossentropy": _CROSSENTROPY,
    "center": dataclasses.replace(_CROSSENTROPY, search_range=_CENTER_WEIGHT, centers=True),
    "mcvsvm_as_written": dataclasses.replace(
        _MCVSVM,
        arguments={"unbiased": False, "positive_weight": 1},
        defaults={"penalty": 1.0},
        dense_head=True,
    ),
}
DEFAULT_COMPARED_LOSSES = ("crossentropy", "center", "svm", "mcvsvm")
LOSS_SETTINGS = {name for spec in LOSS_SPECS.values() for name in spec.used_settings}


def build_loss(config: Any) -> Any:
    """Returns the Keras loss for a `Settings` or a `ModelConfig`."""
    from keras_mcvsvm import losses

    spec = LOSS_SPECS[config.loss]
    arguments = {name: v for name in spec.settings if (v := getattr(config, name)) is not None}
    if "multi_class" in arguments and not getattr(config, "scale_loss", True):
        arguments["scale"] = 1.0
    return getattr(losses, spec.class_name)(
        **arguments, **spec.arguments, multi_label=bool(config.multi_label)
    )
