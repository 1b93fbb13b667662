"""Charts as SVG images. Legends are left to the page, so that names in them are text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from vit_jax.analysis import caveats, style
from vit_jax.analysis.reports.page import Chart, data_address, is_number
from vit_jax.measures import MEASURES

_MOST_POINTS = 1200
_SHARES = ("accuracy", "top5", "knn", "fewshot", "input_wait", "utilisation", "prototype_use")
SCORE_TITLES = {name: measure.title for name, measure in MEASURES.items()}


class Series(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    error: Sequence[float] = ()
    labels: Sequence[str] = ()  # Written beside the points.


def is_share(metric: str) -> bool:
    name = metric.rpartition("/")[2]
    return MEASURES[name].is_share if name in MEASURES else name.startswith(_SHARES)


def title_of(measure: str) -> str:
    """To begin a line with."""
    title = SCORE_TITLES.get(measure, measure)
    return title if title == "mAP" else title[:1].upper() + title[1:]


def series_of(rows: Sequence[Mapping[str, Any]], key: str, name: str, colour: str) -> Series:
    kept = [row for row in rows if is_number(row.get(key))]
    return Series(name, [row["step"] for row in kept], [row[key] for row in kept], colour)


def thinned(x: np.ndarray, y: np.ndarray, most: int = _MOST_POINTS) -> tuple[np.ndarray, np.ndarray]:
    """Keeps each stretch's lowest and highest point, so that a spike of one step still shows."""
    if len(x) <= most:
        return x, y
    kept = {0, len(x) - 1}
    for stretch in np.array_split(np.arange(len(x)), most // 2 - 1):
        kept |= {stretch[y[stretch].argmin()], stretch[y[stretch].argmax()]}
    return x[sorted(kept)], y[sorted(kept)]


@style.applied()
def curves(
    title: str,
    series: Sequence[Series],
    *,
    percent: bool = False,
    scale: str = "free",
    marks: Sequence[int] = (),
    note: str = "",
) -> list[Chart]:
    """Against the step; no chart if there is nothing to draw. `scale` is "free", "from_zero" or "log"."""
    series = [line for line in series if len(line.x)]
    if not series:
        return []
    figure, axes = _axes("Step", percent)
    for order, line in enumerate(series):
        x, y = thinned(np.asarray(line.x), np.asarray(line.y))
        width, marker = (0.8 if len(x) > 400 else 1.6), ("o" if len(x) <= 25 else None)
        axes.plot(x, y, color=line.colour, lw=width, marker=marker, ms=3.5, zorder=3 - order / len(series))
    for step in marks:
        axes.axvline(step, color=style.COLOURS[3], lw=0.9, ls=":", zorder=1)
    if scale == "log" and max(max(line.y) for line in series) > 0:
        axes.set_yscale("log", nonpositive="mask")
        _plain_log_ticks(axes.yaxis)
    elif scale == "from_zero":
        axes.set_ylim(0, 1.08 * max(max(line.y) for line in series) or 1)
    if percent and axes.get_ylim()[1] > 1.01:
        axes.set_ylim(min(axes.get_ylim()[0], 0.95), 1.005)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_short))
    return [Chart(title, _svg(figure), _legend(series), note)]


@style.applied()
def points(
    title: str, series: Sequence[Series], x_label: str, *, percent: bool, joined: bool, note: str
) -> Chart:
    """Final scores against something that differs between trials, on a log axis if it spans enough."""
    figure, axes = _axes(x_label, percent)
    for line, marker in zip(series, "osD^vP" * len(series), strict=False):
        look: dict[str, Any] = {"color": line.colour, "marker": marker, "ms": 5.5, "lw": 1.3, "elinewidth": 1}
        error = line.error if any(line.error) else None
        axes.errorbar(line.x, line.y, error, ls="-" if joined else "", **look)
        for x, y, label in zip(line.x, line.y, line.labels, strict=False):
            text = style.shortened(label, 16)
            axes.annotate(
                text, (x, y), (0, 6), textcoords="offset points", ha="center", size=8, color=style.MUTED
            )
    every = sorted({x for line in series for x in line.x})
    if every[0] > 0 and every[-1] / every[0] >= 4:
        axes.set_xscale("log")
        _plain_log_ticks(axes.xaxis)
    else:
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(_short))
    if joined and len(every) <= 6:
        axes.set_xticks(every)
    axes.margins(0.12)
    return Chart(title, _svg(figure), _legend(series), note)


@style.applied()
def large_confusion(cells: Sequence[Sequence[int]], classes: int) -> Chart:
    """A matrix too large to name its rows. Beyond 250 classes, neighbours share a cell."""
    group = math.ceil(classes / 250)
    true, predicted, counts = np.asarray(cells).T
    matrix = np.zeros((math.ceil(classes / group),) * 2)
    np.add.at(matrix, (true // group, predicted // group), counts)
    matrix /= np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    # From faint to solid, which reads the same on a light page and a dark one.
    ramp = LinearSegmentedColormap.from_list("", [f"{style.COLOURS[0]}30", f"{style.COLOURS[0]}ff"])
    figure = Figure((5.4, 4.5), layout="constrained")
    axes, edge = figure.add_subplot(xlabel="Predicted class", ylabel="True class"), len(matrix) * group - 0.5
    image = axes.imshow(
        matrix, ramp, "log", vmin=0.005, vmax=1, extent=(-0.5, edge, edge, -0.5), interpolation="none"
    )
    bar = figure.colorbar(image, shrink=0.8, ticks=(0.01, 0.1, 1), format=ticker.PercentFormatter(1, 0))
    bar.ax.spines[:].set_visible(False)
    note = "Shares of each true class" + (f", with {group} classes to a cell." if group > 1 else ".")
    return Chart("Confusion matrix", _svg(figure), note=note)


@style.applied()
def reliability(bins: Sequence[Mapping[str, Any]]) -> Chart:
    """How often the likeliest class is right, against its probability, with 95% intervals."""
    figure, axes = _axes("Probability of the likeliest class", percent=True)
    stated, right = (np.array([each[key] for each in bins]) for key in ("probability", "accuracy"))
    ends = np.array([caveats.wilson_interval(each["accuracy"], each["count"]) for each in bins])
    axes.plot((0, 1), (0, 1), color=style.MUTED, lw=0.9, ls=":")
    axes.errorbar(stated, right, abs(ends.T - right), color=style.COLOURS[0], marker="o", ms=4.5, lw=1.3)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.03))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_percent))
    gap = np.average(abs(stated - right), weights=[each["count"] for each in bins])
    note = f"Points below the line are too confident. The mean gap is {100 * gap:.1f} points."
    return Chart("Accuracy against probability", _svg(figure), note=note)


@style.applied()
def against_truth(title: str, true: Sequence[float], predicted: Sequence[float]) -> Chart:
    figure, axes = _axes("True value", percent=False)
    axes.scatter(true, predicted, 10, style.COLOURS[0], alpha=0.6, lw=0)
    axes.axline((true[0], true[0]), slope=1, color=style.MUTED, lw=0.9, ls=":")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_short))
    return Chart(title, _svg(figure), note="Predicted against true values. A point on the line is exact.")


def _axes(x_label: str, percent: bool) -> tuple[Figure, Axes]:
    figure = Figure((5.4, 3))
    axes = figure.add_axes((0.13, 0.16, 0.84, 0.81), xlabel=style.shortened(x_label, 50))
    axes.grid()
    axes.spines["left"].set_visible(False)
    axes.tick_params(which="both", length=0, pad=5, labelsize=9)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(_percent if percent else _short))
    return figure, axes


def _plain_log_ticks(axis: Any) -> None:
    low, high = axis.get_view_interval()
    if high / low < 4:
        axis.set_major_locator(ticker.MaxNLocator(5))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(_short))
    axis.set_minor_locator(ticker.NullLocator())


def _percent(value: float, _: Any) -> str:
    return f"{round(100 * value, 6):g}%"


def _short(value: float, _: Any) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}".replace("e-0", "e-")


def _legend(series: Sequence[Series]) -> list[tuple[str, str]]:
    return list(dict.fromkeys((line.name, line.colour) for line in series if line.name))


def _svg(figure: Figure) -> str:
    return data_address("image/svg+xml", style.render(figure, "svg", transparent=True))
