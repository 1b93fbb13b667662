"""`data.cache_photos`: large image files are read through reduced copies.

A copy is a function of the file and the settings alone, and is always decoded from its encoded form. So the
pixels are the same whether it was found in the cache or has just been made.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import logging
import math
import os
import re
import threading
import time
import uuid
import zlib
from pathlib import Path

import PIL
from PIL import Image, features

from vit_jax import environment, storage
from vit_jax.data import depth, images, listing

log = logging.getLogger(__name__)
_VERSION = 1  # Of the copies: raise it when the rules change.
_MAKER = (_VERSION, PIL.__version__, features.version("libjpeg_turbo") or features.version("jpg"))
_LOSSY = (*images.JPEG_FORMATS, "HEIF", "AVIF", "WEBP")  # Copies of other formats are PNG.


@dataclasses.dataclass(frozen=True)
class Copies:
    cache: "DiskCache"
    scale: float  # A copy's short side, as a multiple of the longer side of the model's input.
    side: int = 0  # The same in pixels, once the input's size is known.

    @classmethod
    def open(cls, scale: float, gigabytes: float) -> "Copies":
        return cls(DiskCache(environment.cache_dir("photos"), round(gigabytes * 1e9)), scale)

    def for_input(self, side: int) -> "Copies":
        return dataclasses.replace(self, side=math.ceil(self.scale * side))

    def read(self, path: str, pixel_range: depth.PixelRange | None) -> bytes:
        """The encoded copy of an image, or the file itself if the image is small enough."""
        stamp = _stamp(path)
        key = repr((_MAKER, self.side, tuple(map(float, pixel_range or ())), stamp))
        if stamp and (content := self.cache.get(key)):
            return content
        with images.opened(path) as (image, file):
            if min(image.size) <= self.side:
                file.seek(0)
                return file.read()
            content = _reduce(image, self.side, pixel_range)
        if stamp and stamp == _stamp(path):  # It was not edited while it was read.
            self.cache.put(key, content)
        return content


def _stamp(path: str) -> tuple[object, ...] | None:
    """Changes when the file does. It is None if the file cannot be found."""
    found = listing.describe("", path if storage.is_remote(path) else os.path.abspath(path))
    return tuple(found) if found.size >= 0 else None


def _reduce(image: Image.Image, side: int, pixel_range: depth.PixelRange | None) -> bytes:
    is_lossy = image.format in _LOSSY
    if image.format in images.JPEG_FORMATS:
        image.draft(None, (side, side))
    seen = images.as_seen(image, pixel_range=pixel_range)
    width, height = (round(length * side / min(seen.size)) for length in seen.size)
    reduced = seen.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0)
    reduced.info = {}  # Or the copy would be turned again, and hold the photo's comments.
    buffer = io.BytesIO()
    if is_lossy:
        reduced.save(buffer, "JPEG", quality=95, subsampling="4:4:4")
    else:
        reduced.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


# A folder of checksummed entries with a size limit. Whatever goes wrong with it is only a miss.


_OURS = re.compile(r"[0-9a-f]{32}\.(copy|partial)")
_SURVEYS = 50  # While it fills. Each other process can overrun the limit by one such share.


class DiskCache:
    """Safe for several threads and processes."""

    def __init__(self, folder: Path, limit: int) -> None:
        """`limit` is in bytes."""
        self._folder, self._limit = folder, limit
        self._opened = time.time_ns()
        self._lock = threading.Lock()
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
        # One writer at a time, so that a survey sees all that this process has been allowed.
        with self._lock:
            try:
                if self._writes and len(stored) > self._allowance:
                    self._allowance = self._make_room(max(len(stored), self._limit // _SURVEYS))
                    if len(stored) > self._allowance:
                        self._stop(f"has reached its limit of {self._limit / 1e9:g} GB. Raise data.cache_gb")
                if self._writes:
                    self._allowance -= len(stored)
                    # The photos may be private, and the cache is not behind their folder's permissions.
                    with open(partial, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
                        file.write(stored)  # No fsync: the checksum catches what a power cut leaves.
                    os.replace(partial, path)
                    _mark_used(path)
            except OSError as error:
                with contextlib.suppress(OSError):
                    partial.unlink()
                self._stop(f"cannot be written ({error.strerror or error}). Set VIT_JAX_CACHE elsewhere")

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:32]}.copy"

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
        self._writes = False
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
