"""Reads FER2013's CSV, which tensorflow-datasets lacks."""

import dataclasses
from collections import defaultdict
from pathlib import Path

import numpy as np

from keras_mcvsvm.data.dataset import LoadOptions, RawDataset
from keras_mcvsvm.data.readers import csv_rows
from keras_mcvsvm.data.readers.arrays import check_size, read_mapping

_EMOTIONS = ("angry", "disgust", "fear", "happy", "sad", "surprise", "neutral")
_SPLITS = {"training": "train", "publictest": "val", "privatetest": "test"}
_SIDE = 48


def find_header(path: Path) -> csv_rows.Header | None:
    return csv_rows.find_header(path, lambda names: "pixels" in map(str.lower, names))


def read_fer2013(path: Path, options: LoadOptions) -> RawDataset:
    check_size(path, path.stat().st_size)
    header = find_header(path) or csv_rows.Header(0, ",", [])
    columns = [name.lower() for name in header.names]
    if "emotion" not in columns:
        raise ValueError(f"{path} has no labels: expected a column named 'emotion'.")
    arrays: dict[str, list[object]] = defaultdict(list)
    for number, row in csv_rows.iter_rows(path, header, errors="replace"):
        try:
            cells = dict(zip(columns, row, strict=False))
            split, image, label = _parse_row(cells, "usage" in columns)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
        arrays[f"x_{split}"].append(image)
        arrays[f"y_{split}"].append(label)
    if "x_train" not in arrays:
        raise ValueError(f"{path} has no training rows.")
    raw = read_mapping({**arrays, "class_names": _EMOTIONS}, options)
    config = dataclasses.replace(raw.preprocessing, may_flip=True)
    return dataclasses.replace(raw, preprocessing=config)


def _parse_row(cells: dict[str, str], has_usage: bool) -> tuple[str, np.ndarray, int]:
    usage = cells.get("usage", "") if has_usage else "training"
    if usage.lower() not in _SPLITS:
        raise ValueError(f"expected a Usage of Training, PublicTest or PrivateTest, not {usage!r}")
    emotion = cells.get("emotion", "")
    if emotion.removesuffix(".0") not in tuple("0123456"):
        raise ValueError(f"expected an emotion from 0 to 6, not {emotion!r}")
    pixels = np.fromstring(cells.get("pixels", ""), int, sep=" ")
    if pixels.size != _SIDE**2 or pixels.min() < 0 or pixels.max() > 255:
        raise ValueError(f"expected {_SIDE**2} pixels from 0 to 255, received {pixels.size}")
    return _SPLITS[usage.lower()], pixels.astype("uint8").reshape(_SIDE, _SIDE), int(emotion[0])
