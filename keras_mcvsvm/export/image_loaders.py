"""The two ways in which an export decodes and resizes images. TensorFlow is imported lazily."""

import dataclasses
from typing import Any, ClassVar

from keras_mcvsvm.data.preprocessing import (
    UINT8_RANGE,
    PixelRange,
    PreprocessingConfig,
    convert_pixel_range,
)
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.validation import (
    check_boolean,
    check_choice,
    check_pixel_range,
    raise_invalid_argument,
)

_INTERPOLATIONS = (
    *("bilinear", "nearest", "bicubic", "area"),
    *("lanczos3", "lanczos5", "gaussian", "mitchellcubic"),
)

type ImageShape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class KerasLoader:
    """Loads images as `keras.utils.image_dataset_from_directory` does, with the defaults."""

    pixel_range: PixelRange = UINT8_RANGE
    interpolation: str = "bilinear"
    antialias: bool = False
    apply_orientation: bool = False
    resizes_images: ClassVar[bool] = True
    decodes_files: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("interpolation", self.interpolation, _INTERPOLATIONS)
        check_boolean("antialias", self.antialias)
        check_boolean("apply_orientation", self.apply_orientation)

    def load_pixels(self, images: Tensor, shape: ImageShape) -> Tensor:
        """Converts uint8 images of any size to model inputs."""
        import tensorflow as tf

        images = tf.image.resize(images, shape[:2], self.interpolation, antialias=self.antialias)
        return convert_pixel_range(tf.cast(images, tf.float32), UINT8_RANGE, self.pixel_range)

    def load_files(self, files: Tensor, shape: ImageShape) -> Tensor:
        """Converts encoded files to model inputs."""
        import tensorflow as tf

        from keras_mcvsvm.export.graph_decoding import decode_as_keras

        def load_file(file: Tensor) -> Tensor:
            image = decode_as_keras(file, shape[-1], self.apply_orientation)
            return self.load_pixels(image[None], shape)[0]

        return tf.map_fn(load_file, files, fn_output_signature=tf.TensorSpec(shape))


@dataclasses.dataclass(frozen=True)
class PillowLoader:
    """Loads images as `load_data` and a run do. The methods are those of `KerasLoader`."""

    preprocessing: PreprocessingConfig

    @property
    def resizes_images(self) -> bool:
        return self.preprocessing.photos

    @property
    def decodes_files(self) -> bool:
        return self.preprocessing.known_scale

    def load_pixels(self, images: Tensor, shape: ImageShape) -> Tensor:
        from keras_mcvsvm.export.graph_decoding import resize_images

        return self.preprocessing.scale_pixels(resize_images(images, shape[:2]))

    def load_files(self, files: Tensor, shape: ImageShape) -> Tensor:
        from keras_mcvsvm.export.graph_decoding import decode_files

        preprocessing = dataclasses.replace(self.preprocessing, image_shape=shape)
        return preprocessing.scale_pixels(decode_files(files, preprocessing))


type ImageLoader = KerasLoader | PillowLoader


def select_loader(resize: Any, pixel_range: PixelRange | None, *options: Any) -> ImageLoader | None:
    """Checks the image arguments of `export_saved_model`. `options` are `KerasLoader`'s fields."""
    check_choice("resize", resize, (False, True, "load_data"))
    pixel_range = UINT8_RANGE if pixel_range is None else check_pixel_range(pixel_range)
    loader = KerasLoader(pixel_range, *options)
    if resize and resize != "load_data":
        return loader
    for field in dataclasses.fields(loader):
        is_used = resize and field.name == "pixel_range"
        if not is_used and (value := getattr(loader, field.name)) != field.default:
            raise_invalid_argument(field.name, f"unset with resize={resize!r}", value)
    if not resize:
        return None
    return PillowLoader(PreprocessingConfig((), loader.pixel_range, photos=True))
