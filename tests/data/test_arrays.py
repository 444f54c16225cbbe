import zipfile

import numpy as np
import pytest
import scipy.io
from support import make_striped_images

import keras_mcvsvm as km
from keras_mcvsvm import limits
from keras_mcvsvm.data import LoadOptions
from keras_mcvsvm.data.readers.arrays import read_mapping

X, Y = make_striped_images()


@pytest.mark.parametrize(
    ("content", "names", "pixel_range"),
    [
        ({"x_train": X, "y_train": Y[:, None]}, "012", (0, 255)),
        ({"X": X / 255, "y": Y + 1}, "123", (0, 1)),
        ({"images": X / 127.5 - 1, "labels": np.array(list("abc"))[Y]}, "abc", (-1, 1)),
        ({"train_images": X * 1.0, "train_labels": np.array(list("abc"), "S")[Y]}, "abc", (0, 255)),
        ({"x": X, "y": np.eye(3)[Y], "class_names": list("zyx")}, "zyx", (0, 255)),
        ({"x": X, "y": Y + 1.0, "class_names": list("zyx")}, "zyx", (0, 255)),
    ],
)
def test_each_array_format_matches_reference(tmp_path, content, names, pixel_range):
    np.savez(tmp_path / "data.npz", **content)
    data, reference = km.load_data(tmp_path / "data.npz"), km.load_data((X, Y))
    assert data.class_names == list(names) and data.pixel_range == pixel_range
    for actual, expected in [(data.train, reference.train), (data.test, reference.test)]:
        np.testing.assert_array_equal(actual.labels, expected.labels)
        pixels = np.interp(actual.images(), pixel_range, (0, 255))
        np.testing.assert_allclose(pixels, expected.images(), atol=1e-3)


def test_missing_channel_axis_is_added():
    assert km.load_data((X[..., 0], Y)).image_shape == (8, 8, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X}, "y_train"),
        ({"x": X, "y": Y[1:]}, "each of 60"),
        ({"x": X, "y": Y + 0.5}, "0.5"),
        ({"x": X, "y": 0 * Y}, "two or more classes"),
        ({"x": X[:3], "y": Y[:3]}, "Too few"),
        ({"x": X.reshape(60, -1), "y": Y}, r"\(N, H, W\)"),
        ({"x": X, "y": Y + 1, "x_test": X, "y_test": Y}, "y_test from 0 to 2"),
        ({"x": X * np.nan, "y": Y}, "nan"),
        ({"x": X, "y": Y, "x_test": (X - X.mean()) / X.std(), "y_test": Y}, "one pixel range"),
        ({"x": X, "y": Y, "x_test": X[:, :4], "y_test": Y}, "unlike x_train"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "class_names"),
        ({"x": X, "y": Y.astype(object)}, "never unpickled"),
    ],
)
def test_invalid_arrays_raise(tmp_path, content, message):
    np.savez(tmp_path / "data.npz", **content)
    with pytest.raises(ValueError, match=message):
        km.load_data(tmp_path / "data.npz")


def test_missing_corrupt_unsupported_or_oversized_file_raises(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent.npz"):
        km.load_data("absent.npz")
    for name, message in [("a.npz", "valid .npz"), ("a.mat", "SVHN"), ("a.pkl", "expected a")]:
        (tmp_path / name).write_text("nonsense")
        with pytest.raises(ValueError, match=message):
            km.load_data(tmp_path / name)
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    np.savez_compressed(tmp_path / "big.npz", x=0 * X, y=Y)
    with pytest.raises(ValueError, match="read into memory"):
        km.load_data(tmp_path / "big.npz")


def test_svhn_label_ten_is_digit_zero(tmp_path):
    for name, count in (("train", 60), ("test", 6)):
        content = {"X": np.moveaxis(X[:count], 0, 3), "y": np.array([10, 1, 9])[Y[:count], None]}
        scipy.io.savemat(tmp_path / f"{name}_32x32.mat", content)
    data = km.load_data(tmp_path / "train_32x32.mat")
    assert list(data.test.labels) == [0, 1, 9] * 2 and not data.preprocessing.may_flip
    np.testing.assert_array_equal(data.test.images(), X[:6])


def test_npz_size_is_checked_from_headers(tmp_path, monkeypatch):
    with (
        zipfile.ZipFile(tmp_path / "truncated.npz", "w") as archive,
        archive.open("x.npy", "w") as file,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 100, 100)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="too short for its shape"):
        km.load_data(tmp_path / "truncated.npz")

    monkeypatch.setattr(limits, "MAX_BYTES", 2 * X.size)
    np.savez(tmp_path / "bytes.npz", x=X, y=Y)
    np.savez(tmp_path / "booleans.npz", x=X > 100, y=Y)  # As float32, these grow fourfold.
    assert km.load_data(tmp_path / "bytes.npz").image_shape == (8, 8, 3)
    with pytest.raises(ValueError, match="read into memory"):
        km.load_data(tmp_path / "booleans.npz")


@pytest.mark.parametrize(
    "x",
    [(X - X.mean()) / X.std(), X - X.mean(), (X - X.mean()) / 255, X * 257.0],
    ids=lambda x: f"{x.max():.1f}",
)
def test_nonstandard_range_is_kept_with_unknown_scale(x):
    data = km.load_data((x, Y))
    assert not data.preprocessing.known_scale
    np.testing.assert_allclose(data.pixel_range, (x.min(), x.max()), 1e-6)


@pytest.mark.parametrize("scaled", [X / 255, X / 127.5 - 1], ids=["0 to 1", "-1 to 1"])
def test_splits_are_converted_to_training_range(scaled):
    data = km.load_data({"x": X, "y": Y, "x_test": scaled, "y_test": Y})
    assert data.preprocessing.known_scale and data.pixel_range == (0, 255)
    np.testing.assert_allclose(data.test.images(), X, atol=1e-3)


def test_unlabelled_images_are_skipped_and_unused_arrays_reported(caplog):
    new_images = make_striped_images(6, seed=1)[0]
    content = {"x": X, "y": Y, "x_test": new_images, "y_test": np.full(6, -1), "x_extra": X}
    data = km.load_data({**content, "x_dev": new_images[:3], "y_dev": Y[:3]})
    assert data.class_names == list("012") and [len(data.val), len(data.test)] == [3, 12]
    assert "6 unlabelled" in caplog.text and "not used: x_extra" in caplog.text
    assert len(km.load_data({"x": X, "y": Y, "x_eval": new_images, "y_eval": Y[:6]}).test) == 6


@pytest.mark.parametrize("first_test_row", [[1, 1, 0], [0, 0, 0]])
def test_one_row_that_is_not_one_hot_makes_all_splits_multi_label(first_test_row):
    x, y = make_striped_images(30)
    rows = np.eye(3)[y]
    rows[20] = first_test_row
    source = {"x": x[:20], "y": rows[:20], "x_test": x[20:], "y_test": rows[20:]}
    raw = read_mapping(source, LoadOptions())
    labels = np.concatenate([split.labels for split in raw.splits.values()])
    assert labels.dtype == "uint8" and (labels == rows).all() and raw.class_names == ["0", "1", "2"]
    assert read_mapping((x[:20], rows[:20]), LoadOptions()).splits["train"].labels.ndim == 1
    raw = read_mapping((x[:20], rows[:20]), LoadOptions(multi_label=True))
    assert raw.splits["train"].labels.ndim == 2
    with pytest.raises(ValueError, match="one label per sample"):
        read_mapping(source, LoadOptions(multi_label=False))
    with pytest.raises(ValueError, match="a column for each of 2 classes"):
        read_mapping(source | {"class_names": ["a", "b"]}, LoadOptions())
