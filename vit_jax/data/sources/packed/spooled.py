"""Gives random access to a split that can only be streamed, by copying its images to scratch space."""

import hashlib
from collections.abc import Iterator

import numpy as np

from vit_jax import storage
from vit_jax.data import images
from vit_jax.data.sources.packed import index
from vit_jax.data.sources.packed.extents import Extent
from vit_jax.data.splits import Example, Ids, Split, Store, as_array

_STRETCH = 8192  # Examples in one file, and so the most that a rerun copies again.


class _SpooledStore(Store):
    def __init__(self, split: Split, scratch: storage.Path):
        self.count, self.remote = split.count, storage.is_remote(scratch)
        self._split, self._labels = split, split.labels()
        # Named by content, since other images may be prepared with this scratch folder later.
        self._folder = scratch / hashlib.sha256(self.digest()).hexdigest()[:16]
        self._extents = np.concatenate([self._copy(start) for start in range(0, self.count, _STRETCH)])

    def _copy(self, start: int) -> np.ndarray:
        saved = self._folder / f"{start}.json"
        if not saved.exists():
            if not self.remote:
                self._folder.mkdir(parents=True, exist_ok=True)
            examples = self._split.select(range(start, min(start + _STRETCH, self.count))).examples()
            found = (index.Found(str(example.position), example.content) for example in examples)
            index.collect(found, self._folder / f"{start}.images").save(saved)
        copied = index.Index.load(saved)
        return copied.extents[np.argsort([int(position) for position in copied.names])]

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return self._split.key_of(id_)

    def digest(self) -> bytes:
        return self._split.store.digest() + as_array(self._split.ids).tobytes()

    def examples(self, ids: Ids) -> Iterator[Example]:
        for position, id_ in enumerate(ids):
            path = str(self._folder / f"{id_ - id_ % _STRETCH}.images")
            offset, size, checksum = self._extents[id_].tolist()
            yield Example(position, Extent(path, offset, size, checksum, False), self._labels[id_])

    def picture(self, content: Extent) -> images.Picture:
        return self._split.store.picture(content.read())

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        raise TypeError("Training cannot read a scratch copy.")


def with_random_access(split: Split, scratch: storage.Path) -> Split:
    return Split.whole(_SpooledStore(split, scratch))
