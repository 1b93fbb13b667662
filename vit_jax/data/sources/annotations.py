"""Reads the tables that come with a source's images, and chooses those that give the labels."""

import collections
import functools
import posixpath
from collections.abc import Collection, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources import folders, leftovers, side_tables, table, tables
from vit_jax.data.sources.table import Column, Rows
from vit_jax.data.sources.tables import Finder, Listed, Origin, Sheet, columns, joins
from vit_jax.errors import UserError

_MOST_TABLES = 64


class Annotations:
    def __init__(self, spec: Section, finder: Finder, paths: Sequence[str], main: str | None = None):
        """`paths` are under the finder's root. `main` is the table that was given as the source, if any."""
        self._spec, self._finder, self._main = spec, finder, main
        self._place = posixpath.dirname(spec.source) if main else spec.source
        self._joined = [path.strip() for path in spec.join.split(",")] if spec.join else []
        origins = [self._origin(path) for path in dict.fromkeys([*paths, *self._joined])]
        self._sheets: list[tuple[Origin, Sheet]] = []
        # Each file that is not used yet, with the reason if it was tried.
        self._unread: dict[str, UserError | None] = {origin.path: None for origin in origins}
        readable = [x for x in origins if x.path.lower().endswith(tables.SUFFIXES)]
        readable.sort(key=lambda origin: origin.kind in ("found", "beside"))
        for origin in readable[:_MOST_TABLES]:
            if not (main and origin.kind == "joined"):
                self._read(origin)
        for path in [path for path in self._joined if all(x.path != path for x, _ in self._sheets)]:
            self._join_by_id(path)
        self._check_keys()

    def _origin(self, path: str) -> Origin:
        if path == self._main:
            return Origin(path, "main", None, "train")
        names = {x.casefold() for x in (path, posixpath.basename(path), leftovers.stem(path))} - {
            *roles.EXACT
        }
        for role, text in roles.requested(self._spec).items():
            for part in names.intersection(roles.parts(text)):
                return Origin(path, "named", role, part)
        own = roles.role_of_path(path)
        if path in self._joined:
            return Origin(path, "joined", None, "train")
        return Origin(path, "beside" if self._main else "found", own, own or "train")

    def _read(self, origin: Origin) -> None:
        path = origin.path
        try:
            found = tables.read(self._spec, listing.join(self._place, path), self._finder.near(path))
        except UserError as error:
            if origin.kind in ("main", "named"):
                raise
            self._unread[path] = error
            return
        for title, sheet in found.items():
            role = roles.role_of(title)
            self._sheets.append((origin._replace(role=role, split=role) if role else origin, sheet))

    def _join_by_id(self, path: str) -> None:
        other = joins.read(self._spec, listing.join(self._place, path), self._finder)
        joined = [joins.join(sheet, other) for _, sheet in self._sheets]
        if not any(joined):
            raise UserError(
                f"data.join: {other.name} has no column that tells its rows apart and whose values are in a "
                "table of the images too. Give it one row for each image or id."
            )
        self._sheets = [(origin, new or old) for (origin, old), new in zip(self._sheets, joined, strict=True)]
        del self._unread[path]

    def _check_keys(self) -> None:
        spec, sheets = self._spec, [sheet for _, sheet in self._sheets]
        label_key = None if spec.label_key == table.FIELDS_ONLY else spec.label_key
        for key, given in (("label_key", label_key), ("split_key", columns.split_key(spec))):
            if given and not sheets:
                cause = next(filter(None, self._unread.values()), "")
                raise UserError(f"data.{key}={given} names no column in {spec.source}. {cause}".strip())
            if given and all(sheet.find(x) is None for sheet in sheets for x in (given, *given.split(","))):
                max(sheets, key=lambda sheet: len(sheet.columns)).column(key, given)

    def _interpret(self, classes: Collection[str]) -> list[Listed]:
        """A table that is unclear about its labels gives none, if another is plain about them."""
        spec, found, unclear = self._spec, [], []

        def add(origin: Origin, sheet: Sheet, among: Collection[str] | None) -> None:
            found.append(tables.interpret(spec, origin, sheet, self._finder.near(origin.path), among))
            self._unread.pop(origin.path, None)

        for origin, sheet in self._sheets:
            try:
                add(origin, sheet, classes or (() if origin.kind in ("joined", "beside") else None))
            except UserError as error:
                if origin.kind not in ("found", "beside") or columns.has_labels(spec, sheet):
                    raise
                self._unread[origin.path] = error
                unclear += [(origin, sheet)] * isinstance(error, columns.Unclear)
        for origin, sheet in unclear if any(listed.is_plain for listed in found) else ():
            if not columns.titled(sheet, range(len(sheet.header))):
                add(origin, sheet, ())
        return found

    def apply(self, by_folders: Rows | None, need_labels: bool) -> tuple[Rows, bool]:
        """The rows, and whether tables gave them. Class folders win, unless `data.label_key` is set."""
        spec = self._spec
        classes = folders.class_names(by_folders) if by_folders and not spec.label_key else set()
        found = self._interpret(classes)
        labelled = [x for x in found if x.labelled and x.origin.kind != "beside"]
        chosen = self._choose(
            [x for x in labelled if not (classes and by_folders) or _refines(x, by_folders)]
        )
        chosen = chosen or [listed for listed in found if listed.origin.kind == "main"]
        rows = tables.merged(spec, chosen, self._finder) if chosen else by_folders
        assert rows is not None
        if chosen and by_folders and not need_labels and not _is_a_bonus(rows, by_folders):
            found = [x._replace(rows=x.rows.without_labels()) for x in found]
            rows, chosen = by_folders.without_labels(), []
        if chosen and by_folders and not rows.trains.any() and _all_train(by_folders, chosen):
            rows = rows.with_split(np.arange(len(rows)), "train")
        others = [x for x in found if not (any(x is y for y in chosen) or leftovers.lists_classes(x, rows))]
        named_roles = {x.origin.role for x in found if x.origin.kind == "named"}
        rows = side_tables.apply(
            spec, rows, others, named_roles, by_class_folders=bool(classes and not chosen)
        )
        if chosen and spec.label_key != table.FIELDS_ONLY:
            rows = rows.noting(doubts=_other_columns(chosen))
            rows = table.labelled(spec, rows, need_labels, functools.partial(self._no_label, chosen, rows))
        used = [*(listed.origin.path for listed in found), *self._joined]
        doubts = leftovers.doubts(spec, self._finder, rows, self._unread, used, bool(self._main))
        return rows.noting(doubts=doubts), bool(chosen)

    def _choose(self, labelled: Sequence[Listed]) -> list[Listed]:
        """The tables of labels for each split."""
        by_role: dict[str | None, list[Listed]] = collections.defaultdict(list)
        for listed in labelled:
            by_role[listed.origin.role].append(listed)
        if "train" in by_role:
            by_role.pop(None, None)  # A table of all the images, which the splits' own tables repeat.
        chosen: list[Listed] = []
        for role, rivals in sorted(by_role.items(), key=lambda item: item[0] is not None):
            named, longest = [x for x in rivals if x.origin.kind == "named"], max(len(x.rows) for x in rivals)
            # A short list of classes may pass for a table of the images 0, 1 and 2.
            rivals = [x for x in rivals if 2 * len(x.rows) > longest or not leftovers.is_numbered(x)]
            rivals = [x for x in rivals if leftovers.stem(x.origin.path).casefold() in roles.EXACT] or rivals
            # Worksheets with one header are parts of one table.
            if not named and len({(x.origin.path, *x.sheet.header) for x in rivals}) > 1:
                names = ", ".join(x.sheet.name.removeprefix(listing.join(self._place, "")) for x in rivals)
                cure = f"Name one, as in {roles.setting(f'{role}_split', rivals[0].origin.path)}."
                raise UserError(
                    f"{self._spec.source} has several tables of labels: {names}. "
                    + (cure if role else "Give one file, with one such table, as the source.")
                )
            all_of_them = chosen[0].rows.image if None in by_role and role else ()
            chosen += [x for x in named or rivals if not np.isin(x.rows.image, all_of_them).all()]
        return chosen

    def _no_label(self, chosen: Sequence[Listed], rows: Rows, row: int) -> str:
        listed, line = tables.locate_row(chosen, rows.image[row])
        said, path = listed.said(line), self._finder.files[rows.image[row]].path
        return f"{listed.where(line)}: {path} has no label{f', only {said[:60]!r}' * bool(said)}."


def _all_train(by_folders: Rows, chosen: Sequence[Listed]) -> bool:
    """Whether only a word in the name of the one table, as in test_results.csv, holds its images out."""
    listed, *others = chosen
    is_by_name = listed.origin.kind == "found" and not (others or listed.columns.splits)
    return is_by_name and bool(by_folders.trains[by_folders.shared_with(listed.rows)[0]].all())


def _other_columns(chosen: Sequence[Listed]) -> list[str]:
    """A doubt, if one table's labels come from a column that is something else in the training table."""
    first = next((listed for listed in chosen if listed.rows.trains.any()), chosen[0])
    titles = ",".join(map(first.sheet.title, first.columns.labels))
    return [
        f"The labels of {listed.origin.path} would be its column {title!r}, but in {first.origin.path} they"
        f" are {titles!r}. Choose one for both, as in {roles.setting('label_key', titles)}."
        for listed in chosen
        for title in map(listed.sheet.title, listed.columns.labels[:1])
        if listed.sheet.header and first.sheet.find(title) in first.columns.unused
    ]


def _refines(listed: Listed, by_folders: Rows) -> bool:
    """Whether a format that states its labels divides the class folders further, as species do families."""
    here, there = by_folders.shared_with(listed.rows)
    if not (listed.sheet.lists and len(here)):
        return False
    ours, theirs = by_folders.labels.take(here), listed.rows.labels.take(there)
    is_single = all(label and len(label) == 1 for label in theirs.values)
    return is_single and len(ours.values) < len(theirs.values) == len(Column.beside([ours, theirs]).values)


def _is_a_bonus(rows: Rows, by_folders: Rows) -> bool:
    """Whether a table has classes, and not captions, and leaves out no training image."""
    trained = by_folders.image[by_folders.trains]
    return bool(np.isin(trained, rows.image).all()) and 2 * len(rows.class_names) <= len(rows)
