"""`fit_linear` against scikit-learn and NumPy references."""

import keras
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from support import assert_close, make_blobs, make_gradient_function, make_random_batch, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.linear import ConvergenceError, solver
from keras_mcvsvm.linear.samples import parse_samples

SVM = km.losses.MulticlassSquaredHinge(positive_weight=1)


def compute_svm_objective(x, y, kernel, bias, l2):
    kernel = np.asarray(kernel, "float64")
    return reference.compute_hinges(x @ kernel + bias, y).mean() + l2 * np.sum(kernel**2)


def fit_liblinear(x, y, c):
    # A large intercept scaling nearly removes liblinear's penalty on the intercept.
    svc = LinearSVC(C=c, dual=False, tol=1e-12, intercept_scaling=300, max_iter=10_000).fit(x, y)
    return svc.coef_.T, svc.intercept_


@pytest.mark.parametrize(
    ("size", "width", "classes", "l2"),
    [(300, 8, 2, 0.01), (300, 8, 4, 0.01), (40, 200, 3, 0.1), (200, 30, 3, 1e-4)],
)
def test_squared_hinge_optimum_matches_linear_svc(size, width, classes, l2):
    x, y = make_blobs(size, width, classes, spread=0.6)
    actual = compute_svm_objective(x, y, *km.fit_linear(x, y, SVM, l2).get_weights(), l2)
    assert_close(
        actual, compute_svm_objective(x, y, *fit_liblinear(x, y, 1 / (2 * l2 * size)), l2), 1e-4
    )


@pytest.mark.backend
def test_binary_mcvsvm_equals_svm_on_scatter_whitened_features():
    x, y = make_blobs(200, 6, 2, spread=0.6)
    x = x @ np.random.default_rng(1).normal(size=(6, 6))
    whitener = np.linalg.inv(np.linalg.cholesky(reference.compute_scatter_matrix(x, y))).T
    kernel, bias = fit_liblinear(x @ whitener, y, 3 / 200)
    layer = km.fit_linear(x, 2 * y - 1, km.losses.MCVSVM(3.0, unbiased=False), l2=0)
    expected = reference.compute_energy(x, y, whitener @ kernel, bias, penalty=3)
    assert_close(reference.compute_energy(x, y, *layer.get_weights(), penalty=3), expected, 1e-4)


@pytest.mark.backend
@pytest.mark.parametrize("form", ["ovr", "weston_watkins"])
def test_multi_class_solution_has_zero_gradient(form):
    x, y = make_blobs(60, 4, 3, spread=1)
    loss = km.losses.MCVSVM(1, multi_class=form, positive_weight=1, reduction="sum")
    kernel, bias = km.fit_linear(x, np.eye(3)[y], loss, l2=0.02).get_weights()

    def compute_objective(w):
        return reference.compute_energy(x, y, w, bias, 1, True, multi_class=form) + 0.02 * np.sum(
            w**2
        )

    assert np.abs(reference.compute_numeric_gradient(compute_objective, kernel)).max() < 2e-3


@pytest.mark.backend
def test_crossentropy_matches_logistic_regression():
    x, y = make_blobs(spread=0.6)
    layer = km.fit_linear(x, y, km.losses.Crossentropy(), l2=0.01)
    expected = LogisticRegression(alpha=2 * 0.01 * len(x), tol=1e-8).fit(x, y)
    assert_close(layer.kernel, expected.coef_.T, 2e-3)


def test_warm_start_does_not_change_solution():
    x, y = make_blobs(spread=0.6)
    problem = solver.LinearProblem(parse_samples(x, y), km.losses.MCVSVM())
    problem.solve(10)
    assert_close(problem.solve(0.01)[0], km.fit_linear(x, y, l2=0.01).get_weights()[0], 2e-3)


@pytest.mark.parametrize("max_float64_values", [0, 2**23])
def test_solution_is_invariant_to_constant_duplicate_and_rescaled_features(
    monkeypatch, max_float64_values
):
    monkeypatch.setattr(solver, "_MAX_FLOAT64_VALUES", max_float64_values)
    x, y = make_blobs(300, 5, spread=0.8)
    ill_conditioned = np.c_[
        x * [1e-6, 1e-3, 1, 1e3, 1e6] + [0, 0, 100, 0, 0], np.full(300, 0.1), x[:, 0]
    ]
    expected = to_numpy(km.fit_linear(x, y, l2=0)(x))
    layer = km.fit_linear(ill_conditioned, y, l2=0)
    assert_close(layer(ill_conditioned), expected, 5e-3)
    assert not layer.get_weights()[0][5].any()


def test_wide_problem_needs_no_square_feature_matrix():
    x, y = make_blobs(12, 100_000)
    assert (to_numpy(km.fit_linear(x, y)(x)).argmax(1) == y).all()


@pytest.mark.backend
def test_ignore_class_excludes_samples():
    x, y = make_blobs(spread=0.5)
    labels = np.where(np.arange(300) < 50, 255, y)
    layer = km.fit_linear(x, labels, km.losses.MCVSVM(ignore_class=255))
    assert_close(layer.kernel, km.fit_linear(x[50:], y[50:]).get_weights()[0], 1e-3)


@pytest.mark.backend
def test_returned_layer_saves_and_loads_in_model(tmp_path):
    x, y = make_blobs()
    backbone = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu")])
    model = keras.Sequential([keras.Input((8,)), backbone, km.fit_linear(backbone(x), y)])
    model.save(tmp_path / "model.keras")
    scores = keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)
    assert np.mean(scores.argmax(1) == y) > 0.95


def make_correlated_classes(size):
    """Returns training and test data with noisy, correlated features, like a network's."""
    x, y = make_blobs(size + 1000, 20, 5, spread=0.7)
    rng = np.random.default_rng(1)
    x = np.maximum(x @ rng.normal(size=(20, 100)) + 6 * rng.normal(size=(len(x), 100)), 0)
    return x[:size], y[:size], x[size:], y[size:]


@pytest.mark.parametrize("size", [100, 600])
def test_selected_l2_is_as_accurate_as_logistic_regression(size):
    x, y, x_test, y_test = make_correlated_classes(size)

    def compute_accuracy(layer):
        return np.mean(to_numpy(layer(x_test)).argmax(1) == y_test)

    accuracy = compute_accuracy(km.fit_linear(x, y))
    assert accuracy >= LogisticRegression(max_iter=2000).fit(x, y).score(x_test, y_test)
    assert size > 100 or accuracy > compute_accuracy(km.fit_linear(x, y, l2=1e-4)) + 0.1


def test_selected_l2_scales_with_features_and_is_logged(caplog):
    x, y, *_ = make_correlated_classes(100)
    with caplog.at_level("INFO", "keras_mcvsvm"):
        unscaled, scaled = km.fit_linear(x, y), km.fit_linear(x / 1000, y)
    assert_close(scaled.kernel_regularizer.l2 * 1e6, unscaled.kernel_regularizer.l2)
    assert_close(scaled(x / 1000), to_numpy(unscaled(x)), 1e-2)
    assert f"l2={unscaled.kernel_regularizer.l2:.3g}" in caplog.text


def test_sample_and_class_weights_match_scikit_learn():
    x, y = make_blobs(200, spread=0.6)
    y[:40] = 0
    weights = np.random.default_rng(0).integers(3, size=200)
    options = {"sample_weight": weights, "class_weight": {1: 3.0}}
    layer = km.fit_linear(x, y, km.losses.Crossentropy(), 0.01, **options)
    expected = LogisticRegression(alpha=2 * 0.01 * 200, class_weight={1: 3.0}, tol=1e-8)
    assert_close(layer.kernel, expected.fit(x, y, weights).coef_.T, 5e-3)

    layer = km.fit_linear(x, y, km.losses.Crossentropy(), 0.01, class_weight="balanced")
    assert_close(layer.kernel, expected.set_params(class_weight="balanced").fit(x, y).coef_.T, 5e-3)


def test_sample_weight_of_two_equals_duplicated_sample():
    x, y = make_blobs(60, spread=0.6)
    loss, indices = km.losses.MCVSVM(unbiased=False), np.r_[np.arange(60), np.arange(20)]
    expected = km.fit_linear(x[indices], y[indices], loss, 0.01).get_weights()[0]
    weights = np.bincount(indices) * 60 / 80
    assert_close(km.fit_linear(x, y, loss, 0.01, sample_weight=weights).kernel, expected, 5e-3)


def test_iteration_limit_raises_convergence_error():
    with pytest.raises(ConvergenceError, match="did not converge"):
        km.fit_linear(*make_blobs(), l2=1e-4, max_iterations=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": km.losses.MulticlassHinge()}, "not differentiable"),
        ({"loss": km.losses.MCVSVM(multi_class="crammer_singer")}, "not differentiable"),
        ({"loss": "mse"}, "not differentiable"),
        ({"l2": -1}, "l2"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight"),
        ({"sample_weight": [1, 0, 0]}, "two or more"),
        ({"class_weight": {5: 1}}, "class_weight"),
        ({"labels": [100_001, 200_002, 200_002]}, "at most 1,000 unused"),
        ({"features": [[0, 1], [1, np.nan], [2, 2]]}, "Column 1"),
        ({"features": np.zeros((3, 2, 2))}, "features.shape"),
        ({"labels": [0, 1]}, "features.shape"),
        ({"labels": [1, 1, 1]}, "two or more"),
        ({"labels": [0, 2, 1.5]}, "1.5"),
        ({"labels": ["a", "b", "a"]}, "numbers"),
        ({"features": np.broadcast_to(0, (20_000,) * 2), "labels": np.zeros(20_000)}, "16384"),
    ],
)
def test_invalid_argument_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        km.fit_linear(**{"features": np.eye(3), "labels": [0, 1, 1], **change})


@pytest.mark.backend
@pytest.mark.parametrize(
    "loss",
    [
        km.losses.MCVSVM(),
        km.losses.MCVSVM(0.3, unbiased=False, margin=2, positive_weight=3),
        km.losses.MulticlassSquaredHinge(positive_margin=1.5),
    ],
)
@given(seed=st.integers(0, 999))
@settings(max_examples=4)
def test_numpy_loss_matches_keras_loss(loss, seed):
    labels, scores = make_random_batch(24, 5, seed)
    weights = np.random.default_rng(seed).integers(3, size=24).astype("float32")
    problem = solver.LinearProblem(parse_samples(np.eye(24), labels, num_classes=5), loss)
    value, gradient = problem.loss(2 * scores, weights)
    tensor = keras.ops.convert_to_tensor(2 * scores)
    compute_gradient = make_gradient_function(lambda s: loss(labels, s, weights))
    assert_close(value, to_numpy(loss(labels, tensor, weights)))
    assert_close(gradient, to_numpy(compute_gradient(tensor)))


def test_subsampled_preconditioner_gives_same_optimum(monkeypatch):
    x, y = make_blobs(600, spread=0.6)
    x[5:, 0] = 0  # This feature is zero in most of the Hessian's sample.
    expected = km.fit_linear(x, y, l2=1e-4).get_weights()[0]
    monkeypatch.setattr(solver, "_MIN_HESSIAN_SAMPLES", 40)
    assert_close(km.fit_linear(x, y, l2=1e-4).kernel, expected, 5e-3)
