"""The tables inside a folder that is given as the source: reads those it needs, and points out the rest."""

import collections
import posixpath
import re
from collections.abc import Sequence

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources import files, tables
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

_MOST_TABLES = 64
# A competition's sample submission has a made-up label for each test image.
_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|citation|requirements", re.IGNORECASE)
_OTHER_FORMATS = (".json", ".xlsx", ".xls", ".ods", ".mat", ".xml", ".parquet", ".pkl", ".npy")


def consult(
    spec: Section,
    root: str,
    found: Sequence[listing.File],
    others: Sequence[str],
    by_folders: files.Reading,
    *,
    need_labels: bool,
) -> files.Reading:
    """Class folders win over tables, unless `data.label_key` names a column."""
    classes = {name for entry in by_folders.entries for name in entry.classes}
    has_classes = len(classes) > 1 and not all(map(roles.is_container, classes))
    shelf = _Shelf(spec, root, found, others, by_folders if has_classes else None)
    hints = [
        f"{path} may hold labels; save them as CSV or JSON Lines."
        for path in shelf.unsupported[:3]
        if need_labels
    ]
    if shelf.paths and (not has_classes or spec.label_key):
        try:
            reading = _from_tables(spec, shelf, need_labels)
        except UserError as error:
            if need_labels:  # A command that can do without labels goes on, with the warning below.
                raise error if spec.label_key else NoLabels(str(error)) from None
            hints.append(f"No labels are read. {error} data.layout=plain silences this.")
        else:
            if reading and (need_labels or _is_a_bonus(reading, by_folders)):
                return reading
    if has_classes:
        return _beside_class_folders(shelf, by_folders, classes)
    return by_folders._replace(cautions=[*by_folders.cautions, *hints])


def _is_a_bonus(reading: files.Reading, by_folders: files.Reading) -> bool:
    """Whether a table has classes, and not captions, and leaves out no training image."""
    trained = {entry.file for entry in by_folders.entries if roles.role_of(entry.split) == "train"}
    classes = {name for entry in reading.entries for name in entry.classes}
    return trained <= {entry.file for entry in reading.entries} and 2 * len(classes) <= len(reading.entries)


class _Shelf:
    """The files that may be tables of images. Notes on single images, or on one class, are not."""

    def __init__(
        self,
        spec: Section,
        root: str,
        found: Sequence[listing.File],
        others: Sequence[str],
        by_classes: files.Reading | None,
    ):
        self.spec, self._root, self._found = spec, root, found
        paths = [
            path
            for path in others
            if path.lower().endswith((*tables.SUFFIXES, *_OTHER_FORMATS))
            and not any(map(listing.is_clutter, path.split("/")))
            and not _NO_LABELS.search(posixpath.basename(path))
        ]
        if paths:
            stems = {_stem(file.path) for file in found}
            classes = (
                {name for entry in by_classes.entries for name in entry.classes} if by_classes else set()
            )
            paths = [p for p in paths if _stem(p) not in stems and not classes & {*p.split("/")[:-1]}]
        paths.sort(key=lambda path: path.count("/"))
        self.unsupported = [path for path in paths if path.lower().endswith(_OTHER_FORMATS)]
        self.paths = [path for path in paths if not path.lower().endswith(_OTHER_FORMATS)][:_MOST_TABLES]

    def read(self, path: str, classes: set[str] | None = None) -> tables.Listed | None:
        """None if it names none of the folder's images."""
        split = roles.role_of_path(path) or "train"
        try:
            return tables.read(self.spec, self._root, path, self._found, split, classes or ())
        except tables.NamesNoImages:
            return None


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _from_tables(spec: Section, shelf: _Shelf, need_labels: bool) -> files.Reading | None:
    read = {path: listed for path in shelf.paths if (listed := shelf.read(path))}
    by_role: dict[str | None, list[str]] = collections.defaultdict(list)
    for path, listed in read.items():
        if listed.labelled:
            by_role[roles.role_of_path(path)].append(path)
    if "train" in by_role:
        by_role.pop(None, None)  # A table of all the images, which the splits' own tables repeat.
    chosen = []
    for paths in by_role.values():
        # A short list of classes may pass for a table of the images 0, 1 and 2.
        longest = max(len(read[path].items) for path in paths)
        paths = [path for path in paths if 2 * len(read[path].items) > longest] if len(paths) > 1 else paths
        paths = [path for path in paths if _stem(path).casefold() in roles.EXACT] or paths
        if len(paths) > 1:
            raise UserError(
                f"{spec.source} has several tables of labels: {', '.join(paths)}. Give one as the source."
            )
        chosen += paths
    if not chosen:
        return None
    reading = tables.combine(spec, [read[path] for path in chosen], need_labels=need_labels)
    reading = _with_listed_splits(reading, {p: listed for p, listed in read.items() if not listed.labelled})
    unread = [_unread(spec, path) for path, listed in read.items() if listed.labelled and path not in chosen]
    return reading._replace(cautions=[*reading.cautions, *unread])


def _beside_class_folders(shelf: _Shelf, reading: files.Reading, classes: set[str]) -> files.Reading:
    """Tables may label a held-out folder that has no classes, or list the splits."""
    class_of = {entry.file: entry.classes for entry in reading.entries}
    split_of = {entry.file: roles.role_of(entry.split) for entry in reading.entries}
    labels: dict[listing.File, tuple[str, ...]] = {}
    lists, notes, cautions = {}, [], []
    for path in shelf.paths:
        try:
            if not (listed := shelf.read(path, classes)):
                continue
        except UserError:
            cautions.append(_unread(shelf.spec, path))
            continue
        items = [item for item in listed.items if item.file in class_of]
        new = {item.file: item.labels for item in items if item.labels and not class_of[item.file]}
        if new:
            labels |= new
            notes.append(listed.note)
        elif listed.has_one_column:
            lists[path] = listed
        elif any(
            class_of[item.file] and (item.labels != class_of[item.file] or _moves(item, split_of[item.file]))
            for item in items
        ):
            cautions.append(_unread(shelf.spec, path))
    reading = reading._replace(
        entries=[entry._replace(classes=labels.get(entry.file, entry.classes)) for entry in reading.entries],
        notes=[*reading.notes, *notes],
        cautions=[*reading.cautions, *cautions[:3]],
    )
    return _with_listed_splits(reading, lists)


def _moves(item: tables.Item, role: str | None) -> bool:
    return role == "train" != roles.role_of(item.split)


def _with_listed_splits(reading: files.Reading, lists: dict[str, tables.Listed]) -> files.Reading:
    """Moves the training images that a list such as test.txt names to that split."""
    trained = {entry.file for entry in reading.entries if roles.role_of(entry.split) == "train"}
    moves = {
        path: moved
        for path, listed in lists.items()
        if (moved := {i.file: i.split for i in listed.items if i.file in trained and _moves(i, "train")})
    }
    targets = [split for moved in moves.values() for split in set(moved.values())]
    if len(targets) > len(set(targets)):
        caution = f"{', '.join(list(moves)[:4])} list several sets of held-out images, so none is used."
        return reading._replace(cautions=[*reading.cautions, caution])
    split_of = {file: split for moved in moves.values() for file, split in moved.items()}
    return reading._replace(
        entries=[entry._replace(split=split_of.get(entry.file, entry.split)) for entry in reading.entries],
        notes=[*reading.notes, *(f"The images that {path} lists are held out." for path in moves)],
    )


def _unread(spec: Section, path: str) -> str:
    return (
        f"{path} lists images with other labels or splits, but is not read. To use it, give "
        f"{listing.join(spec.source, path)} as the source. data.layout=plain silences this."
    )
