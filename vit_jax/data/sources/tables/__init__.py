"""Tables of images and their labels: CSV and its kin, JSON, workbooks, and the exports of labelling tools."""

import dataclasses
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.fields import MASK, wanted
from vit_jax.data.sources.table import FIELDS_ONLY, Column, Label, Rows
from vit_jax.data.sources.tables import columns, labels, sheets
from vit_jax.data.sources.tables.formats import NamesNoImages
from vit_jax.data.sources.tables.locating import Finder, tidy
from vit_jax.data.sources.tables.sheets import SUFFIXES, Sheet
from vit_jax.errors import UserError

__all__ = ["SUFFIXES", "Finder", "Listed", "NamesNoImages", "Origin", "Sheet", "interpret", "merged", "read"]

# Other scripts look like this in Windows-1252, where accented letters stand among plain ones.
_GARBLED = re.compile(r"\ufffd|[^\0-\x7f]{3}|(?<![A-Za-z])[^\0-\x7f]{2}(?![A-Za-z])")


class Origin(NamedTuple):
    """Why a table is read: it is the source or lies beside it, a key names it, or it is in the folder."""

    path: str
    kind: Literal["main", "beside", "named", "joined", "found"]
    role: str | None
    split: str  # Of its rows, unless it gives them their own.


class Listed(NamedTuple):
    """What one table says."""

    origin: Origin
    sheet: Sheet
    columns: columns.Columns
    rows: Rows

    @property
    def labelled(self) -> bool:
        return any(self.rows.labels.values)

    @property
    def is_plain(self) -> bool:
        """Whether it says which columns are its labels."""
        labels = self.columns.labels
        return self.labelled and bool(
            self.columns.one_per_class or self.sheet.lists or columns.titled(self.sheet, labels)
        )

    def where(self, row: int | np.integer) -> str:
        return f"{self.sheet.name}, line {self.sheet.lines[row]}"

    def said(self, row: int | np.integer) -> str:
        return " ".join(self.sheet.columns[column][row] for column in self.columns.labels).strip()


def read(spec: Section, name: str, finder: Finder) -> dict[str, Sheet]:
    """A file's tables of images. They have titles if a workbook has several."""
    by_title, is_guessed = sheets.parsings(spec, name, finder)
    found, refusal = {}, NamesNoImages(f"{name} is empty.")
    for title, ways in by_title.items():
        try:
            sheet = sheets.of_images(name + f" ({title})" * (len(by_title) > 1), ways, finder, spec.image_key)
        except NamesNoImages as error:
            refusal = error
            continue
        found[title] = dataclasses.replace(sheet, is_guessed=is_guessed)
    if not found:
        raise refusal
    return found if len(found) > 1 else {"": found.popitem()[1]}


def interpret(
    spec: Section, origin: Origin, sheet: Sheet, finder: Finder, classes: Collection[str] | None
) -> Listed:
    """See `columns.choose` for `classes`."""
    path, split = origin.path, origin.split
    unpadded = {name.lstrip("0") or "0": name for name in classes or () if name.isdigit()}  # 7 is in 007/.
    chosen = columns.choose(spec, sheet, classes and {*classes, *unpadded})
    splits = columns.read_splits(spec, sheet, chosen) if chosen.splits else Column.filled(split, len(sheet))
    image, folders = np.empty(len(sheet), np.int64), set()
    for name, members in splits.groups().items():
        cells = sheet.columns[sheet.path].take(members)
        numbers, searched = finder.locate(sheet.name, cells.values, roles.role_of(name) or "train")
        image[members] = numbers[cells.codes]
        folders |= searched
    if all(finder.files[number].size < 0 for number in image):
        raise NamesNoImages(
            f"None of the images in {sheet.name} was found: "
            f"{listing.join(finder.root, finder.files[image[0]].path)} does not exist. Name their folder with"
            " data.image_dir, or their column with data.image_key."
        )
    read = {name: at for name, key in wanted(spec).items() if (at := sheet.find(key)) is not None}
    has_classes = spec.label_key != FIELDS_ONLY
    uses = {
        "images": [sheet.path],
        "a class in each of" if chosen.one_per_class else "labels": chosen.labels * has_classes,
        "fields": list(read.values()),
        "splits": chosen.splits,
        "not used": [column for column in chosen.unused if column not in read.values()],
    }
    said = [f"{use} {columns.listed(sheet, some, 6)}" for use, some in uses.items() if some]
    doubts = columns.unused_splits(spec, sheet, chosen)
    if not chosen.splits and split == "train" and (in_paths := _splits_in_paths(spec, finder, image)):
        splits, doubts = in_paths, []
        said.append("splits by the images' folders")
    found: Column[Label] = Column.filled(None, len(sheet))
    if chosen.labels and not has_classes:  # They stand in for labels while tables are chosen and merged.
        found = Column.beside([sheet.columns[at] for at in chosen.labels]).map(lambda row: (", ".join(row),))
    elif chosen.labels:
        found, how = labels.read(spec, sheet, chosen.labels, chosen.one_per_class, splits)
        found = found.map(lambda label: label and tuple(unpadded.get(str(name), name) for name in label))
        said += [f"labels are {how}"] * bool(how)
    said += [f"images found in {roles.some(folders, 3)}"] * bool(folders)
    said += ["read as Windows-1252"] * sheet.is_guessed
    fields = {sheet.title(column): sheet.columns[column] for column in (*chosen.unused, *read.values())}
    if MASK in read:  # From the source's folder, as the images' paths are.
        title, folder = sheet.title(read[MASK]), posixpath.dirname(path)
        fields[title] = fields[title].map(lambda cell: cell and listing.join(folder, tidy(cell)))
    rows = Rows(image, splits, found, fields, (f"Columns of {path}: {'; '.join(said)}.", *sheet.notes))
    if len(chosen.labels) == 1 and sheet.header:
        rows = dataclasses.replace(rows, label_title=sheet.title(chosen.labels[0]))
    if sheet.is_guessed and (odd := [name for name in map(str, rows.class_names) if _GARBLED.search(name)]):
        doubts.append(
            f"{sheet.name} is not UTF-8, and as Windows-1252 it has the class {min(odd)!r}. Save it as UTF-8,"
            " or name its encoding, as in data.encoding=cp1251."
        )
    return Listed(origin, sheet, chosen, rows.noting(doubts=doubts))


def _splits_in_paths(spec: Section, finder: Finder, image: np.ndarray) -> Column[str] | None:
    """A table with no column of splits may list train/1.jpg and test/2.jpg."""
    if (
        spec.split_key
        or spec.layout == "plain"
        or not roles.mention((x.path for x in finder.files), "train", "trn")
    ):
        return None
    folders = Column.of(finder.files[number].path.rpartition("/")[0] for number in image.tolist())
    level = len(posixpath.commonprefix([folder.split("/") for folder in folders.values]))
    splits = folders.map(lambda folder: "".join(folder.split("/")[level : level + 1]))
    found = set(map(roles.role_of, splits.values))
    return splits if "train" in found and len(found) > 1 and None not in found else None


def locate_row(tables: Sequence[Listed], image: int) -> tuple[Listed, np.integer]:
    """The last row that names an image."""
    return next((x, rows[-1]) for x in tables[::-1] if len(rows := np.flatnonzero(x.rows.image == image)))


def merged(spec: Section, tables: Sequence[Listed], finder: Finder) -> Rows:
    """One row for each image, by split and then by path. An image on several rows has all their labels."""
    rows = Rows.chain([table.rows for table in tables])
    numbers, first, place = np.unique(rows.image, return_index=True, return_inverse=True)
    joined: dict[int, Label] = {}
    values = {
        name: column.map(lambda cell: cell.removesuffix(".0"))
        for name, column in rows.fields_named(wanted(spec)).items()
    }
    for row in np.flatnonzero(first[place] != np.arange(len(rows))).tolist():
        earlier, new = int(first[place[row]]), rows.labels[row]
        old = joined.get(earlier, rows.labels[earlier])
        if rows.split[earlier] != rows.split[row]:
            problem = f"is in both {rows.split[earlier]} and {rows.split[row]}. Keep one."
        elif name := next((name for name, x in values.items() if x[earlier] != x[row]), None):
            problem = f"has another {name} here than above. Give each image one."
        elif spec.label_key == FIELDS_ONLY:
            continue
        elif old and new and not {*new} <= {*old} and not spec.multi_label:
            problem = (
                f"is labelled {new[0]!r} here, but {old[0]!r} above. Correct one, or set "
                "data.multi_label=True if it has both."
            )
        else:
            joined[earlier] = tuple(dict.fromkeys([*(old or ()), *new])) if new else old
            continue
        table, line = locate_row(tables, rows.image[row])
        raise UserError(f"{table.where(line)}: {finder.files[rows.image[row]].path} {problem}")
    if joined:
        rows = dataclasses.replace(
            rows, labels=rows.labels.put(np.array([*joined]), Column.of(joined.values()))
        )
    paths = [listing.composed(finder.files[number].path) for number in numbers.tolist()]
    by_path = first[sorted(range(len(paths)), key=paths.__getitem__)]
    return rows.take(by_path[np.concatenate([*rows.split.take(by_path).groups().values()])])
