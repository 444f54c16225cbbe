"""The first steps of `train`, `tune` and `compare`."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import keras

from keras_mcvsvm.data import Dataset, Source, load_dataset
from keras_mcvsvm.data.summary import describe_dataset
from keras_mcvsvm.migrations import resume
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.manifest import OutputSpec
from keras_mcvsvm.runs.output_directory import check_inputs_kept
from keras_mcvsvm.training import config_resolution as resolution
from keras_mcvsvm.training.backbone_loader import get_backbone_file, register_backbone
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.config_resolution import DatasetInfo
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.settings import Settings
from keras_mcvsvm.training.trainer import Trainer

_log = logging.getLogger(__name__)


def prepare_run(
    source: Source,
    settings: Settings | None,
    out: Path,
    spec: OutputSpec,
    overwrite: bool,
    on_gpu: bool,
) -> tuple[Dataset, TrainingConfig]:
    """Loads the data, and resolves the configuration."""
    settings = settings or Settings()
    settings = settings.replace(backbone=register_backbone(settings.backbone))
    check_inputs_kept(out, spec, list_input_paths(source, settings))
    if manifest := resume.read_legacy_manifest(out, spec, overwrite):
        data, config = resume.restore_run(manifest, source, settings)
        log_dataset(data, settings.replace(backbone=config.backbone))
        return data, config
    data = load_dataset(source, resolution.get_load_options(settings))
    config = resolution.resolve_config(settings, log_dataset(data, settings), on_gpu)
    resolution.check_applicable(settings, [config])
    return data, config


def create_trainer(
    data: Dataset, config: TrainingConfig, settings: Settings | None, devices: Devices
) -> tuple[Trainer, TrainingConfig]:
    """Returns the trainer, whose data may be split again by groups, and the matching config."""
    trainer = Trainer(data, devices)
    if not trainer.regroup_data(config):
        return trainer, config
    settings = (settings or Settings()).replace(backbone=config.backbone)
    info = log_dataset(trainer.data, settings)
    return trainer, resolution.resolve_config(settings, info, devices.on_gpu)


def log_dataset(data: Dataset, settings: Settings) -> DatasetInfo:
    """Logs the splits and the choice of backbone, and returns the data's description."""
    info = DatasetInfo.from_dataset(data, settings)
    for line in filter(
        None, [*describe_dataset(data), resolution.select_backbone(settings, info)[1]]
    ):
        _log.info("%s", line)
    return info


def get_identity(config: TrainingConfig, data: Dataset) -> dict[str, Any]:
    """Returns what unfinished work must match in order to be resumed."""
    return {
        "method": config.method,
        "data": data.fingerprint,
        "settings": config.to_settings_dict(),
    }


def get_source_name(source: Source) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def list_input_paths(source: Source, settings: Settings | TrainingConfig) -> list[Path]:
    """Returns the paths that a command reads, and therefore must not replace."""
    paths = (get_source_name(source), settings.weights, get_backbone_file(settings.backbone))
    return [expand_path(path) for path in paths if path]


def get_run_metadata(source: Source, data: Dataset) -> dict[str, Any]:
    return {
        "source": get_source_name(source),
        "backend": keras.backend.backend(),
        "class_names": data.class_names,
        "preprocessing": dataclasses.asdict(data.preprocessing),
        **({"feature_groups": data.feature_groups} if data.feature_groups else {}),
    }
