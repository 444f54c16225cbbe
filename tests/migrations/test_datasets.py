"""Data loaded for a run of 0.2 or 0.3 must have the fingerprint that the run stored."""

import numpy as np
import pytest
import scipy.io
from PIL import Image
from support import make_striped_images, write_photos

from keras_mcvsvm.data import LoadOptions, load_dataset
from keras_mcvsvm.migrations.datasets import load_legacy_dataset

X, Y = make_striped_images(30)


def write_npz(directory):
    np.savez(directory / "data.npz", x=X, y=Y, x_dev=X[:3], y_dev=Y[:3])
    return directory / "data.npz"


def write_svhn(directory):
    images = np.moveaxis(X / 255 - X.mean() / 255, 0, 3)
    scipy.io.savemat(directory / "train_32x32.mat", {"X": images, "y": Y[:, None]})
    return directory / "train_32x32.mat"


def write_fer2013(directory):
    faces = make_striped_images(12, 48)[0][..., 0].reshape(12, -1)
    rows = [f"{index % 2},{' '.join(map(str, face))}" for index, face in enumerate(faces)]
    (directory / "fer.csv").write_text("\n".join(["emotion,pixels", *rows]))
    return directory / "fer.csv"


def write_label_table(directory):
    files = write_photos(directory, ["10", "2"]).glob("*/*.png")
    rows = [f"{file.name},{file.parent.name}" for file in files]
    (directory / "labels.csv").write_text("\n".join(["file,label", *rows]))
    return directory / "labels.csv"


def write_split_directories(directory):
    for seed, name in enumerate(["Training", "test", "dev"]):
        write_photos(directory / name, seed=seed)
    return directory


def write_12_bit_images(directory):
    for image, label, index in zip(X, Y, range(30), strict=True):
        (directory / str(label)).mkdir(exist_ok=True)
        pixels = 16 * image[..., 0].astype("uint16")
        Image.fromarray(pixels).save(directory / str(label) / f"{index:02}.png")
    return directory


SOURCES = {
    "digits": lambda _: None,
    "identical images": lambda _: (np.r_[X, X[:9]], np.r_[Y, Y[:9]]),
    "centered arrays": lambda _: ((X - X.mean()) / 255, Y),
    "unknown scale": lambda _: (X - X.mean(), Y),
    "mixed ranges": lambda _: {"x": X, "y": Y, "x_test": X / 255, "y_test": Y},
    "npz": write_npz,
    "svhn": write_svhn,
    "fer2013": write_fer2013,
    "table": write_label_table,
    "numbered classes": lambda directory: write_photos(directory, ["10", "2"]),
    "split directories": write_split_directories,
    "12-bit grayscale": write_12_bit_images,
}
# The fingerprint's prefix, the pixel range if it is known, and the first three validation rows.
EXPECTED = {
    "digits": ("81688c8f8010", (0, 16), [7, 8, 43]),
    "identical images": ("1c226bbadc0b", (0, 255), [11, 12, 25]),
    "centered arrays": ("22cebba39825", (-1, 1), [11, 12, 25]),
    "unknown scale": ("900673eb202f", None, [11, 12, 25]),
    "mixed ranges": ("56f69a58c3d2", (0, 1), [2, 24, 28]),
    "npz": ("d8a1d89ef122", (0, 255), [11, 12, 25]),
    "svhn": ("5d98a2ccbd86", (-1, 1), [11, 12, 25]),
    "fer2013": ("fc563366a590", (0, 255), [2, 9]),
    "table": ("a2ddb446cdc9", (0, 255), [14, 27]),
    "numbered classes": ("a2ddb446cdc9", (0, 255), [14, 27]),
    "split directories": ("e51c06e5e9be", (0, 255), [2, 13, 28]),
    "12-bit grayscale": ("f161c9fd8307", (0, 255), [1, 15, 27]),
}


def summarize_dataset(data):
    pixel_range = data.pixel_range if data.preprocessing.known_scale else None
    return data.fingerprint[:12], pixel_range, data.val.rows[:3].tolist()


@pytest.mark.parametrize("name", SOURCES)
def test_method_2_reproduces_recorded_fingerprint_and_splits(name, tmp_path):
    data = load_legacy_dataset(SOURCES[name](tmp_path), LoadOptions(), 2)
    assert summarize_dataset(data) == EXPECTED[name]
    assert not data.preprocessing.reduced_decoding and data.preprocessing.deep_range is None


def test_method_2_accepts_classes_with_shared_subdirectory_names(tmp_path):
    for name in ("cat", "dog"):
        write_photos(tmp_path / name, ["indoors", "outdoors"], 10, seed=ord(name[0]))
    assert load_legacy_dataset(tmp_path, LoadOptions(), 2).class_names == ["cat", "dog"]


def test_method_2_keeps_tfds_size_orientation_and_validation_split(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    from keras_mcvsvm.data.readers import tfds as tfds_reader

    images, labels = make_striped_images(8, 232, classes=2)
    examples = [(i, {"image": images[i], "label": labels[i]}) for i in range(8)]
    features = {
        "image": tfds.features.Image(shape=images.shape[1:]),
        "label": tfds.features.ClassLabel(num_classes=2),
    }
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name="letters",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={"train": examples[:6], "validation": examples[6:]},
        data_dir=tmp_path,
        disable_shuffling=True,
    )
    monkeypatch.setattr(tfds, "builder", lambda _: builder)
    monkeypatch.setattr(tfds_reader, "_STORED_TRANSPOSED", ("letters",))
    data = load_legacy_dataset("letters", LoadOptions(), 2)
    np.testing.assert_array_equal(data.val.images(), images[6:])
    assert not data.preprocessing.photos and len(data.test) == 2


@pytest.mark.parametrize(("size", "expected"), [((448, 96), (48, 224)), ((200, 90), (112, 224))])
def test_method_3_standard_shape_depends_on_downscaled_size(size, expected, tmp_path):
    for file in write_photos(tmp_path, ["a", "b"], 8).glob("*/*.png"):
        Image.open(file).resize(size).save(file)
    options = LoadOptions(standard_shape=True)
    assert load_legacy_dataset(tmp_path, options, 3).image_shape[:2] == expected
    assert load_dataset(tmp_path, options).image_shape[:2] == (112, 224)


@pytest.mark.parametrize("method", [2, 3])
def test_loaded_dataset_is_returned_unchanged(method):
    data = load_dataset((X, Y), LoadOptions())
    assert load_legacy_dataset(data, LoadOptions(), method) is data
