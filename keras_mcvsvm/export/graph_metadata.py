"""Reads an encoded image's orientation in a TensorFlow graph, by Pillow's rules.

TensorFlow's decoders ignore metadata. The EXIF tag takes precedence over XMP, a corrupt EXIF
header disables both, and 0 means that there is no orientation.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_mcvsvm.data.image_repair import PNG_SIGNATURE, PNG_XMP_KEYWORD
from keras_mcvsvm.ops.backend import Tensor

_EXIF_PREFIX, _JPEG_XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_JPEG_APP1_MARKER, _JPEG_SCAN_MARKER = b"\xff\xe1", b"\xff\xda"
_WEBP_HEADER_BYTES = 12
_ORIENTATION_TAG, _BYTES_PER_TAG, _MAX_TAGS = 0x112, 12, 256
_XMP_PATTERN = r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*'  # In RE2, \C matches any byte.
_TIFF_LONG_TYPE = 4
_MAX_CHUNKS = 2**16
_MAX_COMPRESSED_XMP_BYTES = 2**16  # Deflate expands this to 64 MiB at most.
# Maps a chunk's offset to the next chunk's offset, its EXIF data and its XMP data (or b"").
type ChunkParser = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


def read_bytes(content: Tensor, offset: Tensor, count: Tensor) -> Tensor:
    """Returns `content[offset : offset + count]`, which is empty for an offset past the end."""
    offset = tf.minimum(tf.cast(offset, tf.int64), _count_bytes(content))
    return tf.strings.substr(content, offset, tf.cast(count, tf.int64))


def has_bytes(content: Tensor, offset: Tensor, expected: bytes) -> Tensor:
    return read_bytes(content, offset, len(expected)) == expected


def read_uint(content: Tensor, offset: Tensor, byte_count: int, little_endian: Tensor) -> Tensor:
    """Reads an unsigned integer at each `offset`, as int64. Bytes past the end count as 0."""
    field = read_bytes(content, offset, tf.fill(tf.shape(offset), byte_count))
    digits = tf.cast(tf.io.decode_raw(field, tf.uint8, fixed_length=byte_count), tf.int64)
    weights = tf.constant([256**index for index in range(byte_count)], tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, weights, weights[::-1]), -1)


def read_jpeg_orientation(file: Tensor) -> Tensor:
    def parse_segment(offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        marker, length = read_uint(file, offset, 2, False), read_uint(file, offset + 2, 2, False)
        # Fill bytes and stray bytes between segments are skipped one at a time.
        is_segment = (marker > 0xFF00) & (marker < 0xFFFF)
        next_offset = tf.where(is_segment, offset + 2 + length, offset + 1)
        is_last = has_bytes(file, offset, _JPEG_SCAN_MARKER)
        payload = _read_payload(file, offset, _JPEG_APP1_MARKER, offset + 4, length - 2)
        exif, xmp = (
            _read_payload(payload, 0, prefix, len(prefix), length)
            for prefix in (_EXIF_PREFIX, _JPEG_XMP_PREFIX)
        )
        return tf.where(is_last, _count_bytes(file), next_offset), exif, xmp

    return _parse_orientation(*_find_metadata(file, 2, parse_segment))


def read_png_orientation(file: Tensor) -> Tensor:
    def parse_chunk(offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        length = read_uint(file, offset, 4, False)
        exif = _read_payload(file, offset + 4, b"eXIf", offset + 8, length)
        xmp = _read_payload(file, offset + 4, b"iTXt" + PNG_XMP_KEYWORD, offset + 8, length)
        is_last = has_bytes(file, offset + 4, b"IEND")
        return tf.where(is_last, _count_bytes(file), offset + length + 12), exif, xmp

    exif, xmp = _find_metadata(file, len(PNG_SIGNATURE), parse_chunk)

    def decompress_xmp() -> Tensor:
        # Keyword, compression flag, compression method, language tag and translated keyword.
        compressed = tf.strings.regex_replace(xmp, r"^[^\0]*\0\x01\0[^\0]*\0[^\0]*\0", "", False)
        return tf.io.decode_compressed(compressed, "ZLIB")

    is_compressed = has_bytes(xmp, len(PNG_XMP_KEYWORD), b"\1\0")
    is_small = _count_bytes(xmp) <= _MAX_COMPRESSED_XMP_BYTES
    return _parse_orientation(exif, tf.cond(is_compressed & is_small, decompress_xmp, lambda: xmp))


def read_webp_orientation(file: Tensor) -> Tensor:
    def parse_chunk(offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        length = read_uint(file, offset + 4, 4, True)
        exif, xmp = (
            _read_payload(file, offset, name, offset + 8, length) for name in (b"EXIF", b"XMP ")
        )
        return offset + 8 + length + length % 2, exif, xmp

    return _parse_orientation(*_find_metadata(file, _WEBP_HEADER_BYTES, parse_chunk))


def _count_bytes(content: Tensor) -> Tensor:
    return tf.cast(tf.strings.length(content), tf.int64)


def _read_payload(
    content: Tensor, name_offset: Tensor, name: bytes, offset: Tensor, length: Tensor
) -> Tensor:
    """Returns `length` bytes from `offset` if `name` is at `name_offset`, and b"" otherwise."""
    is_match = has_bytes(content, name_offset, name)
    return read_bytes(content, offset, length * tf.cast(is_match, tf.int64))


def _find_metadata(file: Tensor, start: int, parse_chunk: ChunkParser) -> tuple[Tensor, Tensor]:
    """Scans the chunks from `start`. Returns the first EXIF block and the last XMP packet."""

    def visit_chunk(offset: Tensor, exif: Tensor, xmp: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        next_offset, chunk_exif, chunk_xmp = parse_chunk(offset)
        exif = tf.where(exif == b"", chunk_exif, exif)
        return tf.ensure_shape(next_offset, ()), exif, tf.where(chunk_xmp == b"", xmp, chunk_xmp)

    _, exif, xmp = tf.while_loop(
        lambda offset, *_: offset < _count_bytes(file),
        visit_chunk,
        (tf.constant(start, tf.int64), tf.constant(b""), tf.constant(b"")),
        maximum_iterations=_MAX_CHUNKS,
    )
    return exif, xmp


def _parse_orientation(exif: Tensor, xmp: Tensor) -> Tensor:
    exif = tf.strings.regex_replace(exif, r"^(Exif\0\0)+", "", replace_global=False)
    little_endian = has_bytes(exif, 0, b"II*\0")
    is_valid = little_endian | has_bytes(exif, 0, b"MM\0*")
    table_offset = read_uint(exif, 4, 4, little_endian)
    tag_count = tf.minimum(read_uint(exif, table_offset, 2, little_endian), _MAX_TAGS)
    tag_offsets = table_offset + 2 + _BYTES_PER_TAG * tf.range(tag_count)
    is_orientation = read_uint(exif, tag_offsets, 2, little_endian) == _ORIENTATION_TAG

    def read_exif_value() -> Tensor:
        offset = tf.boolean_mask(tag_offsets, is_orientation)[-1]
        is_long = read_uint(exif, offset + 2, 2, little_endian) == _TIFF_LONG_TYPE
        return tf.where(is_long, *(read_uint(exif, offset + 8, n, little_endian) for n in (4, 2)))

    def read_xmp_value() -> Tensor:
        digit = tf.strings.regex_replace(xmp, _XMP_PATTERN, r"\1", replace_global=False)
        return tf.strings.to_number(tf.where(digit == xmp, b"0", digit), tf.int64)

    orientation = tf.cond(tf.reduce_any(is_orientation), read_exif_value, read_xmp_value)
    return orientation * tf.cast(is_valid | (exif == b""), tf.int64)
