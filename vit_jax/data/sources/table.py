"""The one form of a data set: rows with an image, a split, labels and other fields.

A reader gives `Rows`. Leaving out what has no label, numbering the classes and naming the splits happen here.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from vit_jax.components import Section
from vit_jax.data import order, roles
from vit_jax.data.splits import NoLabels, Source, Split, numbered_classes, pad_labels
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T", bound=Hashable)
U = TypeVar("U", bound=Hashable)
# An image's classes, by name or number. None if it is not labelled; empty if it rightly has no class.
Label = tuple[str | int, ...] | None

# As `data.label_key`: there are no classes, and the tables that have the wanted fields give the rows.
FIELDS_ONLY = "<fields>"
NO_LABEL = frozenset(
    {"nan", "NaN", "NAN", "inf", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None", "?", "-", "-1"}
    | {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}  # A spreadsheet's errors.
)


@dataclasses.dataclass(frozen=True, eq=False)
class Column(Generic[T]):
    """A value for each row. Each distinct value is held, and worked on, once."""

    values: list[T]
    codes: np.ndarray  # Each row's place in `values`.

    @staticmethod
    def of(cells: Iterable[U]) -> "Column[U]":
        places: dict[U, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.int32)
        return Column(list(places), codes)

    @staticmethod
    def filled(value: U, count: int) -> "Column[U]":
        return Column([value] * bool(count), np.zeros(count, np.int32))

    @staticmethod
    def chain(columns: Sequence["Column[U]"]) -> "Column[U]":
        """One below another."""
        if len(columns) == 1:
            return columns[0]
        every = Column.of(itertools.chain.from_iterable(column.values for column in columns))
        starts = itertools.accumulate((len(column.values) for column in columns), initial=0)
        codes = [every.codes[start + column.codes] for start, column in zip(starts, columns, strict=False)]
        return Column(every.values, np.concatenate(codes))

    @staticmethod
    def beside(columns: Sequence["Column[Any]"]) -> "Column[tuple[Any, ...]]":
        """A tuple of the columns' values for each row."""
        codes = np.zeros(len(columns[0]), np.int64)
        for column in columns:
            _, first, codes = np.unique(codes * len(column.values) + column.codes, True, True)
        return Column(list(zip(*(column.at(first) for column in columns), strict=True)), codes)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int | np.integer) -> T:
        return self.values[self.codes[row]]

    def at(self, rows: np.ndarray | slice = slice(None)) -> list[T]:
        return [self.values[code] for code in self.codes[rows].tolist()]

    def map(self, function: Callable[[T], U]) -> "Column[U]":
        results = list(map(function, self.values))
        mapped = Column(results, np.arange(len(results))) if results == self.values else Column.of(results)
        return Column(mapped.values, mapped.codes[self.codes].astype(np.int32))

    def where(self, test: Callable[[T], object]) -> np.ndarray:
        return np.fromiter(map(bool, map(test, self.values)), bool, len(self.values))[self.codes]

    def take(self, rows: np.ndarray | slice) -> "Column[T]":
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.values)) > 0
        places = np.cumsum(is_used, dtype=np.int32) - 1
        return Column(list(itertools.compress(self.values, is_used.tolist())), places[codes])

    def put(self, rows: np.ndarray, new: "Column[T]") -> "Column[T]":
        """With `new` in the place of those rows."""
        chosen = np.arange(len(self))
        chosen[rows] = len(self) + np.arange(len(new))
        return Column.chain([self, new]).take(chosen)

    def matches(self, other: "Column[Any]") -> bool:
        """Whether they say the same in other words, as a class's name and its number do."""
        return len(self.values) == len(other.values) == len(Column.beside([self, other]).values)

    def groups(self) -> dict[T, np.ndarray]:
        """The rows of each value, in the order in which the values first occur."""
        ordered = np.argsort(self.codes, kind="stable")
        parts = np.split(ordered, np.flatnonzero(np.diff(self.codes[ordered])) + 1) if len(self) else []
        return {self[part[0]]: part for part in sorted(parts, key=lambda part: part[0])}


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    image: np.ndarray  # Each row's place among the reader's files, arrays or items.
    split: Column[str]
    labels: Column[Label]
    fields: Mapping[str, Column[str]] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()  # How they were read.
    doubts: tuple[str, ...] = ()  # Why that may be the wrong reading, and how to settle it.
    label_title: str | None = None  # Of the labels' column, if they come from one.

    @staticmethod
    def of_split(split: str, image: np.ndarray, labels: Column[Label] | None = None) -> "Rows":
        return Rows(image, Column.filled(split, len(image)), labels or Column.filled(None, len(image)))

    def __len__(self) -> int:
        return len(self.image)

    @property
    def class_names(self) -> set[str | int]:
        return {name for label in self.labels.values for name in label or ()}

    @property
    def trains(self) -> np.ndarray:
        return self.split.where(lambda name: roles.role_of(name) == "train")

    def fields_named(self, keys: Mapping[str, str]) -> dict[str, Column[str]]:
        """The columns that have these keys as titles, if need be in another case."""
        by_title = {title.casefold(): column for title, column in self.fields.items()}
        found = {name: self.fields.get(key) or by_title.get(key.casefold()) for name, key in keys.items()}
        return {name: column for name, column in found.items() if column}

    def shared_with(self, others: "Rows") -> tuple[np.ndarray, np.ndarray]:
        """The rows of each that have the same images."""
        _, here, there = np.intersect1d(self.image, others.image, return_indices=True)
        return here, there

    def with_split(self, rows: np.ndarray, split: str) -> "Rows":
        return dataclasses.replace(self, split=self.split.put(rows, Column.filled(split, len(rows))))

    def take(self, rows: np.ndarray) -> "Rows":
        fields = {name: column.take(rows) for name, column in self.fields.items()}
        split, labels = self.split.take(rows), self.labels.take(rows)
        return dataclasses.replace(self, image=self.image[rows], split=split, labels=labels, fields=fields)

    def noting(self, notes: Iterable[str] = (), doubts: Iterable[str] = ()) -> "Rows":
        return dataclasses.replace(self, notes=(*self.notes, *notes), doubts=(*self.doubts, *doubts))

    def without_labels(self) -> "Rows":
        return dataclasses.replace(self, labels=Column.filled(None, len(self)))

    @staticmethod
    def chain(parts: Sequence["Rows"]) -> "Rows":
        fields = {
            name: Column.chain([part.fields.get(name, Column.filled("", len(part))) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.fields)
        }
        return Rows(
            np.concatenate([part.image for part in parts]),
            Column.chain([part.split for part in parts]),
            Column.chain([part.labels for part in parts]),
            fields,
            tuple(note for part in parts for note in part.notes),
            tuple(doubt for part in parts for doubt in part.doubts),
            parts[0].label_title,
        )


def words_for_none(spec: Section, trained: Collection[str]) -> frozenset[str]:
    """`trained` is the training labels. With only 1 beside it, -1 is a binary problem's other class."""
    if spec.unlabelled == "keep":
        return frozenset()
    return NO_LABEL - {"-1"} if {*trained} - {""} == {"-1", "1"} else NO_LABEL


def labelled(
    spec: Section,
    rows: Rows,
    need_labels: bool,
    problem: Callable[[int], str],
    *,
    has_cells: bool = True,
    are_classes: bool = True,
) -> Rows:
    """The rows to use. `problem` says of one row, by its number, that it has no label.

    `has_cells` is for a reader that takes an empty cell for an empty list under `data.multi_label`.
    """
    lacks, has_class = rows.labels.where(lambda label: label is None), rows.labels.where(bool)
    splits = rows.split.groups()
    for members in splits.values():  # One image may rightly have no class, but not a whole split.
        lacks[members] |= not has_class[members].any()
    if not need_labels and lacks.any():  # They are then a bonus, and never a reason to leave images out.
        return rows.without_labels()
    if lacks.all():
        raise NoLabels(f"{spec.source} has no labels. {problem(0)}")
    notes = []
    for split, members in splits.items():
        if not len(lacking := members[lacks[members]]):
            continue
        if len(lacking) == len(members) and roles.role_of(split) != "train":
            notes.append(f"The {split} split has no labels, so it is not used.")
        elif spec.unlabelled == "skip":
            notes.append(f"{len(lacking):,} {split} images have no label, and are left out.")
        else:
            has_key = "unlabelled" in spec.used_keys()
            cures = [
                f"Label them, or leave them out{' with data.unlabelled=skip' * has_key}.",
                "If a word such as nan or -1 is a class, or means no, set data.unlabelled=keep."
                * (has_key and spec.unlabelled != "keep"),
                "If an image may rightly have no labels, set data.multi_label=True."
                * (has_cells and not spec.multi_label),
            ][: None if are_classes else 1]
            raise UserError(
                f"{problem(int(lacking[0]))} That is so for {len(lacking):,} of the {len(members):,} {split}"
                f" images. {' '.join(filter(None, cures))}"
            )
    return rows.take(np.flatnonzero(~lacks)).noting(notes) if lacks.any() else rows


def numbered(labels: Column[Label], declared: Sequence[str] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """int32 [n, most labels] padded with -1, and the classes. Numbers keep their values. Names are sorted."""
    given = {name for label in labels.values for name in label or ()}
    if declared:
        names = tuple(declared)
    elif any(isinstance(name, str) for name in given):
        given = set(texts := set(map(str, given)))
        are_numbers = all(text.isascii() and text.isdigit() for text in texts)
        names = tuple(sorted(texts, key=_by_number if are_numbers else None))
        labels = labels.map(lambda label: label and tuple(map(str, label)))
    else:
        names = numbered_classes(max(map(int, given), default=-1) + 1)
    number: dict[str | int, int] = {key: place for place, name in enumerate(names) for key in (name, place)}
    if stray := [name for name in given if name not in number]:
        raise UserError(
            f"The label {stray[0]!r} is not among the data set's {len(names):,} classes. Correct the label,"
            " or the classes."
        )
    return pad_labels(
        [[number[name] for name in label or ()] for label in labels.values], labels.codes
    ), names


def _by_number(digits: str) -> tuple[int, str, str]:
    """Sorts as `int` would, so that class "10" is label 10. `int` refuses thousands of digits."""
    return len(digits.lstrip("0")), digits.lstrip("0"), digits


def to_source(
    spec: Section,
    rows: Rows,
    split_of: Callable[[np.ndarray, np.ndarray], Split],
    *,
    problems: Mapping[int, str] | None = None,
    declared: Sequence[str] = (),
    multi_label: bool = False,
    channels: int = 3,
) -> Source:
    """`split_of` makes one split from the numbers of its rows and their labels.

    `problems` says what is wrong with the image of each row that cannot be used.
    """
    skipped = tuple((problems := problems or {}).values())
    if skipped:
        _report(spec, skipped, len(rows))
    labels, class_names = numbered(rows.labels, declared)
    multi_label = multi_label or labels.shape[1] > 1
    names = roles.split_names(spec, rows.split.groups())
    renamed = ", ".join(f"{name} is {new}" for name, new in names.items() if new != name)
    usable = _without(len(rows), list(problems))
    splits = {
        name: split_of(usable[members], (labels if multi_label else labels[:, 0])[usable[members]])
        for name, members in rows.split.take(usable).map(names.__getitem__).groups().items()
    }
    notes = (*rows.notes, *[f"Splits: {renamed}."] * bool(renamed))
    return Source(
        spec.source,
        splits,
        class_names,
        channels,
        multi_label,
        skipped=skipped,
        notes=notes,
        doubts=rows.doubts,
    )


def one_split(spec: Section, rows: Rows, members: np.ndarray) -> str:
    """The split of those rows, for a reader whose splits lie in separate places."""
    first, *others = rows.split.take(members).values
    if others:
        raise UserError(f"{spec.source} cannot join {first} and {others[0]}. Merge them, or name one.")
    return first


def group_hashes(values: Iterable[object]) -> np.ndarray:
    """For `Store.groups`."""
    column = Column.of("" if value is None or value != value else str(value) for value in values)
    return order.hash_names(column.values)[column.codes] * column.where(bool)


def _without(count: int, rows: ArrayLike) -> np.ndarray:
    return np.delete(np.arange(count), np.asarray(rows, np.int64))


def _report(spec: Section, problems: Sequence[str], total: int) -> None:
    shown = "".join(f"\n  {problem}" for problem in problems[:10])
    shown += f"\n  ... and {len(problems) - 10:,} more." * (len(problems) > 10)
    if not spec.skip_unreadable:
        raise UserError(
            f"{len(problems):,} of the {total:,} images in {spec.source} cannot be used:{shown}\n"
            "Repair or remove them, or leave them out with --config.data.skip_unreadable=True."
        )
    logger.warning("Skipping %s unreadable of %s images:%s", f"{len(problems):,}", f"{total:,}", shown)
