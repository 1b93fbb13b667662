"""Signs that a table of examples was misread. A doubt stops a new run until a key settles it."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources.table import Column, Rows
from vit_jax.data.sources.tables import columns
from vit_jax.errors import UserError

ACCEPT = "If that is right, set data.layout=accept."
_MASK = re.compile(r"[-_ .]?(mask|segmentation|trimap|ground[-_ ]?truth|(?<=[-_])(seg|gt)\b|\bgt\b)\w*", re.I)
_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d+)?")
_QUANTITIES = {"age", "count", "score", "weight", "length", "price", "angle", "percent", "value", "days"}


def settle(spec: Section, doubts: Sequence[str]) -> None:
    if doubts and spec.layout == "auto":
        raise UserError("\n".join(dict.fromkeys(doubts)))


def about_classes(spec: Section, rows: Rows) -> Iterator[str]:
    names = sorted(map(str, rows.class_names))
    spellings = collections.defaultdict(list)
    for name in names:
        plain = re.sub(r"(?<=\w)[-_ ]+(?=[^\W\d])", " ", unicodedata.normalize("NFKC", name).casefold())
        spellings[plain.strip(" .,;:'\"") or name].append(repr(name))
    if twins := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
        yield f"{spec.source} has classes that are spelt nearly alike: {'; '.join(twins[:5])}. {ACCEPT}"
    if _are_measurements(names, rows):
        yield (
            f"The {len(rows):,} images of {spec.source} would have {len(names):,} classes, such as "
            f"{names[-1][:60]!r}. If those are measurements, choose another column with "
            f"data.label_key. If they are classes, set data.layout=accept."
        )


def _are_measurements(names: Sequence[str], rows: Rows) -> bool:
    """Many numbers, unless a title says that they are classes or they count up from 0 or 1 with no gap."""
    if len(names) <= 12 or not all(map(_NUMBER.fullmatch, names)):
        return False
    if not all(name.lstrip("+-").isdigit() for name in names):
        return True
    if not (title := rows.label_title) or columns.says_class(title) or columns.is_id(title):
        return False
    numbers = sorted(map(int, names))
    is_counted = numbers[0] in (0, 1) and numbers[-1] - numbers[0] + 1 == len(numbers)
    return not is_counted or bool(_QUANTITIES & {*roles.words(title)})


def about_masks(spec: Section, paths: Sequence[str], is_flat: np.ndarray) -> Iterator[str]:
    """A mask says so in its path or has only a few colours, and there is a photo of the same name."""
    text, is_named = "\n".join(paths).lower(), np.zeros(len(paths), bool)
    if any(
        word in text for word in ("mask", "seg", "trimap", "truth", "gt")
    ):  # Far quicker than the pattern.
        is_named = np.array([bool(_MASK.search(path)) for path in paths])
    is_suspect = is_named.copy()
    if 4 * is_flat.sum() >= len(paths):
        folders = Column.of(path.rpartition("/")[0] for path in paths).codes
        is_suspect |= (np.bincount(folders, ~is_flat) == 0)[folders]
    if 4 * is_suspect.sum() < len(paths):
        return
    photos = {listing.stem(paths[row]) for row in np.flatnonzero(~is_suspect).tolist()}
    masks = [paths[row] for row in np.flatnonzero(is_suspect).tolist()] if photos else []
    masks = [path for path in masks if _MASK.sub("", listing.stem(path)).strip("-_") in photos]
    if 4 * len(masks) >= len(paths):
        word = _MASK.search(listing.stem(masks[0]))
        folder = next(filter(_MASK.search, parts := masks[0].split("/")[:-1]), "".join(parts[-1:]))
        yield (
            f"{len(masks):,} images of {spec.source}, such as {masks[0]}, look like masks of the others. "
            f"Leave them out with {roles.setting('ignore', f'*{word[0]}*' if word else folder)}. If they are "
            "examples, set data.layout=accept."
        )
    elif is_named.all() and is_flat.all() and not spec.image_dir:
        yield (
            f"The images of {spec.source}, such as {paths[0]}, look like masks. Name the photos' folder with "
            "data.image_dir. If they are examples, set data.layout=accept."
        )


def repeated_ids(rows: Rows) -> Iterator[str]:
    """The fields that look like ids, and that several images share. An id of the class is not one of them."""
    for title, column in rows.fields.items():
        if columns.is_id(title):
            known = np.flatnonzero(column.where(bool))
            ids, labels = column.take(known), rows.labels.take(known)
            if len(ids.values) < len(known) and len(Column.beside([ids, labels]).values) > len(labels.values):
                yield title
