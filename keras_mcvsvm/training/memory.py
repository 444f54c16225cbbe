"""Prevents memory leaks while one process trains many models."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import keras


@contextlib.contextmanager
def release_custom_gradients() -> Iterator[None]:
    """Unregisters the custom gradients traced in the block, so that their graphs can be freed.

    Each trace of a `tf.custom_gradient`, as in SiLU or an all-reduce, stays in a global registry
    and references its whole graph. That leaks tens of megabytes per trial of a search.
    """
    registry = _get_gradient_registry()
    previous_names = set(registry)
    try:
        yield
    finally:
        for name in registry.keys() - previous_names:
            if name.startswith("CustomGradient-"):
                del registry[name]


def _get_gradient_registry() -> dict[str, Any]:
    """Returns TensorFlow's private registry. If that moves, training still works, but leaks."""
    if keras.backend.backend() == "tensorflow":
        with contextlib.suppress(ImportError, AttributeError):
            from tensorflow.python.framework.ops import gradient_registry

            if isinstance(gradient_registry._registry, dict):
                return gradient_registry._registry
    return {}


def release_models() -> None:
    """Frees earlier models, which reference cycles keep alive."""
    keras.backend.clear_session(free_memory=False)
    gc.collect()
