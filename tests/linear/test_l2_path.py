"""The regularization path that every selection of `l2` uses."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support import assert_close, make_blobs

import keras_mcvsvm as km
from keras_mcvsvm.linear.model_selection import solve_l2_path
from keras_mcvsvm.linear.samples import parse_samples
from keras_mcvsvm.linear.solver import LinearProblem

X, Y = make_blobs(120, spread=0.6)
L2_VALUES = [10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4]


def solve_path(loss, l2_values, scorer):
    return list(solve_l2_path(LinearProblem(parse_samples(X, Y), loss), l2_values, scorer))


def compute_kernel_norm(kernel, bias):
    """A score that rises as `l2` falls, so that the path does not stop early."""
    return float(np.linalg.norm(kernel))


@pytest.mark.parametrize("loss", [km.losses.MCVSVM(), km.losses.MulticlassSquaredHinge()])
def test_each_solution_matches_cold_start(loss):
    solutions = solve_path(loss, L2_VALUES, compute_kernel_norm)
    assert [solution.l2 for solution in solutions] == L2_VALUES
    for l2, kernel, bias, score in solutions:
        expected_kernel, expected_bias = km.fit_linear(X, Y, loss, l2).get_weights()
        assert_close(kernel, expected_kernel, 5e-3)
        assert_close(bias, expected_bias, 5e-3)
        assert score == compute_kernel_norm(kernel, bias)


def test_crossentropy_path_matches_logistic_regression():
    solutions = solve_path(km.losses.Crossentropy(), L2_VALUES[:4], compute_kernel_norm)
    for l2, solution in zip(L2_VALUES[:4], solutions, strict=True):
        expected = LogisticRegression(alpha=2 * l2 * len(X), tol=1e-8).fit(X, Y)
        assert_close(solution.kernel, expected.coef_.T, 5e-3)


@pytest.mark.parametrize(
    ("scores", "expected_count"),
    [
        pytest.param([1, 2, 3, 4, 5, 6], 6, id="rising"),
        pytest.param([1, 1, 1, 1, 1, 1], 6, id="ties"),
        pytest.param([3, 2, 1, 9, 9, 9], 3, id="falling"),
        pytest.param([1, 5, 2, 4, 9, 9], 4, id="rising below the best"),
        pytest.param([5, 4, 6, 5, 5, 9], 5, id="new best resets the count"),
        pytest.param([5, 4, 5, 4, 5, 4], 6, id="tie resets the count"),
    ],
)
def test_path_stops_after_two_consecutive_scores_below_best(scores, expected_count):
    remaining_scores, remaining_l2_values = iter(scores), iter(L2_VALUES)
    loss = km.losses.MCVSVM()
    solutions = solve_path(loss, remaining_l2_values, lambda *_: next(remaining_scores))
    assert [solution.score for solution in solutions] == scores[:expected_count]
    assert list(remaining_l2_values) == L2_VALUES[expected_count:]
