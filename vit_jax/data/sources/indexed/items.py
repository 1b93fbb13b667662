"""Reads the items of a list, or of a PyTorch, Hugging Face or Grain data set, without importing those."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from vit_jax.data import depth, fields, images, masks, parallel
from vit_jax.data.fields import MASK
from vit_jax.data.splits import Ids
from vit_jax.errors import UserError, blamed

Content = np.ndarray | bytes | str  # uint8 [H, W, C], an encoded image, or its path.
Convert = Callable[[Content | Image.Image], Any] | None
Result = TypeVar("Result")

LABEL_KEYS = ("label", "labels")
_IMAGE_KEYS = ("image", "img")
_CHUNK = 256
_FORM = 'Each item must be (image, label), {"image": ..., "label": ...}, or an image alone'


class Unusable(Exception):
    """What is wrong with an item, in words that follow its name."""


class Item(NamedTuple):
    content: Any  # What was made of the image, if it was asked for.
    label: Any  # As the data set gives it.
    group: Any
    fields: dict[str, Any]  # The mask is among them only with the image.


@functools.cache
def _reading_thread() -> ThreadPoolExecutor:
    """One for all splits, which often share a file or a connection. Some of those refuse a second thread."""
    return ThreadPoolExecutor(1, "vit-jax-items")


class Items:
    """One split's object. Unless it says that it is `thread_safe`, only one thread ever calls it."""

    def __init__(
        self,
        split: str,
        given: Any,
        group_key: str | None,
        keys: Mapping[str, str] = {},
        labelled: bool = True,
    ):
        """`keys` has each field's key in an item. If not `labelled`, a field may be in the label's place."""
        self.split, self.given, self._keys, self._labelled = split, given, keys, labelled
        self.group_key = None if group_key == "none" else group_key
        _check_indexable(split, given)
        with blamed(f"len() of the {split} split", given):
            self.count = self.call(lambda: len(given))
        if not self.count:
            raise UserError(f"The {split} split is empty.")
        if self.count >= 2**31:  # As after Grain's repeat().
            raise UserError(
                f"The {split} split seems endless. Give each example once; training repeats them."
            )

    def call(self, function: Callable[[], Result]) -> Result:
        return _reading_thread().submit(function).result()

    def name(self, id_: int) -> str:
        return f"{self.split}[{id_}]"

    def read(self, ids: Ids, convert: Convert = None, *, chunk: int = _CHUNK) -> Iterator[Item]:
        """The labels, and what `convert` makes of each image. It runs where the data set is called."""
        one = functools.partial(self._read, convert=convert)
        if getattr(self.given, "thread_safe", False):
            yield from parallel.map_ahead(one, map(int, ids))
            return
        for start in range(0, len(ids), chunk):
            yield from self.call(functools.partial(list, map(one, map(int, ids[start : start + chunk]))))

    def read_all(self, convert: Convert = None) -> Iterable[Item]:
        read = self.read(range(self.count), convert)
        return tqdm(read, total=self.count, unit=" items", disable=None, leave=False, delay=1)

    def _read(self, id_: int, convert: Convert) -> Item:
        with blamed(f"Reading {self.name(id_)}", self.given):
            item = self.given[id_]
            try:
                image, label = _unpack(item)
                if (key := self.group_key) and not (isinstance(item, Mapping) and key in item):
                    raise Unusable(f"is not a dict with the key {key!r}, which data.group_key names")
                group = np.asarray(item[key]).tolist() if key else None
                if self._keys and not isinstance(item, Mapping) and not self._labelled and label is not None:
                    item, label = {next(iter(self._keys.values())): label}, None
                elif not {*LABEL_KEYS}.isdisjoint(self._keys.values()) and not self._labelled:
                    label = None
                wanted = {name: key for name, key in self._keys.items() if convert or name != MASK}
                found = {name: _field(item, name, key) for name, key in wanted.items()}
                return Item(convert(_image(image)) if convert else None, label, group, found)
            except Unusable as error:
                raise UserError(f"{self.name(id_)} {error}.") from None


def _check_indexable(split: str, given: Any) -> None:
    if isinstance(given, str | bytes | os.PathLike):
        cure = "To read a folder or a file, name it in data.source."
    elif isinstance(given, Mapping) and 0 not in given:
        cure = "Pair the images with their labels, as in list(zip(images, labels))."
    elif not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        is_loader = hasattr(given, "dataset")
        cure = "Give its .dataset instead." if is_loader else "A stream cannot be resumed; make it a list."
    elif isinstance(given, tuple | list) and len(given) == 2 and _are_columns(*given):
        cure = "These look like all images and all labels. Pair them, as in list(zip(images, labels))."
    else:
        return
    raise UserError(
        f"The {split} split must give one example for each index, through __len__ and __getitem__, but its"
        f" type is {type(given).__name__}. {cure}"
    )


def _are_columns(first: Any, second: Any) -> bool:
    is_stack = getattr(first, "ndim", 0) >= 3 and isinstance(second, Iterable)
    return is_stack and getattr(second, "ndim", 1) < first.ndim - 1


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if not (key := next((key for key in _IMAGE_KEYS if key in item), None)):
            raise Unusable(f"has the keys {', '.join(map(repr, item))}. {_FORM}")
        return item[key], next((item[key] for key in LABEL_KEYS if key in item), None)
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) not in (1, 2):
        raise Unusable(f"has {len(item)} parts. {_FORM}")
    return item[0], item[1] if len(item) == 2 else None


def _field(item: Any, name: str, key: str) -> Any:
    if not isinstance(item, Mapping) or item.get(key) is None:
        has = (
            f"It has the keys {', '.join(map(repr, item))}" if isinstance(item, Mapping) else "It is no dict"
        )
        raise Unusable(f"has no field {key!r}, which the run reads. {has}")
    if name == MASK:
        return masks.as_content(_image(item[key]))
    if (value := fields.numbers(_on_host(item[key]))) is None:
        raise Unusable(f"has {item[key]!r:.60} as its {key!r}, which is no number or array of numbers")
    return value


def _on_host(array: Any) -> Any:
    if hasattr(array, "detach"):  # PyTorch's.
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array  # NumPy has no bfloat16.
        return array.numpy()
    return array


def _image(image: Any) -> Content | Image.Image:
    if isinstance(image, Mapping):  # Hugging Face's image, not decoded.
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    array, is_torch = np.asarray(_on_host(image)), hasattr(image, "detach")
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or not array.size:
        found = f"{array.dtype} {list(array.shape)}" if array.ndim else type(image).__name__
        raise Unusable(
            f"has an image of type {found}. An image is a Pillow image, an array or tensor of 2 or 3 axes, a"
            f" path, or a file's bytes. {_FORM}"
        )
    return _channels_last(array, is_torch)


def eight_bits(image: Content | Image.Image, scale: depth.Scale) -> Content:
    """A file is left for whoever decodes it."""
    if isinstance(image, Image.Image):
        return np.atleast_3d(np.asarray(images.as_seen(image, pixel_range=scale.pixel_range)))
    if not isinstance(image, np.ndarray):
        return image
    if image.dtype != np.uint8:
        if not scale.seen and not scale.stated:
            raise Unusable(f"has an image of {image.dtype}, unlike the others. Give them all as one type")
        image = depth.to_eight_bits(image, scale.pixel_range or scale.usual)
    return np.array(image, order="C")  # A copy, since a data set may fill the same buffer again.


def _channels_last(array: np.ndarray, is_torch: bool) -> np.ndarray:
    if array.ndim == 2:
        return array[..., None]
    first, middle, last = array.shape
    is_first = not last <= 4 < first if is_torch else first in (1, 3) and last > 4
    if not is_torch and not is_first and last > 4 and 2 * first < min(middle, last):
        raise Unusable(
            f"has an image of shape {list(array.shape)}, which seems to have its channels first. Give arrays"
            " as [height, width, channels]"
        )
    return array.transpose(1, 2, 0) if is_first else array
