"""Streams labelled data to a user's Keras model, and maps its labels to the model's outputs."""

import dataclasses
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_mcvsvm.data import eval_data, keras_decoding, tf_elements
from keras_mcvsvm.data.dataset import Dataset, LoadOptions, Split, sort_class_names
from keras_mcvsvm.data.preprocessing import PixelRange, PreprocessingConfig
from keras_mcvsvm.data.readers import arrays
from keras_mcvsvm.data.tf_elements import BATCH_SIZE, Batch
from keras_mcvsvm.formatting import format_names
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.validation import raise_invalid_argument


class InputSignature(NamedTuple):
    """What is known about a model's inputs."""

    shape: tuple[int | None, ...] | None = None  # Of one sample, if there is one input.
    keys: tuple[str, ...] = ()  # If the inputs are a dict.
    input_count: int = 1


@dataclasses.dataclass(frozen=True)
class ModelData:
    """Splits that can be iterated once.

    Attributes:
        splits: The batches of each split.
        label_names: The names that integer labels index, if the source has them.
        has_ambiguous_order: Whether the model's order of classes may differ from `label_names`.
        multi_label: Whether the model is known to be multi-label, whatever the labels are.
        is_range_assumed: Whether files are given pixels from 0 to 255 by default.
    """

    splits: dict[str, Iterator[Batch]]
    label_names: list[str] | None
    has_ambiguous_order: bool = False
    multi_label: bool = False
    is_range_assumed: bool = False


def needs_decoding(source: Any) -> bool:
    """Whether `source` names images to decode, as opposed to holding the model's inputs."""
    is_path = isinstance(source, str | os.PathLike)
    return source is None or (is_path and expand_path(source).suffix.lower() != ".npz")


def open_inputs(source: Any, signature: InputSignature, with_files: bool = False) -> ModelData:
    """Opens a source whose values reach the model unchanged."""
    if tf_elements.is_tf_source(source):
        datasets, names = tf_elements.select_datasets(source)
        splits = {
            name: tf_elements.iter_batches(dataset, signature.shape, signature.keys)
            for name, dataset in datasets.items()
        }
        if with_files:
            splits = {s: tf_elements.attach_files(splits[s], datasets[s]) for s in splits}
        return ModelData(splits, names)
    if isinstance(source, Dataset):
        splits = {name: _iter_split(split, split.images) for name, split in source.splits.items()}
        return ModelData(splits, source.class_names)
    if isinstance(source, str | os.PathLike):
        with arrays.open_npz(expand_path(source)) as content:
            return open_inputs(content, signature)
    if not isinstance(source, tuple | Mapping):
        raise ValueError(
            "Expected `data` to be a tuple (x, y), a mapping, a tf.data.Dataset or a path. "
            f"Received: a {type(source).__name__}"
        )
    pairs, names = arrays.select_arrays(source, arrays.SPLIT_ALIASES, needs_train=False)
    return ModelData({s: _iter_arrays(s, *pair, signature) for s, pair in pairs.items()}, names)


def _iter_arrays(split: str, x: Any, y: Any, signature: InputSignature) -> Iterator[Batch]:
    def convert_input(values: Any) -> np.ndarray:
        array = np.asarray(values)
        return array.astype(object) if array.dtype.kind in "SU" else array

    labels = arrays.convert_to_array(y, f"y_{split}")
    is_array_list = isinstance(x, list | tuple) and all(hasattr(item, "shape") for item in x)
    if isinstance(x, Mapping):
        inputs: Any = {key: convert_input(value) for key, value in x.items()}
    elif signature.input_count > 1 or (is_array_list and len(x) != len(labels)):
        inputs = [convert_input(item) for item in x]
    else:
        inputs = convert_input(x)
    leaves = keras.tree.flatten(inputs)
    for leaf in leaves:
        arrays.check_labels(labels, len(leaf), split)
    for start in range(0, len(labels), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        batch = keras.tree.pack_sequence_as(inputs, [leaf[rows] for leaf in leaves])
        yield Batch(batch, labels[rows], None, len(labels))


def _iter_split(split: Split, read_images: Callable[[slice], np.ndarray]) -> Iterator[Batch]:
    for start in range(0, len(split), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        origins = np.asarray(split.origins)[rows].tolist()
        yield Batch(read_images(rows), split.labels[rows], origins, len(split))


def open_images(
    source: Any, shape: tuple[int, ...], pixel_range: PixelRange, options: LoadOptions
) -> ModelData:
    """Opens a source of encoded images, as Keras' loader does, for inputs of `shape`."""
    channel_count = 3 if shape[2:] in ((3,), (4,)) else 1
    config = PreprocessingConfig((*shape[:2], channel_count), pixel_range, reduced_decoding=True)
    raw = eval_data.read_evaluation_source(source, config, options)
    has_files = any(split.files for split in raw.splits.values())
    names = sorted(raw.class_names) if has_files else raw.class_names
    indices = np.array([names.index(name) for name in raw.class_names])

    def iter_images(split: Split) -> Iterator[Batch]:
        converted = eval_data.ConvertedImages(split, raw.preprocessing, config)

        def read_images(rows: slice) -> np.ndarray:
            if not has_files:
                return converted[split.rows[rows]].astype("float32").reshape(-1, *shape)
            files = np.asarray(split.origins)[rows]
            pixels = np.stack([keras_decoding.decode_like_keras(file, shape) for file in files])
            return config.scale_pixels(pixels)

        labels = eval_data.map_labels(split.labels, indices, len(names))
        return _iter_split(dataclasses.replace(split, labels=labels), read_images)

    splits = {n: iter_images(Split.from_raw(n, s)) for n, s in raw.splits.items() if len(s.labels)}
    is_table = (
        has_files and expand_path(source).is_file() and not zipfile.is_zipfile(expand_path(source))
    )
    # A table's integers may have been class indices in training, and its columns in any order.
    is_multi_label = any(split.labels.ndim == 2 for split in raw.splits.values())
    is_ambiguous = is_multi_label or (is_table and _is_misordered(names))
    return ModelData(splits, names, has_ambiguous_order=is_ambiguous)


def _is_misordered(names: list[str]) -> bool:
    """Whether the names are integers out of order, as Keras' loader sorts "10" before "2"."""
    return all(map(str.isdecimal, names)) and names != sort_class_names(names)


def resolve_class_names(
    data: ModelData, class_names: Sequence[str] | None, class_count: int
) -> list[str] | None:
    """Returns the name of each of the model's outputs, or None if nothing names them."""
    label_names = data.label_names or []
    if class_names is not None:
        names = [str(name) for name in class_names]
        if isinstance(class_names, str) or not len(set(names)) == len(names) == class_count:
            expected = f"a list of {class_count} distinct names, one for each class of the model"
            raise_invalid_argument("class_names", expected, class_names)
        are_indices = set(names).isdisjoint(label_names)  # As `match_classes` would assume.
        if are_indices and _is_misordered(label_names) and not data.has_ambiguous_order:
            expected = f"the data's own names, such as {format_names(label_names)}"
            raise_invalid_argument("class_names", expected, class_names)
        return names
    if data.label_names is None:
        return None
    if len(data.label_names) != class_count or data.has_ambiguous_order:
        raise ValueError(
            f"Cannot tell which of the model's {class_count} classes is which: the data has the "
            f"{len(data.label_names)} classes {format_names(data.label_names)}. Pass "
            "`class_names`, in the order of the model's outputs."
        )
    return data.label_names


def encode_labels(
    labels: np.ndarray, data: ModelData, class_names: list[str] | None, unit_count: int
) -> tuple[np.ndarray, list[str]]:
    """Returns class indices or multi-hot rows, and the model's classes followed by any others."""
    known = class_names or [str(index) for index in range(max(unit_count, 2))]
    names = data.label_names or known
    if labels.dtype.kind == "U":
        if class_names is None:
            raise ValueError(
                "The labels are strings. Pass `class_names`, in the order of the model's outputs."
            )
        values, labels = np.unique(labels, return_inverse=True)
        names = values.tolist()
    elif labels.ndim == 2:
        if labels.shape[1] != len(names):
            raise ValueError(
                f"Expected label rows of width {len(names)}. Received: {labels.shape[1]}"
            )
        labels = labels.argmax(axis=1) if arrays.is_one_hot(labels) else labels
    elif unit_count == 1 and np.isin(labels, (-1, 1)).all():
        labels = labels.clip(0)
    elif labels.min() < 0 or labels.max() >= len(names):
        raise ValueError(
            f"Expected labels from 0 to {len(names) - 1}. "
            f"Received: {labels.min()} to {labels.max()}"
        )
    indices, all_names = eval_data.match_classes(names, known)
    return eval_data.map_labels(labels, indices, len(all_names), data.multi_label), all_names
