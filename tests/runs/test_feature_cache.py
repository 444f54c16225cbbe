"""The feature cache: hits, eviction, and that it never returns a wrong vector."""

import keras
import numpy as np
import pytest
from support import assert_close, make_striped_images

from keras_mcvsvm.data import Split
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.runs import feature_cache

IMAGES = make_striped_images(400)[0]
VALIDATION_COUNT = 1  # One cached image is recomputed, to validate the cache.


@pytest.fixture(autouse=True)
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_MCVSVM_CACHE", str(tmp_path))
    return tmp_path / "features.sqlite"


def build_backbone(activation="relu", seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Flatten(), keras.layers.Dense(1000, activation)]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])


def count_computed_images(model, indices):
    """Extracts and verifies features, and returns how many images passed through the model."""
    indices, predict_on_batch, counts = np.asarray(indices), model.predict_on_batch, []

    def count_and_predict(batch):
        counts.append(batch.any(axis=(1, 2, 3)).sum())  # Padding images are all zeros.
        return predict_on_batch(batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "predict_on_batch", count_and_predict)
        features = FeatureExtractor(model, cached=True).get_features(
            Split(IMAGES, indices, indices)
        )
    # Some processors round a matrix product differently for another batch size.
    assert_close(features, model(IMAGES[indices].astype("float32")).numpy(), 1e-3)
    return sum(counts)


def test_only_new_images_and_other_backbones_are_computed(cache_path):
    assert count_computed_images(build_backbone(), range(20)) == 20
    assert count_computed_images(build_backbone(), range(25, 0, -1)) == 6 + VALIDATION_COUNT
    assert count_computed_images(build_backbone(seed=1), range(20)) == 20
    assert count_computed_images(build_backbone(), range(20)) == VALIDATION_COUNT
    # This backbone has the same weights, so only the validation detects the difference.
    assert count_computed_images(build_backbone("tanh"), range(20)) == 20 + VALIDATION_COUNT
    assert cache_path.stat().st_mode & 0o077 == 0


def test_interrupted_extraction_keeps_finished_batches(monkeypatch):
    model, should_interrupt = build_backbone(), iter([False, True])
    predict_on_batch = model.predict_on_batch

    def predict_or_interrupt(batch):
        if next(should_interrupt, False):
            raise KeyboardInterrupt
        return predict_on_batch(batch)

    monkeypatch.setattr(model, "predict_on_batch", predict_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        count_computed_images(model, range(300))
    assert count_computed_images(model, range(300)) == 300 - 256 + VALIDATION_COUNT


def test_least_recently_used_vectors_are_evicted(cache_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 500_000)
    model = build_backbone()
    assert count_computed_images(model, range(40)) == 40
    for start in range(40, 400, 20):
        indices = [*range(20), *range(start, start + 20)]
        assert count_computed_images(model, indices) == 20 + VALIDATION_COUNT
    assert cache_path.stat().st_size < 650_000
    assert count_computed_images(model, range(20, 40)) == 20


def test_corrupt_or_disabled_cache_does_not_change_features(cache_path, caplog, monkeypatch):
    cache_path.write_text("not a database" * 100)
    assert count_computed_images(build_backbone(), range(5)) == 5
    assert "Disabling the cache" in caplog.text
    cache_path.unlink()
    monkeypatch.setenv("KERAS_MCVSVM_CACHE", "")
    assert count_computed_images(build_backbone(), range(5)) == 5 and not cache_path.exists()
