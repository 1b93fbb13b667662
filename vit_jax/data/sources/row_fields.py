"""The fields of image files: numbers from a table's cells, and masks by a column or by the files' names."""

import collections
import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import fields, listing, roles
from vit_jax.data.fields import MASK
from vit_jax.data.listing import File
from vit_jax.data.sources import leftovers, table
from vit_jax.data.sources.base import Request
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.errors import UserError

_WORDS = r"masks?|labels?|annotations?|segmentations?(?:class)?|segs?|gt|ground[-_ ]?truths?|trimaps?"
_MASK_FOLDER = re.compile(rf"(.*[-_ ])?({_WORDS})([-_ ].*)?", re.IGNORECASE)
_MASK_WORD = re.compile(rf"[-_ .]({_WORDS})$|^({_WORDS})[-_ .]", re.IGNORECASE)
_NO_VALUE = {"", *table.NO_LABEL} - {"-1"}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def mask_files(spec: Section, found: Sequence[File]) -> list[File]:
    """Those that `data.mask_key` matches, or else those whose folder or name says that they are masks."""
    if MASK not in fields.wanted(spec):
        return []
    matches = listing.ignoring(spec.mask_key)
    if named := [file for file in found if matches(file.path)]:
        return named
    # A folder that holds all the images says nothing about any of them.
    common = set.intersection(*({*file.path.split("/")[:-1]} for file in found)) if found else set()
    in_folders = [x for x in found if any(map(_MASK_FOLDER.fullmatch, {*x.path.split("/")[:-1]} - common))]
    return in_folders or [file for file in found if _MASK_WORD.search(listing.stem(file.path))]


def has_only_masks(spec: Section) -> bool:
    """Whether the source is a folder of images and masks, with no class folder or table."""
    names = listing.names_in(root := str(storage.as_path(spec.source)))
    inner = [name for x in filter(roles.role_of, names) for name in listing.names_in(f"{root}/{x}")]
    if spec.layout != "auto" or not any(map(_MASK_FOLDER.fullmatch, [*names, *inner])):
        return False
    found, others = listing.list_files(root, spec.ignore)
    masks = set(mask_files(spec.replace(extra_fields=(MASK,)), found))
    photos = [file.path for file in found if file not in masks]
    if not (masks and photos) or leftovers.candidates([file.path for file in others], spec.ignore):
        return False
    # mask/ beside nomask/ holds a class.
    if not all(roles.is_container(x) or roles.role_of(x) for path in photos for x in path.split("/")[:-1]):
        return False
    with contextlib.suppress(UserError):
        return len(_pair(photos, [file.path for file in masks])) >= 0.9 * len(masks)
    return False


def complete(spec: Section, request: Request, root: str, images: Sequence[File], rows: Rows) -> Rows:
    """The rows that have every field that is asked for, each under its own name."""
    if not (wanted := fields.wanted(spec)):
        return rows
    columns = rows.fields_named(wanted)
    paths = [images[number].path for number in rows.image.tolist()]
    if MASK in wanted and (found := _masks(spec, request, root, paths, columns.get(MASK))):
        columns[MASK] = found
    for name in wanted.keys() - columns.keys():
        error = fields.missing(spec, name, rows.fields)
        raise UserError(f"{error} Nor is there a folder of masks by that name.") if name == MASK else error
    lacking = {name: column.where(_NO_VALUE.__contains__) for name, column in columns.items()}

    def problem(row: int) -> str:
        return f"{paths[row]} has no {next(name for name, lacks in lacking.items() if lacks[row])}."

    # A label marks the complete rows, so that the others are refused or left out as unlabelled ones are.
    marks: Column[Label] = Column([(0,), None], np.any([*lacking.values()], axis=0).astype(np.int32))
    marked = Rows(np.arange(len(rows)), rows.split, marks.take(slice(None)))
    kept = table.labelled(spec, marked, True, problem, are_classes=False)
    rows = dataclasses.replace(rows, fields={**rows.fields, **columns}).take(kept.image).noting(kept.notes)
    return rows.without_labels() if spec.label_key == table.FIELDS_ONLY else rows


def _masks(
    spec: Section, request: Request, root: str, photos: Sequence[str], cells: Column[str] | None
) -> Column[str] | None:
    """The path of each photo's mask, or "" for none."""
    named = [cell for cell in cells.values if cell not in _NO_VALUE] if cells else []
    absent = {file.path for file in listing.describe_all(root, named) if file.size < 0}
    if cells and len(absent) < max(len(named), 1):
        return cells
    found = request.listed[0] if request.is_folder else listing.list_files(root, spec.ignore)[0]
    candidates = [file.path for file in mask_files(spec, found)]
    if cells:  # None is a path from here, so they may be bare names.
        by_name = _pair(sorted(absent), candidates)
        return cells.map(lambda cell: by_name.get(cell, cell))
    if not candidates or (spec.mask_key and not listing.ignoring(spec.mask_key)(candidates[0])):
        return None
    paired = _pair(photos, candidates, spec.mask_key or "")
    return Column.of(paired.get(photo, "") for photo in photos)


def _pair(photos: Sequence[str], masks: Collection[str], pattern: str = "") -> dict[str, str]:
    """Each mask goes to the photo of its name whose folders agree with its own."""
    marks = posixpath.splitext(posixpath.basename(pattern))[0].split("*") if "*" in pattern else []

    def name(path: str) -> str:
        stem = listing.stem(path)
        stem = stem.removeprefix(marks[0]).removesuffix(marks[-1]) if marks else stem
        return _MASK_WORD.sub("", stem).casefold()

    def words(path: str) -> set[str]:
        return {*re.split(r"[-_ /]", path.rpartition("/")[0].casefold())}

    by_name, paired = collections.defaultdict(list), dict[str, str]()
    for photo in photos:
        by_name[name(photo)].append(photo)
    of_photos = set().union(*map(words, photos)) - {""}
    for mask in masks:
        place = words(mask) & of_photos  # Such as its split or its patient.
        if not (nearest := [photo for photo in by_name.get(name(mask), ()) if place <= words(photo)]):
            continue
        if len(nearest) > 1 or nearest[0] in paired:
            problem = (
                f"{mask} could be the mask of {nearest[0]} or of {nearest[1]}"
                if len(nearest) > 1
                else f"{nearest[0]} could have the mask {paired[nearest[0]]} or {mask}"
            )
            raise UserError(
                f"{problem}. Name the masks' folder with data.mask_key and leave the other files out with"
                " data.ignore, or give a table with a column of masks."
            )
        paired[nearest[0]] = mask
    return paired


def values(spec: Section, root: str, rows: Rows) -> dict[str, np.ndarray]:
    """An array for each field, from `complete` rows. Masks are their paths."""
    found = {}
    for name in fields.wanted(spec):
        column = rows.fields[name]
        if name == MASK:
            distinct: list[Any] = [listing.join(root, path) for path in column.values]
        else:
            distinct = _numbers(f"The column {name!r} of {spec.source}", column.values)
        found[name] = fields.column(name, distinct)[column.codes]
    return found


def _numbers(what: str, cells: Sequence[str]) -> list[np.ndarray]:
    """A cell has one number, or a list of them in brackets."""
    commas = [cell for cell in cells if "," in cell and cell[0] not in "[("]
    has_points = any("." in cell for cell in cells)
    marked = [cell for cell in cells if "." in cell] or commas
    may_be_thousands = all(_THOUSANDS.fullmatch(cell.replace(".", ",")) for cell in marked)
    # Decimals that all have three places would be written so for whole numbers too.
    doubtful = marked if may_be_thousands and (not has_points or len(marked) < len(cells)) else []
    doubtful += [cell for cell in cells if cell[0] in "[(" and re.search(r"\d,\d+[\s;]+-?\d", cell)]
    if doubtful:
        raise UserError(
            f"{what} has {doubtful[0][:60]}, whose marks may set off thousands or decimals. Save the numbers"
            " with a decimal point in each, and no other mark."
        )

    def parse(cell: str) -> np.ndarray:
        text = cell.replace("\N{MINUS SIGN}", "-")
        if is_list := text[0] in "[(":
            parts = re.split(r"[\s,;]+", text[1:-1].strip())
        elif has_points:
            parts = [text.replace(",", "") if _THOUSANDS.fullmatch(text) else text]
        else:
            parts = [text.replace(",", ".")]
        try:
            array = np.array(parts, float)
        except ValueError:
            array = np.array([np.nan])
        if not (abs(array) < np.finfo(np.float32).max).all():
            raise UserError(f"{what} has {cell[:60]!r}, which is no number or list of numbers. Correct it.")
        is_whole = all(part.lstrip("+-").isdigit() and len(part) < 10 for part in parts)
        return array.astype(int if is_whole else float).reshape((-1,) * is_list)

    return list(map(parse, cells))
