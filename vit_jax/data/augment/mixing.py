"""Mixup and CutMix, on the device, with one draw for the whole batch."""

from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.data.augment.spec import Augmentation

Labelled = tuple[jax.Array, jax.Array]  # Images [batch, H, W, C] and their targets [batch, classes].


def partners(rows: Any) -> Any:
    """For each row of these arrays, the row before.

    Pairing neighbours moves one image between devices, where reversing the batch would move them all.
    """
    return jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), rows)


def mix(key: jax.Array, examples: Labelled, others: Labelled, augmentation: Augmentation) -> Labelled:
    """Blends each example with the same row of `others`."""
    if not augmentation.mixes:
        return examples
    (images, targets), (other_images, other_targets) = examples, others
    choice_key, share_key, box_key = jax.random.split(key, 3)
    both = augmentation.mixup and augmentation.cutmix
    cuts = jax.random.bernoulli(
        choice_key, augmentation.cutmix_share if both else float(augmentation.cutmix > 0)
    )
    alpha = jnp.where(cuts, augmentation.cutmix, augmentation.mixup).astype(jnp.float32)
    share = jax.random.beta(share_key, alpha, alpha)
    own = jnp.maximum(share, 1 - share)  # So that a row is still mostly the example that it was.
    if augmentation.cutmix:
        own = jnp.where(cuts, ~_box(box_key, images.shape[1], images.shape[2], 1 - share), own)
    kept = own.mean()  # What a box really covers, once the edges have clipped it.
    mixed = own * images + (1 - own) * other_images
    return mixed.astype(images.dtype), kept * targets + (1 - kept) * other_targets


def _box(key: jax.Array, height: int, width: int, area: jax.Array) -> jax.Array:
    """[H, W, 1]: a box of the image's proportions, centred anywhere."""
    centre = jax.random.uniform(key, (2,))
    rows, columns = (
        jnp.abs((jnp.arange(length) + 0.5) / length - centre[axis]) < jnp.sqrt(area) / 2
        for axis, length in enumerate((height, width))
    )
    return rows[:, None, None] & columns[:, None]
