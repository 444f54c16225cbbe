"""Identifies an encoded image's format in a TensorFlow graph, and reads its size."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_mcvsvm import limits
from keras_mcvsvm.data import image_repair
from keras_mcvsvm.export import graph_metadata
from keras_mcvsvm.export.graph_metadata import has_bytes, read_uint
from keras_mcvsvm.ops.backend import Tensor

_PNG_SIZE_OFFSETS = (16, 20)
_BMP_SIZE_OFFSET, _BMP_FORMAT_OFFSET = 18, 28
# 24 bits per pixel, uncompressed. TensorFlow ignores the palette or bit masks of other variants.
_BMP_RGB_FORMAT = b"\x18\0\0\0\0\0"


class ImageFormat(NamedTuple):
    """The functions take a file's content. `read_size` returns the two sides, as int64."""

    has_signature: Callable[[Tensor], Tensor]
    read_size: Callable[[Tensor], Tensor]
    read_orientation: Callable[[Tensor], Tensor] = lambda _: tf.constant(0, tf.int64)
    max_pixels: int = limits.MAX_PIXELS


def _read_sides(
    file: Tensor, offsets: tuple[int, int], byte_count: int, little_endian: bool = True
) -> Tensor:
    return tf.stack([read_uint(file, offset, byte_count, little_endian) for offset in offsets])


def _read_webp_size(file: Tensor) -> Tensor:
    # The extended, lossless and lossy formats each store the size in their own layout.
    extended_size = _read_sides(file, (24, 27), 3) + 1
    lossless_size = _read_sides(file, (21, 22), 3) // [1, 2**6] % 2**14 + 1
    lossy_size = _read_sides(file, (26, 28), 2) % 2**14
    simple_size = tf.where(has_bytes(file, 12, b"VP8L"), lossless_size, lossy_size)
    return tf.where(has_bytes(file, 12, b"VP8X"), extended_size, simple_size)


def _read_bmp_size(file: Tensor) -> Tensor:
    size = tf.io.decode_raw(tf.strings.substr(file, _BMP_SIZE_OFFSET, 8), tf.int32)
    return tf.abs(tf.cast(size, tf.int64))  # A top-down file has a negative height.


JPEG = ImageFormat(
    lambda file: has_bytes(file, 0, image_repair.JPEG_SIGNATURE),
    lambda file: tf.image.extract_jpeg_shape(file, tf.int64)[:2],
    graph_metadata.read_jpeg_orientation,
    limits.MAX_JPEG_PIXELS,
)
PNG = ImageFormat(
    lambda file: has_bytes(file, 0, image_repair.PNG_SIGNATURE),
    lambda file: _read_sides(file, _PNG_SIZE_OFFSETS, 4, little_endian=False),
    graph_metadata.read_png_orientation,
)
WEBP = ImageFormat(
    lambda file: has_bytes(file, 0, b"RIFF") & has_bytes(file, 8, b"WEBP"),
    _read_webp_size,
    graph_metadata.read_webp_orientation,
)
BMP = ImageFormat(lambda file: has_bytes(file, 0, b"BM"), _read_bmp_size)
RGB_BMP = ImageFormat(
    lambda file: BMP.has_signature(file) & has_bytes(file, _BMP_FORMAT_OFFSET, _BMP_RGB_FORMAT),
    _read_bmp_size,
)
