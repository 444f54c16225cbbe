"""Resolves a backbone: a registry name, a Keras model, a `.keras` file or a run directory."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import keras

from keras_mcvsvm.applications import keras_models
from keras_mcvsvm.applications.backbones import BACKBONES, Backbone
from keras_mcvsvm.applications.transformer import TransformerBlock
from keras_mcvsvm.inference.features import compute_weights_digest
from keras_mcvsvm.ops.model_utils import iter_nested_layers
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.manifest import MODEL_FILE, RUN
from keras_mcvsvm.runs.run import Run
from keras_mcvsvm.validation import check_choice, raise_invalid_argument

_model_files: dict[str, Path] = {}  # A model object is saved, so that training gets a copy.
_get_model_directory = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="keras-mcvsvm-"))


def register_backbone(backbone: str | keras.Model) -> str:
    """Returns a name for `get_backbone`. A model's is a digest, so that its run can resume."""
    if isinstance(backbone, str):
        return backbone
    if not (isinstance(backbone, keras.Model) and backbone.built):
        raise_invalid_argument("backbone", "a name, a path or a built Keras model", backbone)
    name = f"model-{compute_weights_digest(backbone)[:12]}"
    _model_files[name] = Path(_get_model_directory().name) / f"{name}.keras"
    backbone.save(_model_files[name])
    return name


def get_backbone_file(name: str) -> Path | None:
    """Returns the file that holds a backbone, or None for a registry name or `"auto"`."""
    if name in BACKBONES or name == "auto":
        return None
    path = _model_files.get(name, expand_path(name))
    if RUN.exists_in(path):
        return path / MODEL_FILE
    if not (path.suffix == ".keras" and path.is_file()):
        expected = f"a .keras file, a run directory, or one of {', '.join(BACKBONES)}"
        raise_invalid_argument("backbone", expected, name)
    return path


def get_backbone(name: str, antialias: bool = True) -> Backbone:
    if (file := get_backbone_file(name)) is None:
        return BACKBONES[check_choice("backbone", name, BACKBONES)]
    return _describe_model_file(file, file.exists() and file.stat().st_mtime_ns, antialias)


@functools.lru_cache
def _describe_model_file(file: Path, modification_time: int, antialias: bool) -> Backbone:
    def build_network(shape: tuple[int, ...], weights: str | None) -> keras.Model:
        network, pixel_range = _load_network(file)
        if weights:
            network.load_weights(weights)
        return keras_models.adapt_user_model(network, pixel_range, shape, antialias)

    network = _load_network(file)[0]
    height, width, _ = keras_models.get_input_shape(network)
    shape = (height, width) if height and width else None
    if any(isinstance(layer, TransformerBlock) for layer in iter_nested_layers(network)):
        changes: dict[str, Any] = {"photo_shape": shape, "min_side": 1, "patch": 1}
        return dataclasses.replace(BACKBONES["dinov2small"], network=build_network, **changes)
    return Backbone(build_network, pretrained=True, photo_shape=shape)


def _load_network(file: Path) -> tuple[keras.Model, tuple[float, float]]:
    """Returns a model and its input pixel range."""
    if file.name == MODEL_FILE and RUN.exists_in(file.parent):
        run = Run.load(file.parent)
        if not run.preprocessing.known_scale:
            expected = "a run with a known pixel range, not one on standardized arrays"
            raise_invalid_argument("backbone", expected, str(file.parent))
        return run.classifier.network, run.preprocessing.pixel_range
    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True), (0, 255)
    except (ValueError, TypeError, KeyError, NotImplementedError, OSError) as error:
        raise ValueError(
            f"Cannot load the backbone {file.name}. Expected a complete .keras file with built-in "
            f"or registered layers and no Lambda. Keras raised: {str(error)[:300]}"
        ) from error
