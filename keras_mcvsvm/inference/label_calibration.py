"""Per-label probabilities and decision thresholds for a multi-label model."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_mcvsvm.ops import activations
from keras_mcvsvm.validation import check_choice, raise_invalid_argument

# The prior standard deviations of a log slope and an intercept: of the values that all labels
# share, and of each label's difference from them.
_SHARED_DEVIATIONS, _LABEL_DEVIATIONS = (2.0, 10.0), (0.25, 1.0)
_POOLED_VARIANCE_SAMPLES = 2  # The weight of all labels' variance in that of one label.
# F1 rewards predicting an uninformative label everywhere. This minimum probability prevents it.
_MIN_THRESHOLD = 0.1


@dataclasses.dataclass(frozen=True)
class MultiLabelCalibration:
    """Platt scaling of each label, `sigmoid(slope * score + intercept)`, and its threshold.

    Args:
        slopes: A positive factor for each label's score.
        intercepts: Each label's logit at a score of 0.
        thresholds: The probability above which each label is predicted.
        activation: `"sigmoid"` if the model ends in one, which `probabilities` then inverts.

    Raises:
        ValueError: If the lengths differ, or a value is outside its valid range.

    Example:
        >>> calibration = MultiLabelCalibration([1.0, 2.0], [0.0, -2.0], [0.5, 0.5])
        >>> calibration.probabilities([[0.0, 1.0]]).tolist()
        [[0.5, 0.5]]
    """

    slopes: Sequence[float]
    intercepts: Sequence[float]
    thresholds: Sequence[float]
    activation: str | None = None

    def __post_init__(self) -> None:
        ranges = {"slopes": (0, np.inf), "intercepts": (-np.inf, np.inf), "thresholds": (0, 1)}
        for name, (low, high) in ranges.items():
            values = np.asarray(getattr(self, name), "float64")
            if values.shape != (len(self.slopes),) or not ((low < values) & (values < high)).all():
                expected = f"{len(self.slopes)} numbers above {low} and below {high}"
                raise_invalid_argument(name, expected, getattr(self, name))
            object.__setattr__(self, name, tuple(values.tolist()))
        check_choice("activation", self.activation, [None, "sigmoid"])

    @staticmethod
    def fit(
        scores: ArrayLike, labels: ArrayLike, activation: str | None = "auto"
    ) -> MultiLabelCalibration:
        """Fits the probabilities to held-out outputs, and maximizes each label's expected F1.

        A label with few held-out positives gets parameters close to those of the other labels.

        Args:
            scores: The model's outputs, of shape `(N, K)`.
            labels: Multi-hot rows of the same shape.
            activation: The model's final activation. `"auto"` assumes a sigmoid if all outputs
                are between 0 and 1.

        Returns:
            A `MultiLabelCalibration`.

        Raises:
            ValueError: If `scores` is not a finite matrix, or `labels` does not match it.
        """
        outputs, rows = np.asarray(scores), np.asarray(labels)
        if outputs.ndim != 2 or not outputs.size or not np.isfinite(outputs).all():
            raise_invalid_argument("scores", "a matrix of finite numbers", outputs)
        if rows.shape != outputs.shape or not np.isin(rows, (0, 1)).all():
            raise_invalid_argument("labels", f"rows of 0 and 1 of shape {outputs.shape}", rows)
        if activation == "auto":
            activation = "sigmoid" if 0 <= outputs.min() < outputs.max() <= 1 else None
        slopes, intercepts = _fit_platt_scaling(_get_logits(outputs, activation), rows > 0)
        calibration = MultiLabelCalibration(slopes, intercepts, [0.5] * len(slopes), activation)
        thresholds = _select_thresholds(calibration.probabilities(outputs))
        return dataclasses.replace(calibration, thresholds=thresholds.tolist())

    def probabilities(self, scores: ArrayLike) -> np.ndarray:
        """Converts model outputs of shape `(N, K)` to each label's probability."""
        from scipy.special import expit

        return expit(_get_logits(scores, self.activation) * self.slopes + self.intercepts)

    @property
    def score_thresholds(self) -> np.ndarray:
        """The raw score at which each label's probability equals its threshold."""
        from scipy.special import logit

        return (logit(self.thresholds) - self.intercepts) / self.slopes


def _get_logits(outputs: ArrayLike, activation: str | None) -> np.ndarray:
    if activation:
        values = ops.convert_to_tensor(np.asarray(outputs, "float32"))
        outputs = ops.convert_to_numpy(activations.invert_activation(values, activation))
    return np.asarray(outputs, "float64")


def _fit_platt_scaling(scores: np.ndarray, is_positive: np.ndarray) -> tuple[list[float], ...]:
    """Fits a hierarchical logistic regression, and returns the slopes and the intercepts.

    Each label's scores are standardized on its negatives, which are plentiful even if it is rare.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    size, positives = len(scores), is_positive.sum(axis=0)
    is_reference = ~is_positive | (positives == size)
    means, counts = scores.mean(axis=0, where=is_reference), is_reference.sum(axis=0)
    squares = np.square(scores - means).sum(axis=0, where=is_reference)
    pooled = _POOLED_VARIANCE_SAMPLES * max(
        squares.sum() / counts.sum(), 1e-4 * scores.var(0).mean()
    )
    deviations = np.sqrt((squares + pooled) / (counts + _POOLED_VARIANCE_SAMPLES)) + 1e-6
    z, base_logits = (scores - means) / deviations, logit((positives + 0.5) / (size + 1))
    # Platt's smoothed targets keep separable scores from yielding probabilities of 0 and 1.
    targets = np.where(is_positive, 1 - 1 / (positives.sum() + 2), 1 / ((~is_positive).sum() + 2))
    prior_deviations = np.column_stack([_SHARED_DEVIATIONS, *[_LABEL_DEVIATIONS] * len(means)])

    def unpack_point(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = point.reshape(2, -1) * prior_deviations
        log_slopes, offsets = values[:, :1] + values[:, 1:]
        return np.exp(log_slopes), base_logits + offsets

    def compute_cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, intercepts = unpack_point(point)
        logits = z * slopes + intercepts
        errors = expit(logits) - targets
        gradient = np.stack([slopes * np.einsum("nk,nk->k", errors, z), errors.sum(axis=0)])
        gradient = np.column_stack([gradient.sum(axis=1), gradient]) * prior_deviations
        cost = np.sum(np.logaddexp(0, logits) - targets * logits) + 0.5 * point @ point
        return cost, gradient.ravel() + point

    start = np.zeros(prior_deviations.size)
    result = minimize(compute_cost, start, jac=True, bounds=[(-10, 10)] * len(start), tol=1e-10)
    slopes, intercepts = unpack_point(result.x)
    return (slopes / deviations).tolist(), (intercepts - slopes * means / deviations).tolist()


def _select_thresholds(probabilities: np.ndarray) -> np.ndarray:
    """For calibrated probabilities, the threshold that maximizes F1 is half that maximum.

    The F1 is the expected one under the probabilities, which is smooth even for a rare label.
    """
    true_positives = np.cumsum(np.sort(probabilities, axis=0)[::-1], axis=0)
    predicted_counts = np.arange(1, len(probabilities) + 1)[:, None]
    max_f1 = np.max(2 * true_positives / (predicted_counts + true_positives[-1]), axis=0)
    return np.maximum(max_f1 / 2, _MIN_THRESHOLD)
