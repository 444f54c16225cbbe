"""Encoded images with unusual or corrupt metadata."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, PngImagePlugin

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype="uint8"))
JPEG_VARIANTS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_blocks": 2},
}


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def build_exif(orientation=None):
    exif = Image.Exif()
    exif[0x010F] = "Camera"
    if orientation:
        exif[0x0112] = orientation
    return exif.tobytes()


def build_xmp(orientation, padding=0):
    return b"<x:xmpmeta>" + b" " * padding + b'<a tiff:Orientation="%d"/></x:xmpmeta>' % orientation


def encode_with_xmp(format, xmp, compress=False, **options):
    if format != "PNG":
        return encode_image(NOISE, format, xmp=xmp, **options)
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", xmp.decode(), zip=compress)
    return encode_image(NOISE, format, pnginfo=info, **options)


def insert_png_chunk(content, chunk_type, payload, before=b"IEND", checksum=None):
    checksum = zlib.crc32(chunk_type + payload) if checksum is None else checksum
    chunk = struct.pack(">I4s", len(payload), chunk_type) + payload + struct.pack(">I", checksum)
    offset = content.index(before) - 4
    return content[:offset] + chunk + content[offset:]


def set_jpeg_size(content, width, height):
    offset = content.index(b"\xff\xc0") + 5
    return content[:offset] + struct.pack(">HH", height, width) + content[offset + 4 :]


def build_large_jpeg(width, height, **options):
    """A black upper half above a white lower half, built from repeated restart intervals."""
    sample = Image.new("L", (width, 16))
    sample.paste(255, (0, 8, width, 16))
    content = encode_image(
        sample.convert("RGB"), "JPEG", subsampling=0, restart_marker_rows=1, **options
    )
    scan_offset = content.index(b"\xff\xda") + 14
    rows, row_count = content[scan_offset:-2].split(b"\xff\xd0"), height // 8
    scan = b"".join(
        rows[2 * index // row_count] + bytes([0xFF, 0xD0 + index % 8]) for index in range(row_count)
    )
    return set_jpeg_size(content[:scan_offset], width, height) + scan[:-2] + b"\xff\xd9"
