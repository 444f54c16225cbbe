"""Stores a search's trials, in one directory for each set of values.

KerasTuner's own files are not written atomically, so a search keeps none of them. Keying by values
also lets a trial that Hyperband promotes find its own checkpoint, and no other.
"""

import dataclasses
from pathlib import Path
from typing import Any

from keras_mcvsvm.runs.file_io import compute_content_key, read_json, write_json
from keras_mcvsvm.runs.manifest import CHECKPOINT_FILE


@dataclasses.dataclass
class Trial:
    number: int
    values: dict[str, Any]
    # One per epoch. For multi-label data, these are mean average precisions.
    val_accuracy: list[float] = dataclasses.field(default_factory=list)
    error: str | None = None
    out_of_memory: bool = False
    stopped: bool = False  # Whether it was pruned.

    def to_row(self, metric: str = "accuracy") -> dict[str, Any]:
        """Returns the trial's row in `trials.csv`."""
        status = "stopped" if self.stopped else "completed" if self.val_accuracy else "unfinished"
        return {
            "trial": self.number,
            "status": "failed" if self.error else status,
            "epochs": len(self.val_accuracy),
            f"val_{metric}": self.val_accuracy[-1] if self.val_accuracy and not self.error else "",
            **self.values,
        }


@dataclasses.dataclass(frozen=True)
class TrialStore:
    path: Path

    def _get_directory(self, values: dict[str, Any]) -> Path:
        return self.path / compute_content_key(values, 12)

    def get_checkpoint_path(self, values: dict[str, Any]) -> Path:
        return self._get_directory(values) / CHECKPOINT_FILE

    def open_trial(self, number: int, values: dict[str, Any]) -> Trial:
        """Returns the trial with these values, and creates it if necessary."""
        path = self._get_directory(values) / "trial.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.save_trial(Trial(number, values))
        return Trial(**read_json(path))

    def save_trial(self, trial: Trial) -> None:
        write_json(self._get_directory(trial.values) / "trial.json", dataclasses.asdict(trial))

    def list_trials(self) -> list[Trial]:
        trials = (Trial(**read_json(path)) for path in self.path.glob("*/trial.json"))
        return sorted(trials, key=lambda trial: trial.number)

    def rank_trials(self) -> list[Trial]:
        """Returns the trials that did not fail, best first. Ties go to the earlier trial."""
        trials = [trial for trial in self.list_trials() if trial.val_accuracy and not trial.error]
        return sorted(trials, key=lambda t: (-len(t.val_accuracy), -t.val_accuracy[-1]))

    def reset_oom_trials(self) -> None:
        """Marks out-of-memory trials for a retry, because memory may have been freed."""
        for trial in self.list_trials():
            if trial.out_of_memory:
                self.save_trial(dataclasses.replace(trial, error=None, out_of_memory=False))

    def delete_checkpoints(self) -> None:
        for checkpoint in self.path.glob("*/checkpoint.npz"):
            checkpoint.unlink()
