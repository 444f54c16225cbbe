"""`tf.data.Dataset` as a source of `load_data`, `train` and `evaluate`."""

import itertools

import keras
import numpy as np
import pytest
from support import make_striped_images, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import limits
from keras_mcvsvm.data.disk_array import DiskArray

tf = pytest.importorskip("tensorflow")
from_slices = tf.data.Dataset.from_tensor_slices
X, Y = make_striped_images(30)


def list_samples(data):
    """Returns each split's sorted pairs of image bytes and class name."""
    return {
        name: sorted(
            (x.tobytes(), data.class_names[y]) for x, y in zip(s.images(), s.labels, strict=True)
        )
        for name, s in data.splits.items()
    }


@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda: from_slices((X, Y)),
        lambda: from_slices((X, Y[:, None] * 1.0)).batch(7),
        lambda: from_slices((X, np.eye(3)[Y])),
        lambda: from_slices((X, np.eye(3)[Y], np.ones(30))).batch(3, drop_remainder=True),
        lambda: from_slices((X, Y.astype(str))).filter(lambda *_: True),
        lambda: from_slices({"id": Y.astype(str), "image": X, "label": Y}).batch(1),
        lambda: from_slices((X, Y)).repeat().filter(lambda *_: True).take(30),
    ],
)
def test_every_element_form_gives_the_splits_of_arrays(build_dataset):
    dataset = build_dataset().shuffle(30)
    first, second = km.load_data(dataset), km.load_data(dataset)
    assert list_samples(first) == list_samples(km.load_data((X, Y)))
    assert first.fingerprint == second.fingerprint


def test_one_hot_sample_with_as_many_classes_as_rows_is_not_a_batch():
    labels = np.arange(30) % 8
    data = km.load_data(from_slices((X, np.eye(8)[labels])))
    assert list_samples(data) == list_samples(km.load_data((X, labels)))


def test_mapping_keeps_splits_on_disk_and_unifies_pixel_ranges():
    scaled, test_labels = (X / 255).astype("float32"), np.r_[Y[24:29], -1]
    data = km.load_data(
        {
            "train": from_slices((scaled[:18], Y[:18])),
            "validation": from_slices((scaled[18:24], Y[18:24])),
            "test": from_slices((X[24:], test_labels)),
            "class_names": ["r", "g", "b"],
        }
    )
    assert data.pixel_range == (0, 1) and data.class_names == ["r", "g", "b"]
    assert isinstance(data.train.store._bytes, DiskArray) and len(data.test) == 5
    for split, start in ((data.train, 0), (data.val, 18), (data.test, 24)):
        rows = [start + int(origin.split("[")[1][:-1]) for origin in split.origins]
        np.testing.assert_allclose(split.images(), scaled[rows], atol=1e-6)
        np.testing.assert_array_equal(split.labels, Y[rows])


def test_keras_loader_supplies_class_names_and_the_file_of_each_shuffled_image(tmp_path):
    photos = write_photos(tmp_path, count=30)
    options = {"image_size": (8, 8), "batch_size": 4, "label_mode": "categorical", "verbose": False}
    dataset = keras.utils.image_dataset_from_directory(photos, **options)
    assert km.load_data(dataset.map(lambda x, y: (x, y[:, ::-1]))).class_names == ["0", "1", "2"]
    data = km.load_data(dataset.skip(1).cache().prefetch(2))
    assert data.class_names == ["a", "b", "c"]
    rows = [int(file[-7:-4]) for file in data.train.origins]
    np.testing.assert_array_equal(data.train.images(), X[rows])
    np.testing.assert_array_equal(data.train.labels, Y[rows])
    splits = {
        name: keras.utils.image_dataset_from_directory(photos, class_names=names, **options)
        for name, names in (("train", ["a", "b", "c"]), ("test", ["b", "c"]))
    }
    with pytest.raises(ValueError, match="same `class_names`"):
        km.load_data(splits)


def test_mixed_sizes_need_an_image_size():
    dataset = from_slices((X, Y)).map(lambda x, y: (x[: 4 + 2 * y], y))
    with pytest.raises(ValueError, match="images of one shape .* `image_size`"):
        km.load_data(dataset)
    data = km.load_data(dataset, image_size=6)
    assert data.image_shape == (6, 6, 3) and data.preprocessing.photos
    np.testing.assert_array_equal(data.train.images().mean((1, 2)).argmax(1), data.train.labels)


def create_cyclic_generator():
    signature = tf.TensorSpec(X.shape, "uint8"), tf.TensorSpec(Y.shape, "int64")
    return tf.data.Dataset.from_generator(
        lambda: itertools.repeat((X, Y)), output_signature=signature
    )


@pytest.mark.parametrize(
    ("build_source", "message"),
    [
        (lambda: from_slices((X, Y)).repeat().batch(4), "Remove `repeat"),
        (lambda: from_slices((X, Y)).repeat().filter(lambda *_: True).batch(4), "Remove `repeat"),
        (create_cyclic_generator, "appears to be infinite"),
        (lambda: from_slices((X, Y)).repeat(limits.MAX_SAMPLES).batch(4), "at most 2,000,000"),
        (lambda: from_slices((X, Y)).take(0), "empty data set"),
        (lambda: from_slices(X), r"of \(x, y\)"),
        (lambda: from_slices((X * np.nan, Y)), "finite values"),
        (lambda: [from_slices((X, Y))] * 2, "a list of data sets"),
        (lambda: {"test": from_slices((X, Y))}, "a train split"),
    ],
)
def test_invalid_dataset_is_rejected(build_source, message):
    with pytest.raises(ValueError, match=message):
        km.load_data(build_source())


def test_interrupted_training_resumes_on_a_reshuffled_dataset(no_rendering, no_tracing, tmp_path):
    def interrupt_second_epoch(epoch, _):
        epochs.append(epoch)
        if epochs == [0, 1]:
            raise KeyboardInterrupt

    dataset, epochs = from_slices((X / 255, Y)).shuffle(30).batch(8), []
    settings = km.Settings(backbone="linear", optimizer="adam", epochs=2, steps_per_epoch=2)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_second_epoch)]
    with pytest.raises(KeyboardInterrupt):
        km.train(dataset, tmp_path, settings, callbacks=callbacks)
    km.train(dataset, tmp_path, settings, callbacks=callbacks)
    assert epochs == [0, 1, 1]
    actual, expected = km.evaluate(tmp_path, {"test": dataset}), km.evaluate(tmp_path, (X / 255, Y))
    for name in ("per_class_accuracy", "calibration_error", "trained_on"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-5)


def test_multi_hot_rows_stay_with_their_images():
    rows = np.eye(3, dtype="uint8")[Y] | np.eye(3, dtype="uint8")[np.arange(30) // 10]
    data = km.load_data(from_slices((X, rows)).shuffle(30).batch(4))
    indices = {image.tobytes(): index for index, image in enumerate(X)}
    for split in data.splits.values():
        expected = rows[[indices[image.tobytes()] for image in split.images()]]
        np.testing.assert_array_equal(split.labels, expected)
