"""The exact solver's input, and its validation."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_mcvsvm.ops.labels import parse_labels
from keras_mcvsvm.validation import (
    check_choice,
    check_integer,
    check_positive,
    raise_invalid_argument,
)

MAX_RANK = 16_384  # The side length of the square preconditioner.
MAX_SCORES = 2**28  # Samples times classes; the solver holds several arrays of this size.
_MAX_ABSENT_CLASSES = 1000  # With more, the labels are identifiers rather than class indices.

type ClassWeight = Mapping[int, float] | str | None


class Samples(NamedTuple):
    """Labeled feature vectors."""

    features: np.ndarray
    labels: np.ndarray  # Class indices, or multi-hot rows.
    weights: np.ndarray
    num_outputs: int
    targets: np.ndarray | None = None  # The loss's `y_true`, if that differs from `labels`.


def parse_samples(
    features: ArrayLike,
    labels: ArrayLike,
    ignore_class: int | None = None,
    num_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    multi_label: bool = False,
) -> Samples:
    """Validates the arguments of `fit_linear`, and drops ignored and zero-weight samples."""
    x, y = _convert_to_array(features), _convert_to_array(labels)
    if x.ndim != 2 or not x.size or not y.ndim or len(x) != len(y):
        expected = f"(N, D), with N and D above 0, for labels of shape {y.shape}"
        raise_invalid_argument("features.shape", expected, x.shape)
    if min(x.shape) > MAX_RANK:
        raise_invalid_argument("features.shape", f"at most {MAX_RANK} along one axis", x.shape)
    units = _infer_output_count(y, ignore_class, num_classes)
    if units * len(y) > MAX_SCORES:
        raise_invalid_argument("num_classes", f"at most {MAX_SCORES:,} / {len(y):,} samples", units)
    parsed = parse_labels(y, (len(y),), units, ops.ones(len(y)), None, ignore_class, multi_label)
    classes, is_valid = map(ops.convert_to_numpy, (parsed.classes, parsed.valid_mask > 0))
    if multi_label:
        classes = ((y > 0.5) & (y != ignore_class)).astype("uint8").reshape(len(y), units)
    weights = _parse_sample_weights(sample_weight, len(y))
    if not is_valid.all():
        x, y, classes, weights = (array[is_valid] for array in (x, y, classes, weights))
    if class_weight is not None:
        if multi_label:
            raise_invalid_argument("class_weight", "None, as multi_label=True", class_weight)
        totals = np.bincount(classes, weights, parsed.num_classes)
        weights = weights * _compute_class_weights(class_weight, totals)[classes]
    if not (mask := weights > 0).all():
        # The loss is a mean over all valid samples, including those of weight 0.
        x, y, classes, weights = x[mask], y[mask], classes[mask], weights[mask] * mask.mean()
    return Samples(x, classes, weights, units, y)


def _convert_to_array(values: ArrayLike) -> np.ndarray:
    return ops.convert_to_numpy(values) if ops.is_tensor(values) else np.asarray(values)


def _infer_output_count(y: np.ndarray, ignore_class: int | None, num_classes: int | None) -> int:
    if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
        raise_invalid_argument("labels", "finite numbers", y)
    if num_classes is not None:
        return check_integer("num_classes", num_classes, 1)
    if y.ndim == 2 and y.shape[1] > 1:
        return y.shape[1]
    present = np.unique(y[y != ignore_class])
    max_label = int(present.max(initial=0))
    if max_label - len(present) >= _MAX_ABSENT_CLASSES:
        raise ValueError(
            f"Expected `labels` to be class indices from 0, with at most {_MAX_ABSENT_CLASSES:,} "
            f"unused. Received {len(present)} distinct labels up to {max_label}. Encode them with "
            "`np.unique(labels, return_inverse=True)`, or pass `num_classes`."
        )
    return max_label + 1 if max_label > 1 else 1


def _parse_sample_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weights = _convert_to_array(sample_weight).astype("float64").ravel()
    if len(weights) != count or not (np.isfinite(weights) & (weights >= 0)).all():
        raise_invalid_argument("sample_weight", f"{count} finite numbers of 0 or more", weights)
    return weights


def _compute_class_weights(class_weight: ClassWeight, totals: np.ndarray) -> np.ndarray:
    weights, count = np.ones(len(totals)), len(totals)
    if isinstance(class_weight, Mapping):
        for index, weight in class_weight.items():
            index = 0 if count == 2 and index == -1 else index  # A binary label -1 is class 0.
            if index not in range(count):
                raise_invalid_argument("class_weight", f"keyed by 0 to {count - 1}", class_weight)
            weights[int(index)] = check_positive("class_weight", weight, allow_zero=True)
    elif check_choice("class_weight", class_weight, [None, "balanced"]):
        weights[totals > 0] = totals[totals > 0].mean() / totals[totals > 0]
    return weights
