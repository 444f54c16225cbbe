"""Checks for a machine with a GPU, on any backend: `pytest -m gpu`.

Tests that need no GPU also run on the CPU, so that they stay up to date.
"""

import keras
import numpy as np
import pytest
import reference
from support import BACKEND, assert_close, make_random_batch

import keras_mcvsvm as km


def has_gpu():
    framework = __import__(BACKEND)
    if BACKEND == "tensorflow":
        return bool(framework.config.list_physical_devices("GPU"))
    if BACKEND == "jax":
        return framework.default_backend() == "gpu"
    return framework.cuda.is_available()


pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("jit", [False, True])
def test_energy_matches_reference(jit):
    labels, scores = make_random_batch(256, 100)
    model = keras.Sequential([keras.Input((100,)), keras.layers.Identity()])
    loss = km.losses.MCVSVM(penalty=2, positive_weight=1)
    model.compile("sgd", loss, jit_compile=jit and BACKEND != "torch")
    expected = reference.compute_energy(scores, labels, np.eye(100), 0, penalty=2, unbiased=True)
    assert_close(model.test_on_batch(scores, labels), expected, 1e-3)  # TF32 rounds products.


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
def test_default_run_uses_gpus(tmp_path):
    metrics = km.train(None, tmp_path, verbose=False)
    assert any(word in metrics["devices"].lower() for word in ("gpu", "cuda"))
    assert metrics["test_accuracy"] >= 0.98
    assert keras.saving.load_model(tmp_path / "model.keras").layers[-2].compute_dtype == "float32"
