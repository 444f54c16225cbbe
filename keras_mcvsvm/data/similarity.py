"""Compares image signatures, first by their thumbnails and then by their detail images.

Two images are similar if the RMS and the maximum difference of their thumbnails are small relative
to their contrast. Their distance is the largest difference of their detail images that blur does
not explain. Text or a scratch makes it large, while re-encoding and resizing do not.
"""

import functools
from collections.abc import Iterator

import numpy as np

from keras_mcvsvm.data.neighbors import find_neighbors
from keras_mcvsvm.data.signatures import (
    DETAIL_SIDE,
    MIN_THUMBNAIL_SIDE,
    THUMBNAIL_SIDE,
    Signatures,
    convert_to_grayscale,
    downsample_images,
    select_thumbnail_sides,
)

COARSE_SIDE = 4  # Colour, which JPEG subsamples, is compared at this resolution.
COARSE_TOLERANCE = 3.0  # The RMS tolerance at that resolution. All are in 8-bit levels.
# The RMS tolerance of thumbnails is a fraction of the contrast, plus an absolute term.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.1, 0.5
_PEAK_FACTOR = 5  # The maximum difference may be this multiple of the RMS tolerance.
# A detail pixel is compared only where it averages this many source pixels along each axis.
_MIN_DETAIL_POOL_SIZE = 3
_BLUR_FRACTION = 0.15  # Blur changes a pixel by up to this fraction of its neighbourhood's range.
_MAX_DISTANCE = 6.0  # Between near-duplicates of one size.
_SMALL_SIDE, _SMALL_FACTOR = 96, 3  # JPEG noise is larger relative to a small image.
_RESIZED_FACTOR = 6  # Resizing without antialiasing displaces edges.
MIN_DISTANCE = 0.25  # Below the rounding error of detail images.
_CHUNK_SIZE = 256


def find_similar_pairs(first: Signatures, second: Signatures | None = None) -> np.ndarray:
    """Returns index pairs into `first` and `second`, or unordered pairs within `first`."""
    groups = [first] if second is None else [first, second]
    height, width = np.min(
        [(MIN_THUMBNAIL_SIDE,) * 2, *(each.thumbnails.shape[1:3] for each in groups)], axis=0
    )
    points = np.concatenate([compute_descriptors(g.thumbnails, height, width) for g in groups])
    # Pooling cannot increase an RMS difference, but it lowers the contrast, hence the factor 2.
    radii = 2 * _compute_tolerances(points.std(axis=1)) * np.sqrt(points.shape[1])
    if second is None:
        pairs = np.unique(np.sort(find_neighbors(points, radii)), axis=0)
    else:
        pairs = find_neighbors(points, radii, len(first.sizes)) - [0, len(first.sizes)]
    return pairs[are_similar(first, second or first, pairs)]


def compute_descriptors(thumbnails: np.ndarray, height: int, width: int) -> np.ndarray:
    """Returns each thumbnail's grayscale pixels at a lower resolution, as a vector."""
    chunks = np.split(thumbnails, range(4096, len(thumbnails), 4096))
    coarse = [convert_to_grayscale(downsample_images(chunk, height, width)) for chunk in chunks]
    return np.concatenate(coarse).reshape(len(thumbnails), -1)


def are_similar(first: Signatures, second: Signatures, pairs: np.ndarray) -> np.ndarray:
    """Returns a mask of the `pairs` whose thumbnails match."""
    min_sides = np.minimum(first.sizes[pairs[:, 0]], second.sizes[pairs[:, 1]]).min(axis=1)
    shapes = select_thumbnail_sides(min_sides)[:, None]
    shapes = np.minimum(shapes, np.minimum(first.thumbnails.shape, second.thumbnails.shape)[1:3])
    mask = np.zeros(len(pairs), bool)
    for rows, shape in _iter_chunks(shapes):
        a = downsample_images(first.thumbnails[pairs[rows, 0]], *shape)
        b = downsample_images(second.thumbnails[pairs[rows, 1]], *shape)
        if a.shape != b.shape:
            a, b = (convert_to_grayscale(images)[..., None] for images in (a, b))
        coarse_error = convert_to_grayscale(downsample_images(a - b, COARSE_SIDE, COARSE_SIDE))
        is_close = np.square(coarse_error).mean(axis=(1, 2)) <= COARSE_TOLERANCE**2
        mask[rows] = is_close & match_thumbnails(a, b)
    return mask


def match_thumbnails(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first_gray, second_gray = convert_to_grayscale(first), convert_to_grayscale(second)
    contrast = np.minimum(first_gray.std(axis=(1, 2)), second_gray.std(axis=(1, 2)))
    tolerance, gray_error = _compute_tolerances(contrast), np.abs(first_gray - second_gray)
    color_error = downsample_images(first.astype("float32") - second, COARSE_SIDE, COARSE_SIDE)
    return (
        (np.square(gray_error).mean(axis=(1, 2)) <= tolerance**2)
        & (gray_error.max(axis=(1, 2)) <= _PEAK_FACTOR * tolerance)
        & (np.square(color_error).mean(axis=(1, 2, 3)) <= (tolerance + COARSE_TOLERANCE) ** 2)
    )


def compute_distances(first: Signatures, second: Signatures, pairs: np.ndarray) -> np.ndarray:
    """Returns the distance of each pair, at the resolution that its smaller image supports."""
    sizes = np.minimum(first.sizes[pairs[:, 0]], second.sizes[pairs[:, 1]])
    sides = 2 ** np.floor(np.log2(sizes / _MIN_DETAIL_POOL_SIZE))
    distances = np.empty(len(pairs), "float32")
    for rows, shape in _iter_chunks(np.clip(sides, THUMBNAIL_SIDE, DETAIL_SIDE).astype(int)):
        a, b = (
            downsample_images(np.stack([*map(each.read_detail, indices)])[..., None], *shape)[
                ..., 0
            ]
            for each, indices in ((first, pairs[rows, 0]), (second, pairs[rows, 1]))
        )
        error = a - b
        error -= error.mean(axis=(1, 2), keepdims=True)  # Codecs shift the brightness slightly.
        excess = np.abs(error) - _BLUR_FRACTION * _compute_local_ranges((a + b) / 2)
        distances[rows] = excess.max(axis=(1, 2))
    return np.maximum(distances, MIN_DISTANCE)


def compute_max_distances(first: Signatures, second: Signatures, pairs: np.ndarray) -> np.ndarray:
    """Returns the distance that re-encoding and resizing can cause, for each pair."""
    a, b = first.sizes[pairs[:, 0]], second.sizes[pairs[:, 1]]
    factors = np.where((a == b).all(axis=1), 1, _RESIZED_FACTOR)
    return factors * compute_reencoding_distances(np.minimum(a, b))


def compute_reencoding_distances(sizes: np.ndarray) -> np.ndarray:
    """Returns the distance that re-encoding alone can cause, for each height and width."""
    return _MAX_DISTANCE * np.where(sizes.min(axis=1) < _SMALL_SIDE, _SMALL_FACTOR, 1)


def _compute_tolerances(contrast: np.ndarray) -> np.ndarray:
    return _RELATIVE_TOLERANCE * contrast + _ABSOLUTE_TOLERANCE


def _compute_local_ranges(images: np.ndarray) -> np.ndarray:
    """Returns the range of each pixel's 3x3 neighbourhood, faster than `scipy.ndimage` does."""
    padded, extremes = np.pad(images, ((0, 0), (1, 1), (1, 1)), "edge"), []
    for select in (np.maximum, np.minimum):
        rows = functools.reduce(select, (padded[:, :-2], padded[:, 1:-1], padded[:, 2:]))
        extremes.append(functools.reduce(select, (rows[..., :-2], rows[..., 1:-1], rows[..., 2:])))
    return extremes[0] - extremes[1]


def _iter_chunks(shapes: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Yields the indices of a few equal rows of `shapes`, and that shape."""
    for height, width in set(map(tuple, shapes.tolist())):
        rows = np.flatnonzero((shapes == (height, width)).all(axis=1))
        for start in range(0, len(rows), _CHUNK_SIZE):
            yield rows[start : start + _CHUNK_SIZE], (height, width)
