"""Reads image arrays from memory, from an `.npz` or from SVHN's `.mat` files."""

import contextlib
import logging
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from keras_mcvsvm import limits
from keras_mcvsvm.data.dataset import LoadOptions, RawDataset, RawSplit
from keras_mcvsvm.data.preprocessing import (
    PreprocessingConfig,
    detect_pixel_range,
    unify_pixel_ranges,
)
from keras_mcvsvm.data.readers.group_sources import attach_array_groups
from keras_mcvsvm.formatting import format_names

_log = logging.getLogger(__name__)
SPLIT_ALIASES = {
    "train": ["train", "", "training"],
    "val": ["val", "valid", "validation", "dev"],
    "test": ["test", "testing", "eval"],
}
_NO_LABEL = -1
type ArraySource = Mapping[str, Any] | tuple[Any, Any]
type ArraysBySplit = dict[str, np.ndarray]


def read_digits() -> RawDataset:
    """Reads scikit-learn's bundled 8x8 digits, with pixels from 0 to 16."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    splits = {"train": RawSplit(digits.images[..., None].astype("uint8"), digits.target)}
    return RawDataset(splits, list("0123456789"), PreprocessingConfig((8, 8, 1), (0, 16)))


def check_size(path: Path, byte_count: int) -> None:
    if byte_count > limits.MAX_BYTES:
        raise ValueError(
            f"{path} needs {byte_count / 2**30:.0f} GiB, but at most {limits.MAX_BYTES // 2**30} "
            "GiB are read into memory. Save the images to a directory, which has no such limit."
        )


def read_npz(path: Path, options: LoadOptions) -> RawDataset:
    with open_npz(path) as arrays:
        return read_mapping(arrays, options)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(_estimate_memory(archive, info) for info in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a valid .npz file: {error}") from error


def _estimate_memory(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Returns a member's loaded size from its header. Images other than uint8 become float32."""
    if not member.filename.endswith(".npy"):
        return member.file_size
    with archive.open(member) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    count = math.prod(shape)
    if count * dtype.itemsize > member.file_size and not dtype.hasobject:
        raise zipfile.BadZipFile(f"{member.filename} is too short for its shape of {shape}")
    return count if dtype == "uint8" else count * max(dtype.itemsize, 4)


def read_svhn(path: Path, options: LoadOptions) -> RawDataset:
    return read_mapping(load_svhn_arrays(path), options)


def load_svhn_arrays(path: Path) -> dict[str, Any]:
    """Loads `train_32x32.mat`, and `test_32x32.mat` if it is in the same directory."""
    import scipy.io

    files = {"train": path, "test": path.with_name(path.name.replace("train", "test"))}
    if files["test"] == path or not files["test"].exists():
        del files["test"]
    arrays: dict[str, Any] = {"class_names": list("0123456789")}
    for split, file in files.items():
        check_size(file, file.stat().st_size)
        try:
            content = scipy.io.loadmat(file, variable_names=["X", "y"])
            images, labels = np.moveaxis(content["X"], 3, 0), content["y"].ravel()
        except Exception as error:  # SciPy raises many exception types for a corrupt file.
            expected = "SVHN's cropped format, with X of (32, 32, 3, N) and y of (N, 1)"
            raise ValueError(f"Cannot read {file} as {expected}: {error!r}") from error
        arrays[f"x_{split}"] = np.ascontiguousarray(images)
        arrays[f"y_{split}"] = np.where(labels == 10, 0, labels)
    return arrays


def read_mapping(source: ArraySource, options: LoadOptions) -> RawDataset:
    """Reads `x_train` and `y_train`, and the other splits and `class_names` if present."""
    images, labels, class_names, masks = extract_splits(source, options, SPLIT_ALIASES)
    images.setdefault("train", next(iter(images.values())))  # The reference for the pixel range.
    ranges = {split: detect_pixel_range(x, split) for split, x in images.items() if len(x)}
    config = unify_pixel_ranges(images, ranges)
    raw = RawDataset({s: RawSplit(images[s], labels[s]) for s in labels}, class_names, config)
    return attach_array_groups(raw, masks, options.groups)


def extract_splits(
    source: ArraySource, options: LoadOptions, split_aliases: Mapping[str, list[str]]
) -> tuple[ArraysBySplit, ArraysBySplit, list[str], ArraysBySplit]:
    """Returns the images and labels by split, the class names and masks of the labelled samples."""
    pairs, class_names = select_arrays(source, split_aliases, not options.eval_preprocessing)
    images, labels = {}, {}
    for split, (x, y) in pairs.items():
        images[split] = check_images(convert_to_array(x, f"x_{split}"), split)
        labels[split] = check_labels(convert_to_array(y, f"y_{split}"), len(images[split]), split)
    check_image_shapes({split: x.shape[1:] for split, x in images.items()})
    masks, labels, names = encode_labels(labels, class_names, options.multi_label)
    images = {s: x if masks[s].all() else x[masks[s]] for s, x in images.items()}
    return images, labels, names, masks


def select_arrays(
    source: ArraySource, split_aliases: Mapping[str, list[str]], needs_train: bool
) -> tuple[dict[str, tuple[Any, Any]], list[str] | None]:
    """Returns the unconverted inputs and labels of each split, and `class_names` if present."""
    if isinstance(source, tuple) and len(source) != 2:
        raise ValueError(f"Expected a tuple (x, y). Received a tuple of length {len(source)}.")
    arrays = dict(zip("xy", source, strict=True)) if isinstance(source, tuple) else source
    unused = {key.lower(): key for key in arrays}

    def pop_value(aliases: Sequence[str], *kinds: str) -> Any:
        keys = (key.strip("_") for a in aliases for k in kinds for key in (f"{k}_{a}", f"{a}_{k}"))
        key = next((unused.pop(key) for key in keys if key in unused), None)
        with _translate_object_error(key):
            return None if key is None else arrays[key]

    pairs = {}
    for split, aliases in split_aliases.items():
        x, y = pop_value(aliases, "x", "images"), pop_value(aliases, "y", "labels")
        if x is not None and y is not None:
            pairs[split] = x, y
        elif y is not None or (split == "train" and (needs_train or x is not None)):
            raise ValueError(f"Expected arrays x_{split} and y_{split}. Received: {list(arrays)}")
        elif x is not None:
            _log.warning("Skipped x_%s, which has no labels", split)
    if not pairs:
        raise ValueError(f"Expected arrays x and y, or x_test and y_test. Received: {list(arrays)}")
    class_names = pop_value([""], "class_names")
    if unused:
        _log.warning("These arrays are not used: %s", format_names(unused.values()))
    return pairs, convert_class_names(class_names)


def convert_class_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    return _decode_strings(convert_to_array(names, "class_names")).ravel().tolist()


def check_image_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    first = next(iter(shapes))
    for split, shape in shapes.items():
        if shape != shapes[first]:
            raise ValueError(f"x_{split} has images of shape {shape}, unlike x_{first}.")


def encode_labels(
    labels: ArraysBySplit, class_names: list[str] | None, multi_label: bool | None
) -> tuple[ArraysBySplit, ArraysBySplit, list[str]]:
    """Returns each split's mask of labelled samples and their encoded labels, and the names."""
    masks = {split: np.ones(len(y), bool) for split, y in labels.items()}
    rows = [y for y in labels.values() if y.ndim == 2]
    if rows and (multi_label or not all(map(is_one_hot, rows))):
        if multi_label is False:
            raise ValueError("Expected one label per sample. Received rows that do not sum to 1.")
        names = class_names or [str(index) for index in range(rows[0].shape[1])]
        for split, y in labels.items():
            if y.shape[1:] != (len(names),):
                raise ValueError(
                    f"Expected multi-label rows in y_{split}, with a column for each of "
                    f"{len(names)} classes. Received: shape {y.shape}"
                )
        _log.info("Reading the 0/1 rows as multi-label data")
        return masks, labels, names
    labels = {split: y.argmax(axis=1) if y.ndim == 2 else y for split, y in labels.items()}
    if len({y.dtype.kind for y in labels.values() if len(y)}) > 1:
        raise ValueError("Expected labels of one type in all splits. Received strings and numbers.")
    for split in labels.keys() - {"train"} if "train" in labels else ():
        masks[split] = _find_labeled_samples(labels[split], labels["train"], split)
    return masks, *_convert_to_indices({s: y[masks[s]] for s, y in labels.items()}, class_names)


def is_one_hot(rows: np.ndarray) -> bool:
    return bool((rows.sum(axis=1) == 1).all())


def _find_labeled_samples(labels: np.ndarray, train_labels: np.ndarray, split: str) -> np.ndarray:
    """Returns a mask of labelled samples. Raises ValueError if labels are offset from training."""
    classes, mask = np.unique(train_labels), np.ones(len(labels), bool)
    are_integers = labels.dtype.kind == "i" and len(classes)
    if are_integers and _NO_LABEL not in classes and not (mask := labels != _NO_LABEL).all():
        _log.warning("Skipped %d unlabelled image(s) of x_%s", np.sum(~mask), split)
    values = np.unique(labels[mask])
    if not len(untrained := np.setdiff1d(values, classes)):
        return mask
    if len(untrained) == len(values) or (
        are_integers and np.sign(values[0] - classes[0]) == np.sign(values[-1] - classes[-1]) != 0
    ):
        raise ValueError(
            f"Expected the same labels in all splits. Received: y_{split} from {values[0]} to "
            f"{values[-1]}, but y_train from {classes[0]} to {classes[-1]}"
        )
    _log.warning("These classes have no training images: %s", format_names(untrained))
    return mask


@contextlib.contextmanager
def _translate_object_error(name: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged or contains Python objects, which are never unpickled. Save it as a "
            "numeric array, or as strings with `.astype(str)`."
        ) from error


def convert_to_array(values: Any, name: str) -> np.ndarray:
    with _translate_object_error(name):
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array


def check_images(x: np.ndarray, split: str) -> np.ndarray:
    images = x[..., None] if x.ndim == 3 else x
    if images.ndim != 4 or images.shape[3] not in (1, 3) or x.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected x_{split} to be numeric, of shape (N, H, W), (N, H, W, 1) or (N, H, W, 3). "
            f"Received: {x.dtype} of shape {x.shape}"
        )
    return images if x.dtype == "uint8" else images.astype("float32", copy=False)


def check_labels(y: np.ndarray, sample_count: int, split: str) -> np.ndarray:
    """Returns `(N,)` integers or strings, or `(N, K)` uint8 rows of 0 and 1."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    is_binary_matrix = y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
    if is_binary_matrix and len(y) == sample_count:
        return y.astype("uint8")
    if y.shape != (sample_count,):
        raise ValueError(
            f"Expected y_{split} to have one label, or a one-hot or multi-hot row of 0 and 1, for "
            f"each of {sample_count} samples. Received: shape {y.shape}"
        )
    if y.dtype.kind in "SU":
        return _decode_strings(y)
    if len(invalid := y[~np.isfinite(y) | (y != np.round(y.astype(float)))]):
        raise ValueError(f"Expected integers or strings in y_{split}. Received: {invalid[0]}")
    return y.astype("int64")


def _decode_strings(values: np.ndarray) -> np.ndarray:
    return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _convert_to_indices(
    labels: ArraysBySplit, class_names: list[str] | None
) -> tuple[ArraysBySplit, list[str]]:
    """Returns each split's labels as class indices, and the class names."""
    values = np.unique(np.concatenate(list(labels.values()))).tolist()
    if class_names is None:
        names, vocabularies = [str(value) for value in values], [values]
    else:  # The labels are the names themselves, or 0-based or 1-based indices into them.
        names = class_names
        vocabularies = [names, range(len(names)), range(1, len(names) + 1)]
    for vocabulary in vocabularies:
        indices = {value: index for index, value in enumerate(vocabulary)}
        if indices.keys() >= set(values):
            encoded = {
                s: np.array([indices[v] for v in y.tolist()], int) for s, y in labels.items()
            }
            return encoded, names
    raise ValueError(
        f"Expected labels that match or index the {len(names)} class_names. "
        f"Received: {values[0]!r} to {values[-1]!r}"
    )
