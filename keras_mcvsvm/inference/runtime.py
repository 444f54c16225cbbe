"""Runs an exported ONNX or LiteRT file. It imports neither TensorFlow nor Keras."""

import importlib
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.version import FORMAT

# The metadata key in an ONNX file, and the file name in the zip appended to a LiteRT file.
METADATA_NAME = "keras_mcvsvm.json"

type Outputs = Mapping[str, np.ndarray]
type Predictor = Callable[[np.ndarray], Outputs]


class ExportedModel(NamedTuple):
    predict: Predictor  # It takes uint8 images, or floats if the run's pixel scale is unknown.
    class_names: list[str]
    preprocessing: PreprocessingConfig


def is_exported_file(path: Path) -> bool:
    return path.suffix.lower() in (".onnx", ".tflite") and not path.is_dir()


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'This needs {error.name}. In the clone, run: pip install ".[{extra}]"'
        raise ImportError(message) from error


def import_runtime(format: str) -> ModuleType:
    return import_optional(
        "onnxruntime" if format == "onnx" else "ai_edge_litert.interpreter", format
    )


def load_exported_model(path: Path) -> ExportedModel:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. `keras-mcvsvm export` writes it.")
    try:
        predict, text = _load_onnx(path) if path.suffix.lower() == ".onnx" else _load_litert(path)
        metadata = json.loads(text)
    except ImportError:
        raise
    except Exception as error:  # The runtimes' errors have no narrower base class.
        raise ValueError(f"{path} is corrupt, or was not exported by keras-mcvsvm.") from error
    if metadata["format_version"] > FORMAT:
        raise ValueError(f"{path} is from a newer keras-mcvsvm. Upgrade to open it.")
    preprocessing = PreprocessingConfig.from_dict(metadata["preprocessing"])
    return ExportedModel(predict, metadata["class_names"], preprocessing)


def _load_onnx(path: Path) -> tuple[Predictor, str]:
    runtime = import_runtime("onnx")
    options = runtime.SessionOptions()
    # Spinning threads would take the cores from those that decode images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def predict_batch(images: np.ndarray) -> Outputs:
        return dict(zip(names, session.run(names, {"images": images}), strict=True))

    return predict_batch, session.get_modelmeta().custom_metadata_map[METADATA_NAME]


def _load_litert(path: Path) -> tuple[Predictor, str]:
    runtime = import_runtime("litert")
    with zipfile.ZipFile(path) as archive:
        text = archive.read(METADATA_NAME).decode()
    # Given a path, LiteRT memory-maps the file, and Windows cannot rename a mapped file.
    interpreter = runtime.Interpreter(model_content=path.read_bytes(), num_threads=os.cpu_count())
    runner = interpreter.get_signature_runner()

    def predict_batch(images: np.ndarray) -> Outputs:
        outputs = [runner(images=image[None]) for image in images]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    return predict_batch, text
