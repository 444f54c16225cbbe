"""The parts of a parallel search that need no second process."""

import keras_tuner
import pytest
import tensorflow as tf

from keras_mcvsvm.search import parallel


def set_role(role, monkeypatch):
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
    monkeypatch.setenv("KERASTUNER_TUNER_ID", role)


@pytest.mark.parametrize(
    ("role", "visible", "growing"), [(None, "ab", ""), ("chief", "", ""), ("tuner0", "ab", "ab")]
)
def test_workers_enable_memory_growth_and_chief_hides_gpus(role, visible, growing, monkeypatch):
    state = {"visible": ["a", "b"], "growing": []}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: state["visible"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda v, _: state.update(visible=v))
    record = state["growing"].append
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda g, on: on and record(g))
    if role:
        set_role(role, monkeypatch)
    parallel.configure_gpu_memory()
    assert state == {"visible": list(visible), "growing": list(growing)}


def test_worker_raises_after_chief_exits_or_times_out(tmp_path, monkeypatch):
    set_role("tuner0", monkeypatch)
    chief = parallel.Heartbeat(tmp_path, "chief")
    with chief.send_beats():
        parallel.require_chief(tmp_path)
    with pytest.raises(RuntimeError, match="chief of this search has stopped"):
        parallel.require_chief(tmp_path)

    chief.file.write_text("last heartbeat of a killed chief")
    monkeypatch.setattr(parallel, "HEARTBEAT_TIMEOUT", 0.1)
    with pytest.raises(RuntimeError, match="chief of this search has stopped"):
        parallel.require_chief(tmp_path)


def test_chief_ends_only_the_trial_of_a_dead_worker(tmp_path, monkeypatch):
    space = keras_tuner.HyperParameters()
    space.Float("x", 0, 1)
    oracle = keras_tuner.oracles.RandomSearchOracle("val_accuracy", 5, hyperparameters=space)
    keras_tuner.Tuner(oracle, lambda hp: None, directory=tmp_path)
    oracle.verbose = 0
    set_role("chief", monkeypatch)

    def run_server():
        for role in ("dead", "alive"):
            oracle.create_trial(role)
        while "dead" in oracle.ongoing_trials:
            pass

    with parallel.Heartbeat(tmp_path, "alive").send_beats():
        parallel.run_search_role(run_server, oracle, tmp_path)
    assert list(oracle.ongoing_trials) == list(oracle.tuner_ids) == ["alive"]
    assert oracle.trials["0"].score == 0
