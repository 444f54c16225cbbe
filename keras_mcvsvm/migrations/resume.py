"""Resumes work that an earlier release began, with that release's data and configuration.

Method 2 (version 0.2) has unscaled losses and no class balancing. Method 3 (version 0.3) resizes
without antialiasing and fine-tunes without centers. A run or a search stores its resolved settings.
A comparison does not, so its release's defaults are applied to the repeated command.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_mcvsvm.data import Dataset, Source
from keras_mcvsvm.migrations.datasets import load_legacy_dataset
from keras_mcvsvm.migrations.manifests import describe_incompatibility
from keras_mcvsvm.ops.loss_ops import compute_score_scale
from keras_mcvsvm.runs.manifest import OutputSpec
from keras_mcvsvm.training import config_resolution as resolution
from keras_mcvsvm.training.backbone_loader import get_backbone
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.loss_specs import DEFAULT_COMPARED_LOSSES, LOSS_SPECS
from keras_mcvsvm.training.settings import GRADIENT_SETTINGS, LABEL_SETTINGS, Settings
from keras_mcvsvm.version import METHOD

_METHOD_2_PENALTY = 4.0  # It did not depend on the length of the run.
_METHOD_3_SOLVERS = {"gradient": "gradient", "linear": "exact"}


def read_legacy_manifest(path: Path, spec: OutputSpec, overwrite: bool) -> dict[str, Any] | None:
    """Returns the manifest if the directory holds resumable work of an earlier method."""
    if overwrite or not spec.exists_in(path) or spec.is_finished(path):
        return None
    manifest = spec.read(path)
    is_resumable = manifest["files"] and not describe_incompatibility(manifest)
    return manifest if is_resumable and manifest["method"] < METHOD else None


def restore_run(
    manifest: dict[str, Any], source: Source, settings: Settings
) -> tuple[Dataset, TrainingConfig]:
    """Stored settings fill in only the unset ones, so that a changed command is still rejected."""
    given = {k: v for k, v in dataclasses.asdict(settings).items() if v not in (None, "auto")}
    settings = Settings(**{"prior": "training", **manifest["settings"], **given})
    data = _load_dataset(source, [settings], manifest["method"])
    config = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
    return data, _apply_method(config, manifest["method"])


def restore_comparison(
    method: int,
    source: Source,
    requests: Sequence[Settings],
    losses: Sequence[str] | None,
    on_gpu: bool,
) -> tuple[Dataset, list[TrainingConfig]]:
    """Returns the data, and a configuration for each backbone's request and each loss."""
    if method == 2 or any(
        _implies_scratch(requests[0].replace(loss=x)) for x in losses or ["mcvsvm"]
    ):
        scratch = resolution.SCRATCH_BACKBONE
        requests = [s.replace(backbone=scratch) if s.backbone == "auto" else s for s in requests]
    data = _load_dataset(source, requests, method, is_comparison=True)
    resolve = _resolve_method_2 if method == 2 else _resolve_method_3
    info = DatasetInfo.from_dataset(data, requests[0])
    names = dict.fromkeys(losses or DEFAULT_COMPARED_LOSSES)
    configs = [resolve(s.replace(loss=loss), info, on_gpu) for s in requests for loss in names]
    configs = [c for c in configs if losses or not (c.loss_spec.centers and c.uses_linear_probe)]
    return data, [_apply_method(config, method) for config in configs]


def migrate_run_key(key: dict[str, Any], config: TrainingConfig) -> dict[str, Any]:
    """Returns the key under which the configuration's own release stored a comparison run."""
    if config.method == METHOD:
        return key
    if config.method == 2:
        added = ("fine_tune", "prior", "skip_unreadable", "groups", *LABEL_SETTINGS)
        settings = {k: v for k, v in config.to_settings_dict().items() if k not in added}
        return {"data": key["data"], "settings": settings}
    removed = ("mode", "select_l2", "antialias", "train_centers")
    key = {k: v for k, v in key.items() if k not in removed and (k, v) != ("prior", "training")}
    key |= {"solver": _METHOD_3_SOLVERS.get(config.mode, "transfer"), "choose_l2": config.select_l2}
    return key | {"fine_tune": True} if config.mode == "fine_tuning" else key


def _load_dataset(
    source: Source, requests: Sequence[Settings], method: int, is_comparison: bool = False
) -> Dataset:
    settings, options = requests[0], resolution.get_shared_load_options(requests)
    if method == 2 and is_comparison:
        options = dataclasses.replace(options, photo_shape=None)
    is_named = len(requests) == 1 and settings.backbone != "auto"
    if method == 2 or (is_named and not _uses_probe_in_method_3(settings)):
        options = dataclasses.replace(options, standard_shape=False)
    return load_legacy_dataset(source, options, method)


def _apply_method(config: TrainingConfig, method: int) -> TrainingConfig:
    flags = {"scale_loss": method > 2, "train_centers": config.mode == "gradient"}
    return config.replace(method=method, antialias=False, **flags)


def _has_gradient_settings(settings: Settings) -> bool:
    values = settings.get_explicit_values()
    return any(values.get(name, "exact") != "exact" for name in GRADIENT_SETTINGS)


def _implies_scratch(settings: Settings) -> bool:
    """Whether 0.3 selected QuickNet for these settings, regardless of the data."""
    is_unsolvable = not resolution.is_solvable(settings) or LOSS_SPECS[settings.loss].centers
    return is_unsolvable or (settings.fine_tune is None and _has_gradient_settings(settings))


def _uses_probe_in_method_3(settings: Settings) -> bool:
    backbone = get_backbone(settings.backbone)
    is_implied = settings.fine_tune is not None or not _has_gradient_settings(settings)
    return resolution.uses_linear_probe(settings, backbone) and (backbone.pretrained or is_implied)


def _resolve_with_frozen_phase(settings: Settings, info: DatasetInfo) -> TrainingConfig:
    """With weights, gradient descent kept the backbone frozen for a part of the epochs."""
    has_weights = settings.weights or get_backbone(settings.backbone).pretrained
    if has_weights and settings.freeze_epochs is None:
        epochs = resolve_config(settings.replace(freeze_epochs=0), info).epochs
        settings = settings.replace(freeze_epochs=int(epochs * resolution.FROZEN_FRACTION))
    return resolve_config(settings, info)


def _resolve_method_3(settings: Settings, info: DatasetInfo, on_gpu: bool) -> TrainingConfig:
    settings = settings.replace(backbone=resolution.select_backbone(settings, info)[0])
    if not _uses_probe_in_method_3(settings):
        return _resolve_with_frozen_phase(settings, info)
    if settings.fine_tune is None:
        fine_tune = settings.optimizer != "exact" and (on_gpu or _has_gradient_settings(settings))
        settings = settings.replace(fine_tune=fine_tune)
    return resolve_config(settings, info)


def _resolve_method_2(settings: Settings, info: DatasetInfo, _: bool) -> TrainingConfig:
    optimizer = settings.optimizer if settings.optimizer != "exact" else None
    if optimizer is None and settings.recipe != "paper":  # Comparisons never used the solver.
        optimizer = get_backbone(settings.backbone).optimizer
    settings = settings.replace(prior="training", optimizer=optimizer)
    if settings.loss == "mcvsvm" and settings.recipe != "paper":
        settings = settings.replace(penalty=settings.penalty or _METHOD_2_PENALTY)
    config = _resolve_with_frozen_phase(settings, info)
    if optimizer == "sgd" and not settings.learning_rate and config.loss in ("mcvsvm", "svm"):
        penalty = config.penalty if config.loss == "mcvsvm" else 1
        divisor = compute_score_scale(info.num_classes) ** 2 * penalty
        config = config.replace(learning_rate=config.learning_rate / divisor)
    return config
