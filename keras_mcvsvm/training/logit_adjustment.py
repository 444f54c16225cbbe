"""Class-balanced sample weights and logit adjustment.

Weights alone barely move the boundary on separable training data. So each class's score also gets
an offset that is proportional to the logarithm of its size.
"""

import numpy as np
from scipy.optimize import minimize

from keras_mcvsvm.inference.calibration import compute_negative_log_likelihood, fit_temperature


def compute_sample_weights(labels: np.ndarray, prior: str) -> np.ndarray:
    """Returns weights with mean 1. Under `"balanced"`, every class has the same total."""
    if prior == "training":
        return np.ones(len(labels))
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.mean()


def compute_accuracy(scores: np.ndarray, labels: np.ndarray, prior: str = "training") -> float:
    """Returns the accuracy under the prior: the mean recall if that is `"balanced"`."""
    weights = compute_sample_weights(labels, prior)
    return float(np.average(scores.argmax(axis=1) == labels, weights=weights))


def fit_logit_adjustment(
    prior: str, train_labels: np.ndarray, scores: np.ndarray, labels: np.ndarray, weighted: bool
) -> np.ndarray:
    """Returns the per-class offsets that maximize the held-out likelihood under the prior.

    `scores` and `labels` are held out. `weighted` says whether the model was fitted to
    `train_labels` with balanced sample weights.
    """
    sizes = np.bincount(train_labels, minlength=scores.shape[1])
    log_ratios = np.where(sizes > 0, np.log(sizes.max() / np.maximum(sizes, 1)), 0)
    is_trained = sizes[labels] > 0
    if prior == "training" or not log_ratios.any() or not is_trained.any():
        return np.zeros(len(sizes), "float32")
    scores, labels = scores[is_trained].astype("float64"), labels[is_trained]
    weights = compute_sample_weights(labels, prior)
    effective_sample_size = len(labels) / np.square(weights).mean()
    temperature = fit_temperature(scores, labels, weights).temperature
    # The strength is shrunk to this value. At 1, it removes the training prior from the logits.
    prior_strength = 0.5 if weighted else 1.0

    def compute_cost(point: np.ndarray) -> float:
        logits = scores / temperature * np.exp(point[0]) + point[1] * log_ratios
        penalty = 0.5 * (point[1] - prior_strength) ** 2 / effective_sample_size
        return compute_negative_log_likelihood(logits, labels, weights) + penalty

    log_scale, strength = minimize(compute_cost, [0, prior_strength], bounds=[(-5, 5), (0, None)]).x
    return (strength * temperature * np.exp(-log_scale) * log_ratios).astype("float32")
