"""Temperature scaling, which converts SVM scores to probabilities."""

import dataclasses
from typing import NamedTuple

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_mcvsvm.ops import activations
from keras_mcvsvm.validation import check_choice, check_positive, raise_invalid_argument

_SUM_TOLERANCE = 0.02  # A softmax in half precision sums to 1 within this tolerance.
_DECADES = 3  # The search range of the temperature, around the scores' standard deviation.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Temperature scaling: `softmax(scores / temperature)`. It preserves the predicted class.

    Args:
        temperature: The positive divisor of the scores.
        activation: `"softmax"` or `"sigmoid"` if the model ends in that activation, which
            `probabilities` then inverts. None for raw scores.

    Raises:
        ValueError: If `temperature` is not positive, or `activation` is unknown.

    Example:
        >>> Calibration(temperature=2.0).probabilities([[1.0, 1.0]]).tolist()
        [[0.5, 0.5]]
    """

    temperature: float
    activation: str | None = None

    def __post_init__(self) -> None:
        check_positive("temperature", self.temperature)
        check_choice("activation", self.activation, [None, "softmax", "sigmoid"])

    @staticmethod
    def fit(scores: ArrayLike, labels: ArrayLike, activation: str | None = "auto") -> Calibration:
        """Fits the temperature to held-out outputs by maximum likelihood.

        As in Platt scaling, the labels are smoothed by 1 / (N + 2), so that a split without errors
        does not yield probabilities of 1.

        Args:
            scores: The model's outputs, of shape `(N, K)`, or `(N, 1)` for a binary model.
            labels: The N class indices. A binary model also takes -1 and 1.
            activation: The model's final activation. `"auto"` assumes a softmax or a sigmoid if
                all outputs are between 0 and 1.

        Returns:
            A `Calibration`.

        Raises:
            ValueError: If `labels` does not have one valid class index per row of `scores`.

        Example:
            >>> Calibration.fit([[0.9, 0.1], [0.2, 0.8]], [0, 1]).activation
            'softmax'
        """
        activation = infer_activation(np.asarray(scores)) if activation == "auto" else activation
        logits, classes = get_class_logits(scores, activation), np.ravel(labels)
        if np.shape(scores)[-1] == 1:
            classes = np.where(classes == -1, 0, classes)
        if logits.shape[:-1] != classes.shape or not np.isin(classes, range(logits.shape[1])).all():
            expected = f"a class index for each row of scores {logits.shape}"
            raise_invalid_argument("labels", expected, labels)
        return Calibration(fit_temperature(logits, classes.astype(int)).temperature, activation)

    def probabilities(self, scores: ArrayLike) -> np.ndarray:
        """Converts model outputs to probabilities.

        Args:
            scores: The model's outputs, of shape `(N, K)`, or `(N, 1)` for a binary model.

        Returns:
            An array of shape `(N, K)`, or `(N, 2)` for a binary model.
        """
        from scipy.special import softmax

        return softmax(get_class_logits(scores, self.activation) / self.temperature, axis=-1)


class TemperatureFit(NamedTuple):
    temperature: float
    negative_log_likelihood: float  # The mean over the samples.


def fit_temperature(
    scores: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
) -> TemperatureFit:
    from scipy.optimize import minimize_scalar

    scale = float(scores.std(axis=1).mean()) or 1.0

    def compute_loss(exponent: float) -> float:
        return compute_negative_log_likelihood(scores / (scale * 10**exponent), classes, weights)

    result = minimize_scalar(compute_loss, bounds=(-_DECADES, _DECADES), options={"xatol": 1e-4})
    return TemperatureFit(float(scale * 10**result.x), float(result.fun))


def compute_negative_log_likelihood(
    logits: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Returns the weighted mean cross-entropy, with label smoothing of 1 / (N + 2)."""
    from scipy.special import logsumexp

    smoothing = 1 / (len(classes) + 2)
    true_logits = logits[np.arange(len(classes)), classes]
    target = (1 - smoothing) * true_logits + smoothing * logits.mean(axis=1)
    return float(np.average(logsumexp(logits, axis=1) - target, weights=weights))


def infer_activation(outputs: np.ndarray) -> str | None:
    """Infers it from the range: an SVM's raw scores are below 0 for the negative classes."""
    if outputs.min() < 0 or not 0 < outputs.max() <= 1:
        return None
    sums_to_one = np.allclose(outputs.sum(axis=-1), 1, rtol=0, atol=_SUM_TOLERANCE)
    return "softmax" if sums_to_one and outputs.shape[-1] > 1 else "sigmoid"


def get_class_logits(outputs: ArrayLike, activation: str | None) -> np.ndarray:
    if activation:
        values = ops.convert_to_tensor(np.asarray(outputs, "float32"))
        outputs = ops.convert_to_numpy(activations.invert_activation(values, activation))
    scores = np.asarray(outputs, "float64")
    return np.concatenate([-scores, scores], axis=-1) if scores.shape[-1] == 1 else scores
