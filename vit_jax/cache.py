"""Keeps results on disk that take long to compute. Damage to one only costs time."""

import contextlib
import functools
import gzip
import hashlib
import json
import logging
import math
import os
import shutil
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vit_jax import environment, storage
from vit_jax.errors import UserError

_tell_once = functools.cache(logging.getLogger(__name__).info)
_FEATURES_GB = "2"
_PATIENCE_SECONDS = 60  # For another process that is writing.
_SEAL_BYTES = 4
_ROW_OVERHEAD = 100  # Bytes, with its key and its entry in the index.
_DELETE_OLDEST = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid LIMIT ?)"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def remember(purpose: str, inputs: object, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gives. `inputs` is whatever decides it, and is known by its `repr`."""
    path = environment.cache_dir(purpose) / f"{hashlib.sha256(ascii(inputs).encode()).hexdigest()}.json.gz"
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
        return json.loads(gzip.decompress(path.read_bytes()))  # gzip checks the content.
    value = compute()
    with contextlib.suppress(OSError):  # The home may be read-only.
        storage.write_whole(path, gzip.compress(json.dumps(value).encode(), compresslevel=3))
    return value


def features_limit() -> int:
    """The most bytes that cached features may take."""
    text = os.environ.get("VIT_JAX_FEATURES_GB") or _FEATURES_GB
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < math.inf:
            return round(gigabytes * 1e9)
    raise UserError(f"VIT_JAX_FEATURES_GB must be a number of gigabytes, or 0 for no cache, not {text!r}.")


class Table:
    """Many small values in one file of about `limit` bytes at most, where the oldest make room for the new.

    It is opened for a job of `count` values. A job that would take over half of the room only reads: it
    would push out everything else, and then its own first values. Any thread or process may use the table.
    If it fails it knows nothing.
    """

    def __init__(self, purpose: str, limit: int, count: int) -> None:
        self.path = environment.cache_dir(purpose) / f"{purpose}.sqlite"
        self._limit, self._count, self._free = limit, count, 0
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        with self._guarded():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # It tells of images that may be private.
                self.path.touch(0o600, exist_ok=False)
            self._free = shutil.disk_usage(self.path).free
            self._database = sqlite3.connect(self.path, _PATIENCE_SECONDS, check_same_thread=False)
            self._database.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value BLOB)"
            )

    def get(self, key: bytes) -> bytes | None:
        with self._guarded():
            if self._database:
                for (value,) in self._database.execute("SELECT value FROM features WHERE key = ?", [key]):
                    # SQLite checks no content, and damage can even change a value's type.
                    if isinstance(value, bytes) and value == _sealed(key, value[:-_SEAL_BYTES]):
                        return value[:-_SEAL_BYTES]
        return None

    def put(self, values: Mapping[bytes, bytes]) -> None:
        # SQLite may leave up to half of a page empty, which is why a job gets only half of the room.
        size = max(map(len, values.values())) + _ROW_OVERHEAD
        if 2 * size * self._count > min(self._limit, self._free):
            return
        with self._guarded():
            if database := self._database:
                with database:
                    rows = [(key, _sealed(key, value)) for key, value in values.items()]
                    database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
                    while _bytes_in(database) > self._limit:
                        if not database.execute(_DELETE_OLDEST, [len(rows)]).rowcount:
                            break

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                self.close()
                if getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
                    with contextlib.suppress(OSError):  # The next job starts a new one.
                        self.path.unlink()
                _tell_once(f"Going on without the cache {self.path}: {error}. VIT_JAX_CACHE moves it.")


def _sealed(key: bytes, value: bytes) -> bytes:
    """With a checksum at its end, which also ties it to its key."""
    return value + zlib.crc32(key + value).to_bytes(_SEAL_BYTES)


def _bytes_in(database: sqlite3.Connection) -> int:
    names = ("page_count", "freelist_count", "page_size")
    pages, unused, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    return (pages - unused) * size
