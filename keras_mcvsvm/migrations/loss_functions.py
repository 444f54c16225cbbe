"""Registers the unscaled loss functions that models of formats 1 and 2 refer to by name."""

from collections.abc import Callable
from typing import Any

import keras

from keras_mcvsvm import losses
from keras_mcvsvm.ops.backend import Tensor


def _register_unscaled_loss(function: Callable[..., Tensor]) -> None:
    @keras.saving.register_keras_serializable("keras_mcvsvm", function.__name__)
    def unscaled_loss(y_true: Tensor, y_pred: Tensor, **options: Any) -> Tensor:
        return function(y_true, y_pred, **{"scale": 1.0, **options})


for _function in (losses.multiclass_hinge, losses.multiclass_squared_hinge, losses.mcvsvm):
    _register_unscaled_loss(_function)
