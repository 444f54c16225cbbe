"""Runs KerasTuner's oracles over the package's own training loop."""

import logging
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import keras_tuner
from keras_tuner import oracles
from sklearn.exceptions import ConvergenceWarning

from keras_mcvsvm.runs.temporary_directory import make_temporary_directory
from keras_mcvsvm.search import parallel, space
from keras_mcvsvm.search.pruning import AccuracyPruner
from keras_mcvsvm.search.space import Values
from keras_mcvsvm.search.trials import Trial, TrialStore
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.errors import OutOfMemoryError, TrainingError
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer

_log = logging.getLogger(__name__)
_MIN_INITIAL_TRIALS = 5  # The Gaussian process needs this many points.
_RATE_STEP = 2


def run_trials(
    base: TrainingConfig, trainer: Trainer, store: TrialStore, search: str, count: int
) -> None:
    """Runs the missing trials; in a parallel search, this process's part of them."""
    if trainer.devices.multi_worker:
        raise ValueError(
            "A search cannot span the workers of TF_CONFIG. Unset it, and run trials in parallel "
            "with KERASTUNER_TUNER_ID, KERASTUNER_ORACLE_IP and KERASTUNER_ORACLE_PORT."
        )
    if not parallel.is_worker():
        store.reset_oom_trials()
    search = search if base.uses_gradient_descent else "grid"
    # KerasTuner treats a seed of 0 as none, and nearby seeds give overlapping samples.
    seed = 1 + zlib.crc32(f"{trainer.data.fingerprint} {base.seed}".encode()) // 2
    oracle = _build_oracle(search, count, base, store, seed)
    prune = base.uses_gradient_descent and search != "hyperband"  # Hyperband has its own rule.
    parallel.exempt_chief_from_proxy()
    with make_temporary_directory() as directory:  # KerasTuner writes through `tf.io.gfile`.
        tuner = _Tuner(oracle, directory=directory)
        tuner.base, tuner.trainer, tuner.store, tuner.prune = base, trainer, store, prune
        try:
            parallel.run_search_role(lambda: tuner.search(verbose=0), oracle, store.path)
        except keras_tuner.errors.FatalError as error:
            raise (error.__cause__ or error) from None


def get_best_trial(store: TrialStore) -> Trial:
    if ranked := store.rank_trials():
        return ranked[0]
    error = store.list_trials()[-1].error or "Its worker stopped."
    raise TrainingError(f"Every trial failed. The last error was: {error}")


def suggest_trial(
    base: TrainingConfig, defaults: Values, best: Values, tried: list[Values]
) -> Values | None:
    """Returns the next trial of the initial design: along the rate, then the loss's setting."""
    rate, best_rate = defaults["learning_rate"], best["learning_rate"]
    rates = [rate, rate / _RATE_STEP, rate * _RATE_STEP]
    if best_rate in rates[1:]:  # The optimum may lie further in that direction.
        rates.append(rate / space.RATE_RANGE if best_rate < rate else rate * space.RATE_RANGE)
    grid = base.loss_spec.search_range
    candidates = [("learning_rate", value, defaults) for value in rates]
    candidates += [
        (grid.setting, x, best) for x in space.get_neighbors(grid, defaults[grid.setting])
    ]
    for name, value, others in candidates:
        if all(values[name] != value for values in tried):
            return others | {name: value}
    return None


def _iter_initial_values(
    search: str, base: TrainingConfig, defaults: Values, store: TrialStore
) -> Iterator[Values]:
    """Yields the defaults, the stored trials, and the initial design of a Bayesian search."""
    if search == "grid":
        return
    tried = [defaults, *(trial.values for trial in store.list_trials() if trial.values != defaults)]
    yield from tried
    while search == "bayesian":
        best = next((trial.values for trial in store.rank_trials()), defaults)
        if (values := suggest_trial(base, defaults, best, tried)) is None:
            return
        tried.append(values)
        yield values


def _build_oracle(
    search: str, count: int, base: TrainingConfig, store: TrialStore, seed: int
) -> keras_tuner.Oracle:
    """Returns an oracle that proposes the initial values before its own."""
    hp, limit = keras_tuner.HyperParameters(), {"max_trials": count}
    initial_values = _iter_initial_values(search, base, space.declare_space(hp, base), store)
    oracle_class, options = {
        "bayesian": (
            oracles.BayesianOptimizationOracle,
            limit | {"num_initial_points": _MIN_INITIAL_TRIALS},
        ),
        "random": (oracles.RandomSearchOracle, limit),
        "grid": (oracles.GridSearchOracle, limit),
        "hyperband": (oracles.HyperbandOracle, {"max_epochs": base.epochs}),
    }[search]

    class Oracle(oracle_class):  # type: ignore[misc, valid-type]
        def populate_space(self, trial_id: str) -> dict[str, Any]:
            # With few trials, the Gaussian process often fits a length scale at its bound.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                response = super().populate_space(trial_id)
            values = response.get("values")
            if (
                values
                and "tuner/trial_id" not in values
                and (initial := next(initial_values, None))
            ):
                budget = {k: v for k, v in values.items() if k.startswith("tuner/")}
                response["values"] = {**initial, **budget}
            return response

    objective = keras_tuner.Objective("val_accuracy", "max")
    options |= {"seed": seed, "max_consecutive_failed_trials": 10**9}
    return Oracle(objective=objective, hyperparameters=hp, **options)


class _Tuner(keras_tuner.Tuner):
    base: TrainingConfig
    trainer: Trainer
    store: TrialStore
    prune: bool

    def pre_create_trial(self) -> None:
        parallel.require_chief(self.store.path)

    def run_trial(self, proposal: Any, **_: Any) -> float:
        try:
            hp = proposal.hyperparameters
            trial = self.store.open_trial(
                int(proposal.trial_id), space.declare_space(hp, self.base)
            )
            max_epochs = self.base.epochs if self.base.uses_gradient_descent else 1
            epochs = hp.values.get("tuner/epochs", max_epochs)
            if len(trial.val_accuracy) < epochs and not (trial.error or trial.stopped):
                self._train_trial(trial, epochs)
            parallel.require_chief(self.store.path)
        except Exception as error:  # KerasTuner would print it and continue with the next trial.
            raise keras_tuner.errors.FatalError(str(error)) from error
        # A failed trial scores 0, because the oracle learns nothing from a reported failure.
        return 0.0 if trial.error else trial.val_accuracy[:epochs][-1]

    def _train_trial(self, trial: Trial, epochs: int) -> None:
        config = space.apply_values(trial.values, self.base)
        images, task = self.trainer.count_held_out(config), config.task
        finished = [
            other for other in self.store.rank_trials() if len(other.val_accuracy) == epochs
        ]
        arguments = finished, config.learning_rate, images, task.metric
        callbacks = [AccuracyPruner(*arguments)] if self.prune else []
        options = FitOptions(self.store.get_checkpoint_path(trial.values), callbacks)
        try:
            trial.val_accuracy = self.trainer.fit_trial(config, options, epochs)
            trial.stopped = len(trial.val_accuracy) < epochs
            splits = self.trainer.list_held_out_splits(config)
            outcome = (
                f"validation {task.title} {task.describe_metric(trial.val_accuracy[-1], splits)}"
            )
            if config.uses_gradient_descent:
                outcome += f" after epoch {len(trial.val_accuracy)}" + trial.stopped * ", pruned"
        except TrainingError as error:
            trial.error, trial.out_of_memory = str(error), isinstance(error, OutOfMemoryError)
            outcome = "out of memory" if trial.out_of_memory else "diverged"
        self.store.save_trial(trial)
        values = [
            f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.values.items()
        ]
        _log.info("Trial %d: %s (%s)", trial.number, outcome, ", ".join(values) or "the defaults")
