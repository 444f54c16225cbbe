"""TensorBoard logs for an output directory of any name."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_mcvsvm.runs.temporary_directory import copy_new_bytes, make_temporary_directory


@contextlib.contextmanager
def open_tensorboard_callbacks(log_directory: Path) -> Iterator[list[keras.callbacks.Callback]]:
    """Yields callbacks that log to a staging directory, and copy to `log_directory` each epoch."""
    with make_temporary_directory() as staging_directory:

        def copy_logs(*_: object) -> None:
            copy_new_bytes(Path(staging_directory), log_directory)

        yield [
            keras.callbacks.TensorBoard(staging_directory, write_graph=False),
            keras.callbacks.LambdaCallback(on_epoch_end=copy_logs, on_train_end=copy_logs),
        ]
