"""Computes the small images by which near-duplicates are detected.

A file's signature is computed while it is decoded, so it is independent of the image size.
"""

import bisect
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_mcvsvm.data.dataset import Split
from keras_mcvsvm.data.disk_array import DiskArray
from keras_mcvsvm.data.preprocessing import PixelRange, convert_to_uint8

DETAIL_SIDE, THUMBNAIL_SIDE, MIN_THUMBNAIL_SIDE = 64, 16, 8
POOL_SIZE = 4  # Averaging this many pixels along each axis suppresses JPEG noise.
_MAX_EXACT_SIDE = 256
_LUMINANCE = np.array([0.299, 0.587, 0.114], "float32")


class FileSignature(NamedTuple):
    thumbnail: np.ndarray
    detail: np.ndarray
    size: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Signatures:
    """The signatures of N images.

    Attributes:
        thumbnails: uint8 `(N, H, W, 1 or 3)`, of at most 16x16 pixels.
        sizes: The height and width of each image before any resizing.
        digests: A 64-bit hash of each file or array.
        read_detail: Returns the grayscale 64x64 detail image for an index.
    """

    thumbnails: np.ndarray
    sizes: np.ndarray
    digests: np.ndarray
    read_detail: Callable[[int], np.ndarray]

    def subset(self, indices: np.ndarray) -> Signatures:
        arrays = self.thumbnails[indices], self.sizes[indices], self.digests[indices]
        return Signatures(*arrays, lambda index: self.read_detail(indices[index]))

    def cache_details(self, count: int) -> Signatures:
        """Returns signatures that compute each of up to `count` detail images only once."""
        details, rows = DiskArray((DETAIL_SIDE, DETAIL_SIDE), count), dict[int, int]()

        def read_detail(index: int) -> np.ndarray:
            if index in rows:
                return details.read_row(rows[index])
            rows[index] = len(rows)
            details.append(detail := self.read_detail(index))
            return detail

        return dataclasses.replace(self, read_detail=read_detail)


class SignedImages(DiskArray):
    """Decoded image files, with the signature of each."""

    def __init__(self, image_shape: tuple[int, ...], expected_count: int) -> None:
        super().__init__(image_shape, expected_count)
        self._details = DiskArray((DETAIL_SIDE, DETAIL_SIDE), expected_count)
        self._thumbnails = np.empty((expected_count, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), "uint8")
        self._sizes = np.empty((expected_count, 2), int)
        self._digests = np.empty(expected_count, "uint64")

    def set_signature(self, row: int, signature: FileSignature, digest: int) -> None:
        self._details[row] = signature.detail
        self._thumbnails[row], self._sizes[row] = signature.thumbnail, signature.size
        self._digests[row] = digest

    def read_signatures(self, rows: np.ndarray) -> Signatures:
        arrays = self._thumbnails[rows], self._sizes[rows], self._digests[rows]
        return Signatures(*arrays, lambda index: self._details.read_row(rows[index]))


def compute_file_signature(image: Image.Image, size: tuple[int, int]) -> FileSignature:
    """`image` is RGB, and may have been decoded at a fraction of its height and width `size`."""
    detail = np.asarray(_resize_to_detail(image).convert("L"))
    # Pillow's box filter rounds each area to whole pixels, which matters only for small areas.
    sides = (side * THUMBNAIL_SIDE if side < THUMBNAIL_SIDE else side for side in image.size)
    width, height = (side if side <= _MAX_EXACT_SIDE else THUMBNAIL_SIDE for side in sides)
    image = image.resize((width, height), Image.Resampling.BOX)
    thumbnail = downsample_images(np.asarray(image)[None], THUMBNAIL_SIDE, THUMBNAIL_SIDE)[0]
    return FileSignature(np.rint(thumbnail).astype("uint8"), detail, size)


def read_file_signatures(split: Split) -> Signatures | None:
    """Returns the signatures that the split's store holds, which an array does not."""
    read_signatures = getattr(split.store, "read_signatures", None)
    return read_signatures(split.rows) if read_signatures else None


def compute_signatures(splits: Iterable[Split], pixel_range: PixelRange) -> Signatures:
    """Returns the signatures of all images of `splits`, which have one source, in order."""
    parts = [
        read_file_signatures(split)
        or compute_array_signatures(
            split, pixel_range, int(select_thumbnail_sides(min(split.store.shape[1:3])))
        )
        for split in splits
        if len(split)
    ]
    return join_signatures(parts)


def select_thumbnail_sides(min_sides: int | np.ndarray) -> np.ndarray:
    """Returns the side at which the thumbnails of images with these short sides are compared."""
    return np.where(min_sides >= POOL_SIZE * THUMBNAIL_SIDE, THUMBNAIL_SIDE, MIN_THUMBNAIL_SIDE)


def join_signatures(parts: Sequence[Signatures]) -> Signatures:
    starts = np.cumsum([0, *(len(part.digests) for part in parts)]).tolist()

    def read_detail(index: int) -> np.ndarray:
        part = bisect.bisect(starts, index) - 1
        return parts[part].read_detail(index - starts[part])

    fields = ((part.thumbnails, part.sizes, part.digests) for part in parts)
    thumbnails, sizes, digests = map(np.concatenate, zip(*fields, strict=True))
    return Signatures(thumbnails, sizes, digests, read_detail)


def compute_digests(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a 64-bit hash of each image's bytes."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for chunk in chunks for image in chunk)
    return np.frombuffer(b"".join(digests), "<u8")


def downsample_images(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Averages `(N, H, W, C)` images over at most `height` by `width` equal areas."""
    count, old_height, old_width, channels = images.shape
    if old_height <= height and old_width <= width:
        return images.astype("float32")
    flattened = images.reshape(count, old_height, -1).astype("float32")
    rows = _build_pooling_matrix(old_height, height, 1) @ flattened
    pooled = (
        rows.reshape(-1, old_width * channels) @ _build_pooling_matrix(old_width, width, channels).T
    )
    return pooled.reshape(count, rows.shape[1], -1, channels)


def convert_to_grayscale(images: np.ndarray) -> np.ndarray:
    return images @ _LUMINANCE if images.shape[3] == 3 else images[..., 0].astype("float32")


@functools.lru_cache(maxsize=32)
def _build_pooling_matrix(size: int, side: int, channels: int) -> np.ndarray:
    """Returns the matrix that averages `size` pixels over at most `side` equal intervals."""
    side = min(side, size)
    coverage = np.clip(np.linspace(0, size, side + 1)[:, None] - np.arange(size), 0, 1)
    weights = (np.diff(coverage, axis=0) * side / size).astype("float32")
    return np.kron(weights, np.eye(channels, dtype="float32"))


def _resize_to_detail(image: Image.Image) -> Image.Image:
    return image.resize((DETAIL_SIDE, DETAIL_SIDE), Image.Resampling.BILINEAR)


def compute_array_signatures(split: Split, pixel_range: PixelRange, side: int) -> Signatures:
    """Returns the signatures of the model's inputs, with thumbnails of at most `side` pixels."""

    def compute_detail(index: int) -> np.ndarray:
        gray = convert_to_grayscale(split.images(np.array([index])))[0]
        return np.asarray(_resize_to_detail(Image.fromarray(convert_to_uint8(gray, pixel_range))))

    thumbnails, digests = [], []
    for chunk in split.iter_chunks():
        thumbnails.append(convert_to_uint8(downsample_images(chunk, side, side), pixel_range))
        digests.append(compute_digests([chunk]))
    sizes = np.tile(split.store.shape[1:3], (len(split), 1))
    return Signatures(np.concatenate(thumbnails), sizes, np.concatenate(digests), compute_detail)
