"""`train` and `evaluate` on grouped data."""

from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from support import read_csv_rows

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.commands import export
from keras_mcvsvm.formatting import compute_wilson_interval
from keras_mcvsvm.runs.run import Run

pytestmark = pytest.mark.usefixtures("no_rendering", "no_tracing")


def test_train_and_evaluate_report_groups(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for index in range(30):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        scene = rng.integers(0, 200, (8, 8, 3))
        for frame in range(4):
            pixels = (scene + rng.integers(0, 56, scene.shape)).astype("uint8")
            Image.fromarray(pixels).save(directory / f"clip{index}_frame{frame}.png")
    run = tmp_path / "run"
    metrics = km.train(tmp_path / "data", run, km.Settings(backbone="linear"), verbose=False)
    rows = read_csv_rows(run / "splits.csv")
    assert len({(row["group"], row["split"]) for row in rows}) == 30
    assert (metrics["test_groups"], metrics["test_images"]) == (6, 24)
    assert 6 <= metrics["test_sample_size"] < 12
    expected = compute_wilson_interval(metrics["test_accuracy"], metrics["test_sample_size"])
    assert metrics["test_interval"] == pytest.approx(expected)
    page, flagged = (run / "report.html").read_text(), "of known classes are flagged as unknown"
    assert f"{expected[0]:.1%} to {expected[1]:.1%}" in page
    assert f"{metrics['unknown_share']:.1%} of the images {flagged}" in page

    for options, has_groups in (([], True), (["--no-groups"], False)):
        cli.main(["evaluate", str(run), str(tmp_path / "data"), *options])
        output = capsys.readouterr().out
        assert ("account for the 30 groups" in output) == has_groups and flagged in output


def test_groups_are_found_from_pretrained_features(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        scene = rng.integers(0, 200, (8, 8, 3))
        for number in range(4 * index, 4 * index + 4):
            pixels = (scene + rng.integers(0, 56, scene.shape)).astype("uint8")
            Image.fromarray(pixels).save(directory / f"{number}.png")
    layers = [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(64)]
    keras.Sequential([*layers, keras.layers.Dense(2)]).save(tmp_path / "network.keras")
    settings, run = km.Settings(backbone=str(tmp_path / "network.keras")), tmp_path / "run"
    metrics = km.train(tmp_path / "data", run, settings, verbose=False)
    assert metrics["grouped_by"] == "clusters of similar features"
    rows = read_csv_rows(run / "splits.csv")
    assignments = {(int(Path(r["file"]).stem) // 4, r["group"], r["split"]) for r in rows}
    assert len(assignments) == len({row["group"] for row in rows}) == 24
    (test,) = export._load_test_splits(Run.load(run), None)
    assert set(test.origins) == {row["file"] for row in rows if row["split"] == "test"}
    settings = settings.replace(groups=False)
    assert "grouped_by" not in km.train(tmp_path / "data", tmp_path / "other", settings)
