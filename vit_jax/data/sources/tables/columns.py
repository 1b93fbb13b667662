"""Decides which of a table's columns hold the split and the labels."""

import re
import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from vit_jax.components import Section
from vit_jax.data import fields, roles
from vit_jax.data.sources.table import FIELDS_ONLY, Column
from vit_jax.data.sources.tables.labels import answer
from vit_jax.data.sources.tables.sheets import LABEL_TITLE, Sheet
from vit_jax.data.splits import ROLE_NAMES
from vit_jax.errors import UserError, unknown

_NUMBER_TITLE = re.compile(r"(label|class|category)[ _-]?(id|idx|index|number)")
_SPLIT_TITLES = ("split", "set", "subset", "partition")
_SPLIT_WORDS = {"split", "splits", "usage", "partition", "subset", "fold", "kfold"}
_MEASUREMENTS = {"width", "height", "size", "xmin", "xmax", "ymin", "ymax"}
_NESTED = re.compile(r"""[\[(]?\s*\{\s*("[^"]*"|'[^']*'|\d+)\s*:|\[\s*[\[{]""")

Values = dict[int, list[str]]  # The distinct cells of some columns.


class Unclear(UserError):
    """Several columns could hold the labels."""


class Columns(NamedTuple):
    labels: list[int]
    splits: list[int]
    are_flags: bool  # Whether `splits` are yes-or-no columns, as is_valid is.
    one_per_class: bool  # Whether each of `labels` is a class, with yes or no below it.
    unused: list[int]


def declared_labels(spec: Section, sheet: Sheet) -> list[str]:
    key = spec.label_key
    if key == FIELDS_ONLY:
        return [title for title in fields.wanted(spec).values() if sheet.find(title) is not None]
    return [] if not key else [key] if sheet.find(key) is not None else key.split(",")


def split_key(spec: Section) -> str | None:
    """If it names a column."""
    return None if spec.split_key in ("none", "path") else spec.split_key


def has_labels(spec: Section, sheet: Sheet) -> bool:
    return any(sheet.find(key) is not None for key in declared_labels(spec, sheet))


def choose(spec: Section, sheet: Sheet, classes: Collection[str] | None) -> Columns:
    """`classes` are those that the labels must be among, if they are known from elsewhere.

    A key that names none of this table's columns is meant for another table.
    """
    values = {at: x.values for at, x in enumerate(sheet.columns) if any(x.values) and at != sheet.path}
    keys = declared_labels(spec, sheet)
    declared = [sheet.column("label_key", key) for key in keys] if has_labels(spec, sheet) else []
    splits, are_flags = _split_columns(spec, sheet, {c: x for c, x in values.items() if c not in declared})
    others = {column: cells for column, cells in values.items() if column not in splits}
    if spec.label_key == FIELDS_ONLY:
        return Columns(declared, splits, are_flags, False, [c for c in others if c not in declared])
    taken = {sheet.find(key) for key in (spec.group_key or "", *fields.wanted(spec).values())}
    candidates = {c: x for c, x in others.items() if c not in taken}
    if keys:
        labels = declared
    elif stated := [column for column in others if sheet.title(column) in sheet.lists]:
        labels = [_only_one(sheet, [c for c in stated if sheet.title(c) == sheet.usual] or stated)]
    elif classes is not None:
        fitting = [column for column, cells in candidates.items() if {*cells} <= {*classes}]
        # A held-out split may have a class that training lacks.
        fitting += [
            c for c in titled(sheet, candidates) if 2 * len({*others[c]} & {*classes}) > len(others[c])
        ]
        labels = (titled(sheet, fitting) or fitting)[:1]
    else:
        flat = {c: x for c, x in candidates.items() if not _nested(x) or titled(sheet, [c])}
        labels = _likely_labels(sheet, flat)
    one_per_class = len(labels) > 1 and all(_is_indicator(sheet.columns[c].values) for c in labels)
    if labels and not one_per_class and classes is None:
        last = max((column for column, title in enumerate(sheet.header) if title), default=-1)
        # Further labels may run on past the last title.
        labels = labels + [column for column in others if column > last == labels[-1]]
        if len(labels) > 1 and len(declared) < 2 and not spec.multi_label and spec.layout != "plain":
            labels = labels if _is_one_list(sheet, labels) else declared or [_only_one(sheet, labels)]
    for column in labels:
        if sheet.title(column) not in sheet.lists and (cell := _nested(sheet.columns[column].values)):
            raise UserError(
                f"The column {sheet.title(column)!r} of {sheet.name} holds nested values, such as "
                f"{cell[:60]}, and not the names of classes. Choose another with data.label_key."
            )
    return Columns(labels, splits, are_flags, one_per_class, [c for c in others if c not in labels])


def _nested(cells: Sequence[str]) -> str | None:
    return next((cell for cell in cells if cell[:1] in "[{(" and _NESTED.match(cell)), None)


def _is_indicator(cells: Sequence[str]) -> bool:
    return all(map(answer, cells))


def titled(sheet: Sheet, columns: Collection[int]) -> list[int]:
    for pattern in (LABEL_TITLE, _NUMBER_TITLE):
        if found := [column for column in columns if pattern.fullmatch(sheet.title(column).casefold())]:
            return found
    return []


def _split_columns(spec: Section, sheet: Sheet, values: Values) -> tuple[list[int], bool]:
    def is_flag(column: int) -> bool:
        title = sheet.title(column)
        is_named = roles.role_of(title) if spec.split_key else roles.is_only_a_role(title)
        return bool(is_named) and _is_indicator(sheet.columns[column].values)

    if spec.split_key:
        column = sheet.find(key) if (key := split_key(spec)) else None
        return ([], False) if column is None else ([column], is_flag(column))
    candidates = [column for column in values if not LABEL_TITLE.fullmatch(sheet.title(column).casefold())]
    if named := [column for column in candidates if sheet.title(column).casefold() in _SPLIT_TITLES]:
        return named[:1], False
    if sheet.header and spec.layout == "plain":
        return [], False
    found = [column for column in candidates if _holds_splits(values[column], alone=len(values) == 1)]
    if len({tuple(sheet.columns[column].map(roles.role_of).at()) for column in found}) > 1:
        raise UserError(
            f"{sheet.name} has several columns of splits: {listed(sheet, found)}. Set data.split_key."
        )
    if found:
        return found[:1], False
    flags = list(filter(is_flag, candidates))
    # Among a column for each class, one titled "train" is the vehicle.
    rest = [column for column in values if column not in flags]
    is_class = [sheet.title(c).casefold() for c in flags] == ["train"] and not titled(sheet, rest)
    return [] if is_class and any(_is_indicator(values[column]) for column in rest) else flags, True


def _holds_splits(cells: Sequence[str], alone: bool) -> bool:
    """Whether most of a column's few values are splits. File names and captions have many values."""
    if len(cells) > 8 or not any(found := [roles.role_of(x) for x in cells if len(roles.words(x)) <= 3]):
        return False
    distinct = set(found) - {None}
    if None in found or len(found) < len(cells):
        return len(distinct) > 1 and 2 * sum(map(bool, found)) >= len(cells) and not alone
    return len(distinct) > 1 or (not alone and all(value.casefold() in roles.EXACT for value in cells))


def may_be_labels(sheet: Sheet, columns: Collection[int]) -> list[int]:
    """Row numbers and ids are no labels. In a handful of rows, chance makes labels look like them."""
    repeating = [c for c in columns if len(sheet.columns[c].values) < len(sheet) or len(sheet) < 10]
    return [column for column in repeating if sheet.title(column).casefold() not in _MEASUREMENTS]


def _likely_labels(sheet: Sheet, others: Values) -> list[int]:
    titles = titled(sheet, range(len(sheet.header)))
    if titles and not any(any(sheet.columns[column].values) for column in titles):
        return []  # The label column is empty, and its neighbours are no substitute.
    possible = may_be_labels(sheet, others)
    if not sheet.header or len(others) < 2:
        return possible or list(others)
    if named := titled(sheet, others):
        is_series = len({re.sub(r"[ _-]?\d+$", "", sheet.title(column).casefold()) for column in named}) == 1
        return named if is_series else [_only_one(sheet, named)]
    indicators = [column for column in possible if _is_indicator(others[column])]
    rivals = [c for c in possible if c not in indicators and 1 < len(others[c]) < len(sheet)]
    if len(indicators) > 1 and not rivals:
        return indicators
    if len(indicators) > 1:
        raise Unclear(
            f"{sheet.name} could have its labels in {listed(sheet, rivals)} (such as "
            f"{next(cell for cell in others[rivals[0]] if not answer(cell))!r}), or in a column for each "
            "class. Choose one with data.label_key, or list the classes: "
            f"{roles.setting('label_key', ','.join(map(sheet.title, indicators)))}"
        )
    varying = [column for column in possible if len(others[column]) > 1]
    return [_only_one(sheet, varying or possible or list(others))]


def _is_one_list(sheet: Sheet, columns: Sequence[int]) -> bool:
    """Whether the columns are one list of labels, and not different things such as species and colour."""
    rows = [[*filter(None, row)] for row in Column.beside([sheet.columns[c] for c in columns]).values]
    first, *later = ({*sheet.columns[column].values} - {""} for column in columns)
    shares_words = any(first & words for words in later)
    if len(set(map(len, rows))) > 1:
        return shares_words or len(titled(sheet, columns)) > 1
    is_text = not any(re.fullmatch(r"-?[\d.]+", word) for word in first)
    return shares_words and is_text and all(len(set(row)) == len(row) for row in rows)


def _only_one(sheet: Sheet, columns: Sequence[int]) -> int:
    """Of columns that say the same, as a class's name and its number do, the one with names."""
    cells = [sheet.columns[column] for column in columns]
    agree = all(cells[0].matches(each) for each in cells) and 1 < len(cells[0].values) <= len(sheet) / 2
    if len(columns) == 1 or (agree and sheet.header):
        return min(columns, key=lambda column: sheet.columns[column][0].isdigit())
    raise Unclear(
        f"{sheet.name} has several columns that could hold the label: {listed(sheet, columns)} (such as "
        f"{', '.join(filter(None, (max(each.values)[:40] for each in cells[:6])))}). Choose one with "
        "data.label_key, or list those that are all labels of the image there, with commas between. A name "
        "with a comma must be quoted."
    )


def listed(sheet: Sheet, columns: Sequence[int], most: int = 20) -> str:
    return ", ".join(repr(sheet.title(column)) for column in columns[:most]) + ", ..." * (len(columns) > most)


def read_splits(spec: Section, sheet: Sheet, columns: Columns) -> Column[str]:
    cells = [sheet.columns[column] for column in columns.splits]
    if columns.are_flags:
        flagged = [str(roles.role_of(sheet.title(column))) for column in columns.splits]
        rest = next((role for role in ("train", "test") if role not in flagged), "validation")
        return Column.beside(cells).map(
            lambda row: next((role for role, x in zip(flagged, row, strict=True) if answer(x) == "yes"), rest)
        )
    named = roles.named(spec)
    names = {x: roles.EXACT.get(x.casefold().strip(string.punctuation), x) for x in cells[0].values}
    strange = [cell for cell in names if not roles.role_of(cell) and cell.casefold() not in named]
    trains = spec.train_split or "train" in map(roles.role_of, names)
    if strange and named and not trains:  # Folds: those that are not named are trained on.
        names |= dict.fromkeys(strange, "train")
    elif strange and not spec.train_split:
        line = sheet.lines[cells[0].where({*strange}.__contains__).argmax()]
        raise UserError(
            f"{sheet.name}, line {line}: {unknown('split', min(strange), ROLE_NAMES)} Name the values of "
            f"{sheet.title(columns.splits[0])!r} to use with data.train_split, data.validation_split and "
            "data.test_split, or ignore the column with data.split_key=none."
        )
    return cells[0].map(names.__getitem__)


def unused_splits(spec: Section, sheet: Sheet, columns: Columns) -> list[str]:
    """A doubt, if a column that is not used may hold the splits."""
    for column in () if columns.splits or spec.split_key else columns.unused:
        title, cells = sheet.title(column), sheet.columns[column]
        if len(cells.values) > 1 and (_SPLIT_WORDS & {*roles.words(title)} or roles.has_role_word(title)):
            rarest = cells.values[np.bincount(cells.codes).argmin()]
            return [
                f"The column {title!r} of {sheet.name} is not used, but may hold the splits. If it does, say "
                f"which value to hold out, as in {roles.setting('split_key', title)} "
                f"{roles.setting('test_split', rarest)}. If not, set data.split_key=none."
            ]
    return []
