"""Directories and models of format 3 open, predict the same values, and resume.

`stored/format3.tar.xz` was written by version 0.3.0 from synthetic data. It holds a finished and
an interrupted directory for each command. `expected.json` has the commands and their results.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from support import assert_close, assert_same_rows, read_csv_rows, unpack_stored_outputs

import keras_mcvsvm as km
from keras_mcvsvm import cli


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return unpack_stored_outputs(3, tmp_path, monkeypatch)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def resume_command(name, expected):
    assert cli.main([*expected[name]["command"].split(), "--out", f"interrupted_{name}"]) == 0


@pytest.mark.parametrize("name", ["run", "pretrained_run", "fine_tuned_run", "search"])
def test_finished_directory_predicts_the_stored_values(name, expected):
    rows = km.predict(f"finished_{name}", ["photos/bee"])
    assert_same_rows(rows, expected[name]["predictions"], 2e-3)


def test_onnx_file_predicts_the_stored_values(expected):
    rows = km.predict("finished_pretrained_run/model.onnx", ["photos/bee"])
    assert_same_rows(rows, expected["pretrained_run"]["predictions"], 2e-3)


def test_saved_model_predicts_the_stored_values(expected):
    import tensorflow as tf

    rows = expected["run"]["predictions"]
    serve = tf.saved_model.load("finished_run/saved_model").signatures["serving_bytes"]
    outputs = serve(image_bytes=[Path(row["file"]).read_bytes() for row in rows])
    probabilities = [row["probability"] for row in rows]
    assert_close(outputs["probabilities"].numpy().max(axis=1), probabilities, 0.05)


def test_finished_run_evaluates_to_the_stored_metrics(expected):
    actual = km.evaluate("finished_pretrained_run", "photos")
    stored = read_metrics("finished_pretrained_run/evaluation-1")
    assert Path(actual["out"]).name == "evaluation-2"
    for key in ("accuracy", "trained_on", "accuracy_on_new", "unknown_share"):
        assert actual[key] == stored[key]


@pytest.mark.parametrize("name", ["run", "fine_tuned_run", "search"])
def test_interrupted_directory_resumes_to_the_uninterrupted_result(no_artifacts, name, expected):
    resume_command(name, expected)
    actual, stored = read_metrics(f"interrupted_{name}"), read_metrics(f"finished_{name}")
    assert_close(np.array(actual["history"]["loss"]), stored["history"]["loss"], 1e-3)
    assert actual["test_accuracy"] == stored["test_accuracy"]
    assert actual.get("chosen", {}).get("fine_tuned", False) == (name == "fine_tuned_run")
    rows = km.predict(f"interrupted_{name}", ["photos/bee"])
    assert_same_rows(rows, expected[name]["predictions"], 2e-2)


def test_interrupted_comparison_resumes_without_new_runs(expected, capsys):
    resume_command("comparison", expected)
    assert "66 training, 6 validation and 18 test images" in capsys.readouterr().err
    actual, stored = (
        read_csv_rows(f"{s}_comparison/results.csv") for s in ("interrupted", "finished")
    )
    for row, stored_row in zip(actual, stored, strict=True):
        assert row | {"seconds": 0} == stored_row | {"seconds": 0}
    assert len(list(Path("interrupted_comparison/cells").iterdir())) == 4


@pytest.mark.parametrize("name", ["user_model", "user_model_function"])
def test_compiled_model_predicts_and_continues_training(name, expected):
    model, arrays = keras.saving.load_model(f"{name}.keras"), np.load("features.npz")
    assert_close(model.predict(arrays["x"][:4], verbose=0), expected[name]["outputs"], 1e-4)
    history = model.fit(**arrays, batch_size=16, epochs=2, shuffle=False, verbose=0).history
    for metric, values in expected[name]["history"].items():
        assert_close(np.array(history[metric]), values, 1e-3)
