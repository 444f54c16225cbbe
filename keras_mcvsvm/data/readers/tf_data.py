"""Reads a `tf.data.Dataset`, or a mapping of splits to them, into disk-backed splits."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_mcvsvm.data.dataset import LoadOptions, RawDataset, RawSplit
from keras_mcvsvm.data.disk_array import DiskArray
from keras_mcvsvm.data.image_io import resize_image
from keras_mcvsvm.data.preprocessing import (
    UINT8_RANGE,
    PixelRange,
    convert_pixel_range,
    detect_pixel_range,
    unify_pixel_ranges,
)
from keras_mcvsvm.data.readers import arrays
from keras_mcvsvm.data.tf_elements import (
    attach_files,
    find_attribute,
    hash_image,
    is_tf_source,
    iter_batches,
    select_datasets,
)
from keras_mcvsvm.data.thumbnails import convert_to_rgb_image

__all__ = ["is_tf_source", "read_tf_data"]
_RANGE_SAMPLE_BYTES = 2**26  # The pixel range is detected from this much of a split.


def read_tf_data(source: Any, options: LoadOptions) -> RawDataset:
    """Reads each split once. As with arrays, images keep their size and their pixel range."""
    datasets, class_names = select_datasets(source)
    if "train" not in datasets and not options.eval_preprocessing:
        raise ValueError(f"Expected a train split. Received: {list(datasets)}")
    splits = {name: _read_split(name, dataset, options) for name, dataset in datasets.items()}
    stores: dict[str, Any] = {name: split.images for name, split in splits.items()}
    arrays.check_image_shapes({name: store.shape[1:] for name, store in stores.items()})

    samples = {name: store.read_sample() for name, store in stores.items()}
    samples.setdefault("train", next(iter(samples.values())))
    ranges = {name: detect_pixel_range(sample, name) for name, sample in samples.items()}
    config = unify_pixel_ranges(samples, ranges)
    has_files = any(find_attribute(dataset, "file_paths") for dataset in datasets.values())
    is_resized = any(store.is_resized for store in stores.values())
    is_rgb = config.image_shape[2] == 3 and config.pixel_range == UINT8_RANGE
    config = dataclasses.replace(config, photos=is_rgb and (has_files or is_resized))

    labels = {name: split.labels for name, split in splits.items()}
    masks, labels, names = arrays.encode_labels(labels, class_names, options.multi_label)
    for name, store in stores.items():
        store.select_rows(masks[name])
        if ranges[name] not in (None, config.pixel_range):
            store.convert_range(ranges[name], config.pixel_range)
        files = np.array(splits[name].files, object)[masks[name]].tolist()
        splits[name] = RawSplit(store, labels[name], files)
    return RawDataset(splits, names, config)


def _read_split(name: str, dataset: Any, options: LoadOptions) -> RawSplit:
    """Sorts the samples by content, so that reshuffling changes no split or fingerprint."""
    store: Any = None
    label_batches, origins, digests = [], list[str](), list[bytes]()
    for inputs, labels, files, min_count in attach_files(iter_batches(dataset), dataset):
        if not isinstance(inputs, np.ndarray):
            raise ValueError(f"Expected one image tensor in x_{name}. Received several inputs.")
        images = arrays.check_images(inputs, name)
        if not np.isfinite(images).all():
            raise ValueError(f"Expected finite values in x_{name}. Received NaN or infinity.")
        target_shape = _get_target_shape(images, options)
        if store is None:
            store = _ImageStore(target_shape or images.shape[1:], images.dtype, min_count)
        if target_shape and images.shape[1:] != target_shape:
            store.is_resized = True
            images = np.stack([resize_image(convert_to_rgb_image(x), target_shape) for x in images])
        if images.shape[1:] != store.shape[1:]:
            raise ValueError(
                f"Expected images of one shape in x_{name}. Received: {store.shape[1:]} and "
                f"{images.shape[1:]}. Resize them in the pipeline, or if they are uint8, set "
                "`image_size`."
            )
        store.append_images(images)
        label_batches.append(arrays.check_labels(labels, len(images), name))
        for image, file in zip(images, files or [None] * len(images), strict=True):
            origins.append(file or f"{name}[{len(origins)}]")
            digests.append(hash_image(image))
    if store is None:
        raise ValueError(f"Expected samples in the {name} split. Received an empty data set.")
    labels = np.concatenate(label_batches)
    keys = [*labels.reshape(len(labels), -1).T, np.frombuffer(b"".join(digests), "<u8")]
    order = np.arange(len(labels)) if options.eval_preprocessing else np.lexsort(keys)
    store.select_rows(order)
    return RawSplit(store, labels[order], [origins[index] for index in order])


def _get_target_shape(images: np.ndarray, options: LoadOptions) -> tuple[int, ...] | None:
    """Returns the shape that uint8 images are resized to, as files are, or None."""
    if images.dtype != "uint8":
        return None
    if options.eval_preprocessing:
        return options.eval_preprocessing.image_shape
    return (options.image_size, options.image_size, 3) if options.image_size else None


class _ImageStore:
    """An image array of any dtype on disk, whose rows can be reordered without moving them."""

    def __init__(self, image_shape: tuple[int, ...], dtype: np.dtype, expected_count: int) -> None:
        self._image_bytes = math.prod(image_shape) * dtype.itemsize
        self._bytes = DiskArray((self._image_bytes,), expected_count)
        self._stored_dtype = self.dtype = dtype
        self._rows: np.ndarray | None = None
        self._ranges: tuple[PixelRange, PixelRange] | None = None
        self.shape, self.is_resized = (0, *image_shape), False

    def append_images(self, images: np.ndarray) -> None:
        for image in images:
            self._bytes.append(image)

    def select_rows(self, selection: np.ndarray) -> None:
        rows = np.arange(self._bytes.shape[0]) if self._rows is None else self._rows
        self._rows = rows[selection]
        self.shape = (len(self._rows), *self.shape[1:])

    def convert_range(self, source: PixelRange, target: PixelRange) -> None:
        self._ranges, self.dtype = (source, target), np.dtype("float32")

    def read_sample(self) -> np.ndarray:
        step = math.ceil(self.shape[0] * self._image_bytes / _RANGE_SAMPLE_BYTES)
        return self[np.arange(0, self.shape[0], step)]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        content = self._bytes[np.asarray(self._rows)[rows]]
        images = content.view(self._stored_dtype).reshape(len(rows), *self.shape[1:])
        if self._ranges is None:
            return images
        return convert_pixel_range(images.astype("float32"), *self._ranges)

    def read_into(self, out: np.ndarray, rows: np.ndarray) -> None:
        out[:] = self[rows]
