"""Gives each TFDS record a checksum, without a pass over the images."""

import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax import faults, storage
from vit_jax.data import order, zips
from vit_jax.data.sources.tfds import records

FILE = "checksums.npz"  # By split and in stored order: those of the images that `data prepare` was given.
MOST_RECORDS = 5_000_000


def save(folder: storage.Path, by_split: Mapping[str, Any]) -> None:
    np.savez(buffer := io.BytesIO(), **by_split)
    storage.write_whole(folder / FILE, buffer.getvalue())


class Checksums:
    """Where none are stored, a record is known by its data set, its split and its place in that."""

    def __init__(self, info: Any):
        self._info = info

    def of(self, shards: records.Shards) -> np.ndarray | None:
        if sum(split.num_examples for split in self._info.splits.values()) > MOST_RECORDS:
            return None
        pieces = zip(shards.paths, shards.skips, np.diff(shards.starts), strict=True)
        parts = [self._by_file[path][skip : skip + count] for path, skip, count in pieces]
        return np.concatenate([np.empty(0, np.uint64), *parts])

    @functools.cached_property
    def _by_file(self) -> dict[str, np.ndarray]:
        info, stored = self._info, self._stored()
        found: dict[str, np.ndarray] = {}
        for name, split in info.splits.items():
            shards = records.Shards(split.file_instructions if split.num_examples else ())
            if len(values := stored.get(name, np.empty(0))) != shards.count:
                identity = order.hash_names([f"{info.full_name} {info.description} {name} {shards.count}"])
                values = order.hash_numbers(identity, np.arange(shards.count)) | np.uint64(1)
            found |= {path: values[start:] for path, start in zip(shards.paths, shards.starts, strict=False)}
        return found

    def _stored(self) -> dict[str, np.ndarray]:
        path = storage.as_path(self._info.data_dir) / FILE
        try:
            return dict(np.load(io.BytesIO(path.read_bytes()))) if path.exists() else {}
        except zips.DAMAGE as error:
            faults.check(error, path)
            raise records.damaged(f"{path} cannot be read") from None
