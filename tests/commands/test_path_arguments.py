"""Paths with a leading `~`, with glob characters, and with non-ASCII characters."""

import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save
from support import ROOT, assert_close, assert_same_rows, make_blobs

import keras_mcvsvm as km
from keras_mcvsvm.applications import hub
from keras_mcvsvm.cli.arguments import build_parser
from keras_mcvsvm.commands.export import export_run
from keras_mcvsvm.inference import runtime
from keras_mcvsvm.runs.temporary_directory import make_temporary_directory
from keras_mcvsvm.training.tensorboard_logs import open_tensorboard_callbacks

X, Y = make_blobs(8)
PHOTO = ROOT / "tests/stored/photo.png"


def build_classifier():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(3)])


def copy_stored_run(directory):
    return shutil.copytree(ROOT / "tests/stored/run", directory / "run")


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    assert not (tmp_path / "~").exists()


@pytest.fixture
def special_directory(tmp_path, monkeypatch):
    """A directory that TensorFlow mishandles. It is the default temporary directory too."""
    directory = tmp_path / "żubr [2027]"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "train --out ~/x",
        "tune --out=~/x",
        "compare --out ~/x",
        "predict ~/x ~/x",
        "evaluate ~/x data --out ~/x",
        "export ~/x",
    ],
)
def test_parser_expands_tilde(command, home_directory):
    values = keras.tree.flatten(vars(build_parser().parse_args(command.split())))
    assert values.count(home_directory / "x") == command.count("~")


def test_predict_expands_tilde_only_where_it_names_a_user(home_directory):
    run = copy_stored_run(home_directory)
    paths = [shutil.copy(PHOTO, home_directory), shutil.copy(PHOTO, "~1.png")]
    assert list(km.predict("~/run", ["~/photo.png", "~1.png"])) == list(km.predict(run, paths))


def test_export_saved_model_expands_tilde(home_directory):
    km.export_saved_model(build_classifier(), "~/served")
    assert (home_directory / "served/saved_model.pb").is_file()


def test_export_run_expands_tilde(home_directory, monkeypatch):
    monkeypatch.setattr("keras_mcvsvm.export.saved_model.export_classifier", lambda *_: None)
    run = copy_stored_run(home_directory)
    assert export_run(Path("~/run")) == run / "saved_model"


@pytest.mark.parametrize(
    ("name", "options"),
    [("QuickNet", {"width": 0.125, "classes": 2}), ("DINOv2Small", {})],
)
def test_application_weights_expand_tilde(name, options, home_directory, small_dinov2):
    def build_model(weights):
        return getattr(km.applications, name)(weights=weights, input_shape=(14, 14, 3), **options)

    expected = build_model(None)
    expected.save_weights(home_directory / "saved.weights.h5")
    actual = build_model("~/saved.weights.h5")
    assert all(map(np.array_equal, actual.get_weights(), expected.get_weights(), strict=True))


def test_pretrained_weights_path_expands_tilde(home_directory):
    content = save({"weight": np.ones(1)})
    (home_directory / "model.safetensors").write_bytes(content)
    weights = hub.PretrainedWeights("stub/model", "main", hashlib.sha256(content).hexdigest(), 1)
    assert list(weights.read("~/model.safetensors")) == ["weight"]


def test_saved_model_exports_below_glob_characters(special_directory):
    model = build_classifier()
    km.export_saved_model(model, special_directory / "served")
    assert (special_directory / "served").stat().st_mode == special_directory.stat().st_mode
    with contextlib.chdir(special_directory):
        loaded = tf.saved_model.load("served")
    assert_close(loaded.serve(X)["scores"], model(X))


@pytest.mark.parametrize("export_format", ["litert", "onnx"])
def test_single_file_exports_below_glob_characters(export_format, special_directory):
    run = copy_stored_run(special_directory)
    exported = export_run(run, export_format)
    assert_same_rows(km.predict(exported, PHOTO), km.predict(run, PHOTO), 1e-3)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_litert_file_is_not_memory_mapped(tmp_path):
    path = export_run(copy_stored_run(tmp_path), "litert")
    model = runtime.load_exported_model(path)
    assert model.class_names and str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["żubr", "proj [2027]"])
def test_staging_directory_avoids_unusable_temporary_directory(name, tmp_path, monkeypatch):
    for directory in (name, "ProgramData"):
        (tmp_path / directory).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    monkeypatch.setenv("PROGRAMDATA", str(tmp_path / "ProgramData"))
    with make_temporary_directory() as directory:
        assert Path(directory).parent == tmp_path / "ProgramData"
    assert not Path(directory).exists()


def test_tensorboard_logs_reach_output_directory_after_each_epoch(special_directory):
    def read_logged_epochs(split):
        (file,) = (special_directory / "logs" / split).iterdir()
        with contextlib.chdir(file.parent):
            events = list(tf.compat.v1.train.summary_iterator(file.name))
        return [e.step for e in events for value in e.summary.value if value.tag == "epoch_loss"]

    model, snapshots = build_classifier(), []
    model.compile("sgd", km.losses.MCVSVM())
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: snapshots.append(read_logged_epochs("train"))
    )
    with open_tensorboard_callbacks(special_directory / "logs") as callbacks:
        assert callbacks[0].log_dir.isascii()
        model.fit(
            X, Y, validation_data=(X, Y), epochs=2, verbose=0, callbacks=[*callbacks, recorder]
        )
    assert snapshots == [[0], [0, 1]] and read_logged_epochs("validation") == [0, 1]
