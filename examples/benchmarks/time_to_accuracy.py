"""Compares `train` with a standard Keras recipe that runs five times as long, on any backend.

TF_ENABLE_ONEDNN_OPTS=1 python examples/benchmarks/time_to_accuracy.py cifar10.npz

Our times are for the whole process. The baseline's time covers its training steps alone.
The variable gives it the faster CPU kernels that `train` enables for itself.
"""

import argparse
import json
import platform
import tempfile
import time
from pathlib import Path

import keras
from harness import evaluate_accuracy, get_or_compute, run_command, write_results

import keras_mcvsvm as km
from keras_mcvsvm.data.batches import TrainingBatches
from keras_mcvsvm.training.devices import select_devices

BATCH_SIZE = 128
BASELINE_TIME_FACTOR = 5


def make_row(recipe, seconds, val_accuracy, test_accuracy):
    accuracies = {"val_accuracy": val_accuracy, "test_accuracy": test_accuracy}
    return {"recipe": recipe, "seconds": seconds, **accuracies}


def time_train_command(path, loss, options):
    with tempfile.TemporaryDirectory() as run:
        recipe = ["--backbone", "quicknet", "--flip", "--loss", loss]
        seconds, _ = run_command("train", path, *recipe, "--out", run, *options)
        metrics = json.loads(Path(run, "metrics.json").read_text())
    return make_row(f"ours, {loss}", seconds, metrics["val_accuracy"], metrics["test_accuracy"])


def build_baseline(data, steps, devices):
    """ResNet-18 with Adam, cosine decay and cross-entropy, in the precision that `train` uses."""
    keras.utils.set_random_seed(0)
    with devices.scope():
        model = km.applications.ResNet18(
            input_shape=data.image_shape, classes=len(data.class_names)
        )
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps))
        model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=devices.jit)
    return model


def time_fit(model, data, steps):
    batches = TrainingBatches(data.train, BATCH_SIZE, 1, range(steps), seed=0, flip=True, shift=4)
    start = time.perf_counter()
    model.fit(batches.to_fit_input(), shuffle=False, verbose=0)
    return time.perf_counter() - start


def train_baseline(data, seconds, devices):
    probe, steps = build_baseline(data, 1000, devices), 2
    time_fit(probe, data, steps)  # compiles
    while (elapsed := time_fit(probe, data, steps)) < 10:
        steps *= 3
    steps = round(seconds * steps / elapsed)
    model = build_baseline(data, steps, devices)
    seconds = time_fit(model, data, steps)
    accuracies = [evaluate_accuracy(model, split) for split in (data.val, data.test)]
    return make_row(f"stock, {steps} steps", seconds, *accuracies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `train`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", default="runs/time_to_accuracy", help="the result cache")
    args, options = parser.parse_known_args()
    dataset = km.load_data(args.data)
    key = [platform.node(), km.__version__, keras.backend.backend(), options]

    def get_row(name, function, *arguments):
        return get_or_compute(
            args.work, [dataset.fingerprint, *key, name], lambda: function(*arguments)
        )

    rows = [
        get_row(loss, time_train_command, args.data, loss, options)
        for loss in ("mcvsvm", "crossentropy")
    ]
    devices = select_devices("single")  # only now, so that a GPU's memory was free for `train`
    rows.append(
        get_row(
            "stock", train_baseline, dataset, BASELINE_TIME_FACTOR * rows[0]["seconds"], devices
        )
    )
    write_results("time_to_accuracy", [{**result, "devices": str(devices)} for result in rows])
