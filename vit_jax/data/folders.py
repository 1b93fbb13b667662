"""Works out what a folder of photos means: which folders are splits, and which are classes."""

import collections
import logging
import re
from collections.abc import Sequence

from vit_jax.data import files, listing
from vit_jax.data.specs import SourceSpec
from vit_jax.data.splits import ROLE_NAMES, NoLabels, Source

logger = logging.getLogger(__name__)

Tree = dict[str, list[listing.File]]  # Files by the folder that they are under; "" for those in none.
_SPLIT_NAMES = {name for names in ROLE_NAMES.values() for name in names}


def open_folder(
    spec: SourceSpec,
    root: str,
    found: Sequence[listing.File],
    ignored: Sequence[str],
    *,
    need_labels: bool,
    verify: bool,
) -> Source:
    entries, stray = classify(spec, root, found, need_labels=need_labels)
    return files.file_source(spec, root, entries, [*ignored, *(file.path for file in stray)], verify=verify)


def classify(
    spec: SourceSpec, root: str, found: Sequence[listing.File], *, need_labels: bool
) -> tuple[list[files.Entry], list[listing.File]]:
    """Each image with its split and class, and the images that lie outside them all."""
    depth = _wrappers(found)
    tree = _by_folder(found, depth)
    if names := _split_folders(spec, tree, depth):
        splits = {name: _by_folder(tree[name], depth + 1) for name in names}
        stray = [file for name in tree if name not in names for file in tree[name]]
        _warn_ignored(stray, f"outside the split folders ({', '.join(names)})")
    else:
        splits, stray = {"train": tree}, []
    labelled = _is_labelled(root, splits, need_labels)
    entries = []
    for split, classes in splits.items():
        if labelled and (loose := classes.pop("", [])):
            _warn_ignored(loose, "in no class folder")
            stray += loose
        for name, members in classes.items():
            label = (files.composed(name),) if labelled else ()
            entries += [files.Entry(file, split, label) for file in members]
    return entries, stray


def as_split(found: Sequence[listing.File], split: str) -> list[listing.File]:
    """Moves the files into a folder named `split`, in the place of any that enclose their classes."""
    depth = _wrappers(found)
    tree = _by_folder(found, depth)
    depth += len(tree) == 1 and next(iter(tree)).casefold() in _SPLIT_NAMES
    return [file._replace(path=f"{split}/{file.path.split('/', depth)[-1]}") for file in found]


def _by_folder(found: Sequence[listing.File], depth: int) -> Tree:
    tree = collections.defaultdict(list)
    for file in found:
        parts = file.path.split("/", depth + 1)
        tree[parts[depth] if len(parts) > depth + 1 else ""].append(file)
    return dict(tree)


def _wrappers(found: Sequence[listing.File]) -> int:
    """How many lone folders enclose the data set, as unpacking an archive leaves them."""
    depth = 0
    while len(tree := _by_folder(found, depth)) == 1:
        (name,) = tree
        if not name or name.casefold() in _SPLIT_NAMES or "" in _by_folder(found, depth + 1):
            break
        logger.info("Every image is in folders under %r, so looking for classes there.", name)
        depth += 1
    return depth


def _split_folders(spec: SourceSpec, tree: Tree, depth: int) -> list[str]:
    """The folders that are splits: none if "train" is a class, beside "bus" and "car"."""
    asked = (spec.train_split, spec.validation_split, spec.test_split)
    named = {re.sub(r"\[.*\]$", "", text).casefold() for text in asked if text}
    names = [name for name in tree if name.casefold() in _SPLIT_NAMES | named]
    if len(names) == 1 and set(tree) - {"", *names} and "" in _by_folder(tree[names[0]], depth + 1):
        return []
    return names


def _is_labelled(root: str, splits: dict[str, Tree], need_labels: bool) -> bool:
    training = [tree for name, tree in splits.items() if name.casefold() in ROLE_NAMES["train"]]
    trees = training or list(splits.values())
    if not need_labels:  # Labels are a bonus then, never a reason to leave images out.
        return all("" not in tree for tree in trees) and any(len(tree) > 1 for tree in trees)
    if not any(name for tree in trees for name in tree):
        raise NoLabels(
            f"The images in {root} have no labels. Put each class's images in a folder named after it, "
            "or give a CSV file of paths and labels as the source."
        )
    return True


def _warn_ignored(stray: Sequence[listing.File], where: str) -> None:
    if stray:
        logger.warning("Ignoring %s image(s) %s, such as %s.", f"{len(stray):,}", where, stray[0].path)
