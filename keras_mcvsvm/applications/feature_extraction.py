"""Extracts the intermediate features of any network in one forward pass."""

import functools
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_mcvsvm.applications.transformer import TransformerBlock
from keras_mcvsvm.layers import SVMHead
from keras_mcvsvm.ops import model_utils
from keras_mcvsvm.ops.backend import Tensor

_MAP_COUNT = 3  # A convolutional network gives a vector for each of its smallest maps.
# A transformer gives the class tokens and the patch means of these blocks, counted from its end.
_TOKEN_BLOCKS, _PATCH_BLOCKS = (-1, -2, -3, -4), (-1, -4, -7)
_ROOT_OFFSET = 1e-4  # It keeps the square root's gradient finite at 0.


@keras.saving.register_keras_serializable("keras_mcvsvm")
class JoinedDepths(layers.Layer):
    """Concatenates L2-normalised feature vectors, in float32.

    Args:
        root: Takes signed square roots first, which evens out the long tails that ReLUs leave.
    """

    def __init__(self, root: bool, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.root = root

    def build(self, input_shape: list[tuple[int, ...]]) -> None:
        self.widths = [shape[-1] for shape in input_shape]

    def call(self, vectors: list[Tensor]) -> Tensor:
        if self.root:
            vectors = [x * ops.rsqrt(ops.abs(x) + _ROOT_OFFSET) for x in vectors]
        normalized = [x * ops.rsqrt(ops.sum(x * x, -1, keepdims=True) + 1e-12) for x in vectors]
        return ops.concatenate(normalized, axis=-1)

    def compute_output_shape(self, input_shape: list[tuple[int, ...]]) -> tuple[int, ...]:
        return (input_shape[0][0], sum(shape[-1] for shape in input_shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "root": self.root}


def build_feature_extractor(network: keras.Model, image_shape: tuple[int, ...]) -> keras.Model:
    """Builds a model that concatenates the intermediate features of `network`, deepest first.

    It shares the layers of `network`, and may rename them.
    """
    images, trace = keras.Input(image_shape), _GraphTracer()
    output = trace(network, images)
    joined = [call.output for call in trace.calls if isinstance(call.step, JoinedDepths)]
    if joined:
        return keras.Model(images, joined[-1])
    tokens = _extract_token_features(trace)
    vectors = tokens or _extract_map_features(trace, output, image_shape)
    return keras.Model(images, trace(JoinedDepths(root=not tokens), vectors))


def get_feature_widths(backbone: keras.Model) -> list[int]:
    """Returns the width of each concatenated feature vector of `backbone`."""
    last = next(model_utils.iter_layers_reversed(backbone))
    return last.widths if isinstance(last, JoinedDepths) else [backbone.output_shape[-1]]


class _Call(NamedTuple):
    step: Any
    input: Any
    output: Any


class _GraphTracer:
    """Applies a model one operation at a time, nested models included, and records each call."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._by_name: dict[str, Any] = {}

    def __call__(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(step, keras.Sequential):
            return functools.reduce(lambda x, layer: self(layer, x), step.layers, args[0])
        is_graph = model_utils.is_graph_model(step)
        if is_graph and len(step.inputs) == len(step.outputs) == len(args) == 1:
            # Cloning is Keras' public way to follow a graph. The clone itself is not needed.
            graph = keras.Model(step.inputs[0], step.outputs[0])
            keras.models.clone_model(graph, args[0], lambda layer: layer, self)
            return self.calls[-1].output
        # Names were unique only within each nested model, and now all steps share one graph.
        while self._by_name.setdefault(step.name, step) is not step:
            step.name += "_"
        self.calls.append(_Call(step, args[0] if args else None, step(*args, **kwargs)))
        return self.calls[-1].output


def _extract_token_features(trace: _GraphTracer) -> list[Tensor]:
    calls = list(trace.calls)
    blocks = [index for index, call in enumerate(calls) if isinstance(call.step, TransformerBlock)]
    if len(blocks) < -min(_PATCH_BLOCKS):
        return []
    norm = calls[blocks[-1] + 1].step
    normed = {i: norm(calls[blocks[i]].output) for i in sorted({*_TOKEN_BLOCKS, *_PATCH_BLOCKS})}
    patches = calls[blocks[-1]].output.shape[1] - 1
    parts = [trace(layers.Cropping1D((0, patches)), normed[i]) for i in _TOKEN_BLOCKS]
    parts += [trace(layers.Cropping1D((1, 0)), normed[i]) for i in _PATCH_BLOCKS]
    return [_apply_pooling(trace, part) for part in parts]


def _extract_map_features(
    trace: _GraphTracer, output: Any, image_shape: tuple[int, ...]
) -> list[Tensor]:
    calls = list(trace.calls)
    weighted = [index for index, call in enumerate(calls) if hasattr(call.step, "kernel")]
    if not isinstance(output, keras.KerasTensor) or len(output.shape) not in (2, 3, 4):
        raise ValueError("Expected a backbone with one output: a vector, a sequence or a map.")
    if weighted and _is_classifier(calls[weighted[-1]].step):
        output, calls = calls[weighted[-1]].input, calls[: weighted[-1]]
    maps = {
        tuple(call.output.shape[1:3]): call.output
        for call in calls
        if isinstance(call.output, keras.KerasTensor) and len(call.output.shape) == 4
        # Padding changes a map's size but computes no new features.
        if not isinstance(call.step, layers.ZeroPadding2D)
    }
    # Maps of one position belong to attention branches, and those of full size are mere pixels.
    sizes = sorted(size for size in maps if size not in ((1, 1), tuple(image_shape[:2])))
    smallest = [maps[size] for size in sizes[:_MAP_COUNT]]
    if smallest and smallest[0].shape[-1] == output.shape[-1]:
        del smallest[0]  # The network's own features are that very map, pooled.
    return [_apply_pooling(trace, tensor) for tensor in (output, *smallest)]


def _is_classifier(step: Any) -> bool:
    is_last = model_utils.get_activation_name(step) in model_utils.FINAL_ACTIVATIONS
    return isinstance(step, layers.Dense | SVMHead) and is_last


def _apply_pooling(trace: _GraphTracer, x: Tensor) -> Tensor:
    pools = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}
    return trace(pools[len(x.shape)](), x) if len(x.shape) in pools else x
