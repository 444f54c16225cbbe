"""The kinds of output directory: the names of their files, and how their manifests are read."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from keras_mcvsvm.migrations.manifests import describe_incompatibility, migrate_manifest
from keras_mcvsvm.runs import saved_model_directory
from keras_mcvsvm.runs.file_io import CorruptFileError, read_json
from keras_mcvsvm.version import FORMAT, METHOD

MODEL_FILE, CHECKPOINT_FILE, SAVED_MODEL_DIRECTORY = "model.keras", "checkpoint.npz", "saved_model"
CALIBRATION_FILE, OOD_FILE, THUMBNAILS_FILE = "calibration.json", "unknown.npz", "trained_on.npz"
EXPORT_FILES = {"onnx": "model.onnx", "litert": "model.tflite"}
LINEAR_MODEL_PLOTS = ("samples.png", "weights.png")
SINGLE_LABEL_FILES = (OOD_FILE, "confusion_matrix.png", "per_class_accuracy.png", "features.png")
MULTI_LABEL_FILES = ("precision_recall.png", "per_class_average_precision.png")
# A comparison keeps one table for each earlier method that it was run with.
EARLIER_RESULTS = ("earlier_results.csv", *(f"earlier_results_{n}.csv" for n in range(2, METHOD)))
# In a subdirectory, only files that match these patterns are ours. Users may add their own.
CONTENTS = {
    SAVED_MODEL_DIRECTORY: saved_model_directory.FILES,
    "logs": ("train/events.out.tfevents.*", "validation/events.out.tfevents.*"),
    "trials": ("*/trial.json", "*/checkpoint.npz", "*/.partial-*", ".alive/*"),
    "cells": ("*/result.json", "*/checkpoint.npz", "*/.partial-*", "*/*/trial.json", "*/*/*.npz"),
}
_MANIFEST_PREFIX = json.dumps({"format_version": 0}, indent=2).encode().partition(b":")[0]


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """The files that one command writes."""

    title: str
    manifest: str  # It is written first, and lists the other files as they are written.
    marker: str  # It is written last, and marks the work as finished.
    files: tuple[str, ...]

    def read(self, path: Path) -> dict[str, Any]:
        """Returns the manifest, migrated to the current format."""
        if not (file := path / self.manifest).is_file():
            message = f"{path} is not a {self.title} directory: it has no {file.name}."
            raise FileNotFoundError(message)
        try:
            manifest = read_json(file)
        except CorruptFileError:
            prefix = file.read_bytes()[: len(_MANIFEST_PREFIX)].rstrip(b"\0")
            if _MANIFEST_PREFIX.startswith(prefix):
                raise
            manifest = None
        if not isinstance(manifest, dict) or "keras_mcvsvm" not in manifest.get("versions", ()):
            raise FileExistsError(f"{file} was not written by keras-mcvsvm.")
        if manifest["format_version"] > FORMAT:
            raise ValueError(f"{path} is from a newer keras-mcvsvm. Upgrade to open it.")
        manifest = migrate_manifest(manifest, path, self.files)
        # A manifest cannot claim a name outside this specification.
        return {**manifest, "files": [name for name in self.files if name in manifest["files"]]}

    def exists_in(self, path: Path) -> bool:
        return (path / self.manifest).exists()

    def is_finished(self, path: Path) -> bool:
        """A comparison that is being extended has its marker, but also an unfinished run."""
        is_extending = "cells" in self.files and any(path.glob(f"cells/**/{CHECKPOINT_FILE}"))
        return (path / self.marker).exists() and not is_extending

    def find_differences(self, path: Path, identity: dict[str, Any]) -> list[str]:
        """Describes how the work in a directory differs from `identity`."""
        stored, differences = self.read(path), []
        if incompatibility := describe_incompatibility(stored):
            return [incompatibility]
        for key, value in json.loads(json.dumps(identity)).items():
            old = stored[key]
            if isinstance(value, dict):
                changed = [name for name in value if old.get(name, value[name]) != value[name]]
                differences += [f"{name}={old[name]!r}, not {value[name]!r}" for name in changed]
            elif old != value:
                differences.append(f"other {key}")
        return differences


_REPORT_FILES = ("metrics.json", "predictions.csv", "report.html")
_RUN_FILES = (
    *(*_REPORT_FILES, CHECKPOINT_FILE, MODEL_FILE, CALIBRATION_FILE, THUMBNAILS_FILE),
    *(*SINGLE_LABEL_FILES, *MULTI_LABEL_FILES, "learning_curves.png"),
    *(*LINEAR_MODEL_PLOTS, "splits.csv", "logs", SAVED_MODEL_DIRECTORY, *EXPORT_FILES.values()),
)
_SEARCH_FILES = ("trials", "trials.csv", "search_curves.png", "search_best.png")
_COMPARISON_FILES = ("results.csv", "comparison.png", "cells", *EARLIER_RESULTS)
RUN = OutputSpec("run", "run.json", "metrics.json", _RUN_FILES)
SEARCH = OutputSpec("search", "search.json", RUN.marker, _SEARCH_FILES)
COMPARISON = OutputSpec("comparison", "compare.json", "results.csv", _COMPARISON_FILES)
EVALUATION = OutputSpec("evaluation", "evaluation.json", "metrics.json", _REPORT_FILES)
