"""Runs a user's Keras model over labelled data in one pass, for `evaluate` and `calibrate`."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_mcvsvm.data import LoadOptions, Split, keras_decoding, model_data
from keras_mcvsvm.data.model_data import ModelData
from keras_mcvsvm.data.preprocessing import UINT8_RANGE, PixelRange
from keras_mcvsvm.data.readers.arrays import check_labels
from keras_mcvsvm.data.tf_elements import Batch
from keras_mcvsvm.data.thumbnails import ThumbnailArray, get_images
from keras_mcvsvm.inference import model_graph
from keras_mcvsvm.inference.calibration import get_class_logits, infer_activation
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.runtime import Outputs
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.progress import create_progress_bar
from keras_mcvsvm.validation import check_pixel_range, raise_invalid_argument

_PROBE_IMAGE_COUNT = 64
_PROBE_DEVIATIONS = 2  # The sign test's threshold, in standard deviations.
_PIXEL_RANGE_ADVICE = (
    "Pass the range that it was trained on, such as `pixel_range=(0, 1)` or "
    "`pixel_range=(0, 255)`, or pass a tf.data.Dataset with the preprocessing of training."
)


class Predictor(keras.Model):
    """Compiles a function of a model. It discards any update of the model's variables."""

    def __init__(self, model: keras.Model, function: Callable[[Any], dict[str, Tensor]]) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.model, self.function, self.built = model, function, True
        self.run_eagerly, self.jit_compile = model.run_eagerly, model.jit_compile

    def call(self, inputs: Any) -> dict[str, Tensor]:
        with keras.StatelessScope([(v, v.value) for v in self.model.variables]):
            return self.function(inputs)


@dataclasses.dataclass(frozen=True)
class ScoringOptions:
    """The arguments of `evaluate` and `calibrate` that describe the model and its data."""

    class_names: Sequence[str] | None = None
    pixel_range: PixelRange | None = None
    load_options: LoadOptions = dataclasses.field(default_factory=LoadOptions)
    with_report: bool = False  # Whether file names and thumbnails are needed.


class ScoredData(NamedTuple):
    splits: dict[str, Split]  # The images are thumbnails, if `pixel_range` is set.
    outputs: dict[str, Outputs]  # By split.
    model_class_names: list[str] | None  # None if neither the caller nor the data has names.
    class_names: list[str]  # The model's classes, followed by the data's other classes.
    pixel_range: PixelRange | None


def open_data(classifier: Classifier, source: Any, options: ScoringOptions) -> ModelData:
    """Opens `source` for a model. Only images that are decoded here are resized and scaled."""
    model, multi_label = classifier.network, classifier.multi_label
    if not model.built:
        raise ValueError("Expected a built model. Train it or load its weights first.")
    signature, pixel_range = model_graph.get_input_signature(model), options.pixel_range
    if not model_data.needs_decoding(source):
        if pixel_range is not None:
            expected = "None for arrays and tf.data, which reach the model unchanged"
            raise_invalid_argument("pixel_range", expected, pixel_range)
        data = model_data.open_inputs(source, signature, options.with_report)
        return dataclasses.replace(data, multi_label=multi_label)
    shape: Any = signature.shape
    if shape is None or None in shape or not keras_decoding.is_image_shape(shape):
        raise ValueError(
            "Expected a model with one image input of a fixed size, to resize files to. Received: "
            f"the input shape {shape}. Pass the tf.data.Dataset from "
            "`keras.utils.image_dataset_from_directory`, or arrays."
        )
    if pixel_range is None:
        if not model_graph.has_pixel_scaling(model, shape):
            raise ValueError(
                "The pixel range of the model is unknown, because no scaling from 0 to 255 was "
                f"found in it. {_PIXEL_RANGE_ADVICE}"
            )
    else:
        check_pixel_range(pixel_range)
    names = () if options.class_names is None else tuple(map(str, options.class_names))
    load_options = dataclasses.replace(
        options.load_options, eval_class_names=names, multi_label=multi_label or None
    )
    data = model_data.open_images(source, shape, pixel_range or UINT8_RANGE, load_options)
    return dataclasses.replace(data, multi_label=multi_label, is_range_assumed=pixel_range is None)


def score_data(
    predictor: Predictor, data: ModelData, class_names: Sequence[str] | None, with_thumbnails: bool
) -> ScoredData:
    """Computes the outputs of `predictor`, which include `"scores"`, for every split of `data`."""
    collector = _Collector(predictor, data, class_names, with_thumbnails)
    outputs = {name: collector.score_split(name, batches) for name, batches in data.splits.items()}
    labels, names = model_data.encode_labels(
        np.concatenate(collector.labels), data, collector.model_class_names, collector.unit_count
    )
    if collector.probe_images:
        scores = np.concatenate([each["scores"] for each in outputs.values()])
        _check_assumed_range(predictor, collector.probe_images, scores, labels)
    thumbnails: Any = collector.thumbnails
    whole = Split(thumbnails, np.arange(len(labels)), labels, np.array(collector.origins, object))
    ends = np.cumsum([len(each["scores"]) for each in outputs.values()])
    splits = dict(zip(outputs, map(whole.subset, np.split(whole.rows, ends)), strict=False))
    pixel_range = None if thumbnails is None else thumbnails.get_pixel_range()
    return ScoredData(splits, outputs, collector.model_class_names, names, pixel_range)


class _Collector:
    """Accumulates what must outlive a batch, since the data cannot be read in that order again."""

    def __init__(
        self,
        predictor: Predictor,
        data: ModelData,
        class_names: Sequence[str] | None,
        with_thumbnails: bool,
    ) -> None:
        self.predictor, self.data, self.class_names = predictor, data, class_names
        self.with_thumbnails = with_thumbnails
        self.unit_count = 0
        self.model_class_names: list[str] | None = None
        self.thumbnails: ThumbnailArray | None = None
        self.labels: list[np.ndarray] = []
        self.origins: list[str] = []
        self.probe_images: dict[int, np.ndarray] = {}

    def score_split(self, name: str, batches: Iterator[Batch]) -> Outputs:
        results, start = [], len(self.origins)
        with create_progress_bar("Scoring", 0) as bar:
            for batch in batches:
                results.append(outputs := _predict_batch(self.predictor, batch.inputs))
                if not self.unit_count:
                    self.unit_count = outputs["scores"].shape[1]
                    self.model_class_names = model_data.resolve_class_names(
                        self.data, self.class_names, max(self.unit_count, 2)
                    )
                self.labels.append(check_labels(batch.labels, len(outputs["scores"]), name))
                self._keep_images(batch)
                for file in batch.files or [None] * len(batch.labels):
                    self.origins.append(file or f"{name}[{len(self.origins) - start}]")
                bar.total = max(batch.min_sample_count, len(self.origins) - start)
                bar.update(len(batch.labels))
        if not results:
            raise ValueError("Expected at least one labelled sample. Received none.")
        return {key: np.concatenate([each[key] for each in results]) for key in results[0]}

    def _keep_images(self, batch: Batch) -> None:
        if self.data.is_range_assumed:
            step = math.ceil(batch.min_sample_count / _PROBE_IMAGE_COUNT)
            rows = enumerate(batch.inputs, len(self.origins))
            self.probe_images |= {row: image.copy() for row, image in rows if row % step == 0}
        images = get_images(batch.inputs) if self.with_thumbnails else None
        if images is None:
            self.with_thumbnails, self.thumbnails = False, None
            return
        if self.thumbnails is None:
            self.thumbnails = ThumbnailArray(images.shape[1:], batch.min_sample_count)
        self.thumbnails.append_images(images)


def _predict_batch(predictor: Predictor, inputs: Any) -> Outputs:
    outputs = predictor.predict_on_batch(inputs)
    if (scores := outputs["scores"]).ndim != 2:
        raise ValueError(f"Expected model outputs of shape (N, K). Received: {scores.shape}")
    if not np.isfinite(scores).all():
        raise ValueError("Expected finite model outputs. Received NaN or infinity.")
    # In the scope of a tf.distribute strategy, every replica returns the whole batch.
    size = len(keras.tree.flatten(inputs)[0])
    return {name: values[:size] for name, values in outputs.items()}


def _is_significantly_better(is_correct: np.ndarray, baseline: np.ndarray) -> bool:
    """A sign test on the samples that exactly one of the two classifies correctly."""
    deviation = np.sqrt(np.sum(is_correct != baseline))
    return bool(is_correct.sum() - baseline.sum() > _PROBE_DEVIATIONS * deviation)


def _check_assumed_range(
    predictor: Predictor, images: dict[int, np.ndarray], scores: np.ndarray, labels: np.ndarray
) -> None:
    """Detects a model that scales its input, but was also given pixels from 0 to 1 in training."""
    rows, pixels = list(images), np.stack(list(images.values())) / np.float32(255)
    chunks = np.array_split(pixels, math.ceil(len(pixels) / model_data.BATCH_SIZE))
    both = np.concatenate([scores[rows], *(_predict_batch(predictor, x)["scores"] for x in chunks)])
    logits, labels = get_class_logits(both, infer_activation(both)), labels[rows]
    predicted = logits > 0 if labels.ndim == 2 else logits.argmax(axis=1)
    targets = labels.reshape(len(rows), -1)[:, : logits.shape[1]]
    is_correct, is_correct_if_scaled = (predicted.reshape(2, *targets.shape) == targets).all(axis=2)
    values, counts = np.unique(targets, axis=0, return_counts=True)
    is_majority = (targets == values[counts.argmax()]).all(axis=1)  # A constant prediction's hits.
    if all(
        _is_significantly_better(is_correct_if_scaled, each) for each in (is_correct, is_majority)
    ):
        raise ValueError(
            f"The model classifies {is_correct_if_scaled.sum()} of {len(rows)} images correctly "
            f"with pixels from 0 to 1, but {is_correct.sum()} with pixels from 0 to 255. "
            + _PIXEL_RANGE_ADVICE
        )
