"""Decodes every file once, and remembers what it found by the file's path, size and times."""

import contextlib
import hashlib
import io
import logging
import os
import struct
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from vit_jax import environment, storage
from vit_jax.data import depth, images, listing, order, parallel
from vit_jax.data.splits import Encoding

logger = logging.getLogger(__name__)

UNKNOWN = -1  # The encoding of a file that has not been opened.
VERSION = 5  # Of the findings: raise it when the rules change.
_LARGE = 2**21  # Pixels. A JPEG with more is known by its bytes, which takes a quarter of the time.
_MASK_COLOURS = 32
_FINDING = np.dtype(
    [("encoding", np.int8), ("checksum", np.uint64), ("is_flat", bool), ("extremes", np.float32, 6)]
)
_UNOPENED = np.array((UNKNOWN, 0, False, np.nan), _FINDING)


class Finding(NamedTuple):
    encoding: Encoding
    checksum: int
    is_flat: bool  # Whether it has only a few colours, as a mask does.
    extremes: depth.Extremes | None  # Of an image with more than 8 bits.


def encoding_of(source: str | bytes) -> Encoding:
    """Which decoder gives the picture that a person sees, judged without decoding."""
    with images.opened(source) as (image, file):
        return encoding(image, file)


def encoding(image: Image.Image, file: IO[bytes]) -> Encoding:
    if image.format not in ("JPEG", "PNG") or image.mode not in ("RGB", "L"):
        return Encoding.OTHER
    if image.has_transparency_data or images.orientation(image) != 1:
        return Encoding.OTHER
    if image.format == "JPEG":
        file.seek(-2, os.SEEK_END)
        return Encoding.JPEG if file.read(2) == b"\xff\xd9" else Encoding.OTHER
    file.seek(24)
    eight_bit = file.read(1) == b"\x08"
    file.seek(-8, os.SEEK_END)
    return Encoding.PNG if eight_bit and file.read(4) == b"IEND" else Encoding.OTHER


def checksum_of(pixels: np.ndarray) -> int:
    """Of [H, W] or [H, W, C] values. The same picture has the same one in any format or type of array."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] == 3 and len({*pixels[0, 0].tolist()}) == 1 and (pixels[..., :1] == pixels).all():
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype("<f4")
        levels = pixels * 255 if pixels.max() <= 1 else pixels
        if np.abs(levels - (whole := np.rint(levels).clip(0, 255))).max() < 0.01:
            pixels = whole.astype(np.uint8)
    return _checksum(struct.pack("<3I", *pixels.shape), np.ascontiguousarray(pixels).data)


def _checksum(*parts: bytes | memoryview) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little") | 1  # 0 stands for none.


def _jpeg_parts(content: bytes) -> Iterable[memoryview]:
    """Without its comments, EXIF and other notes, which many programs rewrite as they copy a photo."""
    view, at = memoryview(content), 2
    while at + 4 < len(content) and content[at] == 0xFF and content[at + 1] not in (0xDA, 0xFF):
        marker, end = content[at + 1], at + 2 + int.from_bytes(view[at + 2 : at + 4])
        if not (0xE0 <= marker <= 0xEF or marker == 0xFE):
            yield view[at:end]
        at = end
    yield view[at:]


def examine(source: str | bytes) -> Finding | str:
    """Decodes a file to its end. Returns what it is, or why it is unreadable."""
    try:
        with images.opened(source) as (image, file):
            if image.format in images.JPEG_FORMATS and image.width * image.height > _LARGE:
                image.draft(None, (1, 1))  # An eighth of the size still reads every byte.
                images.as_seen(image, upright=False)
                file.seek(0)
                checksum = _checksum(bytes([images.orientation(image)]), *_jpeg_parts(file.read()))
                return Finding(encoding(image, file), checksum, False, None)
            if depth.is_deep(image):
                values = depth.stored_values(image)
                return Finding(Encoding.OTHER, checksum_of(values), False, depth.extremes(values))
            seen = images.as_seen(image)
            is_flat = seen.getcolors(min(_MASK_COLOURS, max(seen.width * seen.height // 16, 1))) is not None
            return Finding(encoding(image, file), checksum_of(np.asarray(seen)), is_flat, None)
    except images.UnreadableImage as error:
        return str(error)


class Survey(NamedTuple):
    """An entry for each file."""

    paths: np.ndarray
    sizes: np.ndarray
    names: np.ndarray  # Hashes of the paths.
    findings: np.ndarray  # With the fields of a `Finding`.
    problems: np.ndarray  # What is wrong with the file, or None.

    def take(self, files: np.ndarray) -> "Survey":
        return Survey(*(column[files] for column in self))


def survey(root: str, files: Sequence[listing.File], *, verify: bool) -> Survey:
    """Without `verify` no file is opened, and new ones stay UNKNOWN."""
    cache = environment.cache_dir("scans") / f"{order.hash_names([root])[0]:016x}-{VERSION}.npz"
    paths = [file.path for file in files]
    names = order.hash_names(map(listing.composed, paths))
    stamps = [np.fromiter(map(attrgetter(name), files), np.int64) for name in ("size", "modified", "changed")]
    keys, saved = order.hash_numbers(names, *stamps), _recall(cache)
    if np.array_equal(keys, saved["keys"]):
        findings = saved["findings"]
    else:
        findings = np.full(len(files), _UNOPENED)
        _, here, there = np.intersect1d(keys, saved["keys"], return_indices=True)
        findings[here] = saved["findings"][there]
    problems = np.full(len(files), None)
    unknown = np.flatnonzero(findings["encoding"] == UNKNOWN).tolist()
    if verify and unknown:
        if len(unknown) >= 1000:
            logger.info("Checking %s images in %s, once.", f"{len(unknown):,}", root)
        places = (listing.join(root, paths[index]) for index in unknown)
        results = parallel.map_ahead(examine, places, remote=storage.is_remote(root), chunk=32)
        progress = tqdm(results, total=len(unknown), unit=" images", disable=None, leave=False, delay=1)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")  # We report what matters, by path.
                for index, found in zip(unknown, progress, strict=True):
                    if isinstance(found, str):
                        problems[index] = found
                    else:
                        findings[index] = (*found[:3], found.extremes or np.nan)
        finally:  # An interrupted scan carries on from here.
            others = ~np.isin(saved["names"], names)  # Another table may name other files of this folder.
            now = {"names": names, "keys": keys, "findings": findings}
            _remember(cache, {name: np.concatenate([saved[name][others], now[name]]) for name in now})
    return Survey(np.array(paths, object), stamps[0], names, findings, problems)


def _recall(cache: storage.PathLike) -> dict[str, np.ndarray]:
    kinds = {"names": np.dtype(np.uint64), "keys": np.dtype(np.uint64), "findings": _FINDING}
    with (
        contextlib.suppress(OSError, ValueError, EOFError, KeyError, IndexError, zipfile.BadZipFile),
        open(cache, "rb") as file,
    ):
        saved = np.load(file)
        return {name: saved[name] for name in kinds}
    return {name: np.empty(0, kind) for name, kind in kinds.items()}


def _remember(cache: storage.PathLike, arrays: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    try:
        storage.write_whole(cache, buffer.getvalue())
    except OSError as error:
        logger.warning(
            "The scan will be repeated, since it could not be saved (%s). Set VIT_JAX_CACHE.", error
        )
