"""Decodes one image file to pixels, identically for training and prediction."""

import contextlib
import functools
import hashlib
import io
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from keras_mcvsvm import limits
from keras_mcvsvm.data import image_repair
from keras_mcvsvm.data.preprocessing import PixelRange, PreprocessingConfig, convert_to_uint8
from keras_mcvsvm.data.signatures import FileSignature, compute_file_signature

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns about every corrupt EXIF tag, although none affects the pixels.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin", category=UserWarning)

# Pillow would pass some other formats, such as EPS, to an external program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
_JPEG_FORMATS = ("JPEG", "MPO")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)
# The transposition that makes each EXIF orientation upright.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# A JPEG is decoded at no less than this multiple of the target size, to preserve detail.
_OVERSAMPLING = 1.5
# A signature comes from one decoding scale, that of the default image size, whatever the size is.
_SIGNATURE_MIN_SIDE = 336
_MIN_DRAFT_PIXELS = 1_000_000  # A smaller JPEG is decoded at full size, as in a SavedModel.
_OUTLIER_PERCENT = 0.1  # Ignored at each end of a high-bit-depth range, as possible dead pixels.
_PIXELS_PER_BATCH = 2**18
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 256
type ImageSource = Path | bytes


class ImageDecodeError(ValueError):
    """An image file is missing, corrupt, too large or in an unsupported format."""


class ValueRange(NamedTuple):
    """The range of the values in a high-bit-depth grayscale image."""

    low: float
    high: float
    is_integer: bool


class DecodedImage(NamedTuple):
    pixels: np.ndarray
    digest: int  # A 64-bit hash of the encoded file.
    value_range: ValueRange | None
    signature: FileSignature | None


def decode_image(
    source: ImageSource, config: PreprocessingConfig, with_signature: bool = False
) -> DecodedImage:
    """Decodes an image to upright sRGB, and resizes it to `config.image_shape`."""
    min_side = round(_OVERSAMPLING * max(config.image_shape[:2]))
    with _open_source(source) as file:
        image, value_range = _decode_srgb_image(
            file, min_side if config.reduced_decoding else None, config.deep_range
        )
        pixels, signature = resize_image(image, config.image_shape), None
        if with_signature:
            file.seek(0)
            frame = image_repair.read_jpeg_frame(file)
            size = image.height, image.width
            if frame and frame.width * frame.height > _MIN_DRAFT_PIXELS:
                if min_side != _SIGNATURE_MIN_SIDE or not config.reduced_decoding:
                    image = _decode_srgb_image(file, _SIGNATURE_MIN_SIDE, None)[0]
                is_transposed = (frame.height > frame.width) != (image.height > image.width)
                size = (frame.width, frame.height) if is_transposed else (frame.height, frame.width)
            signature = compute_file_signature(image, size)
        file.seek(0)
        digest = int.from_bytes(hashlib.sha256(file.read()).digest()[:8])
    return DecodedImage(pixels, digest, value_range, signature)


def describe_missing_range(
    source: ImageSource, value_range: ValueRange | None, config: PreprocessingConfig
) -> str | None:
    """Returns an error message for a floating-point image if `config` has no `deep_range`."""
    if value_range and not value_range.is_integer and not config.deep_range:
        return f"{source!s}: floating-point pixels have no fixed range, and training used none"
    return None


def resize_image(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes an RGB image to an array of `shape`, which is `(height, width, 1 or 3)`."""
    image = image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("L") if shape[2] == 1 else image).reshape(shape)


def get_inference_batch_size(image_shape: tuple[int, ...]) -> int:
    """Returns a batch size that bounds the pixel count per batch."""
    batch_size = _PIXELS_PER_BATCH // math.prod(image_shape[:2])
    return min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def read_upright_size(source: ImageSource) -> tuple[int, int]:
    """Returns the width and height after applying the EXIF orientation."""
    with _open_source(source) as file:
        frame = image_repair.read_jpeg_frame(file)
        if frame is None:  # Only a JPEG's header is guaranteed to contain the orientation.
            return _decode_upright_image(file, None).size
        file.seek(0)
        header = image_repair.open_jpeg_header(file.read(), frame)
        size = frame.width, frame.height
        return size[::-1] if _get_orientation(header) in _TRANSPOSED_ORIENTATIONS else size


@contextlib.contextmanager
def _open_source(source: ImageSource) -> Iterator[BinaryIO]:
    name = source if isinstance(source, Path) else "an image"
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            yield file
    except Image.DecompressionBombError:
        raise ImageDecodeError(f"{name}: more than {limits.MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ImageDecodeError(f"{name}: not an image in {', '.join(_FORMATS)} format") from None
    except FileNotFoundError:
        raise ImageDecodeError(f"{name}: no such file") from None
    except _DECODE_ERRORS as error:
        raise ImageDecodeError(f"{name}: {error}") from error


def _decode_srgb_image(
    file: BinaryIO, min_side: int | None, deep_range: PixelRange | None
) -> tuple[Image.Image, ValueRange | None]:
    image, value_range = _decode_upright_image(file, min_side), None
    if image.mode.startswith(("I", "F")):
        image, value_range = _convert_to_8_bits(image, deep_range)
    return _convert_to_srgb(image), value_range


def _decode_upright_image(file: BinaryIO, min_side: int | None) -> Image.Image:
    try:
        image = _load_image(file, min_side)
    except _DECODE_ERRORS:
        if (repaired := _decode_repaired_image(file, min_side)) is None:
            raise
        image = repaired
    # `ImageOps.exif_transpose` rewrites all tags, and fails on one of the wrong type.
    transposition = _TRANSPOSITIONS.get(_get_orientation(image))
    return image if transposition is None else image.transpose(transposition)


def _load_image(file: BinaryIO, min_side: int | None) -> Image.Image:
    if (frame := image_repair.read_jpeg_frame(file)) and frame.is_large:
        file.seek(0)
        return image_repair.decode_jpeg(file.read(), frame)
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > limits.MAX_PIXELS:
        raise Image.DecompressionBombError
    if (
        min_side
        and image.format in _JPEG_FORMATS
        and image.width * image.height > _MIN_DRAFT_PIXELS
    ):
        image.draft(None, (min_side, min_side))
    image.load()
    return image


def _decode_repaired_image(file: BinaryIO, min_side: int | None) -> Image.Image | None:
    """Decodes a JPEG without an end marker, or a PNG with oversized or corrupt metadata.

    Returns None for any other format.
    """
    frame = image_repair.read_jpeg_frame(file)
    file.seek(0)
    if frame:
        return _load_image(io.BytesIO(image_repair.terminate_jpeg(file.read(), frame)), min_side)
    if file.read(len(image_repair.PNG_SIGNATURE)) != image_repair.PNG_SIGNATURE:
        return None
    file.seek(0)
    content, info = image_repair.split_png_metadata(file.read())
    image = _load_image(io.BytesIO(content), min_side)
    image.info.update(info.items())
    return image


def _get_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (*_DECODE_ERRORS, TypeError, IndexError):  # Viewers ignore corrupt EXIF data.
        return 1


def _convert_to_8_bits(
    image: Image.Image, deep_range: PixelRange | None
) -> tuple[Image.Image, ValueRange]:
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("no pixel value is finite")
    low, high = np.percentile(finite, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()
    if deep_range:
        values = np.nan_to_num(values, nan=deep_range[0])
        pixels = convert_to_uint8(values.astype("float64"), deep_range)
    elif image.mode == "F":  # Floats have no fixed range, so the caller must resolve `deep_range`.
        pixels = np.zeros(values.shape)
    else:  # A 32-bit file with values up to 255 is an 8-bit image. Any other is read as 16-bit.
        pixels = values if image.mode == "I" and values.max() <= 255 else values.clip(0, 65535) >> 8
    value_range = ValueRange(low, high, is_integer=image.mode != "F")
    return Image.fromarray(pixels.clip(0, 255).astype("uint8")), value_range


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with contextlib.suppress(ImageCms.PyCMSError):  # Viewers ignore an unusable profile too.
        if not ImageCms.getProfileDescription(io.BytesIO(profile)).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    return None
