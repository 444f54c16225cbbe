"""A SavedModel's decoding and resizing must give the same pixels as `predict`."""

import struct

import keras
import numpy as np
import pytest
import tensorflow as tf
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
from PIL import Image

import keras_mcvsvm as km
from keras_mcvsvm.data import image_io
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.export import graph_decoding

SHAPE = (10, 14, 3)
FORMATS = ["JPEG", "PNG", "WEBP"]
pytestmark = pytest.mark.xdist_group("graph_decoding")


@pytest.fixture(scope="module")
def identity_model(tmp_path_factory):
    """A SavedModel whose scores are its input pixels."""
    path = tmp_path_factory.mktemp("graph_decoding") / "saved_model"
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten()])
    km.export_saved_model(model, path, resize="load_data", pixel_range=(0, 255))
    return tf.saved_model.load(str(path))


@pytest.fixture
def serve_pixels(identity_model):
    signature = identity_model.signatures["serving_bytes"]
    return lambda files: signature(image_bytes=tf.constant(files))["scores"].numpy()


def decode_with_pillow(file):
    return image_io.decode_image(file, PreprocessingConfig(SHAPE)).pixels.ravel()


def assert_matches_pillow(serve_pixels, files):
    expected = [decode_with_pillow(file) for file in files]
    errors = np.abs(serve_pixels(files) - expected).max(axis=1)
    assert (errors <= 2).all(), errors


def generate_file_variants():
    """Yields every EXIF orientation in both byte orders, and every colour mode."""
    rng = np.random.default_rng(0)
    rgba = Image.fromarray(rng.integers(256, size=(6, 9, 4), dtype="uint8"))
    rgb = rgba.convert("RGB").resize((27, 18))
    for orientation in range(1, 9):
        width_tag, orientation_tag = (0x100, 3, 1, 6, 0), (0x112, 3, 1, orientation, 0)
        for order, prefix in (("<", b"Exif\0\0II"), (">", b"Exif\0\0MM")):
            layout = f"{order}HIH{2 * 'HHIHH'}I"
            exif = prefix + struct.pack(layout, 42, 8, 2, *width_tag, *orientation_tag, 0)
            yield encode_image(rgb, "JPEG", exif=exif)
        yield encode_image(rgb, "PNG", exif=exif)
    yield from (encode_image(rgba.convert(mode), "PNG") for mode in ("RGBA", "LA", "L", "P", "1"))
    yield from (encode_image(rgb.convert(mode), "JPEG") for mode in ("L", "CMYK"))
    yield encode_image(rgb.quantize(4), "PNG")
    yield encode_image(rgb.quantize(4), "PNG", transparency=1)
    yield encode_image(Image.fromarray(rng.integers(7000, 9000, (6, 9), dtype="uint16")), "PNG")


@pytest.mark.parametrize(("channel_count", "deep_range"), [(3, None), (1, (7200, 8800))])
def test_orientations_and_color_modes_match_pillow(channel_count, deep_range):
    files = list(generate_file_variants())
    config = PreprocessingConfig((8, 10, channel_count), deep_range=deep_range)
    decode = tf.function(lambda x: graph_decoding.decode_files(x, config), autograph=False)
    expected = np.stack([image_io.decode_image(file, config).pixels for file in files])
    assert np.abs(decode(tf.constant(files)) - expected).max() <= 2


@pytest.mark.parametrize("size", [(5, 7), SHAPE[:2], (61, 200)])
def test_resize_matches_pillow(identity_model, size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype="uint8")
    expected = decode_with_pillow(encode_image(Image.fromarray(image), "PNG"))
    outputs = identity_model.signatures["serving_default"](images=tf.constant(image[None]))
    errors = np.abs(outputs["scores"].numpy() - expected)
    assert errors.max() <= 1 and errors.mean() < 0.1


@pytest.mark.parametrize("format", FORMATS)
def test_xmp_orientation_is_applied(serve_pixels, format):
    files = [encode_with_xmp(format, build_xmp(orientation)) for orientation in range(10)]
    files += [
        encode_with_xmp(format, "é\n<tiff:Orientation>8</tiff:Orientation>\n".encode()),
        encode_with_xmp(format, b"<x:xmpmeta/>"),
        encode_with_xmp(format, build_xmp(6), exif=build_exif()),
        encode_with_xmp(format, build_xmp(6), exif=build_exif(1)),
        encode_with_xmp(format, build_xmp(6), exif=build_exif(3)),
        encode_with_xmp(format, build_xmp(6), exif=b"Exif\0\0corrupt header"),
    ]
    assert_matches_pillow(serve_pixels, files)


@pytest.mark.parametrize("compress", [False, True])
def test_orientation_in_large_png_xmp_is_applied(serve_pixels, compress):
    content = encode_with_xmp("PNG", build_xmp(6, padding=2**20), compress)
    assert_matches_pillow(serve_pixels, [content])


def test_png_exif_after_the_pixels_is_applied(serve_pixels):
    content = encode_image(NOISE.resize((400, 400)), "PNG", compress_level=0)
    assert_matches_pillow(serve_pixels, [insert_png_chunk(content, b"eXIf", build_exif(6)[6:])])


def test_jpeg_exif_is_read_from_its_segment_only(serve_pixels):
    content = encode_image(NOISE, "JPEG", exif=build_exif(6))
    large_comments = 3 * (b"\xff\xfe\xff\xff" + bytes(0xFFFD))
    files = [
        content[:2] + large_comments + b"\xff\xff" + content[2:],
        encode_image(NOISE, "JPEG", comment=build_exif(6)),
        encode_image(NOISE, "JPEG") + content,
    ]
    assert_matches_pillow(serve_pixels, files)


def test_exif_orientation_of_type_long_is_applied(serve_pixels):
    exif = b"Exif\0\0MM" + struct.pack(">HIHHHIII", 42, 8, 1, 0x112, 4, 1, 6, 0)
    assert_matches_pillow(serve_pixels, [encode_image(NOISE, "JPEG", exif=exif)])


def test_webp_and_bmp_are_decoded_in_a_mixed_batch(serve_pixels):
    translucent = NOISE.copy()
    translucent.putalpha(NOISE.getchannel("R"))
    files = [
        encode_image(image, "WEBP", **options)
        for image in (NOISE, translucent)
        for options in (
            {},
            {"lossless": True},
            {"exif": build_exif(6)},
            {"save_all": True, "append_images": [image.rotate(180)]},
        )
    ]
    files += [encode_image(NOISE, format) for format in ("BMP", "JPEG", "PNG")]
    assert_matches_pillow(serve_pixels, files)


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_jpeg_without_end_marker_is_decoded_unless_truncated(serve_pixels, variant):
    content = encode_image(NOISE, "JPEG", **JPEG_VARIANTS[variant])
    assert_matches_pillow(serve_pixels, [content[:-1], content[:-2]])
    with pytest.raises(tf.errors.InvalidArgumentError):
        serve_pixels([content[:-100]])


def test_108_megapixel_jpeg_is_decoded(serve_pixels):
    assert_matches_pillow(serve_pixels, [build_large_jpeg(12_000, 9_000)])


def patch_header(format, offset, field, **options):
    content = encode_image(NOISE, format, **options)
    return content[:offset] + field + content[offset + len(field) :]


OVERSIZED_FILES = {
    "jpeg": set_jpeg_size(encode_image(NOISE, "JPEG"), 16_000, 16_000),
    "lossy webp": patch_header("WEBP", 26, struct.pack("<HH", 9000, 9000)),
    "lossless webp": patch_header("WEBP", 21, struct.pack("<I", 9000 << 14 | 9000), lossless=True),
    "extended webp": patch_header("WEBP", 24, 2 * (9000).to_bytes(3, "little"), exif=build_exif()),
    "bmp": patch_header("BMP", 18, struct.pack("<ii", 9000, -9000)),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_pixel_limit_is_checked_before_decoding(serve_pixels, name):
    limit = "250,000,000" if name == "jpeg" else "80,000,000"
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"more than {limit} pixels"):
        serve_pixels([OVERSIZED_FILES[name]])


def test_unsupported_format_is_rejected(serve_pixels):
    for content in (b"", b"<html>", encode_image(NOISE.quantize(), "BMP")):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Expected a WebP"):
            serve_pixels([content])
