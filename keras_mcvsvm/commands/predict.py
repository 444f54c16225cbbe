"""`predict`: classifies image files with a run, or with a file exported from one."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_mcvsvm.data import image_io
from keras_mcvsvm.data.directory_scan import scan_directory
from keras_mcvsvm.data.image_loader import decode_images
from keras_mcvsvm.inference.runtime import Outputs, is_exported_file, load_exported_model
from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.progress import create_progress_bar
from keras_mcvsvm.validation import check_integer, raise_invalid_argument


def predict(
    run: str | os.PathLike[str], paths: Iterable[str | os.PathLike[str]], top: int = 1
) -> Iterator[dict[str, Any]]:
    """Classifies image files with the preprocessing of training.

    Args:
        run: A run directory; or its `model.onnx` or `model.tflite`, which need no TensorFlow.
        paths: Files, and directories, which are searched recursively.
        top: The number of most likely classes to return. A multi-label model returns all.

    Yields:
        For each file, `file`, `class_name`, `class_id`, `probability`, `unknown` and
        `unknown_score`, and for further classes `class_name_2` and so on; or, if it cannot be
        decoded, `file` and `error`. A multi-label model yields `file`, the predicted
        `class_names`, most probable first, and a dict of every class's `probabilities`.

    Raises:
        FileNotFoundError: If a path holds no image.
        ValueError: If the run is unfinished, or was trained on standardized arrays.

    Example:
        ```python
        for row in km.predict("runs/photos", ["new/"], top=2):
            print(row["file"], row["class_name"], row["class_name_2"])
        ```
    """
    check_integer("top", top, 1)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in paths for file in _list_images(expand_path(path))]
    model = _load_model(expand_path(run))
    if not (config := model.preprocessing).known_scale:
        raise ValueError(
            f"{run} was trained on arrays that were standardized or of an unknown scale, to which "
            "a file's pixels cannot be converted. Preprocess the images as for training, and pass "
            "them to its model.keras or its SavedModel."
        )
    decoded = zip(files, decode_images(files, config), strict=True)
    results = create_progress_bar("Predicting", len(files), decoded)
    batch_size = image_io.get_inference_batch_size(config.image_shape)
    for batch in itertools.batched(results, batch_size, strict=False):
        pixels, errors = np.zeros((len(batch), *config.image_shape), "uint8"), list[str | None]()
        for index, (file, result) in enumerate(batch):
            if isinstance(result, image_io.ImageDecodeError):
                errors.append(str(result))
            else:
                errors.append(image_io.describe_missing_range(file, result.value_range, config))
                pixels[index] = result.pixels
        outputs = model.predict(pixels)
        build_rows = _build_multi_label_rows if "predicted" in outputs else _build_rows
        rows = build_rows(outputs, model.class_names, top)
        for (file, _), error, row in zip(batch, errors, rows, strict=True):
            yield {"file": str(file), **({"error": error} if error else row)}


def _load_model(path: Path) -> Any:
    if is_exported_file(path):
        return load_exported_model(path)
    from keras_mcvsvm.runs.run import Run  # Only this case imports Keras.

    return Run.load(path)


def _list_images(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir() and (files := scan_directory(path).list_files()):
        return files
    raise FileNotFoundError(f"There is no image at {path}.")


def _build_rows(outputs: Outputs, class_names: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
    ranking = np.argsort(-outputs["scores"], axis=1, kind="stable")[:, :top]
    for index, class_ids in enumerate(ranking.tolist()):
        row: dict[str, Any] = {}
        for rank, class_id in enumerate(class_ids, 1):
            suffix = f"_{rank}" if rank > 1 else ""
            row |= {f"class_name{suffix}": class_names[class_id], f"class_id{suffix}": class_id}
            row[f"probability{suffix}"] = float(outputs["probabilities"][index, class_id])
        if "unknown" in outputs:
            row["unknown"] = bool(outputs["unknown"][index])
            row["unknown_score"] = float(outputs["unknown_score"][index])
        yield row


def _build_multi_label_rows(
    outputs: Outputs, class_names: Sequence[str], top: int
) -> Iterator[dict[str, Any]]:
    if top != 1:
        raise_invalid_argument("top", "unset for a multi-label model, which reports all", top)
    for predicted, values in zip(outputs["predicted"], outputs["probabilities"], strict=True):
        ranking = np.argsort(-values, kind="stable")
        yield {
            "class_names": [class_names[index] for index in ranking if predicted[index]],
            "probabilities": dict(zip(class_names, values.tolist(), strict=True)),
        }
