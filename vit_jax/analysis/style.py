"""The look that figures and reports' charts share. Nothing here touches pyplot or the user's settings."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

INK, MUTED = "#1c2330", "#778093"
COLOURS = (
    *("#2f6fde", "#e8710a", "#1a9c6b", "#d6336c", "#8250df", "#0e9fb5"),
    *("#b8930a", "#8c564b", "#e377c2", "#74a816"),
)
# Matplotlib's own font has no Chinese, Japanese or Korean; it takes those from any of these.
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")
_SETTINGS: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#77809366",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": MUTED,
    "grid.alpha": 0.18,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "vit-jax",
}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Wraps, or decorates, everything from making a figure to `render`."""
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"]
    with (
        matplotlib.style.context(["default", {**_SETTINGS, "font.family": fonts}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def render(figure: Figure, format: str = "png", **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format, metadata={"Date": None} if format == "svg" else None, **options)
    return buffer.getvalue()


def shortened(text: str, length: int) -> str:
    """One printable line."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= length else text[: length - 1] + "…"
