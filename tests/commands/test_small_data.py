"""Training on fewer images than features."""

import shutil

from support import ROOT

import keras_mcvsvm as km


def test_l2_path_ends_at_the_last_strength_that_converges(no_artifacts, tmp_path):
    # On these 20 separable images, the objective at the weakest strength is below rounding error.
    shutil.unpack_archive(ROOT / "tests/stored/format3.tar.xz", tmp_path)
    settings = km.Settings(backbone="linear", loss="svm", limit=20)
    metrics = km.train(tmp_path / "data.npz", tmp_path / "run", settings)
    assert metrics["val_accuracy"] == max(metrics["history"]["val_accuracy"])
    assert len(metrics["history"]["l2"]) > 5 and metrics["test_accuracy"] > 0.6
