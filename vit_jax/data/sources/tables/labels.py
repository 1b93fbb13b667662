"""Reads each row's labels from its cells, however a list of them is written."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Collection, Sequence

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources import table
from vit_jax.data.sources.table import Column, Label
from vit_jax.data.sources.tables.sheets import Sheet
from vit_jax.errors import UserError

_ANSWERS: dict[str | float, str] = {
    **dict.fromkeys(("true", "yes", "y", "x", 1), "yes"),
    **dict.fromkeys(("false", "no", "n", 0), "no"),
    **dict.fromkeys(map(str.casefold, table.NO_LABEL), "unknown"),
    -1: "-1",
    "": "blank",
}
_PLURAL_TITLES = ("labels", "classes", "categories", "tags")
_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|\((\s*+(?:['\"].*|[\d\s]*,[\d\s,]*|))\)", re.DOTALL)
_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*)'|\"((?:[^\"\\]|\\.)*)\"")
# These may as well be part of a class's name, so the labels themselves have to show that they separate.
_DOUBTFUL = {",": ",", "\n": "newline", "+": "+", "/": "/", "&": "&", " and ": "' and '", " ": "space"}


@functools.lru_cache(maxsize=1024)
def answer(cell: str) -> str | None:
    """What a cell of a yes-or-no column says. None if it is no such cell."""
    is_number = re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", cell)
    return _ANSWERS.get(float(cell.replace(",", ".")) if is_number else cell.casefold())


def read(
    spec: Section, sheet: Sheet, chosen: Sequence[int], one_per_class: bool, splits: Column[str]
) -> tuple[Column[Label], str]:
    """Each row's labels from the `chosen` columns, and a note on how they were told apart."""
    titles = [sheet.title(column) for column in chosen]
    cells = Column.beside([sheet.columns[column] for column in chosen])
    if one_per_class:
        return _from_indicators(spec, [*map(_class_name, titles)], cells), ""
    texts = {text for row in cells.values for text in row if text}
    if {*titles} <= {*sheet.lists}:
        absent, note = {""}, ""
        lists = {text: _names(json.loads(text)) for text in texts}
    else:
        trained = sheet.columns[chosen[0]].take(splits.where(lambda name: roles.role_of(name) == "train"))
        absent = {"", *table.words_for_none(spec, {*map(_class_name, trained.values)})}
        is_plural = any(title.casefold() in _PLURAL_TITLES for title in titles)
        texts = {text for text in texts if _class_name(text) not in absent}
        lists, note = _as_lists(spec, sheet.name, texts, announced=is_plural or bool(spec.multi_label))
        if len(chosen) == 1 and _are_vectors(lists.values()):
            names = [str(number) for number in range(len(next(iter(lists.values()))))]
            vectors = cells.map(lambda row: tuple(lists.get(row[0], ["nan"] * len(names))))
            return _from_indicators(spec, names, vectors), "a 0 or 1 for each class"

    def label(row: tuple[str, ...]) -> Label:
        given = [lists[cell] for cell in row if cell in lists]
        found = tuple(dict.fromkeys(name for each in given for name in each if name not in absent))
        return found if found or [] in given or spec.multi_label else None

    return cells.map(label), note


def _class_name(cell: str) -> str:
    """A column of class numbers often comes back from pandas, NumPy or a spreadsheet as 12.0 or 1.2e+01."""
    name = listing.composed(" ".join(cell.split()))
    if re.fullmatch(r"-?\d\.\d+[eE]\+0\d", name) and float(name).is_integer():
        return str(int(float(name)))
    return re.sub(r"^(-?\d+)\.0$", r"\1", name)


def _as_lists(
    spec: Section, name: str, texts: Collection[str], announced: bool
) -> tuple[dict[str, list[str]], str]:
    """The class names in each text."""

    def cut(pattern: str) -> dict[str, list[str]]:
        return {text: _names(re.split(pattern, text)) for text in texts}

    whole = {text: [_class_name(text)] for text in texts}
    if separator := spec.label_separator:
        pattern = {"space": r"\s+", "newline": "\n"}.get(separator, re.escape(separator))
        return (whole, "") if separator == "none" else (cut(pattern), f"separated by {separator}")
    if spec.layout == "auto" and texts and all(map(_BRACKETED.fullmatch, texts)):
        return {text: _items(text[1:-1]) for text in texts}, "lists in brackets"
    if spec.multi_label is False:
        return whole, ""
    if texts and all(re.fullmatch(r"\d+,00?", text) for text in texts):  # Numbers with a decimal comma.
        return {text: [text.partition(",")[0]] for text in texts}, ""
    # ImageNet's class names have commas in them, so commas surely separate only where lists are announced.
    sure = "[;|,]" if announced else "[;|]"
    marked = {text for text in texts if re.search(sure, text)}
    for separator, word in _DOUBTFUL.items() if spec.layout == "auto" else ():
        lists = cut(re.escape(separator))
        if _are_vectors(lists.values()):
            return lists, f"separated by {word}"
        plain = [each for text, each in lists.items() if text not in marked]
        plainly, perhaps = _combinations(plain)
        if perhaps < 0.5 or sum(len(each) > 1 for each in plain) <= len(marked):
            continue
        parts = {part for each in plain for part in each}
        alone = {each[0] for each in plain if len(each) == 1}
        are_numbers = separator in " ," and "".join(parts).isdigit()
        if not marked and (parts <= alone or are_numbers or (announced and plainly > 0.5)):
            return lists, f"separated by {word}"
        examples = [min(text for text, each in lists.items() if len(each) > 1 and text not in marked)]
        raise UserError(
            f"{name} has labels such as {' and '.join(map(repr, examples + sorted(marked)[:1]))}, which may "
            f"be one class or several. Set data.label_separator={word} if they are several, and "
            "data.label_separator=none if not."
        )
    used = sorted({mark for text in marked for mark in re.findall(sure, text)})
    return (cut(sure), f"separated by {' '.join(used)}") if used else (whole, "")


def _names(parts: Sequence[str]) -> list[str]:
    return [_class_name(part) for part in parts if part.strip()]


def _items(inside: str) -> list[str]:
    """Of a list as JSON, Python or NumPy prints it."""
    if quoted := _QUOTED.findall(inside):
        texts = [(single or double).encode("latin-1", "backslashreplace") for single, double in quoted]
        try:
            return _names([text.decode("unicode_escape") for text in texts])
        except UnicodeError:  # A backslash that escapes nothing is a part of the name.
            return _names([single or double for single, double in quoted])
    numbers = re.fullmatch(r"[-\d\s.,]*", inside)
    return _names([part.removesuffix(".") for part in re.split(r"[\s,]+" if numbers else "[,;|]", inside)])


def _are_vectors(lists: Collection[list[str]]) -> bool:
    lengths = set(map(len, lists))
    return len(lengths) == 1 and min(lengths) > 1 and all(set(each) <= {"0", "1", "-1"} for each in lists)


def _combinations(lists: Collection[list[str]]) -> tuple[float, float]:
    """The shares of the longer lists that are plainly, and perhaps, made of other lists' parts.

    Such a list extends another, or has a part that moves. In "ace of spades", each part keeps its place.
    """
    distinct = {tuple(each) for each in lists}
    uses = collections.defaultdict(set)
    for number, each in enumerate(distinct):
        for part in each:
            uses[part].add(number)
    sets = {frozenset(each) for each in distinct}
    longer = [each for each in distinct if len(each) > 1]
    moving = {each[0] for each in longer} & {each[-1] for each in longer}
    plainly = perhaps = 0
    sizes = set(map(len, sets))
    for each in longer:
        own = {*each}
        is_longer = len(own) - 1 in sizes  # Spares a very long list a copy for each of its parts.
        if moving & own or any({part} in sets or (is_longer and own - {part} in sets) for part in own):
            recurring = [uses[part] for part in each if len(uses[part]) > 1]
            plainly += len(recurring) == len(each)
            # Words that always come together, as in "hot dog" and "not hot dog", are one part.
            perhaps += len(recurring) >= len(each) - 1 and any(use != recurring[0] for use in recurring)
    return plainly / max(len(longer), 1), perhaps / max(len(longer), 1)


def _from_indicators(spec: Section, names: Sequence[str], cells: Column[tuple[str, ...]]) -> Column[Label]:
    """-1 is "no" in a table that has no 0, as CelebA's, and otherwise "not known"."""
    answers = cells.map(lambda row: tuple(map(answer, row)))
    unknown = {"unknown", "-1"} if any("no" in row for row in answers.values) else {"unknown"}

    def label(row: tuple[str | None, ...]) -> Label:
        is_known = spec.unlabelled == "keep" or unknown.isdisjoint(row)
        return tuple(itertools.compress(names, (cell == "yes" for cell in row))) if is_known else None

    labels = answers.map(label)
    if spec.multi_label or any(each and len(each) > 1 for each in labels.values):
        return labels
    return labels.map(lambda each: each or None)
