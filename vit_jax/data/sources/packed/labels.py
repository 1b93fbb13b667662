"""Turns what packs say of their images into rows."""

import collections
import dataclasses
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing
from vit_jax.data.fields import wanted
from vit_jax.data.sources import doubts, folders, table
from vit_jax.data.sources.packed.index import Index
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

Indexed = Sequence[tuple[Pack, Index]]


def read(spec: Section, indexed: Indexed, describe: Callable[[int], str]) -> Rows:
    """`image` counts through the images of all the packs, and `describe` names one."""
    if any(index.labels is not None for _, index in indexed) or indexed[0][0].is_parquet:
        rows = _as_given(spec, indexed, describe)
    else:
        rows = _by_folder(spec, indexed)
    fields = [] if wanted(spec) else sorted({x for _, index in indexed for x in index.fields})
    if fields and not rows.class_names:
        doubt = (
            f"{spec.source} would have no labels. If one of these is the label, name it with data.label_key: "
            f"{', '.join(fields)}. If none is, set data.layout=accept."
        )
        return rows.noting(doubts=[doubt])
    return rows.noting(doubts=doubts.about_classes(spec, rows))


def _as_given(spec: Section, indexed: Indexed, describe: Callable[[int], str]) -> Rows:
    split = Column.chain([Column.filled(pack.role or "train", len(index.names)) for pack, index in indexed])
    values = [value for _, index in indexed for value in index.labels or [None] * len(index.names)]
    trained = {str(value) for value, name in zip(values, split.at(), strict=True) if name == "train"}
    absent = {"", *table.words_for_none(spec, trained)}

    def label_of(row: int, value: Any) -> Label:
        if value is None or str(value) in absent:
            return None
        each = value if isinstance(value, list) else ["-1" if value == -1 else value]
        if not all(isinstance(label, int | str) for label in each) or len(set(each)) < len(each):
            raise UserError(
                f"The label of {describe(row)} is {str(value)[:80]}. A label is a whole number, a name, or a "
                "list of different ones. Choose another --label_key."
            )
        return tuple(each)

    rows = Rows(np.arange(len(values)), split, Column.of(map(label_of, range(len(values)), values)))
    try:
        return table.labelled(spec, rows, True, lambda row: f"{describe(row)} has no label.", has_cells=False)
    except NoLabels:
        return rows.without_labels()


def _by_folder(spec: Section, indexed: Indexed) -> Rows:
    """As if the archives were unpacked. With several, one that has no folders is a class, as cat.tar."""
    by_role: dict[str | None, dict[int, str]] = collections.defaultdict(dict)
    series_in = collections.Counter(role for role, _ in {(pack.role, pack.series) for pack, _ in indexed})
    start, is_ignored, notes = 0, listing.ignoring(spec.ignore), []
    for pack, index in indexed:
        if is_class := series_in[pack.role] > 1 and not any("/" in name for name in index.names):
            notes.append(f"Each archive that has no folders, such as {pack.name}, is a class.")
        for row, name in enumerate(index.names, start):
            if not is_ignored(path := posixpath.join(pack.stem * is_class, name)):
                by_role[pack.role][row] = path
        start += len(index.names)
    found = by_role.pop(None, {})
    for role, files in by_role.items():
        found |= dict(zip(files, folders.as_split([*files.values()], str(role)), strict=True))
    if not (paths := [*found.values()]):
        raise UserError(f"data.ignore={spec.ignore} leaves no images in {spec.source}.")
    try:
        rows = folders.labelled_only(spec, folders.read(spec, paths, need_labels=True), paths, True)
    except NoLabels:
        rows = folders.read(spec, paths, need_labels=False)
    masks = doubts.about_masks(spec, [paths[row] for row in rows.image], np.zeros(len(rows), bool))
    return dataclasses.replace(rows.noting(notes[:1], masks), image=np.array([*found])[rows.image])


def declared_names(indexed: Indexed, rows: Rows) -> tuple[str, ...]:
    """What the packs call the classes, if the labels are numbers."""
    declaring = [(pack, index.class_names) for pack, index in indexed if index.class_names]
    if not (declaring and rows.class_names) or any(isinstance(name, str) for name in rows.class_names):
        return ()
    first, names = declaring[0]
    for pack, others in declaring:
        if others != names:
            raise UserError(f"{first.path} and {pack.path} list different classes. Prepare them separately.")
    # TFDS keeps one name a line and refuses two alike, as ImageNet's cranes (a bird and a machine) may be.
    names = [" ".join(name.split()) or str(place) for place, name in enumerate(names)]
    uses = collections.Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} ({place})" for place, name in enumerate(names))
