"""Gives random access to a split that can only be streamed, by copying its images to scratch space."""

import hashlib
from collections.abc import Callable

import numpy as np

from vit_jax import storage
from vit_jax.data import fields
from vit_jax.data.fields import MASK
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
    labels, numbers = split.labels(), split.values() if split.store.fields else {}
    image = _copies(split, folder, "", lambda example: example.content)
    mask = (
        _copies(split, folder, "-masks", lambda example: example.fields[MASK]) if split.store.masks else None
    )

    def example(position: int) -> Example:
        values = fields.at(numbers, position) | ({MASK: mask(position)} if mask else {})
        return Example(position, image(position), labels[position], values)

    return example


def _copies(
    split: Split, folder: storage.Path, kind: str, content: Callable[[Example], bytes]
) -> Callable[[int], Extent]:
    extents = np.empty((split.count, 3), np.int64)
    for start in range(0, split.count, _STRETCH):
        if not (saved := folder / f"{start}{kind}.json").exists():
            examples = split.select(range(start, min(start + _STRETCH, split.count))).examples()
            found = (Found(str(example.position), content(example)) for example in examples)
            collect(found, folder / f"{start}{kind}.images").save(saved)
        copied = Index.load(saved)
        extents[start + np.array(copied.names, np.int64)] = copied.extents

    def extent(position: int) -> Extent:
        offset, size, crc = extents[position].tolist()
        path = folder / f"{position - position % _STRETCH}{kind}.images"
        return Extent(str(path), offset, size, crc, upright=False)

    return extent
