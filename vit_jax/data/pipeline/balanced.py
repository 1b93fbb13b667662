"""A training order that draws every class equally often, as a function of (seed, step)."""

import logging

import numpy as np

from vit_jax.data import order
from vit_jax.data.splits import Split, count_labels
from vit_jax.errors import UserError

log = logging.getLogger(__name__)


def _memberships(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Each (class, position) pair once, in that order. An image without labels is in class -1."""
    if not split.store.labels_at_hand:
        log.info(f"Reading the labels of all {split.count:,} training images, to balance the classes.")
    labels = split.labels().reshape(split.count, -1).astype(np.int64)
    counted = labels >= 0
    counted[:, 0] |= ~counted.any(axis=1)
    return np.divmod(np.unique(labels[counted] * split.count + np.nonzero(counted)[0]), split.count)


def class_counts(split: Split, num_classes: int) -> tuple[int, ...]:
    """How many images have each class. It reads every label, however long that takes."""
    classes, _ = _memberships(split)
    return tuple(count_labels(classes, num_classes).tolist())


class BalancedOrder:
    """Each round visits every class once, in a random order, and takes the class's next image.

    A class goes through all its images in a random order before it repeats one.
    """

    def __init__(self, split: Split, distinct: int, seed: int) -> None:
        """`distinct` is the number of draws in a batch."""
        classes, self._members = _memberships(split)
        if classes[-1] < 0:
            raise UserError("data.sampling=balanced needs labels, and the training images have none.")
        _, self._starts, self._sizes = np.unique(classes, return_index=True, return_counts=True)
        self._distinct, self._seed = distinct, seed

    def positions(self, rows: range, step: int) -> np.ndarray:
        draws, count = step * self._distinct + np.asarray(rows) % self._distinct, len(self._sizes)
        rounds, turns = np.divmod(draws, count)
        classes = order.permute(turns, count, order.hash_numbers(self._seed, rounds, -1))
        sizes = self._sizes[classes]
        passes, places = np.divmod(rounds, sizes)
        chosen = order.permute(places, sizes, order.hash_numbers(self._seed, passes, classes))
        return self._members[self._starts[classes] + chosen]
