"""Makes KerasTuner rank trials correctly by a metric such as `val_f1_score`."""

from typing import Any

import keras
import keras_tuner
import numpy as np
from keras_tuner.errors import FatalValueError
from keras_tuner.src.engine import metrics_tracking

_MAXIMIZED_METRICS = (
    *("F1Score", "BinaryIoU", "CosineSimilarity", "R2Score"),
    *("ConcordanceCorrelation", "PearsonCorrelation"),
)


def register_maximized_metrics() -> None:
    """Completes KerasTuner's list. It minimizes any other Keras metric that a string names."""
    names = (*metrics_tracking._MAX_METRICS, *_MAXIMIZED_METRICS)
    metrics_tracking._MAX_METRICS = tuple(dict.fromkeys(names))


class ScalarObjectiveCheck(keras.callbacks.Callback):
    """Ends the search if its objective has one value per class, on which every trial would fail."""

    def __init__(self, objective: keras_tuner.Objective) -> None:
        super().__init__()
        self.objective = objective

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.objective.has_value(logs) and (shape := np.shape(self.objective.get_value(logs))):
            raise FatalValueError(
                f"Expected the objective {self.objective.name!r} to be one number. For an F-score, "
                f'pass average="macro". Received: shape={shape}'
            )
