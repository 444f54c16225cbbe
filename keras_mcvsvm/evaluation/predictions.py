"""A classifier's predictions for the images of a split."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_mcvsvm.data import Split
from keras_mcvsvm.data.dataset import decode_label
from keras_mcvsvm.inference.runtime import Outputs

_MIN_PROBABILITY = 1e-7  # The resolution of float32 near 1.


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Each array has one entry per image."""

    name: str
    split: Split
    predicted: np.ndarray
    probability: np.ndarray
    # The true class's score minus the highest other score. NaN if the model lacks the true class.
    margin: np.ndarray
    held_out: np.ndarray  # Whether the scores come from a model that was not trained on the image.
    unknown_score: np.ndarray | None = None
    unknown: np.ndarray | None = None

    @staticmethod
    def from_outputs(
        name: str, split: Split, outputs: Outputs, held_out: np.ndarray | bool
    ) -> Predictions:
        if split.labels.ndim == 2:
            return MultiLabelPredictions.from_outputs(name, split, outputs, held_out)
        scores, rows = np.array(outputs["scores"]), np.arange(len(split))
        predicted, labels = scores.argmax(axis=1), split.labels.clip(0, scores.shape[1] - 1)
        true_scores = np.where(labels == split.labels, scores[rows, labels], np.nan)
        scores[rows, labels] = -np.inf
        return Predictions(
            name,
            split,
            predicted,
            outputs["probabilities"][rows, predicted],
            true_scores - scores.max(axis=1),
            np.broadcast_to(held_out, len(split)),
            outputs.get("unknown_score"),
            outputs.get("unknown"),
        )

    @property
    def is_known(self) -> np.ndarray:
        return ~np.isnan(self.margin)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels

    @property
    def is_wrong(self) -> np.ndarray:
        return self.margin < 0

    @property
    def error_confidence(self) -> np.ndarray:
        """The key by which mistakes are ranked."""
        return self.probability

    def get_row(self, index: int, class_names: Sequence[str]) -> dict[str, Any]:
        """Returns one image's row of `predictions.csv`."""
        row = {
            "file": np.asarray(self.split.origins)[index],
            "split": self.name,
            "label": decode_label(self.split.labels[index], class_names),
            "predicted": decode_label(self.predicted[index], class_names),
            "probability": float(self.probability[index]),
            "margin": "" if np.isnan(self.margin[index]) else float(self.margin[index]),
            "held_out": bool(self.held_out[index]),
        }
        if self.unknown is not None and self.unknown_score is not None:
            row["unknown"] = bool(self.unknown[index])
            row["unknown_score"] = float(self.unknown_score[index])
        return row

    def rows(self, class_names: Sequence[str]) -> Iterator[dict[str, Any]]:
        return (self.get_row(index, class_names) for index in range(len(self.split)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabelPredictions(Predictions):
    """Here `predicted` has multi-hot rows, and `probability` and `margin` describe one class.

    That is the image's `suspect`, the class with the lowest margin. For a class that the image is
    not labelled with, the margin is the log-odds of its absence. Otherwise it is the log-odds of
    its presence minus that of its frequency in the split, or rare classes would always be suspect.
    """

    scores: np.ndarray
    probabilities: np.ndarray
    suspect: np.ndarray

    @staticmethod
    def from_outputs(
        name: str, split: Split, outputs: Outputs, held_out: np.ndarray | bool
    ) -> Predictions:
        from scipy.special import logit

        probabilities, rows = np.asarray(outputs["probabilities"]), np.arange(len(split))
        log_odds = logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        labels = split.labels[:, : log_odds.shape[1]]
        frequencies = labels.mean(axis=0).clip(_MIN_PROBABILITY, 0.5)
        margins = np.where(labels, log_odds - logit(frequencies), -log_odds)
        suspect = margins.argmin(axis=1)
        return MultiLabelPredictions(
            name,
            split,
            np.asarray(outputs["predicted"]),
            probabilities[rows, suspect],
            margins[rows, suspect],
            np.broadcast_to(held_out, len(split)),
            scores=np.asarray(outputs["scores"]),
            probabilities=probabilities,
            suspect=suspect,
        )

    @property
    def labels(self) -> np.ndarray:
        """The columns of the classes that the model has."""
        return self.split.labels[:, : self.scores.shape[1]]

    @property
    def is_wrong(self) -> np.ndarray:
        return (self.predicted != self.labels).any(axis=1)

    @property
    def error_confidence(self) -> np.ndarray:
        """The highest probability of a wrongly predicted class; missed classes rank below those."""
        is_false_positive = self.predicted & (self.labels == 0)
        return (self.probabilities * is_false_positive).max(axis=1)

    def get_row(self, index: int, class_names: Sequence[str]) -> dict[str, Any]:
        return super().get_row(index, class_names) | {"suspect": class_names[self.suspect[index]]}


def concatenate_field(splits: Sequence[Predictions], field: str) -> np.ndarray:
    """Concatenates one field of several splits' predictions."""
    return np.concatenate([getattr(predictions, field) for predictions in splits])


def select_known_classes(splits: Sequence[Predictions], *fields: str) -> list[np.ndarray]:
    """Returns each field for the images whose true class the model has."""
    is_known = concatenate_field(splits, "is_known")
    return [concatenate_field(splits, field)[is_known] for field in fields]
