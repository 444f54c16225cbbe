"""Decodes labelled image files into disk-backed splits of one shape and pixel range."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from keras_mcvsvm.data import image_io
from keras_mcvsvm.data.dataset import LoadOptions, RawDataset, RawSplit, sort_class_names
from keras_mcvsvm.data.disk_array import DiskArray
from keras_mcvsvm.data.image_io import DecodedImage, ImageDecodeError, ImageSource, ValueRange
from keras_mcvsvm.data.preprocessing import UINT8_RANGE, PixelRange, PreprocessingConfig
from keras_mcvsvm.data.signatures import SignedImages
from keras_mcvsvm.formatting import escape_text, format_names
from keras_mcvsvm.progress import create_progress_bar

_log = logging.getLogger(__name__)
DEFAULT_LONGEST_SIDE = 224
MIN_PHOTO_SIDE = 64  # Smaller images are not treated as photos.
SHAPE_SAMPLE_SIZE = 32
_SIDE_STEP = 56
_DECODE_CHUNK_SIZE, _MAX_THREADS = 16, 8
_MIN_THREADED_BYTES = 8192  # Decoding a smaller file mostly holds the GIL, so threads slow it down.
_MAX_LISTED_ERRORS = 50
_MAX_16_BIT, _MAX_12_BIT = 2**16 - 1, 2**12 - 1

type Label = str | tuple[str, ...]  # A class name, or for multi-label data any number of them.
type LabeledFiles = list[tuple[Path, Label]]
type FilesBySplit = dict[str, LabeledFiles]
type DecodeResult = DecodedImage | ImageDecodeError


def load_image_splits(files: FilesBySplit, options: LoadOptions) -> RawDataset:
    """Decodes the files of each split, with one class mapping and one high-bit-depth range."""
    class_names = sort_class_names(collect_class_names(*files.values()))
    config = options.eval_preprocessing or resolve_preprocessing(files["train"], options)
    decoders = decode_splits(files, class_names, config, options)
    if options.eval_preprocessing:
        for decoder in decoders.values():
            for _, source, value_range in decoder.high_bit_depth:
                if message := image_io.describe_missing_range(source, value_range, config):
                    raise ValueError(message)
    elif deep_range := _resolve_deep_range(decoders):
        _log.info("Mapping high-bit-depth grayscale from [%.6g, %.6g] to [0, 255]", *deep_range)
        config = dataclasses.replace(config, deep_range=deep_range)
        for decoder in decoders.values():
            for row, source, _ in decoder.high_bit_depth:
                decoder.write_image(row, image_io.decode_image(source, config, config.photos))
    splits = {name: decoder.to_raw_split() for name, decoder in decoders.items()}
    return RawDataset(splits, class_names, config)


def collect_class_names(*splits: LabeledFiles) -> set[str]:
    labels = {label for split in splits for _, label in split}
    return {name for label in labels for name in ([label] if isinstance(label, str) else label)}


def resolve_preprocessing(train_files: LabeledFiles, options: LoadOptions) -> PreprocessingConfig:
    sample = train_files[:: max(1, len(train_files) // SHAPE_SAMPLE_SIZE)]
    shape = resolve_image_shape((file for file, _ in sample), options)
    return PreprocessingConfig(shape, photos=True, reduced_decoding=True)


def resolve_image_shape(sample: Iterable[ImageSource], options: LoadOptions) -> tuple[int, ...]:
    """Returns the shape that `options` sets, or else the median of `sample`, scaled down to fit."""
    if options.image_size:
        return (options.image_size, options.image_size, 3)
    if options.photo_shape:
        return (*options.photo_shape, 3)
    sizes = []
    for source in sample:
        with contextlib.suppress(ImageDecodeError):  # Decoding reports the file later.
            sizes.append(image_io.read_upright_size(source))
    size = np.median(sizes or [(DEFAULT_LONGEST_SIDE,) * 2], axis=0)
    width, height = np.maximum(1, np.round(size * min(1, DEFAULT_LONGEST_SIDE / size.max())))
    if options.standard_shape and np.round(size.min()) >= MIN_PHOTO_SIDE:
        steps = np.round(size / size.max() * DEFAULT_LONGEST_SIDE / _SIDE_STEP)
        width, height = _SIDE_STEP * np.maximum(steps, 2)
    return (int(height), int(width), 3)


def decode_splits(
    files: FilesBySplit, class_names: list[str], config: PreprocessingConfig, options: LoadOptions
) -> dict[str, SplitDecoder]:
    if not options.eval_preprocessing and (
        untrained := set(class_names) - collect_class_names(files["train"])
    ):
        _log.warning("These classes have no training images: %s", format_names(sorted(untrained)))
    _log.info("Decoding %d images at %dx%d", sum(map(len, files.values())), *config.image_shape[:2])
    class_indices = {name: index for index, name in enumerate(class_names)}

    def encode_label(label: Label) -> int | np.ndarray:
        if isinstance(label, str):
            return class_indices[label]
        row = np.zeros(len(class_names), "uint8")
        row[[class_indices[name] for name in label]] = 1
        return row

    decoders = {name: SplitDecoder(config, len(split)) for name, split in files.items()}
    for name, decoder in decoders.items():
        decoder.decode_samples((file, encode_label(label)) for file, label in files[name])
    report_unreadable_files([error for each in decoders.values() for error in each.errors], options)
    return decoders


class SplitDecoder:
    """Accumulates the decoded images of one split, and the errors of its unreadable files."""

    def __init__(self, config: PreprocessingConfig, count: int) -> None:
        self.config, self.count = config, count
        # Images that are not resized need no signatures of their own.
        self.images = (SignedImages if config.photos else DiskArray)(config.image_shape, count)
        self.labels: list[int | np.ndarray] = []
        self.digests: list[int] = []
        self.files: list[str] = []
        self.high_bit_depth: list[tuple[int, ImageSource, ValueRange]] = []
        self.errors: list[str] = []

    def decode_samples(self, samples: Iterable[tuple[ImageSource, int | np.ndarray]]) -> None:
        samples, lookahead = itertools.tee(samples)
        results = decode_images(
            (source for source, _ in lookahead), self.config, self.config.photos
        )
        progress_bar = create_progress_bar("Decoding", self.count, results)
        for result, (source, label) in zip(progress_bar, samples, strict=True):
            if isinstance(result, ImageDecodeError):
                self.errors.append(str(result))
                continue
            if result.value_range:
                self.high_bit_depth.append((len(self.labels), source, result.value_range))
            if isinstance(source, Path):
                self.files.append(str(source))
            self.write_image(len(self.labels), result)
            self.labels.append(label)
            self.digests.append(result.digest)

    def write_image(self, row: int, image: DecodedImage) -> None:
        self.images[row] = image.pixels
        if image.signature and isinstance(self.images, SignedImages):
            self.images.set_signature(row, image.signature, image.digest)

    def to_raw_split(self) -> RawSplit:
        labels, digests = np.array(self.labels, int), np.array(self.digests, "uint64")
        labels = labels.astype("uint8") if labels.ndim == 2 else labels
        return RawSplit(self.images, labels, self.files or None, digests)


def report_unreadable_files(errors: Sequence[str], options: LoadOptions) -> None:
    """Raises ValueError with `errors`, or logs them if `options.skip_unreadable` is set."""
    if not errors:
        return
    listing = "".join(f"\n  {escape_text(error)}" for error in errors[:_MAX_LISTED_ERRORS])
    if not options.skip_unreadable:
        raise ValueError(
            f"Cannot read {len(errors)} file(s). Fix them, or pass --skip-unreadable:{listing}"
        )
    _log.warning("Skipped %d unreadable file(s):%s", len(errors), listing)


def _resolve_deep_range(decoders: dict[str, SplitDecoder]) -> PixelRange | None:
    """Returns the values to map to 0 and 255, or None for the full 16 bits, as in a viewer."""
    ranges = {name: [r for _, _, r in each.high_bit_depth] for name, each in decoders.items()}
    if not (all_ranges := [r for split_ranges in ranges.values() for r in split_ranges]):
        return None
    reference = ranges["train"] or all_ranges
    low, high = min(r.low for r in reference), max(r.high for r in reference)
    if not all(r.is_integer for r in all_ranges):
        return low, high if high > low else low + 1
    if low >= 0 and high <= 255:
        return UINT8_RANGE
    is_minority = 2 * len(reference) < len(decoders["train"].labels) and high > _MAX_12_BIT
    fills_16_bits = low >= 0 and high - low > _MAX_16_BIT / 2 and high <= _MAX_16_BIT
    return None if is_minority or fills_16_bits or low == high else (low, high)


def decode_images(
    sources: Iterable[ImageSource], config: PreprocessingConfig, with_signatures: bool = False
) -> Iterator[DecodeResult]:
    """Yields the decoded image or the error for each source, in order. Uses a thread pool."""

    def try_decode(source: ImageSource) -> DecodeResult:
        try:
            return image_io.decode_image(source, config, with_signatures)
        except ImageDecodeError as error:
            return error

    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    chunks = itertools.batched(sources, _DECODE_CHUNK_SIZE, strict=False)
    with ThreadPoolExecutor(thread_count) as pool:
        for tasks in itertools.batched(chunks, 4 * thread_count, strict=False):
            map_tasks = map if _get_byte_count(tasks[0][0]) < _MIN_THREADED_BYTES else pool.map
            for results in map_tasks(lambda chunk: list(map(try_decode, chunk)), tasks):
                yield from results


def _get_byte_count(source: ImageSource) -> int:
    if isinstance(source, bytes):
        return len(source)
    return source.stat().st_size if source.is_file() else 0
