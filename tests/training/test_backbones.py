"""Trains, saves and exports the built-in networks and two of Keras' applications."""

import keras
import pytest
from support import assert_close, make_striped_images, resolve_test_config, slow

import keras_mcvsvm as km
from keras_mcvsvm.training import fit_loop
from keras_mcvsvm.training.devices import Devices


@pytest.mark.parametrize(
    ("backbone", "width"),
    [
        ("alexnet", 1 / 16),
        pytest.param("vgg13", 1 / 16, marks=slow),
        pytest.param("resnet18", 1 / 16, marks=slow),
        pytest.param("mobilenet", 1, marks=slow),
        pytest.param("mobilenetv3small", 1, marks=slow),
    ],
)
def test_backbone_trains_saves_reloads_and_exports(backbone, width, tmp_path):
    images, labels = make_striped_images(15, 28)
    data = km.load_data((images[..., 0], labels))
    settings = km.Settings(backbone=backbone, width=width, epochs=1, batch_size=4)
    config = resolve_test_config(settings, data)
    options = fit_loop.FitOptions(tmp_path / "checkpoint.npz")
    state = fit_loop.fit_model(config, data, Devices("CPU"), options)
    model = fit_loop.restore_model(config, data, state)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    example = data.test.images().astype("float32")
    expected = model(example).numpy()
    assert expected.any()  # The head is initialized to zero.
    assert_close(loaded(example), expected)
    km.export_saved_model(loaded, tmp_path / "saved_model", example=example)
