"""Gives random access to a split that can only be streamed, by copying its images to scratch space."""

import hashlib
from collections.abc import Callable

import numpy as np

from vit_jax import storage
from vit_jax.data.sources.packed.extents import Extent
from vit_jax.data.sources.packed.index import Found, Index, collect
from vit_jax.data.splits import Example, Split, as_array

_STRETCH = 8192  # Examples in one file, and so the most that a rerun copies again.


def copy(split: Split, scratch: storage.Path) -> Callable[[int], Example]:
    """Returns what gives the example at a position."""
    # Named by content, since other images may be prepared with this scratch folder later.
    folder = scratch / hashlib.sha256(split.store.digest() + as_array(split.ids).tobytes()).hexdigest()[:16]
    if not storage.is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
    labels, extents = split.labels(), np.empty((split.count, 3), np.int64)
    for start in range(0, split.count, _STRETCH):
        if not (saved := folder / f"{start}.json").exists():
            examples = split.select(range(start, min(start + _STRETCH, split.count))).examples()
            found = (Found(str(example.position), example.content) for example in examples)
            collect(found, folder / f"{start}.images").save(saved)
        copied = Index.load(saved)
        extents[start + np.array(copied.names, np.int64)] = copied.extents

    def example(position: int) -> Example:
        path, (offset, size, crc) = (
            folder / f"{position - position % _STRETCH}.images",
            extents[position].tolist(),
        )
        return Example(position, Extent(str(path), offset, size, crc, upright=False), labels[position])

    return example
