"""`tune`: from data to the run directory of the best trial."""

import logging
import os
import shutil
from typing import Any

from keras_mcvsvm.commands import artifacts, setup
from keras_mcvsvm.data import Source
from keras_mcvsvm.evaluation.comparison import compute_sampling_noise
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.file_io import write_atomically, write_csv
from keras_mcvsvm.runs.manifest import CHECKPOINT_FILE, RUN, SEARCH
from keras_mcvsvm.runs.output_directory import check_output_directory, open_output_directory
from keras_mcvsvm.runs.owned_files import OutputDirectory
from keras_mcvsvm.search import parallel, space
from keras_mcvsvm.search.trials import TrialStore
from keras_mcvsvm.search.tuner import get_best_trial, run_trials
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.settings import SEARCHES, Settings
from keras_mcvsvm.validation import check_choice, check_integer

_log = logging.getLogger(__name__)


def tune(
    data: Source,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    trials: int = 8,
    search: str = "bayesian",
    overwrite: bool = False,
    strategy: str = "auto",
    precision: str = "auto",
) -> dict[str, Any] | None:
    """Searches on the validation split, and makes `out` the best trial's run directory.

    A repeated call resumes an unfinished search.

    Args:
        settings: The first trial. The others vary its schedule and its loss's main setting.
        trials: The number of trials. Hyperband derives its own from the epochs.
        search: `"bayesian"`, `"random"` or `"hyperband"`. The exact solver has no schedule, and
            uses a grid search.
        data, out, overwrite, strategy, precision: As for `train`.

    Returns:
        The contents of the best trial's `metrics.json`; None on a KerasTuner worker.

    Raises:
        RuntimeError: If every trial fails. The other errors are those of `train`.

    Example:
        ```python
        metrics = km.tuning.tune("photos/", "runs/tuned", trials=12)
        ```
    """
    out = expand_path(out)
    check_integer("trials", trials, 1)
    check_choice("search", search, SEARCHES)
    parallel.configure_gpu_memory()
    devices = select_devices("single" if parallel.is_chief() else strategy, precision)
    if not parallel.is_worker():
        check_output_directory(out, SEARCH, overwrite)
    dataset, base = setup.prepare_run(data, settings, out, SEARCH, overwrite, devices.on_gpu)
    trainer, base = setup.create_trainer(dataset, base, settings, devices)
    dataset = trainer.data
    identity = {**setup.get_identity(base, dataset), "search": {"search": search}}
    _log.info("Searching on %s", "the workers" if parallel.is_chief() else devices)
    if parallel.is_worker():
        store = TrialStore(parallel.wait_for_chief(out, identity) / "trials")
        run_trials(base, trainer, store, search, trials)
        return None

    options: dict[str, Any] = {"overwrite": overwrite, "inputs": setup.list_input_paths(data, base)}
    options["output_names"] = {*SEARCH.files, *artifacts.list_run_files(base)}
    with open_output_directory(out, SEARCH, identity, {}, **options) as directory:
        store = TrialStore(directory.register_file("trials"))
        run_trials(base, trainer, store, search, trials)
        rows = [trial.to_row(base.task.metric) for trial in store.list_trials()]
        write_csv(directory.register_file("trials.csv"), rows)
        values = get_best_trial(store).values
        _plot_trials(directory, store, base)
        _log.info("%s", _describe_best_trial(store, trainer.count_held_out(base)))

        config, run = space.apply_values(values, base), OutputDirectory(directory.path, RUN)
        run.delete_files()
        run.write_manifest(
            setup.get_identity(config, dataset) | setup.get_run_metadata(data, dataset)
        )
        if store.get_checkpoint_path(values).exists():
            with write_atomically(run.register_file(CHECKPOINT_FILE)) as partial:
                shutil.copyfile(store.get_checkpoint_path(values), partial)
        metrics = artifacts.complete_run(run, config, trainer)
        store.delete_checkpoints()
        return metrics


def _describe_best_trial(store: TrialStore, image_count: int) -> str:
    """Compares it with the first trial, which has the defaults, or else with the second best."""
    best, *others = store.rank_trials()
    peers = [trial for trial in others if len(trial.val_accuracy) == len(best.val_accuracy)]
    if not peers:
        return f"Trial {best.number} wins."
    baseline = next((trial for trial in peers if trial.number == 0), peers[0])
    high, low = best.val_accuracy[-1], baseline.val_accuracy[-1]
    noise = compute_sampling_noise((high + low) / 2, image_count)
    lead = f"{100 * (high - low):.1f} ± {100 * noise:.1f} points over trial {baseline.number}"
    relation = "within" if high - low <= noise else "beyond"
    return f"Trial {best.number} wins by {lead}, which is {relation} the noise."


def _plot_trials(directory: OutputDirectory, store: TrialStore, base: TrainingConfig) -> None:
    from keras_mcvsvm.evaluation import plots

    name = (space.get_loss_range(base) or base.loss_spec.search_range).setting
    trials = reversed(store.rank_trials())  # The best trial for each value comes last, and is kept.
    curves = {trial.values.get(name, getattr(base, name)): trial.val_accuracy for trial in trials}
    label, final = "λ" if name == "penalty" else name, {k: curve[-1] for k, curve in curves.items()}
    paths = [directory.register_file(name) for name in ("search_curves.png", "search_best.png")]
    plots.plot_accuracy_curves(paths[0], label, curves, base.steps_per_epoch, base.task.title)
    plots.plot_accuracy_by_value(paths[1], label, final, base.task.title)
