"""Reports validation accuracy with each default disabled, and with each rejected variant.

python examples/benchmarks/ablation.py fer2013.npz cifar10.npz cifar100.npz
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from harness import evaluate_accuracy, get_or_compute, write_results

import keras_mcvsvm as km
from keras_mcvsvm.data.batches import TrainingBatches
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.training import memory, model_factory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.linear_probe import refit_head

SETTINGS = km.Settings(width=0.5, image_size=32, flip=True, epochs=1, batch_size=125)


class RampedMCVSVM(km.losses.MCVSVM):
    """Scales the scatter term by the squared fraction of completed steps."""

    get_progress: Callable[[], Any]

    def scatter(self, scores, labels):
        return super().scatter(scores, labels) * self.get_progress() ** 2


def compute_stratified_order(split, seed):
    """Returns a permutation in which every slice has the class distribution of `split`."""
    rng = np.random.default_rng(seed)
    positions = np.empty(len(split))
    for label in np.unique(split.labels):
        members = rng.permutation(np.flatnonzero(split.labels == label))
        positions[members] = (np.arange(len(members)) + rng.random(len(members))) / len(members)
    return np.argsort(positions)


class BalancedBatches(TrainingBatches):
    def get_epoch_order(self, epoch):
        return compute_stratified_order(self.split, [self.seed, epoch])


VARIANTS = {
    "default": {"refit": True},
    "cross-entropy": {"refit": True, "settings": {"loss": "crossentropy"}},
    "no scatter": {"loss": km.losses.MulticlassSquaredHinge},
    "penalty=1": {"loss": lambda: km.losses.MCVSVM(penalty=1)},
    "positive_weight=1": {
        "loss": lambda: km.losses.MCVSVM(positive_weight=1, positive_margin="sqrt")
    },
    "unbiased=False": {"loss": lambda: km.losses.MCVSVM(unbiased=False)},
    "positive_margin=1, gain=1": {"loss": lambda: km.losses.MCVSVM(positive_margin=1), "gain": 1.0},
    "Dense head": {"settings": {"loss": "mcvsvm_as_written"}, "loss": km.losses.MCVSVM},
    "one rate for head and offsets": {"one_rate": True},
    "ramped scatter": {"loss": RampedMCVSVM},
    "balanced batches": {"batches": BalancedBatches},
}


@memory.release_custom_gradients()
def evaluate_variant(data, steps, seed, variant):
    """Returns the validation accuracy after the last step, and after the variant's refit."""
    memory.release_models()
    settings = SETTINGS.replace(steps_per_epoch=steps, seed=seed, **variant.get("settings", {}))
    config = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
    model = model_factory.build_phase_model(config, data, range(1), jit="auto")
    head, optimizer = model.get_layer("scores"), model.optimizer
    if "gain" in variant:
        head.gain = variant["gain"]
    if variant.get("one_rate"):
        optimizer.offset_rate_factor = 1.0
        optimizer.dense_rate_factor = math.sqrt(head.kernel.shape[0]) / head.gain
    loss = variant["loss"]() if "loss" in variant else model.loss
    loss.get_progress = lambda: keras.ops.cast(optimizer.iterations, "float32") / steps
    model.compile(optimizer, loss)
    batches_class = variant.get("batches", TrainingBatches)
    augmentation = config.flip, config.shift
    batches = batches_class(data.train, config.batch_size, 1, range(steps), seed, *augmentation)
    model.fit(batches.to_fit_input(), shuffle=False, verbose=0)
    result = {"last step": evaluate_accuracy(model, data.val)}
    if variant.get("refit"):
        classifier = Classifier(model, data.class_names)
        refit_head(config, classifier, FeatureExtractor(classifier.backbone), data.train, data.val)
        result["refit"] = evaluate_accuracy(model, data.val)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--work", default="runs/ablation", help="the result cache")
    args = parser.parse_args()
    rows: dict[tuple[str, str], dict] = {}
    for path in args.data:
        dataset = km.load_data(path)
        for name in args.variants:
            run = functools.partial(
                evaluate_variant, dataset, args.steps, args.seed, VARIANTS[name]
            )
            key = [dataset.fingerprint, args.steps, args.seed, name]
            result = get_or_compute(args.work, key, run)
            for head, value in result.items():
                rows.setdefault((name, head), {"variant": name, "head": head})[path.stem] = value
    write_results("ablation", list(rows.values()))
