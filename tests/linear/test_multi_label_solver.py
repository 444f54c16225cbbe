"""`fit_linear` on multi-hot rows."""

import keras
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support import assert_close, make_gradient_function, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.linear.objective import build_score_loss
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.ops.average_precision import compute_mean_average_precision


def make_samples(size=120, width=6, classes=3):
    rng = np.random.default_rng(0)
    labels = (rng.random((size, classes)) < np.linspace(0.1, 0.5, classes)).astype("uint8")
    return labels @ rng.normal(size=(classes, width)) + rng.normal(size=(size, width)), labels


def get_parameters(layer):
    return np.vstack(layer.get_weights())


@pytest.mark.parametrize(
    "loss_class, options",
    [
        (km.losses.MCVSVM, {}),
        (km.losses.MCVSVM, {"unbiased": False, "positive_weight": 3, "positive_margin": 2}),
        (km.losses.MulticlassSquaredHinge, {"margin": 2}),
    ],
)
def test_numpy_objective_equals_the_keras_loss(loss_class, options):
    rng, loss = np.random.default_rng(0), loss_class(multi_label=True, **options)
    labels = (rng.random((30, 4)) < [0, 0.2, 0.6, 1]).astype("uint8")
    scores = rng.normal(size=(30, 4)).astype("float32")
    weights = (rng.random(30) * (np.arange(30) > 3)).astype("float32")
    value, gradient = build_score_loss(loss, Samples(scores, labels, weights, 4))(scores, weights)
    assert value == pytest.approx(float(loss(labels, scores, weights)), rel=1e-5)
    differentiate = make_gradient_function(lambda x: loss(labels, x, weights))
    assert_close(differentiate(keras.ops.convert_to_tensor(scores)), gradient)


@pytest.mark.parametrize("encoding", ["0/1", "bool", "-1/+1"])
def test_each_output_is_the_binary_mcvsvm_of_its_column(encoding):
    x, y = make_samples()
    rows = {"0/1": y, "bool": y > 0, "-1/+1": 2 * y.astype(int) - 1}[encoding]
    options = {"l2": 0.05, "sample_weight": np.arange(len(y)) % 3}
    layer = km.fit_linear(x, rows, km.losses.MCVSVM(scale=1, multi_label=True), **options)
    binary = [km.fit_linear(x, column, km.losses.MCVSVM(scale=1), **options) for column in y.T]
    assert_close(get_parameters(layer), np.hstack([*map(get_parameters, binary)]), 5e-3)


def test_ignored_entry_affects_only_its_own_output():
    x, y = make_samples()
    rows = y.astype(int)
    rows[:40, 0] = -1
    loss = km.losses.MCVSVM(scale=1, multi_label=True, ignore_class=-1)
    actual = get_parameters(km.fit_linear(x, rows, loss, 0, tolerance=1e-7))
    for index, start in enumerate([40, 0]):
        expected = km.fit_linear(x[start:], y[start:, index], l2=0, tolerance=1e-7)
        assert_close(actual[:, [index]], get_parameters(expected), 2e-3)


def test_crossentropy_equals_one_vs_rest_logistic_regression():
    x, y = make_samples()
    layer = km.fit_linear(x, y, km.losses.Crossentropy(multi_label=True), 0.01, tolerance=1e-7)
    for index, column in enumerate(y.T):
        model = LogisticRegression(alpha=2 * 0.01 * y.size, tol=1e-9)  # Its loss is a sum.
        expected = model.fit(x, column).decision_function(x)
        assert_close(to_numpy(layer(x.astype("float32")))[:, index], expected, 2e-3)


def test_cross_validation_regularizes_a_problem_with_many_features():
    x, y = make_samples(400, 60)
    x += 2 * np.random.default_rng(1).normal(size=x.shape)

    def compute_test_metric(l2):
        layer = km.fit_linear(x[:60], y[:60], l2=l2, multi_label=True)
        return compute_mean_average_precision(to_numpy(layer(x[60:].astype("float32"))), y[60:])

    assert compute_test_metric(None) > compute_test_metric(1e-5) + 0.05


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "multi_label=True"),
        ({"multi_label": True, "loss": km.losses.MCVSVM()}, "loss.*multi_label=True"),
        ({"multi_label": True, "class_weight": "balanced"}, "class_weight"),
        ({"multi_label": True, "num_classes": 4}, "multi-hot rows of shape"),
    ],
)
def test_conflicting_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        km.fit_linear(*make_samples(), **options)
