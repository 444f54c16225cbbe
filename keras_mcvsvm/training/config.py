"""The resolved configuration of a run, in which no field is optional."""

import dataclasses
from typing import Any, Literal, Self

from keras_mcvsvm.data import Dataset, Split
from keras_mcvsvm.training.loss_specs import LOSS_SETTINGS, LOSS_SPECS, LossSpec
from keras_mcvsvm.training.settings import LABEL_SETTINGS, Settings
from keras_mcvsvm.training.tasks import Task, get_task

# "gradient" trains a new head and its backbone. "linear" solves a head on fixed features.
# "linear_probe" cross-validates one on pretrained features, and "fine_tuning" continues from that.
type TrainingMode = Literal["gradient", "linear", "linear_probe", "fine_tuning"]

# A configuration has these values where the settings have None.
DISABLED_VALUES: dict[str, Any] = {"weights": "", "image_size": 0, "limit": 0, "imbalance": 0.0}
DISABLED_VALUES |= {name: "" for name in LABEL_SETTINGS if name != "multi_label"}
_SOLVER_FIELDS = {"mode", "method", "backbone", "width", "loss", "l2", "select_l2", "prior"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What building and compiling a model needs. The fields match those of `Settings`.

    Give a new field a default that keeps the present behavior, so that stored comparisons stay
    valid.
    """

    mode: TrainingMode
    backbone: str
    width: float
    weights: str
    image_size: int
    loss: str
    multi_class: str
    penalty: float
    l2: float
    label_smoothing: float
    center_weight: float
    optimizer: str  # After the exact solver, it only serves further training by the user.
    learning_rate: float
    schedule: str
    warmup: float
    first_drop: float
    second_drop: float
    multi_label: bool = False
    antialias: bool = True  # Whether in-model downsampling is antialiased.
    scale_loss: bool = True  # Whether the loss's `scale` and the head's `damping` are automatic.
    train_centers: bool = True  # Whether a loss with class centers gets their output.

    @property
    def uses_gradient_descent(self) -> bool:
        return self.mode in ("gradient", "fine_tuning")

    @property
    def uses_linear_probe(self) -> bool:
        return self.mode in ("linear_probe", "fine_tuning")

    @property
    def has_centers(self) -> bool:
        return self.loss_spec.centers and self.uses_gradient_descent and self.train_centers

    @property
    def loss_spec(self) -> LossSpec:
        return LOSS_SPECS[self.loss]

    @property
    def task(self) -> Task:
        return get_task(self.multi_label)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(ModelConfig):
    """A `ModelConfig`, and the settings that depend on the data."""

    method: int  # The `version.METHOD` under which the run began.
    recipe: str
    select_l2: bool  # Whether the exact solver selects `l2` itself.
    prior: str
    epochs: int
    freeze_epochs: int
    steps_per_epoch: int
    batch_size: int
    refit: bool
    flip: bool
    shift: int
    limit: int
    imbalance: float
    seed: int
    skip_unreadable: bool = False
    file_column: str = ""
    label_column: str = ""
    split_column: str = ""
    label_pattern: str = ""
    groups: bool = True
    group_column: str = ""
    group_pattern: str = ""

    @property
    def phases(self) -> list[range]:
        """The epochs with a frozen backbone, and the rest. Each phase has its own schedule."""
        boundary = min(self.freeze_epochs, self.epochs)
        return [epochs for epochs in (range(boundary), range(boundary, self.epochs)) if epochs]

    def to_settings_dict(self) -> dict[str, Any]:
        """Returns the arguments of the `Settings` that resolve to this configuration."""
        values = {f.name: getattr(self, f.name, None) for f in dataclasses.fields(Settings)}
        values |= {name: values[name] or None for name in DISABLED_VALUES}
        if self.select_l2:
            values["l2"] = None
        if self.uses_linear_probe:
            return values | {"freeze_epochs": None, "fine_tune": self.uses_gradient_descent}
        return values if self.uses_gradient_descent else values | {"optimizer": "exact"}

    def get_effective_fields(self) -> dict[str, Any]:
        """Returns the fields that determine the trained model, except those at their default."""
        names = {field.name for field in dataclasses.fields(self)} - {"recipe"}
        if not self.uses_gradient_descent:
            names = _SOLVER_FIELDS | DISABLED_VALUES.keys() | LOSS_SETTINGS - {"center_weight"}
        names -= LOSS_SETTINGS - self.loss_spec.used_settings
        names -= {*LABEL_SETTINGS, "groups"}  # The data's fingerprint reflects them.
        fields = (field for field in dataclasses.fields(self) if field.name in names)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}


def get_training_split(settings: Settings | TrainingConfig, data: Dataset) -> Split:
    """Returns the training split after `imbalance` and `limit`."""
    train = data.train.make_long_tailed(settings.imbalance) if settings.imbalance else data.train
    return train.sample(settings.limit) if settings.limit else train
