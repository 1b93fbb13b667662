"""Decodes a folder of tiny images once, because opening each file again in every epoch costs more."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data import images
from vit_jax.data.augment.spec import Augmentation
from vit_jax.data.libraries import tensorflow, unconverted
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.sources.files import FileStore
from vit_jax.data.sources.tfds import records
from vit_jax.data.splits import Encoding, Store
from vit_jax.errors import RunFailed, UserError

TINY_SIDE = 64
_AT_ONCE = 256
_FEWEST, _MOST_BYTES = 1000, 256 * 2**20  # Fewer files are seldom read for long enough to matter.
_held: weakref.WeakKeyDictionary[Store, dict[int, ArrayStore | None]] = weakref.WeakKeyDictionary()


def decoded(store: Store, views: Sequence[Augmentation], channels: int) -> ArrayStore | None:
    """The pixels that training would decode, if these are tiny local files of one shape and format."""
    if type(store) is not FileStore or store.remote or store.count < _FEWEST or channels not in (1, 3):
        return None
    if any(view.fast_decode or view.host_operations()[0].while_decoding for view in views):
        return None  # Decoding a part of a JPEG, or at a reduced scale, gives other pixels.
    by_channels = _held.setdefault(store, {})
    if channels not in by_channels:
        by_channels[channels] = None
        # The usual pipeline names a damaged file, and takes images of any shape.
        with contextlib.suppress(UserError, RunFailed):
            by_channels[channels] = _decode_all(store, channels)
    return by_channels[channels]


def _decode_all(store: FileStore, channels: int) -> ArrayStore | None:
    from vit_jax.data.augment import crops

    tf = tensorflow()
    with images.opened(store.name(0)) as (first, _):
        shape = (store.count, first.height, first.width, channels)
    if max(shape[1:3]) > TINY_SIDE or math.prod(shape) > _MOST_BYTES:
        return None
    rows = store.rows(np.arange(store.count))
    encoding, *others = np.unique(rows["encoding"]).tolist()
    if others or encoding == Encoding.OTHER:
        return None

    def decode(path: Any) -> Any:
        whole = crops.decode_as(Encoding(encoding), tf.io.read_file(path), channels)
        return tf.ensure_shape(whole, shape[1:])

    pixels = np.empty(shape, np.uint8)
    batches = (
        tf.data.Dataset.from_tensor_slices(rows["content"]).map(unconverted(decode), _AT_ONCE).batch(_AT_ONCE)
    )
    for number, batch in enumerate(records.iterate(batches)):
        pixels[_AT_ONCE * number : _AT_ONCE * (number + 1)] = batch
    return ArrayStore("decoded", pixels, rows["label"], checksum=0)
