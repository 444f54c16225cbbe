"""Trains experiments in a process pool, on any backend, and caches each result.

One small network leaves most of a GPU idle, so set `--jobs` to about the number of CPU cores.
"""

import dataclasses
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import get_or_compute

import keras_mcvsvm as km
from keras_mcvsvm.evaluation.metrics import compute_scatter_ratio
from keras_mcvsvm.training import memory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.errors import DivergenceError
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.logit_adjustment import compute_accuracy
from keras_mcvsvm.training.trainer import Trainer


class Experiment(NamedTuple):
    data: str
    settings: dict
    label_noise: float = 0.0  # The fraction of the training and validation labels to corrupt.
    rate_factor: float = 1.0  # It multiplies the resolved learning rate.

    def replace_settings(self, **settings):
        return self._replace(settings=self.settings | settings)


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes")
    parser.add_argument("--work", type=Path, default="runs/experiments", help="the result cache")


class WorkerPool(ProcessPoolExecutor):
    def __init__(self, args):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
        super().__init__(args.jobs, multiprocessing.get_context("spawn"))
        self.cache_directory = args.work

    def run_experiments(self, experiments):
        return list(self.map(functools.partial(_get_result, self.cache_directory), experiments))


def compute_mean_percent(results, metric="test_accuracy"):
    return 100 * statistics.mean(result[metric] for result in results)


def compute_deviation(results):
    accuracies = [100 * result["test_accuracy"] for result in results]
    return statistics.stdev(accuracies) if len(accuracies) > 1 else float("nan")


def _get_result(cache_directory, experiment):
    key = [km.__version__, Path(experiment.data).name, *experiment[1:]]
    return get_or_compute(cache_directory, key, lambda: _run_experiment(experiment))


@functools.cache
def load_noisy_data(source, label_noise):
    data = km.load_data(source)
    rng, num_classes = np.random.default_rng(0), len(data.class_names)

    def corrupt_labels(split):
        shifts = rng.integers(1, num_classes, len(split)) * (rng.random(len(split)) < label_noise)
        return dataclasses.replace(split, labels=(split.labels + shifts) % num_classes)

    return dataclasses.replace(data, train=corrupt_labels(data.train), val=corrupt_labels(data.val))


def resolve_experiment(experiment):
    """Returns the experiment's `TrainingConfig`, which is the same on a CPU and on a GPU."""
    settings = km.Settings(**experiment.settings)
    data = load_noisy_data(experiment.data, experiment.label_noise)
    config = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
    return config.replace(learning_rate=experiment.rate_factor * config.learning_rate)


def _run_experiment(experiment):
    data = load_noisy_data(experiment.data, experiment.label_noise)
    config = resolve_experiment(experiment)
    devices, start = select_devices("single"), time.perf_counter()
    row = {"learning_rate": config.learning_rate, "devices": str(devices)}
    memory.release_models()
    try:
        with tempfile.TemporaryDirectory() as directory:
            options = FitOptions(Path(directory, "checkpoint.npz"))
            result = Trainer(data, devices).fit(config, options)
    except DivergenceError:
        return row | {"val_accuracy": 0.0, "test_accuracy": 0.0, "diverged": True}
    for name, split in (("val", data.val), ("test", data.test)):
        row[f"{name}_accuracy"] = compute_accuracy(result.compute_scores(split), split.labels)
    features = result.extractor.get_features(data.test)
    row["scatter_ratio"] = compute_scatter_ratio(features, data.test.labels)
    return row | {"chosen": dict(result.selection), "seconds": time.perf_counter() - start}
