"""Reads an .npz file: which arrays are images and labels, of which split, and on what scale."""

import dataclasses
import io
import re
import struct
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vit_jax import faults, limits, storage
from vit_jax.components import Section
from vit_jax.data import depth, fields, roles, splits, zips
from vit_jax.data.fields import MASK, Field
from vit_jax.data.sources import table
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

_KINDS = {"x": "x|images?|imgs?|data|inputs?", "y": "y|labels?|targets?"}
_GROUPS = re.compile(r"(?:train_)?((?:group|patient|subject|lesion)(?:s|_?ids?)?)(?:_train)?")
_CLASS_NAMES = ("class_names", "label_names", "target_names", "classes")


class Part(NamedTuple):
    pixels: np.ndarray  # [n, H, W, C]
    crc: int
    groups: np.ndarray | None
    fields: dict[str, np.ndarray]


class Arrays(NamedTuple):
    parts: dict[str, Part]
    rows: Rows  # `image` counts within each part.
    class_names: tuple[str, ...]
    multi_label: bool
    repeated_ids: tuple[str, ...]
    scale: depth.Scale


def read(spec: Section, need_labels: bool) -> Arrays:
    path, group = spec.source, "" if spec.group_key in (None, "none") else spec.group_key.lower()
    wanted = {name: key.lower() for name, key in fields.wanted(spec).items()}
    named = [*filter(None, [group, *wanted.values()])]
    arrays, crcs = _read_npz(
        path, lambda key: _meaning(key) or key in _CLASS_NAMES or any(name in key for name in named)
    )
    x_keys, y_keys = (_keys_by_split(path, arrays, kind) for kind in "xy")
    needed = (
        f"{path} needs arrays x_train and y_train, or train_images and train_labels, and may have others "
        f"for val and test, and class_names. It has: {', '.join(arrays) or 'nothing'}."
    )
    if not (any(map(roles.role_of, x_keys)) or (x_keys and roles.requested(spec))):
        raise UserError(needed)
    lacking = [split for split in x_keys if split not in y_keys]
    if need_labels and (not y_keys or "train" in map(roles.role_of, lacking)):
        raise NoLabels(f"There is no y_{lacking[0]} with the labels of {x_keys[lacking[0]]}. {needed}")
    pixels = {split: _shaped(path, key, arrays[key]) for split, key in x_keys.items()}
    if len({array.shape[3] for array in pixels.values()}) > 1:
        raise UserError(f"{path}: the splits' images have different numbers of channels.")

    def one_for_each_image(split: str, key: str) -> np.ndarray:
        given, count = _numbers_or_text(path, key, arrays), len(pixels[split])
        if given.shape[:1] != (count,) or given.ndim > 2:
            raise UserError(f"{path}: {x_keys[split]} has {count} images, but {key} is {given.shape}.")
        return given[:, 0] if given.shape[1:] == (1,) else given

    rows = Rows.chain([Rows.of_split(split, np.arange(len(array))) for split, array in pixels.items()])
    class_names: tuple[str, ...] = ()
    multi_label = False
    if need_labels or not (lacking or wanted):
        try:
            labels = {split: one_for_each_image(split, y_keys[split]) for split in x_keys if split in y_keys}
            names = next((_numbers_or_text(path, key, arrays) for key in _CLASS_NAMES if key in arrays), None)
            rows, class_names, multi_label = _with_labels(spec, rows, labels, names)
        except UserError as error:
            if need_labels:
                raise
            rows = rows.noting([f"The labels are not used. {error}"])
    group_keys = _keys_named(path, "data.group_key", group, rows.split.values, arrays) if group else {}
    field_keys = {
        x: _keys_named(path, f"The field {x}", wanted[x], rows.split.values, arrays) for x in wanted
    }

    def field(name: str, split: str) -> np.ndarray:
        keys, count = field_keys[name], len(pixels[split])
        if (array := arrays[keys[split]]).dtype.kind not in "buif" or array.shape[:1] != (count,):
            raise UserError(f"{path}: {keys[split]} must have numbers for each of {count:,} images.")
        shared = Field.of(name, (arrays[key].max(axis=0) for key in keys.values()))
        return array if name == MASK else array.astype(shared.dtype)

    groups = {split: one_for_each_image(split, key) for split, key in group_keys.items()}
    parts = {
        split: Part(
            pixels[split], crcs[x_keys[split]], groups.get(split), {x: field(x, split) for x in wanted}
        )
        for split in rows.split.values
    }
    used = [keys[split] for split in parts for keys in (x_keys, y_keys, group_keys) if split in keys]
    used += [key for keys in field_keys.values() for key in keys.values() if key not in used]
    unused = ", ".join(key for key in arrays if key not in (*used, *_CLASS_NAMES))
    return Arrays(
        parts,
        rows.noting([f"Arrays: {', '.join(used)}{f'; not used: {unused}' * bool(unused)}."]),
        class_names,
        multi_label,
        tuple(dict.fromkeys(found[1] for key in arrays if (found := _GROUPS.fullmatch(key)))),
        _scale(spec, {x_keys[split]: pixels[split] for split in parts}),
    )


def _keys_named(
    path: str, what: str, name: str, splits: list[str], arrays: dict[str, np.ndarray]
) -> dict[str, str]:
    forms = ("{name}_{split}", "{split}_{name}", *["{name}"] * (len(splits) == 1))
    keys = {s: key for s in splits for form in forms if (key := form.format(name=name, split=s)) in arrays}
    if lacking := [split for split in splits if split not in keys]:
        raise UserError(f"{what} needs an array {name}_{lacking[0]} in {path}. It has: {', '.join(arrays)}.")
    return keys


def _meaning(key: str) -> tuple[str, str] | None:
    """Whether it is "x" or "y", and the split, for a key such as x_train, train_images or labels."""
    if match := re.fullmatch(r"([xy])_(.+)", key):
        return match[1], match[2]
    for kind, words in _KINDS.items():
        for pattern in (
            rf"(?:{words})[_-]?(.*)",
            rf"(.*?)[_-]?(?:{words})",
            rf"(.*?)_set_(?:{words})(?:_orig)?",
        ):
            if (match := re.fullmatch(pattern, key)) and (not match[1] or roles.role_of(match[1])):
                return kind, match[1] or "train"
    return None


def _keys_by_split(path: str, arrays: dict[str, np.ndarray], kind: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key in sorted(arrays, key=lambda key: not key.startswith(f"{kind}_")):
        if (meaning := _meaning(key)) and meaning[0] == kind:
            earlier = keys.setdefault(meaning[1], key)
            if earlier != key and not earlier.startswith(f"{kind}_"):
                raise UserError(
                    f"{path} has both {earlier} and {key}. Name the right one {kind}_{meaning[1]}."
                )
    return keys


def _read_npz(path: str, is_wanted: Callable[[str], object]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The arrays by lower-case name, and their checksums. Large uncompressed ones stay on disk."""
    location = storage.as_path(path)
    remote = storage.is_remote(path)
    limits.check_file(path)

    def is_mapped(member: zipfile.ZipInfo) -> bool:
        return not remote and member.compress_type == zipfile.ZIP_STORED and member.file_size > 2**24

    try:
        with zipfile.ZipFile(io.BytesIO(location.read_bytes()) if remote else str(location)) as archive:
            members = {member.filename.removesuffix(".npy").lower(): member for member in archive.infolist()}
            used = {name: member for name, member in members.items() if is_wanted(name)}
            cure = "Save it on a local disk with np.savez, whose arrays are read from there."
            zips.check_memory(path, [member for member in used.values() if not is_mapped(member)], cure)
            arrays = dict.fromkeys(members, np.empty(0)) | {
                name: _map_member(str(location), member)
                if is_mapped(member)
                else zips.read_array(archive, member)
                for name, member in used.items()
            }
    except UserError:
        raise
    except zips.DAMAGE as error:
        faults.check(error, path)
        raise UserError(f"{path} is not a whole .npz file of plain arrays: {error}.") from None
    return arrays, {name: member.CRC for name, member in members.items()}


def _map_member(path: str, member: zipfile.ZipInfo) -> np.ndarray:
    with open(path, "rb") as file:
        file.seek(member.header_offset + 26)  # The lengths of the two fields that end a zip header.
        file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
        shape, fortran, dtype = zips.array_header(file, member)
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _shaped(path: str, key: str, array: np.ndarray) -> np.ndarray:
    if array.ndim not in (3, 4) or array.dtype.kind not in "buif" or not array.size:
        raise UserError(
            f"{path}: {key} must hold images, [count, height, width] or [count, height, width, "
            f"channels], but is {array.dtype} {list(array.shape)}."
        )
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)  # PyTorch's layout.
    return array if array.ndim == 4 else array[..., None]


def _numbers_or_text(path: str, key: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    array = arrays[key]
    if array.dtype.kind not in "buifUS":
        raise UserError(f"{path}: {key} must hold numbers or text, but is {array.dtype}.")
    try:
        if array.dtype.kind == "U":  # NumPy takes any four bytes for a character, and Python does not.
            array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except UnicodeError:
        raise UserError(f"{path}: {key} is not valid Unicode or UTF-8. Save it as an array of str.") from None


def _scale(spec: Section, arrays: dict[str, np.ndarray]) -> depth.Scale:
    """From up to 2,048 images of each split that is not uint8."""
    deep = {key: array[:: len(array) // 2048 + 1] for key, array in arrays.items() if array.dtype != np.uint8}
    for key in () if spec.pixel_range else deep:
        depth.refuse_normalised(deep[key], f"{spec.source}: {key}")
    return depth.Scale.of(*(map(depth.extremes, array) for array in deep.values()), are_arrays=True)


def _with_labels(
    spec: Section, rows: Rows, arrays: dict[str, np.ndarray], names: np.ndarray | None
) -> tuple[Rows, tuple[str, ...], bool]:
    """The rows to use, the classes, and whether an image may have several."""
    path, members = spec.source, rows.split.groups()
    trained = [np.unique(given) for split, given in arrays.items() if roles.role_of(split) == "train"]
    absent = table.words_for_none(spec, {w.removesuffix(".0") for x in trained for w in x.astype(str)})
    columns: list[Column[Label]] = [
        _labels(path, arrays[split], absent) if split in arrays else Column.filled(None, len(each))
        for split, each in members.items()
    ]

    def problem(row: int) -> str:
        split, place = rows.split[row], rows.image[row]
        return f"{path}: the {split} split needs a label for each image, but one is {arrays[split][place]}."

    every = dataclasses.replace(rows, labels=Column.chain(columns))
    rows = table.labelled(spec, every, True, problem, has_cells=False)
    first, *others = (arrays[split] for split in rows.split.values)
    if any((x.shape[1:], x.dtype.kind == "U") != (first.shape[1:], first.dtype.kind == "U") for x in others):
        raise UserError(f"{path}: the splits' labels are not all in the same form.")
    found = sorted(rows.class_names)
    if first.dtype.kind == "U" or found[0] == -1:  # Where -1 is a class, the numbers are only names.
        named = rows.labels.map(lambda label: label and (str(label[0]),))
        return dataclasses.replace(rows, labels=named), tuple(map(str, found)), False
    count = first.shape[1] if first.ndim == 2 else int(found[-1]) + 1
    given = splits.numbered_classes(count) if names is None else tuple(names.astype(str).ravel().tolist())
    if len(given) < count:
        raise UserError(f"{path}: class_names has {len(given)} names, but the labels need {count}.")
    return rows, given, any(len(label or ()) != 1 for label in rows.labels.values)


def _labels(path: str, given: np.ndarray, absent: frozenset[str]) -> Column[Label]:
    """From numbers, strings, or rows of 0 and 1."""

    def of_cell(cell: str | float) -> Label:
        if isinstance(cell, str):
            return None if not cell or cell in absent else (cell,)
        if cell != cell or (cell == -1 and "-1" in absent):
            return None
        if not (-1 <= cell < limits.CLASSES.most and cell == int(cell)):
            raise UserError(f"{path}: labels must be class numbers from 0, or strings, but one is {cell}.")
        return (int(cell),)

    def of_row(row: bytes) -> Label:
        cells = np.frombuffer(row, given.dtype)
        if ((cells == 0) | (cells == 1)).all():
            return tuple(np.flatnonzero(cells).tolist())
        if not all(cell != cell or cell == -1 for cell in cells.tolist()):
            raise UserError(f"{path}: labels with a column for each class must be 0 or 1.")
        return None

    if given.ndim == 2:
        return Column.of(row.tobytes() for row in given).map(of_row)
    return Column.of(given.tolist()).map(of_cell)
