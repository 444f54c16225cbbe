"""With `resize=True`, a SavedModel must see the pixels of `image_dataset_from_directory`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from image_files import NOISE, build_exif, encode_image, set_jpeg_size
from PIL import Image
from sklearn.datasets import load_sample_image

import keras_mcvsvm as km
from keras_mcvsvm.export.image_loaders import KerasLoader

SIZE = (20, 28)
pytestmark = pytest.mark.xdist_group("keras_loader")


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """Crops of two photos, smaller and larger than `SIZE`, in the variants that cameras write."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    variants = [{}, {"progressive": True}, {"subsampling": 0}, {"exif": build_exif(6)}]
    for index in range(12):
        photo = Image.fromarray(load_sample_image(["china.jpg", "flower.jpg"][index % 2]))
        crop = photo.crop((20 * index, 10 * index, *rng.integers((250, 125), (640, 427)).tolist()))
        crop.convert(["RGB", "L", "RGB"][index % 3]).save(
            directory / f"{index}.jpg", **variants[index % 4]
        )
    crop.resize((9, 13)).save(directory / "small.jpg")
    crop.putalpha(crop.getchannel("R"))
    crop.save(directory / "translucent.png")
    return directory


def load_with_keras(directory, **options):
    """Returns the files' contents, and the batch that Keras' loader makes of them."""
    data = keras.utils.image_dataset_from_directory(
        directory, None, image_size=SIZE, shuffle=False, verbose=False, **options
    )
    return tf.stack([tf.io.read_file(path) for path in data.file_paths]), next(iter(data)).numpy()


def export_identity_model(path, **options):
    model = keras.Sequential([keras.Input((*SIZE, 3)), keras.layers.Flatten()])
    km.export_saved_model(model, path, resize=True, **{"pixel_range": (0, 255)} | options)
    return tf.saved_model.load(str(path))


@pytest.fixture(scope="module")
def identity_model(tmp_path_factory):
    return export_identity_model(tmp_path_factory.mktemp("saved_model"))


def test_default_export_serves_the_pixels_of_keras_loader(identity_model, photo_directory):
    files, expected = load_with_keras(photo_directory)
    expected = expected.reshape(len(files), -1)
    actual = identity_model.signatures["serving_bytes"](image_bytes=files)["scores"]
    np.testing.assert_array_equal(actual, expected)
    image = tf.io.decode_image(files[0], 3)[None]
    actual = identity_model.signatures["serving_default"](images=image)["scores"]
    np.testing.assert_array_equal(actual, expected[:1])


@pytest.mark.parametrize(
    ("interpolation", "color_mode"),
    [("nearest", "rgb"), ("lanczos3", "rgb"), ("area", "grayscale")],
)
def test_interpolation_and_grayscale_match_keras_loader(interpolation, color_mode, photo_directory):
    files, expected = load_with_keras(
        photo_directory, interpolation=interpolation, color_mode=color_mode
    )
    actual = KerasLoader(interpolation=interpolation).load_files(files, expected.shape[1:])
    np.testing.assert_array_equal(actual, expected)


def test_export_applies_interpolation_antialias_orientation_and_pixel_range(tmp_path):
    options = {"interpolation": "gaussian", "antialias": True, "apply_orientation": True}
    loaded = export_identity_model(tmp_path, pixel_range=(-1, 1), **options)
    files = [encode_image(NOISE, "PNG", exif=build_exif(6))]
    actual = loaded.signatures["serving_bytes"](image_bytes=tf.constant(files))["scores"]
    expected = tf.image.resize(np.rot90(NOISE, -1), SIZE, "gaussian", antialias=True) / 127.5 - 1
    np.testing.assert_allclose(actual[0], expected.numpy().ravel(), atol=1e-5)


def test_bmp_and_webp_are_decoded(identity_model):
    opaque = NOISE.convert("RGBA")
    files = [encode_image(NOISE, "BMP"), encode_image(opaque, "WEBP", lossless=True)]
    actual = identity_model.signatures["serving_bytes"](image_bytes=tf.constant(files))["scores"]
    expected = tf.image.resize(np.asarray(NOISE), SIZE).numpy().ravel()
    np.testing.assert_array_equal(actual, [expected, expected])


def test_oversized_and_unsupported_files_are_rejected(identity_model):
    for content, message in [
        (set_jpeg_size(encode_image(NOISE, "JPEG"), 16_000, 16_000), "more than 250,000,000"),
        (encode_image(NOISE, "GIF"), "Expected a JPEG, PNG, BMP or WebP"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            identity_model.signatures["serving_bytes"](image_bytes=tf.constant([content]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resize", {"resize": "pillow"}),
        ("resize", {"resize": True}),
        ("interpolation", {"resize": True, "interpolation": "cubic"}),
        ("antialias", {"antialias": True}),
        ("interpolation", {"resize": "load_data", "interpolation": "nearest"}),
        ("pixel_range", {"pixel_range": (0, 1)}),
        ("pixel_range", {"resize": True, "pixel_range": (1, 0)}),
    ],
)
def test_inapplicable_image_argument_is_rejected(name, options, tmp_path):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    with pytest.raises(ValueError, match=f"Expected `{name}`"):
        km.export_saved_model(model, tmp_path, **options)
