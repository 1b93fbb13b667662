"""The parts that a page is made of. They hold plain text, which the template escapes."""

import base64
import dataclasses
import importlib.resources
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

import vit_jax
from vit_jax.analysis import spreadsheet


class Chart(NamedTuple):
    title: str
    image: str  # A data: address.
    legend: Sequence[tuple[str, str]] = ()  # Names and their colours.
    note: str = ""


class Cell(NamedTuple):
    text: str
    value: Any  # What the CSV gets.
    bar: float | None = None  # A share, drawn behind the text.
    colour: str | None = None  # A dot that matches a chart's.


class Table(NamedTuple):
    file_name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""

    @property
    def csv_address(self) -> str:
        text = spreadsheet.csv_text(self.header, ([cell.value for cell in row] for row in self.rows))
        # Without the byte-order mark Excel garbles names that are not ASCII.
        return data_address("text/csv", text.encode("utf-8-sig", "replace"))


class Matrix(NamedTuple):
    names: Sequence[str]
    counts: Sequence[Sequence[int]]  # [true, predicted]


class Picture(NamedTuple):
    image: str | None
    name: str
    label: str
    predicted: str
    remark: str = ""


@dataclasses.dataclass
class Section:
    title: str
    note: str = ""
    warnings: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    matrix: Matrix | None = None
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    are_pairs: bool = False  # Whether each picture is two side by side.
    settings: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # By group.

    def __bool__(self) -> bool:
        return any((self.warnings, self.charts, self.matrix, self.tables, self.pictures, self.settings))


class Page(NamedTuple):
    kind: str
    title: str
    subtitle: str
    headlines: Sequence[tuple[str, str]]  # A name and its value.
    sections: Sequence[Section]


def render(page: Page) -> bytes:
    files = importlib.resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files / "page.html").read_text("utf-8"))
    html = template.render(
        page=page,
        sections=[section for section in page.sections if section],
        css=(files / "page.css").read_text("utf-8"),
        version=vit_jax.__version__,
    )
    return html.encode("utf-8", "replace")  # A file's name need not be valid Unicode.


def data_address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if is_number(value) else str(value)


def cell(value: Any, colour: str | None = None) -> Cell:
    return Cell("–" if value is None else as_text(value), value, colour=colour)


def share(value: float | None, bar: bool = True) -> Cell:
    return cell(None) if value is None else Cell(f"{value:.2%}", value, value if bar else None)
