"""Converts a run's classifier to one ONNX or LiteRT file."""

import dataclasses
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.export.saved_model import freeze_weights
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.inference import runtime
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.runs.temporary_directory import make_temporary_directory
from keras_mcvsvm.version import FORMAT

_OPSET = 17
_RESIZING = "Turn upright, convert to sRGB, and stretch to image_shape: bilinear, antialiased."


def write_onnx(classifier: Classifier, preprocessing: PreprocessingConfig, path: Path) -> None:
    onnx = runtime.import_optional("onnx", "onnx")
    converter = runtime.import_optional("tf2onnx.convert", "onnx")
    function = _make_serving_function(classifier, preprocessing, batch_size=None)
    model, _ = converter.from_function(function, function.input_signature, opset=_OPSET)
    supported = {schema.name for schema in onnx.defs.get_all_schemas()}
    if unsupported := {node.op_type for node in model.graph.node} - supported:
        raise _make_conversion_error("ONNX", unsupported)
    metadata = _serialize_metadata(classifier, preprocessing)
    onnx.helper.set_model_props(model, {runtime.METADATA_NAME: metadata})
    onnx.save(model, path)


def write_litert(
    classifier: Classifier, preprocessing: PreprocessingConfig, path: Path, quantize: bool
) -> None:
    module = tf.Module()
    # LiteRT's accelerated kernels need static shapes.
    module.serve = _make_serving_function(classifier, preprocessing, batch_size=1)
    with make_temporary_directory() as directory:
        tf.saved_model.save(module, directory, module.serve)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
        try:
            path.write_bytes(converter.convert())
        except Exception as error:  # Its class is private, and its message has the whole graph.
            unsupported = set(re.findall(r"'tf\.(\w+)' op", str(error)))
            raise _make_conversion_error("LiteRT", unsupported) from error
    # LiteRT's tools read associated files from a zip archive appended to the model.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(runtime.METADATA_NAME, _serialize_metadata(classifier, preprocessing))
        labels = "".join(f"{escape_text(name)}\n" for name in classifier.class_names)
        archive.writestr("labels.txt", labels)


def _make_conversion_error(format: str, operations: set[str]) -> RuntimeError:
    cause = f"unsupported operations {sorted(operations)}" if operations else "see --debug"
    return RuntimeError(f"Cannot convert the model to {format}: {cause}. Use the SavedModel.")


def _make_serving_function(
    classifier: Classifier, preprocessing: PreprocessingConfig, batch_size: int | None
) -> Any:
    dtype = tf.uint8 if preprocessing.known_scale else tf.float32
    spec = tf.TensorSpec((batch_size, *preprocessing.image_shape), dtype, "images")

    def serve_images(images: Tensor) -> dict[str, Tensor]:
        with freeze_weights(classifier.inference_model):
            outputs = classifier.compute_outputs(
                preprocessing.scale_pixels(tf.cast(images, tf.float32))
            )
        if "class_id" in outputs:  # Keras' `argmax` bitcasts, which neither format supports.
            outputs["class_id"] = tf.argmax(outputs["scores"], -1)
        return outputs

    return tf.function(serve_images, [spec], autograph=False)


def _serialize_metadata(classifier: Classifier, preprocessing: PreprocessingConfig) -> str:
    metadata = {"format_version": FORMAT, "class_names": list(classifier.class_names)}
    if isinstance(classifier.calibration, MultiLabelCalibration):
        metadata["thresholds"] = classifier.calibration.thresholds
    metadata["preprocessing"] = {**dataclasses.asdict(preprocessing), "resizing": _RESIZING}
    return json.dumps(metadata)
