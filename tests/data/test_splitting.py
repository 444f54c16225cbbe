"""Split assignment and near-duplicate detection."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_striped_images

import keras_mcvsvm as km
from keras_mcvsvm.data import duplicates

X, Y = make_striped_images()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(0, 1000))
def test_held_out_splits_are_stratified_deterministic_and_disjoint(sizes, seed):
    labels = np.repeat(range(len(sizes) + 1), [10, *sizes])
    images = np.random.default_rng(seed).integers(256, size=(len(labels), 4, 4), dtype="uint8")
    duplicated = (np.r_[images, images], np.r_[labels, labels])
    data = km.load_data(duplicated)
    unique_images = [{x.tobytes() for x in s.images()} for s in (data.train, data.val, data.test)]
    assert sum(map(len, unique_images)) == len(set.union(*unique_images)) == len(labels)
    assert set(data.train.labels) == set(labels)
    test_counts = np.bincount(data.test.labels, minlength=len(sizes) + 1) / 2
    assert np.abs(test_counts - 0.2 * np.bincount(labels)).max() <= 1
    np.testing.assert_array_equal(km.load_data(duplicated).val.rows, data.val.rows)


def test_sample_is_stratified():
    labels = np.repeat([0, 1], [50, 10])
    train = km.load_data(
        {"x": X, "y": labels, "x_val": X, "y_val": labels, "x_test": X, "y_test": labels}
    ).train
    assert list(np.bincount(train.sample(12).labels)) == [10, 2]


def get_split_assignments(data):
    return {origin: name for name, split in data.splits.items() for origin in split.origins}


@given(st.integers(8, 60), st.integers(0, 1000))
def test_adding_one_image_moves_at_most_two_others(count, seed):
    images, labels = make_striped_images(count + 2, seed=seed)
    before = km.load_data((images[1:], labels[1:]))
    after = km.load_data((images, labels))
    assignments = [
        {x.tobytes(): name for name, s in data.splits.items() for x in s.images()}
        for data in (before, after)
    ]
    assert sum(assignments[1][image] != name for image, name in assignments[0].items()) <= 2


def make_smooth_image(seed, side=96):
    tiles = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype="uint8")
    return Image.fromarray(tiles).resize((side, side), Image.Resampling.BICUBIC)


def test_split_assignment_ignores_file_name_and_image_size(tmp_path):
    for seed in range(40):
        for directory, name in (
            ("original", f"{seed}.png"),
            ("renamed", f"{99 - seed}_{seed}.png"),
        ):
            (tmp_path / directory / str(seed % 2)).mkdir(parents=True, exist_ok=True)
            make_smooth_image(seed).save(tmp_path / directory / str(seed % 2) / name)
    test_ids = [
        {
            Path(origin).stem.split("_")[-1]
            for origin in km.load_data(tmp_path / directory, size).test.origins
        }
        for directory, size in (("original", 96), ("renamed", 20))
    ]
    assert test_ids[0] == test_ids[1] and len(test_ids[0]) == 8


@pytest.mark.parametrize("side", [32, 96])
def test_reencoded_and_resized_images_share_a_split(side, tmp_path):
    for seed in range(30):
        directory, image = tmp_path / str(seed % 2), make_smooth_image(seed, side)
        directory.mkdir(exist_ok=True)
        image.save(directory / f"{seed}.png")
        image.save(directory / f"{seed}.jpg", quality=60)
        image.resize((side * 3 // 4, side * 3 // 4)).save(directory / f"{seed}.webp")
    assignments = {}
    for origin, name in get_split_assignments(km.load_data(tmp_path, side)).items():
        assignments.setdefault(Path(origin).stem, set()).add(name)
    assert (
        sorted(map(tuple, assignments.values()))
        == [("test",)] * 6 + [("train",)] * 22 + [("val",)] * 2
    )


def test_class_of_near_identical_images_can_be_split(caplog):
    noise = np.random.default_rng(0).integers(2, size=(40, 96, 96, 3), dtype="uint8")
    with caplog.at_level("INFO", "keras_mcvsvm"):
        data = km.load_data((np.asarray(make_smooth_image(0)) ^ noise, np.arange(40) % 2))
    assert len(data.test) == 8 and "40 images share a static scene" in caplog.text


def test_duplicates_across_supplied_splits_and_classes_are_counted():
    new_images, labels = make_striped_images(4, seed=1)
    content = {
        "x": np.r_[X, X[10:11]],
        "y": np.r_[Y, Y[10] + 1],
        "x_val": new_images[:2],
        "y_val": labels[:2],
    }
    data = km.load_data(
        {**content, "x_test": np.r_[X[:3] ^ 1, new_images[1:]], "y_test": np.r_[Y[:3], labels[1:]]}
    )
    expected = {"test_in_another_split": 4, "val_in_another_split": 1, "under_two_classes": 2}
    assert duplicates.count_duplicates(data) == expected
