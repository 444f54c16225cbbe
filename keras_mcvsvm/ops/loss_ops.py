"""The two terms of the energy, one value per sample."""

import math

from keras import ops

from keras_mcvsvm.ops.backend import Tensor, get_replica_count, sum_over_replicas
from keras_mcvsvm.ops.labels import Labels

# Up to this many classes, a row of sums for each is cheaper than finding those that are present.
_MAX_DENSE_CLASSES = 128


def compute_positive_factor(num_classes: int) -> float:
    """Returns `sqrt(K - 1)`, the positive weight and margin that balance K - 1 negative classes."""
    return math.sqrt(max(num_classes - 1, 1))


def compute_score_scale(num_classes: int) -> float:
    """Returns half the distance between the default negative and positive margins."""
    return (1 + compute_positive_factor(num_classes)) / 2


def one_vs_rest(
    scores: Tensor,
    labels: Labels,
    margin: float,
    squared: bool,
    positive_weight: float,
    positive_margin: float,
) -> Tensor:
    """`sum_k c_k max(0, margin_k - t_k s_k)^p`; soft labels weigh the two signs of `t_k`."""
    if labels.soft_labels is None:
        positive = _compute_hinge(
            positive_margin - gather_true_class_scores(scores, labels), squared
        )
        negative = _sum_hinges(_zero_true_class(scores + margin, labels), squared)
    else:
        mask = 1 if labels.output_mask is None else labels.output_mask
        rows = labels.soft_labels * mask
        positive = _compute_row_dots(rows, _compute_hinge(positive_margin - scores, squared))
        negative = _compute_row_dots(mask - rows, _compute_hinge(margin + scores, squared))
    return positive_weight * positive + negative


def weston_watkins(scores: Tensor, labels: Labels, margin: float, squared: bool) -> Tensor:
    """`sum_{k != y} max(0, margin + s_k - s_y)^p`."""
    return _sum_hinges(_compute_violations(scores, labels, margin), squared)


def crammer_singer(scores: Tensor, labels: Labels, margin: float, squared: bool) -> Tensor:
    """`max_{k != y} max(0, margin + s_k - s_y)^p`."""
    return _compute_hinge(ops.max(_compute_violations(scores, labels, margin), axis=1), squared)


def compute_within_class_deviations(
    values: Tensor, labels: Labels, unbiased: bool, fixed_means: bool = False
) -> tuple[Tensor, Tensor]:
    """Subtracts from each row of `values` the weighted mean of its class in the global batch.

    Args:
        values: Scores or features, `(N, D)`.
        labels: Their labels.
        unbiased: Whether to correct for estimating the means from the same batch.
        fixed_means: Skips the gradient through the means. That gradient is exactly zero for the
            weighted sum of squared deviations, because a class's weighted deviations sum to zero.

    Returns:
        The deviations, and the factor for their squares: `B / (B - C)` if `unbiased`, else 1, for
        B samples of non-zero weight in C classes.
    """
    summed = ops.stop_gradient(values) if fixed_means else values
    if labels.output_mask is not None:
        return _compute_per_output_deviations(values, summed, labels, unbiased), 1.0
    class_rows, row_count = _assign_class_rows(labels)
    weights = labels.weights[:, None]
    parts = [summed * weights, ops.concatenate([weights, ops.sign(weights)], axis=1)]
    sums, counts = sum_over_replicas(
        *(ops.scatter(class_rows[:, None], part, (row_count, part.shape[1])) for part in parts)
    )
    inverse_weights = ops.divide_no_nan(
        ops.ones_like(weights), ops.take(counts[:, :1], class_rows, axis=0)
    )
    deviations = values - ops.take(sums, class_rows, axis=0) * inverse_weights

    if not unbiased:
        return deviations, 1.0
    size, present = ops.sum(counts[:, 1]), ops.sum(ops.sign(counts[:, 1]))
    return deviations, ops.divide_no_nan(size, size - present)


def _compute_per_output_deviations(
    scores: Tensor, summed: Tensor, labels: Labels, unbiased: bool
) -> Tensor:
    """Treats each output as two classes of its own. The result includes the unbiasing factor."""
    mask: Tensor = labels.output_mask
    positive = mask * ops.cast(ops.greater(labels.soft_labels, 0.5), scores.dtype)
    members = ops.stack([mask - positive, positive])  # (2, N, K)
    weighted = members * labels.weights[:, None]
    sums, totals, counts = sum_over_replicas(
        *(ops.sum(part, axis=1) for part in (weighted * summed, weighted, ops.sign(weighted)))
    )
    means = sums * ops.divide_no_nan(ops.ones_like(totals), totals)
    deviations = mask * scores - ops.sum(members * means[:, None], axis=0)
    if not unbiased:
        return deviations
    size, present = ops.sum(counts, axis=0), ops.sum(ops.sign(counts), axis=0)
    return deviations * ops.sqrt(ops.divide_no_nan(size, size - present))


def _assign_class_rows(labels: Labels) -> tuple[Tensor, Tensor]:
    """Each sample's row in the table of class sums, and that table's number of rows."""
    classes, num_classes = labels.classes, labels.num_classes
    if num_classes <= _MAX_DENSE_CLASSES:
        return classes, num_classes
    # Only classes in the batch get a row, so the table is never larger than the batch.
    ones = ops.ones_like(labels.weights)
    (sizes,) = sum_over_replicas(ops.scatter(classes[:, None], ones, (num_classes,)))
    class_rows = ops.take(ops.cumsum(ops.cast(sizes > 0, "int32")) - 1, classes)
    batch_size = (
        ops.shape(classes)[0] if get_replica_count() == 1 else ops.cast(ops.sum(sizes), "int32")
    )
    minimum = min if isinstance(batch_size, int) else ops.minimum  # Keeps a static size static.
    return class_rows, minimum(batch_size, num_classes)


def gather_true_class_scores(scores: Tensor, labels: Labels) -> Tensor:
    """Each sample's score for its true class."""
    return ops.take_along_axis(scores, labels.classes[:, None], axis=1)[:, 0]


def compute_squared_norms(rows: Tensor) -> Tensor:
    """`sum(rows**2, axis=1)`, with no array of squares in between."""
    return _compute_row_dots(rows, rows)


def _compute_row_dots(a: Tensor, b: Tensor) -> Tensor:
    return ops.einsum("nk,nk->n", a, b)


def _compute_hinge(violations: Tensor, squared: bool) -> Tensor:
    hinge = ops.relu(violations)
    return ops.square(hinge) if squared else hinge


def _sum_hinges(violations: Tensor, squared: bool) -> Tensor:
    hinges = ops.relu(violations)
    return compute_squared_norms(hinges) if squared else ops.sum(hinges, axis=1)


def _compute_violations(scores: Tensor, labels: Labels, margin: float) -> Tensor:
    return _zero_true_class(
        scores - gather_true_class_scores(scores, labels)[:, None] + margin, labels
    )


def _zero_true_class(values: Tensor, labels: Labels) -> Tensor:
    """Sets each sample's true-class entry to zero."""
    samples = ops.arange(ops.shape(values)[0], dtype="int32")
    indices = ops.stack([samples, labels.classes], axis=1)
    return ops.scatter_update(values, indices, ops.zeros_like(labels.weights))
