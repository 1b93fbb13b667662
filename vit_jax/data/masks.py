"""Reads a mask in whichever way it was saved, and finds the classes that a set of masks has."""

import dataclasses
import functools
import io
import itertools
import shlex
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vit_jax.data import images
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError

Content = str | bytes  # A path, an image file's bytes, or those of an .npy file.

IGNORED = 255  # In a mask of class numbers, a pixel that is neither learned nor scored.
_COLOUR = 1 << 24  # Added to 0xRRGGBB, so that no colour is taken for an index. A grey is its own level.
_NEGATIVE = -1
_MIDDLE_GREYS = range(32, 224)
_NPY = b"\x93NUMPY"


class _Stored(NamedTuple):
    values: np.ndarray  # [H, W]
    palette: np.ndarray | None  # The colour of each value.
    is_lossy: bool = False


def as_content(given: Any) -> Content:
    """From a path, a file's bytes, a Pillow image or an array."""
    if isinstance(given, str | bytes):
        return given
    file = io.BytesIO()
    if isinstance(given, Image.Image) and given.mode == "P":
        given.save(file, "PNG", compress_level=1)
    else:
        np.save(file, np.asarray(given), allow_pickle=False)
    return file.getvalue()


def _read(content: Content) -> _Stored:
    if isinstance(content, bytes) and content.startswith(_NPY):
        return _Stored(_values(np.load(io.BytesIO(content))), None)
    with images.opened(content) as (image, _):
        image.load()
        upright = ImageOps.exif_transpose(image) if images.orientation(image) != 1 else image
        if upright.mode != "P":
            pixels = np.asarray(upright.convert("L") if upright.mode == "1" else upright)
            return _Stored(_values(pixels), None, image.format in images.JPEG_FORMATS)
        colours = np.zeros((256, 3), np.uint8)
        listed = np.reshape(upright.getpalette() or (), (-1, 3))
        colours[: len(listed)] = listed
        return _Stored(np.asarray(upright), _values(colours[None])[0])


def _values(array: np.ndarray) -> np.ndarray:
    """One whole number for each pixel."""
    if array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] in (2, 4):
        colour, alpha = array[..., :-1], array[..., -1:]
        is_painted = colour.max(axis=2, keepdims=True)[alpha > 0] > 0
        if not alpha.all() and is_painted.any() and not is_painted.all():
            raise images.UnreadableImage("A mask", "has black beside transparency, which counts as black too")
        # Painting tools leave the background transparent, and some draw in the transparency alone.
        array = np.where(alpha > 0, colour, 0) if is_painted.any() or alpha.all() else alpha
    if array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] == 3:
        red, green, blue = np.moveaxis(array, 2, 0).astype(np.int32)
        return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim != 2 or not array.size or (array.dtype.kind == "f" and (array % 1).any()):
        raise images.UnreadableImage(
            "A mask",
            f"is {array.dtype} {list(array.shape)}, but must have one whole number or one colour for each"
            " pixel",
        )
    return array if array.dtype == np.uint8 else np.maximum(array.astype(np.int32), _NEGATIVE)


def name_of(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


class Finding(NamedTuple):
    """What one mask holds."""

    values: list[int]
    colours: list[int]  # Of those values, if it has a palette.
    is_solid: list[bool]  # Whether each fills a square of 3 by 3 pixels somewhere.
    is_lossy: bool
    checksum: int

    @classmethod
    def of(cls, content: Content, image_size: tuple[int, int]) -> "Finding":
        stored, palette, is_lossy = _read(content)
        (rows, columns), (height, width) = stored.shape, image_size
        if abs(rows * width - columns * height) > max(rows, columns) + max(height, width):
            raise images.UnreadableImage(
                "A mask",
                f"is {columns}x{rows} pixels, which is another shape than its {width}x{height} image",
            )
        middle = stored[:, 1:-1]
        across = (stored[:, :-2] == middle) & (middle == stored[:, 2:])
        down = (middle[:-2] == middle[1:-1]) & (middle[1:-1] == middle[2:])
        solid = middle[1:-1][across[:-2] & across[1:-1] & across[2:] & down]
        values = _distinct(stored.ravel())[: IGNORED + 2]
        colours = [] if palette is None else palette[values].tolist()
        checksum = zlib.crc32(stored.tobytes() + ascii(colours).encode())
        return cls(values.tolist(), colours, np.isin(values, _distinct(solid)).tolist(), is_lossy, checksum)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Sorts only the start of each run."""
    return np.unique(np.append(values[:1], values[1:][values[1:] != values[:-1]]))


@dataclasses.dataclass(frozen=True)
class Classes:
    """Turns any mask of one source into class numbers."""

    names: tuple[str, ...]
    numbers: Mapping[int, int]  # Of the stored values. Any other value is ignored.
    by_colour: bool = False  # Whether a palette's colours count, and not its indices.
    checksum: int = 0  # Of the masks.
    ignored: tuple[str, ...] = ()

    def __call__(self, content: Content) -> np.ndarray:
        """uint8 [H, W]."""
        stored, palette, _ = _read(content)
        if stored.dtype != np.uint8:
            return self._numbered(stored)
        return self._numbered(palette if self.by_colour and palette is not None else np.arange(256))[stored]

    def _numbered(self, stored: np.ndarray) -> np.ndarray:
        values, numbers = self._table
        places = np.minimum(np.searchsorted(values, stored), len(values) - 1)
        return np.where(values[places] == stored, numbers[places], np.uint8(IGNORED))

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        values = sorted(self.numbers)
        return np.array(values), np.array([self.numbers[value] for value in values], np.uint8)

    def renumbered(self, names: Sequence[str], source: str) -> "Classes":
        """With a model's classes. The object of a mask with two values is 1 as well as 255."""
        known = {name: number for number, name in enumerate(names)}
        if {*names} in ({"0", "1"}, {"0", "255"}) and not {"1", "255"} <= {*self.names}:
            known |= dict.fromkeys(("1", "255"), 1)
        if strange := [name for name in self.names if name not in known]:
            cure = shlex.quote(",".join([*self.ignored, *strange]))
            raise UserError(
                f"The masks of {source} have the class {strange[0]}, but the model's are"
                f" {', '.join(names[:20])}. To leave it out, set data.mask_ignore={cure}."
            )
        numbers = {value: known[self.names[number]] for value, number in self.numbers.items()}
        return dataclasses.replace(self, names=tuple(names), numbers=numbers)

    @classmethod
    def named(cls, names: Mapping[int, str], ignore: Sequence[str] = (), **others: Any) -> "Classes":
        """From each stored value's class."""
        kept = {value: name for value, name in names.items() if name not in ignore}
        classes = tuple(dict.fromkeys(kept.values()))
        return cls(
            classes,
            {value: classes.index(name) for value, name in kept.items()},
            ignored=tuple(ignore),
            **others,
        )


def stated(ignore: str) -> list[str]:
    """The classes that `data.mask_ignore` names."""
    return [] if ignore in ("auto", "none") else [name.strip().lower() for name in ignore.split(",")]


def classes_of(findings: Sequence[Finding], ignore: str, source: str) -> Classes:
    """`ignore` is `data.mask_ignore`."""
    by_colour = _are_colours(findings)
    held = [found.colours if by_colour and found.colours else found.values for found in findings]
    each, values = [*map(set, held)], sorted({value for own in held for value in own} - {_NEGATIVE})
    solid = {
        x for own, found in zip(held, findings, strict=True) for x in itertools.compress(own, found.is_solid)
    }
    names, on_edges = {value: name_of(value) for value in values}, {*values} - solid - {0, 255}
    is_lossy = any(found.is_lossy for found in findings) and not {*values} <= {0, 255}
    is_black_and_white = solid.isdisjoint(_MIDDLE_GREYS) and 224 <= max(solid, default=0) <= values[-1] <= 255
    if is_black_and_white and (is_lossy or sum(value >= _MIDDLE_GREYS.start for value in on_edges) > 2):
        names = {value: "0" if value < 128 else "255" for value in values}
    elif is_lossy or len(values) > IGNORED + (ignore == "auto" and 255 in values):
        raise UserError(
            f"The masks of {source} are JPEG files, or have more than {IGNORED} values, so their classes"
            " cannot be told. Save them as PNG without smoothing."
        )
    elif ignore == "auto" and len(on_edges) >= max(len(solid), 3):
        raise UserError(
            f"The masks of {source} have {len(on_edges)} values that occur only in thin lines, such as"
            f" {name_of(min(on_edges))}. Save them without smoothing. If those are classes, set"
            " data.mask_ignore=none."
        )
    elif ignore == "auto" and 255 in values and _is_255_void(values, each, source):
        ignore = "255"
    checksum = zlib.crc32(np.array([found.checksum for found in findings], np.uint32).tobytes())
    return Classes.named(names, stated(ignore), by_colour=by_colour, checksum=checksum)


def _are_colours(findings: Sequence[Finding]) -> bool:
    """A palette's indices are the classes, unless a program that saved the files chose them."""
    pairs = {pair for found in findings for pair in zip(found.values, found.colours, strict=False)}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    plain = {value for found in findings if not found.colours for value in found.values}
    are_grey_levels = len(colours) == len(indices) and max(colours, default=0) < _COLOUR
    return len(pairs) > len(indices) or are_grey_levels or max(plain, default=0) >= _COLOUR


def _is_255_void(values: Sequence[int], each: Sequence[set[int]], source: str) -> bool:
    """255 is the object in a mask of 0 and 255, white among colours, and the ignored value among indices."""
    others = [value for value in values if value not in (0, 255)]
    if not others or others[-1] >= _COLOUR:
        return False
    if others == [1] and not any({1, 255} <= found for found in each):
        raise UserError(
            f"Some masks of {source} mark their object with 1, and others with 255. Save them all in one way."
            " If 255 means that a pixel is not labelled, set data.mask_ignore=255."
        )
    if others[-1] > 2 * len(others) + 32:
        raise UserError(
            f"The masks of {source} have the values {', '.join(map(str, values[:10]))}. If 255 is a class,"
            " set data.mask_ignore=none. If it means that a pixel is not labelled, set data.mask_ignore=255."
        )
    return True


def fit(mask: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """`images.fit` for class numbers, which are never blended."""
    return np.asarray(images.resize_and_crop(Image.fromarray(mask), preprocessing, Image.Resampling.NEAREST))


def as_png(mask: np.ndarray, classes: Sequence[str] = ()) -> bytes:
    """Class numbers as a file. With `classes`, it has the values or the colours that name them."""
    if classes:
        values = np.array([int(name[1:], 16) if name[0] == "#" else int(name) for name in classes])
        if any(name[0] == "#" for name in classes):
            values *= [1 if name[0] == "#" else 0x010101 for name in classes]
            mask = (values[:, None] >> [16, 8, 0]).astype(np.uint8)[mask]
        else:
            mask = values.astype(np.uint8 if values.max() < 256 else np.uint16)[mask]
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "PNG")
    return file.getvalue()
