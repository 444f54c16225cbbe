"""The table of the backbones that `--backbone` names."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from keras_mcvsvm.applications import alexnet_vgg, dinov2, keras_models, quicknet, resnet
from keras_mcvsvm.applications.builder import NetworkSpec
from keras_mcvsvm.validation import raise_invalid_argument


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A family of networks, and the defaults that suit it."""

    # Our own description of a network, or a function of the image shape and the weights.
    network: NetworkSpec | Callable[[tuple[int, ...], str | None], keras.Model]
    optimizer: str = "adamw"
    refit: bool = False  # Whether the head is solved exactly after the last step.
    is_trainable: bool = True  # If not, its features are the pixels.
    # Image files are resized to this height and width, unless the user gives a size.
    photo_shape: tuple[int, int] | None = None
    # This sets a new network's first layer from a sample of the training images.
    adapt: Callable[[keras.Model, np.ndarray], None] | None = None
    pretrained: bool = False  # Whether it loads pretrained weights by default.
    fine_tuning_rate: float = 1e-4
    frozen_fraction: float = 0.0  # The fraction of the layers that fine-tuning keeps frozen.
    min_side: int = 1  # Smaller images are upscaled to this, unless the user gives a size.
    patch: int = 1  # Its images' sides are multiples of this.

    def check_arguments(self, name: str, width: float, weights: str | None) -> None:
        """Raises `ValueError` if `width` or `weights` is invalid for this backbone."""
        if isinstance(self.network, NetworkSpec):
            self.network.check_arguments(weights, width)
            return
        if self.pretrained and weights is not None and not Path(weights).is_file():
            raise_invalid_argument("weights", f"None or a file, as {name} is pretrained", weights)
        if weights not in (None, "imagenet") and not Path(str(weights)).is_file():
            raise_invalid_argument("weights", "'imagenet' or a weights file", weights)
        if width != 1:
            raise_invalid_argument("width", f"1, as {name} has a fixed width", width)

    def build(
        self, images: np.ndarray, width: float = 1, weights: str | None = None
    ) -> keras.Model:
        """The network for pixels from 0 to 255.

        Args:
            images: A sample of the training images. It gives the shape, and QuickNet's whitening.
            width: The width multiplier of our networks.
            weights: None, `"imagenet"` or a weights file.
        """
        if callable(self.network):
            return self.network(images.shape[1:], weights)
        model = self.network.build_backbone(images.shape[1:], width, weights)
        if self.adapt and not weights:
            self.adapt(model, images)
        return model


def _build_dinov2(shape: tuple[int, ...], weights: str | None) -> keras.Model:
    return dinov2.DINOv2Small(weights=weights or "pretrained", input_shape=shape)


_PIXELS = NetworkSpec(
    "linear",
    lambda x, _: keras.layers.Rescaling(1 / 255, dtype="float32")(x),
    lambda x, _: keras.layers.Flatten(dtype="float32")(x),
)
BACKBONES = {
    "quicknet": Backbone(quicknet.QUICKNET, optimizer="muon", refit=True, adapt=quicknet.whiten),
    "dinov2small": Backbone(
        _build_dinov2,
        pretrained=True,
        fine_tuning_rate=2e-5,
        frozen_fraction=0.5,
        min_side=224,
        patch=dinov2.PATCH,
    ),
    "alexnet": Backbone(alexnet_vgg.ALEXNET),
    "vgg13": Backbone(alexnet_vgg.VGG),
    "resnet18": Backbone(resnet.RESNET, fine_tuning_rate=4e-4),
    "linear": Backbone(_PIXELS, is_trainable=False, photo_shape=(32, 32)),
    **{
        name: Backbone(functools.partial(keras_models.build_keras_application, *application))
        for name, application in sorted(keras_models.list_keras_applications().items())
    },
}
