"""Feeds splits to Keras in batches."""

import math
import mmap
import os
import weakref
from typing import Any

import keras
import numpy as np

from keras_mcvsvm.data.dataset import Split

# Small chunks stay in the CPU cache, and their temporaries need no new pages from the OS.
_CHUNK_BYTES = 2**18
_MAX_THREADS = 8


class Batches(keras.utils.PyDataset):
    """The batches of a split, in order and unaugmented, with the labels repeated per output.

    Images keep their dtype, usually uint8, and the model casts them on its device.
    The last batch includes the remainder, so that none is too small to shard across replicas.
    """

    def __init__(self, split: Split, batch_size: int, outputs: int = 1) -> None:
        super().__init__()
        self.split, self.batch_size, self.outputs = split, min(batch_size, len(split)), outputs
        self.sample_weights: np.ndarray | None = None
        self.last_batch_size = self.batch_size + len(split) % self.batch_size

    def __len__(self) -> int:
        return len(self.split) // self.batch_size

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start = index * self.batch_size
        size = self.batch_size if index + 1 < len(self) else self.last_batch_size
        indices = slice(start, start + size)
        return self._pack_batch(self.split.images(indices), indices)

    def to_fit_input(self) -> Any:
        """Returns the input for `fit`: on TensorFlow a multithreaded tf.data pipeline.

        Keras' own `PyDataset` adapter is single-threaded and copies each batch three times.
        """
        if keras.backend.backend() != "tensorflow":
            return self
        import tensorflow as tf

        def load_arrays(index: np.ndarray) -> list[np.ndarray]:
            return [keras.tree.flatten(part)[0] for part in self[int(index)]]

        def load_tensors(index: Any) -> tuple[Any, ...]:
            dtypes = [tf.as_dtype(self.split.store.dtype), tf.int32]
            dtypes += [] if self.sample_weights is None else [tf.float32]
            images, *vectors = tf.numpy_function(load_arrays, [index], dtypes)
            images.set_shape((None, *self.split.store.shape[1:]))
            shapes = [(None, *self.split.labels.shape[1:]), (None,)]
            vectors = list(map(tf.ensure_shape, vectors, shapes, strict=False))
            return images, *map(self._repeat_per_output, vectors)

        # Autotuning would let the threads prefetch enough batches to exhaust memory.
        options = tf.data.Options()
        options.autotune.enabled = False
        shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        options.experimental_distribute.auto_shard_policy = shard_policy
        threads = min(max(os.cpu_count() or 1, 2), _MAX_THREADS)
        load_batch = tf.autograph.experimental.do_not_convert(load_tensors)
        return tf.data.Dataset.range(len(self)).map(load_batch, threads).with_options(options)

    def _repeat_per_output(self, labels: Any) -> Any:
        return labels if self.outputs == 1 else (labels,) * self.outputs

    def _pack_batch(self, images: np.ndarray, indices: Any) -> tuple[Any, ...]:
        vectors = [self.split.labels[indices].astype("int32")]
        if self.sample_weights is not None:
            vectors.append(self.sample_weights[indices].astype("float32"))
        return images, *map(self._repeat_per_output, vectors)


class TrainingBatches(Batches):
    """The shuffled and augmented batches of a range of training steps.

    A batch depends only on `seed` and its step, so a resumed run reproduces an uninterrupted one,
    and all workers agree on the global batch.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        outputs: int,
        steps: range,
        seed: int,
        flip: bool,
        shift: int,
        sample_weights: np.ndarray | None = None,
    ) -> None:
        super().__init__(split, batch_size, outputs)
        self.steps, self.seed, self.flip, self.shift = steps, seed, flip, shift
        self.sample_weights = sample_weights
        self._flip_parity = np.random.default_rng([seed, 0]).integers(2, size=len(split))
        self._cached_order = (-1, np.arange(0))
        self._buffers = _BufferPool((self.batch_size, *split.store.shape[1:]), split.store.dtype)

    def __len__(self) -> int:
        return len(self.steps)

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        """Returns the sample order of one epoch."""
        return np.random.default_rng([self.seed, 1, epoch]).permutation(len(self.split))

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        step = self.steps[index]
        epoch, batch_index = divmod(step, len(self.split) // self.batch_size)
        cached_epoch, order = self._cached_order
        if cached_epoch != epoch:
            order = self.get_epoch_order(epoch)
            self._cached_order = epoch, order
        indices = order[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]
        rng = np.random.default_rng([self.seed, 2, step])
        offsets = rng.integers(2 * self.shift + 1, size=(2, len(indices)))
        # Alternating flips yield both orientations of each image in two consecutive epochs.
        flip_mask = (self._flip_parity[indices] + epoch) % 2 == 1
        images = self._buffers.acquire_array()
        self.split.read_into(images, indices)
        size = max(1, _CHUNK_BYTES // images[0].nbytes)
        for window in (slice(start, start + size) for start in range(0, len(indices), size)):
            chunk = images[window]
            if self.shift:
                _shift_images(chunk, self.shift, *offsets[:, window])
            if self.flip and (mask := flip_mask[window]).any():
                chunk[mask] = _flip_images(chunk[mask])
        return self._pack_batch(images, indices)


class _BufferPool:
    """Arrays whose memory is reused once they are unreferenced.

    Zeroing new pages for each batch would take longer than reading and augmenting it.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self._free: list[mmap.mmap] = []

    def acquire_array(self) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            memory = mmap.mmap(-1, math.prod(self.shape) * self.dtype.itemsize)
        flat = np.frombuffer(memory, self.dtype)
        weakref.finalize(flat, self._free.append, memory)
        return flat.reshape(self.shape)


def _flip_images(images: np.ndarray) -> np.ndarray:
    """Flips horizontally. NumPy is four times as fast per channel as on whole pixels."""
    flipped = np.empty_like(images)
    for channel in range(images.shape[3]):
        flipped[..., channel] = images[:, :, ::-1, channel]
    return flipped


def _shift_images(images: np.ndarray, shift: int, top: np.ndarray, left: np.ndarray) -> None:
    """Reflection-pads each image, and overwrites it with the crop at `(top, left)`."""
    # Viewing each pixel as one element makes copying the narrow margins much faster.
    pixels = images.view((np.void, images.shape[3] * images.itemsize))[..., 0]
    count, height, width = pixels.shape
    padded = np.empty((count, height + 2 * shift, width + 2 * shift), pixels.dtype)
    padded[:, shift:-shift, shift:-shift] = pixels
    for lines in (padded[:, shift:-shift].swapaxes(1, 2), padded):
        lines[:, :shift] = lines[:, shift + 1 : 2 * shift + 1][:, ::-1]
        lines[:, -shift:] = lines[:, -2 * shift - 1 : -shift - 1][:, ::-1]
    shape = (count, 2 * shift + 1, 2 * shift + 1, height, width)
    crops = np.ndarray(shape, padded.dtype, padded, strides=(*padded.strides, *padded.strides[1:]))
    pixels[:] = crops[np.arange(count), top, left]
