"""SVM losses for models that end in a linear layer, and two baseline losses.

Scores have shape `(batch, ..., classes)`, and every position is a sample. Labels are class
indices or rows that sum to 1. One output unit makes a binary SVM, with labels 0/1, and
`multi_label=True` makes one of every output. The model may keep a last softmax or sigmoid: the
losses recover its logits.
"""

from typing import Any, Self

import keras

from keras_mcvsvm.ops import loss_ops
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.ops.base_loss import BatchLoss
from keras_mcvsvm.ops.labels import Labels
from keras_mcvsvm.validation import (
    check_boolean,
    check_choice,
    check_fraction,
    check_positive,
    raise_invalid_argument,
)

__all__ = [
    "MCVSVM",
    "CenterLoss",
    "Crossentropy",
    "MulticlassHinge",
    "MulticlassSquaredHinge",
    "mcvsvm",
    "multiclass_hinge",
    "multiclass_squared_hinge",
]

_register = keras.saving.register_keras_serializable("keras_mcvsvm")
DEFAULT_PENALTY = 4.0
_PAIRWISE_HINGES = {
    "weston_watkins": loss_ops.weston_watkins,
    "crammer_singer": loss_ops.crammer_singer,
}


@_register
class MulticlassHinge(BatchLoss):
    """The hinge loss of a multi-class or binary SVM.

    With scores `s` and label `y`:

    - `"ovr"`: `positive_weight max(0, positive_margin - s_y) + sum_{k != y} max(0, margin + s_k)`
    - `"weston_watkins"`: `sum_{k != y} max(0, margin + s_k - s_y)`
    - `"crammer_singer"`: `max_{k != y} max(0, margin + s_k - s_y)`

    Args:
        margin: The distance from the decision boundary beyond which the loss is zero.
        multi_class: One of the three forms above. They coincide for one output unit.
        positive_weight: The weight of the true class's hinge under `"ovr"`: a number, or `"sqrt"`
            for `sqrt(classes - 1)`. `"auto"` is the recommended rule, now `"sqrt"`. The rule is
            what gets saved, so a reloaded model keeps its objective if the recommendation changes.
        ignore_class: A label whose positions are ignored, such as 255 or -1.
        positive_margin: The true class's margin under `"ovr"`: a number, or `"sqrt"` for `margin`
            times `sqrt(classes - 1)`. `"auto"` is `"sqrt"`, or `margin` if `positive_weight` is
            given; so `positive_weight=1` is the textbook hinge. It too is saved as resolved.
        scale: Multiplies the loss: a number, or `"crossentropy"` for the factor that gives it the
            gradient of cross-entropy at scores of 0, so that the same learning rate, clipping and
            regularisers suit it. `"auto"` is that rule for the default one-vs-rest form, and 1 for
            the textbook forms. It too is saved as resolved.
        multi_label: Whether the labels are multi-hot rows. Each output is then a binary SVM, and
            the loss is their sum. `ignore_class` applies to single entries of a row, and the
            `"crossentropy"` scale matches Keras' `binary_crossentropy`.
        **kwargs: `reduction`, `name` and `dtype`, as for any Keras loss.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> loss = MulticlassHinge(margin=3, multi_class="weston_watkins")
        >>> float(loss([1], [[-1.0, 5.0, 4.0]]))
        2.0
    """

    squared = False
    supports_multi_label = True

    def __init__(
        self,
        margin: float = 1.0,
        multi_class: str = "ovr",
        positive_weight: float | str = "auto",
        ignore_class: int | None = None,
        positive_margin: float | str = "auto",
        scale: float | str = "auto",
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_class, multi_label, **kwargs)
        if multi_label and multi_class != "ovr":
            raise_invalid_argument("multi_class", "'ovr', as multi_label=True", multi_class)
        if scale == "auto":
            is_default_form = multi_class == "ovr" and positive_weight == "auto"
            scale = "crossentropy" if is_default_form else 1.0
        if isinstance(scale, str):
            self.scale = check_choice("scale", scale, ["auto", "crossentropy"])
        else:
            self.scale = check_positive("scale", scale)
        self.margin = check_positive("margin", margin)
        self.multi_class = check_choice("multi_class", multi_class, ["ovr", *_PAIRWISE_HINGES])
        if positive_margin == "auto" and positive_weight != "auto":
            positive_margin = self.margin
        self.positive_weight = self._resolve_option("positive_weight", positive_weight, neutral=1.0)
        self.positive_margin = self._resolve_option(
            "positive_margin", positive_margin, neutral=self.margin
        )

    def _resolve_option(self, name: str, value: float | str, neutral: float) -> float | str:
        """Validates `positive_weight` or `positive_margin`, and resolves `"auto"`."""
        if isinstance(value, str):
            check_choice(name, value, ["auto", "sqrt"])
        else:
            value = check_positive(name, value)
        if self.multi_class == "ovr":
            return "sqrt" if value == "auto" else value
        if value not in ("auto", neutral):
            expected = f"left out, as multi_class={self.multi_class!r} has no positive hinge"
            raise_invalid_argument(name, expected, value)
        return neutral

    def hinge(self, scores: Tensor, labels: Labels) -> Tensor:
        """Returns the unscaled hinge term of each sample."""
        if self.multi_class != "ovr" and scores.shape[1] > 1:
            return _PAIRWISE_HINGES[self.multi_class](scores, labels, self.margin, self.squared)
        weight, margin = self.get_positive_hinge(labels.num_classes)
        return loss_ops.one_vs_rest(scores, labels, self.margin, self.squared, weight, margin)

    def get_positive_hinge(self, num_classes: int) -> tuple[float, float]:
        """Returns the numeric `positive_weight` and `positive_margin` for `num_classes`."""
        factor = 1.0 if self.multi_label else loss_ops.compute_positive_factor(num_classes)
        weight, margin = self.positive_weight, self.positive_margin
        weight = factor if isinstance(weight, str) else weight
        return weight, factor * self.margin if isinstance(margin, str) else margin

    def get_scale(self, units: int) -> float:
        """Returns the numeric `scale` for a model with `units` outputs."""
        if not isinstance(self.scale, str):
            return self.scale
        # The standard binary hinge already has a gradient close to that of cross-entropy.
        is_binary = units == 1 or self.multi_label
        return 1 / units if is_binary else self._compute_crossentropy_scale(units)

    def _compute_crossentropy_scale(self, units: int) -> float:
        """Matches cross-entropy's gradient at zero logits: 1 / classes per negative class."""
        gradient = 2 * self.margin if self.squared else 1
        # Binary cross-entropy has two classes per output, and averages over the outputs.
        return 1 / ((2 * units if units == 1 or self.multi_label else units) * gradient)

    def compute_per_sample(self, scores: Tensor, labels: Labels) -> Tensor:
        return self.get_scale(scores.shape[1]) * self.hinge(scores, labels)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "margin": self.margin,
            "multi_class": self.multi_class,
            "positive_weight": self.positive_weight,
            "positive_margin": self.positive_margin,
            "scale": self.scale,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{"scale": 1.0, **config})  # Older configs have no `scale`.


@_register
class MulticlassSquaredHinge(MulticlassHinge):
    """`MulticlassHinge` with every `max(0, ...)` squared. It takes the same arguments.

    Example:
        >>> float(MulticlassSquaredHinge(positive_weight=1)([0], [[0.5, 1.0, -2.0]]))
        4.25
    """

    squared = True


@_register
class MCVSVM(MulticlassHinge):
    """The minimum class variance SVM: a hinge plus the within-class scatter.

        E = scale * (1/2 sum_k w_k' S_w w_k + penalty * mean_i hinge_i)

    For scores `s = W'x + b`, the first sum equals `mean_i |s_i - mu_{y_i}|^2`, where `mu_k` is the
    mean score vector of class k in the batch. So the scatter matrix `S_w` is never built.

    Args:
        penalty: The weight of the hinge against the scatter, lambda.
        squared: Whether to square the hinges.
        unbiased: Divides the scatter by B - C in place of B, for C classes in a batch of B, so
            that `penalty` means the same at every batch size.
        multi_label: Whether the labels are multi-hot rows. Each output is then a binary MCVSVM,
            with the scatter of its own two classes.
        margin, multi_class, positive_weight, ignore_class, positive_margin, scale, **kwargs: As
            for `MulticlassHinge`.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> scores = [[1.0], [3.0], [-2.0], [-2.0]]  # no hinge is active; class 1 is spread out
        >>> float(MCVSVM(unbiased=False, scale=1)([1, 1, 0, 0], scores))
        0.25
    """

    def __init__(
        self,
        penalty: float = DEFAULT_PENALTY,
        squared: bool = True,
        unbiased: bool = True,
        margin: float = 1.0,
        multi_class: str = "ovr",
        positive_weight: float | str = "auto",
        ignore_class: int | None = None,
        positive_margin: float | str = "auto",
        scale: float | str = "auto",
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        options = multi_class, positive_weight, ignore_class, positive_margin, scale, multi_label
        super().__init__(margin, *options, **kwargs)
        self.penalty = check_positive("penalty", penalty)
        self.squared = check_boolean("squared", squared)
        self.unbiased = check_boolean("unbiased", unbiased)

    def scatter(self, scores: Tensor, labels: Labels) -> Tensor:
        """Returns half the squared distance of each sample's scores from its class mean."""
        reduced = self.reduction not in (None, "none")
        deviations, factor = loss_ops.compute_within_class_deviations(
            scores, labels, self.unbiased, reduced
        )
        return 0.5 * factor * loss_ops.compute_squared_norms(deviations)

    def get_scale(self, units: int) -> float:
        if not isinstance(self.scale, str):
            return self.scale
        return self._compute_crossentropy_scale(units) / self.penalty

    def compute_per_sample(self, scores: Tensor, labels: Labels) -> Tensor:
        energy = self.scatter(scores, labels) + self.penalty * self.hinge(scores, labels)
        return self.get_scale(scores.shape[1]) * energy

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "penalty": self.penalty,
            "squared": self.squared,
            "unbiased": self.unbiased,
        }


@_register
class CenterLoss(BatchLoss):
    """Centre loss, `1/2 |x - c_y|^2`, for the output of a `layers.ClassCenters`.

    That layer owns the centres, so they train on every backend and are saved with the model.

    Args:
        ignore_class, **kwargs: As for `MulticlassHinge`.

    Example:
        >>> float(CenterLoss()([1], [[9.0, 4.0]]))  # squared distances to two centres
        2.0
    """

    def compute_per_sample(self, scores: Tensor, labels: Labels) -> Tensor:
        return 0.5 * loss_ops.gather_true_class_scores(scores, labels)


@_register
class Crossentropy(BatchLoss):
    """Softmax cross-entropy on logits, accepting the same label encodings as the SVM losses.

    Unlike Keras' sparse cross-entropy, it supports label smoothing with integer labels.

    Args:
        label_smoothing: The fraction of each label that is spread evenly over all classes.
        multi_label: Whether the labels are multi-hot rows. The loss is then the mean binary
            cross-entropy of the outputs.
        ignore_class, **kwargs: As for `MulticlassHinge`.

    Raises:
        ValueError: If an argument is outside its valid range.

    Example:
        >>> round(float(Crossentropy()([0], [[0.0, 0.0]])), 3)
        0.693
    """

    supports_multi_label = True

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_class, multi_label, **kwargs)
        self.label_smoothing = check_fraction("label_smoothing", label_smoothing)

    def compute_per_sample(self, scores: Tensor, labels: Labels) -> Tensor:
        if scores.shape[1] == 1 and not self.multi_label:
            raise_invalid_argument("y_pred.shape", "of two or more classes", tuple(scores.shape))
        rows = labels.soft_labels
        if rows is None:
            rows = keras.ops.one_hot(labels.classes, labels.num_classes, dtype=labels.weights.dtype)
        # Keras' `label_smoothing` must be a Python number; during a search this is a variable.
        rows = rows + self.label_smoothing * (1 / labels.num_classes - rows)
        if self.multi_label:
            losses = keras.ops.softplus(scores) - rows * scores
            return keras.ops.mean(labels.output_mask * losses, axis=1)
        return keras.losses.categorical_crossentropy(rows, scores, from_logits=True)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "label_smoothing": self.label_smoothing}


# A saved model stores only a loss function's registered name, so each objective needs its own.
@keras.saving.register_keras_serializable("keras_mcvsvm", "scaled_multiclass_hinge")
def multiclass_hinge(y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
    """Computes `MulticlassHinge` as a function.

    Args:
        y_true: Class indices, or label rows that sum to 1.
        y_pred: Logits of shape `(batch, ..., classes)`.
        **options: The arguments of the loss class.

    Returns:
        One loss value per sample, of shape `(batch, ...)`.

    Raises:
        ValueError: If an option, a label or a shape is invalid.

    Example:
        >>> tuple(multiclass_hinge([0, 1], [[2.0, 0.0], [0.0, 2.0]]).shape)
        (2,)
    """
    return MulticlassHinge(reduction=None, **options)(y_true, y_pred)


@keras.saving.register_keras_serializable("keras_mcvsvm", "scaled_multiclass_squared_hinge")
def multiclass_squared_hinge(y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
    """Computes `MulticlassSquaredHinge` as a function.

    Args:
        y_true: Class indices, or label rows that sum to 1.
        y_pred: Logits of shape `(batch, ..., classes)`.
        **options: The arguments of the loss class.

    Returns:
        One loss value per sample, of shape `(batch, ...)`.

    Raises:
        ValueError: If an option, a label or a shape is invalid.

    Example:
        >>> tuple(multiclass_squared_hinge([0, 1], [[2.0, 0.0], [0.0, 2.0]]).shape)
        (2,)
    """
    return MulticlassSquaredHinge(reduction=None, **options)(y_true, y_pred)


@keras.saving.register_keras_serializable("keras_mcvsvm", "scaled_mcvsvm")
def mcvsvm(y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
    """Computes `MCVSVM`, whose energy is the mean of the result, as a function.

    Args:
        y_true: Class indices, or label rows that sum to 1.
        y_pred: Logits of shape `(batch, ..., classes)`.
        **options: The arguments of the loss class.

    Returns:
        One loss value per sample, of shape `(batch, ...)`.

    Raises:
        ValueError: If an option, a label or a shape is invalid.

    Example:
        >>> tuple(mcvsvm([0, 1], [[2.0, 0.0], [0.0, 2.0]]).shape)
        (2,)
    """
    return MCVSVM(reduction=None, **options)(y_true, y_pred)


def is_smooth_svm(loss: object) -> bool:
    """Whether this is an SVM loss with a continuous gradient, which `fit_linear` needs."""
    return (
        isinstance(loss, MulticlassHinge) and loss.squared and loss.multi_class != "crammer_singer"
    )


def is_smooth(loss: object) -> bool:
    """Whether the exact solver can minimise this loss."""
    return is_smooth_svm(loss) or isinstance(loss, Crossentropy)
