"""Pixels of more than 8 bits: the one rule for which stored values are black and white."""

import dataclasses
import functools
import io
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vit_jax.errors import UserError

# Black and white. An empty range, like None, leaves each file to the usual range of its type.
PixelRange = tuple[float, ...]

_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_SLACK = 0.05  # Resizing can take floats a little outside [0, 1].
_BLANK_LEVELS = 24  # Of 255. Twelve bits that are read as sixteen span 16.
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Extremes(NamedTuple):
    """Of one image, or with an array in each field, of many."""

    least: Any
    low: Any  # Without dead pixels.
    tenth: Any  # A tenth of the pixels are darker.
    high: Any  # Without hot pixels.
    most: Any
    is_float: Any


def extremes(values: np.ndarray) -> Extremes:
    is_float, (height, width, channels) = values.dtype.kind == "f", np.atleast_3d(values).shape
    finite = values[np.isfinite(values)] if is_float else values
    ordered = np.sort(finite, axis=None) if finite.size else np.zeros(1)
    few = min(channels * ((height * width + 900) // 1000), (len(ordered) - 1) // 2)
    sound = int(np.searchsorted(ordered, 65535))  # A column or a corner may be saturated, or hold no data.
    hot = max(len(ordered) - sound, few) if sound > 0.9 * len(ordered) and ordered[-1] == 65535 else few
    if ordered[few] >= ordered[-1 - hot]:  # On a flat ground, they are the picture.
        few = hot = 0
    return Extremes._make([*map(float, ordered[[0, few, len(ordered) // 10, -1 - hot, -1]]), is_float])


def refuse_normalised(array: np.ndarray, name: str, key: str = "data.pixel_range") -> None:
    """For an array that has no stated range."""
    if array.dtype.kind == "f" and not -_SLACK <= array.min() <= array.max() < np.inf:
        raise UserError(
            f"{name} runs from {array.min():g} to {array.max():g}, so it may be normalised. Give pixels"
            " before any normalisation, which preprocess.mean and preprocess.std do later, or give"
            f" the values of black and white as {key}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Scale:
    """The range of some images: the stated one, or else the weights' own, or else the measured one."""

    seen: Extremes | None = None  # Of the images with more than 8 bits, or of a sample of them.
    are_arrays: bool = False  # Then their type says nothing: int64 may hold 8 bits.
    stated: PixelRange | None = None
    applied: PixelRange | None = None  # For good, by `data prepare`.
    settled: tuple[PixelRange | None] | None = None  # The choice, once it has been made.
    parts: tuple[Extremes, ...] = ()  # `seen`, by split.

    @classmethod
    def of(cls, *splits: Iterable[Iterable[float] | None] | np.ndarray, are_arrays: bool = False) -> "Scale":
        """From the `extremes` of each image of each split. An image of 8 bits has None, or NaNs."""
        tables = []
        for found in splits:
            rows = found if isinstance(found, np.ndarray) else [each for each in found if each]
            table = np.asarray(rows, np.float32).reshape(-1, len(Extremes._fields))
            tables.append(table[~np.isnan(table[:, 0])].astype(float))
        if not (tables := [table for table in tables if len(table)]):
            return cls(None, are_arrays)
        parts = tuple(Extremes(*table.T) for table in tables)
        return cls(Extremes(*np.concatenate(tables).T), are_arrays, parts=parts)

    @property
    def pixel_range(self) -> PixelRange | None:
        return self.settled[0] if self.settled else self.applied or self.stated or self.measured

    @functools.cached_property
    def measured(self) -> PixelRange | None:
        if not (seen := self.seen):
            return None
        floats = seen.is_float > 0
        if floats.any() and -_SLACK <= seen.low[floats].min() <= seen.high[floats].max() <= 1 + _SLACK:
            if floats.all():
                return 0.0, 1.0
            if not self.are_arrays and _covering(seen.low[~floats], seen.high[~floats]) == (0, 65535):
                return ()  # Integer and float files side by side, each as its type is usually filled.
        return _covering(seen.low, seen.high)

    @functools.cached_property
    def usual(self) -> PixelRange:
        """What the type of the values suggests, which an empty range stands for."""
        if not self.seen:
            return 0.0, 255.0
        return 0.0, _usual_white(self.seen.most.max(), self.are_arrays or self.seen.is_float.all())

    def keeping(self, pixel_range: PixelRange | None) -> "Scale":
        return dataclasses.replace(self, settled=(pixel_range,))

    def settle(self, own: PixelRange | None = None, key: str = "--config.data.pixel_range") -> "Scale":
        """Chooses the range for weights that have their `own`, and refuses one that spoils most images."""
        if self.settled:
            return self
        if self.applied:
            if (wanted := self.stated or own) and _text(wanted) != _text(self.applied):
                raise UserError(
                    f"This data was prepared with {_text(self.applied)} as black and white, but the"
                    f" range {'stated' if self.stated else 'of the weights'} is {_text(wanted)}. Prepare it"
                    f" again with --pixel_range={_text(wanted)} or use it as it is:"
                    f" {key}={_text(self.applied)}"
                )
            return self.keeping(self.applied)
        chosen = self.stated or (self.measured if own is None else own)
        trusted = [self.measured, self.usual if own == () else own]
        is_confirmed = self.stated and _text(self.stated) in [_text(each) for each in trusted if each]
        if self.seen and not is_confirmed and (chosen or self.measured):
            self._check(self.seen, chosen or self.usual, own is not None, key)
            self._check_splits(chosen or self.usual, key)
        return self.keeping(chosen)

    def _check(self, seen: Extremes, chosen: PixelRange, is_inherited: bool, key: str) -> None:
        clipped, blank = _spoilt(seen, chosen)
        black, white = chosen
        if not self.stated and black == 0 and white in _WHITES:
            clipped |= seen.high > 1.5 * white  # No window, but all of another instrument's scale.
        better = _covering(seen.low, seen.high)
        if clipped.mean() >= 0.5:
            harm = f"{clipped.sum():,} of {len(clipped):,} images lose much to clipping"
        elif blank.mean() > 0.5:
            harm = f"{blank.sum():,} of {len(blank):,} images are nearly blank"
            if white - black <= 4 * (better[1] - better[0]):  # It fits the set, if not most of its images.
                dim = _covering(seen.low[blank], seen.high[blank])
                if self.stated or is_inherited or np.logical_or(*_spoilt(seen, dim)).mean() >= 0.5:
                    return
                better = dim
        else:
            return
        whose = "stated" if self.stated else "weights'" if is_inherited else "measured"
        as_it_is = f"If that is how they should look, say so with {key}={_text(chosen)}" * (not self.stated)
        raise UserError(
            f"With the {whose} range, in which {black:g} is black and {white:g} white, {harm}. Give the range"
            f" of their instrument, or the one that fits them: {key}={_text(better)}\n{as_it_is}".strip()
        )

    def _check_splits(self, chosen: PixelRange, key: str) -> None:
        """One split may be spoilt whole, though most of the images are not."""
        shares = [np.logical_or(*_spoilt(part, chosen)).mean() for part in self.parts]
        if not self.stated and min(shares) < 0.25 and max(shares) > 0.75:
            own = self.parts[int(np.argmax(shares))]
            raise UserError(
                f"The range {_text(chosen)} blanks or clips one split, whose images fit "
                f"{_text(_covering(own.low, own.high))} instead. Save all the splits on one scale. If that is"
                f" how they should look, say so with {key}={_text(chosen)}"
            )

    def settle_alone(self, own: PixelRange | None, key: str) -> "Scale":
        """For images that are no data set. Measuring them would make each result depend on the others."""
        if own is None and not self.stated and self.measured and self.measured != self.usual:
            raise UserError(
                "These images have more than 8 bits, and the weights do not say which values are black and"
                " white. Give the range of their instrument, or the one that fits them:"
                f" {key}={_text(self.measured)}"
            )
        return self.settle(own, key)


def _covering(lows: np.ndarray, highs: np.ndarray) -> PixelRange:
    """A usual range if the images fill a quarter of it, and otherwise their own."""
    few = len(lows) // 8
    low, high = np.sort(lows)[few], np.sort(highs)[-1 - few]
    reach = 2.9 * (high - low) or np.inf  # A few images may not take two bits from all the others.
    low, high = lows[lows >= low - reach].min(), highs[highs <= high + reach].max()
    for white in _WHITES:
        if low >= 0 and high <= 1.01 * white and high - low > white / 4:
            return 0.0, float(white)
    low, high = map(float, _text((low, high)).split(","))  # So that it can be stated as it is printed.
    return low, high if high > low else low + max(1, abs(low))


def _spoilt(seen: Extremes, pixel_range: PixelRange) -> tuple[np.ndarray, np.ndarray]:
    """Which images lose nearly everything to clipping, and which to rounding."""
    black, white = pixel_range
    kept = np.clip(seen.most, black, white) - np.clip(seen.least, black, white)
    clipped = (seen.tenth > white + _SLACK * (white - black)) | (seen.most < black)
    clipped |= 128 * kept < seen.high - seen.low
    spread = np.clip(seen.high, black, white) - np.clip(seen.low, black, white)
    return clipped, (seen.most > seen.least) & (255 * spread < _BLANK_LEVELS * (white - black))


def _text(pixel_range: PixelRange) -> str:
    return ",".join(f"{value:.7g}" for value in pixel_range)


def _usual_white(highest: float, has_any_scale: bool) -> float:
    whites = (1, 255, 65535) if has_any_scale else (65535, 2**31)
    return float(next((white for white in whites if highest <= white * (1 + _SLACK)), highest))


def to_eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    is_float = values.dtype.kind == "f"
    black, white = pixel_range or (0, _usual_white(values[np.isfinite(values)].max(initial=0), is_float))
    scaled = np.nan_to_num((values.astype(np.float32) - np.float32(black)) * (255 / (white - black)))
    return np.clip(scaled + 0.5, 0, 255).astype(np.uint8)


def is_deep(image: Image.Image, *, colour: bool = True) -> bool:
    """Whether its samples have more than 8 bits. Colour shows this only until it is loaded."""
    wide_colour = colour and _WIDE_COLOUR.fullmatch(_raw_mode(image))
    return image.mode.startswith("I") or image.mode == "F" or bool(wide_colour)


def _raw_mode(image: Image.Image) -> str:
    arguments = tiles[0].args if (tiles := getattr(image, "tile", ())) else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def rereadable(image: Any) -> Any:
    """Loading 16-bit colour drops its low bytes for good, so that is done to a copy of the image."""
    if not _WIDE_COLOUR.fullmatch(_raw_mode(image)):
        return image
    image.fp.seek(0)
    return Image.open(io.BytesIO(image.fp.read()), formats=[image.format])


def stored_values(image: Image.Image) -> np.ndarray:
    """Loads a deep image, and returns its samples without their alpha."""
    if not (wide := _WIDE_COLOUR.fullmatch(_raw_mode(image))):
        return np.asarray(image)
    # Pillow keeps the high bytes of 16-bit colour. Told the opposite byte order, it keeps the low ones.
    opposite = wide[1] + ("L" if wide[2] == "B" else "B")  # N, the machine's own order, is L.
    twin = rereadable(image)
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
