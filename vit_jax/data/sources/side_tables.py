"""What the tables that do not give the labels add: fields, splits, and doubts if they say otherwise."""

import collections
import dataclasses
import posixpath
from collections.abc import Collection, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import roles
from vit_jax.data.sources.table import Column, Rows
from vit_jax.data.sources.tables import Listed, columns
from vit_jax.errors import UserError

Lists = list[tuple[Listed, np.ndarray]]  # Tables, each with the rows that it puts in one split.


def apply(
    spec: Section,
    rows: Rows,
    tables: Sequence[Listed],
    named_roles: Collection[str | None],
    by_class_folders: bool,
) -> Rows:
    """`named_roles` are those whose files the split keys name, which sets their other files aside."""
    tables = [x for x in tables if x.origin.kind == "named" or x.origin.role not in named_roles]
    for listed in tables:
        if listed.origin.kind != "beside":
            rows = _join(spec, rows, listed, by_class_folders)
    by_split = _split_lists(rows, tables, named_roles)
    trained, claimed = by_split.pop("train", []), np.zeros(len(rows), bool)
    trains = rows.trains.sum()
    for split, lists in by_split.items():
        listed, moved = lists[0][0], np.unique(np.concatenate([each for _, each in lists]))
        if listed.origin.kind == "named":
            if claimed[moved].any():
                raise UserError(f"{listed.origin.path} lists images that another split's list has too.")
            claimed[moved] = True
        elif not _are_one_list(lists):
            rows = rows.noting(doubts=[] if "train" in named_roles else [_several(split, lists, len(rows))])
            continue
        elif len(moved) == trains:  # It is about all the images, whatever its name says.
            continue
        elif listed.origin.kind == "beside" or not (listed.columns.splits or _says_its_role(listed, tables)):
            rows = rows.noting(doubts=[_may_hold_out(spec, listed, split)])
        if listed.origin.kind != "beside":
            rows = rows.with_split(moved, split).noting([f"{listed.origin.path} gives the split {split}."])
    return rows.noting(doubts=_unlisted(rows, trained))


def _join(spec: Section, rows: Rows, listed: Listed, by_class_folders: bool) -> Rows:
    """Adds a table's fields, and labels for the images that have none."""
    here, there = rows.shared_with(listed.rows)
    sheet, path = listed.sheet, listed.origin.path
    ours, theirs = rows.labels.take(here), listed.rows.labels.take(there)
    is_new = ours.where(lambda label: label is None) & theirs.where(bool) & by_class_folders
    blank = Column.filled("", len(rows))
    fields = {name: blank.put(here, column.take(there)) for name, column in listed.rows.fields.items()}
    doubt = None
    if not len(here):
        doubt = "labels other images" if listed.labelled and not by_class_folders else None
    elif not listed.rows.doubts and (rivals := _other_labels(spec, listed, rows, by_class_folders)):
        key = roles.setting("label_key", sheet.title(rivals[0]))
        use = key if by_class_folders else f"{sheet.name} as the source"
        doubt = (
            f"gives the images other labels, in {columns.listed(sheet, rivals, 6)}. To use them, give {use}"
        )
    elif not (listed.labelled or fields or listed.origin.role or listed.columns.splits) and len(here) < len(
        rows
    ):
        doubt = "lists some of the images" if listed.rows.split.values == ["train"] else None
    labels = rows.labels.put(here[is_new], theirs.take(is_new))
    return dataclasses.replace(rows, labels=labels, fields={**fields, **rows.fields}).noting(
        listed.rows.notes if len(here) and (listed.labelled or fields) else (),
        [f"{path} is not used, but it {doubt}. To do without it, set {roles.ignoring(spec, path)}."]
        if doubt
        else listed.rows.doubts * bool(len(here)),
    )


def _other_labels(spec: Section, listed: Listed, rows: Rows, by_class_folders: bool) -> list[int]:
    """The columns that may say otherwise than the labels of `rows`."""
    sheet, chosen = listed.sheet, listed.columns
    here, there = rows.shared_with(listed.rows)
    known = rows.labels.take(here).where(bool)
    ours, theirs = rows.labels.take(here[known]), listed.rows.labels.take(there := there[known])
    if any(b and {*a} != {*b} for a, b in Column.beside([ours, theirs]).values) and not ours.matches(theirs):
        return chosen.labels
    if not by_class_folders:
        return []
    if not len(ours):  # A held-out folder, whose labels are not the classes.
        return [c for c in chosen.unused if roles.says_class(sheet.title(c)) and not chosen.labels]
    repeats = [column for column in chosen.unused if ours.matches(sheet.columns[column].take(there))]
    rivals = [column for column in columns.may_be_labels(sheet, chosen.unused) if column not in repeats]
    keys = [sheet.find(key) for key in (spec.group_key, spec.split_key) if key]
    has_a_use = listed.origin.kind != "found" or any(key is not None for key in keys)
    # A column that repeats the folders vouches for them, unless it calls them patients or batches.
    vouches = any(roles.says_class(sheet.title(column)) for column in (*chosen.labels, *repeats)) or any(
        not (roles.is_id(title) or roles.is_occasion(title)) for title in map(sheet.title, chosen.labels)
    )
    rivals = [column for column in rivals if not roles.is_id(sheet.title(column))]
    return columns.titled(sheet, rivals) or ([] if has_a_use or vouches else rivals)


def _split_lists(
    rows: Rows, tables: Sequence[Listed], named_roles: Collection[str | None]
) -> dict[str, Lists]:
    """By split. Only a key can move an image that is held out already."""
    trains, by_split = rows.trains, collections.defaultdict(list)
    for listed in tables:
        here, there = rows.shared_with(listed.rows)
        is_named = listed.origin.kind == "named"
        if listed.origin.role or listed.rows.split.values != ["train"]:
            for split, members in listed.rows.split.take(there).groups().items():
                moved = here[members][trains[here[members]] | is_named]
                if len(moved) and (is_named or roles.role_of(split) not in named_roles):
                    by_split[split].append((listed, np.sort(moved)))
    return by_split


def _are_one_list(lists: Lists) -> bool:
    """Whether they say the same, or are its parts, as cat/test.txt and dog/test.txt are."""
    are_parts = len({posixpath.basename(listed.origin.path) for listed, _ in lists}) == 1 and _are_apart(
        lists
    )
    return are_parts or all(np.array_equal(lists[0][1], moved) for _, moved in lists)


def _are_apart(lists: Lists) -> bool:
    every = np.concatenate([moved for _, moved in lists])
    return len(np.unique(every)) == len(every)


def _says_its_role(listed: Listed, tables: Sequence[Listed]) -> bool:
    """As test_list.txt does, or birds_test.txt beside birds_train.txt. eval_errors.csv does not."""
    path, role = posixpath.splitext(listed.origin.path)[0], listed.origin.role
    twins = (posixpath.splitext(x.origin.path)[0] for x in tables if x.origin.role not in (role, None))
    is_plain = not role or any(map(roles.is_only_a_role, path.split("/"))) or not roles.role_of_path(path)
    return is_plain or roles.without_roles(path) in map(roles.without_roles, twins)


def _several(split: str, lists: Lists, total: int) -> str:
    paths = [listed.origin.path for listed, _ in lists]
    are_parts = _are_apart(lists) and 2 * sum(len(moved) for _, moved in lists) < total
    cure = roles.setting(
        f"{roles.role_of(split) or 'test'}_split", "+".join(paths) if are_parts else paths[0]
    )
    return f"{roles.some(paths)} list several {split} splits. Name one, or join some with +, as in {cure}."


def _may_hold_out(spec: Section, listed: Listed, split: str) -> str:
    path, key = listed.origin.path, "join" if listed.columns.splits else f"{roles.role_of(split)}_split"
    return (
        f"{path} may hold some of the images out of training. If so, set {roles.setting(key, path)}. If not,"
        f" set {roles.ignoring(spec, path)}."
    )


def _unlisted(rows: Rows, trained: Lists) -> list[str]:
    lists = [(listed, moved) for listed, moved in trained if listed.origin[1:3] == ("found", "train")]
    if not lists or not (count := np.delete(rows.trains, np.concatenate([x for _, x in lists])).sum()):
        return []
    paths = [listed.origin.path for listed, _ in (lists if _are_apart(lists) else lists[:1])]
    return [
        f"{count:,} images are in no list of a split. To train only on those that are listed, set "
        f"{roles.setting('train_split', '+'.join(paths))}. To train on all, set data.layout=accept."
    ]
