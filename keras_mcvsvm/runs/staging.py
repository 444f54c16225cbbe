"""Crash-safe replacement of a finished result.

The replacement is built in the subdirectory `STAGING`. Renaming that to `_COMMITTED` is the atomic
step that makes it the current result. Its files are then copied over the previous ones.
"""

import itertools
import shutil
from pathlib import Path

from keras_mcvsvm.runs.file_io import PARTIAL_PREFIX, find_unused_path, write_atomically
from keras_mcvsvm.runs.manifest import EVALUATION, MODEL_FILE, RUN, SAVED_MODEL_DIRECTORY
from keras_mcvsvm.runs.owned_files import OutputDirectory, get_replaced_kinds
from keras_mcvsvm.runs.saved_model_directory import replace_saved_model

STAGING, _COMMITTED = ".staging", ".committed"
_SUPERSEDED_PREFIX = "superseded-"


def get_result_directory(path: Path) -> Path:
    """Returns the directory to read the finished result from, also during a commit."""
    return path / _COMMITTED if (path / _COMMITTED).exists() else path


def commit_staged_result(path: Path) -> None:
    (path / STAGING).rename(path / _COMMITTED)
    complete_commit(path)


def complete_commit(path: Path) -> None:
    """Copies a committed replacement over the previous result. It is idempotent."""
    source, discarded = path / _COMMITTED, path / (PARTIAL_PREFIX + _COMMITTED)
    shutil.rmtree(discarded, ignore_errors=True)
    if not source.exists():
        return
    final_kind = RUN if RUN.exists_in(source) else EVALUATION
    (path / final_kind.marker).unlink(missing_ok=True)
    for kind in get_replaced_kinds(final_kind):
        _replace_files(OutputDirectory(path, kind), OutputDirectory(source, kind))
    if final_kind is RUN:
        _supersede_evaluations(path)
    _copy_file(source / final_kind.marker, path / final_kind.marker)
    source.rename(discarded)
    shutil.rmtree(discarded, ignore_errors=True)


def _replace_files(old: OutputDirectory, new: OutputDirectory) -> None:
    """Copies all but the marker. A model that both have is replaced, and is never absent."""
    names = new.list_existing_names()
    old.delete_files(keep={MODEL_FILE, SAVED_MODEL_DIRECTORY}.intersection(names))
    if not new.kind.exists_in(new.path):
        old.remove_manifest()
        return
    for name in (file.relative_to(new.path) for file in new.list_own_files()):
        if name.parts[0] not in (new.kind.marker, SAVED_MODEL_DIRECTORY):
            _copy_file(new.path / name, old.path / name)
    if SAVED_MODEL_DIRECTORY in names:
        with replace_saved_model(old.path / SAVED_MODEL_DIRECTORY) as target:
            shutil.copytree(new.path / SAVED_MODEL_DIRECTORY, target)
    old.write_manifest(new.manifest, names)


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(target) as partial:
        shutil.copyfile(source, partial)


def _supersede_evaluations(run_directory: Path) -> None:
    """Renames the evaluations inside a run directory whose model has been replaced."""
    for manifest in list(run_directory.glob(f"*/{EVALUATION.manifest}")):
        name = manifest.parent.name
        if not name.startswith((_SUPERSEDED_PREFIX, ".")):
            candidates = (f"{_SUPERSEDED_PREFIX}{n}-{name}" for n in itertools.count(1))
            manifest.parent.rename(find_unused_path(run_directory, candidates))
