"""Iterates over the elements of a `tf.data.Dataset`. Importing it does not import TensorFlow."""

import collections
import contextlib
import hashlib
import itertools
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from keras_mcvsvm import limits
from keras_mcvsvm.data import keras_decoding
from keras_mcvsvm.data.readers.arrays import SPLIT_ALIASES, convert_class_names, convert_to_array
from keras_mcvsvm.formatting import format_names

_log = logging.getLogger(__name__)
BATCH_SIZE = 32
_MAX_REPEATS = 20
_IMAGE_KEYS, _LABEL_KEYS = ("image", "images"), ("label", "labels")
# The transformations that change no sample, and those of them that move samples to other indices.
_PRESERVING_STEPS = re.compile("Batch|Unbatch|Cache|Filter|Options|Prefetch|Shuffle|Skip|Take")
_REORDERING_STEPS = re.compile("Filter|Shuffle|Skip")
type Shape = tuple[int | None, ...]


class Batch(NamedTuple):
    inputs: Any  # An array, or a nested structure of arrays.
    labels: np.ndarray
    files: Sequence[str | None] | None = None
    min_sample_count: int = 0  # A lower bound on the size of the whole split.


def is_tf_dataset(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.data.Dataset)


def is_tf_source(source: Any) -> bool:
    values = source.values() if isinstance(source, dict) else source
    is_container = isinstance(source, dict | tuple | list)
    return any(map(is_tf_dataset, values)) if is_container else is_tf_dataset(source)


def select_datasets(source: Any) -> tuple[dict[str, Any], list[str] | None]:
    """Returns the data set of each split, and the class names if the source has them."""
    if isinstance(source, tuple | list):
        raise ValueError(
            "Expected one tf.data.Dataset, or a mapping such as {'train': ..., 'val': ...}. "
            f"Received: a {type(source).__name__} of data sets"
        )
    unused = {"train": source} if is_tf_dataset(source) else dict(source)
    class_names, datasets = convert_class_names(unused.pop("class_names", None)), {}
    for split, aliases in SPLIT_ALIASES.items():
        key = next((key for key in unused if str(key).lower() in aliases), None)
        if is_tf_dataset(unused.get(key)):
            datasets[split] = unused.pop(key)
    if not datasets:
        raise ValueError(f"Expected the keys train, val or test. Received: {list(source)}")
    if unused:
        _log.warning("These entries are not used: %s", format_names(map(str, unused)))
    attributes = (find_attribute(dataset, "class_names") for dataset in datasets.values())
    candidates = {tuple(names) for names in attributes if names}
    if len(candidates) > 1:
        raise ValueError(
            "Expected the same `class_names` attribute in all splits, because labels index it. "
            f"Received: {' and '.join(f'[{format_names(names)}]' for names in sorted(candidates))}"
        )
    return datasets, class_names or convert_class_names(next(iter(candidates), None))


def iter_batches(
    dataset: Any, input_shape: Shape | None = None, input_keys: Sequence[str] = ()
) -> Iterator[Batch]:
    """Yields the samples in one pass. Batches stay as they are, and single samples are stacked.

    Args:
        input_shape: The shape of one sample of the only input, if it is known.
        input_keys: The entries of a dict element that are inputs, if they are known.
    """
    if _is_infinite(dataset):
        raise ValueError(
            "Expected a finite tf.data.Dataset. Received an infinite one. Remove `repeat()`."
        )
    label_spec = _unpack_element(dataset.element_spec, input_keys)[1]
    if isinstance(dataset.element_spec, tuple) and len(dataset.element_spec) == 3:
        _log.warning("The sample weights of the tf.data.Dataset are not used")
    elements = (_unpack_element(each, input_keys) for each in dataset.as_numpy_iterator())
    if (first := next(elements, None)) is None:
        return
    is_batched = _is_batched(*first, label_spec.shape, input_shape)
    element_count = int(dataset.cardinality())  # It is negative if it is unknown.
    min_count = max((element_count - 1) * len(first[1]) if is_batched else element_count, 0)
    _check_sample_count(min_count)
    pairs = itertools.chain([first], elements)
    batches = (
        Batch(inputs, convert_to_array(labels, "label"), None, min_count)
        for inputs, labels in (pairs if is_batched else _stack_samples(pairs))
    )
    yield from _limit_batches(batches) if element_count < 0 else batches


def _limit_batches(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Rejects a data set of unknown cardinality that appears to be infinite."""
    sample_count, byte_count, digests = 0, 0, set[bytes]()
    for batch in batches:
        leaves = _flatten_arrays(batch.inputs)
        sample_count += len(batch.labels)
        byte_count += sum(leaf.nbytes for leaf in leaves)
        _check_sample_count(sample_count)
        if has_images := len(leaves) == 1 and leaves[0].ndim > 2:
            digests.update(map(hash_image, leaves[0]))
        is_cyclic = has_images and sample_count > _MAX_REPEATS * max(len(digests), BATCH_SIZE)
        if is_cyclic or byte_count > limits.MAX_BYTES:
            raise ValueError(
                "The tf.data.Dataset has an unknown cardinality and appears to be infinite: it "
                f"repeats its images more than {_MAX_REPEATS} times, or exceeds "
                f"{limits.MAX_BYTES // 2**30} GiB. If it is finite, apply "
                "`tf.data.experimental.assert_cardinality`."
            )
        yield batch


def hash_image(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()[:8]


def attach_files(batches: Iterator[Batch], dataset: Any) -> Iterator[Batch]:
    """Adds the file of each image, if `dataset` has the `file_paths` of Keras' loader."""
    matcher, paths = None, find_attribute(dataset, "file_paths")
    for batch in batches:
        if matcher is None and paths:
            matcher = _FileMatcher(dataset, paths, np.shape(batch.inputs)[1:])
        yield batch._replace(files=matcher.match_batch(batch)) if matcher else batch


def _check_sample_count(count: int) -> None:
    if count > limits.MAX_SAMPLES:
        raise ValueError(
            f"Expected a tf.data.Dataset of at most {limits.MAX_SAMPLES:,} samples. "
            f"Received: {count:,} or more"
        )


def _iter_pipeline(dataset: Any) -> Iterator[Any]:
    """Yields a data set and its predecessors, as far back as each has exactly one."""
    yield dataset
    if len(inputs := dataset._inputs()) == 1:  # tf.data has no public view of a pipeline.
        yield from _iter_pipeline(inputs[0])


def find_attribute(dataset: Any, name: str) -> Any:
    """Returns an attribute of Keras' loader, also after `cache` or `prefetch`, or else None."""
    for step in _iter_pipeline(dataset):
        if hasattr(step, name) or not _PRESERVING_STEPS.match(type(step).__name__.lstrip("_")):
            return getattr(step, name, None)
    return None


def _is_infinite(dataset: Any) -> bool:
    """Also finds a `repeat()` before `filter` or `unbatch`, which make the cardinality unknown."""
    import tensorflow as tf

    for step in _iter_pipeline(dataset):
        if (cardinality := step.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
            return bool(cardinality == tf.data.INFINITE_CARDINALITY)
        if "Take" in type(step).__name__:
            break
    return False


def _flatten_arrays(inputs: Any) -> list[np.ndarray]:
    import tensorflow as tf

    return [np.asarray(leaf) for leaf in tf.nest.flatten(inputs)]


def _unpack_element(element: Any, input_keys: Sequence[str]) -> tuple[Any, Any]:
    """Returns the inputs and the label of an element, or of its specification."""
    if isinstance(element, tuple) and len(element) in (2, 3):
        if not isinstance(element[1], tuple | Mapping):
            return element[0], element[1]
    elif isinstance(element, Mapping) and (label := _find_key(element, _LABEL_KEYS)):
        if input_keys and element.keys() >= set(input_keys):
            return {key: element[key] for key in input_keys}, element[label]
        others = {key: value for key, value in element.items() if key != label}
        image = _find_key(others, _IMAGE_KEYS if len(others) > 1 else list(others))
        return others[image] if image else others, element[label]
    received = list(element) if isinstance(element, Mapping) else type(element).__name__
    raise ValueError(
        "Expected a tf.data.Dataset of (x, y) with one tensor y, or of dicts with the keys "
        f"'image' and 'label'. Received elements of: {received}"
    )


def _find_key(element: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in element), None)


def _is_batched(inputs: Any, label: Any, label_shape: Any, input_shape: Shape | None) -> bool:
    """A label of rank 1 is either a batch of class indices or one sample's row of 0 and 1."""
    leaves = _flatten_arrays(inputs)
    if np.ndim(label) != 1:
        return np.ndim(label) > 1
    if any(leaf.shape[:1] != label.shape for leaf in leaves):
        return False
    if (label_shape.rank == 1 and label_shape[0] is None) or not set(label.tolist()) <= {0, 1}:
        return True
    shape, is_numeric = leaves[0].shape, leaves[0].dtype.kind in "biuf"
    if input_shape is not None:
        return len(shape) != len(input_shape) or input_shape[0] not in (None, shape[0])
    is_sample = (len(shape) == 3 and shape[2] in (1, 3)) or (len(shape) == 1 and is_numeric)
    return not is_sample


def _stack_samples(samples: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """Stacks consecutive samples of equal shapes."""
    import tensorflow as tf

    def stack_values(*values: Any) -> np.ndarray:
        return np.array(values, object if isinstance(values[0], bytes) else None)

    for _, group in itertools.groupby(samples, lambda s: list(map(np.shape, tf.nest.flatten(s)))):
        for chunk in itertools.batched(group, BATCH_SIZE, strict=False):
            yield tf.nest.map_structure(stack_values, *chunk)


class _FileMatcher:
    """Finds the file of each image from `keras.utils.image_dataset_from_directory`.

    A shuffled data set does not yield its `file_paths` in order, so its images are matched by
    their pixels. That fails for resizing options other than the defaults, and then gives None.
    """

    def __init__(self, dataset: Any, paths: Sequence[str], image_shape: tuple[int, ...]) -> None:
        self._class_names = find_attribute(dataset, "class_names") or []
        self._paths = iter(paths)
        steps = (type(step).__name__ for step in _iter_pipeline(dataset))
        self._is_shuffled = any(map(_REORDERING_STEPS.search, steps))
        self._paths_by_digest = collections.defaultdict[bytes, list[str]](list)
        if self._is_shuffled and keras_decoding.is_image_shape(image_shape):
            for path in self._paths:
                with contextlib.suppress(OSError):  # Keras also reads remote file systems.
                    image = keras_decoding.decode_like_keras(path, image_shape)
                    self._paths_by_digest[hash_image(image)].append(path)

    def match_batch(self, batch: Batch) -> list[str | None]:
        if not self._is_shuffled:
            return [next(self._paths, None) for _ in batch.labels]
        return list(map(self._pop_path, batch.inputs, batch.labels, strict=True))

    def _pop_path(self, image: np.ndarray, label: np.ndarray) -> str | None:
        paths = self._paths_by_digest[hash_image(image)]
        if len(paths) > 1 and self._class_names:  # Identical images can be in different classes.
            index = label.argmax() if label.size > 1 else int(label.item())
            paths.sort(key=lambda path: self._class_names[index] in PurePath(path).parts)
        return paths.pop() if paths else None
