"""Independent float64 NumPy implementations: the energy with an explicit S_w, and ConvMuon."""

import numpy as np


def compute_scatter_matrix(features, labels, weights=None, unbiased=False):
    features = np.asarray(features, "float64")
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, "float64")
    matrix = np.zeros((features.shape[1],) * 2)
    present = np.unique(labels[weights > 0])
    for k in present:
        x, w = features[labels == k], weights[labels == k]
        deviations = x - np.average(x, axis=0, weights=w)
        matrix += deviations.T @ (deviations * w[:, None])
    matrix /= len(labels)
    if unbiased:
        size = np.count_nonzero(weights)
        matrix *= size / (size - len(present)) if size > len(present) else 0
    return matrix


def compute_hinges(
    scores,
    labels,
    multi_class="ovr",
    power=2,
    margin=1.0,
    positive_weight=1.0,
    positive_margin=None,
):
    true_class_margin = positive_margin or margin
    result = []
    for s, y in zip(np.asarray(scores, "float64"), labels, strict=True):
        if len(s) == 1:
            violation = true_class_margin - s[0] if y == 1 else margin + s[0]
            result.append((positive_weight if y == 1 else 1) * max(0, violation) ** power)
        elif multi_class == "ovr":
            negative_terms = np.sum(np.maximum(0, margin + np.delete(s, y)) ** power)
            result.append(
                positive_weight * max(0, true_class_margin - s[y]) ** power + negative_terms
            )
        else:
            losses = np.maximum(0, margin + np.delete(s, y) - s[y]) ** power
            result.append(losses.sum() if multi_class == "weston_watkins" else losses.max())
    return np.array(result)


def compute_energy(
    features, labels, kernel, bias, penalty=1.0, unbiased=False, weights=None, **hinge
):
    features, kernel = np.asarray(features, "float64"), np.asarray(kernel, "float64")
    scatter = compute_scatter_matrix(features, labels, weights, unbiased)
    losses = compute_hinges(features @ kernel + bias, labels, **hinge)
    losses = losses if weights is None else losses * weights
    return 0.5 * np.trace(kernel.T @ scatter @ kernel) + penalty * losses.mean()


def compute_numeric_gradient(function, point, step=1e-6):
    point = np.asarray(point, "float64")
    gradient = np.zeros_like(point)
    for index in np.ndindex(point.shape):
        offset = np.zeros_like(point)
        offset[index] = step
        gradient[index] = (function(point + offset) - function(point - offset)) / (2 * step)
    return gradient


def run_muon(kernel, gradients, rate, momentum):
    """Applies the Newton-Schulz polynomial to singular values from an SVD, not to the matrix."""
    velocity = 0
    for gradient in gradients:
        velocity = momentum * velocity + gradient
        update = (gradient + momentum * velocity).reshape(-1, kernel.shape[-1])
        left, values, right = np.linalg.svd(update / np.linalg.norm(update), full_matrices=False)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        direction = (left * values @ right).reshape(kernel.shape)
        kernel = kernel / np.linalg.norm(kernel) * np.sqrt(kernel.shape[-1]) - rate * direction
    return kernel


def run_adam(variable, gradients, rate, betas=(0.8, 0.99)):
    """Computes the bias-corrected moments as weighted averages, without the recurrence."""
    for step in range(1, len(gradients) + 1):
        ages = np.arange(step)[::-1]
        mean = np.average(gradients[:step], axis=0, weights=betas[0] ** ages)
        mean_square = np.average(gradients[:step] ** 2, axis=0, weights=betas[1] ** ages)
        variable = variable - rate * mean / (np.sqrt(mean_square) + 1e-7)
    return variable
