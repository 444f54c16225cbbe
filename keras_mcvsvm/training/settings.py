"""The user's request, shared by `train`, `tune` and `compare`. It imports no framework."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from keras_mcvsvm import limits, validation
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.training.loss_specs import LOSS_SPECS
from keras_mcvsvm.validation import raise_invalid_argument

STRATEGIES = ("auto", "single", "mirrored", "multi_worker")
PRECISIONS = ("auto", "float32", "mixed_bfloat16", "mixed_float16")
SEARCHES = ("bayesian", "random", "hyperband")
GRADIENT_SETTINGS = (
    *("freeze_epochs", "recipe", "optimizer", "epochs", "steps_per_epoch", "batch_size"),
    *("learning_rate", "schedule", "warmup", "first_drop", "second_drop", "refit", "flip", "shift"),
)
# These are passed to `LoadOptions` under the same names.
LABEL_SETTINGS = (
    *("multi_label", "file_column", "label_column", "split_column", "label_pattern"),
    *("group_column", "group_pattern"),
)
_BACKBONE_HELP = (
    "dinov2small, quicknet, alexnet, vgg13, resnet18, linear, a network of keras.applications, a "
    ".keras file or a run directory; auto selects dinov2small for photos, and otherwise quicknet"
)


def _option(default: Any, kind: type, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, **rules})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """How to train. Each field is also a command-line option, which `--help` describes.

    A field that is None gets its value from the recipe and the data.

    Raises:
        ValueError: If a field has the wrong type or is out of range.

    Example:
        >>> Settings(backbone="ResNet18", epochs=5).get_explicit_values()
        {'backbone': 'resnet18', 'epochs': 5}
    """

    backbone: Any = _option("auto", str, _BACKBONE_HELP)
    width: float = _option(1.0, float, "filter multiplier of our networks", max=limits.MAX_WIDTH)
    weights: str | None = _option(None, str, "'imagenet', or a file of backbone weights")
    fine_tune: bool | None = _option(
        None, bool, "fine-tune the backbone, starting from the linear probe; the default on a GPU"
    )
    freeze_epochs: int | None = _option(
        None, int, "first train only the head by gradient descent for this many epochs", zero=True
    )
    image_size: int | None = _option(
        None, int, "resize images to a square of this side length", max=limits.MAX_IMAGE_SIZE
    )
    skip_unreadable: bool = _option(False, bool, "skip image files that cannot be read")
    multi_label: bool | None = _option(
        None, bool, "whether an image may have several labels; by default, the data decides"
    )
    file_column: str | None = _option(None, str, "a table's column of files")
    label_column: str | None = _option(
        None, str, "a table's column of labels, or its 0/1 columns separated by commas"
    )
    split_column: str | None = _option(None, str, "a table's column of splits, or 'none'")
    label_pattern: str | None = _option(
        None, str, "a regular expression whose first group is the label in a file's name"
    )
    groups: bool = _option(
        True, bool, "keep the images of one patient, object or clip in one split"
    )
    group_column: str | None = _option(None, str, "a table's column of group ids")
    group_pattern: str | None = _option(
        None, str, "a regular expression that extracts the group id from a file's relative path"
    )
    loss: str = _option("mcvsvm", str, "svm is the squared hinge plus L2", choices=LOSS_SPECS)
    multi_class: str = _option(
        "ovr", str, "the form of the hinge", choices=("ovr", "weston_watkins", "crammer_singer")
    )
    penalty: float | None = _option(
        None, float, "the hinge's weight: 4; 1 for 20 or more epochs from scratch; 0.25 pretrained"
    )
    l2: float | None = _option(None, float, "L2 strength on the head's kernel", zero=True)
    label_smoothing: float = _option(0.1, float, "for cross-entropy", fraction=True)
    center_weight: float = _option(0.003, float, "the weight of center loss")
    prior: str | None = _option(
        None,
        str,
        "equal classes (the default), or as in training",
        choices=("balanced", "training"),
    )
    recipe: str = _option("default", str, "supplies the defaults", choices=("default", "paper"))
    optimizer: str | None = _option(
        None,
        str,
        "muon is for quicknet; exact needs a linear or frozen backbone",
        choices=("muon", "adam", "adamw", "sgd", "exact"),
    )
    epochs: int | None = _option(None, int, "8 to 30, fewer for more images")
    steps_per_epoch: int | None = _option(None, int, "by default, one pass over the data")
    batch_size: int | None = _option(None, int, "the global batch size; up to 250 by default")
    learning_rate: float | None = _option(None, float, "the peak learning rate")
    schedule: str | None = _option(
        None, str, "the learning rate schedule", choices=("cosine", "steps", "constant")
    )
    warmup: float = _option(0.03, float, "cosine: the fraction of warm-up steps", fraction=True)
    first_drop: float = _option(0.25, float, "steps: the fraction before drop 1", fraction=True)
    second_drop: float = _option(0.75, float, "steps: the fraction before drop 2", fraction=True)
    refit: bool | None = _option(
        None, bool, "solve the head exactly after training, if that raises validation accuracy"
    )
    flip: bool | None = _option(None, bool, "flip training images; never for digits or text")
    shift: int | None = _option(
        None,
        int,
        "shift training images by up to this many pixels",
        zero=True,
        max=limits.MAX_SHIFT,
    )
    limit: int | None = _option(None, int, "train on a stratified sample of this many images")
    imbalance: float | None = _option(
        None, float, "subsample the training classes, the last to 1/IMBALANCE of its images"
    )
    seed: int = _option(0, int, "for the weights, the batch order and the augmentation", zero=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_model = field.name == "backbone" and hasattr(value, "layers")
            if (value is not None or field.default is not None) and not is_model:
                object.__setattr__(
                    self, field.name, _check_value(field.name, value, field.metadata)
                )
                if "max" in field.metadata:
                    validation.check_at_most(field.name, value, field.metadata["max"])
        if self.first_drop > self.second_drop:
            expected = f"at most second_drop={self.second_drop}"
            raise_invalid_argument("first_drop", expected, self.first_drop)
        if self.imbalance is not None and self.imbalance < 1:
            raise_invalid_argument("imbalance", "at least 1", self.imbalance)
        if self.weights and self.weights.startswith("~"):
            object.__setattr__(self, "weights", str(expand_path(self.weights)))
        # A registry name is case-insensitive, but the path of a run directory is not.
        name = self.backbone
        if isinstance(name, str) and name.isidentifier() and not Path(name, "run.json").exists():
            object.__setattr__(self, "backbone", name.lower())

    def replace(self, **changes: Any) -> Settings:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def get_explicit_values(self) -> dict[str, Any]:
        """Returns the fields that differ from their defaults."""
        fields = dataclasses.fields(self)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}


def _check_value(name: str, value: Any, rules: Any) -> Any:
    if rules["kind"] is bool:
        return validation.check_boolean(name, value)
    if rules["kind"] is int:
        return validation.check_integer(name, value, 0 if "zero" in rules else 1)
    if "fraction" in rules:
        return validation.check_fraction(name, value)
    if rules["kind"] is float:
        return validation.check_positive(name, value, allow_zero="zero" in rules)
    if not isinstance(value, str | os.PathLike):
        raise_invalid_argument(name, "a string", value)
    if "choices" in rules:
        return validation.check_choice(name, value, rules["choices"])
    return os.fspath(value)
