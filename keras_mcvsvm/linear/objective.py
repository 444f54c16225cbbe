"""A loss as a function of NumPy arrays that also returns its gradient."""

import functools
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.sparse
from keras import ops

from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.losses import MCVSVM, MulticlassSquaredHinge
from keras_mcvsvm.ops.backend import compile_function, make_value_and_gradient, supports_float64

# It maps scores and sample weights to the weighted mean loss and its gradient.
type ScoreLoss = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


def build_score_loss(loss: keras.Loss, samples: Samples) -> ScoreLoss:
    """The default form is computed in NumPy, which avoids tracing for small problems."""
    targets = samples.labels if samples.targets is None else samples.targets
    is_default = type(loss) in (MCVSVM, MulticlassSquaredHinge) and loss.multi_class == "ovr"
    if is_default and loss.multi_label and np.array_equal(targets, samples.labels):
        if loss.ignore_class not in (0, 1):
            return functools.partial(_compute_multi_label, loss, samples.labels > 0)
    elif is_default and targets.size == len(targets) and samples.num_outputs > 1:
        return functools.partial(_compute_one_vs_rest, loss, samples.labels)
    dtype = "float64" if supports_float64() else "float32"
    config = json.dumps({**loss.get_config(), "reduction": "mean", "dtype": dtype, "name": "loss"})
    loss_class: Any = type(loss)
    function = _trace_loss(loss_class, config, samples.num_outputs, targets.shape[1:])
    y_true = ops.convert_to_tensor(targets)

    def compute_loss(scores: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        tensors = [ops.convert_to_tensor(x.astype(dtype), dtype) for x in (scores, weights)]
        value, gradient = function(tensors[0], y_true, tensors[1])
        return float(ops.convert_to_numpy(value)), ops.convert_to_numpy(gradient)

    return compute_loss


def _compute_one_vs_rest(
    loss: Any, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    size, units = scores.shape
    true_class, fractions = (np.arange(size), labels), (weights / size).astype(scores.dtype)
    positive_weight, positive_margin = loss.get_positive_hinge(units)
    hinge_scale = loss.get_scale(units) * getattr(loss, "penalty", 1.0)
    violations = np.maximum(scores + loss.margin, 0)
    violations[true_class] = np.minimum(scores[true_class] - positive_margin, 0)
    gradient = 2 * hinge_scale * fractions[:, None] * violations
    gradient[true_class] *= positive_weight
    value = 0.5 * np.einsum("nk,nk->", gradient, violations, dtype="float64")
    if isinstance(loss, MCVSVM):
        totals = np.bincount(labels, weights, units)
        entries = (weights / np.where(totals > 0, totals, 1)[labels]).astype(scores.dtype)
        averaging = scipy.sparse.csc_array((entries, labels, np.arange(size + 1)), (units, size))
        deviations = scores - (averaging @ scores)[labels]
        count, present = np.count_nonzero(weights), np.count_nonzero(totals)
        unbiasing = 1 if not loss.unbiased else count / (count - present) if count > present else 0
        scatter_gradient = loss.get_scale(units) * unbiasing * fractions[:, None] * deviations
        value += 0.5 * np.einsum("nk,nk->", scatter_gradient, deviations, dtype="float64")
        gradient += scatter_gradient
    return float(value), gradient


def _compute_multi_label(
    loss: Any, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    size, units = scores.shape
    fractions = (weights / size).astype(scores.dtype)
    positive_weight, positive_margin = loss.get_positive_hinge(units)
    violations = np.where(
        is_positive, np.minimum(scores - positive_margin, 0), np.maximum(scores + loss.margin, 0)
    )
    gradient = 2 * getattr(loss, "penalty", 1.0) * fractions[:, None] * violations
    np.multiply(gradient, positive_weight, out=gradient, where=is_positive)
    value = 0.5 * np.einsum("nk,nk->", gradient, violations, dtype="float64")
    if isinstance(loss, MCVSVM):
        members = np.stack([is_positive, ~is_positive])
        totals = np.einsum("n,cnk->ck", fractions, members)
        sums = np.einsum("nk,cnk->ck", fractions[:, None] * scores, members)
        deviations = scores - np.where(is_positive, *sums / np.where(totals > 0, totals, 1))
        scatter_gradient = fractions[:, None] * deviations
        if loss.unbiased:  # Where `count == present`, the deviations are 0.
            count, present = np.count_nonzero(weights), np.count_nonzero(totals, axis=0)
            scatter_gradient *= count / np.maximum(count - present, 1)
        value += 0.5 * np.einsum("nk,nk->", scatter_gradient, deviations, dtype="float64")
        gradient += scatter_gradient
    return float(loss.get_scale(units) * value), loss.get_scale(units) * gradient


@functools.lru_cache(maxsize=16)
def _trace_loss(loss_class: type[keras.Loss], config: str, *shapes: Any) -> Callable[..., Any]:
    """Compiles the value and gradient once for all problems with this loss and `shapes`."""
    loss = loss_class.from_config(json.loads(config))
    return compile_function(make_value_and_gradient(lambda scores, y, w: loss(y, scores, w)))
