"""Disk-backed storage for decoded images, so that memory use is independent of their count."""

import math
import shutil
import tempfile
import threading
import weakref

import numpy as np

_MAX_MAPPED_IMAGE_BYTES, _MAX_MAPPED_FILE_BYTES = 2**14, 2**28


class DiskArray:
    """A uint8 array `(N, H, W, C)` in a temporary file, indexed by an array of rows.

    The file is unlinked, so it is removed even after `kill -9`. Mapped pages count towards the
    resident set size, so the file is memory-mapped only if it is small and its images are tiny,
    where one system call per image would dominate the read time.
    """

    dtype = np.dtype("uint8")

    def __init__(self, image_shape: tuple[int, ...], expected_count: int) -> None:
        self._image_bytes = math.prod(image_shape)
        size, directory = expected_count * self._image_bytes, tempfile.gettempdir()
        if size > shutil.disk_usage(directory).free:
            raise ValueError(
                f"The decoded images need {size / 2**30:.1f} GiB, more than is free in "
                f"{directory}. Lower --image-size, or set TMPDIR to a larger disk."
            )
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.shape = (0, *image_shape)
        self._map = np.empty(self.shape, self.dtype)

    def append(self, image: np.ndarray) -> None:
        self[self.shape[0]] = image

    def __setitem__(self, row: int, image: np.ndarray) -> None:
        """Replaces an image, or appends one if `row` is the current length."""
        self.shape = (max(self.shape[0], row + 1), *self.shape[1:])
        with self._lock:
            self._file.seek(row * self._image_bytes)
            if self._file.write(image.tobytes()) != self._image_bytes:
                raise OSError(f"No space left for decoded images in {tempfile.gettempdir()}.")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), self.dtype)
        self.read_into(images, rows)
        return images

    def read_row(self, row: int) -> np.ndarray:
        with self._lock:
            self._file.seek(row * self._image_bytes)
            return np.frombuffer(self._file.read(self._image_bytes), self.dtype).reshape(
                self.shape[1:]
            )

    def read_into(self, out: np.ndarray, rows: np.ndarray) -> None:
        has_small_images = self._image_bytes <= _MAX_MAPPED_IMAGE_BYTES
        if has_small_images and math.prod(self.shape) <= _MAX_MAPPED_FILE_BYTES:
            out[:] = self._map_file()[rows]
            return
        with self._lock:
            for image, row in zip(out, rows.tolist(), strict=True):
                self._file.seek(row * self._image_bytes)
                self._file.readinto(image.data)

    def _map_file(self) -> np.ndarray:
        if self._map.shape != self.shape:
            with self._lock:
                self._map = np.asarray(np.memmap(self._file, self.dtype, "r", shape=self.shape))
        return self._map
