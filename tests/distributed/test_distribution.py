"""Training and searching on several devices, workers and processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support import assert_close, read_csv_rows

from keras_mcvsvm import cli
from keras_mcvsvm.training.devices import Devices

CLUSTER_SCRIPT = str(Path(__file__).with_name("cluster.py"))
REPLICAS_SCRIPT = str(Path(__file__).with_name("replicas.py"))
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TF_ENABLE_ONEDNN_OPTS": "1"}
pytestmark = [pytest.mark.xdist_group("distribution"), pytest.mark.slow]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_cluster(commands):
    unshare = ["unshare", "--net", "--map-root-user"]
    is_isolated = shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode
    result = subprocess.run(
        [*(unshare if is_isolated else []), sys.executable, CLUSTER_SCRIPT, json.dumps(commands)],
        env={**os.environ, **CPU_ENVIRONMENT, "NETWORK_NAMESPACE": "yes" if is_isolated else ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-5000:]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The directory with the outputs of `replicas.py` on two logical devices."""
    directory = tmp_path_factory.mktemp("replicas")
    run_cluster([([REPLICAS_SCRIPT, role, str(directory)], {}) for role in ("mirrored", "stock")])
    return directory


def assert_same_arrays(*paths):
    for actual, expected in zip(*(np.load(path).values() for path in paths), strict=True):
        assert_close(actual, expected)


def assert_same_run(*directories):
    weights = (keras.saving.load_model(path / "model.keras").get_weights() for path in directories)
    for actual, expected in zip(*weights, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ["fit", "stock", "values", "multi_label"])
def test_two_devices_match_one_device(results, case):
    assert_same_arrays(results / f"mirrored-{case}.npz", results / f"single-{case}.npz")


def test_mirrored_run_matches_single_device_run(results):
    assert "CPU:1" in json.loads((results / "mirrored-run/metrics.json").read_text())["devices"]
    assert_same_run(results / "mirrored-run", results / "single-run")


def test_batch_with_empty_replica_is_rejected_unless_supported(results):
    if (results / "empty-shape").read_text() == "(0, 6, 6, 5)":
        assert (results / "empty-shard/metrics.json").exists()
    else:
        assert "leaves one of 2 replicas with none" in (results / "empty-shard-stderr").read_text()
        assert not (results / "empty-shard/checkpoint.npz").exists()


def assert_step_was_skipped(path):
    kernel, loss_scale = np.load(path).values()
    assert not kernel.any() and loss_scale == 2**14


def test_overflow_on_second_replica_skips_the_step(results):
    assert_step_was_skipped(results / "mirrored-overflow.npz")
    # TensorFlow's own strategy confirms that this batch overflows.
    assert not np.isfinite(np.load(results / "stock-overflow.npz")["arr_0"]).all()


def test_mirrored_step_has_two_all_reduces_per_normalization(results):
    # QuickNet's single stage has three normalizations, its last convolution one, and the head one.
    # The other four: two for the loss, one for the scatter metric, and one for the gradients.
    assert int((results / "all-reduces").read_text()) == 2 * 5 + 4


def test_search_runs_on_two_devices(results):
    assert (results / "tuner-status").read_text() == "COMPLETED"
    metrics = json.loads((results / "search/metrics.json").read_text())
    assert "mirrored" in metrics["devices"] and metrics["test_accuracy"] > 0.5


def test_two_workers_match_one_device_and_only_chief_writes(results):
    cluster = {"worker": [f"localhost:{find_free_port()}" for _ in range(2)]}
    commands = []
    for i in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})
        commands.append(([REPLICAS_SCRIPT, f"worker{i}", str(results)], {"TF_CONFIG": config}))
    run_cluster(commands)
    for i in range(2):
        assert_same_arrays(results / f"worker{i}-fit.npz", results / "single-fit.npz")
        assert_step_was_skipped(results / f"worker{i}-overflow.npz")
    assert_same_run(results / "worker0-run", results / "single-run")
    assert not (results / "worker1-run").exists()


def test_failing_worker_notifies_peers_and_raises_original_error():
    sent_values = []

    class DevicesWithHealthyPeer(Devices):
        def check_workers_agree(self, value, message):
            sent_values.append(value)
            if value != sent_values[0]:
                raise ValueError(message)

    devices = DevicesWithHealthyPeer("CPU")
    with devices.propagate_failure("another failed"):
        pass
    with pytest.raises(FileExistsError), devices.propagate_failure("another failed"):
        raise FileExistsError
    assert len(set(sent_values)) == 2


def make_search_environments(*roles):
    oracle = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(find_free_port())}
    return {role: {**oracle, "KERASTUNER_TUNER_ID": role} for role in roles}


def test_search_runs_with_chief_and_two_workers(tmp_path):
    command = ["-m", "keras_mcvsvm", "tune", "--out", str(tmp_path), "--backbone", "linear"]
    command += ["--optimizer", "adam", "--epochs", "3", "--trials", "6"]
    environments = make_search_environments("chief", "tuner0", "tuner1")
    run_cluster([(command, environment) for environment in environments.values()])
    trials = read_csv_rows(tmp_path / "trials.csv")
    assert len(trials) >= 4 and {trial["status"] for trial in trials} == {"completed"}
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert_close(metrics["val_accuracy"], max(float(t["val_accuracy"]) for t in trials), 0.01)


CRASHING_WORKER = """
import os, sys
from keras_mcvsvm import cli
from keras_mcvsvm.training import fit_loop
fit_loop.fit_model = lambda *_: os._exit(0)
cli.main(sys.argv[1:])
"""
SHORT_TIMEOUT_CHIEF = """
import sys
from keras_mcvsvm import cli
from keras_mcvsvm.search import parallel
parallel.HEARTBEAT_TIMEOUT = 5
assert cli.main(sys.argv[1:]) == 1
"""


def test_chief_exits_after_last_worker_crashes_and_search_resumes(no_artifacts, tmp_path):
    command = ["tune", "--out", str(tmp_path), "--backbone", "linear", "--optimizer", "adam"]
    command += ["--epochs", "1", "--trials", "2"]
    environments = make_search_environments("chief", "tuner0")
    scripts = {"chief": SHORT_TIMEOUT_CHIEF, "tuner0": CRASHING_WORKER}
    run_cluster([(["-c", scripts[role], *command], environments[role]) for role in scripts])
    assert not (tmp_path / "metrics.json").exists()
    assert cli.main(command) == 0
    trials = read_csv_rows(tmp_path / "trials.csv")
    assert [trial["status"] for trial in trials] == ["completed"] * 2
