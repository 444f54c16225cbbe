"""What a training mode returns."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from keras_mcvsvm.data import Split
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.inference.ood import OutOfFold


class TrainingResult(NamedTuple):
    classifier: Classifier
    extractor: FeatureExtractor  # It wraps the classifier's backbone.
    train_splits: Sequence[Split]
    devices: str
    history: Mapping[str, list[float]] = MappingProxyType({})
    is_class_weighted: bool = True  # Whether the head was fitted with the prior's sample weights.
    out_of_fold: OutOfFold | None = None  # From the frozen features, also after fine-tuning.
    is_cross_validated: bool = False  # Whether those scores replace the validation split.
    selection: Mapping[str, Any] = MappingProxyType({})

    def compute_scores(self, split: Split) -> np.ndarray:
        return self.classifier.compute_scores(self.extractor.get_features(split))

    def get_held_out_scores(self, val: Split) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores and labels of the images that validate and calibrate the model."""
        if (folds := self.out_of_fold) and self.is_cross_validated:
            return folds.scores[folds.mask], folds.labels[folds.mask]
        return self.compute_scores(val), val.labels
