"""A split's features, in a scratch file that is read a chunk at a time."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from vit_jax import data, environment, storage
from vit_jax.errors import RunFailed, UserError
from vit_jax.features import Extractor
from vit_jax.forward import Rows

Chunk = tuple[np.ndarray, np.ndarray]  # Features, and their labels.
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 2**26


def _scratch_file() -> tuple[IO[bytes], storage.PathLike]:
    """An open file with no name, and its folder."""
    try:  # The system's temporary folder is often held in memory.
        folder = environment.cache_dir("features")
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder), folder
    except OSError:
        return tempfile.TemporaryFile(), tempfile.gettempdir()


class FeatureTable:
    """float32 features for each example. `labels` has a row for each too: classes, numbers or a mask."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._shape: tuple[int, ...] = (0,)
        self._file, self._folder = _scratch_file()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def _row_bytes(self) -> int:
        return 4 * math.prod(self._shape)

    @property
    def _chunk_rows(self) -> int:
        return int(np.clip(_CHUNK_BYTES // max(self._row_bytes, 1), 1, _CHUNK_ROWS))

    def put(self, row: int, features: np.ndarray) -> None:
        self._shape = features.shape
        try:
            self._file.seek(self._row_bytes * int(row))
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
        for start in range(0, len(self), self._chunk_rows):
            labels = self.labels[start : start + self._chunk_rows]
            self._file.seek(self._row_bytes * start)
            content = self._file.read(self._row_bytes * len(labels))
            yield np.frombuffer(content, np.float32).reshape(len(labels), *self._shape), labels

    def select(self, is_wanted: np.ndarray) -> Chunk:
        """The rows of a mask, in memory."""
        masks = np.split(is_wanted, range(self._chunk_rows, len(self), self._chunk_rows))
        parts = [features[mask] for (features, _), mask in zip(self, masks, strict=True)]
        return np.concatenate(parts), self.labels[is_wanted]

    def close(self) -> None:
        self._file.close()


def extract(extractor: Extractor, split: data.Split, what: str, table: FeatureTable) -> Iterator[Rows]:
    """Fills the table with what a new head would read, and yields each batch."""
    with contextlib.closing(extractor.of_split(split, extractor.heads_input, what)) as batches:
        for rows in batches:
            for index, features in zip(rows["index"], rows["features"], strict=True):
                if not np.isfinite(features).all():
                    raise UserError(
                        f"The weights give features that are not finite for {split.name_of(index)}."
                        " Choose other weights."
                    )
                table.put(index, features)
            yield rows
