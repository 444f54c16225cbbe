"""Training, loading and importing on every backend. TensorFlow may be absent."""

import json

import keras
import pytest
from support import BACKEND, ROOT, assert_close, make_striped_images, run_python

import keras_mcvsvm as km


@pytest.mark.backend
def test_train_and_predict_on_arrays(shallow_quicknet, tmp_path):
    settings = km.Settings(width=0.125, epochs=8)
    assert km.train(make_striped_images(), tmp_path, settings, verbose=False)["test_accuracy"] > 0.9
    assert (tmp_path / "saved_model").exists() == (BACKEND == "tensorflow")
    (row,) = km.predict(tmp_path, [ROOT / "tests/stored/photo.png"])
    assert row["class_name"] == "0"


@pytest.mark.backend
def test_format_1_run_loads():
    """The stored run was trained with TensorFlow on two devices."""
    stored = ROOT / "tests" / "stored"
    (row,) = km.predict(stored / "run", [stored / "photo.png"])
    expected = json.loads((stored / "prediction.json").read_text())
    assert row["class_name"] == expected["class_name"]
    assert_close(row["probability"], expected["probability"], 1e-4)
    model = keras.saving.load_model(stored / "run" / "model.keras")
    assert model.optimizer.iterations.numpy() > 0 and model.loss.positive_weight == "sqrt"
    assert (model.loss.penalty, model.loss.positive_margin, model.layers[-1].gain) == (1, 1, 1)


@pytest.mark.backend
def test_import_loads_no_dependency_except_keras():
    script = "import sys, keras; before = set(sys.modules); import keras_mcvsvm\n"
    script += "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    assert run_python("-c", script).stdout.split() == ["keras_mcvsvm"]


@pytest.mark.parametrize(
    "imports",
    [
        "import keras_mcvsvm; assert 'keras' not in sys.modules; import keras",
        "from keras_mcvsvm.losses import MCVSVM; import keras",
    ],
)
@pytest.mark.slow
def test_classes_are_registered_in_any_import_order(imports):
    script = f"import sys; {imports}; print(*keras.saving.get_custom_objects())"
    registered = run_python("-c", script).stdout.split()
    for name in ("MCVSVM", "SVMHead", "Accuracy", "ConvMuon", "PartialIdentity", "mcvsvm"):
        assert f"keras_mcvsvm>{name}" in registered
