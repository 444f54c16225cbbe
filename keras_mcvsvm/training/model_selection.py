"""Selects the intermediate features' weight and the ridge by leave-one-out cross-validation.

With every hinge active, the MCVSVM spans the same directions as ridge regression, whose
leave-one-out scores have a closed form. Each candidate costs one factorization of shared products.
With groups, a whole group is left out at a time.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from keras_mcvsvm.data.dataset import encode_multi_hot
from keras_mcvsvm.inference.calibration import fit_temperature
from keras_mcvsvm.linear.samples import Samples

_INTERMEDIATE_WEIGHTS = (0.0, 0.1, 0.3, 1.0, 3.0)  # The final features have weight 1.
_RIDGES = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)  # Fractions of the total variance.
_START_INDICES, _DIRECTIONS = (1, 2), ((0, 1), (0, -1), (1, 0), (-1, 0), (1, -1))
# Intermediate features hurt most with few samples, where the estimate is noisiest. So each step in
# their weight must raise the total log-likelihood by this much.
_MIN_GAIN_PER_STEP = 0.5
_MAX_SCORED_SAMPLES = 2000


class ProbeParameters(NamedTuple):
    """The field names are keys under `chosen` in `metrics.json`."""

    earlier_weight: float
    ridge: float


def compute_column_scales(
    variances: np.ndarray, widths: Sequence[int], weight: float
) -> np.ndarray:
    """Returns factors that split a total variance of 1 among the feature blocks by their weight."""
    totals = np.add.reduceat(variances, np.cumsum([0, *widths[:-1]]))
    weights = np.array([1.0, *[weight] * (len(widths) - 1)]) * (totals > 0)
    fractions = weights / (weights.sum() or 1)
    return np.sqrt(fractions / np.where(totals > 0, totals, 1)).repeat(widths).astype("float32")


def select_probe_parameters(
    samples: Samples, widths: Sequence[int], group_ids: np.ndarray | None = None
) -> ProbeParameters:
    """Runs a local search on the grid, from typical values."""
    ridge = LeaveOneOutRidge(samples, widths, group_ids)
    labels, weights = samples.labels[ridge.indices], samples.weights[ridge.indices]
    unit_count = len(samples.labels if group_ids is None else np.unique(group_ids))
    # Leaving positives out lowers the intercept, which would count against a strong ridge.
    shifts = labels / max(len(samples.labels) - 1, 1)
    for block in ridge.blocks:
        shifts[block] = labels[block].sum(axis=0) / max(len(samples.labels) - len(block), 1)

    @functools.cache
    def compute_cost(row: int, column: int) -> float:
        scores = ridge.compute_scores(ProbeParameters(_INTERMEDIATE_WEIGHTS[row], _RIDGES[column]))
        if labels.ndim == 2:
            return -_compute_mean_correlation(scores + shifts, labels)
        penalty = _MIN_GAIN_PER_STEP * row / unit_count
        return fit_temperature(scores, labels, weights).negative_log_likelihood + penalty

    rows = range(len(_INTERMEDIATE_WEIGHTS) if len(widths) > 1 else 1)
    grid = set(itertools.product(rows, range(len(_RIDGES))))
    best, previous = (min(_START_INDICES[0], rows[-1]), _START_INDICES[1]), None
    while best != previous:
        previous = best
        for step in _DIRECTIONS:
            while (neighbor := (best[0] + step[0], best[1] + step[1])) in grid:
                if compute_cost(*neighbor) >= compute_cost(*best):
                    break
                best = neighbor
    return ProbeParameters(_INTERMEDIATE_WEIGHTS[best[0]], _RIDGES[best[1]])


def _compute_mean_correlation(scores: np.ndarray, labels: np.ndarray) -> float:
    """Averages the correlation of score and label over the columns with two of each value.

    It is scale-free like average precision, but far less noisy for a label with few positives.
    """
    counts = labels.sum(axis=0)
    x, y = (a[:, (counts > 1) & (counts < len(labels) - 1)] for a in (scores, labels))
    covariances = np.mean(x * (y - y.mean(axis=0)), axis=0)
    return float(np.sum(covariances / (x.std(axis=0) * y.std(axis=0) + 1e-12)) / max(x.shape[1], 1))


class LeaveOneOutRidge:
    """Weighted ridge regression on 0/1 label rows, in its dual form if that is smaller.

    Attributes:
        indices: The samples that are scored.
        blocks: The positions in `indices` of each group of two or more samples.
    """

    def __init__(
        self, samples: Samples, widths: Sequence[int], group_ids: np.ndarray | None = None
    ) -> None:
        self.weights = (samples.weights / samples.weights.sum()).astype("float32")
        self.roots, self.widths = np.sqrt(self.weights)[:, None], widths
        self.indices = np.random.default_rng(0).permutation(len(self.weights))[:_MAX_SCORED_SAMPLES]
        self.blocks: list[np.ndarray] = []
        if group_ids is not None:
            order = np.random.default_rng(0).permutation(group_ids.max() + 1)[group_ids]
            last = np.sort(order)[:_MAX_SCORED_SAMPLES][-1]
            self.indices = np.argsort(order, kind="stable")[: np.sum(order <= last)]
            starts = np.flatnonzero(np.diff(order[self.indices])) + 1
            self.blocks = [b for b in np.split(np.arange(len(self.indices)), starts) if len(b) > 1]
        one_hot = encode_multi_hot(samples.labels, samples.labels.max() + 1).astype("float32")
        self.targets = (one_hot - self.weights @ one_hot) * self.roots
        self.x = samples.features - self.weights @ samples.features
        self.x *= self.roots
        self.variances = np.einsum("nd,nd->d", self.x, self.x)
        self.is_dual = len(self.x) <= self.x.shape[1]
        if self.is_dual:
            self.x *= compute_column_scales(self.variances, widths, 1.0)
            self.products = [part @ part.T for part in np.split(self.x, widths[:1], axis=1)]
        else:
            self.products = [self.x.T @ self.x, self.x.T @ self.targets]

    def compute_scores(self, parameters: ProbeParameters) -> np.ndarray:
        """Returns the leave-one-out scores of the samples at `indices`."""
        solve = self._solve_dual if self.is_dual else self._solve_primal
        residuals, factor = solve(*parameters)
        # I minus the hat matrix is FᵀF in the dual form, and I - FᵀF in the primal form.
        diagonal, roots = np.einsum("nm,nm->m", factor, factor), self.roots[self.indices]
        one_minus_leverage = diagonal if self.is_dual else 1 - diagonal
        divisors = np.maximum(one_minus_leverage - self.weights[self.indices], 1e-6)[:, None]
        errors = residuals / divisors
        for block in self.blocks:
            columns, identity = factor[:, block].astype("float64"), np.eye(len(block))
            matrix = columns.T @ columns if self.is_dual else identity - columns.T @ columns
            matrix += 1e-6 * identity - roots[block] @ roots[block].T
            errors[block] = np.linalg.solve(matrix, residuals[block])
        return (self.targets[self.indices] - errors) / roots

    def _solve_dual(self, weight: float, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        matrix = self.products[0] + np.float32(weight) * self.products[1]
        matrix /= np.trace(matrix) or 1
        factor = _factorize_matrix(matrix, ridge)
        inverse = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)[0]
        residuals = ridge * (inverse.T @ (inverse @ self.targets))
        return residuals[self.indices], inverse[:, self.indices] * np.float32(ridge**0.5)

    def _solve_primal(self, weight: float, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        scales = compute_column_scales(self.variances, self.widths, weight)
        factor = _factorize_matrix(self.products[0] * scales * scales[:, None], ridge)
        rows, moments = (
            linalg.solve_triangular(factor, x * scales[:, None], lower=True, check_finite=False)
            for x in (self.x[self.indices].T, self.products[1])
        )
        return self.targets[self.indices] - rows.T @ moments, rows


def _factorize_matrix(matrix: np.ndarray, ridge: float) -> np.ndarray:
    matrix[np.diag_indices_from(matrix)] += ridge
    return linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
