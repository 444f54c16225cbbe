"""Decodes, orients and resizes images in a TensorFlow graph, as Pillow or Keras does."""

import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from keras_mcvsvm import limits
from keras_mcvsvm.data import image_repair
from keras_mcvsvm.data.preprocessing import PixelRange, PreprocessingConfig
from keras_mcvsvm.export.graph_formats import BMP, JPEG, PNG, RGB_BMP, WEBP, ImageFormat
from keras_mcvsvm.export.graph_metadata import has_bytes
from keras_mcvsvm.ops.backend import Tensor

_PNG_DEPTH_OFFSET = 24
_PNG_GRAY16_FORMAT = b"\x10\x00"  # The bit depth and the colour type.
_LUMINANCE = (0.299, 0.587, 0.114)

type _Decoders = Mapping[ImageFormat, Callable[[Tensor], Tensor]]


def decode_files(files: Tensor, preprocessing: PreprocessingConfig) -> Tensor:
    """Decodes files as `data.image_io` does, to float32 pixels from 0 to 255, and resizes them."""
    *size, channel_count = preprocessing.image_shape
    decoders: _Decoders = {
        JPEG: _decode_jpeg,
        PNG: functools.partial(_decode_png, deep_range=preprocessing.deep_range),
        WEBP: _decode_webp,
        RGB_BMP: _decode_first_frame,
    }
    message = "Expected a WebP, a 24-bit BMP, a JPEG or a PNG file."

    def decode_file(file: Tensor) -> Tensor:
        image = _decode_image(file, decoders, message, apply_orientation=True)
        return resize_images(tf.ensure_shape(image, (None, None, 3))[None], size)[0]

    images = tf.map_fn(decode_file, files, fn_output_signature=tf.TensorSpec((*size, 3)))
    return _convert_channels(images, channel_count)


def decode_as_keras(file: Tensor, channel_count: int, apply_orientation: bool) -> Tensor:
    """Decodes one file to uint8, with the operation of `image_dataset_from_directory`."""
    decode = functools.partial(_decode_first_frame, channel_count=channel_count)

    def decode_webp(file: Tensor) -> Tensor:
        # That operation cannot change a WebP's channel count, and Keras does not list such files.
        pixels = tf.cast(_decode_webp(file), tf.float32)
        return tf.cast(_convert_channels(pixels, channel_count), tf.uint8)

    # GIF is omitted: TensorFlow reads all frames, whose sizes the header does not bound.
    decoders: _Decoders = {JPEG: decode, PNG: decode, BMP: decode, WEBP: decode_webp}
    message = "Expected a JPEG, PNG, BMP or WebP file."
    image = _decode_image(file, decoders, message, apply_orientation)
    return tf.ensure_shape(image, (None, None, channel_count))


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Matches Pillow's antialiased bilinear resize: width, then height, rounding after each."""
    for target in ([tf.shape(images)[1], size[1]], size):
        images = _round_half_up(tf.image.resize(images, target, "bilinear", antialias=True))
    return images


def _round_half_up(values: Tensor) -> Tensor:
    return tf.floor(values + 0.5)


def _convert_channels(pixels: Tensor, channel_count: int) -> Tensor:
    """Converts float RGB pixels to grayscale if `channel_count` is 1."""
    if channel_count == 3:
        return pixels
    return _round_half_up(tf.reduce_sum(pixels * _LUMINANCE, -1, keepdims=True))


def _decode_image(
    file: Tensor, decoders: _Decoders, message: str, apply_orientation: bool
) -> Tensor:
    """Checks the file's size, and calls its format's decoder. Another format raises `message`."""

    def decode_format(format: ImageFormat) -> tuple[Tensor, Tensor]:
        is_allowed = tf.reduce_prod(format.read_size(file)) <= format.max_pixels
        size_message = f"An image has more than {format.max_pixels:,} pixels."
        with tf.control_dependencies([tf.Assert(is_allowed, [size_message])]):
            checked_file = tf.identity(file)
        pixels = tf.ensure_shape(decoders[format](checked_file), (None, None, None))
        return pixels, format.read_orientation(file) if apply_orientation else tf.constant(0)

    matches = [format.has_signature(file) for format in decoders]
    with tf.control_dependencies([tf.Assert(tf.reduce_any(matches), [message])]):
        index = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)
    branches = [functools.partial(decode_format, format) for format in decoders]
    pixels, orientation = tf.switch_case(index, branches)
    return _apply_orientation(pixels, orientation) if apply_orientation else pixels


def _decode_jpeg(file: Tensor) -> Tensor:
    size = JPEG.read_size(file)
    end_marker = image_repair.JPEG_END_MARKER
    has_partial_marker = tf.cast(tf.strings.substr(file, -1, 1) == end_marker[:1], tf.int32)
    file = tf.strings.substr(file, 0, tf.strings.length(file) - has_partial_marker)

    def decode_with_suffix(suffix: bytes) -> Tensor:
        def decode_scaled(ratio: int) -> Tensor:
            return tf.io.decode_jpeg(file + suffix, 3, ratio, dct_method="INTEGER_ACCURATE")

        return tf.cond(
            tf.reduce_prod(size) > limits.MAX_PIXELS,
            lambda: decode_scaled(image_repair.LARGE_JPEG_SCALE),
            lambda: decode_scaled(1),
        )

    pixels = decode_with_suffix(end_marker)

    def is_filler_ignored() -> Tensor:
        return tf.reduce_all(pixels == decode_with_suffix(image_repair.JPEG_FILLER + end_marker))

    has_end_marker = tf.strings.substr(file, -len(end_marker), len(end_marker)) == end_marker
    is_complete = tf.cond(has_end_marker, lambda: tf.constant(True), is_filler_ignored)
    with tf.control_dependencies([tf.Assert(is_complete, ["A JPEG file is truncated."])]):
        return tf.identity(pixels)


def _decode_webp(file: Tensor) -> Tensor:
    pixels = tf.cast(_decode_first_frame(file), tf.float32)
    alpha = tf.reduce_prod(pixels[..., 3:] / 255, -1, keepdims=True)  # 1 without an alpha channel.
    return tf.cast(_composite_on_white(pixels[..., :3], alpha), tf.uint8)


def _decode_first_frame(file: Tensor, channel_count: int = 0) -> Tensor:
    return tf.io.decode_image(file, channels=channel_count, expand_animations=False)


def _composite_on_white(pixels: Tensor, alpha: Tensor) -> Tensor:
    return _round_half_up(255 + (pixels - 255) * alpha)


def _decode_png(file: Tensor, deep_range: PixelRange | None) -> Tensor:
    def decode_rgba() -> Tensor:
        pixels = tf.cast(tf.io.decode_png(file, 4), tf.float32)
        # Below 8 bits per sample, TensorFlow decodes an opaque file's alpha as 2**depth - 1.
        depth = tf.io.decode_raw(tf.strings.substr(file, _PNG_DEPTH_OFFSET, 1), tf.uint8)
        is_opaque = tf.reduce_all(pixels[..., 3] == 2 ** tf.cast(depth, tf.float32) - 1)
        alpha = tf.where(is_opaque, 1.0, pixels[..., 3:] / 255)
        return _composite_on_white(pixels[..., :3], alpha)

    def decode_gray16() -> Tensor:
        low, high = deep_range or (0, 0)
        values = tf.cast(tf.io.decode_png(file, 1, tf.uint16), tf.float32)
        pixels = tf.round(tf.clip_by_value((values - low) / (high - low), 0, 1) * 255)
        return tf.repeat(pixels, 3, -1)

    is_gray16 = has_bytes(file, _PNG_DEPTH_OFFSET, _PNG_GRAY16_FORMAT)
    pixels = tf.cond(is_gray16, decode_gray16, decode_rgba) if deep_range else decode_rgba()
    return tf.cast(pixels, tf.uint8)


def _apply_orientation(image: Tensor, orientation: Tensor) -> Tensor:
    def is_one_of(*values: int) -> Tensor:
        return tf.reduce_any(orientation == values)

    pixels = tf.cond(is_one_of(5, 6, 7, 8), lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    flip_axes = tf.boolean_mask([0, 1], [is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])
    return tf.reverse(pixels, flip_axes)
