"""A split's features, kept in a scratch file so that memory does not grow with the images."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from vit_jax import environment, storage
from vit_jax.errors import RunFailed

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

    def __init__(self, labels: np.ndarray, width: int) -> None:
        self.labels, self.width = labels, width
        self._file, self._folder = _scratch_file()

    def __len__(self) -> int:
        return len(self.labels)

    def put(self, row: int, features: np.ndarray) -> None:
        """Writes one row, or several from `row` on."""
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
