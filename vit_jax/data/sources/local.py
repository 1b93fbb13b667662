"""The sources that are image files: a folder, and a table."""

import contextlib
import dataclasses
import gc
import os
import posixpath
from collections.abc import Iterator
from typing import Literal

from vit_jax.components import Section
from vit_jax.data import fields, roles
from vit_jax.data.sources import files, folders, leftovers, row_fields, tables
from vit_jax.data.sources.annotations import Annotations
from vit_jax.data.sources.base import BuiltIn, Layout, Request, Unlabelled
from vit_jax.data.sources.packed import inventory
from vit_jax.data.sources.table import FIELDS_ONLY
from vit_jax.data.splits import Source


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Python would search millions of new rows for cycles again and again, though they have none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _for_fields(spec: Section, request: Request) -> tuple[Section, bool]:
    """Fields take the place of labels that are not read. Also gives whether either is needed."""
    if request.need_labels or spec.label_key or not fields.wanted(spec):
        return spec, request.need_labels
    return spec.replace(label_key=FIELDS_ONLY), True


class TableFile(BuiltIn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        # None works these out, and refuses if there is doubt.
        image_key: str | None = None  # The table's column that names the images.
        image_dir: str | None = None  # The folder that the images are in, relative to the table.
        label_key: str | None = None  # The column with the label, or several with commas between.
        split_key: str | None = None  # The column with each row's split, `path` or `none`.
        # The column, such as a patient's id, whose images stay on one side. Or `folder`, or `none`.
        group_key: str | None = None
        join: str | None = None  # More tables, with commas between, whose columns are added by image or id.
        ignore: str | None = None  # Files and folders to do without, as in `masks,*.xml`.
        encoding: str | None = None  # Of tables that are not in UTF-8. None is Windows-1252.
        label_separator: str | None = None  # What separates labels in one cell: any text, `space` or `none`.
        # What to do with examples labelled `nan`, `-1` or the like. `keep` makes those words classes.
        unlabelled: Unlabelled = "refuse"
        layout: Layout = "auto"
        skip_unreadable: bool = False

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        return text.lower().endswith(tables.SUFFIXES)

    @_collector_paused()
    def open(self, request: Request) -> Source:
        (spec, is_needed), (root, name) = _for_fields(self.spec, request), os.path.split(request.path)
        finder, paths = tables.Finder(spec, root, None), [name, *leftovers.beside(spec, root, name)]
        rows, _ = Annotations(spec, finder, paths, name).apply(None, is_needed)
        rows = row_fields.complete(spec, request, root, finder.files, rows)
        return files.open_rows(spec, request, root, finder.files, rows)


class Folder(BuiltIn):
    @dataclasses.dataclass(frozen=True)
    class Config(TableFile.Config):
        """A folder may hold tables."""

        # Which folder names an image's class: the `first`, the `last`, or `all` of them joined by `/`.
        class_folder: Literal["first", "last", "all"] = "first"

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return bool(request.listed[0])

    @_collector_paused()
    def open(self, request: Request) -> Source:
        (spec, is_needed), root = _for_fields(self.spec, request), str(request.path)
        found, others = request.listed
        if masks := set(row_fields.mask_files(spec, found)):
            found = [file for file in found if file not in masks] or found
        rows = folders.read(spec, [file.path for file in found], need_labels=request.need_labels)
        paths = leftovers.candidates([file.path for file in others], spec.ignore) * (spec.layout != "plain")
        from_tables, images, unread = False, found, paths[:1]
        if paths or spec.join or self.spec.label_key or tables.columns.split_key(spec):
            finder = tables.Finder(spec, root, found)
            paths, doubts = leftovers.without_notes(spec, finder, rows, paths)
            rows, from_tables = Annotations(spec, finder, paths).apply(rows, is_needed)
            rows, images = rows.noting(doubts=doubts * (not from_tables)), finder.files
        if not from_tables:
            rows = folders.labelled_only(
                spec, rows, [file.path for file in found], request.need_labels, unread
            )
        rows = rows.noting(doubts=inventory.beside_images(request))
        rows = row_fields.complete(spec, request, root, images, rows)
        used = {images[number].path for number in rows.image.tolist()}
        used.update(rows.fields[fields.MASK].values if fields.MASK in rows.fields else ())
        unused = [file.path for file in request.listed[0] if file.path not in used]
        if (from_tables or masks) and unused:
            where = roles.some({posixpath.dirname(path) + "/" for path in unused}, 3)
            rows = rows.noting([f"{len(unused):,} images in {where} are not used."])
        source = files.open_rows(spec, request, root, images, rows)
        return dataclasses.replace(source, ignored=(*(file.path for file in others), *unused))
