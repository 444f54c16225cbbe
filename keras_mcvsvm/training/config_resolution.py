"""Resolves the user's `Settings` and a description of the data to a `TrainingConfig`."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from keras_mcvsvm import losses
from keras_mcvsvm.applications.backbones import Backbone
from keras_mcvsvm.data import Dataset, LoadOptions
from keras_mcvsvm.data.image_loader import MIN_PHOTO_SIDE
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import (
    DISABLED_VALUES,
    ModelConfig,
    TrainingConfig,
    get_training_split,
)
from keras_mcvsvm.training.loss_specs import LOSS_SETTINGS, LOSS_SPECS, build_loss
from keras_mcvsvm.training.model_factory import OPTIMIZERS
from keras_mcvsvm.training.settings import GRADIENT_SETTINGS, LABEL_SETTINGS, Settings
from keras_mcvsvm.validation import raise_invalid_argument
from keras_mcvsvm.version import METHOD

PRETRAINED_BACKBONE, SCRATCH_BACKBONE = "dinov2small", "quicknet"
FROZEN_FRACTION = 1 / 4  # The default `freeze_epochs`, as a fraction of `epochs`.
_PAPER_RECIPE: dict[str, Any] = {
    **{"optimizer": "adam", "schedule": "steps", "penalty": 1.0, "prior": "training"},
    **{"batch_size": 250, "epochs": 20, "steps_per_epoch": 100},
    **{"flip": False, "shift": 0, "refit": False},
}
_PROBE_PENALTY = 0.25
# After this many passes over the data a network overfits, and gains from a heavier scatter term.
_OVERFITTING_PASSES, _OVERFITTING_PENALTY = 20, 1.0
# A default run processes this many images, within the epoch range.
_SCRATCH_IMAGES, _SCRATCH_EPOCHS, _TARGET_STEPS = 540_000, (8, 30), 1000
_FINE_TUNING_IMAGES, _FINE_TUNING_EPOCHS, _FINE_TUNING_BATCH_SIZE = 8000, (3, 10), 16
_MIN_BATCH_SIZE, _DEFAULT_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 64, 250
_MIN_STEPS_PER_EPOCH = 16  # A small data set gets smaller batches to reach this.
_LARGE_SIDE = 96  # From this side length, memory caps the batch at its default size.
_SHIFT_FRACTION = 1 / 16
_MUON_FULL_RATE_STEPS = 360
_MAX_REFIT_SCORES = 2**24  # Images times classes.

type Values = dict[str, Any]


class DatasetInfo(NamedTuple):
    """What the defaults depend on."""

    image_count: int
    min_side: int
    num_classes: int
    may_flip: bool = False
    is_photos: bool = False
    multi_label: bool = False

    @classmethod
    def from_dataset(cls, data: Dataset, settings: Settings) -> DatasetInfo:
        sizes = len(get_training_split(settings, data)), min(data.image_shape[:2])
        flags = data.preprocessing.may_flip, data.preprocessing.photos, data.multi_label
        return cls(*sizes, len(data.class_names), *flags)


def get_load_options(settings: Settings) -> LoadOptions:
    """Checks the backbone's options, and returns how photos are loaded for it.

    The standard shape applies only to photos large enough for the pretrained default, so it is
    right for `"auto"` whichever backbone the data then selects.
    """
    default = SCRATCH_BACKBONE if _get_scratch_option(settings) else PRETRAINED_BACKBONE
    name = default if settings.backbone == "auto" else settings.backbone
    backbone = get_backbone(name)
    backbone.check_arguments(name, settings.width, settings.weights)
    standard_shape = uses_linear_probe(settings, backbone) or backbone.pretrained
    return LoadOptions(
        settings.image_size,
        settings.skip_unreadable,
        photo_shape=backbone.photo_shape,
        standard_shape=standard_shape,
        groups=settings.groups,
        **{name: getattr(settings, name) for name in LABEL_SETTINGS},
    )


def get_shared_load_options(requests: Sequence[Settings]) -> LoadOptions:
    """With several named backbones, none may impose its own image size on the others."""
    options = {settings.backbone: get_load_options(settings) for settings in requests}
    if "auto" in options or len(options) == 1:
        return options.get("auto", options[requests[0].backbone])
    first = options[requests[0].backbone]
    return dataclasses.replace(first, photo_shape=None, standard_shape=False)


def _get_scratch_option(settings: Settings) -> str | None:
    """Returns the option that implies QuickNet when no backbone is given, if there is one."""
    if settings.width != 1:
        return "--width"
    if settings.weights and not settings.weights.endswith(".safetensors"):
        return "--weights"
    return "--recipe paper" if settings.recipe == "paper" and not settings.fine_tune else None


def select_backbone(settings: Settings, info: DatasetInfo) -> tuple[str, str | None]:
    """Returns the backbone's name, and a log message if the choice needs explaining."""
    if settings.backbone != "auto":
        return settings.backbone, None
    option = _get_scratch_option(settings)
    is_large_photos = info.is_photos and info.min_side >= MIN_PHOTO_SIDE
    if not option and (is_large_photos or settings.fine_tune or settings.weights):
        message = f"Using pretrained features. --backbone {SCRATCH_BACKBONE} trains from scratch."
        return PRETRAINED_BACKBONE, message
    reason = f"{option} implies it" if option else f"the images are under {MIN_PHOTO_SIDE} pixels"
    advice = f"--backbone {PRETRAINED_BACKBONE} uses pretrained features."
    message = f"Training from scratch, as {reason}. {advice}"
    return SCRATCH_BACKBONE, message if info.is_photos else None


def is_solvable(settings: Settings) -> bool:
    return losses.is_smooth(build_loss(settings))


def uses_linear_probe(settings: Settings, backbone: Backbone) -> bool:
    has_weights = backbone.pretrained or bool(settings.weights)
    is_possible = has_weights and is_solvable(settings) and settings.freeze_epochs is None
    if settings.fine_tune and not is_possible:
        expected = (
            "unset, as it needs a pretrained backbone, no `freeze_epochs`, and cross-entropy or "
            "a squared one-vs-rest or Weston-Watkins loss"
        )
        raise_invalid_argument("fine_tune", expected, True)
    is_paper_protocol = settings.recipe == "paper" and settings.fine_tune is None
    return is_possible and (backbone.pretrained or not is_paper_protocol)


def resolve_config(settings: Settings, info: DatasetInfo, on_gpu: bool = False) -> TrainingConfig:
    """Selects the backbone and the training mode, and fills in every unset setting."""
    if settings.multi_label not in (None, info.multi_label):
        expected = f"unset or {info.multi_label}, to match the labels of the data"
        raise_invalid_argument("multi_label", expected, settings.multi_label)
    settings = settings.replace(multi_label=info.multi_label)
    values = _get_values(settings)
    values["backbone"] = select_backbone(settings, info)[0]
    backbone = get_backbone(values["backbone"])
    has_weights = backbone.pretrained or bool(settings.weights)
    if settings.recipe == "paper":
        _fill_defaults(values, **_PAPER_RECIPE)
    _fill_defaults(values, **LOSS_SPECS[settings.loss].defaults)
    if is_probe := uses_linear_probe(settings, backbone):
        _fill_probe_defaults(values, settings, info, backbone, on_gpu)
    _fill_data_defaults(values, info, has_weights)

    is_frozen = not backbone.is_trainable or values["freeze_epochs"] >= values["epochs"]
    if is_probe:
        mode = "fine_tuning" if values["fine_tune"] else "linear_probe"
    else:
        mode = "linear" if _uses_solver(values, is_frozen and is_solvable(settings)) else "gradient"
    can_refit = mode == "gradient" and is_solvable(settings)
    if values["refit"] and not can_refit:
        expected = "off for the plain hinge, Crammer-Singer, and a head that is solved exactly"
        raise_invalid_argument("refit", expected, True)
    is_small = info.image_count * info.num_classes <= _MAX_REFIT_SCORES
    _fill_defaults(values, refit=can_refit and backbone.refit and is_small, prior="balanced")

    if mode == "linear" or values["optimizer"] == "exact":
        values["optimizer"] = "adam"
    steps = values["epochs"] * values["steps_per_epoch"]
    passes = round(steps * values["batch_size"] / info.image_count)
    if (
        settings.loss == "mcvsvm"
        and passes >= _OVERFITTING_PASSES
        and not (is_frozen or has_weights)
    ):
        _fill_defaults(values, penalty=_OVERFITTING_PENALTY)
    _fill_model_defaults(values, backbone, steps)
    values |= {"mode": mode, "select_l2": mode != "gradient" and settings.l2 is None}
    return _make_config(TrainingConfig, values | {"method": METHOD})


def resolve_model_config(settings: Settings, backbone: Backbone) -> ModelConfig:
    """Resolves the settings of a model that the caller trains on data of their own."""
    values = _get_values(settings) | {"mode": "gradient"}
    if backbone.pretrained and settings.optimizer in (None, "adam", "adamw"):
        _fill_defaults(values, learning_rate=backbone.fine_tuning_rate)
    _fill_defaults(values, **LOSS_SPECS[settings.loss].defaults)
    _fill_model_defaults(values, backbone, steps=1)
    return _make_config(ModelConfig, values)


def _get_values(settings: Settings) -> Values:
    """Returns the fields, after rejecting those that cannot apply to multi-label data."""
    values = dataclasses.asdict(settings) | {"multi_label": bool(settings.multi_label)}
    if settings.multi_label:
        if settings.prior == "balanced":
            expected = "unset for multi-label data, where each label gets its own threshold"
            raise_invalid_argument("prior", expected, settings.prior)
        if LOSS_SPECS[settings.loss].centers:
            expected = "another loss for multi-label data, where an image has no single center"
            raise_invalid_argument("loss", expected, settings.loss)
        values["prior"] = "training"
    return values


def _make_config(config_class: Any, values: Values) -> Any:
    names = values.keys() & {field.name for field in dataclasses.fields(config_class)}
    return config_class(**{name: values[name] for name in names})


def _fill_defaults(values: Values, **defaults: Any) -> None:
    values.update({name: value for name, value in defaults.items() if values[name] is None})


def _fill_probe_defaults(
    values: Values, settings: Settings, info: DatasetInfo, backbone: Backbone, on_gpu: bool
) -> None:
    needs_gradients = bool(_get_gradient_settings(settings)) or LOSS_SPECS[settings.loss].centers
    fine_tune = settings.optimizer != "exact" and (on_gpu or needs_gradients)
    _fill_defaults(values, fine_tune=fine_tune, penalty=_PROBE_PENALTY, freeze_epochs=0)
    _fill_defaults(values, optimizer="adamw" if values["fine_tune"] else "adam")
    if values["fine_tune"]:
        epochs = _clip_value(round(_FINE_TUNING_IMAGES / info.image_count), *_FINE_TUNING_EPOCHS)
        _fill_defaults(values, epochs=epochs, batch_size=_FINE_TUNING_BATCH_SIZE)
        if settings.optimizer in (None, "adam", "adamw"):
            _fill_defaults(values, learning_rate=backbone.fine_tuning_rate)


def _fill_data_defaults(values: Values, info: DatasetInfo, has_weights: bool) -> None:
    count, side = info.image_count, info.min_side
    _fill_defaults(values, epochs=_clip_value(round(_SCRATCH_IMAGES / count), *_SCRATCH_EPOCHS))
    min_size = _clip_value(count // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE, _DEFAULT_BATCH_SIZE)
    max_size = _MAX_BATCH_SIZE if side < _LARGE_SIDE else _DEFAULT_BATCH_SIZE
    batch_size = _clip_value(values["epochs"] * count // _TARGET_STEPS, min_size, max_size)
    values["batch_size"] = min(values["batch_size"] or batch_size, count)
    _fill_defaults(values, steps_per_epoch=count // values["batch_size"])
    _fill_defaults(values, freeze_epochs=int(has_weights * values["epochs"] * FROZEN_FRACTION))
    _fill_defaults(values, flip=info.may_flip, shift=round(side * _SHIFT_FRACTION))
    if values["freeze_epochs"] and not has_weights:
        raise_invalid_argument("freeze_epochs", "0 without `weights`", values["freeze_epochs"])
    if values["shift"] >= side:
        raise_invalid_argument("shift", f"below the images' side of {side} pixels", values["shift"])


def _fill_model_defaults(values: Values, backbone: Backbone, steps: int) -> None:
    _fill_defaults(values, optimizer=backbone.optimizer, schedule="cosine", **DISABLED_VALUES)
    rate = OPTIMIZERS[values["optimizer"]].default_rate
    if values["optimizer"] == "muon":  # Its fixed-length updates add up like a random walk.
        rate *= min(1, math.sqrt(_MUON_FULL_RATE_STEPS / steps))
    _fill_defaults(values, learning_rate=rate, penalty=losses.DEFAULT_PENALTY, l2=0.0)


def _uses_solver(values: Values, is_convex: bool) -> bool:
    if values["optimizer"] == "exact" and not is_convex:
        expected = (
            "another optimizer: 'exact' needs a linear or fully frozen backbone, and "
            "cross-entropy or a squared one-vs-rest or Weston-Watkins loss"
        )
        raise_invalid_argument("optimizer", expected, "exact")
    # A refit implies gradient descent before it.
    is_default = values["optimizer"] is None and not values["refit"]
    return is_convex and (is_default or values["optimizer"] == "exact")


def _clip_value(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _get_gradient_settings(settings: Settings) -> list[str]:
    """Returns the settings that only gradient descent satisfies. `flip=False` is not one."""
    values = settings.get_explicit_values()
    return [name for name in GRADIENT_SETTINGS if values.get(name, 0) not in (0, "exact")]


def check_applicable(settings: Settings, configs: Sequence[TrainingConfig]) -> None:
    """Raises `ValueError` for an explicit setting that none of a command's runs can apply."""

    def reject_settings(names: Collection[str], reason: str) -> None:
        for name, value in settings.get_explicit_values().items():
            if name in names:
                raise_invalid_argument(name, f"unset, as {reason}", value)

    unused = LOSS_SETTINGS.difference(*(config.loss_spec.used_settings for config in configs))
    reject_settings(unused, f"it does not apply to the loss {configs[0].loss!r}")
    if not any(config.uses_gradient_descent for config in configs):
        option = "--fine-tune" if configs[0].uses_linear_probe else "--optimizer adamw"
        # Together, these two request a backbone that is frozen throughout.
        allowed = {"epochs", "freeze_epochs"} if settings.freeze_epochs else set()
        reason = f"the head is solved exactly; {option} trains by gradient descent"
        reject_settings(set(_get_gradient_settings(settings)) - allowed, reason)
    for config in configs:
        backbone = get_backbone(config.backbone)
        is_frozen = not backbone.is_trainable or config.freeze_epochs >= config.epochs
        if config.loss_spec.centers and (is_frozen or not config.uses_gradient_descent):
            expected = "another loss, as center loss needs a trainable backbone"
            raise_invalid_argument("loss", expected, config.loss)
        if config.optimizer == "muon" and backbone.pretrained:
            reject_settings({"optimizer"}, "Muon would rescale the pretrained kernels")
        if config.mode == "gradient" and not is_frozen and (backbone.pretrained or config.weights):
            reject_settings({"fine_tune"}, "this loss or `freeze_epochs` trains the backbone")
