"""Selects the devices, the dtype policy and XLA compilation for a run."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_mcvsvm.ops.backend import get_torch_device_type
from keras_mcvsvm.training.settings import PRECISIONS, STRATEGIES
from keras_mcvsvm.validation import check_choice, raise_invalid_argument

_log = logging.getLogger(__name__)
# The minimum NVIDIA compute capability for each half-precision dtype.
_FLOAT16_CAPABILITY, _BFLOAT16_CAPABILITY = 7, 8


@contextlib.contextmanager
def use_precision(policy: str) -> Iterator[None]:
    """Sets the global dtype policy within the block."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def use_float32() -> contextlib.AbstractContextManager[None]:
    """Sets the policy in which models are saved, regardless of the training precision."""
    return use_precision("float32")


@dataclasses.dataclass(frozen=True)
class Devices:
    """The device configuration for training. None of this is saved with a model."""

    names: str
    precision: str = "float32"
    jit: bool = False
    strategy: Any = None
    multi_worker: bool = False
    on_gpu: bool = False

    def __str__(self) -> str:
        description = f"{self.names}; {keras.backend.backend()}, {self.precision}"
        return f"{description}, XLA" if self.jit else description

    @property
    def is_chief(self) -> bool:
        return not self.multi_worker or self.strategy.extended.should_checkpoint

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Applies the strategy and the precision to the models built within the block."""
        distributed = self.strategy.scope() if self.strategy else contextlib.nullcontext()
        with use_precision(self.precision), distributed:
            yield

    def check_batch_size(self, batch_size: int) -> None:
        """Rejects a `batch_size` that leaves a replica empty, if convolutions then fail."""
        replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        if math.ceil(batch_size / replicas) * (replicas - 1) < batch_size:
            return
        import tensorflow as tf

        empty = tf.nn.conv2d(tf.zeros((0, 1, 1, 1)), tf.zeros((1, 1, 1, 2)), 1, "SAME")
        if empty.shape[-1] != 2:
            raise ValueError(
                f"A batch of {batch_size} images leaves one of {replicas} replicas with none, "
                "which oneDNN mishandles. Change the batch size, or set TF_ENABLE_ONEDNN_OPTS=0."
            )

    def check_workers_agree(self, value: Any, message: str) -> None:
        """Waits for all workers, and raises on each unless all passed an equal value."""
        if not self.multi_worker:
            return
        import tensorflow as tf

        digest = tf.constant([zlib.crc32(repr(value).encode())], tf.int64)
        digests = self.strategy.gather(self.strategy.run(lambda: tf.identity(digest)), 0)
        if len(set(digests.numpy())) > 1:
            raise ValueError(message)

    @contextlib.contextmanager
    def propagate_failure(self, message: str) -> Iterator[None]:
        """If the block fails on one worker, the others raise `message` instead of hanging."""
        try:
            yield
        except Exception:
            with contextlib.suppress(ValueError):
                self.check_workers_agree("failed", message)
            raise
        self.check_workers_agree("succeeded", message)


def select_devices(strategy: str = "auto", precision: str = "auto") -> Devices:
    """`"auto"` selects the workers of `TF_CONFIG`, else all GPUs, else the CPU."""
    check_choice("strategy", strategy, STRATEGIES)
    check_choice("precision", precision, PRECISIONS)
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        # A search's chief hides its GPUs, but must resolve the same config as its workers.
        on_gpu = bool(_get_gpu_capabilities() or tf.config.list_physical_devices("GPU"))
        devices = _select_tensorflow_devices(strategy)
    elif strategy not in ("auto", "single") or (strategy == "auto" and _has_cluster()):
        raise_invalid_argument("strategy", f"'single', as {backend} has no tf.distribute", strategy)
    elif backend == "jax":
        import jax

        on_gpu = jax.default_backend() == "gpu"
        devices = Devices(str(jax.devices()[0]), "mixed_bfloat16" if on_gpu else "float32", True)
    else:
        import torch

        device_type = get_torch_device_type()
        on_gpu = device_type == "cuda"  # The defaults for a GPU assume CUDA's throughput.
        has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "GPU" if on_gpu else device_type.upper()
        devices = Devices(name, "mixed_bfloat16" if has_bfloat16 else "float32")
    if not on_gpu:
        _warn_about_unused_gpu(backend)
    precision = devices.precision if precision == "auto" else precision
    return dataclasses.replace(devices, precision=precision, on_gpu=on_gpu)


def _warn_about_unused_gpu(backend: str) -> None:
    """Replaces TensorFlow's "Cannot dlopen some GPU libraries", which the CLI's log level hides."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    advice = (
        'Its CUDA libraries may be missing: run `pip install ".[gpu]"` in the clone, on Linux or '
        "WSL2 only. --debug shows TensorFlow's own log."
        if backend == "tensorflow"
        else "Check that its build supports CUDA."
    )
    _log.warning("An NVIDIA driver is installed, but %s uses no GPU. %s", backend, advice)


def _has_cluster() -> bool:
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    return sum(map(len, cluster.values())) > 1


def _get_gpu_capabilities() -> list[int]:
    """Returns the major compute capability of each GPU that TensorFlow may use."""
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [gpu.get("compute_capability", (0, 0))[0] for gpu in details]


@functools.cache  # The collective operations of two strategies in one process would collide.
def _select_tensorflow_devices(choice: str) -> Devices:
    import tensorflow as tf

    from keras_mcvsvm import distribute

    gpus = _get_gpu_capabilities()
    precision = _select_precision(gpus)
    if choice == "auto" and _has_cluster():
        choice = "multi_worker"
    elif choice == "auto":
        choice = "mirrored" if len(gpus) > 1 else "single"
    if choice == "single":  # XLA is faster on a GPU, and much slower for CPU convolutions.
        return Devices("GPU:0" if gpus else "CPU", precision, jit=bool(gpus))
    if choice == "mirrored":
        logical = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        names = [device.name for device in logical]
        strategy = distribute.MirroredStrategy(names)
        return Devices(f"{', '.join(names)}, mirrored", precision, strategy=strategy)
    if not _has_cluster():
        raise ValueError("Expected two or more workers in TF_CONFIG for strategy='multi_worker'.")
    strategy = distribute.MultiWorkerMirroredStrategy()
    description = f"{strategy.num_replicas_in_sync} replicas on the workers of TF_CONFIG"
    return Devices(description, precision, strategy=strategy, multi_worker=True)


def _select_precision(gpu_capabilities: list[int]) -> str:
    """Returns a mixed-precision policy if the hardware supports one."""
    if not gpu_capabilities:
        return "mixed_bfloat16" if "avx512_bf16" in _read_cpu_info() else "float32"
    if min(gpu_capabilities) >= _BFLOAT16_CAPABILITY:
        return "mixed_bfloat16"
    return "mixed_float16" if min(gpu_capabilities) >= _FLOAT16_CAPABILITY else "float32"


def _read_cpu_info() -> str:
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.exists() else ""
