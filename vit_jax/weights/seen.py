"""Which images' labels have trained some weights, so that no score counts those images."""

import base64
import dataclasses
import functools
import logging
import zlib
from collections.abc import Iterable

import numpy as np

from vit_jax.data import order
from vit_jax.data.splits import Split, as_array
from vit_jax.errors import UserError

log = logging.getLogger(__name__)

MOST = 20_000_000  # As text, these fit in the 100 MB of a safetensors header.
_BITS = 48  # Of each checksum. A new image matches one of a million by chance once in 280 million times.


@dataclasses.dataclass(frozen=True)
class Seen:
    """The gaps between sorted checksums, with their bytes grouped by weight, so that zlib drops the zeros."""

    packed: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, split: Split | None = None, inherited: Iterable["Seen | None"] = ()) -> "Seen":
        """Those of the parts, in this order, for which there is room."""
        known, own = np.empty(0, np.uint64), [_marks(split)] if split and split.count <= MOST else []
        is_whole = bool(own) or not split
        for part in (*own, *(each.marks for each in inherited if each)):
            both = np.sort(np.concatenate([known, part]))
            both = both[np.append(True, np.diff(both) > 0)[: len(both)]]
            known, is_whole = (both, is_whole) if len(both) <= MOST else (known, False)
        if not is_whole:
            log.info(
                f"Weights remember at most {MOST:,} images, so these will not know all that trained them."
            )
        gaps = np.diff(known, prepend=np.uint64(0)).astype("<u8")
        return cls(zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1))

    @classmethod
    def from_text(cls, text: str, origin: str) -> "Seen":
        try:
            seen = cls(base64.b64decode(text, validate=True))
            _ = seen.marks
        except (ValueError, TypeError, zlib.error):
            raise UserError(f"{origin} has a damaged list of its training images; export it again.") from None
        return seen

    def as_text(self) -> str:
        return base64.b64encode(self.packed).decode()

    @functools.cached_property
    def marks(self) -> np.ndarray:
        stream = zlib.decompressobj()
        planes = stream.decompress(self.packed, 8 * MOST + 1)
        if not stream.eof:
            raise ValueError("The list is cut short, or too long.")
        gaps = np.frombuffer(planes, np.uint8).reshape(8, -1).T
        return np.frombuffer(gaps.tobytes(), "<u8").cumsum(dtype=np.uint64)

    def among(self, split: Split) -> np.ndarray:
        """The indices of the split's images that are remembered."""
        if not len(self.marks):
            return np.empty(0, np.int64)
        theirs = _marks(split)
        return np.flatnonzero(self.marks.take(np.searchsorted(self.marks, theirs), mode="clip") == theirs)


def without(split: Split, indices: np.ndarray) -> Split:
    return split.select(np.delete(as_array(range(split.count)), indices)) if len(indices) else split


def _marks(split: Split) -> np.ndarray:
    """A source with no checksums is still recognised while it is unchanged."""
    if (checksums := split.checksums()) is None:
        checksums = order.hash_numbers(order.hash_names([split.store.digest().hex()]), as_array(split.ids))
    return checksums >> np.uint64(64 - _BITS)
