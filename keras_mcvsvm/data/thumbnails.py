"""Keeps small copies of a model's input images for the report, whatever their size and range."""

from typing import Any

import numpy as np
from PIL import Image

from keras_mcvsvm.data.disk_array import DiskArray
from keras_mcvsvm.data.image_io import resize_image
from keras_mcvsvm.data.preprocessing import (
    UINT8_RANGE,
    PixelRange,
    convert_pixel_range,
    convert_to_uint8,
)

_MAX_SIDE = 160


def convert_to_rgb_image(pixels: np.ndarray) -> Image.Image:
    """Converts an array `(H, W, 1 or 3)` of values from 0 to 255."""
    pixels = convert_to_uint8(pixels, UINT8_RANGE)
    return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def get_images(inputs: Any) -> np.ndarray | None:
    """Returns a batch of model inputs as `(N, H, W, 1 or 3)`, or None if they are not images."""
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind not in "biuf":
        return None
    if inputs.ndim == 3 and inputs.shape[1] == inputs.shape[2]:  # Sequences are rarely square.
        return inputs[..., None]
    return inputs[..., :3] if inputs.ndim == 4 and inputs.shape[3] in (1, 3, 4) else None


class ThumbnailArray:
    """An image array on disk. Each image has 8 bits over its own range, which reading restores."""

    dtype = np.dtype("float32")

    def __init__(self, image_shape: tuple[int, ...], expected_count: int) -> None:
        scale = min(1, _MAX_SIDE / max(image_shape[:2]))
        size = (max(1, round(scale * side)) for side in image_shape[:2])
        self._pixels = DiskArray((*size, image_shape[2]), expected_count)
        self._ranges: list[PixelRange] = []

    @property
    def shape(self) -> tuple[int, ...]:
        return self._pixels.shape

    def append_images(self, images: np.ndarray) -> None:
        for image in np.nan_to_num(images.astype("float32")):
            low, high = float(image.min()), float(image.max())
            pixels = convert_pixel_range(image, (low, high if high > low else low + 1))
            self._pixels.append(resize_image(convert_to_rgb_image(pixels), self.shape[1:]))
            self._ranges.append((low, high))

    def get_pixel_range(self) -> PixelRange:
        low, high = np.min(self._ranges), np.max(self._ranges)
        return float(low), float(high if high > low else low + 1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pairs = zip(self._pixels[rows].astype("float32"), rows.tolist(), strict=True)
        return np.stack([convert_pixel_range(x, UINT8_RANGE, self._ranges[i]) for x, i in pairs])
