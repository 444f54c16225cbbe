"""Networks that Keras lacks. All take pixels from 0 to 255, in `keras.applications`' signature."""

from keras_mcvsvm.applications import feature_extraction  # noqa: F401 (It registers a layer.)
from keras_mcvsvm.applications.alexnet_vgg import VGG13, AlexNet
from keras_mcvsvm.applications.dinov2 import DINOv2Small
from keras_mcvsvm.applications.quicknet import QuickNet
from keras_mcvsvm.applications.resnet import ResNet18

__all__ = ["VGG13", "AlexNet", "DINOv2Small", "QuickNet", "ResNet18"]
