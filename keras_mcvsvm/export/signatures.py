"""A SavedModel's signatures: the names and specs of their inputs, and example values."""

import keyword
import math
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_mcvsvm.export.image_loaders import ImageLoader
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import raise_invalid_argument

# A `tf.TensorSpec`, or a list or dict of them, in the structure that the model takes.
type Specs = Any
type Outputs = dict[str, Tensor]

_GENERATED_NAME = re.compile(r"(input_layer|keras_tensor)(_\d+)?(CLONE)*")
_EXAMPLE_BATCH_SIZE, _EXAMPLE_AXIS_SIZE = 3, 96


class Signatures:
    """The inputs of `serving_default` and `serving_bytes`, and their conversion to the model's."""

    def __init__(self, model: keras.Model, loader: ImageLoader | None, example: Any) -> None:
        self.loader, self.model_specs = loader, _get_input_specs(model, example)
        specs = keras.tree.flatten(self.model_specs)
        self.image_specs = list(filter(_is_image, specs))
        self.resizes_images = bool(loader and loader.resizes_images)
        if self.resizes_images and not self.image_specs:
            shapes = ", ".join(str(spec.shape) for spec in specs)
            raise_invalid_argument("resize", f"False for the input shapes {shapes}", True)
        self.serving_specs = keras.tree.map_structure(self._get_serving_spec, self.model_specs)

    def _get_serving_spec(self, spec: tf.TensorSpec) -> tf.TensorSpec:
        if not (self.resizes_images and _is_image(spec)):
            return spec
        return tf.TensorSpec((None, None, None, spec.shape[-1]), tf.uint8, spec.name)

    def _get_bytes_spec(self, spec: tf.TensorSpec) -> tf.TensorSpec:
        name = "image_bytes" if len(self.image_specs) == 1 else f"{spec.name}_bytes"
        return tf.TensorSpec((None,), tf.string, name) if _is_image(spec) else spec

    def _convert_inputs(self, inputs: Any) -> Any:
        """Converts the inputs of either signature to those of the model."""

        def convert_input(spec: tf.TensorSpec, values: Tensor) -> Tensor:
            if self.loader and _is_image(spec) and values.dtype == tf.string:
                values = self.loader.load_files(values, tuple(spec.shape[1:]))
            elif self.loader and _is_image(spec) and self.resizes_images:
                values = self.loader.load_pixels(values, tuple(spec.shape[1:]))
            return tf.cast(values, spec.dtype)

        return keras.tree.map_structure(convert_input, self.model_specs, inputs)

    def run_example(
        self, compute_outputs: Callable[[Any], Outputs], example: Any
    ) -> tuple[dict[str, Tensor], Outputs]:
        """Returns `example` or a random batch as `serving_default`'s arguments, and its outputs."""
        if example is None:
            example = keras.tree.map_structure(_make_example, self.model_specs)
        inputs = _convert_example(example, self.serving_specs)
        try:
            outputs = compute_outputs(self._convert_inputs(inputs))
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(
                "The model failed on the batch that verifies the export, which is random by "
                f"default. Pass a valid batch as `example`. The error was: {error.message}"
            ) from error
        names = _get_names(self.serving_specs)
        return dict(zip(names, keras.tree.flatten(inputs), strict=True)), outputs

    def add_endpoints(
        self, archive: keras.export.ExportArchive, compute_outputs: Callable[[Any], Outputs]
    ) -> None:
        # As a concrete function, the network is traced and stored once for both signatures.
        function = tf.function(compute_outputs, autograph=False)
        classify = function.get_concrete_function(self.model_specs)

        @tf.autograph.experimental.do_not_convert
        def serve_inputs(inputs: Any) -> Outputs:
            return classify(self._convert_inputs(inputs))

        archive.add_endpoint("serve", serve_inputs, [self.serving_specs])
        channel_counts = {spec.shape[-1] for spec in self.image_specs}
        if self.loader and self.loader.decodes_files and channel_counts <= {1, 3}:
            bytes_specs = keras.tree.map_structure(self._get_bytes_spec, self.model_specs)
            _get_names(bytes_specs)
            archive.add_endpoint("serving_bytes", serve_inputs, [bytes_specs])


def _get_input_specs(model: keras.Model, example: Any) -> Specs:
    """Returns the named specs of the model's inputs; for a subclassed model, of `example`."""
    if tensors := getattr(model, "inputs", None):
        is_plain = len(tensors) == 1 and not isinstance(getattr(model, "input", None), dict)
        inputs = tensors[0] if is_plain else model.input
        specs = [(x.shape[1:], x.dtype, x.name) for x in keras.tree.flatten(inputs)]
    elif example is not None:
        inputs, arrays = example, map(tf.convert_to_tensor, keras.tree.flatten(example))
        specs = [(x.shape[1:], _get_serving_dtype(x.dtype), "") for x in arrays]
    else:
        raise ValueError(
            "Expected `model` to have `keras.Input`s, or an `example` batch for it. Received: a "
            f"{type(model).__name__} without inputs"
        )
    paths = [path for path, _ in keras.tree.flatten_with_path(inputs)]
    named_specs = []
    for index, (path, (shape, dtype, name)) in enumerate(zip(paths, specs, strict=True)):
        if any(isinstance(key, str) for key in path):
            name = "_".join(map(str, path))
        # TensorFlow needs an ASCII identifier. A generated name depends on the models built before.
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        if not name[:1].isalpha() or keyword.iskeyword(name) or _GENERATED_NAME.fullmatch(name):
            name = "images" if len(specs) == 1 and dtype != "string" else f"input_{index}"
        named_specs.append(tf.TensorSpec((None, *shape), dtype, name))
    return keras.tree.pack_sequence_as(inputs, named_specs)


def _get_serving_dtype(dtype: tf.DType) -> tf.DType:
    """Pixels and floats are served as float32, and indices and strings as they are."""
    return tf.float32 if dtype.is_floating or dtype == tf.uint8 else dtype


def _make_example(spec: tf.TensorSpec) -> np.ndarray:
    """Returns a random batch: pixel values, or else 0 and 1, which any embedding accepts."""
    shape = (_EXAMPLE_BATCH_SIZE, *(size or _EXAMPLE_AXIS_SIZE for size in spec.shape[1:]))
    if spec.dtype.is_floating or spec.dtype == tf.uint8:
        return np.random.default_rng(0).uniform(0, 255, shape)
    values = np.arange(math.prod(shape)).reshape(shape) % 2
    return values.astype(str) if spec.dtype == tf.string else values


def _convert_example(example: Any, specs: Specs) -> Any:
    """Returns `example` as tensors that match `specs`."""

    def convert_array(spec: tf.TensorSpec, array: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(array)
        is_same_kind = (tensor.dtype == tf.string) == (spec.dtype == tf.string)
        if not (is_same_kind and spec.shape.is_compatible_with(tensor.shape) and len(tensor)):
            raise ValueError(f"{spec.name!r} has shape {tensor.shape} and {tensor.dtype!r}")
        return tf.cast(tensor, spec.dtype)

    try:
        return keras.tree.map_structure_up_to(specs, convert_array, specs, example)
    except ValueError as error:
        raise ValueError(f"Expected `example` to match {specs}. Received: {error}") from error


def _is_image(spec: tf.TensorSpec) -> bool:
    """Whether the input is a batch of images of a fixed size."""
    return spec.shape.rank == 4 and spec.shape[1:].is_fully_defined() and spec.dtype != tf.string


def _get_names(specs: Specs) -> list[str]:
    """Returns the input names of a signature, and checks that they are distinct."""
    names = [spec.name for spec in keras.tree.flatten(specs)]
    if len(set(names)) < len(names):
        raise_invalid_argument("model", "a model with distinct input names", names)
    return names
