"""Helpers that several test modules share."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_mcvsvm.ops.backend import compile_function, make_value_and_gradient
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config

ROOT = Path(__file__).parent.parent
BACKEND = keras.backend.backend()
needs_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")
slow = pytest.mark.slow
to_numpy = keras.ops.convert_to_numpy


def compile_on_jax(function):
    """JAX compiles each eager operation for each shape, which is slower than compiling it all."""
    return compile_function(function) if BACKEND == "jax" else function


def make_gradient_function(function):
    """Returns a function that computes the gradient of the sum of `function`'s values."""
    return lambda point: make_value_and_gradient(lambda x: keras.ops.sum(function(x)))(point)[1]


def assert_close(actual, expected, tolerance=1e-5):
    """Compares to a tolerance relative to the largest expected entry."""
    expected = np.asarray(expected, "float64")
    scale = np.abs(expected).max()
    np.testing.assert_allclose(to_numpy(actual), expected, 0, tolerance * scale + 1e-10, False)


def make_random_batch(size=24, classes=5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(classes, size=size), rng.normal(size=(size, classes)).astype("float32")


def make_blobs(size=300, width=8, classes=3, seed=0, spread=3.0):
    """Returns features with one Gaussian cluster per class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(size) % classes
    centers = spread * rng.normal(size=(classes, width))
    return (centers[labels] + rng.normal(size=(size, width))).astype("float32"), labels


def run_python(*arguments, env=None, check=True, cwd=None):
    """Runs a new interpreter, and fails the test with its output if it fails."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=600,
    )
    assert result.returncode == 0 or not check, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def make_striped_images(count=60, side=8, classes=3, seed=0):
    """Returns noisy uint8 images in which class k is bright in channel k, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = rng.integers(0, 120, (count, side, side, 3))
    images[np.arange(count), ::2, :, labels] += 120
    return images.astype("uint8"), labels


def write_photos(root, names=("a", "b", "c"), count=30, side=8, seed=0):
    images, labels = make_striped_images(count, side, len(names), seed)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:03}.png")
    return root


def resolve_test_config(settings, data):
    return resolve_config(settings, DatasetInfo.from_dataset(data, settings))


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def build_small_network(side=16, seed=0):
    """Returns an untrained classifier with three feature map sizes, which separates colors."""
    keras.utils.set_random_seed(seed)
    convolutions = [keras.layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (6, 8, 10)]
    top = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(5, "softmax")]
    scaling = keras.layers.Rescaling(1 / 64, -2)
    return keras.Sequential([keras.Input((side, side, 3)), scaling, *convolutions, *top])


def assert_same_rows(rows, expected, tolerance):
    """Compares rows of `predict`: numbers to a tolerance, and all else exactly."""
    for row, expected_row in zip(rows, expected, strict=True):
        floats = {name: value for name, value in expected_row.items() if type(value) is float}
        approximate = {name: pytest.approx(x, tolerance, tolerance) for name, x in floats.items()}
        assert row == expected_row | approximate


def unpack_stored_outputs(format_version, directory, monkeypatch):
    """Unpacks a release's outputs into `directory`, changes to it, and returns `expected.json`."""
    shutil.unpack_archive(ROOT / f"tests/stored/format{format_version}.tar.xz", directory)
    monkeypatch.chdir(directory)
    return json.loads((directory / "expected.json").read_text())
