"""Signs that a table of examples was misread. A doubt stops a new run until a key settles it."""

import collections
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources.table import Column, Rows
from vit_jax.errors import UserError

ACCEPT = "If that is right, set data.layout=accept."
_MASK = re.compile(
    r"[-_ .]?(mask(?!/)|segmentation|trimap|ground[-_ ]?truth|(?<=[-_])(seg|gt)\b|\bgt\b)\w*", re.I
)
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
            f"{names[-1][:60]!r}. If those are measurements, name their column in data.target_key, or choose "
            "another with data.label_key. If they are classes, set data.layout=accept."
        )


def _are_measurements(names: Sequence[str], rows: Rows) -> bool:
    """Many numbers, unless a title says that they are classes or they count up from 0 or 1 with no gap."""
    if len(names) <= 12 or not all(map(_NUMBER.fullmatch, names)):
        return False
    if not all(name.lstrip("+-").isdigit() for name in names):
        return True
    if not (title := rows.label_title) or roles.says_class(title) or roles.is_id(title):
        return False
    numbers = sorted(map(int, names))
    is_counted = numbers[0] in (0, 1) and numbers[-1] - numbers[0] + 1 == len(numbers)
    return not is_counted or bool(_QUANTITIES & {*roles.words(title)})


def about_masks(spec: Section, paths: Sequence[str], is_flat: np.ndarray) -> Iterator[str]:
    """A mask says so in its path or has only a few colours, and there is a photo of the same name."""
    is_named = np.zeros(len(paths), bool)
    if roles.mention(paths, "mask", "seg", "trimap", "truth", "gt"):
        is_named = np.array([bool(_MASK.search(path)) for path in paths])
    if not (is_named.any() or is_flat.any()):
        return
    folders = Column.of(path.rpartition("/")[0] for path in paths).codes
    is_apart = is_named | (np.bincount(folders, ~is_flat) == 0)[folders]
    photos = np.flatnonzero(~is_apart & ~is_flat).tolist()
    places = collections.defaultdict(set)
    for row in photos:
        places[listing.stem(paths[row])].add(folders[row])
    masks = [
        paths[row]
        for row in np.flatnonzero(is_apart | is_flat).tolist()
        if (its := places.get(_MASK.sub("", listing.stem(paths[row])).strip("-_")))
        and (is_apart[row] or folders[row] in its)
    ]
    if len(masks) > max(len(paths) / 50, 2):
        *parts, name = masks[0].split("/")
        word, folder = _MASK.search(listing.stem(name)), _MASK.search("/".join(parts))
        by_name = f"*{found[0]}*" if (found := word or folder) else ""
        own = parts[-1] if parts and is_apart[paths.index(masks[0])] else "*" + posixpath.splitext(name)[1]
        yield (
            f"{len(masks):,} images of {spec.source}, such as {masks[0]}, look like masks of the others. "
            f"Leave them out with {roles.ignoring(spec, by_name or own)}, or name them in data.mask_key for "
            "segmentation. If they are examples, set data.layout=accept."
        )
    elif is_named.all() and is_flat.all() and not spec.image_dir:
        yield (
            f"The images of {spec.source}, such as {paths[0]}, look like masks. Name the photos' folder with "
            "data.image_dir. If they are examples, set data.layout=accept."
        )


def splits_in_paths(rows: Rows, paths: Sequence[str]) -> Column[str]:
    """The role that its folders or its name give each image.

    A name with other words too has a role only beside a twin, as test_1.jpg has beside train_1.jpg.
    """
    if not roles.mention(paths, "test", "val", "dev", "tst", "holdout"):
        return Column.filled("train", len(paths))
    folders = Column.of(path[: path.rfind("/") + 1] for path in paths)
    starts = Column.of(re.sub(r"\d.*", "", path.rpartition("/")[2]) for path in paths)
    names = {name for folder in folders.values for name in folder.split("/")} | {*starts.values}
    trained = [roles.without_roles(name) for name in names if roles.role_of(name) == "train"]
    held = {name for name in names if roles.role_of(name) not in (None, "train")}
    paired = {name for name in held if roles.without_roles(name) in trained}
    plain = {name for name in held - rows.class_names if roles.is_only_a_role(name)} | paired

    def role(folder: str, start: str) -> str:
        found = [start] if start in paired else [name for name in folder.split("/") if name in plain]
        return str(roles.role_of(found[-1])) if found else "train"

    return Column.beside([folders, starts]).map(lambda pair: role(*pair))


def about_paths(spec: Section, rows: Rows, paths: Sequence[str]) -> Iterator[str]:
    """With no held-out split, no training image may say that it belongs to one."""
    if spec.split_key or rows.doubts or len(rows.split.values) > 1:
        return
    is_held = splits_in_paths(rows, paths).where(lambda split: split != "train")
    if is_held.any() and not is_held.all():
        yield (
            f"{spec.source} has no held-out split, but paths such as {paths[int(is_held.argmax())]} name one."
            " To hold those images out, set data.split_key=path. To train on them, set data.split_key=none."
        )


def repeated_ids(rows: Rows) -> Iterator[str]:
    """The fields that look like ids, and that several images share. An id of the class is not one of them."""
    for title, column in rows.fields.items():
        if roles.is_id(title):
            known = np.flatnonzero(column.where(bool))
            ids, labels = column.take(known), rows.labels.take(known)
            if len(ids.values) < len(known) and len(Column.beside([ids, labels]).values) > len(labels.values):
                yield title
