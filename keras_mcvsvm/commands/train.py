"""`train`: from data to a run directory."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras

from keras_mcvsvm.commands import artifacts, setup
from keras_mcvsvm.data import Source
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.runs.manifest import CHECKPOINT_FILE, RUN
from keras_mcvsvm.runs.output_directory import (
    check_output_directory,
    get_working_directory,
    open_output_directory,
)
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.settings import Settings
from keras_mcvsvm.training.tensorboard_logs import open_tensorboard_callbacks
from keras_mcvsvm.validation import raise_invalid_argument


def train(
    data: Source,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    overwrite: bool = False,
    tensorboard: bool = False,
    strategy: str = "auto",
    precision: str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: bool = True,
) -> dict[str, Any] | None:
    """Trains a classifier and writes a run directory. A repeated call resumes an unfinished run.

    Args:
        data: Any source that `load_data` accepts.
        out: The run directory.
        settings: How to train.
        overwrite: Whether to replace a finished, different or corrupt run, or to write beside
            other files. A finished run stays usable until the new one is complete.
        tensorboard: Whether to write TensorBoard logs to `out/logs`.
        strategy: `"auto"`, `"single"`, `"mirrored"` or `"multi_worker"`.
        precision: `"auto"`, `"float32"`, `"mixed_bfloat16"` or `"mixed_float16"`.
        callbacks: Additional Keras callbacks.
        verbose: Whether to show progress.

    Returns:
        The contents of `metrics.json`; None on a worker that is not the chief.

    Raises:
        ValueError: If the data is invalid, or a setting cannot apply.
        FileExistsError: If `out` holds other work and `overwrite` is false.
        RuntimeError: If training diverges or runs out of memory, or the export fails.

    Example:
        ```python
        metrics = km.train("photos/", "runs/photos", km.Settings(fine_tune=True))
        ```
    """
    out = expand_path(out)
    if tensorboard and keras.backend.backend() != "tensorflow":
        raise_invalid_argument("tensorboard", "off unless the backend is TensorFlow", tensorboard)
    devices = select_devices(strategy, precision)
    if not devices.multi_worker:
        check_output_directory(out, RUN, overwrite)
    dataset, config = setup.prepare_run(data, settings, out, RUN, overwrite, devices.on_gpu)
    trainer, config = setup.create_trainer(dataset, config, settings, devices)
    dataset = trainer.data

    manifest = setup.get_identity(config, dataset), setup.get_run_metadata(data, dataset)
    writes, inputs = (
        artifacts.list_run_files(config, tensorboard),
        setup.list_input_paths(data, config),
    )
    opener = open_output_directory(
        out, RUN, *manifest, overwrite=overwrite, output_names=writes, inputs=inputs
    )
    with contextlib.ExitStack() as stack:
        with devices.propagate_failure("The chief cannot use the run directory; see its output."):
            directory = stack.enter_context(opener) if devices.is_chief else None
        if directory is None:
            checkpoint = get_working_directory(out) / CHECKPOINT_FILE
            trainer.fit(config, FitOptions(checkpoint, callbacks, artifacts.get_verbosity(verbose)))
            return None
        if tensorboard:
            logs = open_tensorboard_callbacks(directory.register_file("logs"))
            callbacks = [*callbacks, *stack.enter_context(logs)]
        return artifacts.complete_run(directory, config, trainer, callbacks, verbose)
