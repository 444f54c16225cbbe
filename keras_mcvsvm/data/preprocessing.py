"""The preprocessing that training, prediction and every export share, and pixel ranges."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

_log = logging.getLogger(__name__)
type PixelRange = tuple[float, float]
UINT8_RANGE = (0, 255)
_STANDARD_RANGES = ((0, 1), (-1, 1), UINT8_RANGE)
_MAX_OVERSHOOT = 0.1  # Cubic resizing exceeds a range by up to this fraction of its width.
_BOUND_TOLERANCE = 0.02  # A value within this fraction of the width counts as reaching a bound.


@dataclasses.dataclass(frozen=True)
class PreprocessingConfig:
    """How images become model inputs. The field names are JSON keys in runs and exports.

    Attributes:
        image_shape: The model's input height, width and channel count.
        pixel_range: The input values of black and white.
        known_scale: False for standardised arrays, to which 8-bit pixels cannot be converted.
        photos: Whether images are resized on loading.
        reduced_decoding: Whether a large JPEG is decoded at a fraction of its size.
        deep_range: The high-bit-depth grayscale values that map to 0 and 255.
        may_flip: Whether horizontal flips are known to preserve the labels.
    """

    image_shape: tuple[int, ...]
    pixel_range: PixelRange = UINT8_RANGE
    known_scale: bool = True
    photos: bool = False
    reduced_decoding: bool = False
    deep_range: PixelRange | None = None
    may_flip: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> PreprocessingConfig:
        """Restores the result of `dataclasses.asdict` from JSON, which has lists for tuples."""
        names = values.keys() & {field.name for field in dataclasses.fields(cls)}
        fields: Any = {n: tuple(v) if isinstance(v := values[n], list) else v for n in names}
        return cls(**fields)

    def scale_pixels(self, pixels: Any) -> Any:
        """Converts float pixels from 0 to 255 to model inputs, unless the scale is unknown."""
        if not self.known_scale:
            return pixels
        return convert_pixel_range(pixels, UINT8_RANGE, self.pixel_range)


def convert_pixel_range(pixels: Any, source: PixelRange, target: PixelRange = UINT8_RANGE) -> Any:
    """Maps an array or a tensor linearly from the range `source` to `target`."""
    return (pixels - source[0]) * ((target[1] - target[0]) / (source[1] - source[0])) + target[0]


def convert_to_uint8(pixels: np.ndarray, source: PixelRange) -> np.ndarray:
    return np.rint(convert_pixel_range(pixels, source)).clip(0, 255).astype("uint8")


def list_enclosing_ranges(images: np.ndarray, split: str) -> list[PixelRange]:
    """Returns the standard ranges that contain the values of `images`, narrowest first."""
    if images.dtype == "uint8":
        return [UINT8_RANGE]
    minimum, maximum = float(images.min()), float(images.max())
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError(f"Expected finite values in x_{split}. Received: {minimum} to {maximum}")
    return [
        (low, high)
        for low, high in _STANDARD_RANGES
        if low - (margin := _MAX_OVERSHOOT * (high - low)) <= minimum and maximum <= high + margin
    ]


def detect_pixel_range(images: np.ndarray, split: str) -> PixelRange | None:
    """Returns None for standardised values, and for any other scaling that cannot be inverted."""
    for low, high in list_enclosing_ranges(images, split):
        if images.dtype == "uint8" or (minimum := float(images.min())) >= 0:
            return low, high
        # Mean subtraction also produces negative values, but leaves the mean near 0.
        maximum, tolerance = float(images.max()), _BOUND_TOLERANCE * (high - low)
        reaches_bounds = [minimum <= low + tolerance, maximum >= high - tolerance]
        is_centered = abs(images.mean(dtype="float64")) < 0.05 * (maximum - minimum)
        if all(reaches_bounds) or (not is_centered and (low == 0 or any(reaches_bounds))):
            return low, high
    return None


def unify_pixel_ranges(
    images: dict[str, np.ndarray], ranges: Mapping[str, PixelRange | None]
) -> PreprocessingConfig:
    """Converts each entry of `images` from its entry in `ranges` to the training split's range."""
    train, target = images["train"], ranges.get("train", UINT8_RANGE)
    for split, source in ranges.items():
        x = images[split]
        if source and target and source != target:
            _log.info("Converting x_%s from [%g, %g] to the range of x_train", split, *source)
            images[split] = convert_pixel_range(x.astype("float32"), source, target)
        elif not (source and target) and not _has_similar_range(x, train):
            raise ValueError(
                f"Expected one pixel range in all splits. Received: x_{split} from {x.min():g} to "
                f"{x.max():g}, unlike x_train, and one of the two is in no standard range."
            )
    pixel_range = target or (float(train.min()), float(train.max()))
    return PreprocessingConfig(train.shape[1:], pixel_range, known_scale=target is not None)


def _has_similar_range(images: np.ndarray, train: np.ndarray) -> bool:
    width_ratio = float(np.ptp(images)) / (float(np.ptp(train)) or 1)
    return 1 / 3 < width_ratio < 3 and (images.min() < 0) == (train.min() < 0)
