"""Upgrades the manifests of earlier formats in memory. Reading changes nothing on disk.

Format 1 has other networks, so its checkpoints cannot resume. Format 3 adds `method`, `files`
and three entries of `preprocessing`, whose defaults suit earlier runs. Format 4 adds the optional
`shared_directory`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_OLDEST_RESUMABLE_METHOD = 2
_LINEAR_MODEL_FILES = ("samples.png", "weights.png")
_LATER_FILES = (  # Formats 3 and 4 added these.
    *("splits.csv", "earlier_results.csv", "unknown.npz", "trained_on.npz", "predictions.csv"),
    *("report.html", "model.onnx", "model.tflite"),
    *("precision_recall.png", "per_class_average_precision.png"),
)


def migrate_manifest(manifest: dict[str, Any], path: Path, names: Sequence[str]) -> dict[str, Any]:
    """Upgrades the manifest of the directory `path`, which can hold files of these `names`."""
    if manifest["format_version"] >= 3:
        return manifest
    is_linear = manifest.get("settings", {}).get("backbone") == "linear"
    absent = {*_LATER_FILES, *(() if is_linear else _LINEAR_MODEL_FILES)}
    files = [name for name in names if name not in absent and (path / name).exists()]
    return {**manifest, "method": manifest["format_version"], "files": files}


def describe_incompatibility(manifest: dict[str, Any]) -> str | None:
    """Returns the reason why unfinished work cannot resume, if there is one."""
    is_resumable = manifest["method"] >= _OLDEST_RESUMABLE_METHOD
    return None if is_resumable else "the networks of keras-mcvsvm 0.1, which alone can finish it"
