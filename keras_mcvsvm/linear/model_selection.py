"""The regularization path, and cross-validation on it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_mcvsvm.data.groups import compute_group_labels
from keras_mcvsvm.data.stratification import assign_multi_label_folds
from keras_mcvsvm.linear.lbfgs import ConvergenceError
from keras_mcvsvm.linear.solver import LinearProblem

COARSE_TOLERANCE = 1e-2  # This suffices for ranking solutions.
_FOLD_COUNT = 5
_SUFFICIENT_HELD_OUT_SAMPLES = 2000  # `select_l2` skips further folds after this many.
_MAX_WORSE_SOLUTIONS = 2
# The grid runs from this multiple of the mean feature variance to that of the median variance.
_MAX_L2_FACTOR, _MIN_L2_FACTOR, _L2_STEP = 300.0, 1e-4, math.sqrt(10)

type Scorer = Callable[[np.ndarray, np.ndarray], float]  # It maps a kernel and a bias to a score.


class Solution(NamedTuple):
    l2: float
    kernel: np.ndarray
    bias: np.ndarray
    score: float


def solve_l2_path(
    problem: LinearProblem, l2_values: Iterable[float], scorer: Scorer, tolerance: float = 1e-6
) -> Iterator[Solution]:
    """Solves for decreasing `l2_values`, until one fails or two in a row are not the best."""
    scores: list[float] = []
    for l2 in map(float, l2_values):
        try:
            kernel, bias = (array.astype("float32") for array in problem.solve(l2, tolerance))
        except ConvergenceError:  # Weaker regularization would not converge either.
            if not scores:
                raise
            return
        scores.append(scorer(kernel, bias))
        yield Solution(l2, kernel, bias, scores[-1])
        if max(scores[-_MAX_WORSE_SOLUTIONS:]) < max(scores):
            return


def select_l2(problem: LinearProblem, folds: np.ndarray | None = None) -> float:
    """Returns the strength with the lowest held-out loss, from a grid that fits the problem."""
    if not len(problem.variances):
        return 0.0
    unit = problem.hinge_curvature * problem.weights.mean()
    max_l2 = _MAX_L2_FACTOR * problem.variances.mean()
    count = math.ceil(math.log(max_l2 / (_MIN_L2_FACTOR * np.median(problem.variances)), _L2_STEP))
    l2_values = unit * max_l2 * _L2_STEP ** -np.arange(count)
    folds = assign_folds(problem.labels) if folds is None else folds
    total_scores, held_out_count = np.zeros(count), 0
    for fold in range(folds.max() + 1):
        if held_out_count < _SUFFICIENT_HELD_OUT_SAMPLES:
            total_scores += _score_fold(problem, folds == fold, l2_values)
            held_out_count += int(np.sum(folds == fold))
    if not held_out_count:  # Every class has one sample.
        return float(unit * problem.variances.mean())
    return float(l2_values[total_scores.argmax()])


def _score_fold(problem: LinearProblem, held_out: np.ndarray, l2_values: np.ndarray) -> np.ndarray:
    """Returns the negated held-out loss for each strength; the last one after an early stop."""
    fold_problem, scores = problem.exclude_samples(held_out), []

    def score_solution(*_: np.ndarray) -> float:
        return -problem.loss(fold_problem.compute_scores(), problem.weights * held_out)[0]

    with contextlib.suppress(ConvergenceError):
        for solution in solve_l2_path(fold_problem, l2_values, score_solution, COARSE_TOLERANCE):
            scores.append(solution.score)
    return np.pad(scores or [0.0], (0, len(l2_values) - max(len(scores), 1)), "edge")


def assign_folds(labels: np.ndarray) -> np.ndarray:
    """Returns stratified fold indices, with -1 for the only sample of a class index."""
    if labels.ndim == 2:
        return assign_multi_label_folds(labels, _FOLD_COUNT)
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.bincount(labels)[labels] > 1))
    order = order[np.argsort(labels[order], kind="stable")]
    folds = np.full(len(labels), -1)
    folds[order] = np.arange(len(order)) % _FOLD_COUNT
    return folds


def assign_group_folds(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns a fold per sample that is equal for equal `ids`, and -1 for a class's only group."""
    group_labels = compute_group_labels(labels, ids)
    folds = assign_folds(group_labels)
    if group_labels.ndim == 2 and (labels.ndim == 1 or len(folds) == 1):
        folds[group_labels[:, group_labels.sum(axis=0) == 1].any(axis=1)] = -1
        folds[folds >= 0] = np.unique(folds[folds >= 0], return_inverse=True)[1]
    return folds[ids]


def predict_out_of_fold(problem: LinearProblem, folds: np.ndarray, l2: float) -> np.ndarray:
    """Returns out-of-fold scores. Samples of fold -1 keep those of the latest solution."""
    scores = problem.compute_scores().astype("float32")
    mean_scores = scores.mean(axis=0)
    for fold in range(folds.max() + 1):
        # A warm start from the full solution would leak the held-out labels.
        fold_problem = problem.exclude_samples(folds == fold)
        fold_problem.solve(l2, COARSE_TOLERANCE)
        fold_scores = fold_problem.compute_scores()
        if problem.labels.ndim == 2:  # Holding out a rare label's positives lowers its intercept.
            fold_scores += mean_scores - fold_scores[folds != fold].mean(axis=0)
        scores[folds == fold] = fold_scores[folds == fold]
    return scores
