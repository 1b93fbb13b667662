"""Evaluation batches: every example exactly once, with the pixels that `images.prepare` gives."""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import numpy as np

from vit_jax import limits
from vit_jax.data import fields, images, masks, order, parallel
from vit_jax.data.fields import MASK
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.splits import Example, Split, as_array

Result = TypeVar("Result")


def map_pictures(
    split: Split, function: Callable[[images.Picture], Result], ahead: int = 0
) -> Iterator[tuple[Example, Result]]:
    """Decodes each example and applies `function`, in threads. An unreadable image is named."""

    def work(example: Example) -> tuple[Example, Result]:
        try:
            return example, function(split.store.picture(example.content))
        except images.UnreadableImage as error:
            raise images.UnreadableImage(split.name_of(example.position), error.reason) from None

    return parallel.map_ahead(work, split.examples(), remote=split.store.remote, ahead=ahead)


def eval_batches(
    split: Split,
    preprocessing: Preprocessing,
    *,
    batch_size: int,
    host: int = 0,
    num_hosts: int = 1,
    names: Collection[str] = (),
) -> Iterator[dict[str, Any]]:
    """This host's rows of ceil(count / batch_size) batches of image, label, index, mask and `names`' fields.

    Padding has mask False, and label and index -1. `index` says which example each row is. With random
    access the global batches are in index order, unless several hosts read a bucket's shards.
    """
    rows = order.host_rows(batch_size, host, num_hosts)
    limits.check_batch(len(rows), (*preprocessing.size, preprocessing.channels))
    steps = -(-split.count // batch_size)
    if split.random_access and not (split.store.remote and split.store.contiguous and num_hosts > 1):
        mine = (np.arange(steps)[:, None] * batch_size + rows).ravel()
        mine = mine[mine < split.count]
    else:  # One stretch of the files each.
        by_id = np.argsort(as_array(split.ids), kind="stable")
        mine = by_id[steps * rows.start : steps * rows.stop]
    return _batches(split, mine, preprocessing, steps, len(rows), names)


def _batches(
    split: Split,
    mine: np.ndarray,
    preprocessing: Preprocessing,
    steps: int,
    size: int,
    names: Collection[str],
) -> Iterator[dict[str, Any]]:
    readable = split.scaled_for(preprocessing).reduced_for(preprocessing.size)
    parts = _parts(readable.select(mine), preprocessing, size, names)
    label_shape = None
    for _ in range(steps):
        part = next(parts, None)
        if label_shape is None:  # A host with nothing to read still has to agree on the labels' shape.
            label_shape = (split.shape_labels(part[2]) if part else split.select([0]).labels()).shape[1:]
        values = {name: _blank(split, name, size, preprocessing) for name in names}
        batch = {
            "image": np.zeros((size, *preprocessing.size, preprocessing.channels), np.uint8),
            "label": np.full((size, *label_shape), -1, np.int32),
            "index": np.full(size, -1, np.int32),
        }
        if part:
            positions, pixels, labels, given = part
            for name, array in values.items():
                array[: len(pixels)] = given[name]
            batch["image"][: len(pixels)] = pixels
            batch["label"][: len(pixels)] = split.shape_labels(labels)
            batch["index"][: len(pixels)] = mine[positions]
        yield {**batch, "mask": batch["index"] >= 0, **({"fields": values} if values else {})}


def _blank(split: Split, name: str, size: int, preprocessing: Preprocessing) -> np.ndarray:
    field = split.store.fields[name]
    return np.zeros((size, *(preprocessing.size if name == MASK else field.shape)), field.dtype)


def _parts(
    split: Split, preprocessing: Preprocessing, size: int, names: Collection[str]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
    """Positions, pixels, labels and fields, `size` at a time."""
    store = split.store
    if isinstance(store, ArrayStore) and images.is_prepared(store.shape, preprocessing) and not names:
        for start in range(0, split.count, size):
            ids = as_array(split.ids[start : start + size])
            yield start + np.arange(len(ids)), store.pixels(ids), store.labels(ids), {}
        return
    prepared = map_pictures(split, lambda picture: images.fit(picture, preprocessing), ahead=size)
    while part := list(itertools.islice(prepared, size)):
        examples, pixels = zip(*part, strict=True)
        values = fields.stacked([example.fields for example in examples])
        if store.masks and MASK in names:
            values[MASK] = np.stack([masks.fit(store.masks(each), preprocessing) for each in values[MASK]])
        yield (
            np.array([e.position for e in examples]),
            np.stack(pixels),
            np.array([e.label for e in examples]),
            values,
        )
