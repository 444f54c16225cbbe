"""Times `fit_linear` against scikit-learn's LinearSVC on the same objective.

    python examples/benchmarks/linear_solver.py cifar10

The objective is the one-vs-rest squared hinge plus 0.05 * |W|^2, on centred pixels scaled to 0..1.
LinearSVC keeps its default solver and tolerance; centring makes its penalty on the bias slight.
"""

import argparse
import time

import numpy as np
from harness import measure_peak_memory, write_results
from sklearn.svm import LinearSVC

import keras_mcvsvm as km

L2 = 0.05
LOSS = km.losses.MulticlassSquaredHinge(positive_weight=1)


def load_pixels(source):
    data = km.load_data(source)
    x = np.concatenate([data.train.images(), data.val.images()]).astype("float32")
    x = x.reshape(len(x), -1) / np.float32(data.pixel_range[1])
    x -= x.mean(axis=0)
    return x, np.concatenate([data.train.labels, data.val.labels])


def solve_with_fit_linear(x, y):
    return km.fit_linear(x, y, LOSS, L2).get_weights()


def solve_with_sklearn(x, y):
    svc = LinearSVC(C=1 / (2 * L2 * len(x)), intercept_scaling=10).fit(x, y)
    return svc.coef_.T, svc.intercept_


def measure_solver(solve, x, y):
    solutions, start = [], time.perf_counter()
    memory = measure_peak_memory(lambda: solutions.append(solve(x, y)))
    seconds = time.perf_counter() - start
    kernel, bias = solutions[0]
    objective = float(LOSS(y, x @ kernel.astype("float32") + bias)) + L2 * np.sum(kernel**2)
    return seconds, float(objective), 1 + memory / (x.nbytes / 1e6)


def make_row(name, x, y):
    (seconds, objective, memory), baseline = (
        measure_solver(solve_with_fit_linear, x, y),
        measure_solver(solve_with_sklearn, x, y),
    )
    return {
        "input": f"{name} {x.shape[0]}x{x.shape[1]}",
        "fit_linear_s": seconds,
        "LinearSVC_s": baseline[0],
        "speedup": baseline[0] / seconds,
        "objective/LinearSVC-1": objective / baseline[1] - 1,
        "memory/data": memory,
        "LinearSVC_memory/data": baseline[2],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    x, y = load_pixels(parser.parse_args().data)
    solve_with_fit_linear(*load_pixels(None))  # warm-up, which includes the imports
    inputs = [
        ("digits", *load_pixels(None)),
        *(("pixels", x[:n], y[:n]) for n in (500, 5000, len(x))),
    ]
    write_results("linear_solver", [make_row(*each) for each in inputs])
