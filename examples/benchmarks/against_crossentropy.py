"""MCVSVM against tuned cross-entropy: where a network over-fits, in short runs, and in fine-tuning.

python examples/benchmarks/against_crossentropy.py long short fine-tuning --directory DATA

Cross-entropy is tuned on the validation split: four or more values of its label smoothing at the
default rate, and then the best of them at other rates. MCVSVM keeps the default rate, and tries
three values of λ. The tuned cross-entropy and MCVSVM's default λ then run with every seed.
Fine-tuning starts from a rate of 0.0001, and MCVSVM also runs at cross-entropy's chosen rate.
"""

import argparse
import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import write_results
from worker_pool import (
    Experiment,
    WorkerPool,
    add_arguments,
    compute_deviation,
    compute_mean_percent,
    resolve_experiment,
)

GRIDS = {
    "crossentropy": ("label_smoothing", (0.1, 0.0, 0.2, 0.4)),
    "mcvsvm": ("penalty", (4.0, 1.0, 0.25)),
}
NEXT_SMOOTHING = {0.4: 0.6, 0.6: 0.8}  # Extends the grid while its maximum is the best.
RATE_STEP = 2
QUICKNET = {"backbone": "quicknet", "width": 0.5, "epochs": 1, "batch_size": 100, "flip": True}
SHORT = QUICKNET | {"steps_per_epoch": 600}
HUNDRED_PER_CLASS = {
    "cifar10": QUICKNET | {"limit": 1000, "steps_per_epoch": 800},
    "cifar100": QUICKNET | {"limit": 10000, "steps_per_epoch": 2000},
}
FINE_TUNING = {
    "backbone": "resnet18",
    "weights": "imagenet",
    "image_size": 64,
    "fine_tune": True,
    "flip": True,
    "limit": 1000,
    "epochs": 1,
    "steps_per_epoch": 310,
    "learning_rate": 1e-4,
}
# A case has a file name, the settings, and the fraction of corrupted labels.
CASES: dict[str, list[tuple]] = {
    "long": [(*each, noise) for each in HUNDRED_PER_CLASS.items() for noise in (0.0, 0.3)],
    "short": [(name, SHORT, 0.0) for name in ("cifar10", "cifar100")],
    "fine-tuning": [("cifar10", FINE_TUNING, 0.0)],
}


def make_grid(base, loss):
    setting, values = GRIDS[loss]
    return [base.replace_settings(loss=loss, seed=0, **{setting: value}) for value in values]


def tune_crossentropy(pool, base):
    def select_best(experiments):
        scores = [result["val_accuracy"] for result in pool.run_experiments(experiments)]
        return experiments[scores.index(max(scores))]

    experiment = select_best(make_grid(base, "crossentropy"))
    for boundary, next_value in NEXT_SMOOTHING.items():
        if experiment.settings["label_smoothing"] == boundary:
            experiment = select_best(
                [experiment, experiment.replace_settings(label_smoothing=next_value)]
            )
    experiment = select_best(
        [experiment._replace(rate_factor=f) for f in (1.0, 1 / RATE_STEP, float(RATE_STEP))]
    )
    # If the best rate is on the grid's boundary, extend the grid by one step in that direction.
    return select_best([experiment, experiment._replace(rate_factor=experiment.rate_factor**2)])


def make_row(arm, experiment, results):
    loss = experiment.settings["loss"]
    return {
        "data": Path(experiment.data).stem,
        "wrong_labels": experiment.label_noise,
        "loss": loss,
        "arm": arm,
        "setting": experiment.settings[GRIDS[loss][0]],
        "learning_rate": results[0]["learning_rate"],
        "seeds": len(results),
        "val_accuracy": compute_mean_percent(results, "val_accuracy"),
        "test_accuracy": compute_mean_percent(results),
        "deviation": compute_deviation(results),
        "scatter_ratio": statistics.mean(r.get("scatter_ratio", 0) for r in results),
        "devices": results[0]["devices"],
    }


def compare_losses(pool, seeds, base):
    grid = make_grid(base, "mcvsvm")
    results = pool.run_experiments(grid)
    rows = [
        make_row("grid", experiment, [result])
        for experiment, result in zip(grid, results, strict=True)
    ]
    finalists = {
        "tuned": tune_crossentropy(pool, base),
        "default": base.replace_settings(loss="mcvsvm", penalty=resolve_experiment(base).penalty),
    }
    if base.settings.get("fine_tune"):  # This arm separates the rate's effect from the loss's.
        factor = finalists["tuned"].rate_factor
        finalists["same rate"] = finalists["default"]._replace(rate_factor=factor)
    for arm, experiment in finalists.items():
        repeats = [experiment.replace_settings(seed=seed) for seed in range(seeds)]
        rows.append(make_row(arm, experiment, pool.run_experiments(repeats)))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=CASES)
    parser.add_argument("--directory", type=Path, default=".", help="holds the .npz files")
    add_arguments(parser)
    args = parser.parse_args()
    with WorkerPool(args) as pool, ThreadPoolExecutor() as threads:
        compare_case = functools.partial(compare_losses, pool, args.seeds)
        for kind in args.kinds:
            cases = [
                Experiment(str(args.directory / f"{name}.npz"), *rest)
                for name, *rest in CASES[kind]
            ]
            tables = threads.map(compare_case, cases)
            write_results(
                f"against_crossentropy_{kind}", [each for table in tables for each in table]
            )


if __name__ == "__main__":
    main()
