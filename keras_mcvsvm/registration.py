"""Registers the package's classes for `keras.saving.load_model` without importing Keras eagerly.

Importing Keras takes seconds, too long for `--help`, and the CLI must set TensorFlow's environment
variables first. Registration is therefore deferred until Keras is imported.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

_MODULES = (
    "applications",
    "layers",
    "losses",
    "metrics",
    "ops.average_precision",
    "optimizers",
    "migrations.loss_functions",
)


def register_with_keras() -> None:
    """Registers the classes now if Keras is loaded, and otherwise right after it is."""
    if "keras" in sys.modules:
        for module in _MODULES:
            importlib.import_module(f"keras_mcvsvm.{module}")
    else:
        sys.meta_path.insert(0, _ImportHook())


class _ImportHook:
    """Calls `register_with_keras` after the next import of Keras or of a module of this package.

    A package module that imports Keras must finish loading before other modules can import it.
    """

    is_searching = False

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if self.is_searching or name.partition(".")[0] not in ("keras", "keras_mcvsvm"):
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            spec.loader = _HookedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _HookedLoader:
    def __init__(self, loader: Any, hook: _ImportHook) -> None:
        self.loader, self.hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self.hook not in sys.meta_path:
            self.loader.exec_module(module)
            return
        sys.meta_path.remove(self.hook)
        try:
            self.loader.exec_module(module)
        except BaseException:
            sys.meta_path.insert(0, self.hook)
            raise
        register_with_keras()
