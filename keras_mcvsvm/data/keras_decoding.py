"""Decodes an image file as `keras.utils.image_dataset_from_directory` does by default."""

import contextlib
import importlib.util
import io
from pathlib import Path

import numpy as np

from keras_mcvsvm.data.image_io import decode_image
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.data.readers.archives import read_file_bytes

_COLOR_MODES = {1: "grayscale", 3: "rgb", 4: "rgba"}


def is_image_shape(shape: tuple[int | None, ...]) -> bool:
    """Whether one sample of `shape` is `(H, W, C)` with 1, 3 or 4 channels, or `(H, W)`."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in _COLOR_MODES)


def decode_like_keras(path: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns float32 pixels from 0 to 255, resized bilinearly without antialiasing.

    Unlike `image_io.decode_image`, it ignores the orientation, transparency and colour profile.
    """
    import keras

    size, channel_count = shape[:2], shape[2] if len(shape) == 3 else 1
    content = read_file_bytes(Path(path))
    if importlib.util.find_spec("tensorflow"):
        import tensorflow as tf

        with contextlib.suppress(tf.errors.InvalidArgumentError):  # Pillow reads more formats.
            image = tf.io.decode_image(content, channel_count, expand_animations=False)
            return tf.image.resize(image, size).numpy().reshape(shape)
    try:
        image = keras.utils.load_img(io.BytesIO(content), _COLOR_MODES[channel_count])
        pixels = keras.utils.img_to_array(image, "channels_last", "float32")
    except OSError, ValueError:  # Keras cannot read a file that needs repair.
        config = PreprocessingConfig((*size, channel_count))
        return decode_image(content, config).pixels.astype("float32").reshape(shape)
    resized = keras.ops.image.resize(pixels, size, data_format="channels_last")
    return keras.ops.convert_to_numpy(resized).reshape(shape)
