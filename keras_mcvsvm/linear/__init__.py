"""The exact solver for a linear SVM or MCVSVM."""

import logging

import keras
from numpy.typing import ArrayLike

from keras_mcvsvm.linear.lbfgs import ConvergenceError
from keras_mcvsvm.linear.model_selection import select_l2
from keras_mcvsvm.linear.samples import ClassWeight, parse_samples
from keras_mcvsvm.linear.solver import LinearProblem
from keras_mcvsvm.losses import MCVSVM, Crossentropy, MulticlassHinge
from keras_mcvsvm.validation import (
    check_boolean,
    check_integer,
    check_positive,
    raise_invalid_argument,
)

__all__ = ["ConvergenceError", "fit_linear"]

_log = logging.getLogger(__name__)


def fit_linear(
    features: ArrayLike,
    labels: ArrayLike,
    loss: MulticlassHinge | Crossentropy | None = None,
    l2: float | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    num_classes: int | None = None,
    multi_label: bool = False,
    tolerance: float = 1e-6,
    max_iterations: int = 5000,
) -> keras.layers.Dense:
    """Minimizes `loss + l2 * |W|^2` over the whole data set. The bias is not penalized.

    Args:
        features: An array `(N, D)`. Either N or D must be at most 16,384.
        labels: In any form that the losses accept.
        loss: `MCVSVM` (the default) or `MulticlassSquaredHinge`, squared, and one-vs-rest or
            Weston-Watkins; or `Crossentropy`, as a baseline. It is averaged over the samples,
            regardless of its `reduction`.
        l2: The strength of the L2 penalty on the kernel. By default cross-validation selects it.
        sample_weight: One non-negative weight for each sample.
        class_weight: A weight by class index, 1 by default; or `"balanced"`, for the same total
            in every class. It multiplies `sample_weight`.
        num_classes: The number of outputs. By default it is inferred from `labels`, and labels
            0/1 or -1/+1 give one output: a binary SVM.
        multi_label: Whether `labels` are multi-hot rows `(N, K)`, so that each output is a binary
            problem. A `loss` with `multi_label=True` implies it.
        tolerance: The solver stops when five iterations lower the objective by less than this
            fraction.
        max_iterations: The iteration limit of one solve.

    Returns:
        A built `Dense` layer that maps the features, as given, to scores. Its
        `kernel_regularizer.l2` is the strength that was used.

    Raises:
        ValueError: If an argument is invalid, or the loss is not differentiable.
        ConvergenceError: If the solver does not converge within `max_iterations`.

    Example:
        >>> layer = fit_linear([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1])
        >>> [float(score[0]) > 0 for score in layer(keras.ops.array([[2.0], [3.0]]))]
        [False, True]
    """
    if l2 is not None:
        check_positive("l2", l2, allow_zero=True)
    check_positive("tolerance", tolerance)
    check_integer("max_iterations", max_iterations, 1)
    check_boolean("multi_label", multi_label)
    loss = MCVSVM(multi_label=multi_label) if loss is None else loss
    if multi_label and not getattr(loss, "multi_label", False):
        raise_invalid_argument("loss", "created with multi_label=True too", loss)
    multi_label = getattr(loss, "multi_label", False)
    ignore_class = getattr(loss, "ignore_class", None)
    samples = parse_samples(
        features, labels, ignore_class, num_classes, sample_weight, class_weight, multi_label
    )
    problem = LinearProblem(samples, loss)
    if l2 is None:
        l2 = select_l2(problem)
        _log.info("Selected by cross-validation: l2=%.3g", l2)
    kernel, bias = problem.solve(l2, tolerance, max_iterations)
    regularizer = keras.regularizers.L2(l2)
    layer = keras.layers.Dense(len(bias), kernel_regularizer=regularizer, dtype="float32")
    layer.build((None, len(kernel)))
    layer.set_weights([kernel, bias])
    return layer
