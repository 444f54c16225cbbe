"""Loads data as 0.2 and 0.3 did. A run resumes only on data with its stored fingerprint."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_mcvsvm.data import image_loader, preprocessing, readers, splitting
from keras_mcvsvm.data.dataset import Dataset, LoadOptions, RawDataset, RawSplit, Source
from keras_mcvsvm.data.directory_scan import scan_directory
from keras_mcvsvm.data.readers import arrays, fer2013
from keras_mcvsvm.data.split_detection import detect_split_name, detect_splits, list_labeled_files
from keras_mcvsvm.migrations.duplicates import assign_legacy_groups
from keras_mcvsvm.migrations.label_tables import read_legacy_tables
from keras_mcvsvm.training.settings import LABEL_SETTINGS
from keras_mcvsvm.validation import check_choice, raise_invalid_argument

# The split names that 0.2 recognized, in directory names and in array keys.
_SPLIT_DIRECTORIES = ("train", "training", "val", "valid", "validation", "test", "testing")
_SPLIT_ALIASES = {
    "train": ["train", "", "training"],
    "val": ["val", "valid", "validation"],
    "test": ["test"],
}


def load_legacy_dataset(source: Source, options: LoadOptions, method: int) -> Dataset:
    """Loads `source` with the pixels, class order and splits of `method` 2 (0.2) or 3 (0.3)."""
    check_choice("method", method, (2, 3))
    if isinstance(source, Dataset):
        return source
    for name in LABEL_SETTINGS:
        if value := getattr(options, name):
            raise_invalid_argument(name, "unset to resume the work of an earlier version", value)
    options = dataclasses.replace(options, groups=False)
    if method == 2:
        return _split_dataset(_read_source(source, options))
    # 0.3 gave no standard shape to images whose short side is under 64 after downscaling.
    raw = _read_method_3(source, dataclasses.replace(options, standard_shape=False))
    is_large = min(raw.preprocessing.image_shape[:2]) >= image_loader.MIN_PHOTO_SIDE
    if options.standard_shape and is_large:
        raw = _read_method_3(source, options)
    return splitting.split_dataset(raw, find_groups=assign_legacy_groups)


def _read_method_3(source: Any, options: LoadOptions) -> RawDataset:
    """0.3 read no table in a directory but Roboflow's, and took every directory for a class."""
    path = readers.locate_source(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        tree = scan_directory(path)
        tables = [file for each in tree.walk() if (file := each.path / "_classes.csv").exists()]
        files = read_legacy_tables(tables) if tables else detect_splits(tree)
    elif path and _is_label_table(path):
        files = read_legacy_tables([path])
    else:
        return readers.read_source(source, options)
    return image_loader.load_image_splits(files, options)


def _is_label_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not fer2013.find_header(path)


def _read_source(source: Any, options: LoadOptions) -> RawDataset:
    if source is None:
        return arrays.read_digits()
    if isinstance(source, tuple | Mapping):
        return _read_arrays(source, options)
    if (path := readers.locate_source(source)) is None:
        return _read_tfds(readers.get_tfds_builder(source), options)
    if path.is_dir():
        return _load_image_splits(_list_directory_splits(path), options)
    match path.suffix.lower():
        case ".npz":
            with arrays.open_npz(path) as content:
                return _read_arrays(content, options)
        case ".mat":
            return _read_arrays(arrays.load_svhn_arrays(path), options)
    if _is_label_table(path):
        return _load_image_splits(read_legacy_tables([path]), options)
    return readers.read_source(path, options)


def _read_arrays(source: arrays.ArraySource, options: LoadOptions) -> RawDataset:
    """0.2 took any values within a standard range for pixels, and converted no split."""
    images, labels, class_names, _ = arrays.extract_splits(source, options, _SPLIT_ALIASES)
    ranges = {
        split: next(iter(preprocessing.list_enclosing_ranges(x, split)), None)
        for split, x in images.items()
        if len(x)
    }
    if ranges and all(ranges.values()):
        ranges = dict.fromkeys(ranges, min(filter(None, ranges.values())))
    config = preprocessing.unify_pixel_ranges(images, ranges)
    return RawDataset({s: RawSplit(images[s], labels[s]) for s in images}, class_names, config)


def _read_tfds(builder: Any, options: LoadOptions) -> RawDataset:
    """0.2 resized no fixed-size image, transposed none and renamed no split."""
    from keras_mcvsvm.data.readers import tfds

    tfds.prepare_builder(builder)
    config = tfds.resolve_preprocessing(builder, options, max_side=math.inf)
    return tfds.decode_splits(builder, dataclasses.replace(config, reduced_decoding=False), options)


def _list_directory_splits(root: Path) -> image_loader.FilesBySplit:
    """0.2 detected splits by name alone, and only among the children of `root`."""
    tree = scan_directory(root)
    children = [child for child in tree.children if child.name.lower() in _SPLIT_DIRECTORIES]
    splits = {str(detect_split_name(child.name.lower())): child for child in children}
    if "train" not in splits or not splits["train"].children:
        splits = {"train": tree}
    return {name: list_labeled_files(split) for name, split in splits.items()}


def _load_image_splits(files: image_loader.FilesBySplit, options: LoadOptions) -> RawDataset:
    """0.2 sorted classes as strings, decoded JPEGs at full size and had no `deep_range`."""
    class_names = sorted(image_loader.collect_class_names(*files.values()))
    config = image_loader.resolve_preprocessing(files["train"], options)
    config = dataclasses.replace(config, reduced_decoding=False)
    decoders = image_loader.decode_splits(files, class_names, config, options)
    return RawDataset({s: each.to_raw_split() for s, each in decoders.items()}, class_names, config)


def _split_dataset(raw: RawDataset) -> Dataset:
    """0.2 shuffled by index, grouped only identical images and hashed no split assignment."""
    splits, digests = splitting.create_supplied_splits(raw, assign_legacy_groups)
    fingerprint = splitting.hash_content(splits, digests, raw.class_names).hexdigest()
    for name in splitting.list_missing_splits(splits):
        groups = digests["train"][splits["train"].rows]
        unique_indices = np.sort(np.unique(groups, return_index=True)[1])
        order = np.random.RandomState(0).permutation(unique_indices)
        splits |= splitting.hold_out_split(splits["train"], name, order, groups)
    return splitting.create_dataset(raw, splits, fingerprint)
