"""Turns a table's bytes into rows of cells, as spreadsheets, scripts and people save them."""

import codecs
import csv
import functools
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vit_jax import limits, storage
from vit_jax.data import images, listing, roles, zips
from vit_jax.errors import UserError

Row = tuple[int, Sequence[str]]  # Its line, and its cells.

DELIMITED = (".csv", ".tsv", ".txt", ".lst")
_NOISE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\u200b\ufeff]")  # Invisible, but it would make a new class.
_LEADING_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, images.EXTENSIONS))}))(?:\s+(.*))?", re.I)
_NUMBER = re.compile(r"-?[\d.]+")
_ROW_BYTES = 500  # The least that a row takes on its way to being an example.
_SAMPLE = 50_000  # Characters that decide how the table is laid out.


class NamesNoImages(UserError):
    """The file is no list of images at all, as a README or a list of classes is not."""


class Parsing(NamedTuple):
    """One way to read a table."""

    head: list[Sequence[str]]  # Its first rows.
    rows: Callable[[], Iterable[Row]]
    lists: Sequence[str] = ()  # The titles of the columns whose cells are JSON lists of labels.
    usual: str = ""  # The one of them that gives the labels by default.

    @classmethod
    def of(cls, rows: list[Row]) -> "Parsing":
        return cls(_head(rows), lambda: rows)


def _head(rows: Iterable[Row]) -> list[Sequence[str]]:
    stripped = ([cell.strip() for cell in cells] for _, cells in rows)
    return list(itertools.islice(filter(any, stripped), 200))


def read_bytes(name: str) -> bytes:
    limits.check_file(name, copies=3)  # As bytes, as text and as cells.
    try:
        return storage.as_path(name).read_bytes()
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or error}.") from None


def read_text(name: str, encoding: str | None) -> tuple[str, bool]:
    """The text, and whether it was taken to be Windows-1252 for want of anything better."""
    from bs4.dammit import UnicodeDammit

    try:
        tried = ["utf-8", codecs.lookup(encoding or "windows-1252").name]
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding, such as cp1251 or gbk.") from None
    decoded = UnicodeDammit(read_bytes(name) or b" ", user_encodings=tried)
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf"
    if any(mark in text for mark in "\x1b\0\x1a\u200b\ufeff"):  # Far quicker than the pattern.
        text = _NOISE.sub("", text)
    used = "unknown" if decoded.contains_replacement_characters else used
    if encoding and not used.startswith(("utf", tried[1])):
        raise UserError(f"{name} is not in data.encoding={encoding}. Correct that, or save it as UTF-8.")
    if not name.lower().endswith((".json", ".xml")):
        lines = text.count("\n")
        limits.check_memory(f"Reading the {lines:,} lines of {name}", _ROW_BYTES * lines, "Split it.")
    return text, not (encoding or used.startswith("utf"))


def delimited(name: str, text: str) -> list[Parsing]:
    """With each of the usual delimiters, and last with spaces."""
    parsers: list[Callable[[str], Iterator[Row]]]
    parsers = [*(functools.partial(_csv_rows, name, mark) for mark in ",;\t|"), _spaced_rows]
    return [Parsing(_head(parse(text[:_SAMPLE])), functools.partial(parse, text)) for parse in parsers]


def _csv_rows(name: str, delimiter: str, text: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{name}, line {reader.line_num}: {error}. Is a quotation mark unclosed?") from None


def _spaced_rows(text: str) -> Iterator[Row]:
    """Paths and class names may hold spaces too, so what follows a path is one cell unless it is columns."""
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line := line.strip():
            leading = _LEADING_PATH.fullmatch(line)
            cells = [leading[1], *leading[2].split()] if leading and leading[2] else line.split()
            rows.append((number, [line] if line.startswith("#") else cells))
    body = [cells for _, cells in rows if listing.is_image(cells[0])]
    body = body or [cells for _, cells in rows[1:] or rows if not cells[0].startswith("#")]
    columns = list(zip(*body, strict=True)) if len(set(map(len, body))) == 1 else []
    is_columns = any(
        all(_NUMBER.fullmatch(x) or listing.is_image(x) or x.lower() in roles.EXACT for x in cells)
        for cells in columns[1:]
    )
    for number, cells in rows:
        if not is_columns and len(cells) > 2:
            cells = [cells[0], " ".join(cells[1:])]
        elif is_columns and 1 < len(cells) == len(body[0]) - 1 and listing.is_image(body[0][0]):
            cells = ["image", *cells]  # A header with no title above the paths, as CelebA's.
        yield number, cells


def json_values(name: str, text: str) -> dict[int, Any]:
    """By line in JSON Lines, by place in one list, and otherwise the one value."""
    is_one_value = name.lower().endswith(".json") or re.match(r"\s*\[\s*\{", text)
    whole = bool(is_one_value) and not re.match(r"\s*\{.*\}[^\S\n]*\n\s*\{", text)
    values = {}
    for number, line in enumerate([text] if whole else io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                values[number] = limits.parse_json(name, line)
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{name}{'' if whole else f', line {number},'} is not JSON: {error}.") from None
    return dict(enumerate(values[1], 1)) if whole and isinstance(values.get(1), list) else values


def records(name: str, by_line: Iterable[tuple[int, Mapping[str, Any]]]) -> Parsing:
    """Objects as rows. Their keys make the header."""
    by_line = list(by_line)
    titles = list(dict.fromkeys(key for _, record in by_line for key in record))
    check_width(name, len(titles), len(by_line), sum(len(record) for _, record in by_line))
    rows = [(number, [_cell(record.get(title)) for title in titles]) for number, record in by_line]
    return Parsing.of([(0, [*map(_cell, titles)]), *rows])


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return _NOISE.sub("", value)
    if isinstance(value, list):
        value = [_cell(item) if isinstance(item, str) else item for item in value]
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def check_width(name: str, width: int, rows: int, cells: int) -> None:
    """Every column is read for every row, so a few very long rows cost as much as if all were."""
    if width * rows > 10**6:
        limits.RAGGEDNESS.check(name, width * rows // max(cells, 1), "Give its rows the same columns.")


def worksheets(name: str) -> dict[str, Parsing]:
    import openpyxl

    file = io.BytesIO(read_bytes(name))
    try:
        zips.check_memory(name, zipfile.ZipFile(file).infolist(), "Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # They are about styles, which are not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: Parsing.of(list(_worksheet_rows(sheet))) for sheet in book.worksheets}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many types on damaged files.
        raise UserError(f"{name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None


def _worksheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state too few rows, and others a million empty ones.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if values:
            whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in values)
            yield number, [_cell(None if value is None else str(value)) for value in whole]
