"""`UnknownScore`, the out-of-distribution score."""

import keras
import numpy as np
import pytest
from support import assert_close, make_blobs, to_numpy

import keras_mcvsvm as km


def fit_unknown_score(size=600, classes=3):
    x, y = make_blobs(3 * size, 12, classes)
    x = x * np.geomspace(0.2, 2, 12, dtype="float32")
    scores = to_numpy(km.fit_linear(x[:size], y[:size], l2=0.01)(x))
    val, test = slice(size, 2 * size), slice(2 * size, None)
    layer = km.layers.UnknownScore().adapt(x[:size], y[:size], x[val], scores[val])
    return layer, (x[:size], y[:size]), (x[val], scores[val]), (x[test], scores[test])


@pytest.mark.backend
def test_score_combines_mahalanobis_distance_and_max_logit():
    layer, (x, y), val, test = fit_unknown_score()

    def normalize_rows(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    means = np.stack([normalize_rows(x[y == k]).mean(axis=0) for k in range(3)])
    scatter = np.cov((normalize_rows(x) - means[y]).T, bias=True)
    inverse = np.linalg.inv(scatter + 3 * np.trace(scatter) / 12 * np.eye(12))

    def compute_components(features, scores):
        deviations = normalize_rows(features)[:, None] - means
        return np.c_[
            np.sqrt(np.einsum("nkd,de,nke->nk", deviations, inverse, deviations).min(1)),
            scores.max(1),
        ]

    components = compute_components(*val)
    standardized = (compute_components(*test) - components.mean(axis=0)) / components.std(axis=0)
    assert_close(layer(list(test)), standardized @ [2 / 3, -1 / 3], 2e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_threshold_accepts_95_percent_and_rejects_outliers(classes):
    layer, _, val, test = fit_unknown_score(classes=classes)
    assert np.mean(to_numpy(layer(list(val))) <= layer.threshold) == pytest.approx(0.95, abs=0.004)
    assert np.mean(to_numpy(layer(list(test))) <= layer.threshold) == pytest.approx(0.95, abs=0.03)
    outliers = np.random.default_rng(1).normal(size=(600, 12)).astype("float32")
    assert np.mean(to_numpy(layer([outliers, test[1]])) > layer.threshold) > 0.95


def test_layer_is_serializable_and_not_trainable(tmp_path):
    layer, _, _, test = fit_unknown_score(60)
    inputs = [keras.Input((12,)), keras.Input((3,))]
    keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.predict(list(test), verbose=0), to_numpy(layer(list(test))))
    assert loaded.layers[-1].threshold == layer.threshold and not loaded.trainable_weights


def test_unfitted_layer_returns_nan_and_invalid_labels_raise():
    x, y = make_blobs(30)
    assert np.isnan(to_numpy(km.layers.UnknownScore()([x, x[:, :3]]))).all()
    with pytest.raises(ValueError, match="labels"):
        km.layers.UnknownScore().adapt(x, y + 1, x, x[:, :3])


def test_proximity_to_outlier_increases_distance():
    default_layer, (x, y), val, test = fit_unknown_score()
    distances = default_layer.compute_distances(test[0])
    index = [np.argsort(distances)[480]]
    sample = [test[0][index], test[1][index]]
    with_outlier = km.layers.UnknownScore().adapt(x, y, *val, outlier_features=sample[0])
    assert_close(with_outlier.compute_distances(sample[0]), 2 * distances[index], 0.01)
    assert (
        to_numpy(with_outlier(sample)) > with_outlier.threshold
        and to_numpy(default_layer(sample)) < default_layer.threshold
    )
