"""Pixels of more than 8 bits: which stored values are black and white, and whether anything is left."""

import io
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

logger = logging.getLogger(__name__)

# Black and white. An empty range, like None, leaves each file to the usual range of its type.
PixelRange = tuple[float, ...]

_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_BLANK_LEVELS = 24  # Of 255. Twelve bits that are read as sixteen span 16.
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Extremes(NamedTuple):
    low: float
    high: float
    is_float: bool


def extremes(values: np.ndarray) -> Extremes:
    is_float = values.dtype.kind == "f"
    finite = values[np.isfinite(values)] if is_float else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return Extremes(low, high, is_float)


def common_range(found: Iterable[Extremes]) -> PixelRange | None:
    """One range for a data set: a usual one if its values fill a quarter of it, and otherwise their own."""

    def covering(some: list[Extremes]) -> PixelRange:
        low, high = min(each.low for each in some), max(each.high for each in some)
        usual = [white for white in _WHITES if low >= 0 and high <= 1.01 * white and high - low > white / 4]
        return (0.0, float(usual[0])) if usual else (low, high if high > low else low + 1)

    if not (every := list(found)):
        return None
    by_type = [[each for each in every if each.is_float == is_float] for is_float in (False, True)]
    if all(by_type) and [*map(covering, by_type)] == [(0, 65535), (0, 1)]:
        return ()  # Integer and float files side by side, each as its type is usually filled.
    return covering(every)


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    black, white = pixel_range or (0, _usual_white(values))
    scaled = np.nan_to_num((values.astype(np.float32) - np.float32(black)) * (255 / (white - black)))
    return np.clip(scaled + 0.5, 0, 255).astype(np.uint8)


def _usual_white(values: np.ndarray) -> float:
    whites = (1, 255, 65535) if values.dtype.kind == "f" else (65535, 2**31)
    highest = extremes(values).high
    return next((white for white in whites if highest <= white * 1.01), highest)


def is_deep(image: Image.Image, *, colour: bool = True) -> bool:
    """Whether its samples have more than 8 bits. Colour shows this only until it is loaded."""
    wide_colour = colour and _WIDE_COLOUR.fullmatch(_raw_mode(image))
    return image.mode.startswith("I") or image.mode == "F" or bool(wide_colour)


def _raw_mode(image: Image.Image) -> str:
    arguments = tiles[0].args if (tiles := getattr(image, "tile", ())) else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def stored_values(image: Any) -> np.ndarray:
    """Loads a deep image, and returns its samples without their alpha."""
    if not (wide := _WIDE_COLOUR.fullmatch(_raw_mode(image))):
        return np.asarray(image)
    # Pillow keeps the high bytes of 16-bit colour. Told the opposite byte order, it keeps the low ones.
    opposite = wide[1] + ("L" if wide[2] == "B" else "B")  # N, the machine's own order, is L.
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()), formats=[image.format])
    twin.tile = [
        tile._replace(args=(opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite)
        for tile in twin.tile
    ]
    return (np.asarray(image, np.uint16) << 8 | np.asarray(twin))[..., :3]


def is_blank(pixels: np.ndarray) -> bool:
    """Whether uint8 [H, W, C] is nearly one flat colour, but for a few pixels."""
    step = max(1, min(pixels.shape[:2]) // 64)
    ordered = np.sort(pixels[::step, ::step].reshape(-1, pixels.shape[2]), axis=0)
    few = len(ordered) // 500
    return bool((ordered[-1 - few] - ordered[few]).max() < _BLANK_LEVELS)


def blank_warning(blank: int, total: int, pixel_range: PixelRange | None) -> str | None:
    if 4 * blank <= total:
        return None
    scale = f", with {pixel_range[0]:g} as black and {pixel_range[1]:g} as white" if pixel_range else ""
    return (
        f"{blank:,} of {total:,} images that were looked at are nearly blank{scale}. If they have more than "
        "8 bits, give the values of black and white as data.pixel_range, such as 0,4095 (the flag "
        "is --pixel_range). Images of 8 bits must use the scale from 0 to 255."
    )


def warn_if_blank(pictures: Sequence[np.ndarray] | np.ndarray, pixel_range: PixelRange | None) -> None:
    """Looks at the first images of a uint8 batch."""
    sample = pictures[:32]
    if message := blank_warning(sum(map(is_blank, sample)), len(sample), pixel_range):
        logger.warning(message)
