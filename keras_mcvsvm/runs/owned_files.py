"""Tracks the files that a command owns in a directory: those that its manifest lists."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Collection
from pathlib import Path
from typing import Any

from keras_mcvsvm.runs.file_io import write_json
from keras_mcvsvm.runs.manifest import COMPARISON, CONTENTS, EVALUATION, RUN, SEARCH, OutputSpec
from keras_mcvsvm.version import FORMAT, VERSION

_RECORDED_PACKAGES = ("keras", "tensorflow", "jax", "torch", "numpy", "pillow", "keras-tuner")


class OutputDirectory:
    """The outputs of one `kind` in a directory that this process has locked."""

    def __init__(self, path: Path, kind: OutputSpec, manifest: dict | None = None) -> None:
        self.path, self.kind = path, kind
        self.manifest = manifest or (kind.read(path) if kind.exists_in(path) else {"files": []})

    def register_file(self, name: str) -> Path:
        """Adds `name` to the manifest, and returns the path to write it to."""
        if name not in self.manifest["files"]:
            self.check_names_free([name])
            self._save_manifest({**self.manifest, "files": [*self.manifest["files"], name]})
        return self.path / name

    def check_names_free(self, names: Collection[str]) -> None:
        for name in set(names) & set(self.kind.files) - set(self.manifest["files"]):
            if (self.path / name).exists(follow_symlinks=False):
                raise FileExistsError(
                    f"{self.path / name} was not written by keras-mcvsvm, and would be replaced. "
                    "Move it, or choose another --out."
                )

    def write_manifest(self, contents: dict[str, Any], names: Collection[str] = ()) -> None:
        """Writes a new manifest that lists `names`, and the previously listed files that exist."""
        files = list(dict.fromkeys([*self.list_existing_names(), *names]))
        manifest = {"format_version": FORMAT, "versions": _get_versions(), **contents}
        self._save_manifest({**manifest, "shared_directory": self._is_shared(), "files": files})

    def list_existing_names(self) -> list[str]:
        return [name for name in self.manifest["files"] if (self.path / name).exists()]

    def list_own_files(self) -> list[Path]:
        patterns = [
            f"{name}/{pattern}" if name in CONTENTS else name
            for name in self.manifest["files"]
            for pattern in CONTENTS.get(name, [""])
        ]
        return [file for pattern in patterns for file in self.path.glob(pattern) if file.is_file()]

    def delete_files(self, keep: Collection[str] = ()) -> None:
        """Deletes the owned files, the marker first, except those under the names in `keep`."""
        for file in self.list_own_files():
            if file.relative_to(self.path).parts[0] not in keep:
                file.unlink(missing_ok=True)
        for name in (set(self.manifest["files"]) - set(keep)) & CONTENTS.keys():
            for entry in sorted([self.path / name, *(self.path / name).rglob("*")], reverse=True):
                with contextlib.suppress(OSError):  # `rmdir` removes only empty directories.
                    entry.rmdir()

    def remove_manifest(self) -> None:
        """A run's manifest stays while its subdirectories contain user files."""
        if not (self.kind is RUN and self.list_existing_names()):
            (self.path / self.kind.manifest).unlink(missing_ok=True)

    def _is_shared(self) -> bool:
        """Whether the directory has entries that no command wrote, such as a class's images."""
        kinds = (RUN, SEARCH, COMPARISON, EVALUATION)
        own_names = {name for kind in kinds for name in (kind.manifest, *kind.files)}
        return any(entry.name not in own_names for entry in self.path.glob("[!.]*"))

    def _save_manifest(self, manifest: dict[str, Any]) -> None:
        self.manifest = {**manifest, "format_version": FORMAT}
        write_json(self.path / self.kind.manifest, self.manifest)


def get_replaced_kinds(kind: OutputSpec) -> tuple[OutputSpec, ...]:
    """Returns the outputs that `kind` replaces. A search ends as a run, so either replaces both."""
    return (kind,) if kind in (COMPARISON, EVALUATION) else (RUN, SEARCH)


def _get_versions() -> dict[str, str]:
    versions = {"keras_mcvsvm": VERSION, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
