"""A worker's connection to its chief, with `http_proxy` set to a stub on 127.0.0.1."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from support import make_striped_images, resolve_test_config

import keras_mcvsvm as km
from keras_mcvsvm.search import parallel, tuner
from keras_mcvsvm.search.trials import TrialStore
from keras_mcvsvm.training.devices import Devices


@pytest.fixture
def chief_address(monkeypatch):
    """Makes this process a worker, behind a proxy that never answers."""
    chief = grpc.server(ThreadPoolExecutor(1))
    port = chief.add_insecure_port("127.0.0.1:0")
    chief.start()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
        monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(port))
        monkeypatch.setenv("KERASTUNER_TUNER_ID", "tuner0")
        yield f"127.0.0.1:{port}"
    chief.stop(None)


def connect_to_chief(address):
    with grpc.insecure_channel(address) as channel:
        grpc.channel_ready_future(channel).result(timeout=15)


def test_hypermodel_worker_bypasses_proxy(chief_address):
    km.tuning.MCVSVMHyperModel("quicknet", (8, 8, 3), 3)
    connect_to_chief(chief_address)


def test_tune_worker_bypasses_proxy(chief_address, tmp_path, monkeypatch):
    class ConnectingTuner:
        """Replaces KerasTuner's client, which would block for an hour on failure."""

        def __init__(self, *args, **kwargs):
            connect_to_chief(chief_address)

    monkeypatch.setattr(tuner, "_Tuner", ConnectingTuner)
    monkeypatch.setattr(parallel, "run_search_role", lambda *_: None)
    data = km.load_data(make_striped_images())
    trainer = SimpleNamespace(devices=Devices("CPU"), data=data)
    config = resolve_test_config(km.Settings(), data)
    tuner.run_trials(config, trainer, TrialStore(tmp_path), "random", 1)


@pytest.mark.parametrize("variable", ["no_grpc_proxy", "no_proxy"])
def test_existing_proxy_exemptions_are_kept(variable, chief_address, monkeypatch):
    monkeypatch.delenv("no_grpc_proxy")
    monkeypatch.setenv(variable, "localhost")
    for _ in range(2):
        km.tuning.MCVSVMHyperModel("quicknet", (8, 8, 3), 3)
    assert os.environ["no_grpc_proxy"] == "localhost,127.0.0.1"  # noqa: SIM112
