"""Hardware that the test machine lacks: an unusable NVIDIA GPU, and Apple's MPS."""

import logging
import shutil

import keras
import pytest
from support import BACKEND, assert_close, make_blobs

import keras_mcvsvm as km
from keras_mcvsvm.ops import backend
from keras_mcvsvm.training import devices

needs_torch = pytest.mark.skipif(BACKEND != "torch", reason="needs torch")


@pytest.mark.parametrize(
    ("has_driver", "visible_devices", "expects_warning"),
    [
        pytest.param(True, "0", True, marks=pytest.mark.backend),
        (True, "", False),
        (True, "-1", False),
        (False, "0", False),
    ],
)
def test_unused_nvidia_gpu_logs_warning(
    has_driver, visible_devices, expects_warning, monkeypatch, caplog
):
    if devices.select_devices().on_gpu:
        pytest.skip("needs a machine without a usable GPU")
    caplog.clear()
    monkeypatch.setattr(shutil, "which", lambda name: name if has_driver else None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with caplog.at_level(logging.WARNING):
        devices.select_devices()
    assert (f"{BACKEND} uses no GPU" in caplog.text) == expects_warning


@pytest.fixture
def simulated_mps(monkeypatch):
    """Reports MPS as the device, and rejects float64 tensors as MPS does."""
    import torch

    class RejectFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                raise TypeError("MPS does not support float64")
            return result

    for module in (backend, devices):
        monkeypatch.setattr(module, "get_torch_device_type", lambda: "mps", raising=False)
    with RejectFloat64():
        yield


@needs_torch
@pytest.mark.backend
def test_torch_device_type_follows_keras():
    with keras.device("meta"):
        assert backend.get_torch_device_type() == "meta"


@needs_torch
@pytest.mark.backend
def test_mps_is_reported_by_name(simulated_mps):
    assert str(devices.select_devices()) == "MPS; torch, float32"


@needs_torch
@pytest.mark.backend
def test_linear_solver_avoids_float64_on_mps(request):
    def fit_kernel():
        head = km.fit_linear(*make_blobs(60), loss=km.losses.Crossentropy(), l2=0.1)
        return head.kernel.numpy()

    expected = fit_kernel()
    request.getfixturevalue("simulated_mps")
    assert_close(fit_kernel(), expected, 1e-2)
