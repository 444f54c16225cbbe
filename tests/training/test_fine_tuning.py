"""Fine-tuning with rare classes and center loss, in-model resizing, and the solver's limits."""

import keras
import numpy as np
import pytest
from PIL import Image
from support import assert_close, build_small_network, make_striped_images, resolve_test_config

import keras_mcvsvm as km
from keras_mcvsvm.inference import features
from keras_mcvsvm.training import linear_probe, model_factory
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer


def run_trainer(settings, data, directory):
    config = resolve_test_config(settings, data)
    return Trainer(data, Devices("CPU")).fit(config, FitOptions(directory / "checkpoint.npz"))


@pytest.fixture
def backbone_file(tmp_path):
    build_small_network().save(tmp_path / "backbone.keras")
    return str(tmp_path / "backbone.keras")


def make_overlapping_classes(class_sizes, seed):
    """Returns images whose class shifts one color channel by about the noise of that channel."""
    rng, labels = np.random.default_rng(seed), np.repeat(range(3), class_sizes)
    colors = 110 + 20 * (1.3 * np.eye(3)[labels] + rng.normal(size=(len(labels), 3)))
    pixels = colors[:, None, None] + rng.normal(0, 20, (len(labels), 16, 16, 3))
    return pixels.clip(0, 255).astype("uint8"), labels


def test_fine_tuning_keeps_the_balanced_prior(backbone_file, no_artifacts, tmp_path):
    arrays = dict(zip("xy", make_overlapping_classes([700, 120, 40], 0), strict=True))
    arrays["x_test"], arrays["y_test"] = make_overlapping_classes([100] * 3, 1)
    settings = km.Settings(backbone=backbone_file, fine_tune=True, epochs=3, learning_rate=1e-3)
    metrics = km.train(arrays, tmp_path / "run", settings, verbose=False)
    assert min(metrics["per_class_accuracy"].values()) > 0.55
    assert metrics["test_balanced_accuracy"] > 0.66
    # The candidate is balanced too, whichever of the two models was kept.
    assert metrics["chosen"]["fine_tuned_val_accuracy"] > 0.55


def test_fine_tuning_applies_center_loss(backbone_file, tmp_path):
    data = km.load_data(make_striped_images(60, 16))
    settings = km.Settings(
        backbone=backbone_file, loss="center", epochs=1, center_weight=0.1, shift=0
    )
    history = run_trainer(settings.replace(fine_tune=True), data, tmp_path).history
    total = history["scores_loss"][0] + 0.1 * history["centers_loss"][0]
    assert_close(history["loss"][0], total, 1e-3)
    # Centers at the origin would give 32, half the squared feature norm of 8.
    assert 0 < history["centers_loss"][0] < 16


@pytest.mark.parametrize("source", ["image_size", "input_shape"])
def test_in_model_downsampling_matches_pillow(source, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(30, 40, 28, 3), dtype="uint8")
    settings = km.Settings(backbone="linear", image_size=8)
    if source == "input_shape":
        network = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()])
        network.save(tmp_path / "network.keras")
        settings = km.Settings(backbone=str(tmp_path / "network.keras"))
    config = resolve_test_config(settings, km.load_data((images, np.arange(30) % 2)))
    backbone = model_factory.build_backbone(config, images, (0, 255), frozen=True)
    backbone.save(tmp_path / "backbone.keras")
    actual = keras.saving.load_model(tmp_path / "backbone.keras").predict(images[:2], verbose=0)
    resized = [Image.fromarray(x).resize((8, 8), Image.Resampling.BILINEAR) for x in images[:2]]
    expected = np.reshape(resized, (2, -1)) / 255
    if source == "input_shape":  # Pretrained features are square-rooted and L2-normalized.
        expected = np.sqrt(expected / expected.sum(axis=1, keepdims=True))
    assert_close(actual[:, :192], expected, 0.01)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 1000), ("MAX_SCORES", 100)])
@pytest.mark.parametrize("mode", ["pretrained", "fine_tune", "linear"])
def test_limits_are_checked_before_extraction(
    limit, value, mode, backbone_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(linear_probe, limit, value)
    monkeypatch.setattr(
        features.FeatureExtractor, "extract_splits", lambda *_: pytest.fail("extracted")
    )
    backbone = "linear" if mode == "linear" else backbone_file
    settings = km.Settings(backbone=backbone, fine_tune=mode == "fine_tune")
    with pytest.raises(ValueError, match=r"too many to solve|limit of 100 scores"):
        run_trainer(settings, km.load_data(make_striped_images(60, 16)), tmp_path)
