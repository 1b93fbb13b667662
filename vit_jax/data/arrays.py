"""Sources held as arrays: .npz files, scikit-learn's digits and synthetic images."""

import functools
import hashlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np

from vit_jax import storage
from vit_jax.data import order, splits
from vit_jax.data.specs import SourceSpec
from vit_jax.data.splits import ROLE_NAMES, Example, Ids, NoLabels, Source, Split, Store, as_array
from vit_jax.errors import UserError


class ArrayStore(Store):
    """uint8 images of one shape."""

    def __init__(self, split: str, pixels: np.ndarray, labels: np.ndarray, checksum: int | None = None):
        self.count = len(pixels)
        self.shape = pixels.shape[1:]
        self._split = split
        self._pixels = pixels
        self._labels = labels.astype(np.int32)
        self._checksum = zlib.crc32(np.ascontiguousarray(pixels).data) if checksum is None else checksum

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._pixels[ids])

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return f"{self._split}[{id_}]"

    def digest(self) -> bytes:
        return hashlib.sha256(f"{self.count} {self._checksum}".encode() + self._labels.tobytes()).digest()

    def examples(self, ids: Ids) -> Iterator[Example]:
        for start in range(0, len(ids), 1024):
            part = ids[start : start + 1024]
            yield from map(Example, range(start, len(ids)), part, self.labels(part))

    def picture(self, content: int) -> np.ndarray:
        return self.pixels(np.array([content]))[0]

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"pixels": self.pixels(ids), "label": self.labels(ids)}


class SyntheticStore(ArrayStore):
    """A coarse pattern for each class plus noise, made on demand: any size costs the same memory."""

    shuffled = True
    _POOL = 32

    def __init__(self, split: str, count: int, shape: tuple[int, int, int], num_classes: int):
        self.count = count
        self.shape = shape
        self._split = split
        self._num_classes = num_classes

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        random = np.random.RandomState(zlib.crc32(self._split.encode()))
        return random.randint(0, 64, (self._POOL, *self.shape), dtype=np.uint8)

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        cells = order.hash_numbers(self.labels(ids)[:, None], np.arange(16 * channels))
        coarse = order.below(cells, 192).astype(np.uint8).reshape(len(ids), 4, 4, channels)
        wide = coarse.take(np.arange(width) * 4 // width, axis=2)
        pixels = wide.take(np.arange(height) * 4 // height, axis=1)
        pixels += self._noise[order.below(order.hash_numbers(ids), self._POOL)]
        return pixels

    def labels(self, ids: Ids) -> np.ndarray:
        return (as_array(ids) % self._num_classes).astype(np.int32)

    def digest(self) -> bytes:
        return f"{self.count} {self.shape} {self._num_classes}".encode()


def open_synthetic(spec: SourceSpec, image_size: tuple[int, int]) -> Source:
    num_classes, count, channels = spec.num_classes or 10, spec.num_examples or 10_000, spec.channels or 3
    counts = {"train": count, "test": min(-(-count // 4), 256)}
    stores = {
        name: SyntheticStore(name, n, (*image_size, channels), num_classes) for name, n in counts.items()
    }
    whole = {name: Split.whole(store) for name, store in stores.items()}
    return Source("synthetic", whole, splits.numbered_classes(num_classes), channels)


def open_digits() -> Source:
    """1,797 handwritten digits of 8 x 8 pixels. Every fifth of each class is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    is_test = np.zeros(len(pixels), bool)
    for digit in range(10):
        is_test[np.flatnonzero(digits.target == digit)[4::5]] = True
    whole = {
        name: Split.whole(ArrayStore(name, pixels[mask], digits.target[mask]))
        for name, mask in (("train", ~is_test), ("test", is_test))
    }
    return Source("digits", whole, splits.numbered_classes(10), channels=1)


def open_npz(spec: SourceSpec, need_labels: bool) -> Source:
    path = spec.source
    arrays, checksums = _read_npz(path)
    known = {name for names in ROLE_NAMES.values() for name in names}
    names = [key[2:] for key in arrays if key.startswith("x_")]
    if not known & set(names) and not (names and (spec.train_split or spec.test_split)):
        raise UserError(
            f"{path} needs arrays x_train and y_train, and may have x_val, y_val, x_test, y_test and "
            f"class_names. It has: {', '.join(arrays) or 'nothing'}."
        )
    pixels = _pixels(path, {name: arrays[f"x_{name}"] for name in names})
    missing = [f"y_{name}" for name in names if f"y_{name}" not in arrays]
    if missing and need_labels:
        raise NoLabels(f"{path} has no {missing[0]}, the labels of x{missing[0][1:]}.")
    class_names: tuple[str, ...] = ()
    labels = {name: np.full(len(pixels[name]), -1) for name in names}
    if not missing:
        for name in names:
            if (shape := arrays[f"y_{name}"].shape)[:1] != (len(pixels[name]),) or len(shape) > 2:
                raise UserError(f"{path}: x_{name} has {len(pixels[name])} images, but y_{name} is {shape}.")
        joined, class_names = _labels(
            path, [arrays[f"y_{name}"] for name in names], arrays.get("class_names")
        )
        ends = np.cumsum([len(pixels[name]) for name in names])
        labels = dict(zip(names, np.split(joined, ends[:-1]), strict=True))
    stores = {name: ArrayStore(name, pixels[name], labels[name], checksums[f"x_{name}"]) for name in names}
    return Source(
        name=path,
        splits={name: Split.whole(store) for name, store in stores.items()},
        class_names=class_names,
        channels=pixels[names[0]].shape[3],
        multi_label=labels[names[0]].ndim == 2,
    )


def _read_npz(path: str) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The arrays by lower-case name, and their checksums. Large uncompressed ones stay on disk."""
    location = storage.as_path(path)
    remote = storage.is_remote(path)
    arrays, checksums = {}, {}
    try:
        with zipfile.ZipFile(io.BytesIO(location.read_bytes()) if remote else str(location)) as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy").lower()
                if not name.startswith(("x_", "y_", "class_names")):
                    arrays[name] = np.empty(0)
                elif not remote and member.compress_type == zipfile.ZIP_STORED and member.file_size > 2**24:
                    arrays[name] = _map_member(str(location), member)
                else:
                    with archive.open(member) as file:
                        arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
                checksums[name] = member.CRC
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
        raise UserError(f"{path} is not a whole .npz file of plain arrays: {error}.") from None
    return arrays, checksums


def _map_member(path: str, member: zipfile.ZipInfo) -> np.ndarray:
    with open(path, "rb") as file:
        file.seek(member.header_offset + 26)  # The lengths of the two fields that end a zip header.
        file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _pixels(path: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """uint8 [n, H, W, C], with every split on the same scale."""
    shaped = {}
    for name, array in arrays.items():
        if array.ndim not in (3, 4) or array.dtype.kind not in "buif" or not array.size:
            raise UserError(
                f"{path}: x_{name} must hold images, [count, height, width] or [count, height, width, "
                f"channels], but is {array.dtype} {list(array.shape)}."
            )
        if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
            array = array.transpose(0, 2, 3, 1)  # PyTorch's layout.
        shaped[name] = array if array.ndim == 4 else array[..., None]
    if len({array.shape[3] for array in shaped.values()}) > 1:
        raise UserError(f"{path}: the splits' images have different numbers of channels.")
    others = {name: array for name, array in shaped.items() if array.dtype != np.uint8}
    highest = max((float(array.max()) for array in others.values()), default=0)
    for name, array in others.items():
        white = 65535 if array.dtype == np.uint16 and highest > 255 else 1 if highest <= 1 else 255
        if not 0 <= array.min() <= array.max() <= white:
            raise UserError(
                f"{path}: x_{name} runs from {array.min()} to {array.max()}. Save pixels from 0 to 255 or "
                "from 0 to 1, before any normalisation."
            )
        shaped[name] = (array.astype(np.float32) * (255 / white) + 0.5).astype(np.uint8)
    return shaped


def _labels(
    path: str, parts: list[np.ndarray], names: np.ndarray | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Class numbers and names, from numbers, strings, or rows of 0 and 1."""
    parts = [part[:, 0] if part.shape[1:] == (1,) else part for part in parts]
    if len({(part.shape[1:], part.dtype.kind in "US") for part in parts}) > 1:
        raise UserError(f"{path}: the splits' labels are not all in the same form.")
    labels = np.concatenate(parts)
    given = None if names is None else tuple(names.astype(str).ravel().tolist())
    if labels.dtype.kind in "US" and labels.ndim == 1:
        found, numbers = np.unique(labels.astype(str), return_inverse=True)
        return numbers, tuple(found.tolist())
    if labels.ndim == 2:
        if not np.isin(labels, (0, 1)).all():
            raise UserError(f"{path}: labels with a column for each class must be 0 or 1.")
        count = labels.shape[1]
        one_hot = (labels.sum(axis=1) == 1).all()
        labels = labels.argmax(axis=1) if one_hot else splits.pad_labels([*map(np.flatnonzero, labels)])
    elif len(wrong := labels[~((labels >= 0) & (labels < 2**20) & (labels == np.floor(labels + 0.0)))]):
        raise UserError(f"{path}: labels must be class numbers from 0, or strings, but one is {wrong[0]}.")
    else:
        count = int(labels.max()) + 1
    if given is not None and len(given) < count:
        raise UserError(f"{path}: class_names has {len(given)} names, but the labels need {count}.")
    return labels, given or splits.numbered_classes(count)
