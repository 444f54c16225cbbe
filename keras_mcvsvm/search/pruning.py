"""Prunes trials that cannot reach the best result."""

import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import keras_tuner
from keras_tuner.errors import FatalValueError

from keras_mcvsvm.evaluation.comparison import compute_sampling_noise
from keras_mcvsvm.optimizers import Schedule
from keras_mcvsvm.runs.file_io import read_json, write_json
from keras_mcvsvm.search.compile_arguments import get_learning_rate
from keras_mcvsvm.search.trials import Trial
from keras_mcvsvm.training.fit_loop import normalize_logs
from keras_mcvsvm.validation import check_positive, raise_invalid_argument

# `tune` starts with a medium, a low and a high learning rate, which bounds the late gain.
_MIN_FINISHED_TRIALS = 3


class Curve(NamedTuple):
    rate: float  # The peak learning rate.
    scores: list[float]  # One per validation. Higher is better, and the last is the result.


def compute_shortfall(finished: Sequence[Curve], rate: float, index: int, score: float) -> float:
    """Returns how far a trial would end below the best with the largest gain of similar trials."""
    if len(finished) < _MIN_FINISHED_TRIALS:
        return 0.0
    # A higher rate starts lower and gains more, so rates above the next higher are excluded.
    max_rate = min((curve.rate for curve in finished if curve.rate >= rate), default=rate)
    similar = [curve.scores for curve in finished if curve.rate <= max_rate]
    max_gain = max(0, *(scores[-1] - scores[: index + 1][-1] for scores in similar))
    return max(curve.scores[-1] for curve in finished) - score - max_gain


class AccuracyPruner(keras.callbacks.Callback):
    """Stops a trial of `tune` whose shortfall exceeds the sampling noise.

    Args:
        finished: The trials that completed all epochs.
        rate: The peak learning rate of this trial.
        images: The size of the validation split.
        metric: The name of the metric that ranks the trials.
    """

    def __init__(
        self, finished: Sequence[Trial], rate: float, images: int, metric: str = "accuracy"
    ) -> None:
        super().__init__()
        self.monitor = f"val_{metric}"
        self.curves = [Curve(t.values["learning_rate"], t.val_accuracy) for t in finished]
        best = max((curve.scores[-1] for curve in self.curves), default=0)
        self.rate, self.noise = rate, compute_sampling_noise(best, images)

    def should_prune(self, epoch: int, accuracy: float) -> bool:
        return compute_shortfall(self.curves, self.rate, epoch, accuracy) > self.noise

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.should_prune(epoch, normalize_logs(logs)[self.monitor]):
            self.model.stop_training = True


class TrialPruner(keras.callbacks.Callback):
    """Stops a KerasTuner trial that cannot reach the best value of the tuner's objective.

    Once three trials have finished, a trial is stopped if it would end more than `min_delta` behind
    the best one, even if it improved as much as any finished trial did from the same epoch. Only
    trials up to the next higher learning rate count for that. The finished trials' curves are
    stored in the tuner's project directory, for parallel workers and for a resumed search.

    Args:
        tuner: A tuner other than `Hyperband`, which has its own rule.
        min_delta: The difference that counts as noise, in the objective's units.

    Raises:
        ValueError: If `tuner` is a `Hyperband`, has a remote directory, or trains each trial on
            several machines.

    Example:
        ```python
        tuner.search(x, y, validation_split=0.1, epochs=9, callbacks=[km.tuning.TrialPruner(tuner)])
        ```
    """

    def __init__(self, tuner: keras_tuner.Tuner, min_delta: float = 0.01) -> None:
        super().__init__()
        if not isinstance(tuner, keras_tuner.Tuner) or isinstance(tuner, keras_tuner.Hyperband):
            raise_invalid_argument("tuner", "a tuner other than Hyperband", tuner)
        # Workers that read different curves would stop at different epochs, and deadlock.
        if getattr(tuner.oracle, "multi_worker", False):
            raise_invalid_argument("tuner", "without a multi-worker strategy", tuner)
        if "://" in str(tuner.directory):
            raise_invalid_argument("tuner.directory", "a local path", tuner.directory)
        self.min_delta = check_positive("min_delta", min_delta, allow_zero=True)
        # KerasTuner deep-copies its callbacks for each trial, so the tuner is not kept.
        self.objective, self.directory = tuner.oracle.objective, Path(tuner.project_dir, "curves")

    def on_train_begin(self, logs: Any = None) -> None:
        rate = get_learning_rate(self.model.optimizer)
        peak = rate.peak if isinstance(rate, Schedule) else self.model.optimizer.learning_rate
        self.curve, self.is_pruned = Curve(float(peak), []), False
        # A longer trial gains more, so only trials of the same planned length are comparable.
        self.prefix = f"epochs-{self.params['epochs']}-"
        paths = self.directory.glob(f"{self.prefix}*.json")
        self.finished = [Curve(**read_json(path)) for path in paths]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self.objective.has_value(logs):  # `validation_freq` may skip an epoch.
            return
        sign = 1 if self.objective.direction == "max" else -1
        score, (rate, scores) = sign * float(self.objective.get_value(logs)), self.curve
        # KerasTuner ranks a trial by its best epoch.
        scores.append(max([*scores[-1:], -math.inf if math.isnan(score) else score]))
        shortfall = compute_shortfall(self.finished, rate, len(scores) - 1, scores[-1])
        if shortfall > self.min_delta and epoch + 1 < self.params["epochs"]:
            self.model.stop_training = self.is_pruned = True

    def on_train_end(self, logs: Any = None) -> None:
        if not self.curve.scores:
            raise FatalValueError(
                f"TrialPruner expected the objective {self.objective.name!r} in the logs of `fit`. "
                f"Received: {sorted(logs or {})}"
            )
        if not self.is_pruned and all(map(math.isfinite, self.curve.scores)):
            self.directory.mkdir(exist_ok=True)
            write_json(self.directory / f"{self.prefix}{uuid.uuid4()}.json", self.curve._asdict())
