"""GPU sharing and failure detection for the processes of a parallel search.

KerasTuner's chief would wait indefinitely for a worker that died in a trial, and its workers for
an hour for a dead chief. So every process rewrites a heartbeat file, which the others poll.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import keras_tuner

from keras_mcvsvm.runs.file_io import compute_content_key, retry_on_permission_error
from keras_mcvsvm.runs.manifest import SEARCH
from keras_mcvsvm.runs.output_directory import get_working_directory

_log = logging.getLogger(__name__)
_HEARTBEAT_INTERVAL = 0.2
HEARTBEAT_TIMEOUT = 120  # The seconds without a heartbeat after which a process counts as dead.
FIRST_WORKER_TIMEOUT = 30 * 60
_CHIEF = "chief"


def _get_role() -> str | None:
    is_parallel = "KERASTUNER_ORACLE_IP" in os.environ
    return os.environ.get("KERASTUNER_TUNER_ID", "") if is_parallel else None


def is_chief() -> bool:
    return _CHIEF in (_get_role() or "")


def is_worker() -> bool:
    return _get_role() is not None and not is_chief()


def configure_gpu_memory() -> None:
    """In a parallel search, enables GPU memory growth on a worker, and hides the chief's GPUs."""
    if _get_role() is None:
        return
    if keras.backend.backend() == "jax":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if keras.backend.backend() != "tensorflow":
        return
    import tensorflow as tf

    # These calls raise if the program has already initialised or partitioned its GPUs.
    with contextlib.suppress(RuntimeError, ValueError):
        if is_chief():
            tf.config.set_visible_devices([], "GPU")
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def exempt_chief_from_proxy() -> None:
    """Adds the chief's host to `no_grpc_proxy`. Call it before the tuner opens its channel.

    gRPC routes even 127.0.0.1 through `http_proxy`, and a worker would then wait for an hour.
    """
    if not is_worker():
        return
    # gRPC reads `no_proxy` only if `no_grpc_proxy` is unset, so its entries are carried over.
    hosts = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")  # noqa: SIM112
    hosts.append(os.environ["KERASTUNER_ORACLE_IP"].strip("[]"))
    os.environ["no_grpc_proxy"] = ",".join(dict.fromkeys(filter(None, hosts)))  # noqa: SIM112


def wait_for_chief(out: Path, identity: dict[str, Any]) -> Path:
    """Returns the directory in which the chief has started the search."""
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT
    while True:
        directory = get_working_directory(out)
        has_heartbeat = Heartbeat(directory / "trials", _CHIEF).file.exists()
        has_started = has_heartbeat and SEARCH.exists_in(directory)
        if has_started and not SEARCH.find_differences(directory, identity):
            return directory
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"No chief has started this search in {out}. The chief and its workers need the "
                "same command, and that directory on a shared file system."
            )
        time.sleep(_HEARTBEAT_INTERVAL)


class Heartbeat:
    """The heartbeat file of one process, which that process writes and the others poll."""

    def __init__(self, trials: Path, role: str) -> None:
        self.file = trials / ".alive" / compute_content_key(role, 12)
        self._last_beat, self._last_beat_time = self._read_beat(), time.monotonic()

    def _read_beat(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return retry_on_permission_error(self.file.read_bytes)
        return None

    def has_new_beat(self) -> bool:
        """Whether the file has changed since the last call. Clock skew does not affect it."""
        beat = self._read_beat()
        if not beat or beat == self._last_beat:
            return False
        self._last_beat, self._last_beat_time = beat, time.monotonic()
        return True

    def has_stopped(self) -> bool:
        """Whether the process has exited, or has timed out."""
        return not self.file.exists() or time.monotonic() - self._last_beat_time > HEARTBEAT_TIMEOUT

    @contextlib.contextmanager
    def send_beats(self) -> Iterator[None]:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.touch()
        stop_event = threading.Event()

        def write_beats() -> None:
            while not stop_event.wait(_HEARTBEAT_INTERVAL):
                self.file.write_text(str(time.monotonic_ns()))

        thread = threading.Thread(target=write_beats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            retry_on_permission_error(lambda: self.file.unlink(missing_ok=True))


def require_chief(trials: Path) -> None:
    """On a worker, waits for the next heartbeat, so that no request goes to a dead chief."""
    if not is_worker():
        return
    chief = Heartbeat(trials, _CHIEF)
    while not chief.has_new_beat():
        if chief.has_stopped():
            raise RuntimeError("The chief of this search has stopped, so this worker stops too.")
        time.sleep(_HEARTBEAT_INTERVAL / 4)


def run_search_role(search: Callable[[], None], oracle: keras_tuner.Oracle, trials: Path) -> None:
    """Runs this process's part of a search, which is all of it unless there is a chief."""
    role = _get_role()
    if role is None:
        search()
        return
    with Heartbeat(trials, _CHIEF if is_chief() else role).send_beats():
        if is_chief():
            _run_chief(search, oracle, trials)
        else:
            search()


def _run_chief(search: Callable[[], None], oracle: keras_tuner.Oracle, trials: Path) -> None:
    """Runs KerasTuner's server, and ends the trials of dead workers."""
    errors: list[Exception] = []

    def run_server() -> None:
        try:
            search()
        except Exception as error:
            errors.append(error)

    server = threading.Thread(target=run_server, daemon=True)
    server.start()
    workers: dict[str, Heartbeat] = {}
    deadline = time.monotonic() + FIRST_WORKER_TIMEOUT
    while server.is_alive():
        server.join(_HEARTBEAT_INTERVAL)
        for role in list(oracle.tuner_ids):
            deadline = time.monotonic() + HEARTBEAT_TIMEOUT
            heartbeat = workers.setdefault(role, Heartbeat(trials, role))
            if not heartbeat.has_new_beat() and heartbeat.has_stopped():
                _remove_worker(oracle, role)
                del workers[role]
        if time.monotonic() > deadline:
            raise RuntimeError(
                "The search has no worker. See the workers' output for the cause. Repeat the "
                "commands to resume from the last checkpoints."
            )
    if errors:
        raise errors[0]


@keras_tuner.synchronized
def _remove_worker(oracle: keras_tuner.Oracle, role: str) -> None:
    oracle.tuner_ids.discard(role)
    if trial := oracle.ongoing_trials.get(role):
        _log.warning("Worker %s stopped in trial %d, which is excluded", role, int(trial.trial_id))
        oracle.update_trial(trial.trial_id, {oracle.objective.name: 0.0})
        trial.status = "COMPLETED"
        oracle.end_trial(trial)
