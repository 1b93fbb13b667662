"""A split's features, in a scratch file that is read a chunk at a time."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from vit_jax import data, environment, storage
from vit_jax.errors import RunFailed, UserError
from vit_jax.features import Extractor

Chunk = tuple[np.ndarray, np.ndarray]  # Features, and their labels.
_CHUNK_ROWS = 4096


def _scratch_file() -> tuple[IO[bytes], storage.PathLike]:
    """An open file with no name, and its folder."""
    try:  # The system's temporary folder is often held in memory.
        folder = environment.cache_dir("features")
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder), folder
    except OSError:
        return tempfile.TemporaryFile(), tempfile.gettempdir()


class FeatureTable:
    """A float32 row for each example. `labels` is [count], or [count, most labels] padded with -1."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels, self.width = labels, 0
        self._file, self._folder = _scratch_file()

    def __len__(self) -> int:
        return len(self.labels)

    def put(self, row: int, features: np.ndarray) -> None:
        self.width = len(features)
        try:
            self._file.seek(4 * self.width * int(row))
            self._file.write(np.asarray(features, np.float32).tobytes())
            self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):  # Closing tries to write again.
                self.close()
            raise RunFailed(
                f"The features cannot be kept in {self._folder}: {error.strerror or error}. Free some space"
                " there, or set VIT_JAX_CACHE to a folder with room."
            ) from error

    def __iter__(self) -> Iterator[Chunk]:
        for start in range(0, len(self), _CHUNK_ROWS):
            labels = self.labels[start : start + _CHUNK_ROWS]
            self._file.seek(4 * self.width * start)
            content = self._file.read(4 * self.width * len(labels))
            yield np.frombuffer(content, np.float32).reshape(len(labels), self.width), labels

    def select(self, is_wanted: np.ndarray) -> Chunk:
        """The rows of a mask, in memory."""
        masks = np.split(is_wanted, range(_CHUNK_ROWS, len(self), _CHUNK_ROWS))
        parts = [features[mask] for (features, _), mask in zip(self, masks, strict=True)]
        return np.concatenate(parts), self.labels[is_wanted]

    def close(self) -> None:
        self._file.close()


def extract(extractor: Extractor, split: data.Split, what: str) -> FeatureTable:
    """What a new head would read."""
    table = FeatureTable(split.labels())
    with contextlib.closing(extractor.of_split(split, "pooled", what)) as batches:
        for rows in batches:
            for index, features in zip(rows["index"], rows["features"], strict=True):
                if not np.isfinite(features).all():
                    raise UserError(
                        f"The weights give features that are not finite for {split.name_of(index)}."
                        " Choose other weights."
                    )
                table.put(index, features)
    return table
