"""The paper's Figures 6 and 7, as PNG bytes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from vit_jax.analysis import style
from vit_jax.analysis.embeddings import Components
from vit_jax.analysis.tracing import Trace

_DPI = 110
_TILE = 2.1  # Inches along a photo's longer side.


@style.applied()
def rollout(trace: Trace) -> bytes:
    """Each photo beside a heat map of where the output's attention comes from."""
    assert trace.rollout is not None
    count, height, width, _ = trace.pixels.shape
    across = 2 if count == 4 else min(count, 3)
    down = -(-count // across)
    wide, high = (_TILE * side / max(height, width) for side in (width, height))
    pair, step = 2 * wide + 0.05, high + 0.6
    cell = max(pair, 2 * _TILE) + 0.25
    about = "Each patch's share of the output, from least (dark) to most (yellow)"
    figure = _titled(across * cell + 0.25, down * step + 0.75, "Attention rollout", about)
    for index, pixels in enumerate(trace.pixels):
        left, top = 0.25 + index % across * cell, 0.8 + index // across * step
        photo, shares = _as_rgb(pixels), trace.rollout[index]
        _picture(figure, left, top, wide, high, photo)
        _picture(figure, left + wide + 0.05, top, wide, high, _heat(photo, shares, trace.stride))
        name = style.shortened(os.path.basename(trace.names[index]), 30)
        caption = style.shortened(trace.captions[index], 48)
        _write(figure, left, top + high + 0.07, caption or name, size=10.5)
        _write(figure, left, top + high + 0.27, name if caption else "", size=8.5, color=style.MUTED)
        span = f"{shares.min():.2%} to {shares.max():.2%}"
        _write(figure, left + cell - 0.25, top + high + 0.27, span, size=8.5, color=style.MUTED, ha="right")
    return style.render(figure)


@style.applied()
def heads(trace: Trace, index: int) -> bytes:
    """One image's maps: a row for each layer, and a column for each head."""
    assert trace.heads is not None
    maps = trace.heads[index]
    depth, count, rows, columns = maps.shape
    cell = float(np.clip(7.5 / max(count, depth), 0.42, 1.3))
    wide, high = count * cell, depth * cell * min(rows / columns, 2)
    photo = _as_rgb(trace.pixels[index])
    photo_high = 1.7 * min(photo.shape[0] / photo.shape[1], 1.5)
    about = f"From {trace.query}; each map is scaled to its own largest weight"
    figure = _titled(max(wide + 3.3, 7), max(high, photo_high + 1) + 1.55, "Attention of single heads", about)
    _picture(figure, 0.25, 1.3, 1.7, photo_high, photo)
    name = style.shortened(os.path.basename(trace.names[index]), 22)
    _write(figure, 0.25, 1.37 + photo_high, name, size=8.5, color=style.MUTED)
    axes = _place(figure, 3.05, 1.3, wide, high)
    scaled = maps / np.maximum(maps.max(axis=(2, 3), keepdims=True), 1e-30)
    image = _mosaic(axes, scaled, trace.layers, cmap="magma", vmin=0, vmax=1)
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.set(xlabel="Head", ylabel="Layer")
    _colour_bar(image, _place(figure, 0.25, 1.75 + photo_high, 1.7, 0.1), "Weight / largest", (0, 0.5, 1))
    return style.render(figure)


@style.applied()
def distance(trace: Trace) -> bytes:
    """A dot for each head, as in Figure 7 (right)."""
    count = trace.distance.shape[1]
    height, width = trace.pixels.shape[1:3]
    images = f"{len(trace.names):,} image{'s' * (len(trace.names) > 1)}"
    about = f"A dot for each of {count} heads, averaged over {images} of {height} × {width} pixels"
    figure = _titled(7.4, 5.1, "Mean attention distance", about)
    axes = _place(figure, 0.85, 0.9, 6.3, 3.55)
    kinds = [name.partition(" ")[2] for name in trace.layers]
    numbers = np.array([int(name.partition(" ")[0]) for name in trace.layers], float)
    for order, kind in enumerate(dict.fromkeys(kinds)):
        chosen = np.array(kinds) == kind
        places, values = numbers[chosen] + (0.3 * order - 0.15 if kind else 0), trace.distance[chosen]
        colour, label = style.COLOURS[order], f"Along a {kind}" if kind else "Head"
        axes.scatter(
            np.repeat(places, count), values.ravel(), 26, colour, alpha=0.6, lw=0, label=label, clip_on=False
        )
        axes.plot(places, np.nanmean(values, axis=1), color=colour, lw=1.2, label=None if order else "Mean")
    axes.set(xlabel="Layer", ylabel="Pixels", xlim=(0.4, numbers[-1] + 0.6), ylim=(0, None))
    axes.set_xticks(np.arange(1, numbers[-1] + 1, 1 + int(numbers[-1]) // 25))
    axes.grid(axis="y")
    axes.legend(loc="best")
    return style.render(figure)


@style.applied()
def positions(similarity: np.ndarray, which: str) -> bytes:
    """A tile for each patch, as in Figure 7 (centre)."""
    rows, columns = similarity.shape[:2]
    side = float(np.clip(0.42 * max(rows, columns), 5, 14))
    wide, high = (side * count / max(rows, columns) for count in (columns, rows))
    about = f"Each tile compares one patch's {which} with those of all the patches"
    figure = _titled(max(wide + 2, 7), high + 1.55, "Position embedding similarity", about)
    axes = _place(figure, 0.8, 0.9, wide, high)
    image = _mosaic(axes, similarity, [str(row + 1) for row in range(rows)], cmap="viridis", vmin=-1, vmax=1)
    axes.set(xlabel="Input patch column", ylabel="Input patch row")
    _colour_bar(image, _place(figure, wide + 1, 0.9, 0.14, high), "Cosine similarity", (-1, 0, 1))
    return style.render(figure)


@style.applied()
def filters(components: Components, which: str) -> bytes:
    """Figure 7 (left). Grey is zero."""
    count, height, width, channels = components.filters.shape
    shown = "" if channels in (1, 3) else f" (the mean of {channels} channels)"
    about = f"The first {count}, {height} × {width} pixels each{shown}, with their shares of the variance"
    figure = _titled(7.4, -(-count // 7) * 1.2 + 1, f"Principal components of the {which}", about)
    for index, (component, share) in enumerate(zip(*components, strict=True)):
        left, top = 0.25 + index % 7, 0.85 + index // 7 * 1.2
        scaled = 127.5 + 127.5 * component / max(abs(component).max(), 1e-30)
        _picture(figure, left, top, 0.9, 0.9, _as_rgb(scaled))
        _write(figure, left, top + 0.95, f"{index + 1}: {share:.1%}", size=8, color=style.MUTED)
    return style.render(figure)


@style.applied()
def reconstructions(drawn: Mapping[str, np.ndarray]) -> bytes:
    """A row for each title, and a column for each image. Pixels run from 0 to 1."""
    count, height, width, _ = next(iter(drawn.values())).shape
    wide, high = (0.75 * _TILE * side / max(height, width) for side in (width, height))
    about = "The model did not see the grey patches"
    figure = _titled(count * (wide + 0.05) + 0.45, len(drawn) * (high + 0.35) + 0.9, "Reconstructions", about)
    for row, (title, pictures) in enumerate(drawn.items()):
        top = 0.85 + row * (high + 0.35)
        _write(figure, 0.25, top, style.shortened(title, 60), size=10.5)
        for column, pixels in enumerate(pictures):
            picture = _as_rgb(255 * np.nan_to_num(pixels, nan=0.5))
            _picture(figure, 0.25 + column * (wide + 0.05), top + 0.22, wide, high, picture)
    return style.render(figure)


def _as_rgb(pixels: np.ndarray) -> np.ndarray:
    colours = pixels if pixels.shape[-1] == 3 else pixels.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    return np.clip(colours / 255, 0, 1)


def _heat(photo: np.ndarray, shares: np.ndarray, stride: int) -> np.ndarray:
    """The residual connections leave a rollout nearly flat, so the colours span only its own range."""
    rows, columns = shares.shape
    scaled = (shares - shares.min()) / max(np.ptp(shares), 1e-4 * shares.max(), 1e-30)
    smooth = Image.fromarray(scaled.astype(np.float32)).resize(
        (columns * stride, rows * stride), Image.Resampling.BICUBIC
    )
    # Patches drop a ragged edge, which stays dark; a hybrid's stem pads it, and that part is cut off.
    level = np.clip(np.asarray(smooth.crop((0, 0, photo.shape[1], photo.shape[0]))), 0, 1)
    colours = matplotlib.colormaps["inferno"](level)[..., :3]
    return 0.7 * colours + 0.3 * photo.mean(axis=-1, keepdims=True)


def _mosaic(axes: Axes, tiles: np.ndarray, row_names: Sequence[str], cmap: str, **limits: Any) -> Any:
    """Draws [down, across, rows, columns] as one image, since hundreds of axes would take many seconds."""
    down, across, rows, columns = tiles.shape
    zoom = -(-12 // max(rows, columns))  # Keeps the gaps thin between small tiles.
    tiles = tiles.repeat(zoom, axis=2).repeat(zoom, axis=3)
    spaced = np.pad(tiles, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    sheet = spaced.swapaxes(1, 2).reshape(down * spaced.shape[2], -1)[:-1, :-1]
    colours = matplotlib.colormaps[cmap].with_extremes(bad="white")
    extent = (0.5, across + 0.5, down + 0.5, 0.5)
    image = axes.imshow(sheet, colours, extent=extent, aspect="auto", interpolation="nearest", **limits)
    axes.set_xticks(range(1, across + 1))
    axes.set_yticks(range(1, down + 1), row_names)
    axes.tick_params(length=0, labelsize=8.5)
    axes.spines[:].set_visible(False)
    return image


def _colour_bar(image: Any, axes: Axes, label: str, ticks: Sequence[float]) -> None:
    orientation = "horizontal" if axes.bbox.width > axes.bbox.height else "vertical"
    bar = axes.figure.colorbar(image, cax=axes, label=label, ticks=ticks, orientation=orientation)
    bar.ax.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8.5)


def _titled(width: float, height: float, title: str, subtitle: str) -> Figure:
    figure = Figure((max(width, 5.3), height), dpi=_DPI)
    _write(figure, 0.25, 0.2, title, size=13, weight="bold")
    _write(figure, 0.25, 0.48, subtitle, size=9.5, color=style.MUTED)
    return figure


def _picture(figure: Figure, left: float, top: float, wide: float, high: float, rgb: np.ndarray) -> None:
    axes = _place(figure, left, top, wide, high)
    axes.imshow(rgb, interpolation="nearest" if rgb.shape[1] < 64 else "antialiased")
    axes.set_axis_off()


def _write(figure: Figure, left: float, top: float, text: str, **font: Any) -> None:
    """Like `_place`, in inches from the top left corner."""
    width, height = figure.get_size_inches()
    figure.text(left / width, 1 - top / height, text, va="top", **font)


def _place(figure: Figure, left: float, top: float, wide: float, high: float) -> Axes:
    width, height = figure.get_size_inches()
    return figure.add_axes((left / width, 1 - (top + high) / height, wide / width, high / height))
