"""A folder of checksummed entries with a size limit. Whatever goes wrong with it is only a miss."""

import contextlib
import hashlib
import logging
import os
import re
import threading
import time
import uuid
import zlib
from pathlib import Path

log = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{32}\.(copy|partial)")
_SURVEYS = 50  # While it fills. Each other process can overrun the limit by one such share.


class DiskCache:
    """Safe for several threads and processes."""

    def __init__(self, folder: Path, limit: int) -> None:
        """`limit` is in bytes."""
        self._folder, self._limit = folder, limit
        self._opened = time.time_ns()
        self._lock = threading.RLock()
        self._allowance = 0  # Bytes that may be written before the folder is measured again.
        self._writes = limit > 0

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        if stored[:4] != _checksum(path, content := stored[4:]):
            return None
        _mark_used(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        path, partial = self._path(key), self._folder / f"{uuid.uuid4().hex}.partial"
        stored = _checksum(path, content) + content
        try:
            # One writer at a time, so that a survey sees all that this process has been allowed.
            with self._lock:
                if not (self._writes and self._reserve(len(stored))):
                    return
                with open(partial, "wb", opener=_for_owner_only) as file:
                    file.write(stored)  # No fsync: the checksum catches what a power cut leaves.
                os.replace(partial, path)
                _mark_used(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self._stop(f"cannot be written ({error.strerror or error}). Set VIT_JAX_CACHE to another folder")

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:32]}.copy"

    def _reserve(self, size: int) -> bool:
        if size > self._allowance:
            self._allowance = self._make_room(max(size, self._limit // _SURVEYS))
        if size > self._allowance:
            self._stop(f"has reached its limit of {self._limit / 1e9:g} GB. Raise data.cache_gb")
            return False
        self._allowance -= size
        return True

    def _make_room(self, wanted: int) -> int:
        """Removes the entries that were used longest ago. Returns the bytes now free, up to `wanted`.

        Entries used since this cache was opened stay. Every epoch needs them all again, so replacing one
        with another would gain nothing.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._folder / name)
                entries.append((status.st_mtime_ns, status.st_size, name))
        free = self._limit - sum(size for _, size, _ in entries)
        for used, size, name in sorted(entries):
            if free >= wanted or used >= self._opened:
                break
            (self._folder / name).unlink(missing_ok=True)
            free += size
        return min(free, wanted)

    def _stop(self, reason: str) -> None:
        with self._lock:
            was_writing, self._writes = self._writes, False
        if was_writing:
            log.warning(
                f"The cache of photos in {self._folder} {reason}. Until then, photos that it lacks are"
                " decoded every time, which is slower and gives the same pixels."
            )


def _checksum(path: Path, content: bytes) -> bytes:
    """Of the name too, so that one entry cannot pass for another."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4, "little")


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock is coarser, and may be another machine's.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _for_owner_only(path: str, flags: int) -> int:
    """The photos may be private, and the cache is not behind their folder's permissions."""
    return os.open(path, flags, 0o600)
