"""Times start-up, loading, prediction and export against an equivalent plain Keras script.

TF_ENABLE_ONEDNN_OPTS=1 python examples/benchmarks/interfaces.py

Each figure is the median of several rounds, in which the two are interleaved. The time of a trial
is the mean of two, from one search.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import keras
import numpy as np
import plain_keras
import tensorflow as tf
from harness import time_interleaved, write_results
from image_directories import write_images

import keras_mcvsvm as km

CLI, BASELINE = ["-m", "keras_mcvsvm"], [plain_keras.__file__]
ONE_STEP = ["--epochs", 1, "--steps-per-epoch", 1, "--batch-size", plain_keras.TRAINING_BATCH_SIZE]
IMPORT = "import time, keras; t = time.time(); import keras_mcvsvm; print(time.time() - t)"


def time_output_lines(arguments, marker=None, count=1, expected_status=0):
    """Runs Python. Returns the seconds to its exit, or to its first `count` lines with `marker`."""
    start, times, lines = time.perf_counter(), [], []
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if marker and marker in line:
                times.append(time.perf_counter() - start)
            if len(times) == count:
                process.kill()
                return times
    if marker or process.returncode != expected_status:
        raise RuntimeError(f"{command} failed:\n{''.join(lines[-20:])}")
    return [time.perf_counter() - start]


def time_process(*arguments, **options):
    return time_output_lines(arguments, **options)[0]


def time_trial(*arguments):
    """Measures from the end of the first trial, which excludes start-up."""
    return float(np.diff(time_output_lines(arguments, "Trial ", count=3)).mean())


def make_row(name, elapsed, baseline=None):
    speedup = baseline and baseline / elapsed
    return {"what": name, "seconds": elapsed, "plain_keras": baseline, "speed_up": speedup}


def time_alternately(name, rounds, *functions):
    times = [[function() for function in functions] for _ in range(rounds)]
    return make_row(name, *map(statistics.median, zip(*times, strict=True)))


def prepare_inputs(root):
    """Writes image directories, a run, and its network under a softmax layer."""
    images = np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype="uint8")
    for count in (1, 200, 10_000):
        write_images(root / f"photos{count}", images[:count], np.arange(count) % 10)
    np.savez(root / "arrays.npz", x_train=images[:500], y_train=np.arange(500) % 10)
    km.train(root / "arrays.npz", root / "run", km.Settings(epochs=1), verbose=False)
    model = keras.saving.load_model(root / "run/model.keras")
    softmax = keras.layers.Dense(model.output_shape[-1], "softmax")
    keras.Model(model.input, softmax(model.layers[-1].input)).save(root / "softmax.keras")
    return images


def benchmark_startup(rounds):
    yield time_alternately("--help", rounds, partial(time_process, *CLI, "--help"))
    yield time_alternately(
        "usage error", rounds, partial(time_process, *CLI, "train", expected_status=2)
    )
    time_import = partial(subprocess.check_output, [sys.executable, "-c", IMPORT])
    yield time_alternately("import after Keras", rounds, lambda: float(time_import()))


def benchmark_training(root, rounds):
    def make_command(command, directory):
        return [*CLI, command, directory, *ONE_STEP, "--out", root / uuid.uuid4().hex]

    for count in (200, 10_000):
        directory = root / f"photos{count}"
        loaders = {
            "ours": partial(km.load_data, directory),
            "plain": lambda directory=directory: list(plain_keras.load_images(directory, 32)),
        }
        milliseconds = time_interleaved(loaders, min_rounds=rounds).values()
        yield make_row(f"scan and decode {count} files", *(value / 1000 for value in milliseconds))
        yield time_alternately(
            f"first step and validation, {count} files",
            rounds,
            lambda directory=directory: time_process(
                *make_command("train", directory), marker="val_loss"
            ),
            partial(time_process, *BASELINE, "train", directory, marker="val_loss"),
        )
    directory = root / "photos200"
    yield time_alternately(
        "a trial of one step",
        1,
        partial(time_trial, *make_command("tune", directory)),
        partial(time_trial, *BASELINE, "tune", directory, 3),
    )


def benchmark_serving(root, images, rounds):
    run, softmax = root / "run", root / "softmax.keras"
    for count in (1, 10_000):
        yield time_alternately(
            f"predict {count} file(s)",
            rounds,
            partial(time_process, *CLI, "predict", run, root / f"photos{count}"),
            partial(time_process, *BASELINE, "predict", softmax, root / f"photos{count}"),
        )
    yield time_alternately(
        "export",
        rounds,
        partial(time_process, *CLI, "export", run),
        partial(time_process, *BASELINE, "export", softmax, root / "softmax"),
    )
    loaded = [tf.saved_model.load(path) for path in (run / "saved_model", root / "softmax")]
    for size in (1, 250):
        batch = tf.constant(images[:size], "float32")
        calls = {index: partial(model.serve, batch) for index, model in enumerate(loaded)}
        milliseconds = time_interleaved(calls, 4).values()
        yield make_row(f"SavedModel, batch of {size}", *(value / 1000 for value in milliseconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        images = prepare_inputs(root)
        training, serving = (
            benchmark_training(root, rounds),
            benchmark_serving(root, images, rounds),
        )
        write_results("interfaces", [*benchmark_startup(rounds), *training, *serving])
