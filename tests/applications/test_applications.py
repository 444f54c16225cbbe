"""The built-in networks and the wrappers of `keras.applications`."""

import urllib.error
import urllib.request

import keras
import numpy as np
import pytest
from support import BACKEND, assert_close, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.applications import alexnet_vgg, keras_models, preprocessing, quicknet
from keras_mcvsvm.applications.backbones import BACKBONES
from keras_mcvsvm.training import backbone_loader

NETWORKS = ["AlexNet", "VGG13", "ResNet18", "QuickNet"]


def make_pixels(*shape):
    return np.random.default_rng(0).uniform(0, 255, shape).astype("float32")


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [("AlexNet", 61_100_840), ("VGG13", 133_047_848), ("ResNet18", 11_689_512)],
)
def test_parameter_count_matches_torchvision(name, expected_count):
    with keras.StatelessScope(initialize_variables=False):  # This allocates no weights.
        model = getattr(km.applications, name)()
    assert model.input_shape == (None, 224, 224, 3)
    assert sum(np.prod(w.shape) for w in model.trainable_weights) == expected_count


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "shape",
    [(28, 28, 1), pytest.param((32, 32, 3), marks=pytest.mark.backend), (48, 48, 1), (224, 224, 3)],
)
def test_network_supports_input_shape(name, shape):
    if BACKEND == "jax" and shape != (32, 32, 3):
        pytest.skip("JAX compiles for each shape, and the other backends cover the shapes")
    model = getattr(km.applications, name)(input_shape=shape, classes=7, width=1 / 16)
    images = make_pixels(2, *shape) * np.array([0.2, 1], "float32")[:, None, None, None]
    outputs = model.predict_on_batch(images)
    assert outputs.shape == (2, 7) and np.isfinite(outputs).all()
    assert np.abs(outputs[0] - outputs[1]).max() > 1e-6  # The output depends on the input.


def test_resnet_avoids_strided_pointwise_convolutions():
    model = km.applications.ResNet18(input_shape=(28, 28, 1), width=1 / 16)
    pointwise = [layer for layer in model.layers if getattr(layer, "kernel_size", 0) == (1, 1)]
    assert [layer.strides for layer in pointwise] == [(1, 1)] * 3
    assert [layer.output.shape[1] for layer in pointwise] == [14, 7, 4]


@pytest.mark.parametrize("sides", [(1, 1), (2, 2), (2, 7), (4, 3)])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (7, 2)])
def test_explicit_padding_matches_keras_same_padding(sides, size, stride):
    images, inputs = make_pixels(2, *sides, 3) / 255, keras.Input((*sides, 3))
    model = keras.Model(inputs, alexnet_vgg.apply_same_convolution(inputs, 4, size, stride))
    reference_model = keras.Sequential([inputs, keras.layers.Conv2D(4, size, stride, "same")])
    reference_model.set_weights(model.get_weights())
    assert_close(model(images), to_numpy(reference_model(images)))


@pytest.mark.parametrize("name", ["AlexNet", "VGG13", "ResNet18"])
def test_no_kernel_exceeds_its_feature_map(name):
    model = getattr(km.applications, name)(input_shape=(8, 8, 3), classes=2, width=1 / 16)
    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    assert min(layer.input.shape[1] - layer.kernel_size[0] for layer in convolutions) >= 0


def test_weights_file_loads_with_and_without_padding_layers(tmp_path):
    options = {"include_top": False, "width": 1 / 16}
    large = km.applications.VGG13(input_shape=(64, 64, 3), **options)
    large.save_weights(tmp_path / "w.weights.h5")
    small = km.applications.VGG13(
        weights=tmp_path / "w.weights.h5", input_shape=(32, 32, 3), **options
    )
    assert len(small.layers) == len(large.layers) + 2
    for restored, original in zip(small.get_weights(), large.get_weights(), strict=True):
        assert_close(restored, original)


def test_network_supports_keras_applications_arguments(tmp_path):
    options = {"include_top": False, "width": 0.125}
    inputs = keras.Input((32, 32, 3))
    model = km.applications.ResNet18(input_tensor=inputs, **options)
    assert model.output_shape == (None, 4, 4, 64) and model.input is inputs
    model.save_weights(tmp_path / "w.weights.h5")
    pooled = km.applications.ResNet18(
        weights=tmp_path / "w.weights.h5", input_shape=(32, 32, 3), pooling="max", **options
    )
    images = make_pixels(2, 32, 32, 3)
    assert_close(pooled(images), to_numpy(model(images)).max(axis=(1, 2)))


@pytest.mark.parametrize(
    "options",
    [{"width": 0}, {"weights": "imagenet"}, {"pooling": "sum"}, {"input_shape": (None, None, 3)}],
)
def test_invalid_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        km.applications.AlexNet(**options)


def test_whitening_decorrelates_patches_and_is_frozen():
    images = make_pixels(50, 12, 12, 3).cumsum(axis=1) / 12
    model = km.applications.QuickNet(input_shape=(12, 12, 3), width=0.25)
    quicknet.whiten(model, images)
    layer = model.get_layer("whitening")
    outputs = to_numpy(layer(images / 255)).reshape(-1, 24)
    assert_close(np.cov(outputs[:, :12].T), np.eye(12), 0.05)
    assert_close(outputs[:, 12:], -outputs[:, :12])
    assert not layer.trainable_weights


def test_every_keras_application_is_listed():
    public = {name.lower() for name in dir(keras.applications) if name[0].isupper()}
    assert set(keras_models.list_keras_applications()) == public and len(public) > 35


@pytest.mark.parametrize("channels", [1, 3])
def test_preprocessing_layer_matches_preprocess_input(channels):
    images = make_pixels(2, 4, 4, channels)
    for family in {family for _, family in keras_models.list_keras_applications().values()}:
        inputs = keras.Input(images.shape[1:])
        model = keras.Model(
            inputs, preprocessing.apply_preprocessing(inputs, family.preprocess_input)
        )
        assert_close(model(images), family.preprocess_input(images.repeat(3 // channels, axis=-1)))


def test_weights_file_loads_for_small_grayscale_images(tmp_path):
    application = keras.applications.MobileNet(
        input_shape=(32, 32, 3), include_top=False, weights=None, pooling="avg"
    )
    application.save_weights(tmp_path / "w.weights.h5")
    images = make_pixels(2, 16, 16, 1)
    model = BACKBONES["mobilenet"].build(images, weights=str(tmp_path / "w.weights.h5"))
    upscaled = to_numpy(keras.ops.image.resize(images, (32, 32))).repeat(3, axis=-1)
    expected = to_numpy(application(keras.applications.mobilenet.preprocess_input(upscaled)))
    np.testing.assert_allclose(to_numpy(model(images)), expected, 1e-3, 1e-4 * expected.max())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet19", {}, "resnet50"),
        ("vgg16", {"width": 0.5}, "fixed width"),
        ("alexnet", {"weights": "imagenet"}, "not pretrained"),
        ("resnet18", {"weights": "imagenet", "width": 0.5}, "1 for ImageNet"),
        ("dinov2small", {"weights": "imagenet"}, "is pretrained"),
        ("vgg16", {"weights": "absent.h5"}, "absent.h5"),
    ],
)
def test_invalid_backbone_options_raise(name, options, message):
    with pytest.raises(ValueError, match=message):
        backbone_loader.get_backbone(name).check_arguments(
            name, **{"width": 1, "weights": None, **options}
        )


def test_offline_imagenet_download_raises(monkeypatch, tmp_path):
    def raise_url_error(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(urllib.request.OpenerDirector, "open", raise_url_error)
    with pytest.raises(ConnectionError, match="give a weights file"):
        BACKBONES["vgg16"].build(make_pixels(1, 32, 32, 3), weights="imagenet")


def test_conv_muon_keeps_kernel_norms_and_restores_its_state(shallow_quicknet, tmp_path):
    images, labels = make_pixels(32, 8, 8, 1), np.arange(32) % 2
    network = km.applications.QuickNet(input_shape=(8, 8, 1), classes=2, width=0.125)
    quicknet.whiten(network, images)
    model = km.with_svm_head(network)
    model.compile(km.optimizers.ConvMuon(0.005), km.losses.MCVSVM())
    losses = model.fit(images, labels, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    for kernel in (w for w in model.trainable_weights if len(w.shape) == 4):
        assert_close(np.linalg.norm(kernel.numpy()), kernel.shape[-1] ** 0.5, 0.05)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert not loaded.get_layer("whitening").trainable
    for original, restored in zip(
        model.optimizer.variables, loaded.optimizer.variables, strict=True
    ):
        assert_close(restored, original.numpy())
