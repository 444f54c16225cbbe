"""Validates, locks and opens an output directory. Only owned files are replaced, never an input."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from keras_mcvsvm.runs import file_io, saved_model_directory, staging
from keras_mcvsvm.runs.file_io import PARTIAL_PREFIX, CorruptFileError
from keras_mcvsvm.runs.manifest import (
    COMPARISON,
    CONTENTS,
    EARLIER_RESULTS,
    EVALUATION,
    RUN,
    SAVED_MODEL_DIRECTORY,
    SEARCH,
    OutputSpec,
)
from keras_mcvsvm.runs.owned_files import OutputDirectory, get_replaced_kinds
from keras_mcvsvm.runs.staging import STAGING, get_result_directory

_log = logging.getLogger(__name__)


def check_output_directory(path: Path, kind: OutputSpec, overwrite: bool) -> None:
    """Rejects a finished or unrelated directory. It needs no data, so it can run before loading."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"Expected --out to be a directory, but {path} is a file.")
    for found in _list_existing_kinds(path, kind):
        with contextlib.suppress(CorruptFileError) if overwrite else contextlib.nullcontext():
            found.read(path)
    if overwrite:
        return
    if _has_finished_result(path, kind):
        reason = "contains finished work"
    elif kind is RUN and SEARCH.exists_in(path):
        reason = "contains an unfinished search, which `tune` can resume"
    elif not kind.exists_in(path) and any(path.glob("[!.]*")):
        reason = f"is not empty and has no {kind.manifest}"
    else:
        return
    raise FileExistsError(f"{path} {reason}. Choose another --out, or add --overwrite.")


def check_inputs_kept(path: Path, kind: OutputSpec, inputs: Collection[Path]) -> None:
    """Rejects `inputs` that the command would replace. Like the check above, it needs no lock."""
    with contextlib.suppress(CorruptFileError):  # `open_output_directory` handles that case.
        for output in _read_outputs(path, kind).values():
            _check_no_inputs(output.list_own_files(), inputs)


def get_working_directory(path: Path) -> Path:
    """Returns the directory in which the process that locked `path` writes its checkpoints."""
    return path / STAGING if (path / STAGING).exists() else path


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Locks the directory, and completes a commit that was interrupted."""
    with file_io.acquire_lock(path, f"Another process has locked {path}."):
        staging.complete_commit(path)
        yield


@contextlib.contextmanager
def open_output_directory(
    path: Path,
    kind: OutputSpec,
    identity: dict[str, Any],
    metadata: dict[str, Any],
    *,
    overwrite: bool,
    output_names: Collection[str] = (),
    inputs: Collection[Path] = (),
) -> Iterator[OutputDirectory]:
    """Locks `path`, and resumes its unfinished work or starts anew.

    A finished result stays usable until the block completes, because its replacement is staged.

    Args:
        identity: The manifest entries that must match for unfinished work to resume.
        metadata: Additional manifest entries.
        overwrite: Whether other work, and corrupt files of this work, may be deleted.
        output_names: The names that the command writes. A collision with a user file raises early.
        inputs: The files that the command reads.
    """
    check_output_directory(path, kind, overwrite)
    path.mkdir(parents=True, exist_ok=True)
    with lock_directory(path):
        check_output_directory(path, kind, overwrite)
        _remove_partial_files(path, kind)
        _move_files_of_corrupt_manifests(path, kind, inputs)
        check_inputs_kept(path, kind, inputs)
        outputs = _read_outputs(path, kind)
        for output in outputs.values():
            output.check_names_free(output_names)
        staged = path / STAGING
        if not _has_finished_result(path, kind):
            shutil.rmtree(staged, ignore_errors=True)
            yield _start_or_resume_output(outputs, kind, identity, metadata, overwrite)
            return
        staged.mkdir(exist_ok=True)
        (staged / kind.marker).unlink(missing_ok=True)  # An uncommitted result can be resumed.
        _move_files_of_corrupt_manifests(staged, kind, inputs)
        _log.info("%s keeps its current contents until the new ones are complete", path)
        yield _start_or_resume_output(
            _read_outputs(staged, kind), kind, identity, metadata, overwrite
        )
        for output in outputs.values():
            output.check_names_free(OutputDirectory(staged, output.kind).manifest["files"])
        staging.commit_staged_result(path)


def _read_outputs(path: Path, kind: OutputSpec) -> dict[OutputSpec, OutputDirectory]:
    return {replaced: OutputDirectory(path, replaced) for replaced in get_replaced_kinds(kind)}


def _list_existing_kinds(path: Path, kind: OutputSpec) -> list[OutputSpec]:
    return [replaced for replaced in get_replaced_kinds(kind) if replaced.exists_in(path)]


def _has_finished_result(path: Path, kind: OutputSpec) -> bool:
    final_kind, path = RUN if kind is SEARCH else kind, get_result_directory(path)
    return kind is not COMPARISON and final_kind.exists_in(path) and final_kind.is_finished(path)


def _start_or_resume_output(
    outputs: dict[OutputSpec, OutputDirectory],
    kind: OutputSpec,
    identity: dict[str, Any],
    metadata: dict[str, Any],
    overwrite: bool,
) -> OutputDirectory:
    output = outputs[kind]
    if kind is COMPARISON:
        _archive_outdated_results(output, identity)
    elif not _is_resumable(output, identity, overwrite):
        for previous in outputs.values():
            previous.delete_files()
            if previous is not output:
                previous.remove_manifest()
    if overwrite:
        _remove_corrupt_files(output)
    output.write_manifest({**identity, **metadata})
    return output


def _is_resumable(output: OutputDirectory, identity: dict[str, Any], overwrite: bool) -> bool:
    path, kind = output.path, output.kind
    is_search_result = kind is RUN and SEARCH.exists_in(path)
    if kind is EVALUATION or not kind.exists_in(path) or kind.is_finished(path) or is_search_result:
        return False
    differences = kind.find_differences(path, identity)
    if differences and output.list_own_files() and not overwrite:
        raise FileExistsError(
            f"{path} contains unfinished work with {'; '.join(differences)}. Repeat its command to "
            "resume it, choose another --out, or add --overwrite."
        )
    return not differences


def _archive_outdated_results(output: OutputDirectory, identity: dict[str, Any]) -> None:
    """Renames a comparison's table if the method has changed, since its runs are not reused."""
    table = output.path / COMPARISON.marker
    if table in output.list_own_files() and output.manifest["method"] != identity["method"]:
        archive = output.register_file(file_io.find_unused_path(output.path, EARLIER_RESULTS).name)
        table.replace(archive)
        _log.info("The method has changed, so all runs are retrained. Old results: %s", archive)


def _check_no_inputs(files: list[Path], inputs: Collection[Path]) -> None:
    for file in set(map(Path.resolve, files)) & set(map(Path.resolve, inputs)):
        raise FileExistsError(
            f"{file} is an input of this command, and would be replaced. Copy it elsewhere, or "
            "choose another --out."
        )


def _remove_partial_files(path: Path, kind: OutputSpec) -> None:
    for replaced in get_replaced_kinds(kind):
        for name in {replaced.manifest, *replaced.files} - CONTENTS.keys():
            (path / (PARTIAL_PREFIX + name)).unlink(missing_ok=True)
    saved_model_directory.remove_partial_export(path / SAVED_MODEL_DIRECTORY)


def _remove_corrupt_files(output: OutputDirectory) -> None:
    for file in output.list_own_files():
        try:
            file_io.verify_file(file)
        except CorruptFileError:
            _log.warning("%s is corrupt, and will be recomputed", file)
            file.unlink()


def _move_files_of_corrupt_manifests(
    path: Path, kind: OutputSpec, inputs: Collection[Path]
) -> None:
    """Without a readable manifest, ownership is unknown, so files are moved and not deleted."""
    for found in _list_existing_kinds(path, kind):
        try:
            found.read(path)
        except CorruptFileError:
            output = OutputDirectory(path, found, {"files": [*found.files, found.manifest]})
            files = output.list_own_files()
            _check_no_inputs(files, inputs)
            backup = file_io.find_unused_path(path, map("damaged-{}".format, itertools.count(1)))
            for file in files:
                (backup / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
                file.rename(backup / file.relative_to(path))
            output.delete_files()
            _log.warning("%s is corrupt. Its files were moved to %s", found.manifest, backup)
