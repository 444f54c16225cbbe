"""Directories and models of format 2 open, predict the same values, and resume.

`stored/format2.tar.xz` was written by version 0.2.0 from synthetic data. It holds a finished and
an interrupted directory for each command. `expected.json` has the commands and their results.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from support import assert_close, read_csv_rows, unpack_stored_outputs

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.runs.manifest import RUN
from keras_mcvsvm.runs.output_directory import open_output_directory


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return unpack_stored_outputs(2, tmp_path, monkeypatch)


def assert_predicts(run, predictions):
    rows = list(km.predict(run, ["photos/10"]))
    assert all(("unknown" in row) == run.startswith("interrupted") for row in rows)
    assert [row["class_name"] for row in rows] == [row["class_name"] for row in predictions]
    probabilities = np.array([row["probability"] for row in rows])
    assert_close(probabilities, [row["probability"] for row in predictions], 2e-3)


def read_column(path, name):
    return [row[name] for row in read_csv_rows(path)]


@pytest.mark.parametrize("name", ["run", "sgd_run", "search"])
def test_finished_directory_predicts_the_stored_values(name, expected):
    assert_predicts(f"finished_{name}", expected[name]["predictions"])


@pytest.mark.parametrize("name", ["run", "sgd_run", "search"])
def test_interrupted_directory_resumes_to_the_uninterrupted_result(no_artifacts, name, expected):
    assert cli.main([*expected[name]["command"].split(), "--out", f"interrupted_{name}"]) == 0
    resumed, stored = (
        json.loads(Path(f"{state}_{name}/metrics.json").read_text())
        for state in ("interrupted", "finished")
    )
    assert_close(np.array(resumed["history"]["loss"]), stored["history"]["loss"], 1e-3)
    assert_predicts(f"interrupted_{name}", expected[name]["predictions"])


def test_interrupted_comparison_resumes_to_the_uninterrupted_table(expected):
    command = expected["comparison"]["command"].split()
    assert cli.main([*command, "--out", "interrupted_comparison"]) == 0
    for name in ("test_accuracy", "scatter_ratio"):
        resumed = read_column("interrupted_comparison/results.csv", name)
        assert resumed == read_column("finished_comparison/results.csv", name)
    assert len(list(Path("interrupted_comparison/cells").iterdir())) == 2


def test_finished_comparison_archives_its_table_and_retrains(expected):
    directory = Path("finished_comparison")
    old_table, old_files = (
        (directory / "results.csv").read_bytes(),
        set(directory.glob("cells/*/*")),
    )
    # A new comparison defaults to the exact solver, which rejects the command's --epochs.
    command = [*expected["comparison"]["command"].split(), "--optimizer", "adamw"]
    assert cli.main([*command, "--out", str(directory)]) == 0
    assert (directory / "earlier_results.csv").read_bytes() == old_table
    assert len(set(directory.glob("cells/*/*")) - old_files) == 2
    assert all(map(Path.exists, old_files))


def test_finished_search_is_exported_and_overwritten(expected):
    directory = Path("finished_search")
    assert cli.main(["export", str(directory)]) == 0
    assert_predicts("finished_search", expected["search"]["predictions"])
    with open_output_directory(directory, RUN, {"method": 3}, {}, overwrite=True) as staged:
        staged.register_file("metrics.json").write_text("{}")
    assert {path.name for path in directory.glob("[!.]*")} == {"run.json", "metrics.json"}


def test_finished_run_is_evaluated_and_exported(expected):
    metrics = km.evaluate("finished_run", "photos")
    assert metrics["trained_on"] is None and metrics["unknown_share"] is None
    assert cli.main(["export", "finished_run", "--format", "onnx"]) == 0
    assert_predicts("finished_run/model.onnx", expected["run"]["predictions"])
    assert_predicts("finished_run", expected["run"]["predictions"])


def test_finished_run_continues_training(expected):
    model = keras.saving.load_model("finished_run/model.keras")
    initial_kernel = model.layers[-1].kernel.numpy()
    model.fit(**np.load("data.npz"), batch_size=90, verbose=0)
    assert np.abs(model.layers[-1].kernel.numpy() - initial_kernel).max() > 1e-4


@pytest.mark.parametrize("name", ["user_model", "user_model_function", "user_model_hinge"])
def test_compiled_model_continues_training_with_stored_objective(name, expected):
    model = keras.saving.load_model(f"{name}.keras")
    options = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}
    history = model.fit(**np.load("features.npz"), **options).history
    for metric, values in expected[name]["history"].items():
        assert_close(np.array(history[metric]), values, 1e-4)
