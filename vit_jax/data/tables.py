"""A CSV file of paths and labels, as spreadsheets and people save it."""

import codecs
import collections
import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vit_jax import storage
from vit_jax.data import files, listing, threads
from vit_jax.data.specs import SourceSpec
from vit_jax.data.splits import ROLE_NAMES, NoLabels, Source
from vit_jax.errors import UserError, unknown

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_LABEL_HEADER = re.compile(r"(label|class|category|categorie|tag|target)(s|es)?[ _-]?(name|names|\d+)?")
_NUMBER_HEADER = re.compile(r"(label|class|category)[ _-]?(id|idx|index|number)")
_NOISE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\u200b\ufeff]")  # Invisible, but it would make a new class.
_PLURAL_HEADERS = ("labels", "classes", "categories", "tags")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_ROLES = {alias: role for role, aliases in ROLE_NAMES.items() for alias in aliases}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Columns(NamedTuple):
    path: int
    labels: list[int]
    split: int | None


def open_table(spec: SourceSpec, *, need_labels: bool, verify: bool) -> Source:
    """Paths are relative to the file's folder, or absolute."""
    location = storage.as_path(spec.source)
    root = str(location.parent)
    header, rows, path_column = _read(spec.source, _decode(spec.source, location.read_bytes()))
    columns = _columns(spec, header, rows, path_column)
    if need_labels and not columns.labels:
        raise NoLabels(f"{spec.source} has no labels. Add a column of them.")
    titles = [header.cell(column).casefold() for column in columns.labels] if header else []
    # ImageNet's class names have commas in them, so commas separate labels only where lists are announced.
    lists = spec.multi_label or any(title in _PLURAL_HEADERS for title in titles)
    listed = _gather(spec, rows, columns, "[;|,]" if lists else "[;|]", need_labels)
    paths = sorted(listed, key=files.composed)
    found = threads.map_ahead(
        lambda path: _locate(root, path), paths, remote=storage.is_remote(root), chunk=64
    )
    entries = [files.Entry(file, *listed[path]) for path, file in zip(paths, found, strict=True)]
    return files.file_source(spec, root, entries, [], verify=verify)


def _decode(name: str, data: bytes) -> str:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        logger.warning("%s is not UTF-8, so reading it as Windows-1252. Check its class names.", name)
        return data.decode("cp1252", errors="replace")


def _rows(name: str, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [_NOISE.sub("", cell).strip() for cell in cells]
            if any(cells):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"{name}, line {reader.line_num}: {error}. Is a quotation mark unclosed?") from None


def _read(name: str, text: str) -> tuple[Row | None, list[Row], int]:
    """The header if there is one, the rows from the first image on, and the column of paths."""

    def paths_in(rows: Sequence[Row]) -> collections.Counter[int]:
        return collections.Counter(
            column for row in rows for column, cell in enumerate(row.cells) if listing.is_image(cell)
        )

    def score(delimiter: str) -> tuple[int, int]:
        """The delimiter is the one that sets the paths apart, which a sniffer of statistics often misses."""
        rows = [row for row in _rows(name, text[:50_000], delimiter) if paths_in([row])]
        return sum(len(row.cells) > 1 for row in rows), len(rows)

    rows = list(_rows(name, text, max(_DELIMITERS, key=score)))
    if not (counts := paths_in(rows)):
        raise UserError(
            f"{name} names no images. Each row needs an image's path, with its extension, and its label, as "
            "in: cats/001.jpg,cat"
        )
    path_column = counts.most_common(1)[0][0]
    first = next(index for index, row in enumerate(rows) if listing.is_image(row.cell(path_column)))
    # Above the header there may be a title, and below it a line of units or a comment.
    widest = max(sum(map(bool, row.cells)) for row in rows[first : first + 100])
    above = [row for row in rows[:first] if sum(map(bool, row.cells)) >= min(2, widest)]
    named = [row for row in above if any(_LABEL_HEADER.fullmatch(cell.casefold()) for cell in row.cells)]
    header = (named or above)[-1] if above else None
    body = []
    for row in rows[rows.index(header) + 1 if header else first :]:
        path = row.cell(path_column)
        if "\n" in "".join(row.cells) and any(
            listing.is_image(w) for w in re.split(r"[,;\t|\n]", _later(row))
        ):
            raise UserError(f"{name}, before line {row.line}: a quotation mark is not closed.")
        if listing.is_image(path) and not row.cells[0].startswith("# "):
            body.append(row)
        elif row.cells[0].startswith("#") or (header and row.cells == header.cells):
            continue
        elif not any(row.cells[1:]) and not paths_in([row]):  # A footnote.
            logger.warning("%s, line %d: ignoring %r.", name, row.line, "".join(row.cells))
        else:
            raise UserError(
                f"{name}, line {row.line}: {path!r} is not the path of an image. Correct or remove the row."
            )
    return header, body, path_column


def _later(row: Row) -> str:
    """What follows the first line break in each of a row's cells."""
    return "\n".join(cell.partition("\n")[2] for cell in row.cells)


def _columns(spec: SourceSpec, header: Row | None, rows: Sequence[Row], path: int) -> Columns:
    width = max(len(row.cells) for row in rows)
    used = [column for column in range(width) if column != path and any(row.cell(column) for row in rows)]
    titles = {column: header.cell(column).casefold() if header else "" for column in used}
    split = next((column for column in used if titles[column] in _SPLIT_HEADERS), None)
    if header is None and len(used) > 1:
        split = next((c for c in used if all(row.cell(c).casefold() in _ROLES for row in rows)), None)
    others = [column for column in used if column != split]
    if spec.label_key:
        labels = [column for column in others if titles[column] == spec.label_key.casefold()]
        if not labels:
            raise unknown(f"data.label_key for {spec.source}", spec.label_key, filter(None, titles.values()))
    elif header is None or len(others) == 1:
        # Row numbers and ids are no labels. In a handful of rows, chance makes labels look like them.
        repeating = [c for c in others if len({row.cell(c) for row in rows}) < len(rows) or len(rows) < 10]
        labels = repeating or others
    else:
        labels = [column for column in others if _LABEL_HEADER.fullmatch(titles[column])]
        labels = labels or [column for column in others if _NUMBER_HEADER.fullmatch(titles[column])]
        if len({re.sub(r"[ _-]?\d+$", "", titles[column]) for column in labels}) != 1 and others:
            raise UserError(
                f"{spec.source} has several columns that could hold the label: "
                f"{', '.join(repr(header.cell(column)) for column in labels or others)}. Title one 'label', "
                "or choose with data.label_key."
            )
    if header and labels:  # Further labels may run on past the last title.
        last_title = max(column for column, cell in enumerate(header.cells) if cell)
        if labels[-1] == last_title:
            labels += [column for column in others if column > last_title]
    return Columns(path, labels, split)


def _gather(
    spec: SourceSpec, rows: Sequence[Row], columns: Columns, separators: str, need_labels: bool
) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Each path's split and labels. A path on several rows has the labels of them all."""
    listed: dict[str, tuple[str, tuple[str, ...]]] = {}
    for row in rows:
        where = f"{spec.source}, line {row.line}"
        path = row.cell(columns.path).replace("\\", "/").removeprefix("./")
        cells = [row.cell(column) for column in columns.labels]
        if spec.multi_label is not False:
            cells = [part for cell in cells for part in re.split(separators, cell)]
        labels = [_class_name(cell) for cell in cells if cell.strip()]
        split = "train" if columns.split is None else row.cell(columns.split).casefold()
        if split not in _ROLES:
            raise UserError(f"{where}: {unknown('split', split, ROLE_NAMES)}")
        earlier_split, earlier = listed.get(path, (_ROLES[split], ()))
        if earlier_split != _ROLES[split]:
            raise UserError(f"{where}: {path} is in both {earlier_split} and {_ROLES[split]}. Keep one.")
        if earlier and not set(labels) <= set(earlier) and not spec.multi_label:
            raise UserError(
                f"{where}: {path} is labelled {labels[0]!r} here, but {earlier[0]!r} above. Correct one, "
                "or set data.multi_label=True if it has both."
            )
        if need_labels and not labels and not spec.multi_label:
            raise UserError(f"{where}: {path} has no label. Add one, or remove the row.")
        listed[path] = _ROLES[split], tuple(dict.fromkeys([*earlier, *labels]))
    if not spec.multi_label and not all(labels for _, labels in listed.values()):
        return {path: (split, ()) for path, (split, _) in listed.items()}
    _warn_of_near_twins(spec.source, {label for _, labels in listed.values() for label in labels})
    return listed


def _class_name(cell: str) -> str:
    """A column of class numbers often comes back from pandas or a spreadsheet as 12.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", files.composed(" ".join(cell.split())))


def _warn_of_near_twins(name: str, labels: set[str]) -> None:
    """Cat beside cat is usually a slip, but A and a are two letters, so this only warns."""
    spellings = collections.defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(label)
    for twins in spellings.values():
        if len(twins) > 1:
            logger.warning("%s has classes that differ only in letter case: %s.", name, ", ".join(twins))


def _locate(root: str, path: str) -> listing.File:
    """The file, under whichever spelling of its accents the disk uses."""
    for spelling in dict.fromkeys([path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]):
        if (file := listing.describe(root, os.path.expanduser(spelling))).size >= 0:
            return file
    return listing.File(path, -1, 0)
