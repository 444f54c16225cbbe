"""Splits, folds and samples of multi-label data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_mcvsvm.data import stratification
from keras_mcvsvm.data.dataset import RawDataset, RawSplit, encode_multi_hot
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.data.splitting import split_dataset

seeds = st.integers(0, 2**16)


def make_rows(size, rates, seed=0):
    return (np.random.default_rng(seed).random((size, len(rates))) < rates).astype("uint8")


def split_rows(labels, images=None):
    if images is None:
        images = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, 1), "uint8")
    names, config = list("abcd"), PreprocessingConfig(images.shape[1:])
    return split_dataset(RawDataset({"train": RawSplit(images, labels)}, names, config))


@given(seeds, st.integers(2, 60), st.sampled_from([0.1, 0.2, 0.5]))
def test_every_label_keeps_a_training_sample(seed, size, fraction):
    labels = make_rows(size, [0.02, 0.05, 0.05, 0.1, 0.1, 0.5, 1], seed)
    kept = labels[~stratification.select_held_out(labels, fraction)]
    assert kept.any(axis=0).tolist() == labels.any(axis=0).tolist()


@given(seeds)
def test_one_hot_rows_are_held_out_like_class_indices(seed):
    labels = np.random.default_rng(seed).integers(6, size=40)
    actual = stratification.select_held_out(encode_multi_hot(labels, 6), 0.2)
    assert actual.tolist() == stratification.select_held_out(labels, 0.2).tolist()


def test_splits_hold_their_fraction_of_each_label_and_of_unlabeled_rows():
    labels = make_rows(500, [0.02, 0.06, 0.3, 0.5])
    data = split_rows(labels)

    def count_rows(rows):
        return np.r_[rows.sum(axis=0), np.sum(~rows.any(axis=1))]

    for split, fraction in ((data.test, 0.2), (data.val, 0.08), (data.train, 0.72)):
        assert np.array_equal(split.labels, labels[split.rows])
        np.testing.assert_allclose(count_rows(split.labels), fraction * count_rows(labels), atol=1)
    assert sorted(np.concatenate([s.rows for s in data.splits.values()])) == list(range(500))


def test_split_without_any_class_is_rejected():
    with pytest.raises(ValueError, match="split has a class"):
        split_rows(np.eye(40, 4, dtype="uint8"))


def test_duplicates_share_a_split():
    images = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 1), "uint8")
    labels = make_rows(50, [0.1, 0.2, 0.3, 0.5])
    data = split_rows(np.tile(labels, (2, 1)), np.tile(images, (2, 1, 1, 1)))
    for split in data.splits.values():
        assert set(np.unique(split.rows % 50, return_counts=True)[1]) == {2}


@given(seeds)
def test_folds_spread_each_label(seed):
    labels = make_rows(200, [0.02, 0.05, 0.1, 0.3], seed)
    folds = stratification.assign_multi_label_folds(labels, 5)
    counts = np.stack([labels[folds == fold].sum(axis=0, dtype=int) for fold in range(5)])
    assert np.ptp(counts, axis=0).max() <= 2
    assert np.ptp(counts[:, labels.sum(axis=0).argmin()]) <= 1
    assert np.ptp(np.bincount(folds)) <= 5


def test_sample_includes_rare_labels_and_imbalance_is_rejected():
    train = split_rows(make_rows(500, [0.01, 0.02, 0.3, 0.5])).train
    assert train.sample(10).labels.any(axis=0).all()
    with pytest.raises(ValueError, match=r"imbalance.*multi-label"):
        train.make_long_tailed(10)
