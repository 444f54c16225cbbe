"""A run's classifier on disk."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.inference.calibration import Calibration
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import call_on_padded_batch
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.inference.runtime import Outputs
from keras_mcvsvm.layers import UnknownScore
from keras_mcvsvm.paths import compute_file_digest
from keras_mcvsvm.runs.file_io import (
    read_arrays,
    read_json,
    verify_file,
    write_atomically,
    write_json,
)
from keras_mcvsvm.runs.manifest import CALIBRATION_FILE, MODEL_FILE, OOD_FILE, RUN, THUMBNAILS_FILE
from keras_mcvsvm.runs.owned_files import OutputDirectory
from keras_mcvsvm.runs.staging import get_result_directory


@dataclasses.dataclass
class Run:
    """A calibrated classifier and its preprocessing. It predicts like an `ExportedModel`."""

    path: Path
    classifier: Classifier
    preprocessing: PreprocessingConfig
    _batch_size: int = 0

    @classmethod
    def load(cls, path: Path) -> Run:
        """Loads a finished run; the new one, if another process replaces it meanwhile."""
        while True:
            state = _get_commit_state(path)
            try:
                run = cls._read_files(state[0])
            except ValueError, OSError:
                if _get_commit_state(path) == state:
                    raise
            else:
                if _get_commit_state(path) == state:
                    return run

    @classmethod
    def _read_files(cls, path: Path) -> Run:
        manifest = RUN.read(path)
        if not RUN.is_finished(path):
            raise ValueError(f"{path} is not finished. Repeat its command to resume it.")
        verify_file(path / MODEL_FILE)
        model = keras.saving.load_model(path / MODEL_FILE, compile=False, safe_mode=True)
        multi_label = manifest["settings"].get("multi_label", False)
        values = read_json(path / CALIBRATION_FILE)
        calibration = (MultiLabelCalibration if multi_label else Calibration)(**values)
        classifier = Classifier(model, manifest["class_names"], calibration, None, multi_label)
        if OOD_FILE in manifest["files"]:
            layer = UnknownScore()
            layer.build([classifier.head.input.shape, classifier.head.output.shape])
            layer.set_weights(read_arrays(path / OOD_FILE))
            classifier = dataclasses.replace(classifier, unknown=layer)
        return cls(path, classifier, PreprocessingConfig.from_dict(manifest["preprocessing"]))

    def save(self, directory: OutputDirectory, training_index: Sequence[np.ndarray]) -> None:
        """Writes the classifier, and the index of its training images."""
        calibration, unknown = self.classifier.calibration, self.classifier.unknown
        assert calibration
        with write_atomically(directory.register_file(MODEL_FILE)) as partial:
            self.classifier.model.save(partial)
        values = {k: v for k, v in dataclasses.asdict(calibration).items() if k != "activation"}
        write_json(directory.register_file(CALIBRATION_FILE), values)
        archives = {} if unknown is None else {OOD_FILE: unknown.get_weights()}
        for name, arrays in (archives | {THUMBNAILS_FILE: training_index}).items():
            with write_atomically(directory.register_file(name)) as partial:
                np.savez(partial, *arrays)

    @property
    def class_names(self) -> Sequence[str]:
        return self.classifier.class_names

    def predict(self, pixels: np.ndarray) -> Outputs:
        """Classifies uint8 images. A batch is padded to the largest so far, to avoid retracing."""
        self._batch_size = max(self._batch_size, len(pixels))
        images = self.preprocessing.scale_pixels(pixels.astype("float32"))
        return call_on_padded_batch(self.classifier.predict, images, self._batch_size)

    def compute_model_digest(self) -> str:
        return compute_file_digest(self.path / MODEL_FILE)

    def has_frozen_backbone(self) -> bool:
        """Whether the backbone is a pretrained one that training left unchanged."""
        return read_json(self.path / RUN.marker).get("chosen", {}).get("fine_tuned") is False

    def load_training_index(self) -> list[np.ndarray] | None:
        is_stored = THUMBNAILS_FILE in RUN.read(self.path)["files"]
        return read_arrays(self.path / THUMBNAILS_FILE) if is_stored else None


def _get_commit_state(path: Path) -> tuple[Path, int | None]:
    directory = get_result_directory(path)
    try:
        return directory, (directory / RUN.marker).stat().st_mtime_ns
    except OSError:
        return directory, None
