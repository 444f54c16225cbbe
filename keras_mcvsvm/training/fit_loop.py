"""Gradient descent with a checkpoint after every epoch."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_mcvsvm.data import Dataset
from keras_mcvsvm.data.batches import Batches, TrainingBatches
from keras_mcvsvm.progress import create_progress_bar
from keras_mcvsvm.training.checkpoint import Checkpoint
from keras_mcvsvm.training.config import TrainingConfig, get_training_split
from keras_mcvsvm.training.devices import Devices, use_float32
from keras_mcvsvm.training.errors import StopOnDivergence
from keras_mcvsvm.training.logit_adjustment import compute_sample_weights
from keras_mcvsvm.training.memory import release_custom_gradients
from keras_mcvsvm.training.model_factory import build_phase_model

_log = logging.getLogger(__name__)
_MIN_PAIRED_FRACTION = 0.25  # Of samples that share their batch with another of their class.


class FitOptions(NamedTuple):
    """How the loop runs. None of this changes the result of an epoch."""

    checkpoint: Path
    callbacks: Sequence[keras.callbacks.Callback] = ()
    verbose: int = 0
    stop_epoch: int | None = None
    build_model: Callable[[TrainingConfig, Dataset, range, bool], keras.Model] = build_phase_model


def normalize_logs(logs: dict[str, Any]) -> dict[str, float]:
    """Removes the output name that Keras adds to a metric's name for a model with two outputs."""
    return {name.replace("scores_accuracy", "accuracy"): float(v) for name, v in logs.items()}


class _CheckpointSaver(keras.callbacks.Callback):
    def __init__(self, path: Path, devices: Devices) -> None:
        super().__init__()
        self.state, self.path, self.devices = Checkpoint.load(path), path, devices

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state = self.state.record_epoch(self.model, normalize_logs(logs), str(self.devices))
        if self.devices.is_chief:
            self.state.save(self.path)


class StepProgressBar(keras.callbacks.Callback):
    """One progress bar over all steps of a run. The caller closes `bar`."""

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self.steps_per_epoch, self.epoch = config.steps_per_epoch, 0
        self.bar = create_progress_bar(config.loss, config.epochs * config.steps_per_epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.bar.update(self.epoch * self.steps_per_epoch + batch + 1 - self.bar.n)


@release_custom_gradients()
def fit_model(
    config: TrainingConfig,
    data: Dataset,
    devices: Devices,
    options: FitOptions,
    head: Sequence[np.ndarray] = (),
) -> Checkpoint:
    """Trains from the checkpoint on. `head` may hold the initial kernel, bias and centers."""
    train, saver = get_training_split(config, data), _CheckpointSaver(options.checkpoint, devices)
    devices.check_workers_agree(
        (config, data.fingerprint, saver.state.epoch),
        "The workers differ. All need the same data, settings and, to resume, run directory.",
    )
    for size in (config.batch_size, Batches(data.val, config.batch_size).last_batch_size):
        devices.check_batch_size(size)
    if options.verbose and saver.state.epoch:
        _log.info("Resuming after epoch %d of %d", saver.state.epoch, config.epochs)
    if options.verbose and config.loss_spec.class_name == "MCVSVM" and not config.multi_label:
        _warn_about_singletons(train.labels, config.batch_size)
    # Fine-tuning keeps the sample weights under which its initial head is the optimum.
    is_weighted = config.uses_linear_probe and config.prior == "balanced"
    weights = compute_sample_weights(train.labels, config.prior) if is_weighted else None
    for epochs in config.phases:
        start, stop = saver.state.epoch, min(epochs.stop, options.stop_epoch or config.epochs)
        if start >= stop:
            continue
        with devices.scope():
            model = options.build_model(config, data, epochs, devices.jit)
        if start:
            saver.state.restore(model, with_optimizer=start > epochs.start)
        elif head:
            model.get_layer("scores").set_weights(head[:2])
            if config.has_centers:
                centers = model.get_layer("centers")
                centers.kernel.assign(head[2] / centers.gain)
        steps = range(start * config.steps_per_epoch, stop * config.steps_per_epoch)
        layout, augmentation = (config.batch_size, len(model.outputs)), (config.flip, config.shift)
        batches = TrainingBatches(train, *layout, steps, config.seed, *augmentation, weights)
        model.fit(
            batches.to_fit_input(),
            validation_data=Batches(data.val, *layout).to_fit_input(),
            initial_epoch=start,
            epochs=stop,
            steps_per_epoch=config.steps_per_epoch,
            shuffle=False,
            callbacks=[StopOnDivergence(), saver, *options.callbacks],
            verbose=options.verbose,
        )
        if model.stop_training:
            break
    return saver.state


def restore_model(config: TrainingConfig, data: Dataset, state: Checkpoint) -> keras.Model:
    """Returns the model of a final checkpoint, in float32 and on one device."""
    with use_float32():
        model = build_phase_model(config, data, config.phases[-1], jit="auto")
    state.restore(model, with_optimizer=True)
    return model


def _warn_about_singletons(labels: np.ndarray, batch_size: int) -> None:
    frequencies = np.bincount(labels) / len(labels)
    paired_fraction = 1 - frequencies @ (1 - frequencies) ** (batch_size - 1)
    if paired_fraction < _MIN_PAIRED_FRACTION:
        _log.warning(
            "Only %.0f%% of samples share a batch with another of their class, so the scatter "
            "term has little effect. Increase the batch size.",
            100 * paired_fraction,
        )
