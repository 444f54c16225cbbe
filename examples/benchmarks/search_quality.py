"""Compares the default search with KerasTuner's RandomSearch of twice as many trials.

    python examples/benchmarks/search_quality.py quality cifar10.npz --width 0.5 --epochs 4
    python examples/benchmarks/search_quality.py memory

Both search the same space with the same training loop on 5,000 images, and rank by validation
accuracy. RandomSearch builds a model for each trial and trains it to its end, as it usually does.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from pathlib import Path

import keras_tuner
from harness import evaluate_accuracy, get_or_compute, get_resident_memory, write_results

import keras_mcvsvm as km
from keras_mcvsvm.search import space, tuner
from keras_mcvsvm.search.trials import TrialStore
from keras_mcvsvm.training import fit_loop, memory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer


def run_default_search(base, trainer, store, count):
    tuner.run_trials(base, trainer, store, "bayesian", count)


def run_random_search(base, trainer, store, count):
    class Tuner(keras_tuner.RandomSearch):
        def run_trial(self, proposal, **_):
            memory.release_models()
            values = space.declare_space(proposal.hyperparameters, base)
            trial = store.open_trial(int(proposal.trial_id), values)
            config = space.apply_values(values, base)
            options = FitOptions(store.get_checkpoint_path(values))
            state = fit_loop.fit_model(config, trainer.data, trainer.devices, options)
            trial.val_accuracy = state.history["val_accuracy"]
            store.save_trial(trial)
            return {"val_accuracy": trial.val_accuracy[-1]}

    hp = keras_tuner.HyperParameters()
    space.declare_space(hp, base)
    options = {"seed": 501 + 1000 * base.seed, "hyperparameters": hp, "directory": store.path}
    Tuner(None, "val_accuracy", 2 * count, **options).search(verbose=0)


SEARCHES = {"default_search": run_default_search, "random_search": run_random_search}


def evaluate_search(run_search, data, settings, count):
    base = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
    trainer = Trainer(data, select_devices())
    with tempfile.TemporaryDirectory() as directory:
        store, start = TrialStore(Path(directory)), time.perf_counter()
        run_search(base, trainer, store, count)
        seconds, best = time.perf_counter() - start, tuner.get_best_trial(store)
        options = FitOptions(store.get_checkpoint_path(best.values))
        result = trainer.fit(space.apply_values(best.values, base), options)
        for trial in store.list_trials():
            print(trial)
        return {
            "trials": len(store.list_trials()),
            "stopped": sum(trial.stopped for trial in store.list_trials()),
            "seconds": seconds,
            "winner": best.number,
            "val_accuracy": best.val_accuracy[-1],
            "test_accuracy": evaluate_accuracy(result.classifier.network, data.test),
        }


def benchmark_quality(args):
    data = km.load_data(args.data)
    data = dataclasses.replace(data, train=data.train.sample(5000), val=data.val.sample(1000))
    for seed in range(3):
        settings = km.Settings(
            width=args.width, epochs=args.epochs, flip=True, refit=False, seed=seed
        )
        for name, run in SEARCHES.items():
            key = [data.fingerprint, repr(settings), name, args.trials]
            evaluate = functools.partial(evaluate_search, run, data, settings, args.trials)
            yield {"seed": seed, "search": name, **get_or_compute(args.work, key, evaluate)}


def benchmark_memory():
    """Thirty one-step trials of the default network, whose time is all overhead."""
    data, settings = km.load_data(), km.Settings(epochs=1, steps_per_epoch=1)
    base = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
    trainer = Trainer(data, select_devices())
    with tempfile.TemporaryDirectory() as directory:
        for previous_count, count in ((0, 3), (3, 10), (10, 20), (20, 30)):
            start = time.perf_counter()
            tuner.run_trials(base, trainer, TrialStore(Path(directory)), "random", count)
            seconds = (time.perf_counter() - start) / (count - previous_count)
            yield {
                "trials": count,
                "resident_MB": get_resident_memory(),
                "seconds_per_trial": seconds,
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["quality", "memory"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--work", default="runs/search_quality", help="the result cache")
    args = parser.parse_args()
    write_results(
        f"search_{args.benchmark}",
        benchmark_quality(args) if args.benchmark == "quality" else benchmark_memory(),
    )
