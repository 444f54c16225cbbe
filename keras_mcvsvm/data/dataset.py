"""Containers for a data set, before and after splitting."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_mcvsvm.data.disk_array import DiskArray
from keras_mcvsvm.data.preprocessing import PixelRange, PreprocessingConfig
from keras_mcvsvm.data.stratification import compute_class_ranks, shuffle_stratified
from keras_mcvsvm.validation import raise_invalid_argument

_IMAGE_CHUNK_SIZE = 64
# The fields of `LoadOptions` that apply only to tables and image files.
FILE_OPTIONS = (
    *("file_column", "label_column", "split_column", "label_pattern"),
    *("group_column", "group_pattern"),
)
type ImageArray = np.ndarray | DiskArray
type Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Dataset | None


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """How a reader decodes image files and parses their labels.

    Attributes:
        image_size: The side of the square that images are resized to.
        skip_unreadable: Whether to skip files that are missing or cannot be decoded.
        photo_shape: The height and width to use if `image_size` is None.
        standard_shape: Whether to round the median size to one of a few shapes, so that adding
            images rarely changes it.
        eval_preprocessing: When evaluating a run, the configuration to decode with. The source
            then needs neither a training split nor a second class.
        eval_class_names: When evaluating a run, its class names.
        multi_label: Whether an image may have any number of labels. If None, the reader decides.
        file_column: The name of a table's column of files.
        label_column: The name of a table's column of labels.
        split_column: The name of a table's column of splits.
        label_pattern: A regular expression whose first group is the label in a file's name.
        groups: Whether to detect groups, or else their ids as in `load_data`.
        group_column: The name of a table's column of group ids.
        group_pattern: A regular expression that extracts the group id from a relative path.
    """

    image_size: int | None = None
    skip_unreadable: bool = False
    photo_shape: tuple[int, int] | None = None
    standard_shape: bool = False
    eval_preprocessing: PreprocessingConfig | None = None
    eval_class_names: Sequence[str] = ()
    multi_label: bool | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    label_pattern: str | None = None
    groups: Any = True
    group_column: str | None = None
    group_pattern: str | None = None


@dataclasses.dataclass(frozen=True)
class RawSplit:
    """The images and labels that a source supplies for one split."""

    images: ImageArray
    labels: np.ndarray  # As in `Split`.
    files: Sequence[str] | None = None
    digests: np.ndarray | None = None  # Of the encoded files, so independent of the image size.
    group_names: np.ndarray | None = None  # As in `Split`.


@dataclasses.dataclass(frozen=True)
class RawDataset:
    """A reader's result: a `"train"` split, and `"val"` and `"test"` if the source has them."""

    splits: dict[str, RawSplit]
    class_names: list[str]
    preprocessing: PreprocessingConfig
    group_source: str = ""  # As in `Dataset`.


@dataclasses.dataclass(frozen=True)
class Split:
    """A view of some rows of an image array, with their labels.

    Attributes:
        store: The image array, which several splits may share.
        rows: The index into `store` of each sample.
        labels: The class index of each sample. Multi-label data has a uint8 array `(N, K)` of 0
            and 1 instead, in which a row may be all 0.
        origins: The file path of each sample, or an identifier such as `"train[7]"`.
        duplicate_group_ids: Equal for near-duplicates, across all splits of a data set.
        group_names: The group of each sample, such as its patient, or `""` if it has none. None if
            the data has no groups.
        group_ids: Equal for near-duplicates and for the images of a group. Such images share a
            held-out split and a fold.
    """

    store: ImageArray
    rows: np.ndarray
    labels: np.ndarray
    origins: np.ndarray | None = None
    duplicate_group_ids: np.ndarray | None = None
    group_names: np.ndarray | None = None
    group_ids: np.ndarray | None = None

    @classmethod
    def from_raw(cls, name: str, raw: RawSplit) -> Split:
        rows = np.arange(len(raw.labels))
        origins = np.array(raw.files or [f"{name}[{row}]" for row in rows.tolist()], object)
        return cls(raw.images, rows, raw.labels, origins, group_names=raw.group_names)

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, indices: Any = slice(None)) -> np.ndarray:
        """Reads the images at `indices`, a slice or an index array, as `(N, H, W, C)`."""
        return self.store[self.rows[indices]]

    def iter_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), _IMAGE_CHUNK_SIZE):
            yield self.images(slice(start, start + _IMAGE_CHUNK_SIZE))

    def read_into(self, out: np.ndarray, indices: np.ndarray) -> None:
        if isinstance(self.store, np.ndarray):
            out[:] = self.images(indices)
        else:
            self.store.read_into(out, self.rows[indices])

    def subset(self, indices: np.ndarray) -> Split:
        columns = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        selected: list[Any] = [None if column is None else column[indices] for column in columns]
        return Split(self.store, *selected)

    def sample(self, size: int) -> Split:
        """Returns a deterministic stratified sample of `size` images."""
        return self.subset(np.sort(shuffle_stratified(self.labels)[:size]))

    def make_long_tailed(self, imbalance: float) -> Split:
        """Keeps a fraction of each class that decays geometrically from 1 to `1 / imbalance`."""
        if self.labels.ndim == 2:
            raise_invalid_argument("imbalance", "unset for multi-label data", imbalance)
        counts = np.bincount(self.labels)
        quotas = np.maximum(np.round(counts * np.geomspace(1, 1 / imbalance, len(counts))), 1)
        order = shuffle_stratified(self.labels)
        labels = self.labels[order]
        return self.subset(np.sort(order[compute_class_ranks(labels) < quotas[labels]]))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled images of one shape, in three splits.

    Attributes:
        train: The training split.
        val: The validation split.
        test: The test split.
        class_names: The name of each class index.
        fingerprint: A hash of the pixels, labels, class names, groups and split assignment.
        preprocessing: How the images were converted to model inputs.
        supplied_splits: The names of the splits that the source has. The others were held out.
        group_source: What the images are grouped by, or `""` if they have no groups.
        sort_keys: A hash of each supplied training image, if `regroup_dataset` may be applied.
        feature_groups: The argument of `regroup_dataset`, if this is its result.
    """

    train: Split
    val: Split
    test: Split
    class_names: list[str]
    fingerprint: str
    preprocessing: PreprocessingConfig
    supplied_splits: tuple[str, ...] = ("train",)
    group_source: str = ""
    sort_keys: np.ndarray | None = None
    feature_groups: list[int] | None = None

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val, "test": self.test}

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.store.shape[1:]

    @property
    def pixel_range(self) -> PixelRange:
        return self.preprocessing.pixel_range


def encode_multi_hot(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Converts class indices to multi-hot rows. Rows are returned unchanged."""
    if labels.ndim == 2:
        return labels
    return (labels[:, None] == np.arange(num_classes)).astype("uint8")


def decode_label(label: np.ndarray, class_names: Sequence[str]) -> list[str]:
    """Returns the class names of one sample's class index or multi-hot row."""
    indices = np.flatnonzero(label) if np.ndim(label) else np.ravel(label)
    return [class_names[index] for index in indices.tolist()]


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sorts the unique names, numerically if all are integers, to match array labels."""
    ordered = sorted(set(names))
    are_integers = all(re.fullmatch(r"-?[0-9]+", name) for name in ordered)
    return sorted(ordered, key=int) if are_integers else ordered
