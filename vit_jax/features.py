"""What fixed weights give for images, under `fit`, `eval`, `predict`, `embed` and `vit_jax.load`.

The backbone's pooled output is cached by each image's content. The layers above it are applied afterwards, so
all heads on one backbone share its features. The grids that a head of masks is fitted to are cached too.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import pathlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import PIL
from jax.sharding import Mesh

from vit_jax import cache, data, limits, meter, storage, trees
from vit_jax.data import fields, images, npy, parallel
from vit_jax.data.sources.files import FileStore
from vit_jax.data.specs import Preprocessing
from vit_jax.data.splits import Example
from vit_jax.forward import Forward, Rows, collect, feature_function, precisely
from vit_jax.models import Classifier

LOGITS = None  # In the place of a layer's name.
_WORTH_HASHING = 8  # Images. Hashing the weights takes about as long as one image takes on a CPU.
_PIXELS_A_CORE = 2 * 224**2
_MOST_WAITING = 1024  # Cached images that are held back, to keep their order, while a batch fills.
# The code between a file and its features.
_CODE = (
    "models/**/*.py",
    "features.py",
    "forward.py",
    "data/images.py",
    "data/depth.py",
    "data/augment/on_device.py",
)

# Gives a split's "features", "label" and "index", a batch at a time.
Streaming = Callable[[data.Split], contextlib.AbstractContextManager[Iterator[Rows]]]
_Reading = tuple[bytes, Callable[[], np.ndarray]]  # What an image is known by, and how to get its pixels.


@dataclasses.dataclass
class _Image:
    item: Any
    digest: bytes = b""
    pixels: np.ndarray | None = None  # Until the model has run on them.
    features: Any = None
    error: images.UnreadableImage | None = None


class Extractor:
    """`variables` are replicated on `mesh`. `cure` is as for `Forward`."""

    def __init__(
        self,
        model: Classifier,
        variables: trees.Tree,
        preprocessing: Preprocessing,
        mesh: Mesh,
        batch_size: int,
        cure: str = limits.SMALLER_BATCH,
    ) -> None:
        self._model, self._variables, self._preprocessing = model, variables, preprocessing
        self._mesh, self._batch_size, self._cure = mesh, batch_size, cure
        self._forwards: dict[tuple[str, int], Forward] = {}
        self._top = jax.jit(precisely(model.execution, self._from_pooled), static_argnums=2)
        self.computed = 0  # Images that have gone through the backbone on this host alone.

    @property
    def heads_input(self) -> str:
        """The backbone's output that a new head would read."""
        return "grid" if self._model.per_patch else "pooled"

    @property
    def grid(self) -> tuple[int, int]:
        return self._model.spec.grid(self._preprocessing.size)

    def of_split(
        self, split: data.Split, layer: str | None = "pooled", what: str = "images"
    ) -> Generator[Rows, None, None]:
        """Batches of "features", "label", "index" and fields. Every host calls this, and gets all."""
        forward = self._forward(layer, self._batch_size)
        with contextlib.ExitStack() as stack:
            if self._mesh.is_multi_process:  # Hosts must run the same batches, and each has its own cache.
                parts = stack.enter_context(forward.streaming(self._variables, split))
            else:
                parts = stack.enter_context(contextlib.closing(self._rows(split, layer, forward)))
            advance = stack.enter_context(meter.counting(split.count, what))
            for rows in parts:
                yield rows | {"features": self._finish(rows["features"], layer, forward)}
                advance(len(rows["index"]))

    def of_pictures(
        self, pictures: Sequence[Any], preprocessing: Preprocessing, layer: str | None, strict: bool
    ) -> Generator[tuple[np.ndarray | None, list[images.UnreadableImage | None]], None, None]:
        """For each batch, the features of its readable images, and each image's error or None."""
        forward = self._forward(layer, min(self._batch_size, len(pictures)))
        base = self._base(layer)
        is_cached = base == "pooled" and len(pictures) >= _WORTH_HASHING

        def read(picture: Any) -> _Image:
            try:
                if isinstance(picture, str | os.PathLike) and not npy.is_npy(picture):
                    return self._look_up(picture, _read_file(picture, preprocessing), known, base)
                return self._look_up(
                    picture, _read_pixels(images.prepare(picture, preprocessing)), known, base
                )
            except images.UnreadableImage as error:
                if strict:
                    raise
                return _Image(picture, error=error)

        with contextlib.ExitStack() as stack:
            known = stack.enter_context(self._cache(len(pictures), is_cached))
            found: Iterator[_Image] = map(read, pictures)
            # Threads decode files while the model runs. A caller's PIL image is not safe to share among them.
            if len(pictures) > 1 and all(isinstance(each, str | os.PathLike) for each in pictures):
                remote = storage.is_remote(pictures[0])
                found = parallel.map_ahead(read, pictures, remote=remote, ahead=2 * forward.batch_size)
            is_long = len(pictures) > forward.batch_size
            advance = stack.enter_context(meter.counting(len(pictures), "images")) if is_long else None
            for batch in self._batches(found, forward, known, base):
                readable = [image.features for image in batch if not image.error]
                features = self._finish(np.stack(readable), layer, forward) if readable else None
                yield features, [image.error for image in batch]
                if advance:
                    advance(len(batch))

    def _rows(self, split: data.Split, layer: str | None, forward: Forward) -> Generator[Rows, None, None]:
        split = split.scaled_for(self._preprocessing)
        store = split.store
        preprocessing = dataclasses.replace(self._preprocessing, pixel_range=store.pixel_range)

        def read(example: Example) -> _Image:
            try:
                if type(store) is FileStore:  # Its subclasses make other pictures of the same files.
                    reading = _read_file(example.content, preprocessing)
                else:
                    reading = _read_pixels(images.fit(store.picture(example.content), preprocessing))
                return self._look_up(example._replace(content=None), reading, known, base)
            except images.UnreadableImage as error:
                raise images.UnreadableImage(split.name_of(example.position), error.reason) from None

        base, numbers = self._base(layer), [name for name in store.fields if name != fields.MASK]
        with self._cache(split.count, base == "pooled" or layer == self.heads_input) as known:
            ahead = 2 * forward.batch_size
            found = parallel.map_ahead(read, split.examples(), remote=store.remote, ahead=ahead)
            for batch in self._batches(found, forward, known, base):
                yield {
                    **fields.as_rows(
                        {x: np.stack([image.item.fields[x] for image in batch]) for x in numbers}
                    ),
                    "features": np.stack([image.features for image in batch]),
                    "label": split.shape_labels(np.array([image.item.label for image in batch], np.int32)),
                    "index": np.array([image.item.position for image in batch], np.int32),
                }

    def _look_up(self, item: Any, reading: _Reading, known: cache.Table | None, base: str) -> _Image:
        content, prepare = reading
        digest = hashlib.sha256(self._identity + base.encode() + content).digest() if known else b""
        if known and (row := known.get(digest)):
            shape = (*self.grid, -1) if base == "grid" else (-1,)
            return _Image(item, digest, features=np.frombuffer(row, np.float32).reshape(shape))
        return _Image(item, digest, pixels=prepare())

    def _batches(
        self, found: Iterable[_Image], forward: Forward, known: cache.Table | None, base: str
    ) -> Iterator[list[_Image]]:
        """The same batches whatever was cached, so that what follows rounds the same way."""
        completed = self._completed(found, forward, known, base)
        while batch := list(itertools.islice(completed, forward.batch_size)):
            yield batch

    def _completed(
        self, found: Iterable[_Image], forward: Forward, known: cache.Table | None, base: str
    ) -> Iterator[_Image]:
        """The images in their order, with features. Those that lack them go through the model together."""
        remaining = iter(found)
        for first in remaining:
            if first.pixels is None:
                yield first
                continue
            waiting, new = [first], [first]
            most = forward.batch_size + _MOST_WAITING
            while len(new) < forward.batch_size and len(waiting) < most and (image := next(remaining, None)):
                waiting.append(image)
                if image.pixels is not None:
                    new.append(image)
            pixels: list[Any] = [image.pixels for image in new]
            rows = self._compute(pixels, forward, base).astype(np.float32, copy=False)
            for each, row in zip(new, rows, strict=True):
                each.pixels, each.features = None, row
            self.computed += len(new)
            if known:
                known.put({each.digest: each.features.tobytes() for each in new})
            yield from waiting

    def _compute(self, pixels: list[np.ndarray], forward: Forward, base: str) -> np.ndarray:
        """A CPU runs small batches side by side: they stay in its caches, and no core waits for another."""
        execution, size = self._model.execution, max(_PIXELS_A_CORE // math.prod(self._preprocessing.size), 1)
        if (execution.platform, execution.precision, self._mesh.size) == ("cpu", "float32", 1):
            forward = self._forward(base, min(size, forward.batch_size))

        def run(start: int) -> np.ndarray:
            return forward.on_images(self._variables, pixels[start : start + forward.batch_size])["features"]

        starts = range(0, len(pixels), forward.batch_size)
        return run(0) if len(starts) == 1 else np.concatenate([*parallel.map_ahead(run, starts, chunk=1)])

    def _base(self, layer: str | None) -> str:
        """The layer itself, or the backbone's output that it follows from."""
        return self.heads_input if layer is None else "pooled" if layer == "pre_logits" else layer

    def _forward(self, layer: str | None, batch_size: int) -> Forward:
        key = self._base(layer), batch_size
        if key not in self._forwards:
            shape = (*self._preprocessing.size, self._preprocessing.channels)
            own = batch_size * len(self._mesh.local_devices) // self._mesh.size
            limits.check_batch(own, shape, cure=self._cure)
            function = precisely(self._model.execution, feature_function(self._model, key[0]))
            self._forwards[key] = Forward(function, self._preprocessing, self._mesh, batch_size, self._cure)
        return self._forwards[key]

    def _finish(self, features: np.ndarray, layer: str | None, forward: Forward) -> np.ndarray:
        if layer is not LOGITS and not (layer == "pre_logits" and self._model.spec.pre_logits):
            return features
        return padded(lambda x: self._top(self._top_params, x, layer), forward.batch_size, features)

    def _from_pooled(self, params: trees.Tree, pooled: jax.Array, layer: str | None) -> Any:
        def top(model: Classifier) -> jax.Array:
            features = model.head_input(pooled)
            return model.head(features) if layer is LOGITS else features

        return self._model.apply({"params": params}, method=top)

    @functools.cached_property
    def _top_params(self) -> trees.Tree:
        """On one of this host's devices."""
        params = {name: part for name, part in self._variables["params"].items() if name != "backbone"}
        return jax.tree.map(lambda array: array.addressable_data(0), params)

    def _cache(self, count: int, is_wanted: bool) -> contextlib.AbstractContextManager[cache.Table | None]:
        # A user's backbone can change while its name and weights stay the same.
        if not is_wanted or self._model.spec.backbone.is_users or not (limit := cache.features_limit()):
            return contextlib.nullcontext()
        _ = self._identity  # Once, before the threads ask for it.
        return contextlib.closing(cache.Table("features", limit, count))

    @functools.cached_property
    def _identity(self) -> bytes:
        """Everything that decides the pooled output for given pixels. A head is no part of it."""
        spec, execution, preprocessing = self._model.spec, self._model.execution, self._preprocessing
        arrays = trees.flatten({name: tree.get("backbone", {}) for name, tree in self._variables.items()})
        settings = (
            spec.for_new_run().to_dict(),
            dataclasses.replace(execution, mesh=None),
            self._mesh.devices.flat[0].device_kind,
            [
                np.broadcast_to(x, preprocessing.channels).tolist()
                for x in (preprocessing.mean, preprocessing.std)
            ],
            {name: (array.shape, array.dtype) for name, array in arrays.items()},
            list(parallel.map_ahead(_digest, arrays.values())),
            _code(),
        )
        return hashlib.sha256(ascii(settings).encode()).digest()


def whole(features: Streaming, split: data.Split) -> Rows:
    with features(split) as batches:
        return collect(batches)


def padded(function: Callable[..., Any], size: int, *batches: np.ndarray) -> Any:
    """A jitted function's results for up to `size` rows, with one compilation for any number of them."""
    count = len(batches[0])
    full = (np.concatenate([x, np.repeat(x[-1:], size - count, axis=0)]) for x in batches)
    return jax.tree.map(lambda array: array[:count], jax.device_get(function(*full)))


def _read_file(path: storage.PathLike, preprocessing: Preprocessing) -> _Reading:
    """A file is known by its bytes and by how it is prepared, which spares decoding it."""
    with images.opened(path) as (_, file):
        file.seek(0)
        content = file.read()
    pixel_range = tuple(map(float, preprocessing.pixel_range or ()))

    def prepare() -> np.ndarray:
        try:  # From the same bytes, in case the file changes.
            picture = images.open_image(content, pixel_range=preprocessing.pixel_range)
        except images.UnreadableImage as error:
            raise images.UnreadableImage(path, error.reason) from None
        return images.fit(picture, preprocessing)

    # The mean and the deviation, which can be written in two ways, are in the model's identity.
    how = vars(preprocessing) | {"pixel_range": pixel_range, "mean": None, "std": None}
    return ascii(how).encode() + hashlib.sha256(content).digest(), prepare


def _read_pixels(pixels: np.ndarray) -> _Reading:
    return ascii(pixels.shape).encode() + _digest(pixels), lambda: pixels


def _digest(array: Any) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


@functools.cache
def _code() -> tuple[Any, ...]:
    paths = sorted(path for pattern in _CODE for path in pathlib.Path(__file__).parent.glob(pattern))
    code = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(code).digest(), jax.__version__, PIL.__version__
