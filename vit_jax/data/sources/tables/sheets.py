"""Finds a table's header, its body and the column that names its images."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources.table import Column
from vit_jax.data.sources.tables import described, formats
from vit_jax.data.sources.tables.formats import NamesNoImages, Parsing, Row
from vit_jax.data.sources.tables.locating import Finder
from vit_jax.errors import UserError, unknown

SUFFIXES = (*formats.DELIMITED, ".jsonl", ".ndjson", ".json", ".xml", ".xlsx")
LABEL_TITLE = re.compile(r"(label|class|category|categorie|tag|target)(s|es)?[ _-]?(name|names|\d+)?")

_IMAGE_WORDS = {"image", "img", "file", "filename", "filepath", "fname", "path", "photo", "picture", "id"}
_NOT_IMAGE_WORDS = {"mask", "seg", "segmentation", "label", "class", "thumb", "thumbnail", "depth"}
_CHUNK = 256

Head = Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    name: str
    lines: np.ndarray
    columns: list[Column[str]]
    header: Sequence[str] = ()
    path: int = 0  # The column that names the images.
    lists: Sequence[str] = ()  # The titles of the columns whose cells are JSON lists of labels.
    usual: str = ""  # The one of them that gives the labels by default.
    notes: tuple[str, ...] = ()
    is_guessed: bool = False  # Whether its encoding is.

    def __len__(self) -> int:
        return len(self.lines)

    def title(self, column: int) -> str:
        """A column with no title goes by its number, from 1."""
        return _cell(self.header, column) or str(column + 1)

    def find(self, given: str) -> int | None:
        return self._first_with_title.get(given.strip(), self._first_with_title.get(given.strip().casefold()))

    @functools.cached_property
    def _first_with_title(self) -> dict[str, int]:
        exact = {self.title(column): column for column in reversed(range(len(self.columns)))}
        return {title.casefold(): column for title, column in exact.items()} | exact

    def column(self, key: str, given: str) -> int:
        if (found := self.find(given)) is None:
            raise unknown(f"data.{key} for {self.name}", given, map(self.title, range(len(self.columns))))
        return found

    def take(self, rows: np.ndarray | slice) -> "Sheet":
        columns = [column.take(rows) for column in self.columns]
        return dataclasses.replace(self, lines=self.lines[rows], columns=columns)

    def row(self, row: int) -> list[str]:
        return [column[row] for column in self.columns]


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def parsings(spec: Section, name: str, finder: Finder) -> tuple[dict[str, list[Parsing]], bool]:
    """The ways to read each of a file's tables, by worksheet, and whether its encoding is a guess."""
    if name.lower().endswith(".xlsx"):
        return {title: [parsing] for title, parsing in formats.worksheets(name).items()}, False
    if name.lower().endswith(".xml"):
        return {"": [described.from_xml(name)]}, False
    text, is_guessed = formats.read_text(name, spec.encoding)
    if name.lower().endswith(formats.DELIMITED):
        ways = formats.delimited(name, text)
    else:
        ways = [described.from_json(name, formats.json_values(name, text), finder, spec.label_key)]
    return {"": [described.unflattened(name, way, finder) for way in ways]}, is_guessed


def whole(name: str, rows: Iterable[Row]) -> Sheet:
    """Every row that is not blank. Only a part of them is held as Python's lists at a time."""
    lines: list[int] = []
    places: list[dict[str, int]] = []
    codes: list[list[int]] = []
    filled, remaining = 0, iter(rows)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        numbers, cells = zip(*chunk, strict=True)
        width, filled = max(len(places), *map(len, cells)), filled + sum(map(len, cells))
        formats.check_width(name, width, len(lines) + len(chunk), filled)
        for _ in range(len(places), width):
            places.append({"": 0})
            codes.append([0] * len(lines))
        by_column = itertools.zip_longest(*cells, [""] * width, fillvalue="")  # With one row of full width.
        for known, parts, column in zip(places, codes, by_column, strict=True):
            parts += [known.setdefault(cell, len(known)) for cell in column[:-1]]
        lines += numbers
    columns = [
        Column(list(known), np.array(parts, np.int32)).map(str.strip)
        for known, parts in zip(places, codes, strict=True)
    ]
    return Sheet(name, np.array(lines), columns).take(np.flatnonzero(_any_filled(columns, len(lines))))


def _any_filled(columns: Sequence[Column[str]], count: int) -> np.ndarray:
    filled = np.zeros(count, bool)
    for column in columns:
        filled |= column.codes != (column.values.index("") if "" in column.values else -1)
    return filled


def of_images(name: str, ways: Sequence[Parsing], finder: Finder, image_key: str | None) -> Sheet:
    # The right delimiter is the one that sets the images' names apart, which a sniffer often misses.
    for names_image in (listing.is_image, finder.knows):
        way = max(ways, key=lambda way: _separation(way.head, names_image))
        if _separation(way.head, names_image)[1]:
            break
    else:
        raise NamesNoImages(
            f"{name} names no images. Each row needs an image's path or id, and its label, as in "
            "cats/001.jpg,cat. If the images are in another folder, name it with data.image_dir."
        )
    if way is ways[-1] and any(finder.is_path(cells[0]) for cells in ways[0].head[:3]):
        way = ways[0]  # The spaces are in the paths.
    path = _path_column(name, way.head, names_image, finder, image_key)
    has_ids = not any(listing.is_image(_cell(cells, path)) for cells in way.head)

    def is_named(cell: str) -> bool:
        return finder.knows(cell) if has_ids else listing.is_image(cell) or finder.is_bare_path(cell)

    header, start = _header(way.head, path, is_named)
    sheet = whole(name, way.rows()).take(slice(start, None))
    sheet = dataclasses.replace(sheet, header=header, path=path, lists=way.lists, usual=way.usual)
    if not len(sheet := _body(sheet, is_named, has_ids)):
        raise NamesNoImages(f"{name} names no images.")
    return sheet


def _separation(rows: Head, names_image: Callable[[str], bool]) -> tuple[int, int]:
    naming = [cells for cells in rows if any(map(names_image, cells))]
    return sum(len(cells) > 1 for cells in naming), len(naming)


def _is_image_title(title: str) -> bool:
    found = {word.removesuffix("s") for word in roles.words(title)} | set(roles.words(title))
    return bool(found & _IMAGE_WORDS) and not found & _NOT_IMAGE_WORDS


def _path_column(
    name: str, rows: Head, names_image: Callable[[str], bool], finder: Finder, key: str | None
) -> int:
    named = collections.defaultdict(set)
    for cells in rows:
        for column, cell in enumerate(cells):
            if names_image(cell):
                named[column].add(cell)
    first = next(index for index, cells in enumerate(rows) if any(map(names_image, cells)))
    header = rows[first - 1] if first else ()
    above = Sheet(name, np.empty(0), [Column.filled("", 0)] * len(rows[first]), header)
    if key:
        return above.column("image_key", key)
    most = max(map(len, named.values()))
    rivals = [column for column, cells in named.items() if 2 * len(cells) > most]
    for is_better in (
        lambda column: _is_image_title(above.title(column)),
        lambda column: finder.is_path(min(named[column])),
        lambda column: len(named[column]) == most,
    ):
        rivals = list(filter(is_better, rivals)) or rivals if len(rivals) > 1 else rivals
    if len({tuple(listing.stem(_cell(cells, column)) for cells in rows[first:]) for column in rivals}) > 1:
        raise UserError(
            f"{name} has several columns that could name the images: "
            f"{', '.join(repr(above.title(column)) for column in rivals)}. Choose with data.image_key."
        )
    return rivals[0]


def _header(rows: Head, path: int, is_named: Callable[[str], bool]) -> tuple[Sequence[str], int]:
    """The header if there is one, and where the rows below it begin."""
    first = next((index for index, cells in enumerate(rows) if is_named(_cell(cells, path))), 1)
    # Above the header there may be a title, and below it a line of units or a comment.
    widest = max((sum(map(bool, cells)) for cells in rows[first : first + 100]), default=0)
    above = [at for at in range(first) if sum(map(bool, rows[at])) >= min(2, widest)]
    labelled = [at for at in above if any(LABEL_TITLE.fullmatch(cell.casefold()) for cell in rows[at])]
    titled = [at for at in above if _is_image_title(x := _cell(rows[at], path)) and not re.search(r"\d", x)]
    return (rows[at := (labelled or titled or above)[-1]], at + 1) if above else ((), first)


def _body(sheet: Sheet, is_named: Callable[[str], bool], has_ids: bool) -> Sheet:
    """Without remarks, repeated headers and footnotes. `has_ids` if images are named without extensions."""
    for column in sheet.columns:
        for cell in (cell for cell in column.values if "\n" in cell):  # It may have swallowed later rows.
            if any(map(is_named, re.split(r"[,;\t|\n]", cell.partition("\n")[2]))):
                line = sheet.lines[column.where(cell.__eq__).argmax()]
                raise UserError(f"{sheet.name}, before line {line}: a quotation mark is not closed.")
    paths, title = sheet.columns[sheet.path], _cell(sheet.header, sheet.path)
    is_lone = ~_any_filled(sheet.columns[1:], len(sheet))
    if has_ids:
        kept = paths.where(lambda cell: cell and cell != title) & ~(is_lone & (len(sheet.columns) > 1))
    else:
        kept = paths.where(listing.is_image)
    remark = "#" if has_ids else "# "
    kept &= ~sheet.columns[0].where(lambda cell: cell.startswith(remark))
    footnotes = []
    for row in np.flatnonzero(~kept).tolist():
        cells = sheet.row(row)
        if cells[0].startswith("#") or (sheet.header and cells[: len(sheet.header)] == sheet.header):
            continue
        if is_named(paths[row]):
            kept[row] = True
        elif is_lone[row] and not listing.is_image(cells[0]):
            footnotes.append(f"Line {sheet.lines[row]} of {sheet.name} names no image: {cells[0][:60]!r}.")
        else:
            raise UserError(
                f"{sheet.name}, line {sheet.lines[row]}: {paths[row]!r} is not the path of an image. Correct "
                "or remove the row."
            )
    return sheet if kept.all() else dataclasses.replace(sheet.take(kept), notes=tuple(footnotes[:3]))
