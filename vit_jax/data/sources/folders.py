"""Works out what a folder of photos means: which folders are splits, and which are classes."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

_ILLUSTRATIONS = 5  # Pictures that may lie beside the folder that holds a data set.
_NEVER_A_CLASS = re.compile(r"images|imgs|masks|annotations|labels|thumbnails|unlabell?ed", re.IGNORECASE)
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")
_OCCASIONS = {
    *("patient", "study", "series", "case", "scan", "video", "clip", "seq", "sequence", "session", "site"),
    *("camera", "cam", "day", "run", "batch", "year", "date", "hospital", "source", "folder", "directory"),
}


class _Folder(NamedTuple):
    """One that has images directly in it."""

    parts: list[str]  # They end with "", which stands for its images.
    rows: np.ndarray


Tree = dict[str, list[_Folder]]  # By the folder that they are under at some depth; "" for those in none.


def _folders(paths: Sequence[str]) -> list[_Folder]:
    by_folder = Column.of(path[: path.rfind("/") + 1] for path in paths).groups()
    return [_Folder(folder.split("/"), rows) for folder, rows in by_folder.items()]


def _count(folders: Collection[_Folder]) -> int:
    return sum(len(folder.rows) for folder in folders)


def read(spec: Section, paths: Sequence[str], *, need_labels: bool) -> Rows:
    """What the folders alone say. An image in no class folder has no label."""
    guess, found = spec.layout != "plain", _folders(paths)
    depth = _wrappers(found, past_loose=guess and need_labels)
    tree = _by_folder(found, depth)
    notes, stray, level = [], {}, depth
    if depth:
        inside = next(members for name, members in tree.items() if name)
        notes.append(f"The data set is in {'/'.join(inside[0].parts[:depth])}/.")
    if names := _split_folders(spec, tree, depth):
        stray = {name: members for name, members in tree.items() if name not in names}
        splits, level = _classes_of_splits({name: tree[name] for name in names}, depth + 1, guess)
    elif guess and (splits := _splits_inside_classes(tree, depth)):
        notes.append("Each class has its own split folders.")
        level = depth + 1
    else:
        splits = {"train": tree}
    trees = [classes for name, classes in splits.items() if roles.role_of(name) == "train"]
    trees = trees or list(splits.values())
    doubts = list(_doubts(spec, trees[0], level, is_top=level == depth)) if guess else []
    for name, members in stray.items():
        notes.append(f"{_count(members):,} image(s) in {name or '.'}/ are in no split, and are not used.")
        if name and (trees[0].keys() - {""}) & {
            part for folder in members for part in folder.parts[depth + 1 :]
        }:
            doubts.append(
                f"{name}/ has the classes of the splits ({', '.join(names)}), but is not used. Give it a "
                f"role, as in {roles.setting('train_split', name)} (+ joins several), or set "
                f"{roles.setting('ignore', name)}."
            )
    # Without the need, labels are a bonus, and never a reason to leave images out.
    labelled = need_labels or (all("" not in t for t in trees) and any(len(t) > 1 for t in trees))
    parts = [(split, name, members) for split, classes in splits.items() for name, members in classes.items()]
    part = np.repeat(np.arange(len(parts)), [_count(members) for *_, members in parts])
    labels: Column[Label] = Column.of((listing.composed(x),) if x and labelled else None for _, x, _ in parts)
    return Rows(
        np.concatenate([np.sort(np.concatenate([x.rows for x in members])) for *_, members in parts]),
        Column.of(split for split, *_ in parts).take(part),
        labels.take(part),
        notes=tuple(notes),
        doubts=tuple(doubts),
    )


def is_occasion(name: str) -> bool:
    """Whether a name says when or where images were taken, and not what they show."""
    return bool(_DATE.fullmatch(name)) or " ".join(roles.words(name)) in _OCCASIONS


def class_names(rows: Rows) -> set[str]:
    """None, if the folders only hold the images, as images_1/ and images_2/ do."""
    names = {str(name) for name in rows.class_names}
    return names if len(names) > 1 and not all(map(roles.is_container, names)) else set()


def labelled_only(spec: Section, rows: Rows, paths: Sequence[str], need_labels: bool) -> Rows:
    """Leaves out the images in no class folder, unless the data set has no labels at all."""
    has_class = rows.labels.where(bool)
    labelled = set(rows.split.take(has_class).values)
    unlabelled = set(rows.split.values) - labelled
    if not labelled or (need_labels and "train" in map(roles.role_of, unlabelled)):
        if need_labels:
            raise (UserError if rows.doubts and spec.layout == "auto" else NoLabels)(
                " ".join([f"The images in {spec.source} have no labels.", *rows.doubts])
                + " Put each class's images in a folder named after it, or give a table of paths and labels "
                "as the source." * (not rows.doubts)
            )
        return rows
    notes, doubts = [f"{name}/ has no labels, so it is not used." for name in sorted(unlabelled)], []
    if len(loose := rows.image[~has_class & rows.split.where(labelled.__contains__)]):
        notes.append(f"{len(loose):,} image(s) in no class folder, such as {paths[loose[0]]}, are not used.")
        if len(loose) > has_class.sum():
            doubts.append(f"{notes[-1]} Those are most of them. If that is right, set data.layout=accept.")
    return rows.take(np.flatnonzero(has_class)).noting(notes, doubts)


def as_split(paths: Sequence[str], split: str) -> list[str]:
    """Moves the files into a folder named `split`, in the place of any that enclose their classes."""
    depth = _wrappers(found := _folders(paths))
    tree = _by_folder(found, depth)
    depth += len(tree) == 1 and next(iter(tree)).casefold() in roles.EXACT
    return [f"{split}/{path.split('/', depth)[-1]}" for path in paths]


def _by_folder(found: Sequence[_Folder], depth: int) -> Tree:
    tree = collections.defaultdict(list)
    for folder in found:
        tree[folder.parts[min(depth, len(folder.parts) - 1)]].append(folder)
    return dict(tree)


def _wrappers(found: Sequence[_Folder], past_loose: bool = False) -> int:
    """How many lone folders enclose the data set, as unpacking an archive leaves them."""
    depth = 0
    while len((tree := _by_folder(found, depth)).keys() - {""}) == 1:
        name = max(tree)
        inner = _by_folder(found := tree[name], depth + 1)
        loose = max(_count(tree.get("", ())), _count(inner.get("", ())))
        is_data_set = len(inner.keys() - {""}) > ("" in inner) and loose <= _ILLUSTRATIONS * past_loose
        if name.casefold() in roles.EXACT or not is_data_set:
            break
        depth += 1
    return depth


def _roles(names: Collection[str]) -> set[str]:
    return set(filter(None, map(roles.role_of, names)))


def _split_folders(spec: Section, tree: Tree, depth: int) -> list[str]:
    """The folders that are splits: none if "train" is a class, beside "bus" and "car"."""

    def has_folders(name: str) -> bool:
        return "" not in _by_folder(tree[name], depth + 1)

    named = {*roles.EXACT, *roles.named(spec)}
    names = [name for name in tree if name.casefold() in named]
    likely = [name for name in tree if roles.role_of(name) or name in names]
    others = tree.keys() - {"", *likely}
    # seg_train and seg_test are splits, but bullet_train and test_tube among other classes are not.
    are_splits = len(_roles(likely)) > 1 and (
        all(map(roles.is_container, others)) or (len(likely) >= len(others) and any(map(has_folders, likely)))
    )
    if spec.layout != "plain" and are_splits:
        return likely
    return [] if len(names) == 1 and tree.keys() - {"", *names} and not has_folders(names[0]) else names


def _classes_of_splits(splits: Tree, depth: int, guess: bool) -> tuple[dict[str, Tree], int]:
    """Looks through any lone folder, as in train/images/cat/. Also gives the training classes' depth."""
    trees: dict[str, Tree] = {}
    known: set[str] = set()
    levels = []
    for split in sorted(splits, key=lambda name: roles.role_of(name) != "train"):
        level = depth
        while len(tree := _by_folder(splits[split], level)) == 1 and guess and max(tree) not in {"", *known}:
            inner = _by_folder(splits[split], level + 1)
            says_nothing = roles.is_container(max(tree)) or roles.role_of(max(tree)) or max(tree) == split
            if not says_nothing and ("" in inner or not (inner.keys() & known if known else len(inner) > 1)):
                break
            level += 1
        trees[split] = tree
        known = known or tree.keys() - {""}
        levels.append(level)
    return {split: trees[split] for split in splits}, levels[0]


def _splits_inside_classes(tree: Tree, depth: int) -> dict[str, Tree]:
    """For cat/train/, cat/test/, dog/train/ and dog/test/."""
    splits: dict[str, Tree] = collections.defaultdict(dict)
    for name in filter(None, tree):
        for split, members in _by_folder(tree[name], depth + 1).items():
            if not roles.role_of(split) or "" not in _by_folder(members, depth + 2):
                return {}
            splits[split][name] = members
    return dict(splits) if len(_roles(splits)) > 1 else {}


def _doubts(spec: Section, tree: Tree, depth: int, is_top: bool) -> Iterator[str]:
    """Signs that the folders which were taken as classes are something else."""
    inner = {name: _by_folder(tree[name], depth + 1).keys() - {""} for name in tree if name}
    uses = collections.Counter(folder for folders in inner.values() for folder in folders)
    shared = [folder for folder, count in uses.items() if count > max(1, len(inner) / 2)]
    holders = [name for name in inner if len(_roles([*filter(roles.is_only_a_role, inner[name])])) > 1]
    splits = [name for name in inner if roles.is_only_a_role(name) and name.casefold() != "train"]
    odd = [name for name in inner if _NEVER_A_CLASS.fullmatch(name)]
    if holders:
        path = listing.join(spec.source, "/".join(tree[holders[0]][0].parts[: depth + 1]))
        sign = f"{holders[0]!r} holds the splits {roles.some(inner[holders[0]])}. Give {path} as the source"
    elif len(shared) > 1:
        cure = f"set {roles.setting('train_split', '+'.join(inner))}" if is_top else "list them in a table"
        sign = f"they share the subfolders {roles.some(shared)}. To take those as the classes, {cure}"
    elif len(inner) > 1 and len(splits) == len(inner):
        sign = "those look like splits. Sort each one's images into class folders, or give a table of labels"
    elif splits or 0 < len(odd) < len(inner):
        cure = roles.setting("ignore", ",".join(splits or odd))
        sign = f"{roles.some(splits or odd)} may be no class. To do without it, set {cure}"
    elif len(inner) > 1 and all(roles.is_container(name) or is_occasion(name) for name in inner):
        sign = "those look like kinds of files, years, patients or batches. Give a table of the labels"
    else:
        return
    yield (
        f"The classes of {spec.source} would be {roles.some(inner)}, but {sign}. To keep the "
        "classes as they are, set data.layout=accept."
    )
