"""Adds the columns of a second table to a table of images, by the column that the two share."""

import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Iterator

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing
from vit_jax.data.sources.table import Column
from vit_jax.data.sources.tables import sheets
from vit_jax.data.sources.tables.locating import Finder, tidy
from vit_jax.data.sources.tables.sheets import Sheet
from vit_jax.errors import UserError


def read(spec: Section, name: str, finder: Finder) -> Sheet:
    """A table that need not name any image, from its header or first row on."""
    by_title, is_guessed = sheets.parsings(spec, name, finder)
    ways = [way for ways in by_title.values() for way in ways]
    way = max(ways, key=lambda way: sum(len(cells) > 1 for cells in way.head))
    start = next((at for at, cells in enumerate(way.head) if sum(map(bool, cells)) > 1), 0)
    sheet = sheets.whole(name, way.rows()).take(slice(start, None))
    return dataclasses.replace(sheet, lists=way.lists, is_guessed=is_guessed)


def join(sheet: Sheet, other: Sheet) -> Sheet | None:
    """Each row gets the cells of its row in `other`, or blanks if it has none. None if nothing links them."""
    if not (links := list(_links(sheet, other))):
        return None
    name = other.name
    best = max(rank for rank, *_ in links)
    (_, key, rows), *rivals = (link for link in links if link[0] == best)
    if any((rows != others).any() for *_, others in rivals):
        raise UserError(
            f"data.join: {name} fits several columns of {sheet.name}. Give the column that they share the"
            " same title in both."
        )
    added = [column for column in range(len(other.columns)) if column != key]
    stem = posixpath.splitext(posixpath.basename(name))[0]
    if (rows == 0).any():  # The first row is no header.
        header = [stem if len(added) == 1 else f"{stem}.{column + 1}" for column in added]
    else:
        titles = (other.columns[column][0] for column in added)
        header = [title if sheet.find(title) is None else f"{stem}.{title}" for title in titles]
    cells = [Column.chain([other.columns[column], Column.of([""])]).take(rows) for column in added]
    note = f"{name} has a row for {(rows >= 0).sum():,} of the {len(rows):,} in {sheet.name}."
    return dataclasses.replace(
        sheet,
        columns=[*sheet.columns, *cells],
        header=[*map(sheet.title, range(len(sheet.columns))), *header],
        lists=[*sheet.lists, *other.lists],
        notes=(*sheet.notes, note),
        is_guessed=sheet.is_guessed or other.is_guessed,
    )


def _links(sheet: Sheet, other: Sheet) -> Iterator[tuple[tuple[bool, bool, int], int, np.ndarray]]:
    """Each way to join: how good it is, the other table's column, and its row for each row, or -1."""
    keys = [at for at, column in enumerate(other.columns) if len(column.values) == len(other)]
    for key, column in itertools.product(keys, range(len(sheet.columns))):
        has_title = sheet.find(other.columns[key][0]) == column and bool(sheet.header)
        if not (has_title or key == 0 or column == sheet.path):
            continue
        spellings: list[Callable[[str], str]] = [tidy, *[listing.stem] * (column == sheet.path)]
        for spelt in spellings:
            theirs, ours = other.columns[key].map(spelt), sheet.columns[column].map(spelt)
            row_of = {cell: row for row, cell in enumerate(theirs.at())}
            found = np.array([row_of.get(cell, -1) for cell in ours.values])
            is_exact = len(row_of) == len(other) and len(found) == len(sheet.columns[column].values)
            if is_exact and (count := int((found >= 0).sum())) > (0 if has_title else len(found) / 2):
                yield (has_title, column == sheet.path, count), key, found[ours.codes]
                break
