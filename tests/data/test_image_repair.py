"""Files that viewers display although Pillow rejects them by default."""

import re
import zlib

import numpy as np
import pytest
from image_files import (
    JPEG_VARIANTS,
    NOISE,
    build_exif,
    build_large_jpeg,
    build_xmp,
    encode_image,
    encode_with_xmp,
    insert_png_chunk,
    set_jpeg_size,
)
from PIL import Image, ImageCms, ImageFile, PngImagePlugin

from keras_mcvsvm.data import image_io, preprocessing

CORRUPT_EXIF = {
    "wrong signature": b"Exif\0\0not a TIFF header",
    "short header": b"Exif\0\0II*\0\x08",
    "orientation without a value": build_exif(6).replace(
        b"\x01\x12\0\x03\0\0\0\x01", b"\x01\x12\0\x03\0\0\0\0"
    ),
}


def load_pixels(content, shape=(40, 56, 3)):
    return image_io.decode_image(content, preprocessing.PreprocessingConfig(shape)).pixels


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("exif", CORRUPT_EXIF.values(), ids=CORRUPT_EXIF)
def test_corrupt_exif_is_ignored(format, exif):
    content = encode_image(NOISE, format, exif=exif, dpi=(72, 72))
    assert image_io.read_upright_size(content) == NOISE.size
    np.testing.assert_array_equal(load_pixels(content), load_pixels(encode_image(NOISE, format)))


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
@pytest.mark.parametrize("missing_bytes", [1, 2])
def test_jpeg_without_end_marker_is_decoded(variant, missing_bytes):
    content = encode_image(NOISE, "JPEG", exif=build_exif(6), **JPEG_VARIANTS[variant])
    np.testing.assert_array_equal(load_pixels(content[:-missing_bytes]), load_pixels(content))


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_truncated_jpeg_is_rejected(variant):
    content = encode_image(NOISE, "JPEG", **JPEG_VARIANTS[variant])
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[^\0\xd9]", content)]
    for length in [*range(0, len(content) - 4, 7), *marker_offsets]:
        with pytest.raises(image_io.ImageDecodeError):
            load_pixels(content[:length])


def test_png_with_large_xmp_keeps_its_orientation():
    content = encode_with_xmp("PNG", build_xmp(3, padding=2**21), compress=True)
    np.testing.assert_array_equal(load_pixels(content), np.rot90(NOISE, 2))
    with pytest.raises(image_io.ImageDecodeError, match="truncated"):
        load_pixels(content[:-500])


@pytest.mark.parametrize(
    ("chunk_type", "payload", "checksum"),
    [
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21)), None),
        (b"tEXt", b"Comment\0text", 0),
        (b"eXIf", b"corrupt", 0),
        (b"pHYs", b"\0", None),
    ],
    ids=["oversized text", "text checksum", "exif checksum", "short chunk"],
)
def test_invalid_png_metadata_is_ignored(chunk_type, payload, checksum):
    original = encode_image(NOISE.quantize(8), "PNG", transparency=1)
    content = insert_png_chunk(original, chunk_type, payload, b"IDAT", checksum)
    np.testing.assert_array_equal(load_pixels(content), load_pixels(original))


def test_png_with_large_icc_profile_is_converted():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    profile = profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    red_offset, green_offset = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    profile[red_offset], profile[green_offset] = b"gr"
    content = encode_image(NOISE, "PNG", icc_profile=bytes(profile) + bytes(2**21))
    assert np.abs(load_pixels(content) - np.array(NOISE, int)[..., [1, 0, 2]]).max() <= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("width", "height"), [(12_000, 9_000), (16_384, 12_288)])
def test_phone_jpeg_of_up_to_200_megapixels_is_decoded(width, height):
    content = build_large_jpeg(width, height, exif=build_exif(6))
    assert image_io.read_upright_size(content) == (height, width)
    for variant in (content, content[:-2]):
        pixels = load_pixels(variant, (8, 8, 3))
        assert (pixels[:, :3] == 255).all() and (pixels[:, 5:] == 0).all()
    with pytest.raises(image_io.ImageDecodeError):
        load_pixels(content[: len(content) // 2])
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 12
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20 and not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("read", [load_pixels, image_io.read_upright_size])
def test_jpeg_above_the_pixel_limit_is_rejected_by_its_header(read):
    with pytest.raises(image_io.ImageDecodeError, match="more than 250,000,000 pixels"):
        read(set_jpeg_size(encode_image(NOISE, "JPEG"), 16_000, 16_000))
