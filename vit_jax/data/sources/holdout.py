"""Holds examples out, and keeps copies and groups on one side of every split."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.data import order
from vit_jax.data.splits import Split


def hold_out(split: Split, spec: Section, gone: float = 0.0) -> tuple[Split, Split]:
    """What is kept, and what is held out. `gone` is the share that an earlier call has taken."""
    if (share := spec.holdout) == 0:
        return split, split.select(range(0))
    kept = max(split.count - max(round(share * split.count), 1), 1)
    if split.store.shuffled:
        return split.select(range(kept)), split.select(range(kept, split.count))
    if not (split.random_access and split.store.can_stratify):  # Every label would mean every byte.
        return split.sample(0, kept), split.sample(kept, split.count)
    classes = split.labels().reshape(split.count, -1)[:, 0]
    hashes, groups = split.store.holdout_hashes(split.ids), split.store.groups(split.ids)
    if hashes is not None and groups is not None:
        hashes = np.where(groups, order.hash_numbers(groups), hashes)
    draws = np.random.RandomState(0).rand(split.count) if hashes is None else hashes / 2.0**64
    kin = split.kin() if spec.copies == "apart" or groups is not None else None
    kin = np.arange(split.count) if kin is None else kin
    first = np.unique(kin, return_index=True)[1]  # It draws for all its kin.
    held = _stratified(classes[first], (draws[first] - gone) / (1 - gone), share, by_quota=hashes is None)
    for missing in np.setdiff1d(classes, classes[~held[kin]]):  # A group may have all of a rare class.
        held[kin[np.argmax(classes == missing)]] = False
    return split.select(~held[kin]), split.select(held[kin])


def _stratified(classes: np.ndarray, draws: np.ndarray, share: float, by_quota: bool) -> np.ndarray:
    by_class, held = np.lexsort((draws, classes)), np.zeros(len(classes), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        # A quota would push a file out whenever one is added; a threshold on its own hash never does.
        wanted = round(share * len(members)) if by_quota else int((draws[members] < share).sum())
        held[members[: min(max(wanted, 1), len(members) - 1)]] = True
    return held


def apart(splits: Mapping[str, Split], spec: Section) -> tuple[dict[str, Split], list[tuple[str, Split]]]:
    """The splits without the kin of any image that a later role has, and what each has lost."""
    kept, lost = dict(splits), []
    ties: list[dict[str, Any]] = [{role: split.store.groups(split.ids) for role, split in splits.items()}]
    if spec.copies == "apart" and len(splits) > 1:
        ties.append({role: split.checksums() for role, split in splits.items()})
    for role, later in (("train", ("validation", "test")), ("validation", ("test",))):
        is_kin = np.array(False)
        for tie, other in itertools.product(ties, later):
            if tie.get(role) is not None and tie.get(other) is not None:
                is_kin = is_kin | (np.isin(tie[role], tie[other]) & (tie[role] != 0))
        if is_kin.any():
            kept[role] = splits[role].select(~is_kin)
            lost.append((role, splits[role].select(is_kin)))
    return kept, lost
