"""An on-disk LRU cache, so that a backbone processes each image only once."""

import contextlib
import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from keras_mcvsvm.paths import expand_path

_log = logging.getLogger(__name__)
MAX_BYTES = 2 * 2**30
_LOCK_TIMEOUT = 60  # The seconds to wait for another process that is writing.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS features (
        backbone TEXT, image BLOB, used REAL, vector BLOB, PRIMARY KEY (backbone, image)
    );
    CREATE INDEX IF NOT EXISTS by_age ON features (used);
"""
_SELECT = "SELECT vector FROM features WHERE backbone = ? AND image = ?"
_TOUCH = "UPDATE features SET used = ? WHERE backbone = ? AND image = ?"
_EVICT = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY used LIMIT 8)"
_BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


def get_cache_path() -> Path | None:
    """Returns the database path, or None if the cache is disabled."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "keras-mcvsvm"
    directory = os.environ.get("KERAS_MCVSVM_CACHE", str(default))
    return expand_path(directory) / "features.sqlite" if directory else None


class FeatureCache:
    """One backbone's float32 vectors, by the digest of an image's pixels.

    Above `MAX_BYTES` for all backbones together, the least recently used vectors are evicted.
    After a database error, the cache logs a warning and behaves as if it were empty.
    """

    def __init__(self, backbone: str) -> None:
        self.backbone, self.path = backbone, get_cache_path()

    def read_vectors(self, digests: Sequence[bytes], out: np.ndarray) -> np.ndarray:
        """Copies the cached vectors to their rows of `out`, and returns the mask of those rows."""
        is_cached, now = np.zeros(len(digests), bool), time.time()

        def select_rows(database: sqlite3.Connection) -> None:
            for row, digest in enumerate(digests):
                for (vector,) in database.execute(_SELECT, (self.backbone, digest)).fetchall():
                    if len(vector) == out[row].nbytes:
                        out[row], is_cached[row] = np.frombuffer(vector, "float32"), True
            hits = itertools.compress(digests, is_cached)
            database.executemany(_TOUCH, [(now, self.backbone, digest) for digest in hits])

        self._run_transaction(select_rows)
        return is_cached

    def write_vectors(self, digests: Sequence[bytes], vectors: np.ndarray) -> None:
        now = time.time()
        pairs = zip(digests, vectors, strict=True)
        rows = [(self.backbone, digest, now, vector.tobytes()) for digest, vector in pairs]

        def insert_rows(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)
            while database.execute(_BYTES_IN_USE).fetchone()[0] > MAX_BYTES:
                if not database.execute(_EVICT).rowcount:
                    break

        self._run_transaction(insert_rows)

    def delete_vectors(self) -> None:
        statement = "DELETE FROM features WHERE backbone = ?"
        self._run_transaction(lambda database: database.execute(statement, (self.backbone,)))

    def _run_transaction(self, operation: Callable[[sqlite3.Connection], object]) -> None:
        if self.path is None:
            return
        try:
            # Features leak information about the images, so only the owner may read them.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
            database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT)
            with contextlib.closing(database):
                database.executescript(_SCHEMA)
                with database:
                    operation(database)
        except (sqlite3.Error, OSError) as error:
            _log.warning("Disabling the cache %s: %s. It is safe to delete.", self.path, error)
            self.path = None
