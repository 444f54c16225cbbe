"""The training state after an epoch, as device-independent arrays."""

import dataclasses
import json
from pathlib import Path

import keras
import numpy as np

from keras_mcvsvm.ops import model_utils
from keras_mcvsvm.optimizers import unwrap_optimizer
from keras_mcvsvm.runs.file_io import read_arrays, write_atomically

History = dict[str, list[float]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    epoch: int = 0  # The number of completed epochs.
    history: History = dataclasses.field(default_factory=dict)
    devices: str = ""  # The devices of the last epoch.
    # In float16, the loss scale and the number of steps since it last changed.
    loss_scale: list[float] = dataclasses.field(default_factory=list)
    model: list[np.ndarray] = dataclasses.field(default_factory=list)
    optimizer: list[np.ndarray] = dataclasses.field(default_factory=list)

    def record_epoch(self, model: keras.Model, logs: dict[str, float], devices: str) -> Checkpoint:
        return Checkpoint(
            self.epoch + 1,
            {name: [*self.history.get(name, []), value] for name, value in logs.items()},
            devices,
            [variable.numpy().item() for variable in _get_loss_scale_state(model)],
            [np.array(variable.numpy()) for variable in model.variables],
            [np.array(v.numpy()) for v in unwrap_optimizer(model.optimizer).variables],
        )

    def restore(self, model: keras.Model, with_optimizer: bool) -> None:
        pairs = list(zip(model.variables, self.model, strict=True))
        if with_optimizer:
            pairs += zip(unwrap_optimizer(model.optimizer).variables, self.optimizer, strict=True)
        # A run may resume in another precision, and then only one side has a loss scale.
        pairs += zip(_get_loss_scale_state(model), map(np.asarray, self.loss_scale), strict=False)
        for variable, value in pairs:
            variable.assign(value)
        for layer in model_utils.iter_nested_layers(model):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with a copy of its weights.

    def save(self, path: Path) -> None:
        names = ("epoch", "history", "devices", "loss_scale")
        header = {"model_arrays": len(self.model), **{name: getattr(self, name) for name in names}}
        with write_atomically(path) as partial:
            np.savez(partial, json.dumps(header), *self.model, *self.optimizer)

    @staticmethod
    def load(path: Path) -> Checkpoint:
        """Loads the checkpoint at `path`, or returns an empty one if there is none."""
        if not path.exists():
            return Checkpoint()
        text, *arrays = read_arrays(path)
        header = json.loads(str(text))
        count = header.pop("model_arrays")
        return Checkpoint(**header, model=arrays[:count], optimizer=arrays[count:])


def _get_loss_scale_state(model: keras.Model) -> list[keras.Variable]:
    optimizer = model.optimizer
    has_loss_scale = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return [optimizer.dynamic_scale, optimizer.step_counter] if has_loss_scale else []
