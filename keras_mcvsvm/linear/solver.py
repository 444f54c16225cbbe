"""The convex problem of a linear layer on fixed features, solved by preconditioned L-BFGS."""

import copy
import functools

import keras
import numpy as np
import scipy.linalg
import scipy.sparse

from keras_mcvsvm.linear.lbfgs import limit_blas_threads, minimize_lbfgs
from keras_mcvsvm.linear.objective import build_score_loss
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.losses import MCVSVM, Crossentropy, is_smooth
from keras_mcvsvm.validation import raise_invalid_argument

_MAX_FLOAT64_VALUES = 2**23  # Larger problems are held in float32.
_ROW_CHUNK_SIZE, _CACHE_CHUNK_SIZE = 4096, 2**17
# This many samples per feature, or in total, estimate the Hessian well enough to precondition.
_SAMPLES_PER_FEATURE, _MIN_HESSIAN_SAMPLES = 3, 8192

type Head = tuple[np.ndarray, np.ndarray]  # A kernel and a bias.


class LinearProblem:
    """Samples and a loss, preprocessed once so that several L2 strengths are cheap to solve.

    The solver works on standardized features, in coordinates where the Hessian with every hinge
    active is the identity. With `precise=False`, small problems are held in float32 too.

    Attributes:
        loss: Maps scores and sample weights to the weighted mean loss and its gradient.
        loss_scale: The loss's scale relative to the plain squared hinge or energy.
        hinge_curvature: Half the loss's second derivative in one score, without the scatter.
        ridge_unit: The same with the scatter. This `l2` acts like adding 1 to every variance.
    """

    def __init__(self, samples: Samples, loss: keras.Loss, precise: bool = True) -> None:
        if not is_smooth(loss):
            expected = (
                "a squared keras_mcvsvm loss, one-vs-rest or Weston-Watkins; L-BFGS stalls where "
                "the others are not differentiable, so train them with `model.fit`"
            )
            received = loss.get_config() if isinstance(loss, keras.Loss) else loss
            raise_invalid_argument("loss", expected, received)
        if (samples.labels == samples.labels[:1]).all():
            raise ValueError("Expected `labels` of two or more classes. Received only one.")
        if isinstance(loss, Crossentropy) and loss.multi_label:
            rate = samples.labels.mean()
            self.loss_scale = 0.5 * rate * (1 - rate) / samples.num_outputs
        elif isinstance(loss, Crossentropy):
            if (y := samples.targets) is not None and y.size == len(y):
                samples = samples._replace(targets=np.maximum(y, 0))
            samples = samples._replace(num_outputs=max(samples.num_outputs, 2))
            self.loss_scale = 0.5 / samples.num_outputs
        else:
            self.loss_scale = loss.get_scale(samples.num_outputs)
        features, self.labels, self.weights, self.units, _ = samples
        self.loss, self.has_scatter = build_score_loss(loss, samples), isinstance(loss, MCVSVM)
        self.hinge_curvature = self.loss_scale * getattr(loss, "penalty", 1.0)
        self.ridge_unit = self.hinge_curvature + self.has_scatter * self.loss_scale / 2
        use_float64 = precise and features.size <= _MAX_FLOAT64_VALUES
        self._standardize_features(features, "float64" if use_float64 else "float32")
        self._solution = np.zeros((self.data.shape[1], self.units)), np.zeros(self.units)
        self._factors: dict[float, np.ndarray] = {}

    def _standardize_features(self, x: np.ndarray, dtype: str) -> None:
        """Sets `data`, and the `mean`, `row_space` and `scale` that map `x` to it."""
        self.mean = x.mean(axis=0, dtype="float64")
        if not np.isfinite(self.mean).all():
            column = np.argmin(np.isfinite(self.mean))
            raise ValueError(f"Expected finite `features`. Column {column} holds NaN or infinity.")
        size, center, self.row_space = x.size, self.mean, None
        if x.shape[1] > len(x):  # The optimal kernel lies in the span of the centered samples.
            self.row_space = _RowSpace(x - self.mean)
            x, center = self.row_space.coordinates, np.zeros(1)
        self.data: np.ndarray = np.empty(x.shape, dtype)
        squares, varies = np.zeros(x.shape[1]), np.zeros(x.shape[1], bool)
        step = max(1, _CACHE_CHUNK_SIZE // x.shape[1])
        for start in range(0, len(x), step):
            rows = x[start : start + step]
            self.data[start : start + step] = centered = rows - center
            squares += np.einsum("nd,nd->d", centered, centered)
            varies |= (rows != x[0]).any(axis=0)
        self.mean_variance, self.variances = squares.sum() / size, squares[varies] / len(x)
        self.scale = np.where(varies, np.sqrt(squares / len(x)), 1)
        self.data *= (varies / self.scale).astype(dtype)  # A constant feature gets weight 0.

    def exclude_samples(self, mask: np.ndarray) -> LinearProblem:
        """Returns the problem on the other samples, with a cold start and shared features."""
        other = copy.copy(self)
        other.weights = self.weights * ~mask / np.mean(~mask)
        other._solution = np.zeros_like(self._solution[0]), np.zeros(self.units)
        # With many samples per feature, a fold's Hessian is close to that of all samples.
        is_large = len(self.data) >= _SAMPLES_PER_FEATURE * self.data.shape[1]
        if is_large and self.weights[~mask].any():
            other.hessian = self.hessian
        else:
            other._factors = {}
            vars(other).pop("hessian", None)
        return other

    @functools.cached_property
    def hessian(self) -> np.ndarray:
        """That of the hinges plus the scatter, which is the covariance minus that of the means."""
        (size, width), dtype = self.data.shape, self.data.dtype
        active = np.flatnonzero(self.weights)
        sample_size = max(_SAMPLES_PER_FEATURE * width, _MIN_HESSIAN_SAMPLES)
        sampled = np.sort(np.random.default_rng(0).permutation(active)[:sample_size])
        weights = np.zeros(size, dtype)
        weights[sampled] = self.weights[sampled] * (len(active) / len(sampled) / size)
        hessian = np.zeros((width, width), dtype)
        for indices in np.array_split(sampled, len(sampled) // _ROW_CHUNK_SIZE + 1):
            rows = self.data[indices]
            rows *= np.sqrt(weights[indices, None])
            hessian += rows.T @ rows
        if len(sampled) < len(active):  # A sparse feature may be absent from the sample.
            np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), weights.sum() / 2))
        hessian *= 2 * self.ridge_unit
        # Multi-label outputs differ in their means, so they share the covariance as an upper bound.
        if self.has_scatter and self.labels.ndim == 1:
            labels = self.labels[sampled]
            totals = np.bincount(labels, weights[sampled])[labels]
            entries = (weights[sampled] * np.sqrt(self.loss_scale / totals)).astype(dtype)
            shape = (labels.max() + 1, size)
            means = scipy.sparse.csr_array((entries, (labels, sampled)), shape) @ self.data
            hessian -= means.T @ means
        return hessian

    def compute_scores(self) -> np.ndarray:
        """Returns every sample's scores under the latest solution."""
        kernel, bias = self._solution
        return self.data @ kernel.astype(self.data.dtype) + bias

    def solve(self, l2: float, tolerance: float = 1e-6, max_iterations: int = 5000) -> Head:
        """Returns the optimal kernel and bias, warm-started from the latest solution."""
        with limit_blas_threads(self.data.size * self.units):
            kernel, bias = self._solution = self._run_lbfgs(l2, tolerance, max_iterations)
            kernel = kernel / self.scale[:, None]
            if self.row_space is not None:
                kernel = self.row_space.expand_kernel(kernel)
            return kernel, bias - self.mean @ kernel

    def _run_lbfgs(self, l2: float, tolerance: float, max_iterations: int) -> Head:
        data, dtype, decay = self.data, self.data.dtype, l2 / self.scale**2
        if l2 not in self._factors:
            self._factors.clear()
            self._factors[l2] = self._factorize_hessian(decay)
        factor = self._factors[l2]
        divide = functools.partial(scipy.linalg.solve_triangular, factor, check_finite=False)
        bias_factor = np.sqrt(2 * self.hinge_curvature * self.weights.mean())

        def unpack_point(point: np.ndarray) -> Head:
            point = point.reshape(-1, self.units)
            return divide(point[:-1].astype(dtype)), point[-1] / bias_factor

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            kernel, bias = unpack_point(point)
            value, gradient = self.loss(data @ kernel + bias.astype(dtype), self.weights)
            decayed = decay[:, None] * kernel
            kernel_gradient = ((gradient.T.astype(dtype) @ data).T + 2 * decayed).astype(dtype)
            bias_gradient = gradient.sum(axis=0, dtype="float64") / bias_factor
            packed = np.vstack([divide(kernel_gradient, trans=1), bias_gradient]).ravel()
            return value + float(np.sum(decayed * kernel)), packed

        kernel, bias = self._solution
        start = np.vstack([factor @ kernel.astype(dtype), bias * bias_factor]).ravel()
        if not start.any():  # Take the known Newton step instead of L-BFGS's unit-length one.
            start = -compute_objective(start)[1]
        return unpack_point(minimize_lbfgs(compute_objective, start, tolerance, max_iterations))

    def _factorize_hessian(self, decay: np.ndarray) -> np.ndarray:
        """Returns the Cholesky factor, after adding a ridge that exceeds the rounding errors."""
        matrix = self.hessian.copy()
        magnitude = (self.loss_scale + 2 * self.hinge_curvature) * self.weights.mean()
        ridge = magnitude * max(2 * len(matrix) * np.finfo(matrix.dtype).eps, 1e-10)
        matrix[np.diag_indices_from(matrix)] += np.minimum(2 * decay, 1e30) + ridge
        return scipy.linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)


class _RowSpace:
    """An orthonormal basis of the rows' span, from the pivoted Cholesky of their Gram matrix."""

    def __init__(self, rows: np.ndarray) -> None:
        factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(rows @ rows.T, lower=True)
        pivots, rank = pivots - 1, max(rank, 1)  # LAPACK's indices start at 1.
        factor = np.tril(factor[:, :rank])
        self.coordinates = factor[np.argsort(pivots)]
        self._factor, self._rows, self._pivots = factor[:rank], rows, pivots[:rank]

    def expand_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """Converts a kernel on the coordinates to the equivalent one on the original features."""
        dual = np.zeros((len(self._rows), kernel.shape[1]))
        if kernel.any():
            dual[self._pivots] = scipy.linalg.solve_triangular(
                self._factor, kernel, "T", lower=True
            )
        return self._rows.T @ dual
