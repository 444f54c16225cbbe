"""Metrics that read labels as the losses do: an accuracy for margins, and the energy's terms."""

from typing import Any, Self

import keras
from keras import ops

from keras_mcvsvm.losses import MCVSVM, MulticlassHinge
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.ops.labels import Labels, parse_batch
from keras_mcvsvm.validation import check_boolean, check_optional_integer, raise_invalid_argument

__all__ = ["Accuracy", "HingeTerm", "ScatterTerm"]

_register = keras.saving.register_keras_serializable("keras_mcvsvm")


@_register
class Accuracy(keras.metrics.Mean):
    """The fraction of samples whose top score is the true class. One output is thresholded at 0.

    Args:
        ignore_class: A label whose positions are ignored.
        multi_label: Whether the labels are multi-hot rows. Each output is then thresholded at 0,
            and a sample counts with the fraction of its outputs that are correct.

    Example:
        >>> float(Accuracy()([1, -1], [[0.2], [-0.2]]))
        1.0
    """

    def __init__(
        self,
        ignore_class: int | None = None,
        name: str = "accuracy",
        dtype: str | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.multi_label = check_boolean("multi_label", multi_label)
        self.ignore_class = check_optional_integer("ignore_class", ignore_class)
        self._direction = "up"  # This tells EarlyStopping and ModelCheckpoint to maximise it.

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        options: Any = {"ranking_only": True, "multi_label": self.multi_label}
        scores, labels = parse_batch(y_true, y_pred, sample_weight, self.ignore_class, **options)
        if (mask := labels.output_mask) is not None:
            matches = ops.equal(scores > 0, ops.greater(labels.soft_labels, 0.5))
            correct_count = ops.sum(mask * ops.cast(matches, "float32"), axis=1)
            correct = correct_count / ops.maximum(ops.sum(mask, axis=1), 1)
        else:
            predicted = scores[:, 0] > 0 if scores.shape[1] == 1 else ops.argmax(scores, axis=1)
            correct = ops.cast(ops.equal(ops.cast(predicted, "int32"), labels.classes), "float32")
        _update_mean(self, correct, labels)

    def get_config(self) -> dict[str, Any]:
        config = {"ignore_class": self.ignore_class, "multi_label": self.multi_label}
        return {**super().get_config(), **config}


def _update_mean(metric: keras.metrics.Mean, values: Tensor, labels: Labels) -> None:
    total = ops.sum(values * labels.weights + labels.nan_mask)
    metric.total.assign_add(ops.cast(total, metric.dtype))
    metric.count.assign_add(ops.cast(ops.sum(labels.weights), metric.dtype))


class _LossTerm(keras.metrics.Mean):
    """The mean of the per-sample method `term` of a loss."""

    term: str

    def __init__(
        self, loss: MulticlassHinge | None = None, name: str | None = None, dtype: str | None = None
    ) -> None:
        super().__init__(name=name or self.term, dtype=dtype)
        self.loss = MCVSVM() if loss is None else loss
        if not hasattr(self.loss, self.term):
            raise_invalid_argument("loss", f"a keras_mcvsvm loss with a {self.term} term", loss)

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        scores, labels = self.loss.read(y_true, y_pred, sample_weight)
        _update_mean(self, getattr(self.loss, self.term)(scores, labels), labels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.losses.serialize(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "loss": keras.losses.deserialize(config["loss"])})


@_register
class HingeTerm(_LossTerm):
    """The mean hinge, before `penalty` scales it.

    Args:
        loss: The loss whose settings to use. Defaults to `MCVSVM()`.

    Example:
        >>> float(HingeTerm()([0], [[0.0, 0.0]]))
        2.0
    """

    term = "hinge"


@_register
class ScatterTerm(_LossTerm):
    """The scatter term, `1/2 sum_k w_k' S_w w_k`. The energy is this plus `penalty` hinges.

    Args:
        loss: The `MCVSVM` whose settings to use. Defaults to `MCVSVM()`.

    Example:
        >>> float(ScatterTerm()([1, 1], [[1.0], [3.0]]))
        1.0
    """

    term = "scatter"
