"""`compare`: trains several losses on the same splits, seeds, networks and steps."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_mcvsvm.commands import setup
from keras_mcvsvm.data import Dataset, Source, load_dataset
from keras_mcvsvm.data.readers import get_reader
from keras_mcvsvm.evaluation import evaluator, plots
from keras_mcvsvm.evaluation.comparison import Row, format_progress
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.migrations import resume
from keras_mcvsvm.paths import compute_file_digest, expand_path
from keras_mcvsvm.runs.file_io import compute_content_key, read_json, write_csv, write_json
from keras_mcvsvm.runs.manifest import CHECKPOINT_FILE, COMPARISON
from keras_mcvsvm.runs.output_directory import open_output_directory
from keras_mcvsvm.training import config_resolution as resolution
from keras_mcvsvm.training import memory
from keras_mcvsvm.training.backbone_loader import get_backbone, get_backbone_file
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.errors import DivergenceError
from keras_mcvsvm.training.fit_loop import FitOptions, StepProgressBar
from keras_mcvsvm.training.loss_specs import DEFAULT_COMPARED_LOSSES, LOSS_SPECS
from keras_mcvsvm.training.settings import Settings
from keras_mcvsvm.training.trainer import Trainer
from keras_mcvsvm.validation import check_integer
from keras_mcvsvm.version import METHOD

_log = logging.getLogger(__name__)
_METRICS = (
    *("val_accuracy", "test_accuracy", "scatter_ratio", "nearest_neighbour_accuracy"),
    *("test_accuracy_without_copies", "test_balanced_accuracy"),
)
_MULTI_LABEL_METRICS = (
    *("val_mean_average_precision", "test_mean_average_precision", "test_macro_f1"),
    *("test_micro_f1", "test_mean_average_precision_without_copies"),
)
_RESULT_FILE = "result.json"


def compare(
    sources: Sequence[Source],
    out: Path,
    settings: Settings,
    *,
    losses: Sequence[str] | None,
    backbones: Sequence[str],
    seeds: int,
    trials: int = 0,
    overwrite: bool = False,
    strategy: str = "auto",
    precision: str = "auto",
) -> list[Row]:
    """Returns a row for each data set, backbone, loss and seed, and writes them to `out`.

    Each run is stored under a key of what determines its result. So a comparison can be resumed,
    or extended with seeds or losses, without repeating a run or reusing a different one.
    """
    out, rows = expand_path(out), list[Row]()
    check_integer("seeds", seeds, 1)
    check_integer("trials", trials, 0)
    requests = [settings.replace(backbone=backbone) for backbone in dict.fromkeys(backbones)]
    resolution.get_shared_load_options(requests)  # Wrong names fail here, and not hours later.
    for name in filter(None, map(setup.get_source_name, sources)):
        get_reader(name)
    devices = select_devices(strategy, precision)
    if devices.multi_worker:
        raise ValueError("A comparison runs on one machine. Unset TF_CONFIG.")
    legacy = resume.read_legacy_manifest(out, COMPARISON, overwrite)
    identity = {"method": legacy["method"] if legacy else METHOD}
    inputs = [p for source in sources for r in requests for p in setup.list_input_paths(source, r)]
    options: dict[str, Any] = {
        "overwrite": overwrite,
        "output_names": COMPARISON.files,
        "inputs": inputs,
    }
    with open_output_directory(out, COMPARISON, identity, {}, **options) as directory:
        for name, source in zip(_get_display_names(sources), sources, strict=True):
            if legacy:
                data, configs = resume.restore_comparison(
                    legacy["method"], source, requests, losses, devices.on_gpu
                )
                setup.log_dataset(data, settings.replace(backbone=configs[0].backbone))
                trainer = Trainer(data, devices)
            else:
                data, configs = _prepare_runs(source, requests, losses, devices.on_gpu)
                trainer = Trainer(data, devices)
                if trainer.regroup_data(
                    next((c for c in configs if c.uses_linear_probe), configs[0])
                ):
                    configs = _prepare_runs(trainer.data, requests, losses, devices.on_gpu)[1]
            runner = _ComparisonRunner(trainer, directory.register_file("cells"))
            rows += runner.run_all(name, configs, seeds, trials)
        write_csv(directory.register_file(COMPARISON.marker), rows)
        plots.plot_comparison(directory.register_file("comparison.png"), rows)
    return rows


def _prepare_runs(
    source: Source, requests: list[Settings], losses: Sequence[str] | None, on_gpu: bool
) -> tuple[Dataset, list[TrainingConfig]]:
    """Loads the data once, and resolves a configuration for each backbone and loss."""
    names, configs = list(dict.fromkeys(losses or DEFAULT_COMPARED_LOSSES)), []
    options = resolution.get_shared_load_options([s.replace(loss=names[0]) for s in requests])
    data = load_dataset(source, options)
    info = setup.log_dataset(data, next((s for s in requests if s.backbone == "auto"), requests[0]))
    if info.multi_label and not losses:
        names = [name for name in names if not LOSS_SPECS[name].centers]
    for settings in requests:
        group = [resolution.resolve_config(settings.replace(loss=x), info, on_gpu) for x in names]
        if not losses and (
            group[0].mode != "gradient" or not get_backbone(group[0].backbone).is_trainable
        ):
            # Center loss acts on the backbone, so on frozen features it repeats cross-entropy.
            group = [config for config in group if not config.loss_spec.centers]
        elif {config.mode for config in group} == {"linear_probe", "fine_tuning"}:
            settings = settings.replace(fine_tune=True)  # Center loss implies this for all.
            group = [resolution.resolve_config(settings.replace(loss=x), info) for x in names]
        configs += group
    resolution.check_applicable(requests[0], configs)
    return data, configs


def _get_display_names(sources: Sequence[Source]) -> list[str]:
    """Returns each source's file name, or its whole path where two have the same name."""
    paths = [Path(setup.get_source_name(source) or "digits") for source in sources]
    names = [path.resolve().name for path in paths]
    return [str(p) if names.count(n) > 1 else n for p, n in zip(paths, names, strict=True)]


class _ComparisonRunner:
    """Trains the runs of one data set, and stores their results below `path`."""

    def __init__(self, trainer: Trainer, path: Path) -> None:
        self.trainer, self.path = trainer, path

    def run_all(
        self, name: str, configs: list[TrainingConfig], seeds: int, trials: int
    ) -> list[Row]:
        # The exact solver is deterministic, so further seeds would repeat its result.
        counts, rows = [seeds if config.uses_gradient_descent else 1 for config in configs], []
        _log.info(
            "Comparing %d runs of %s on %s", sum(counts), escape_text(name), self.trainer.devices
        )
        for config, count in zip(configs, counts, strict=True):
            config = self._tune_config(config, trials) if trials else config
            for seed in range(config.seed, config.seed + count):
                row: Row = {"data": name, "backbone": config.backbone, "loss": config.loss}
                row["seed"] = seed if config.uses_gradient_descent else None
                rows.append(row | self._get_result(config.replace(seed=seed)))
                _log.info("[%d/%d] %s", len(rows), sum(counts), format_progress(rows[-1]))
        return rows

    def _compute_key(self, config: TrainingConfig) -> dict[str, Any]:
        """Returns everything that determines a run's result."""
        key = {"data": self.trainer.data.fingerprint, "backend": keras.backend.backend()}
        key |= config.get_effective_fields()
        if config.uses_gradient_descent:
            key["precision"] = self.trainer.devices.precision
        if Path(config.weights).is_file():
            key["weights"] = compute_file_digest(Path(config.weights))
        if file := get_backbone_file(config.backbone):
            key["backbone"] = compute_file_digest(file)
        return resume.migrate_run_key(key, config)

    def _make_directory(self, prefix: str, config: TrainingConfig) -> Path:
        path = self.path / f"{prefix}-{compute_content_key(self._compute_key(config), 16)}"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _tune_config(self, base: TrainingConfig, trial_count: int) -> TrainingConfig:
        from keras_mcvsvm.search import space, trials, tuner

        store = trials.TrialStore(self._make_directory(f"search{trial_count}", base))
        tuner.run_trials(base, self.trainer, store, "bayesian", trial_count)
        values = tuner.get_best_trial(store).values
        config = space.apply_values(values, base)
        # The best trial is the first seed's run, which then has no steps left.
        path = self._make_directory("run", config)
        if store.get_checkpoint_path(values).exists() and not (path / _RESULT_FILE).exists():
            store.get_checkpoint_path(values).replace(path / CHECKPOINT_FILE)
        store.delete_checkpoints()
        return config

    @memory.release_custom_gradients()
    def _get_result(self, config: TrainingConfig) -> dict[str, Any]:
        path, data = self._make_directory("run", config), self.trainer.data
        if not (path / _RESULT_FILE).exists():
            memory.release_models()
            start_time, progress = time.perf_counter(), StepProgressBar(config)
            try:
                with progress.bar:
                    result = self.trainer.fit(
                        config, FitOptions(path / CHECKPOINT_FILE, [progress])
                    )
                classifier = evaluator.calibrate_classifier(result, data, with_ood=False)
                metrics = evaluator.evaluate_test_split(result, classifier, data)[1]
            except DivergenceError:
                metrics = {}
            names = _MULTI_LABEL_METRICS if data.multi_label else _METRICS
            row = {name: metrics.get(name) for name in names} | {"test_images": len(data.test)}
            if data.multi_label or data.group_source:
                row["test_sample_size"] = config.task.compute_effective_size([data.test])
            row["seconds"] = round(time.perf_counter() - start_time)
            write_json(path / _RESULT_FILE, {**self._compute_key(config), "measures": row})
        (path / CHECKPOINT_FILE).unlink(missing_ok=True)
        return read_json(path / _RESULT_FILE)["measures"]
