"""A frozen model's features for a split: computed once, cached by each image's content, and kept on disk."""

import contextlib
import dataclasses
import hashlib
import logging
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from vit_jax import data, environment, limits, meter, storage, trees
from vit_jax.data import images, parallel
from vit_jax.data.sources.files import FileStore
from vit_jax.data.specs import Preprocessing
from vit_jax.data.splits import Example
from vit_jax.errors import RunFailed, UserError
from vit_jax.forward import Forward, feature_function, precisely
from vit_jax.models import Classifier, Execution, ModelSpec
from vit_jax.training import sharding

log = logging.getLogger(__name__)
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


_PATIENCE_SECONDS = 60  # For another process that is writing.
_SEAL_BYTES = 4


def _sealed(digest: bytes, row: bytes) -> bytes:
    """With a checksum at its end, which also ties it to its image."""
    return row + zlib.crc32(digest + row).to_bytes(_SEAL_BYTES)


class FeatureCache:
    """Any thread may use it. If it fails it warns once and then knows nothing, which only costs time."""

    def __init__(self, model_key: str | None) -> None:
        """With no `model_key`, nothing is kept."""
        self.path = environment.cache_dir("features") / f"{model_key}.sqlite"
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        if model_key:
            with self._guarded():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self.path, _PATIENCE_SECONDS, check_same_thread=False)
                self._database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB UNIQUE, row BLOB)")

    def get(self, digest: bytes) -> np.ndarray | None:
        with self._guarded():
            if self._database:
                for (row,) in self._database.execute("SELECT row FROM features WHERE image = ?", [digest]):
                    # SQLite checks no content, and damage can even change a value's type.
                    if isinstance(row, bytes) and row == _sealed(digest, row[:-_SEAL_BYTES]):
                        return np.frombuffer(row[:-_SEAL_BYTES], np.float32)
        return None

    def put(self, digests: Sequence[bytes], features: np.ndarray) -> None:
        pairs = zip(digests, features.astype(np.float32), strict=True)
        rows = [(digest, _sealed(digest, row.tobytes())) for digest, row in pairs]
        with self._guarded():
            if self._database:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                log.warning(
                    f"Going on without the cache of features, {self.path}: {error}. Delete that file if it is"
                    " damaged, or set VIT_JAX_CACHE to a folder with room."
                )
                self._close()


_CACHE_VERSION = 1  # Raise it when the same weights and file would give other features.
_IMAGES_A_CPU, _IMAGES_AN_ACCELERATOR = 8, 64


class _Image(NamedTuple):
    position: int
    digest: bytes
    features: np.ndarray | None  # If they were cached.
    pixels: Any  # If they were not.


class Extractor:
    """Gives what a new head would read. It uses this host's devices alone."""

    def __init__(
        self,
        spec: ModelSpec,
        variables: trees.Tree,
        preprocessing: Preprocessing,
        dtype: str = "float32",
        batch_size: int | None = None,
    ) -> None:
        mesh = sharding.create_mesh(devices=jax.local_devices())
        model = Classifier(spec.for_new_run(), 0, Execution(dtype=dtype, mesh=mesh))
        platform = model.execution.platform
        usual = _IMAGES_A_CPU if platform == "cpu" else _IMAGES_AN_ACCELERATOR
        features = precisely(model.execution, feature_function(model, "pre_logits"))
        self._forward = Forward(features, preprocessing, mesh, batch_size or usual * mesh.size)
        shape = (*preprocessing.size, preprocessing.channels)
        limits.check_batch(self._forward.batch_size, shape)
        self._preprocessing = preprocessing
        self._variables = jax.device_put(variables, sharding.replicated(mesh))
        batch = jax.ShapeDtypeStruct((self._forward.batch_size, *shape), np.float32)
        self.width = jax.eval_shape(model.apply, self._variables, batch).shape[-1]
        self.computed = 0  # Images that have gone through the model.
        # A user's backbone can change while its name and weights stay the same.
        settings = model.spec.to_dict(), dtype, platform
        self._model_key = None if spec.backbone.is_users else _file_name(settings, trees.checksum(variables))

    def __call__(self, split: data.Split, what: str = "images") -> FeatureTable:
        split = split.scaled_for(self._preprocessing)
        reading = _CACHE_VERSION, dataclasses.asdict(self._preprocessing), split.store.pixel_range
        table = FeatureTable(split.labels(), self.width)
        with contextlib.ExitStack() as stack:
            cache = FeatureCache(self._model_key and _file_name(self._model_key, reading))
            stack.callback(cache.close)
            advance = stack.enter_context(meter.counting(split.count, what))
            waiting: list[_Image] = []

            def run_waiting() -> None:
                found = self._features(waiting, split)
                cache.put([image.digest for image in waiting], found)
                for image, row in zip(waiting, found, strict=True):
                    table.put(image.position, row)
                advance(len(waiting))
                waiting.clear()

            for image in parallel.map_ahead(
                lambda example: self._read(example, split, cache),
                split.examples(),
                remote=split.store.remote,
                ahead=2 * self._forward.batch_size,
            ):
                if image.features is not None:
                    table.put(image.position, image.features)
                    advance(1)
                    continue
                waiting.append(image)
                if len(waiting) == self._forward.batch_size:
                    run_waiting()
            if waiting:
                run_waiting()
        return table

    def _read(self, example: Example, split: data.Split, cache: FeatureCache) -> _Image:
        """A file is known by its bytes, which spares decoding it. Anything else is known by its pixels."""

        def prepare(content: Any) -> np.ndarray:
            return images.fit(split.store.picture(content), self._preprocessing)

        try:
            if isinstance(split.store, FileStore):
                with images.opened(example.content) as (_, file):
                    file.seek(0)
                    content, pixels = file.read(), None
            else:
                pixels = prepare(example.content)
                content = pixels.tobytes()
            digest = hashlib.sha256(content).digest()
            if (known := cache.get(digest)) is not None and known.shape == (self.width,):
                return _Image(example.position, digest, known, None)
            return _Image(example.position, digest, None, prepare(content) if pixels is None else pixels)
        except images.UnreadableImage as error:
            raise images.UnreadableImage(split.name_of(example.position), error.reason) from None

    def _features(self, batch: list[_Image], split: data.Split) -> np.ndarray:
        pixels: list[Any] = [image.pixels for image in batch]
        found = self._forward.on_images(self._variables, pixels)["features"]
        for row in np.flatnonzero(~np.isfinite(found).all(axis=1)):
            raise UserError(
                f"The weights give features that are not finite for {split.name_of(batch[row].position)}."
                " Choose other weights."
            )
        self.computed += len(batch)
        return found


def _file_name(*settings: Any) -> str:
    return hashlib.sha256(ascii(settings).encode()).hexdigest()[:20]
