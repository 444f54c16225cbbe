"""Intermediate feature extraction."""

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, build_small_network, make_striped_images, slow, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.applications import feature_extraction
from keras_mcvsvm.applications.backbones import BACKBONES

IMAGES = make_striped_images(3, 16)[0].astype("float32")


def compute_expected_features(network):
    maps, x = [], IMAGES
    for layer in network.layers[:4]:
        x = layer(x)
        maps.append(np.sqrt(np.abs(to_numpy(x).mean(axis=(1, 2)))))
    return np.hstack([m / np.linalg.norm(m, axis=1, keepdims=True) for m in maps[:0:-1]])


@pytest.mark.parametrize("nested", [False, True])
def test_extractor_pools_feature_maps_and_drops_classifier(nested, tmp_path):
    model = network = build_small_network()
    if nested:
        inner = keras.Model(network.inputs[0], network.layers[3].output)
        top = [layers.GlobalAveragePooling2D(name=inner.layers[2].name), layers.Dense(2)]
        model = keras.Sequential([keras.Input((16, 16, 3)), inner, *top, layers.Softmax()])
    extractor = feature_extraction.build_feature_extractor(model, (16, 16, 3))
    extractor.save(tmp_path / "model.keras")
    assert feature_extraction.get_feature_widths(extractor) == [10, 8, 6]
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(IMAGES), compute_expected_features(network), 5e-3)
    assert_close(
        feature_extraction.build_feature_extractor(loaded, (16, 16, 3))(IMAGES),
        to_numpy(loaded(IMAGES)),
    )


def test_padding_layer_adds_no_features():
    x = images = keras.Input((16, 16, 3))
    for filters in (6, 8, 10):
        x = layers.Conv2D(filters, 3, 2)(layers.ZeroPadding2D(1)(x))
    assert feature_extraction.get_feature_widths(
        feature_extraction.build_feature_extractor(keras.Model(images, x), (16, 16, 3))
    ) == [10, 8, 6]


@pytest.mark.backend
def test_dinov2_poolings_agree_and_weights_load_at_any_size(small_dinov2, tmp_path):
    images = make_striped_images(2, 42)[0][:, :28].astype("float32")
    km.applications.DINOv2Small(input_shape=(14, 14, 3)).save_weights(tmp_path / "a.weights.h5")
    grid = km.applications.DINOv2Small(input_shape=(28, 42, 3), pooling=None)(images)
    options = {"weights": tmp_path / "a.weights.h5", "input_shape": (28, 42, 3), "pooling": "avg"}
    assert tuple(grid.shape) == (2, 2, 3, 12)
    assert_close(km.applications.DINOv2Small(**options)(images), to_numpy(grid).mean(axis=(1, 2)))


@slow
def test_efficientnet_weights_file_gets_imagenet_rescaling(tmp_path):
    network = keras.applications.EfficientNetB0(False, None, input_shape=(32, 32, 3), pooling="avg")
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    network.layers[2].set_weights([mean, deviation, np.array(0)])
    network.save_weights(tmp_path / "b0.weights.h5")
    images = make_striped_images(2, 32)[0].astype("float32")
    inner = BACKBONES["efficientnetb0"].build(images, weights=str(tmp_path / "b0.weights.h5"))
    assert_close(inner.layers[-1].layers[2](images / 255), (images / 255 - mean) / deviation)
