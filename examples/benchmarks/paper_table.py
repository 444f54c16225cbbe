"""The paper's table: three networks and four losses under its recipe, and the formula as written.

python examples/benchmarks/paper_table.py mnist.npz svhn.npz fer2013.npz cifar10.npz cifar100.npz
"""

import argparse
import functools
import itertools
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
)

NETWORKS = ("resnet18", "alexnet", "vgg13")
LOSSES = ("crossentropy", "center", "svm", "mcvsvm", "mcvsvm_as_written")
# These are the recipe's 2,000 steps, without validation after every 100.
RECIPE = {"recipe": "paper", "epochs": 1, "steps_per_epoch": 2000, "image_size": 32}


def iter_experiments(sources, width, networks=NETWORKS, losses=LOSSES):
    for source, network, loss in itertools.product(sources, networks, losses):
        if loss != "mcvsvm_as_written" or network == "resnet18":
            yield Experiment(source, RECIPE | {"backbone": network, "loss": loss, "width": width})


def make_row(experiment, results):
    ratios = [result.get("scatter_ratio") or float("nan") for result in results]
    return {
        "data": Path(experiment.data).stem,
        "network": experiment.settings["backbone"],
        "width": experiment.settings["width"],
        "loss": experiment.settings["loss"],
        "seeds": len(results),
        "val_accuracy": compute_mean_percent(results, "val_accuracy"),
        "test_accuracy": compute_mean_percent(results),
        "deviation": compute_deviation(results),
        "scatter_ratio": statistics.mean(ratios),
        "devices": results[0]["devices"],
    }


def run_table(pool, args, source):
    """A table takes hours, so each data set and width has a file of its own, and can run alone."""
    table = list(iter_experiments([source], args.width, args.networks, args.losses))
    results = pool.run_experiments(
        [each.replace_settings(seed=s) for s in range(args.seeds) for each in table]
    )
    rows = [
        make_row(experiment, results[index :: len(table)]) for index, experiment in enumerate(table)
    ]
    write_results(f"paper_{Path(source).stem}_width_{args.width:g}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    add_arguments(parser)
    args = parser.parse_args()
    with WorkerPool(args) as pool, ThreadPoolExecutor() as threads:
        list(threads.map(functools.partial(run_table, pool, args), args.data))
