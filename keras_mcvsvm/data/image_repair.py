"""Byte-level handling of valid or viewable JPEG and PNG files that Pillow rejects.

Pillow's own switches (`MAX_IMAGE_PIXELS`, `LOAD_TRUNCATED_IMAGES`, `MAX_TEXT_CHUNK`) are
process-wide, so setting them would disable these checks for the calling program too.
"""

import io
import math
import re
import struct
import zlib
from typing import BinaryIO, NamedTuple

from PIL import Image, ImageFile

from keras_mcvsvm import limits

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
JPEG_SIGNATURE, JPEG_END_MARKER = b"\xff\xd8\xff", b"\xff\xd9"
# A decoder skips these bytes after a complete scan, and decodes them as pixels otherwise.
# They differ from the zero bits that libjpeg substitutes for missing data, and hold no marker.
JPEG_FILLER = bytes(range(0x80, 0xFF))
LARGE_JPEG_SCALE = 4  # Divides the sides of a JPEG with more than `limits.MAX_PIXELS` pixels.
_JPEG_LOOKAHEAD_BYTES = 8
_PROGRESSIVE_FRAME_MARKER = 0xC2
_FRAME_MARKERS = (0xC0, 0xC1, _PROGRESSIVE_FRAME_MARKER)
_TABLE_AND_METADATA_MARKERS = (0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE)
_FRAME_HEADER = struct.Struct(">xBHxHHB")  # Marker, length, height, width, component count.
_FRAME_SIZE_OFFSET = 5
_SCAN_HEADER = re.compile(
    rb"\xff\xda\0(?:\x08\x01.{2}|\x0a\x02.{4}|\x0c\x03.{6}|\x0e\x04.{8})...", re.S
)
_COEFFICIENTS_PER_BLOCK = 64
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_MAX_METADATA_BYTES = 64 * 2**20


class JpegFrame(NamedTuple):
    """A JPEG's start-of-frame segment."""

    offset: int
    width: int
    height: int
    component_count: int
    is_progressive: bool

    @property
    def is_large(self) -> bool:
        return self.width * self.height > limits.MAX_PIXELS


def read_jpeg_frame(file: BinaryIO) -> JpegFrame | None:
    """Returns the frame header, or None if `file` is not a well-formed JPEG.

    Raises ValueError if it declares more than `limits.MAX_JPEG_PIXELS` pixels.
    """
    file.seek(0)
    if file.read(len(JPEG_SIGNATURE)) != JPEG_SIGNATURE:
        return None
    offset = file.seek(2)
    while len(header := file.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size and header[0] == 0xFF:
        marker, length, height, width, component_count = _FRAME_HEADER.unpack(header)
        if marker in _FRAME_MARKERS:
            if width * height > limits.MAX_JPEG_PIXELS:
                raise ValueError(f"more than {limits.MAX_JPEG_PIXELS:,} pixels")
            is_progressive = marker == _PROGRESSIVE_FRAME_MARKER
            return JpegFrame(offset, width, height, component_count, is_progressive)
        if marker == 0xFF:  # A fill byte.
            offset = file.seek(offset + 1)
        elif marker in _TABLE_AND_METADATA_MARKERS and length >= 2:
            offset = file.seek(offset + 2 + length)
        else:  # libjpeg might find a different frame header.
            break
    return None


def open_jpeg_header(content: bytes, frame: JpegFrame) -> ImageFile.ImageFile:
    """Parses the mode and metadata. The size is replaced by 1x1 to pass Pillow's pixel limit."""
    start = frame.offset + _FRAME_SIZE_OFFSET
    patched = content[:start] + struct.pack(">HH", 1, 1) + content[start + 4 :]
    return Image.open(io.BytesIO(patched), formats=["JPEG"])


def decode_jpeg(content: bytes, frame: JpegFrame) -> Image.Image:
    """Decodes a JPEG of any size. One above `limits.MAX_PIXELS` is scaled down by the decoder."""
    header = open_jpeg_header(content, frame)
    if not header.tile:
        raise ValueError("image file is truncated before its first scan")
    scale = LARGE_JPEG_SCALE if frame.is_large else 1
    size = math.ceil(frame.width / scale), math.ceil(frame.height / scale)
    modes = header.tile[0].args
    assert isinstance(modes, tuple)
    image = Image.frombytes(header.mode, size, content, "jpeg", *modes, scale)
    image.info = header.info
    return image


def terminate_jpeg(content: bytes, frame: JpegFrame) -> bytes:
    """Makes a JPEG without an end marker decodable, unless image data is missing too.

    Appending the marker unconditionally would make libjpeg fill missing data with gray.
    """
    content = content.removesuffix(JPEG_END_MARKER[:1])
    terminated, padded = content + JPEG_END_MARKER, content + JPEG_FILLER + JPEG_END_MARKER
    is_scan_missing = frame.is_progressive and not _has_all_scans(content, frame)
    if is_scan_missing or decode_jpeg(terminated, frame) != decode_jpeg(padded, frame):
        raise ValueError("image file is truncated")
    # A baseline JPEG needs no marker, and without one a missing restart interval stays an error.
    return terminated if frame.is_progressive else content + bytes(_JPEG_LOOKAHEAD_BYTES)


def _has_all_scans(content: bytes, frame: JpegFrame) -> bool:
    """Whether the scan headers cover the lowest bit of every coefficient of every component."""
    coefficient_count = 0
    for header in _SCAN_HEADER.findall(content, frame.offset):
        component_count, (first, last, bit_positions) = header[4], header[-3:]
        if bit_positions & 0x0F == 0:
            coefficient_count += component_count * (last - first + 1)
    return coefficient_count >= _COEFFICIENTS_PER_BLOCK * frame.component_count


def split_png_metadata(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Returns the PNG without metadata chunks, and its EXIF, XMP and ICC data as `Image.info`."""
    pixel_chunks, offset = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    metadata: dict[str, tuple[bytes, bool]] = {}  # The values are (payload, is_compressed).
    while offset + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk = content[offset : offset + length + 12]
        payload = chunk[8:-4]
        offset += len(chunk)
        if chunk_type in _PNG_PIXEL_CHUNKS:
            pixel_chunks.append(chunk)
        elif chunk_type == b"eXIf":
            metadata["exif"] = payload, False
        elif chunk_type == b"iCCP":
            metadata["icc_profile"] = payload.partition(b"\0")[2][1:], True
        elif chunk_type == b"iTXt" and payload.startswith(PNG_XMP_KEYWORD):
            fields = payload.removeprefix(PNG_XMP_KEYWORD)
            metadata["xmp"] = fields[2:].split(b"\0", 2)[-1], fields.startswith(b"\1")
    info = {
        key: _decompress_metadata(payload) if is_compressed else payload
        for key, (payload, is_compressed) in metadata.items()
    }
    return b"".join(pixel_chunks), info


def _decompress_metadata(payload: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(payload, _MAX_METADATA_BYTES)
    except zlib.error:
        return b""
