"""Windows raises PermissionError while another process has a file open. These tests inject it."""

import time
from pathlib import Path

import pytest

from keras_mcvsvm.runs.file_io import read_json, write_json
from keras_mcvsvm.search.parallel import Heartbeat
from keras_mcvsvm.search.trials import Trial, TrialStore


def inject_permission_errors(monkeypatch, method_name, error_count):
    method, remaining = getattr(Path, method_name), iter(range(error_count))

    def call_or_raise(*args, **kwargs):
        if next(remaining, None) is not None:
            raise PermissionError("The file is being used by another process")
        return method(*args, **kwargs)

    monkeypatch.setattr(Path, method_name, call_or_raise)
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.mark.parametrize("method_name", ["replace", "read_bytes"])
def test_trial_record_survives_transient_sharing_violation(method_name, tmp_path, monkeypatch):
    trials, finished = TrialStore(tmp_path), Trial(0, {"l2": 1}, [0.5])
    trials.open_trial(0, finished.values)
    inject_permission_errors(monkeypatch, method_name, 3)
    trials.save_trial(finished)
    assert trials.list_trials() == [finished]


@pytest.mark.parametrize("method_name", ["unlink", "read_bytes"])
def test_heartbeat_survives_transient_sharing_violation(method_name, tmp_path, monkeypatch):
    inject_permission_errors(monkeypatch, method_name, 3)
    heartbeat = Heartbeat(tmp_path, "chief")
    with heartbeat.send_beats():
        pass
    assert heartbeat.has_stopped()


def test_persistent_permission_error_is_raised_and_keeps_old_file(tmp_path, monkeypatch):
    write_json(tmp_path / "trial.json", "old")
    inject_permission_errors(monkeypatch, "replace", 1000)
    with pytest.raises(PermissionError):
        write_json(tmp_path / "trial.json", "new")
    assert [read_json(file) for file in tmp_path.iterdir()] == ["old"]
