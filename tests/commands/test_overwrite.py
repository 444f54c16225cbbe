"""A finished model survives every failure of the command that replaces it."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from support import make_striped_images, read_csv_rows, run_python, slow, write_photos

import keras_mcvsvm as km
from keras_mcvsvm.runs.manifest import CALIBRATION_FILE, MODEL_FILE, OOD_FILE, RUN, SEARCH
from keras_mcvsvm.runs.output_directory import lock_directory, open_output_directory
from keras_mcvsvm.runs.run import Run
from keras_mcvsvm.runs.staging import get_result_directory

LINEAR = km.Settings(backbone="linear", image_size=8)
OLD_NAMES, NEW_NAMES = ["a", "b", "c"], ["x", "y"]
LOADED_FILES = (RUN.manifest, RUN.marker, MODEL_FILE, CALIBRATION_FILE, OOD_FILE)
pytestmark = pytest.mark.xdist_group("overwrite")


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Photos and a finished directory for an old model (a search) and a new one (a run)."""
    root = tmp_path_factory.mktemp("overwrite")
    km.tuning.tune(write_photos(root / "old_photos", OLD_NAMES), root / "old", LINEAR, trials=1)
    km.evaluate(root / "old", root / "old_photos")
    (root / "old/saved_model/notes.txt").write_text("user file")
    km.train(write_photos(root / "new_photos", NEW_NAMES), root / "new", LINEAR)
    return root


@pytest.fixture
def run(templates, tmp_path):
    return shutil.copytree(templates / "old", tmp_path / "run")


def read_files(directory):
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(f): (directory / f).read_bytes() for f in files if not str(f).startswith(".")}


def predict_class_name(run, templates):
    """Returns the class of an image that is class 0 for both models."""
    return next(km.predict(run, templates / "old_photos/a/000.png"))["class_name"]


class InjectedFailure(BaseException):
    pass


def inject_failure(patch, call_index):
    """Makes the mutating file operation `call_index` and all later ones fail, as after SIGKILL."""
    calls = itertools.count()

    def wrap_operation(function):
        def call_or_fail(*args, **kwargs):
            if next(calls) >= call_index:
                raise InjectedFailure
            return function(*args, **kwargs)

        return call_or_fail

    for name in ("replace", "rename", "unlink", "rmdir"):
        patch.setattr(os, name, wrap_operation(getattr(os, name)))


def replace_with_copy(run, source):
    manifest = RUN.read(source)
    with open_output_directory(run, RUN, manifest, {}, overwrite=True) as directory:
        for name in sorted(manifest["files"], key=RUN.marker.__eq__):
            if (source / name).is_dir():
                shutil.copytree(source / name, directory.register_file(name), dirs_exist_ok=True)
            elif (source / name).exists():
                shutil.copyfile(source / name, directory.register_file(name))


def test_failure_at_every_file_operation_leaves_a_complete_model(templates, tmp_path):
    models = {(templates / name / "model.keras").read_bytes() for name in ("old", "new")}
    old_files, new_files = read_files(templates / "old"), read_files(templates / "new")
    predicted_names, loaded_runs = [], {}
    for call_index in itertools.count():
        run = shutil.copytree(templates / "old", tmp_path / str(call_index))
        with pytest.MonkeyPatch.context() as patch:
            inject_failure(patch, call_index)
            try:
                replace_with_copy(run, templates / "new")
                break
            except InjectedFailure:
                pass
        assert (run / "model.keras").read_bytes() in models
        # Loading is slow, so it is done once for each distinct state of the files that it reads.
        result_directory = get_result_directory(run)
        files = [result_directory / name for name in LOADED_FILES]
        state = (result_directory == run, *(f.exists() and f.read_bytes() for f in files))
        if state not in loaded_runs:
            loaded_runs[state] = Run.load(run)
        loaded = loaded_runs[state]
        assert loaded.classifier.model.output_shape[1] == len(loaded.class_names)
        predicted_names.append(loaded.class_names[0])
        with lock_directory(run):  # The next command completes an interrupted commit.
            actual = read_files(run)
        if predicted_names[-1] == "a":
            assert actual == old_files
        else:
            assert all(actual[name] == new_files[name] for name in new_files.keys() - {"run.json"})
            assert actual["saved_model/notes.txt"] and not SEARCH.exists_in(run)
            assert not (run / "evaluation-1").exists()
        shutil.rmtree(run)
    assert [name for name, _ in itertools.groupby(predicted_names)] == ["a", "x"]


@pytest.mark.parametrize("command", [km.train, km.tuning.tune])
def test_failure_at_every_training_step_keeps_the_old_model(
    no_tracing, command, run, templates, no_rendering, monkeypatch
):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    options = {"overwrite": True} | ({} if command is km.train else {"trials": 1})
    before = read_files(run)
    for step in (
        "keras_mcvsvm.training.trainer.Trainer.fit",
        "keras.Model.save",
        "numpy.savez",
        "keras_mcvsvm.evaluation.report.Report.write",
        "keras_mcvsvm.commands.artifacts.export_run_saved_model",
    ):
        with monkeypatch.context() as patch, pytest.raises(Exception, match="No space left"):
            patch.setattr(step, raise_disk_full)
            command(templates / "new_photos", run, LINEAR, **options)
        assert read_files(run) == before and predict_class_name(run, templates) == "a"
    metrics = command(templates / "new_photos", run, LINEAR, **options)
    assert predict_class_name(run, templates) == "x" and not list(run.glob(".*/"))
    assert (run / "trials.csv").exists() == (command is not km.train)
    assert not (run / "saved_model/saved_model.pb").exists()

    superseded = json.loads((run / "superseded-1-evaluation-1/metrics.json").read_text())
    assert not (run / "evaluation-1").exists()
    current = km.evaluate(run, templates / "new_photos")
    assert superseded["model_sha256"] != current["model_sha256"] == metrics["model_sha256"]


@slow
def test_killed_overwrite_keeps_the_old_model_and_resumes(no_artifacts, run, templates):
    settings = LINEAR.replace(optimizer="adam", epochs=2, learning_rate=0.1)
    script = f"""
import os, sys, keras, keras_mcvsvm as km
from keras_mcvsvm import Settings
kill = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(os.getpid(), 9))
km.train(sys.argv[1], sys.argv[2], {settings!r}, callbacks=[kill], overwrite=True)
"""
    result = run_python("-c", script, templates / "new_photos", run, check=False)
    assert result.returncode == -signal.SIGKILL
    assert read_files(run) == read_files(templates / "old")
    epochs = []
    recorder = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: epochs.append(i))
    km.train(templates / "new_photos", run, settings, overwrite=True, callbacks=[recorder])
    assert epochs == [1] and predict_class_name(run, templates) == "x"


def test_failed_export_leaves_a_finished_run(templates, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow.saved_model.load", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError, match=r"(?s)export failed: division.*keras-mcvsvm export"):
        km.train(templates / "new_photos", tmp_path, LINEAR)
    assert json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"] == 1
    assert (tmp_path / "report.html").exists() and predict_class_name(tmp_path, templates) == "x"


def test_output_in_a_class_directory_keeps_the_class(no_artifacts, no_rendering, tmp_path):
    photos = write_photos(tmp_path)
    before = km.load_data(photos).fingerprint
    for _ in range(2):
        km.train(photos, photos / "a", LINEAR, overwrite=True)
        assert len(read_csv_rows(photos / "a/splits.csv")) == 30
    km.evaluate(photos / "a", photos, photos / "b", overwrite=True)
    assert km.load_data(photos).fingerprint == before


def test_tilde_is_the_home_directory(no_artifacts, no_rendering, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    km.train(make_striped_images(), "~/run", LINEAR)
    np.savez(tmp_path / "home/data.npz", **dict(zip("xy", make_striped_images(), strict=True)))
    km.evaluate("~/run", "~/data.npz", "~/evaluation")
    directories = {path.parent.name for path in Path("home").glob("*/metrics.json")}
    assert directories == {"run", "evaluation"}
    assert km.Settings(weights="~/w.h5").weights == str(tmp_path / "home/w.h5")
    assert not Path("~").exists()
