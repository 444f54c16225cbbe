"""Loads labelled images in the image shape, pixel range and class indices of a finished run."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_mcvsvm.data.dataset import (
    Dataset,
    LoadOptions,
    RawDataset,
    Source,
    Split,
    encode_multi_hot,
)
from keras_mcvsvm.data.image_io import resize_image
from keras_mcvsvm.data.preprocessing import (
    UINT8_RANGE,
    PreprocessingConfig,
    convert_pixel_range,
)
from keras_mcvsvm.data.readers import read_source
from keras_mcvsvm.data.signatures import Signatures, read_file_signatures
from keras_mcvsvm.data.thumbnails import convert_to_rgb_image
from keras_mcvsvm.formatting import format_names
from keras_mcvsvm.validation import check_choice, raise_invalid_argument

_log = logging.getLogger(__name__)


class EvaluationData(NamedTuple):
    splits: dict[str, Split]
    class_names: list[str]  # The run's classes, followed by those that it was not trained on.


def load_evaluation_data(
    source: Source,
    preprocessing: PreprocessingConfig,
    class_names: Sequence[str],
    split: str = "auto",
    options: LoadOptions | None = None,
) -> EvaluationData:
    """`split="auto"` selects the test split if `source` has one, and otherwise all images."""
    data: Dataset | RawDataset
    options = dataclasses.replace(options or LoadOptions(), eval_class_names=tuple(class_names))
    if isinstance(source, Dataset):
        data, splits = source, source.splits
    else:
        data = read_evaluation_source(source, preprocessing, options)
        splits = {name: Split.from_raw(name, raw) for name, raw in data.splits.items()}
    splits = select_splits({name: each for name, each in splits.items() if len(each)}, split)
    class_indices, all_names = match_classes(data.class_names, class_names)
    for name, each in splits.items():
        store: Any = ConvertedImages(each, data.preprocessing, preprocessing)
        labels = map_labels(each.labels, class_indices, len(all_names), options.multi_label)
        splits[name] = Split(
            store,
            np.arange(len(each)),
            labels,
            each.origins,
            None,
            each.group_names,
            each.group_ids,
        )
    return EvaluationData(splits, all_names)


def read_evaluation_source(
    source: Source, preprocessing: PreprocessingConfig, options: LoadOptions
) -> RawDataset:
    """Decodes files to uint8, whatever the range of the model's inputs."""
    config = dataclasses.replace(preprocessing, pixel_range=UINT8_RANGE, known_scale=True)
    return read_source(source, dataclasses.replace(options, eval_preprocessing=config))


def select_splits[T](splits: dict[str, T], name: str) -> dict[str, T]:
    if not splits:
        raise ValueError("Expected at least one labelled image to evaluate. Received none.")
    if name == "auto":
        name = "test" if "test" in splits else "all"
    if name == "all":
        return splits if len(splits) > 1 else {"all": next(iter(splits.values()))}
    check_choice("split", name, ["auto", "all", *splits])
    _log.info("Evaluating the %s split. Pass --split all to evaluate every image.", name)
    return {name: splits[name]}


def match_classes(names: Sequence[str], known: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Returns the index of each name, and the `known` classes followed by the other names."""
    names = _match_class_names(names, known)
    all_names = [*known, *_find_unknown_classes(names, known)]
    indices = {name: index for index, name in enumerate(all_names)}
    return np.array([indices[name] for name in names]), all_names


def map_labels(
    labels: np.ndarray, indices: np.ndarray, class_count: int, multi_label: bool | None = None
) -> np.ndarray:
    """Moves each class k to `indices[k]`. With `multi_label`, class indices become rows."""
    if labels.ndim == 1:
        return encode_multi_hot(indices[labels], class_count) if multi_label else indices[labels]
    rows = np.zeros((len(labels), class_count), "uint8")
    for column, index in zip(labels.T, indices, strict=True):
        rows[:, index] |= column
    return rows


def check_label_kind(labels: np.ndarray, may_be_multi_label: bool) -> None:
    if labels.ndim == 2 and not may_be_multi_label:
        raise ValueError(
            "Expected one label per sample, because the model predicts one class. Received "
            "multi-label data."
        )


def _match_class_names(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Maps `Cat` to a known `cat`, and integers to class indices unless `known` has integers."""
    by_index = {str(index): name for index, name in enumerate(known)}
    if set(names) <= by_index.keys() and not any(name.lstrip("-").isdecimal() for name in known):
        _log.info("Interpreting the labels as the model's class indices.")
        return [by_index[name] for name in names]
    exact, by_casefold = set(known), {name.casefold(): name for name in known}
    return [name if name in exact else by_casefold.get(name.casefold(), name) for name in names]


def _find_unknown_classes(names: Sequence[str], known: Sequence[str]) -> list[str]:
    unknown = [name for name in names if name not in known]
    if len(unknown) == len(names):
        raise ValueError(
            f"Expected at least one of the model's classes ({format_names(known)}). "
            f"Received: {format_names(names)}"
        )
    if unknown:
        _log.warning(
            "The accuracy excludes classes unknown to the model: %s", format_names(unknown)
        )
    return unknown


class ConvertedImages:
    """An image array that lazily converts a split from the `source` to the `target` config."""

    def __init__(
        self, split: Split, source: PreprocessingConfig, target: PreprocessingConfig
    ) -> None:
        self.split, self.source, self.target = split, source, target
        self.shape = (len(split), *target.image_shape)
        self.is_resized = tuple(split.store.shape[1:]) != self.shape[1:]
        if source.known_scale != target.known_scale:
            raise ValueError(
                "Either these images or the run's training images are standardised or in no "
                "standard pixel range, and the others are not. Preprocess both in the same way."
            )
        if self.is_resized and not source.known_scale:
            raise_invalid_argument("images.shape", f"(N, *{self.shape[1:]})", split.store.shape)
        has_same_range = tuple(source.pixel_range) == tuple(target.pixel_range)
        self.is_unchanged = not source.known_scale or (has_same_range and not self.is_resized)
        # The feature cache is keyed by an image's bytes, so an unchanged image keeps its dtype.
        self.dtype = split.store.dtype if self.is_unchanged else np.dtype("float32")

    def read_signatures(self, rows: np.ndarray) -> Signatures | None:
        return read_file_signatures(self.split.subset(rows))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = self.split.images(rows).astype(self.dtype, copy=False)
        if self.is_unchanged:
            return images
        pixels = convert_pixel_range(images, self.source.pixel_range)
        if self.is_resized:
            pixels = np.stack(
                [resize_image(convert_to_rgb_image(x), self.shape[1:]) for x in pixels]
            )
        return self.target.scale_pixels(pixels.astype("float32"))
