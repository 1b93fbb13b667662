"""Reads the tables and lists that come with a source's images. Each one is used, or accounted for."""

import collections
import dataclasses
import posixpath
from collections.abc import Collection, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources import folders, leftovers, table, tables
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.data.sources.tables import Finder, Listed, columns, joins
from vit_jax.errors import UserError

MOST_TABLES = 64


class Annotations:
    def __init__(self, spec: Section, finder: Finder, paths: Sequence[str], main: str | None = None):
        """`paths` are under the finder's root. `main` is the table that was given as the source, if any."""
        self._spec, self._finder, self._main = spec, finder, main
        self._place = posixpath.dirname(spec.source) if main else spec.source
        self._named = {path: named for path in paths if path != main and (named := self._split_named(path))}
        self._asked_roles = {role for role, _ in self._named.values()}
        self._joined = [path.strip() for path in spec.join.split(",")] if spec.join else []
        self._sheets: list[tuple[str, str, tables.Sheet]] = []
        paths = list(dict.fromkeys([*self._named, *([] if main else self._joined), *paths]))
        self._unread: dict[str, UserError | None] = dict.fromkeys(paths)  # Each with why, if that is known.
        for path in [path for path in paths if path.lower().endswith(tables.SUFFIXES)][:MOST_TABLES]:
            self._read(path)
        for path in self._joined:
            if main or self._unread[path] is not None or not path.lower().endswith(tables.SUFFIXES):
                self._join_by_id(path)
        self._check_keys()

    def _split_named(self, path: str) -> tuple[str, str] | None:
        """The role and the name of the split, if a split key names this file."""
        name = posixpath.basename(path)
        names = {x.casefold() for x in (path, name, posixpath.splitext(name)[0])} - {*roles.EXACT}
        asked = [(r, x) for r, text in roles.requested(self._spec).items() for x in roles.parts(text)]
        return next(((role, part) for role, part in asked if part in names), None)

    def _role(self, path: str) -> str | None:
        return self._named[path][0] if path in self._named else roles.role_of_path(path)

    def _is_asked_for(self, path: str) -> bool:
        return path == self._main or path in self._named or path in self._joined

    def _is_beside(self, listed: Listed) -> bool:
        """Whether it only lies beside the table that is the source. It is then never used unasked."""
        return bool(self._main and listed.path not in self._named and not listed.path.startswith(self._main))

    def _read(self, path: str) -> None:
        try:
            found = tables.read(self._spec, listing.join(self._place, path), self._finder.near(path))
        except UserError as error:
            if path == self._main or path in self._named:
                raise
            self._unread[path] = error
        else:
            self._sheets += [(path, title, sheet) for title, sheet in found.items()]

    def _join_by_id(self, path: str) -> None:
        other = joins.read(self._spec, listing.join(self._place, path), self._finder)
        joined = [joins.join(sheet, other) for *_, sheet in self._sheets]
        if not any(joined):
            raise UserError(
                f"data.join: {other.name} has no column that tells its rows apart and whose values are in a "
                "table of the images too. Give it one row for each image or id."
            )
        self._sheets = [(*old[:2], new or old[2]) for old, new in zip(self._sheets, joined, strict=True)]
        self._unread.pop(path, None)

    def _check_keys(self) -> None:
        spec, sheets = self._spec, [sheet for *_, sheet in self._sheets]
        for key in ("label_key", "split_key"):
            if (given := getattr(spec, key)) in (None, "none"):
                continue
            if not sheets:
                causes = [str(error) for error in self._unread.values() if error]
                raise UserError(
                    " ".join([f"data.{key}={given} names no column in {spec.source}.", *causes[:1]])
                )
            if all(sheet.find(x) is None for sheet in sheets for x in (given, *given.split(","))):
                max(sheets, key=lambda sheet: len(sheet.columns)).column(key, given)

    def _interpret(self, classes: Collection[object]) -> list[Listed]:
        found = []
        for path, title, sheet in self._sheets:
            role = roles.role_of(title) or (path != self._main and self._role(path)) or "train"
            split, finder = self._named.get(path, (role, role))[1], self._finder.near(path)
            # A joined table gives labels only if a key says so.
            among = {None} if path in self._joined and not classes else classes
            try:
                listed = tables.interpret(self._spec, path, sheet, finder, split, among)
            except UserError as error:
                if self._is_asked_for(path) or (
                    self._spec.label_key and columns.has_labels(self._spec, sheet)
                ):
                    raise
                self._unread[path] = error
            else:
                found.append(listed._replace(path=f"{path}/{title}" if title else path))
                self._unread.pop(path, None)
        return found

    def apply(self, by_folders: Rows | None, need_labels: bool) -> tuple[Rows, bool]:
        """The rows, and whether tables gave them. Class folders win, unless `data.label_key` is set."""
        classes = folders.class_names(by_folders) if by_folders and not self._spec.label_key else set()
        found = self._interpret(classes)
        chosen = self._with_labels(
            [x for x in found if not classes or (by_folders and _refines(x, by_folders))]
        )
        if self._main:
            chosen = chosen or [x for x in found if x.path.startswith(self._main)]
        rows = tables.merged(self._spec, chosen, self._finder) if chosen else by_folders
        assert rows is not None
        if chosen and by_folders and not need_labels and not _is_a_bonus(rows, by_folders):
            found = [x._replace(rows=x.rows.without_labels()) for x in found]
            rows, chosen = by_folders.without_labels(), []
        others = [x for x in found if not any(x is each for each in chosen)]
        others = [listed for listed in others if not leftovers.lists_classes(listed, rows)]
        for listed in others:
            rows = self._join(rows, listed, bool(classes) and not chosen)
        rows = self._move(rows, others)
        if chosen:
            rows = table.labelled(
                self._spec, rows, need_labels, lambda row: self._no_label(chosen, rows, row)
            )
        used = [*(x.path for x in found if x.path not in self._unread), *self._joined]
        doubts = leftovers.doubts(self._spec, self._finder, rows, self._unread, used)
        return rows.noting(doubts=doubts), bool(chosen)

    def _with_labels(self, found: Sequence[Listed]) -> list[Listed]:
        """The table of labels for each split."""
        by_role: dict[str | None, list[Listed]] = collections.defaultdict(list)
        for listed in found:
            if listed.labelled and not self._is_beside(listed):
                by_role[None if listed.path == self._main else self._role(listed.path)].append(listed)
        if "train" in by_role:
            by_role.pop(None, None)  # A table of all the images, which the splits' own tables repeat.
        chosen: list[Listed] = []
        for role, rivals in sorted(by_role.items(), key=lambda item: item[0] is not None):
            # A short list of classes may pass for a table of the images 0, 1 and 2.
            named, longest = [x for x in rivals if x.path in self._named], max(len(x.rows) for x in rivals)
            rivals = [x for x in rivals if 2 * len(x.rows) > longest or not leftovers.is_numbered(x)]
            rivals = [x for x in rivals if leftovers.stem(x.path).casefold() in roles.EXACT] or rivals
            if len(rivals) > 1 and not named:
                cure = f"Name one, as in {roles.setting(f'{role}_split', rivals[0].path)}." if role else ""
                raise UserError(
                    f"{self._spec.source} has several tables of labels: {', '.join(x.path for x in rivals)}. "
                    + (cure or "Give one as the source, or keep only one.")
                )
            all_of_them = chosen[0].rows.image if None in by_role and role else ()
            chosen += [x for x in named or rivals if not np.isin(x.rows.image, all_of_them).all()]
        return chosen

    def _join(self, rows: Rows, listed: Listed, by_class_folders: bool) -> Rows:
        """Adds a table's fields, and labels for the images that have none. Other labels are a doubt."""
        here, there = _shared(rows, listed.rows)
        if self._is_beside(listed):
            return rows
        if not len(here):
            if listed.labelled and not by_class_folders and self._role(listed.path) not in self._asked_roles:
                self._unread[listed.path] = None
            return rows
        ours, theirs = rows.labels.take(here), listed.rows.labels.take(there)
        is_new = ours.where(lambda label: label is None) & theirs.where(bool) & by_class_folders
        blank = Column.filled("", len(rows))
        fields = {name: blank.put(here, column.take(there)) for name, column in listed.rows.fields.items()}
        rows = dataclasses.replace(
            rows, labels=rows.labels.put(here[is_new], theirs.take(is_new)), fields={**fields, **rows.fields}
        ).noting(listed.rows.notes * bool(listed.columns.labels or listed.rows.fields), listed.rows.doubts)
        if not (rivals := self._other_labels(listed, ours, there, by_class_folders)):
            return rows
        title = listed.sheet.title(rivals[0])
        use = roles.setting("label_key", title) if by_class_folders else f"{listed.sheet.name} as the source"
        return rows.noting(
            doubts=[
                f"{listed.path} is not used, but it gives the images other labels, in "
                f"{columns.listed(listed.sheet, rivals, 6)}. To use them, give {use}. To do without it, set "
                f"{roles.setting('ignore', listed.path)}."
            ]
        )

    def _other_labels(
        self, listed: Listed, ours: Column[Label], there: np.ndarray, by_class_folders: bool
    ) -> list[int]:
        """The columns that may say otherwise than `ours`, the labels that the table's rows `there` have."""
        sheet, chosen, known = listed.sheet, listed.columns, ours.where(bool)
        ours, theirs = ours.take(known), listed.rows.labels.take(there[known])
        pairs = Column.beside([ours, theirs]).values
        if any(b and {*a} != {*b} for a, b in pairs) and not columns.same(ours, theirs):
            return chosen.labels
        if not (by_class_folders and len(ours)):
            return []
        rivals = [c for c in columns.may_be_labels(sheet, chosen.unused) if not columns.is_id(sheet.title(c))]
        repeats = [c for c in chosen.unused if columns.same(ours, sheet.columns[c].take(there[known]))]
        rivals = [column for column in rivals if column not in repeats]
        keys = [sheet.find(key) for key in (self._spec.group_key, self._spec.split_key) if key]
        has_a_use = self._is_asked_for(listed.path) or any(key is not None for key in keys)
        # A column that repeats the folders vouches for them, unless it calls them patients or batches.
        vouches = any(columns.says_class(sheet.title(c)) for c in (*chosen.labels, *repeats)) or any(
            not (columns.is_id(title) or folders.is_occasion(title))
            for title in map(sheet.title, chosen.labels)
        )
        return columns.titled(sheet, rivals) or ([] if has_a_use or vouches else rivals)

    def _split_lists(
        self, rows: Rows, tables: Sequence[Listed]
    ) -> dict[str, list[tuple[Listed, np.ndarray]]]:
        """By split: each table that lists it, with the rows. Only a key can move a held-out image."""
        trains, by_split = _trains(rows), collections.defaultdict(list)
        for listed in tables:
            here, there = _shared(rows, listed.rows)
            is_named = listed.path in self._named
            if self._role(listed.path) or listed.columns.splits or listed.rows.split.values != ["train"]:
                for split, members in listed.rows.split.take(there).groups().items():
                    moved = here[members][trains[here[members]] | is_named]
                    if len(moved) and (is_named or roles.role_of(split) not in self._asked_roles):
                        by_split[split].append((listed, np.sort(moved)))
            elif not (listed.labelled or listed.rows.fields) and 0 < len(here) < len(rows):
                self._unread[listed.path] = None  # Some of the images, for a reason that it does not give.
        return by_split

    def _move(self, rows: Rows, tables: Sequence[Listed]) -> Rows:
        """Puts the images that a list such as test.txt names in that split."""
        by_split = self._split_lists(rows, tables)
        trained, claimed = by_split.pop("train", []), np.zeros(len(rows), bool)
        for name, lists in by_split.items():
            listed, moved = lists[0]
            use = roles.setting(f"{roles.role_of(name) or 'test'}_split", listed.path)
            if self._is_beside(listed):
                doubt = f"{listed.path} lists images of {self._main} as the {name} split. Set {use}, or"
                rows = rows.noting(doubts=[f"{doubt} {roles.setting('ignore', listed.path)}."])
            elif any(not np.array_equal(moved, others) for _, others in lists):
                doubt = (
                    f"{roles.some([x.path for x, _ in lists])} list several {name} splits. Name one: {use}."
                )
                rows = rows.noting(doubts=[] if self._spec.train_split else [doubt])
            elif listed.path in self._named and claimed[moved].any():
                raise UserError(f"{listed.path} lists images that another split's list has too. Keep one.")
            else:
                claimed[moved] |= listed.path in self._named
                split = rows.split.put(moved, Column.filled(name, len(moved)))
                rows = dataclasses.replace(rows, split=split).noting(
                    [f"{listed.path} gives the split {name}."]
                )
        if trained and not self._main and self._role(path := trained[0][0].path):
            listed_rows = np.concatenate([moved for _, moved in trained])
            if unlisted := np.delete(_trains(rows), listed_rows).sum():
                doubt = (
                    f"{unlisted:,} images are in no list of a split. To train only on those that are listed, "
                    f"set {roles.setting('train_split', path)}. To train on all, set data.layout=accept."
                )
                rows = rows.noting(doubts=[doubt])
        return rows

    def _no_label(self, chosen: Sequence[Listed], rows: Rows, row: int) -> str:
        listed, line = tables.locate_row(chosen, rows.image[row])
        said, path = listed.said(line), self._finder.files[rows.image[row]].path
        return f"{listed.where(line)}: {path} has no label{f', only {said[:60]!r}' * bool(said)}."


def _trains(rows: Rows) -> np.ndarray:
    return rows.split.where(lambda name: roles.role_of(name) == "train")


def _shared(rows: Rows, others: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each that have the same images."""
    _, here, there = np.intersect1d(rows.image, others.image, return_indices=True)
    return here, there


def _refines(listed: Listed, by_folders: Rows) -> bool:
    """Whether a format that states its labels divides the class folders further, as species do families."""
    here, there = _shared(by_folders, listed.rows)
    if not (listed.sheet.lists and len(here)):
        return False
    ours, theirs = by_folders.labels.take(here), listed.rows.labels.take(there)
    is_single = all(label and len(label) == 1 for label in theirs.values)
    return is_single and len(ours.values) < len(theirs.values) == len(Column.beside([ours, theirs]).values)


def _is_a_bonus(rows: Rows, by_folders: Rows) -> bool:
    """Whether a table has classes, and not captions, and leaves out no training image."""
    trained = by_folders.image[_trains(by_folders)]
    return bool(np.isin(trained, rows.image).all()) and 2 * len(rows.class_names) <= len(rows)
