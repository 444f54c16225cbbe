"""Reads labels, scores, weights and masks of every accepted form into one flat batch."""

from typing import NamedTuple

import keras
from keras import ops

from keras_mcvsvm.ops.activations import get_logits, reject_softmax
from keras_mcvsvm.ops.backend import Tensor, assert_valid

# Rows that were smoothed in half precision miss a sum of 1 by up to this much.
_ROW_SUM_TOLERANCE = 0.02


class Labels(NamedTuple):
    """The labels of N samples. With multi-label data, each of K outputs is a binary problem."""

    classes: Tensor  # (N,) int32; a valid index even where the label is invalid
    soft_labels: Tensor | None  # (N, K) weight of each class, unless the labels were class indices
    weights: Tensor  # (N,) sample weights; 0 where masked, ignored or invalid
    valid_mask: Tensor  # (N,) 1, or 0 where masked or ignored
    nan_mask: Tensor  # (N,) 0, or NaN where the label is invalid; add it to every result
    num_classes: int  # K, or 2 for binary problems
    output_mask: Tensor | None = None  # (N, K) 1, or 0 where ignored; None unless multi-label


class _MaskReader(keras.losses.Loss):
    """Gives 1 per position. Keras multiplies that by the mask, which has no public getter."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return ops.ones(ops.shape(y_pred)[:-1], self.dtype)


def parse_batch(
    y_true: Tensor,
    y_pred: Tensor,
    sample_weight: Tensor | None = None,
    ignore_class: int | None = None,
    dtype: str = "float32",
    ranking_only: bool = False,
    multi_label: bool = False,
) -> tuple[Tensor, Labels]:
    """Returns scores of shape `(N, K)`, one row per position of `y_pred`, and their labels."""
    y_pred = y_pred if ops.is_tensor(y_pred) else ops.convert_to_tensor(y_pred, dtype)
    units = y_pred.shape[-1] if len(y_pred.shape) else None
    if units is None or (len(y_pred.shape) == 1 and ops.ndim(ops.convert_to_tensor(y_true))):
        raise ValueError(
            "Expected scores of shape (batch, ..., classes), or (batch, 1) for a binary SVM, with "
            f"a known last axis. Received: y_pred.shape={tuple(y_pred.shape)}"
        )
    mask = _MaskReader(name="mask", reduction=None, dtype=dtype)(0.0, y_pred)
    labels = parse_labels(
        y_true, tuple(y_pred.shape[:-1]), units, mask, sample_weight, ignore_class, multi_label
    )
    if multi_label:
        reject_softmax(y_pred)
    return ops.reshape(get_logits(y_pred, dtype, ranking_only), (-1, units)), labels


def parse_labels(
    y_true: Tensor,
    positions: tuple[int | None, ...],
    units: int,
    mask: Tensor,
    sample_weight: Tensor | None = None,
    ignore_class: int | None = None,
    multi_label: bool = False,
) -> Labels:
    """Reads the labels of samples laid out as `positions`, for a model with `units` outputs.

    The form of the labels follows from their shape, never from their values. `mask` holds 0 or 1
    per position, in the float type of the result.
    """
    y_true = ops.cast(ops.convert_to_tensor(y_true), mask.dtype)
    shape = tuple(y_true.shape)
    has_indices = _matches_shape(shape, positions) or (
        _matches_shape(shape[:-1], positions) and shape[-1:] == (1,)
    )
    has_rows = _matches_shape(shape, (*positions, units))
    if multi_label:
        if not (has_rows or (has_indices and units == 1)):
            raise ValueError(
                f"Expected multi-hot rows of shape {(*positions, units)}, as multi_label=True. "
                f"Received: y_true.shape={shape}"
            )
        values, parser = ops.reshape(y_true, (-1, units)), _parse_multi_hot
    elif has_indices:
        values = ops.reshape(y_true, (-1,))
        parser = _parse_binary if units == 1 else _parse_indices
    elif has_rows:
        values = ops.reshape(y_true, (-1, units))
        parser = _parse_soft_labels if units > 1 else _parse_binary
        values = values if units > 1 else values[:, 0]
    else:
        raise ValueError(
            f"Expected class indices of shape {positions} or {(*positions, 1)}, or label rows of "
            f"shape {(*positions, units)}. Received: y_true.shape={shape}"
        )
    classes, rows, valid, ignored, expected, output_mask = parser(values, units, ignore_class)

    valid_mask = ops.reshape(mask, (-1,))
    if ignored is not None:
        valid_mask = ops.where(ignored, ops.zeros_like(valid_mask), valid_mask)
    weights = valid_mask
    if sample_weight is not None:
        weights = weights * ops.reshape(_broadcast_weights(sample_weight, mask), (-1,))
    invalid = ops.logical_and(ops.logical_not(valid), ops.not_equal(weights, 0))
    invalid = assert_valid(invalid, values, f"Expected {expected}. Received the label:")
    zeros = ops.zeros_like(weights)
    return Labels(
        classes=classes,
        soft_labels=rows,
        weights=ops.where(invalid, zeros, weights),
        valid_mask=valid_mask,
        nan_mask=ops.where(invalid, zeros + float("nan"), zeros),
        num_classes=2 if multi_label else max(units, 2),
        output_mask=output_mask,
    )


def _matches_shape(shape: tuple[int | None, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(
        a is None or b is None or a == b for a, b in zip(shape, expected, strict=True)
    )


def _broadcast_weights(sample_weight: Tensor, mask: Tensor) -> Tensor:
    """Broadcasts per-sample or per-position weights to the shape of `mask`."""
    weights = ops.cast(ops.convert_to_tensor(sample_weight), mask.dtype)
    if ops.ndim(weights) == ops.ndim(mask) + 1 and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    if ops.ndim(weights) > ops.ndim(mask):
        raise ValueError(
            f"Expected at most one weight per position, of shape {tuple(mask.shape)}. "
            f"Received: sample_weight.shape={tuple(weights.shape)}"
        )
    for _ in range(ops.ndim(mask) - ops.ndim(weights)):
        weights = ops.expand_dims(weights, -1)
    return weights * mask


class _ParsedLabels(NamedTuple):
    classes: Tensor
    soft_labels: Tensor | None
    valid: Tensor
    ignored: Tensor | None
    expected: str
    output_mask: Tensor | None = None


def _parse_indices(values: Tensor, units: int, ignore_class: int | None) -> _ParsedLabels:
    valid = ops.equal(values, ops.floor(ops.clip(values, 0, units - 1)))
    classes = ops.cast(ops.where(valid, values, ops.zeros_like(values)), "int32")
    ignored = None if ignore_class is None else ops.equal(values, ignore_class)
    expected = f"whole-number labels from 0 to {units - 1}, as the model has {units} outputs"
    return _ParsedLabels(classes, None, valid, ignored, expected)


def _parse_binary(values: Tensor, units: int, ignore_class: int | None) -> _ParsedLabels:
    rows, valid = _convert_binary_labels(values)
    ignored = None if ignore_class is None else ops.equal(values, ignore_class)
    expected = "labels 0/1 or -1/+1, as the model has one output"
    return _ParsedLabels(ops.cast(rows > 0.5, "int32"), rows[:, None], valid, ignored, expected)


def _parse_multi_hot(values: Tensor, units: int, ignore_class: int | None) -> _ParsedLabels:
    rows, valid = _convert_binary_labels(values)
    output_mask, ignored = ops.ones_like(values), None
    if ignore_class is not None:
        is_ignored = ops.equal(values, ignore_class)
        valid, ignored = ops.logical_or(valid, is_ignored), ops.all(is_ignored, axis=1)
        output_mask = 1 - ops.cast(is_ignored, values.dtype)
    classes = ops.zeros(ops.shape(values)[:1], "int32")
    expected = "multi-hot rows of 0/1 or -1/+1, as multi_label=True"
    return _ParsedLabels(classes, rows, ops.all(valid, axis=1), ignored, expected, output_mask)


def _convert_binary_labels(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight of the positive class, and whether each value is a valid label."""
    in_range = ops.logical_and(values >= 0, values <= 1)
    valid = ops.logical_or(in_range, ops.equal(values, -1))
    return ops.where(in_range, values, ops.zeros_like(values)), valid


def _parse_soft_labels(values: Tensor, units: int, ignore_class: int | None) -> _ParsedLabels:
    row_min = ops.min(values, axis=1, keepdims=True)
    half = 0.5 * ops.cast(row_min < 0, values.dtype)  # This maps a row of -1/+1 onto 0/1.
    rows = values * (1 - half) + half
    total = ops.sum(rows, axis=1)
    valid = ops.logical_and(ops.abs(total - 1) <= _ROW_SUM_TOLERANCE, row_min[:, 0] >= -1)
    classes = ops.cast(ops.argmax(values, axis=1), "int32")
    ignored = None
    if ignore_class is not None:  # One-hot encoding turns an index such as 255 into zeros.
        ignored = ops.where(valid, ops.equal(classes, ignore_class), ops.equal(total, 0))
    expected = (
        "label rows that sum to 1 (one-hot, smoothed or mixed), or rows of -1 with one +1; "
        "for multi-hot and all-zero rows, pass multi_label=True"
    )
    return _ParsedLabels(classes, rows, valid, ignored, expected)
