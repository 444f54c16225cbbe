"""Measures rare classes and out-of-distribution detection on a QuickNet trained for 600 steps.

python examples/benchmarks/from_scratch.py rare cifar10.npz
python examples/benchmarks/from_scratch.py unknown cifar10.npz cifar100.npz svhn.npz
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import write_results
from sklearn.metrics import roc_auc_score

import keras_mcvsvm as km
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.runs.run import Run

SETTINGS = km.Settings(flip=True, width=0.667, epochs=1, steps_per_epoch=600, batch_size=125)


def train_classifier(data, **settings):
    with tempfile.TemporaryDirectory() as run:
        metrics = km.train(data, run, SETTINGS.replace(**settings), verbose=False)
        return metrics, Run.load(Path(run)).classifier


def benchmark_rare_classes(data):
    for prior in ("training", "balanced"):
        metrics = train_classifier(data, imbalance=100, prior=prior)[0]
        rarest = list(metrics["per_class_accuracy"].values())[-3:]
        accuracy = 100 * metrics["test_accuracy"]
        yield {"prior": prior, "accuracy": accuracy, "rarest_three": 100 * float(np.mean(rarest))}


def benchmark_ood(data, *others):
    for loss in ("mcvsvm", "crossentropy"):
        metrics, classifier = train_classifier(data, loss=loss)
        known, *ood_outputs = (
            classifier.predict_from_features(
                FeatureExtractor(classifier.backbone).get_features(each.test.sample(5000))
            )
            for each in (data, *others)
        )
        for index, outputs in enumerate(ood_outputs):
            combined = {name: np.concatenate([known[name], outputs[name]]) for name in known}
            is_ood = np.arange(len(combined["unknown"])) >= len(known["unknown"])
            yield {
                "loss": loss,
                "accuracy": 100 * metrics["test_accuracy"],
                "foreign": Path(args.data[1 + index]).stem,
                "auroc": 100 * roc_auc_score(is_ood, combined["unknown_score"]),
                "auroc_softmax": 100 * roc_auc_score(is_ood, -combined["probabilities"].max(1)),
                "flagged": 100 * outputs["unknown"].mean(),
                "false_alarms": 100 * known["unknown"].mean(),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["rare", "unknown"])
    parser.add_argument("data", nargs="+")
    args = parser.parse_args()
    study = {"rare": benchmark_rare_classes, "unknown": benchmark_ood}[args.study]
    write_results(f"scratch_{args.study}", list(study(*map(km.load_data, args.data))))
