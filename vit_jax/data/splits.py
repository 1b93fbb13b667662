"""What every source provides: a `Store` of undecoded examples, `Split`s of it, and the `Source`."""

import abc
import copy
import dataclasses
import enum
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vit_jax import limits
from vit_jax.data import depth, fields, images, order
from vit_jax.data.fields import Field
from vit_jax.data.masks import Classes
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError

Ids = range | np.ndarray  # A range wherever possible, since a split may have 300 million examples.

ROLE_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid"),
    "test": ("test", "testing"),
}


class NoLabels(UserError):
    """Labels are needed, and the source has none at all."""


class Encoding(enum.IntEnum):
    """Which decoder training uses. TensorFlow's get only what they decode as a person sees it."""

    OTHER = 0
    JPEG = 1
    PNG = 2


class Example(NamedTuple):
    position: int  # Among the ids that were asked for.
    content: Any  # For `Store.picture`.
    label: np.ndarray
    fields: Mapping[str, Any] = {}  # Arrays, but for the mask, which is for `Store.masks`.


class Store(abc.ABC):
    """Undecoded examples, numbered from 0. A new kind of source implements this."""

    count: int
    shape: tuple[int, ...] | None = None  # [H, W, C], if the examples are arrays of one shape.
    random_access = True
    stores_pictures = True  # Whether encoded content is the picture as it stands, with no transform.
    opens_as_seen = False  # Whether `picture` is `images.open_image` for a JPEG's bytes, rotation included.
    remote = False  # Whether reading waits for a bucket.
    shuffled = False  # Whether any stretch of the examples is already a random sample.
    contiguous = False  # Whether neighbouring examples cost little more to fetch together than one does.
    multi_label = False
    labels_at_hand = True  # Whether reading every label is quick.
    can_stratify = True  # Whether a held-out split is worth reading every label for.
    scale = depth.Scale()  # Of images with more than 8 bits. All of a source's stores have the same.
    fields: Mapping[str, Field] = {}  # Those that were asked for.
    masks: Classes | None = None  # Decodes an example's mask.

    @property
    def pixel_range(self) -> depth.PixelRange | None:
        return self.scale.pixel_range

    @abc.abstractmethod
    def labels(self, ids: Ids) -> np.ndarray:
        """int32 [n], or [n, most labels] padded with -1."""

    @abc.abstractmethod
    def key(self, id_: int) -> str:
        """A name for one example that survives moving the source."""

    @abc.abstractmethod
    def digest(self) -> bytes:
        """Changes when the examples do."""

    @abc.abstractmethod
    def examples(self, ids: Ids) -> Iterator[Example]:
        """Each example once: in the order asked for with random access, otherwise in stored order."""

    @abc.abstractmethod
    def picture(self, content: Any) -> images.Picture:
        """Decodes an example's content, without TensorFlow."""

    @abc.abstractmethod
    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Random access for training: arrays with a row for each id, `fields.as_rows` among them."""

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        """Inside tf.data, turns a row into `label`, fields, and `pixels` or else `content` and `encoding`."""
        return row

    def stream(self, ids: Ids, *, seed: int, skip: int) -> Any:
        """Without random access: an endless, shuffled tf.data.Dataset of rows with their `index` in ids."""
        raise TypeError(f"{type(self).__name__} has random access; use `rows`.")

    def as_arrays(self) -> "Store | None":
        """The same examples as an `ArrayStore`, if they have one shape and are few enough to hold."""
        return None

    def reduced_for(self, side: int) -> "Store":
        """The same examples, for a model whose input has this longer side. Large ones may come smaller."""
        return self

    def size_of(self, content: Any) -> tuple[int, int]:
        """The height and width of an example's picture."""
        return images.size_of(content if self.opens_as_seen else np.asarray(self.picture(content)))

    def stamp(self) -> object:
        """Changes when any image or mask does. None if only reading them all would tell."""
        return None

    def name(self, id_: int) -> str:
        return self.key(id_)

    def find(self, keys: Collection[str]) -> np.ndarray:
        """The ids of those `keys` that are here."""
        return np.array([id_ for id_ in range(self.count) if self.key(id_) in keys], np.int64)

    def same_examples(self, other: "Store", ids: Ids) -> np.ndarray:
        """Which of this store's examples are also among `other`'s `ids`."""
        return as_array(ids if other is self else ())

    def checksums(self, ids: Ids) -> np.ndarray | None:
        """uint64 [n], the same for copies of an image in any source. None if they are not known."""
        return None

    def groups(self, ids: Ids) -> np.ndarray | None:
        """uint64 [n]: a hash of each example's value of `data.group_key`, or 0 if it has none."""
        return None

    def holdout_hashes(self, ids: Ids) -> np.ndarray | None:
        """Given by stores that grow, to keep each example on its side of a held-out split."""
        return None


def take(ids: Ids, positions: ArrayLike | range) -> np.ndarray:
    chosen = as_array(positions)
    return ids.start + ids.step * chosen if isinstance(ids, range) else ids[chosen]


def as_array(ids: ArrayLike | range) -> np.ndarray:
    if not isinstance(ids, range):
        return np.asarray(ids, np.int64)
    check_listable(len(ids))
    return np.arange(ids.start, ids.stop, ids.step)


def check_listable(count: int) -> None:
    """Streamed and synthetic sources may have more examples than there is room for a number each."""
    limits.check_memory(f"A list of {count:,} examples", 8 * count, "Use fewer examples.")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some of a store's examples. An `index` is a position in the split, from 0 to count - 1."""

    store: Store
    ids: Ids

    @classmethod
    def whole(cls, store: Store) -> "Split":
        return cls(store, range(store.count))

    @property
    def count(self) -> int:
        return len(self.ids)

    @property
    def random_access(self) -> bool:
        return self.store.random_access

    def labels(self) -> np.ndarray:
        """Every label, in index order, without decoding an image."""
        return self.shape_labels(self.store.labels(self.ids))

    def values(self) -> dict[str, np.ndarray]:
        """Every field but the mask, in index order, without decoding an image."""
        names = [name for name in self.store.fields if name != fields.MASK]
        found = {each.position: {name: each.fields[name] for name in names} for each in self.examples()}
        return fields.stacked([found[index] for index in range(self.count)])

    def targets(self, keys: Sequence[str], rows: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """`fields.targets` of all examples, or of the `rows` of a forward pass. They must be finite."""
        found = fields.targets(fields.from_rows(rows) if rows else self.values(), keys)
        for row in np.flatnonzero(~np.isfinite(found).all(axis=1))[:1]:
            name = self.name_of(rows["index"][row] if rows else row)
            raise UserError(f"{name} has a target that is not a finite number. Correct it, or leave it out.")
        return found

    def checksums(self) -> np.ndarray | None:
        return self.store.checksums(self.ids)

    def kin(self) -> np.ndarray | None:
        """A number from 0 for each example. Copies, and members of a group, have the same one."""
        ties = [each for each in (self.checksums(), self.store.groups(self.ids)) if each is not None]
        return _connected(ties) if ties else None

    def shape_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None] if self.store.multi_label and labels.ndim == 1 else labels

    def select(self, indices: ArrayLike | range) -> "Split":
        """The examples at `indices` (or where a mask is true), in that order."""
        if isinstance(indices, range) and indices.step == 1 and 0 <= indices.start <= indices.stop:
            if indices.stop > self.count:
                raise IndexError(f"{indices} reaches beyond a split of {self.count}.")
            return Split(self.store, self.ids[indices.start : indices.stop])
        chosen = np.asarray(indices)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < self.count:
            raise IndexError(f"Indices {chosen.min()} to {chosen.max()} do not fit a split of {self.count}.")
        return Split(self.store, take(self.ids, chosen))

    def sample(self, start: int, stop: int) -> "Split":
        """A stretch of one fixed random order, so that smaller samples lie inside larger ones."""
        if self.store.shuffled or stop <= start or stop - start == self.count:
            return self.select(range(start, max(start, stop)))
        return self.select(np.sort(order.permute(as_array(range(start, stop)), self.count, keys=0)))

    def scaled_for(self, preprocessing: Preprocessing) -> "Split":
        """The same examples, with black and white where the weights' training had them."""
        scale = self.store.scale.settle(preprocessing.pixel_range)
        if scale.pixel_range == self.store.pixel_range:
            return self
        store = copy.copy(self.store)
        store.scale = scale
        return Split(store, self.ids)

    def reduced_for(self, *sizes: tuple[int, int]) -> "Split":
        """The same examples, through the copies that `data.cache_photos` keeps for inputs of these sizes."""
        store = self.store.reduced_for(max(map(max, sizes)))
        return self if store is self.store else Split(store, self.ids)

    def name_of(self, index: int) -> str:
        """The example's path or id."""
        return self.store.name(int(self.ids[index]))

    def key_of(self, index: int) -> str:
        """How a list for `data.exclude` names the example."""
        return self.store.key(int(self.ids[index]))

    def examples(self) -> Iterator[Example]:
        return self.store.examples(self.ids)


def _connected(ties: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers the sets of rows that are linked by a value, other than 0, in any of the arrays."""
    count, links = len(ties[0]), []
    for tie in ties:
        ordered = np.argsort(tie)
        same = np.flatnonzero((np.diff(tie[ordered]) == 0) & (tie[ordered[1:]] != 0))
        links.append(np.stack([ordered[same], ordered[same + 1]]))
    if not (pairs := np.concatenate(links, axis=1)).size:
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An opened data set. After `open_source`, `splits` has any of train, validation and test."""

    name: str
    splits: dict[str, Split]
    class_names: tuple[str, ...]
    channels: int
    multi_label: bool = False
    held_out: bool = False  # Whether the validation split was taken out of the training data.
    ignored: tuple[str, ...] = ()  # Files that are not examples.
    skipped: tuple[str, ...] = ()  # Why each image that `data.skip_unreadable` dropped is unreadable.
    notes: tuple[str, ...] = ()  # How its columns and folders were understood.
    doubts: tuple[str, ...] = ()  # Why it may be misread, and how to settle that. They stop a new run.
    repeated_ids: tuple[str, ...] = ()  # Columns that may be meant for `data.group_key`.
    left_out: tuple[tuple[str, Split], ...] = ()  # From each role, since they have kin in a later one.

    @property
    def scale(self) -> depth.Scale:
        return next(split.store.scale for split in self.splits.values())

    @property
    def pixel_range(self) -> depth.PixelRange | None:
        return self.scale.pixel_range

    @property
    def fields(self) -> Mapping[str, Field]:
        return next(split.store.fields for split in self.splits.values())

    def noting(self, notes: Iterable[str]) -> "Source":
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def labelled(self) -> bool:
        return bool(self.class_names)

    @property
    def fingerprint(self) -> str:
        """Changes if the examples, their labels, fields or splits do, but not if the source is moved."""
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for role, split in sorted(self.splits.items()):
            ids = repr(split.ids).encode() if isinstance(split.ids, range) else split.ids.tobytes()
            digest.update(role.encode() + split.store.digest() + ids)
            digest.update(ascii(split.store.masks).encode() if split.store.masks else b"")
        return digest.hexdigest()[:16]

    @property
    def content(self) -> str | None:
        """Changes if any pixel does, which the fingerprint may miss. None if that cannot be told."""
        known = [each.tobytes() for split in self.splits.values() if (each := split.checksums()) is not None]
        return hashlib.sha256(b"".join(known)).hexdigest()[:16] if known else None


def numbered_classes(count: int) -> tuple[str, ...]:
    limits.CLASSES.check("The highest class number", count, "Number the classes from 0, or name them.")
    return tuple(str(index) for index in range(count))


def count_labels(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """How often each class occurs in labels that may be padded with -1."""
    return np.bincount(labels[labels >= 0], minlength=num_classes)[:num_classes]


def pad_labels(lists: Collection[Collection[int]], rows: np.ndarray | None = None) -> np.ndarray:
    """`rows` says which of the lists each row has, if they are not one for each row."""
    count, width = len(lists if rows is None else rows), max([1, *map(len, lists)])
    limits.check_memory(f"Room for {width:,} labels an image", 4 * count * width, "Check the longest list.")
    padded = np.full((len(lists), width), -1, np.int32)
    for row, labels in zip(padded, lists, strict=True):
        row[: len(labels)] = list(labels)
    return padded if rows is None else padded[rows]
