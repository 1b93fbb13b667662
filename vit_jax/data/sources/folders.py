"""Works out what a folder of photos means: which folders are splits, and which are classes."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.sources.table import FIELDS_ONLY, Column, Label, Rows
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

_ILLUSTRATIONS = 5  # Pictures that may lie beside the folder that holds a data set.
_NEVER_A_CLASS = re.compile(r"images|imgs|masks|annotations|labels|thumbnails|unlabell?ed", re.IGNORECASE)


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
    has_classes = spec.label_key != FIELDS_ONLY
    is_doubted = guess and has_classes and spec.class_folder in (None, "first")
    doubts = list(_doubts(spec, trees[0], level)) if is_doubted else []
    for name, members in stray.items():
        notes.append(f"{_count(members):,} image(s) in {name or '.'}/ are in no split, and are not used.")
        below = {part for folder in members for part in folder.parts[depth:]}
        if name and (trees[0].keys() - {""}) & below:
            joined, path = (
                "+".join(filter(None, [spec.train_split, name])),
                "/".join(members[0].parts[: depth + 1]),
            )
            cure = f"Give it a role, as in {roles.setting('train_split', joined)}, or"
            cure = "Move it into a split, or" if name in trees[0] else cure
            doubts.append(
                f"{name}/ has the classes of the splits ({', '.join(names)}), but is not used. "
                f"{cure} set {roles.ignoring(spec, path)}."
            )
    # Without the need, labels are a bonus, and never a reason to leave images out.
    is_bonus = all("" not in t for t in trees) and any(len(t) > 1 for t in trees)
    labelled = has_classes and (need_labels or is_bonus)
    parts = [(split, name, members) for split, classes in splits.items() for name, members in classes.items()]
    if spec.class_folder in ("last", "all"):
        parts = [
            (split, name and _deeper(spec, name, x), [x]) for split, name, members in parts for x in members
        ]
    part = np.repeat(np.arange(len(parts)), [_count(members) for *_, members in parts])
    labels: Column[Label] = Column.of((listing.composed(x),) if x and labelled else None for _, x, _ in parts)
    return Rows(
        np.concatenate([np.sort(np.concatenate([x.rows for x in members])) for *_, members in parts]),
        Column.of(split for split, *_ in parts).take(part),
        labels.take(part),
        notes=tuple(notes),
        doubts=tuple(doubts),
    )


def _deeper(spec: Section, name: str, folder: _Folder) -> str:
    """The class by `data.class_folder`, of a folder in or under the one called `name`."""
    below = folder.parts[folder.parts.index(name) : -1]
    return below[-1] if spec.class_folder == "last" else "/".join(below)


def class_names(rows: Rows) -> set[str]:
    """None, if the folders only hold the images, as images_1/ and images_2/ do."""
    names = {str(name) for name in rows.class_names}
    return names if len(names) > 1 and not all(map(roles.is_container, names)) else set()


def labelled_only(
    spec: Section, rows: Rows, paths: Sequence[str], need_labels: bool, unread: Sequence[str] = ()
) -> Rows:
    """Leaves out the images in no class folder, unless none has a label. `unread` files gave none."""
    has_class = rows.labels.where(bool)
    labelled = set(rows.split.take(has_class).values)
    unlabelled = set(rows.split.values) - labelled
    if not labelled or (need_labels and "train" in map(roles.role_of, unlabelled)):
        if need_labels:
            hints = [f"None could be read from {path}." for path in unread]
            raise (UserError if rows.doubts and spec.layout == "auto" else NoLabels)(
                " ".join([f"The images in {spec.source} have no labels.", *(rows.doubts or hints)])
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


def _first_fork(found: Sequence[_Folder], depth: int) -> set[str]:
    """The subfolders, past any that are alone."""
    while len(tree := _by_folder(found, depth)) == 1 and "" not in tree:
        depth += 1
    return tree.keys() - {""}


def _doubts(spec: Section, tree: Tree, depth: int) -> Iterator[str]:
    """Signs that the folders which were taken as classes are something else."""
    inner = {name: _by_folder(tree[name], depth + 1).keys() - {""} for name in tree if name}
    forks = {name: _first_fork(tree[name], depth + 1) for name in inner}
    uses = collections.Counter(folder for folders in forks.values() for folder in folders)
    kinds = [x for name in inner for x in inner[name] if not re.search(r"\d", x)]
    are_families = all(
        len(inner[x]) > 1 and {"", x}.isdisjoint(_by_folder(tree[x], depth + 1)) for x in inner
    )
    shared = [folder for folder, count in uses.items() if count > max(1, len(inner) / 2)]
    holders = [name for name in inner if len(_roles([*filter(roles.is_only_a_role, inner[name])])) > 1]
    splits = [name for name in inner if roles.is_only_a_role(name) and name.casefold() != "train"]
    odd = [name for name in inner if _NEVER_A_CLASS.fullmatch(name)]
    if holders:
        path = listing.join(spec.source, "/".join(tree[holders[0]][0].parts[: depth + 1]))
        sign = f"{holders[0]!r} holds the splits {roles.some(inner[holders[0]])}. Give {path} as the source"
    elif masks := [name for name in shared if _NEVER_A_CLASS.fullmatch(name) and name.lower()[0] != "i"]:
        sign = f"each has a folder {masks[0]}. To do without those, set {roles.ignoring(spec, masks[0])}"
    elif len(shared) > 1 and not all(map(roles.is_only_a_role, shared)):
        sign = f"they share the subfolders {roles.some(shared)}. For those, set data.class_folder=last"
    elif len(inner) > 1 and are_families and 2 * len(kinds) > sum(map(len, inner.values())):
        sign = f"they hold the subfolders {roles.some({*kinds})}. For those, set data.class_folder=all"
    elif len(inner) > 1 and len(splits) == len(inner):
        sign = "those look like splits. Sort each one's images into class folders, or give a table of labels"
    elif 0 < len(splits or odd) < len(inner):
        cure = roles.ignoring(spec, ",".join(splits or odd))
        sign = f"{roles.some(splits or odd)} may be no class. To do without it, set {cure}"
    elif len(inner) > 1 and all(roles.is_container(name) or roles.is_occasion(name) for name in inner):
        sign = "those look like kinds of files, years, patients or batches. Give a table of the labels"
    else:
        return
    yield (
        f"The classes of {spec.source} would be {roles.some(inner)}, but {sign}. To keep the "
        "classes as they are, set data.layout=accept."
    )
