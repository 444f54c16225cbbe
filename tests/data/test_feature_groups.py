"""Clusters of features become groups only if they are many and distinct."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, silhouette_samples

from keras_mcvsvm.data import feature_groups
from keras_mcvsvm.data.feature_groups import find_feature_groups


def draw_clusters(cluster_count, size, deviation=0.3):
    """Returns features, labels and cluster ids, with `cluster_count` clusters per class."""
    rng, ids = np.random.default_rng(0), np.arange(2 * cluster_count).repeat(size)
    centers = rng.normal(size=(2 * cluster_count, 64))
    return centers[ids] + rng.normal(0, deviation, (len(ids), 64)), ids % 2, ids


@pytest.mark.parametrize(("block_size", "min_agreement"), [(1000, 1), (50, 0.8)])
def test_distinct_clusters_are_recovered(monkeypatch, block_size, min_agreement):
    monkeypatch.setattr(feature_groups, "_MAX_BLOCK_SIZE", block_size)
    x, y, expected = draw_clusters(30, 4)
    actual = find_feature_groups(x, y, np.arange(len(y)))
    assert adjusted_rand_score(expected, actual) >= min_agreement


@pytest.mark.parametrize(
    "arguments", [(120, 1), (2, 60), (30, 4, 2.0)], ids=["independent", "two kinds", "overlapping"]
)
def test_no_groups_without_many_distinct_clusters(arguments):
    x, y, _ = draw_clusters(*arguments)
    assert find_feature_groups(x, y, np.arange(len(y))) is None


def test_low_dimensional_features_have_no_groups():
    x, y = np.random.default_rng(0).normal(size=(80, 3)), np.arange(80) % 2
    assert find_feature_groups(x, y, np.arange(80)) is None


def test_near_duplicates_are_not_clusters():
    x, y, ids = draw_clusters(30, 4, 0.01)
    assert find_feature_groups(x, y, ids) is None


def test_silhouettes_match_scikit_learn():
    x, _, ids = (array[2:] for array in draw_clusters(4, 3, 1.0))
    distances = np.linalg.norm(x[:, None] - x, axis=2)
    expected = silhouette_samples(distances, ids, metric="precomputed")
    np.testing.assert_allclose(feature_groups._compute_silhouettes(distances, ids), expected)
