"""Imports Keras for the command line, with less start-up time and log output."""

import contextlib
import gc
import importlib
import io
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirects file descriptor 2, to which TensorFlow logs before it reads its log level."""
    original = os.dup(2)
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def _freeze_new_objects() -> Iterator[None]:
    """Permanently excludes the objects created in the block from garbage collection.

    Importing TensorFlow creates many long-lived objects, which every full collection would scan.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_output_streams() -> None:
    """Makes redirected output UTF-8, and makes a terminal escape what it cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if stream.isatty():
            stream.reconfigure(errors="backslashreplace")
        else:  # Windows' newline translation would turn a CSV row's "\r\n" into "\r\r\n".
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def start_keras(debug: bool) -> None:
    # TensorFlow leaves oneDNN off on many x86 processors where it helps.
    if platform.machine() in ("x86_64", "AMD64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if not debug:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # If Keras is already loaded, a host program called `main`, and its objects must not be frozen.
    if "keras" not in sys.modules:
        with _freeze_new_objects(), contextlib.nullcontext() if debug else _suppress_stderr():
            importlib.import_module("keras")
    for name in () if debug else ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
