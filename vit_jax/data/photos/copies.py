"""`data.cache_photos`: large image files are read through reduced copies.

A copy is a function of the file and the settings alone, and is always decoded from its encoded form. So the
pixels are the same whether it was found in the cache or has just been made.
"""

import dataclasses
import io
import math
import os

import PIL
from PIL import Image, features

from vit_jax import environment, storage
from vit_jax.data import depth, images, listing
from vit_jax.data.photos.disk_cache import DiskCache

_VERSION = 1  # Of the copies: raise it when the rules change.
_MAKER = (_VERSION, PIL.__version__, features.version("libjpeg_turbo") or features.version("jpg"))
_LOSSY = (*images.JPEG_FORMATS, "HEIF", "AVIF", "WEBP")  # Copies of other formats are PNG.


@dataclasses.dataclass(frozen=True)
class Copies:
    cache: DiskCache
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
    if storage.is_remote(path):
        found = listing.describe("", path)
        return tuple(found) if found.size >= 0 else None
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    # Editors can put the time of modification back, but not the time of change.
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
