"""An out-of-distribution score."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import check_fraction, raise_invalid_argument

# The scatter is modelled by this many principal components, and elsewhere by this multiple of its
# mean variance. Its minor components are mostly sampling noise.
_COMPONENT_COUNT, _SHRINKAGE = 64, 3.0
_MAX_RESIDUALS, MAX_OUTLIERS = 4096, 16
# The distance detects far out-of-distribution images; the maximum logit helps with near ones.
_DISTANCE_WEIGHT = 2 / 3
_SMALL_CLASS_SIZE = 10  # Distances to the mean of fewer samples are corrected for its error.
_ROW_CHUNK_SIZE = 4096


@keras.saving.register_keras_serializable("keras_mcvsvm")
class UnknownScore(keras.layers.Layer):
    """Maps `[features, scores]` to one float32 out-of-distribution score per sample.

    It joins the distance from the nearest class mean, under the shrunk within-class scatter of
    unit-length features, with the largest score. Both are standardised on held-out known samples.
    Call `adapt` before use; gradient steps do not change the layer.

    Args:
        pass_rate: The fraction of held-out known samples that score no higher than `threshold`.

    Example:
        >>> rng, labels = np.random.default_rng(0), np.arange(200) % 2
        >>> x = rng.normal(size=(200, 8)) + 6 * np.eye(8)[labels]
        >>> layer = UnknownScore().adapt(x[:100], labels[:100], x[100:], x[100:, :2])
        >>> outlier = keras.ops.array(-np.ones((1, 8)))
        >>> bool(layer([outlier, outlier[:, :2]])[0] > layer.threshold)
        True
    """

    def __init__(self, pass_rate: float = 0.95, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.pass_rate = check_fraction("pass_rate", pass_rate)

    def build(self, input_shape: Any) -> None:
        (*_, width), (*_, units) = input_shape

        def add_state(name: str, *shape: int) -> Tensor:
            return self.add_weight(shape, "zeros", trainable=False, name=name)

        self.center = add_state("center", width)
        # Columns: the outliers, the class means and the principal components of the scatter.
        points = MAX_OUTLIERS + max(units, 2)
        self.kernel = add_state("kernel", width, points + _COMPONENT_COUNT)
        self.projected_means = add_state("projected_means", _COMPONENT_COUNT, points)
        self.offsets = add_state("offsets", points)
        # The coefficients of the distance and the maximum logit, and an intercept.
        self.mixture = add_state("mixture", 3)
        self.limit = add_state("threshold")
        self.boundary = add_state("boundary")
        self.mixture.assign(np.full(3, np.nan, "float32"))  # The output is NaN before `adapt`.

    @property
    def threshold(self) -> float:
        return float(self.limit.numpy())

    def call(self, inputs: list[Tensor]) -> Tensor:
        features, scores = inputs
        distance, max_logit = self._compute_distance(features), self._compute_max_logit(scores)
        return self.mixture[0] * distance + self.mixture[1] * max_logit + self.mixture[2]

    def _compute_distance(self, features: Tensor) -> Tensor:
        squared_norm = ops.sum(features * features, axis=-1, keepdims=True)
        x = features * ops.rsqrt(squared_norm + 1e-30) - self.center
        products, points = ops.matmul(x, self.kernel), self.offsets.shape[0]
        projections = products[..., points:]
        sample_term = ops.sum(x * x, axis=-1) - ops.sum(projections * projections, axis=-1)
        point_terms = self.offsets - 2 * (
            products[..., :points] - ops.matmul(projections, self.projected_means)
        )
        outliers, known = (
            ops.sqrt(ops.relu(sample_term + ops.min(part, axis=-1)))
            for part in (point_terms[..., :MAX_OUTLIERS], point_terms[..., MAX_OUTLIERS:])
        )
        return known + ops.relu(known - outliers)

    def _compute_max_logit(self, scores: Tensor) -> Tensor:
        """For a single output, confidence is the absolute distance from the decision boundary."""
        return ops.max(ops.abs(scores - self.boundary) if scores.shape[-1] == 1 else scores, -1)

    def adapt(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        held_out_features: ArrayLike,
        held_out_scores: ArrayLike,
        outlier_features: ArrayLike | None = None,
    ) -> UnknownScore:
        """Fits the layer, and returns it.

        Args:
            features: The training samples' features `(N, D)`, such as the input of the last layer.
            labels: Their class indices.
            held_out_features: The same for known samples that the model was not trained on.
            held_out_scores: The model's outputs for those, as the layer will later be given them.
            outlier_features: The features of up to 16 out-of-distribution inputs, such as blanks.
                Being nearer to one of them than to any class adds to the distance.

        Returns:
            This layer.

        Raises:
            ValueError: If an array is empty, non-finite or of the wrong shape, or a label is
                not a class index.
        """
        x, held_out, scores = (
            _convert_to_matrix(values) for values in (features, held_out_features, held_out_scores)
        )
        classes = np.maximum(np.ravel(labels), 0) if scores.shape[1] == 1 else np.ravel(labels)
        if held_out.shape != (len(scores), x.shape[1]):
            raise_invalid_argument(
                "held_out_features.shape", str((len(scores), x.shape[1])), held_out.shape
            )
        if len(classes) != len(x) or not np.isin(classes, range(max(scores.shape[1], 2))).all():
            raise_invalid_argument("labels", f"a class index for each of {len(x)} samples", labels)
        outliers = x[:0] if outlier_features is None else _convert_to_matrix(outlier_features)
        if len(outliers) > MAX_OUTLIERS or outliers.shape[1] != x.shape[1]:
            raise_invalid_argument(
                "outlier_features.shape", f"(at most 16, {x.shape[1]})", outliers.shape
            )
        self.fit_classes(x, classes.astype(int), scores.shape[1], outliers)
        self.fit_threshold(self.compute_distances(held_out), scores)
        return self

    def fit_classes(
        self, features: np.ndarray, classes: np.ndarray, units: int, outliers: np.ndarray
    ) -> None:
        """The first half of `adapt`: the class means and their scatter."""
        from sklearn.utils.extmath import randomized_svd

        if not self.built:
            self.build([(None, features.shape[1]), (None, units)])
        sizes = np.bincount(classes, minlength=max(units, 2))
        means = np.zeros((len(sizes), features.shape[1]), "float32")
        for label in np.flatnonzero(sizes):
            means[label] = _normalize_rows(features[classes == label]).mean(axis=0)
        indices = np.random.default_rng(0).permutation(len(classes))[:_MAX_RESIDUALS]
        residuals = _normalize_rows(features[indices]) - means[classes[indices]]
        rank = min(_COMPONENT_COUNT, *residuals.shape)
        _, values, directions = randomized_svd(residuals, rank, n_iter=1, random_state=0)
        variances, floor = (
            values**2 / len(indices),
            _SHRINKAGE * np.square(residuals).mean() + 1e-20,
        )
        basis = np.zeros((features.shape[1], _COMPONENT_COUNT), "float32")
        basis[:, :rank] = directions.T * np.sqrt(variances / (variances + floor))
        center = sizes @ means / sizes.sum()
        outlier_rows = np.pad(
            _normalize_rows(outliers), [(0, MAX_OUTLIERS - len(outliers)), (0, 0)]
        )
        means = np.concatenate([outlier_rows, means]) - center
        present = np.r_[np.arange(MAX_OUTLIERS) < len(outliers), sizes > 0]
        projected = means @ basis
        offsets = np.square(means).sum(axis=1) - np.square(projected).sum(axis=1)
        # The mean of n samples adds 1/n of the scatter to a new sample's squared distance.
        # Subtracting all of it for n = 1 would accept unrelated inputs.
        scatter = np.square(residuals).sum() / len(residuals)
        excess = 1 / np.maximum(sizes, 2) - 1 / np.median(sizes[classes])
        offsets[MAX_OUTLIERS:] -= scatter * excess.clip(0) * (sizes < _SMALL_CLASS_SIZE)
        self.center.assign(center)
        self.kernel.assign(np.concatenate([means.T, basis], axis=1))
        self.projected_means.assign(projected.T)
        self.offsets.assign(np.where(present, offsets, 1e9))  # Masks absent points.

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        chunks = np.array_split(features, len(features) // _ROW_CHUNK_SIZE + 1)
        values = (self._compute_distance(ops.convert_to_tensor(chunk)) for chunk in chunks)
        return np.concatenate([ops.convert_to_numpy(chunk) for chunk in values])

    def fit_threshold(self, distances: np.ndarray, scores: np.ndarray) -> None:
        """The second half of `adapt`, from the distances and scores of held-out samples."""
        is_sigmoid = scores.shape[1] == 1 and scores.min() >= 0 and scores.max() <= 1
        self.boundary.assign(0.5 if is_sigmoid else 0.0)
        max_logit = self._compute_max_logit(ops.convert_to_tensor(scores))
        parts = np.stack([distances, ops.convert_to_numpy(max_logit)], axis=1)
        deviations = parts.std(axis=0, dtype="float64")
        deviations = np.where(deviations > 1e-6, deviations, 1)
        factors = np.array([_DISTANCE_WEIGHT, _DISTANCE_WEIGHT - 1]) / deviations
        mixed = parts @ factors
        self.mixture.assign([*factors, -mixed.mean()])
        # A new sample is as likely to fall into any gap between the held-out ones as into another.
        rank = min(math.ceil((len(mixed) + 1) * self.pass_rate), len(mixed))
        self.limit.assign(np.sort(mixed)[max(rank, 1) - 1] - mixed.mean())

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return tuple(input_shape[0][:-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pass_rate": self.pass_rate}


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.einsum("nd,nd->n", rows, rows) + np.float32(1e-30))[:, None]


def _convert_to_matrix(values: ArrayLike) -> np.ndarray:
    array = np.asarray(ops.convert_to_numpy(values), "float32")
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"Expected a matrix of finite numbers. Received the shape {array.shape}.")
    return array
