"""The paper's study of lambda: ResNet-18 under its recipe, with everything else held fixed.

python examples/benchmarks/penalty_study.py svhn_cropped
"""

import argparse
from pathlib import Path

from harness import RESULTS, write_results

import keras_mcvsvm as km
from keras_mcvsvm.evaluation import plots
from keras_mcvsvm.runs.file_io import compute_content_key
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer


def get_val_accuracies(config, data, work_directory):
    """Returns the accuracy after each epoch. Training resumes from an existing checkpoint."""
    key = compute_content_key([data.fingerprint, config.get_effective_fields()], 16)
    trainer = Trainer(data, select_devices("single"))
    return trainer.fit_trial(config, FitOptions(work_directory / f"{key}.npz"), config.epochs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--penalties", nargs="+", type=float, default=[0.01, 0.1, 1, 4, 16])
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--steps-per-epoch", type=int, default=100, help="of 20 epochs")
    parser.add_argument("--work", type=Path, default="runs/penalty_study", help="for checkpoints")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    dataset = km.load_data(args.data)
    sizes = {"width": args.width, "steps_per_epoch": args.steps_per_epoch}
    settings = km.Settings(backbone="resnet18", recipe="paper", **sizes)
    base = resolve_config(settings, DatasetInfo.from_dataset(dataset, settings))
    curves = {
        p: get_val_accuracies(base.replace(penalty=p), dataset, args.work) for p in args.penalties
    }
    write_results(
        "penalty_study", [{"penalty": p, "val_accuracy": c[-1]} for p, c in curves.items()]
    )
    plots.plot_accuracy_curves(RESULTS / "penalty_curves.png", "λ", curves, args.steps_per_epoch)
    plots.plot_accuracy_by_value(
        RESULTS / "penalty_final.png", "λ", {p: c[-1] for p, c in curves.items()}
    )
