"""Extracts a backbone's features, for the linear probe, the head refit and the metrics."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np

from keras_mcvsvm.data import Split
from keras_mcvsvm.data.image_io import get_inference_batch_size
from keras_mcvsvm.ops.backend import Tensor
from keras_mcvsvm.progress import create_progress_bar
from keras_mcvsvm.runs.feature_cache import FeatureCache

_log = logging.getLogger(__name__)
_CHUNK_SIZE = 4096
# The maximum relative error of a cached vector. It allows for a GPU's rounding.
_CACHE_TOLERANCE = 0.02


class FeatureExtractor:
    """Computes a frozen backbone's features, once per split.

    With `cached=True`, each image's features are also stored on disk for later runs and commands.
    """

    def __init__(self, backbone: keras.Model, cached: bool = False) -> None:
        self.backbone = backbone
        name = cached and f"{compute_weights_digest(backbone)}-{backbone.output_shape[-1]}"
        self._cache = FeatureCache(name) if name else None
        self._features: dict[tuple[int, bytes], np.ndarray] = {}

    def get_features(self, split: Split) -> np.ndarray:
        self.extract_splits([split])
        return self._features[_get_split_key(split)]

    def compute_features(self, split: Split) -> np.ndarray:
        """Returns the features of a few synthetic images, without retaining them in memory."""
        job = _ExtractionJob(split, self.backbone, self._cache)
        list(job.run())
        return job.output

    def extract_splits(self, splits: Sequence[Split]) -> None:
        """Extracts the missing features of several splits, under one progress bar."""
        if not (splits := [s for s in splits if _get_split_key(s) not in self._features]):
            return
        jobs = [_ExtractionJob(split, self.backbone, self._cache) for split in splits]
        first_cached = next((job for job in jobs if len(job.hits)), None)
        if self._cache and first_cached and not first_cached.is_cache_valid():
            self._cache.delete_vectors()  # A different architecture has the same weights.
            jobs = [_ExtractionJob(split, self.backbone, self._cache) for split in splits]
        hit_count, miss_count = sum(len(j.hits) for j in jobs), sum(len(j.misses) for j in jobs)
        if self._cache and hit_count + miss_count:
            _log.info("Extracting features of %d images; %d more are cached", miss_count, hit_count)
        with create_progress_bar("Features", miss_count) as bar:
            for job in jobs:
                for image_count in job.run():
                    bar.update(image_count)
                self._features[_get_split_key(job.split)] = job.output


class _ExtractionJob:
    """The extraction of one split's features, of which some may be cached."""

    def __init__(self, split: Split, model: keras.Model, cache: FeatureCache | None) -> None:
        self.split, self.model, self.cache = split, model, cache
        self.output = np.empty((len(split), *model.output_shape[1:]), "float32")
        self.batch_size = get_inference_batch_size(model.input_shape[1:])
        is_cached = np.zeros(len(split), bool)
        if cache:
            images = (image for chunk in split.iter_chunks() for image in chunk)
            self.digests = [hashlib.sha256(image.tobytes()).digest() for image in images]
            is_cached = cache.read_vectors(self.digests, self.output)
        self.hits, self.misses = np.flatnonzero(is_cached), np.flatnonzero(~is_cached)

    def is_cache_valid(self) -> bool:
        fresh, cached = self._compute_features(self.hits[:1]), self.output[self.hits[:1]]
        return bool(np.linalg.norm(fresh - cached) <= _CACHE_TOLERANCE * np.linalg.norm(fresh))

    def run(self) -> Iterator[int]:
        """Computes the uncached rows, and yields the size of each finished batch."""
        for start in range(0, len(self.misses), self.batch_size):
            indices = self.misses[start : start + self.batch_size]
            self.output[indices] = self._compute_features(indices)
            if self.cache:
                self.cache.write_vectors([self.digests[i] for i in indices], self.output[indices])
            yield len(indices)

    def _compute_features(self, indices: np.ndarray) -> np.ndarray:
        images = self.split.images(indices)
        return call_on_padded_batch(self.model.predict_on_batch, images, self.batch_size)


def _get_split_key(split: Split) -> tuple[int, bytes]:
    return id(split.store), split.rows.tobytes()


def compute_weights_digest(model: keras.Model) -> str:
    """Hashes a model's input shapes and weights. Layer names do not affect it."""
    shapes = [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or []]
    digest = hashlib.sha256(repr(shapes).encode())
    for weight in model.get_weights():
        digest.update(repr(weight.shape).encode() + weight.tobytes())
    return digest.hexdigest()


def call_on_padded_batch(
    function: Callable[[np.ndarray], Tensor], images: np.ndarray, size: int
) -> Tensor:
    """Pads a batch to `size`, because a model is recompiled for each batch size."""
    batch = np.zeros((size, *images.shape[1:]), "float32")
    batch[: len(images)] = images
    return keras.tree.map_structure(lambda output: output[: len(images)], function(batch))


def apply_in_batches(
    function: Callable[..., Tensor], out: np.ndarray, *arrays: np.ndarray
) -> np.ndarray:
    """Applies a function of tensors to the arrays in chunks of rows, and fills `out`."""
    for start in range(0, len(out), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        tensors = [keras.ops.convert_to_tensor(array[rows]) for array in arrays]
        out[rows] = keras.ops.convert_to_numpy(function(*tensors))
    return out
