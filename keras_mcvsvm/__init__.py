"""SVM losses for Keras image classifiers: hinge, squared hinge and minimum class variance SVM."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_mcvsvm.registration import register_with_keras
from keras_mcvsvm.version import VERSION

if TYPE_CHECKING:
    from keras_mcvsvm.commands.calibrate import calibrate
    from keras_mcvsvm.commands.evaluate import evaluate
    from keras_mcvsvm.commands.predict import predict
    from keras_mcvsvm.commands.train import train
    from keras_mcvsvm.data import load_data
    from keras_mcvsvm.export.saved_model import export_saved_model
    from keras_mcvsvm.head_conversion import with_svm_head
    from keras_mcvsvm.inference.calibration import Calibration
    from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
    from keras_mcvsvm.linear import fit_linear
    from keras_mcvsvm.training.settings import Settings

__version__ = VERSION
__all__ = [
    "Calibration",
    "MultiLabelCalibration",
    "Settings",
    "applications",
    "calibrate",
    "distribute",
    "evaluate",
    "export_saved_model",
    "fit_linear",
    "layers",
    "load_data",
    "losses",
    "metrics",
    "optimizers",
    "predict",
    "train",
    "tuning",
    "with_svm_head",
]

_MODULE_BY_NAME = {
    "Calibration": "inference.calibration",
    "MultiLabelCalibration": "inference.label_calibration",
    "Settings": "training.settings",
    "calibrate": "commands.calibrate",
    "evaluate": "commands.evaluate",
    "export_saved_model": "export.saved_model",
    "fit_linear": "linear",
    "load_data": "data",
    "predict": "commands.predict",
    "train": "commands.train",
    "with_svm_head": "head_conversion",
}


def __getattr__(name: str) -> Any:
    """Imports lazily, because SciPy, KerasTuner and TensorFlow are slow to import."""
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


register_with_keras()
