import gc
import os
import socket
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
_cache = tempfile.TemporaryDirectory()
os.environ["KERAS_MCVSVM_CACHE"] = _cache.name
os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # On JAX, compilation dominates the runtime.
# Idle BLAS and OpenMP threads busy-wait, which starves the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from keras_mcvsvm.training.memory import release_custom_gradients  # noqa: E402

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure():
    """Runs TensorFlow's eager kernels directly. Tests in subprocesses keep its default.

    By default each is wrapped in a function, which is optimized again after every seeding.
    """
    if keras.backend.backend() == "tensorflow":
        from tensorflow.python import pywrap_tfe

        pywrap_tfe.TFE_ContextOptionsSetRunEagerOpAsFunction = lambda *_: None


def pytest_collection_finish():
    """Excludes the imported libraries' objects from garbage collection, as the CLI does."""
    gc.freeze()


def pytest_runtest_logfinish():
    """Frees a test's models and graphs, and excludes what remains from later collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def reset_keras_state():
    keras.utils.set_random_seed(0)
    with release_custom_gradients():
        yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def use_full_matmul_precision(request):
    """On a GPU, JAX's default precision exceeds the tolerances. Only `gpu` tests keep it."""
    if keras.backend.backend() != "jax" or request.node.get_closest_marker("gpu"):
        yield
        return
    import jax

    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def block_network(request, monkeypatch):
    if request.node.get_closest_marker("download"):
        return
    getaddrinfo = socket.getaddrinfo

    def resolve_local_host(host, *args, **kwargs):
        if host not in ("localhost", "127.0.0.1"):
            pytest.fail(f"A test without the `download` mark tried to resolve {host}.")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_local_host)


@pytest.fixture
def small_dinov2(monkeypatch):
    """Replaces the pretrained DINOv2 with a narrow one that has seeded random weights."""
    from keras_mcvsvm.applications import dinov2, hub

    def assign_random_weights(model, _):
        rng = np.random.default_rng(0)
        for weight in model.trainable_weights:
            if len(weight.shape) > 1:
                weight.assign(rng.normal(0, 0.05, weight.shape))

    monkeypatch.setattr(dinov2, "_WIDTH", 12)
    monkeypatch.setattr(dinov2, "_HEADS", 2)
    monkeypatch.setattr(dinov2, "_BLOCKS", 7)
    monkeypatch.setattr(dinov2, "_assign_weights", assign_random_weights)
    monkeypatch.setattr(hub.PretrainedWeights, "read", lambda *_: {})


@pytest.fixture
def shallow_quicknet(monkeypatch):
    """Keeps one of QuickNet's three stages, which has every layer type and is faster to trace."""
    monkeypatch.setattr("keras_mcvsvm.applications.quicknet._FILTERS", (72,))


@pytest.fixture
def no_tracing(monkeypatch):
    """Runs Keras' steps eagerly. For a few steps, that is faster than tracing them."""
    monkeypatch.setattr(keras.Model, "run_eagerly", property(lambda _: True, lambda *_: None))


@pytest.fixture
def no_export(monkeypatch):
    """Skips a run's SavedModel, which takes longer than training a small model."""
    monkeypatch.setattr("keras_mcvsvm.commands.artifacts.export_run_saved_model", lambda *_: None)


@pytest.fixture
def no_rendering(no_export, monkeypatch):
    """Skips the export and Matplotlib's rendering, which take most of a small run's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: path.touch())


@pytest.fixture
def no_artifacts(no_export, monkeypatch):
    """Also skips the plots, `report.html` and `predictions.csv`."""
    monkeypatch.setattr("keras_mcvsvm.commands.artifacts.write_run_report", lambda *_: None)
