"""The base class of the losses: batch parsing and reduction over the global batch."""

from typing import Any

import keras
from keras import ops

from keras_mcvsvm.ops.backend import Tensor, get_replica_count, sum_over_replicas
from keras_mcvsvm.ops.labels import Labels, parse_batch
from keras_mcvsvm.validation import check_boolean, check_optional_integer, raise_invalid_argument


class BatchLoss(keras.losses.Loss):
    """A loss that sees the batch's weights and mask. Subclasses implement `compute_per_sample`.

    It replaces `Loss.__call__`, which hides both from `call()`, rounds labels to the loss's dtype,
    and averages per replica, which is wrong for shards of unequal size.
    """

    supports_multi_label = False  # Whether `compute_per_sample` reads `labels.output_mask`.

    def __init__(
        self, ignore_class: int | None = None, multi_label: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.multi_label = check_boolean("multi_label", multi_label)
        if multi_label and not self.supports_multi_label:
            raise_invalid_argument("multi_label", f"False for {type(self).__name__}", multi_label)
        self.ignore_class = check_optional_integer("ignore_class", ignore_class)

    def compute_per_sample(self, scores: Tensor, labels: Labels) -> Tensor:
        """The unweighted loss of each row of `scores`."""
        raise NotImplementedError

    def read(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Labels]:
        """Checks and flattens a batch, in float32 or wider."""
        dtype = "float64" if self.dtype == "float64" else "float32"
        return parse_batch(
            y_true, y_pred, sample_weight, self.ignore_class, dtype, multi_label=self.multi_label
        )

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        scores, labels = self.read(y_true, y_pred, sample_weight)
        losses = self.compute_per_sample(scores, labels) * labels.weights + labels.nan_mask
        if self.reduction in (None, "none"):
            return ops.reshape(losses, ops.shape(ops.convert_to_tensor(y_pred))[:-1])
        by_weight = self.reduction == "mean_with_sample_weight"
        size = ops.sum(labels.weights if by_weight else labels.valid_mask)
        total = ops.sum(losses)
        if get_replica_count() > 1:
            # Every replica reports the whole loss but differentiates only its own shard's part,
            # which avoids an all-reduce in the backward pass.
            local_total = ops.stop_gradient(total)
            global_total, size = sum_over_replicas(local_total, ops.stop_gradient(size))
            total = global_total + get_replica_count() * (total - local_total)
        if self.reduction != "sum":
            total = total / ops.where(size > 0, size, ops.ones_like(size))
        # Keras adds up the replicas' losses and gradients.
        return total / get_replica_count()

    def get_config(self) -> dict[str, Any]:
        config = {"ignore_class": self.ignore_class, "multi_label": self.multi_label}
        return {**super().get_config(), **config}
