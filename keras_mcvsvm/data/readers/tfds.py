"""Reads image classification data sets from tensorflow-datasets."""

import contextlib
import itertools
import logging
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import requests
import tensorflow as tf
import tensorflow_datasets as tfds

from keras_mcvsvm.data import image_loader
from keras_mcvsvm.data.dataset import LoadOptions, RawDataset
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.formatting import format_names

_log = logging.getLogger(__name__)
_MAY_FLIP = ("cifar10", "cifar100")
_STORED_TRANSPOSED = ("emnist",)
_SPLIT_NAMES = {"train": "train", "validation": "val", "test": "test"}
_CONNECT_TIMEOUT = 5


def find_builder(name: str) -> Any:
    """Returns the builder for `name`, or None if the catalogue has none."""
    _hide_gpus_from_tensorflow()
    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError:
        return None


def _hide_gpus_from_tensorflow() -> None:
    """On another backend, keeps tf.data from reserving the GPU memory that training needs."""
    if keras.backend.backend() != "tensorflow":
        with contextlib.suppress(RuntimeError):  # The program has initialized TensorFlow already.
            tf.config.set_visible_devices([], "GPU")


def read_tfds(builder: Any, options: LoadOptions) -> RawDataset:
    prepare_builder(builder)
    config = options.eval_preprocessing or resolve_preprocessing(builder, options)
    raw = decode_splits(builder, config, options)
    if builder.name in _STORED_TRANSPOSED:
        for images in (split.images for split in raw.splits.values()):
            for row in range(images.shape[0]):
                images[row] = images[np.array([row])][0].swapaxes(0, 1)
    if "val" in raw.splits and "test" not in raw.splits:
        _log.info("%s has no labelled test split, so its validation split is used", builder.name)
        raw.splits["test"] = raw.splits.pop("val")
    return raw


def resolve_preprocessing(
    builder: Any, options: LoadOptions, max_side: float = image_loader.DEFAULT_LONGEST_SIDE
) -> PreprocessingConfig:
    """Resizes the images unless they are grayscale or RGB, of one size of up to `max_side`."""
    shape = tuple(builder.info.features[_find_feature_keys(builder)[0]].shape)
    if is_resized := None in shape or shape[2] not in (1, 3) or max(shape) > max_side:
        sample = itertools.islice(_iter_samples(builder, "train"), image_loader.SHAPE_SAMPLE_SIZE)
        shape = image_loader.resolve_image_shape((image for image, _ in sample), options)
    may_flip = builder.name in _MAY_FLIP
    return PreprocessingConfig(
        shape, photos=is_resized, reduced_decoding=is_resized, may_flip=may_flip
    )


def decode_splits(builder: Any, config: PreprocessingConfig, options: LoadOptions) -> RawDataset:
    splits = {}
    for name in (name for name in _SPLIT_NAMES if name in builder.info.splits):
        decoder = image_loader.SplitDecoder(config, builder.info.splits[name].num_examples)
        decoder.decode_samples(_iter_samples(builder, name))
        image_loader.report_unreadable_files(decoder.errors, options)
        if decoder.labels:
            splits[_SPLIT_NAMES[name]] = decoder.to_raw_split()
    class_names = builder.info.features[_find_feature_keys(builder)[1]].names
    return RawDataset(splits, list(class_names), config)


def _iter_samples(builder: Any, split: str) -> Iterator[tuple[bytes, int]]:
    """Yields the encoded image and the class index of each labelled example."""
    image_key, label_key = _find_feature_keys(builder)
    decoders = {image_key: tfds.decode.SkipDecoding()}
    read_config = tfds.ReadConfig(try_autocache=False)
    dataset = builder.as_dataset(split, decoders=decoders, read_config=read_config)
    dataset = dataset.map(lambda example: (example[image_key], example[label_key]))
    for images, labels in dataset.batch(64).as_numpy_iterator():
        yield from ((x, y) for x, y in zip(images, labels, strict=True) if y >= 0)


def _find_feature_keys(builder: Any) -> tuple[str, str]:
    features = dict(builder.info.features.items())
    expected_types = tfds.features.Image, tfds.features.ClassLabel
    for keys in (list(builder.info.supervised_keys or ()), ["image", "label"]):
        selected = [features.get(key) for key in keys if isinstance(key, str)]
        if len(selected) == 2 and all(map(isinstance, selected, expected_types, strict=True)):
            return keys[0], keys[1]
    raise ValueError(
        f"{builder.name} is not an image classification data set: it has {list(features)}."
    )


def prepare_builder(builder: Any) -> None:
    """Downloads the data set if necessary, and checks that it has labelled training images."""
    _find_feature_keys(builder)
    if not builder.is_prepared():
        _download_dataset(builder)
    if "train" not in builder.info.splits:
        raise ValueError(f"{builder.name} has no training split, only {list(builder.info.splits)}.")


def _download_dataset(builder: Any) -> None:
    _check_reachable(builder, Path(builder.data_dir_root, "downloads", "manual"))
    _log.info("Preparing %s in %s", builder.name, builder.data_dir)
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except (AssertionError, tfds.download.DownloadError) as error:  # Manual downloads assert.
        raise ValueError(f"Cannot prepare {builder.name}: {error}") from error


class _DownloadRecorder:
    """A stub download manager that records the URLs that a builder requests."""

    def __init__(self) -> None:
        self.urls: list[str] = []

    def download(self, resource: Any) -> Any:
        if isinstance(resource, dict):
            return {key: self.download(value) for key, value in resource.items()}
        if isinstance(resource, list | tuple):
            return [self.download(value) for value in resource]
        self.urls.append(str(getattr(resource, "url", resource)))
        return Path("not-downloaded")

    download_and_extract = download


def list_required_files(builder: Any) -> dict[str, str]:
    """Returns the file name for each URL that the builder's config downloads.

    `builder.url_infos` also lists the files of other configs, and obsolete URLs.
    """
    recorder, infos = _DownloadRecorder(), builder.url_infos or {}
    with contextlib.suppress(Exception):  # Many builders then open the files, which fails.
        builder._split_generators(recorder)
    return {
        url: getattr(infos.get(url), "filename", None) or Path(urllib.parse.urlparse(url).path).name
        for url in recorder.urls
    }


def _probe_url(url: str) -> None:
    """Connects with the client that TFDS uses, so that the same CA bundle and proxies apply.

    Any HTTP status counts as reachable, since some servers reject HEAD requests.
    """
    if url.startswith("ftp"):
        urllib.request.urlopen(url, timeout=_CONNECT_TIMEOUT).close()
    else:
        requests.head(url, timeout=_CONNECT_TIMEOUT, allow_redirects=True)


def _check_reachable(builder: Any, manual_dir: Path) -> None:
    """Fails within seconds if files must be downloaded and their server cannot be reached."""
    required = list_required_files(builder)
    missing = {url: name for url, name in required.items() if not (manual_dir / name).is_file()}
    if not missing:
        return
    try:
        _probe_url(next(iter(missing)))
    except OSError as error:
        raise ConnectionError(
            f"{builder.name} is not on this machine and cannot be downloaded: {error}. Connect to "
            f"the network, or put these files in {manual_dir}: {format_names(missing)}"
        ) from error
