"""Mixup and CutMix, on the device, with one draw for the whole batch."""

import jax
import jax.numpy as jnp

from vit_jax.data.specs import Augmentation


def mix(
    key: jax.Array, images: jax.Array, targets: jax.Array, augmentation: Augmentation
) -> tuple[jax.Array, jax.Array]:
    """Blends each image [batch, H, W, C] and its targets [batch, classes] with those of the row before.

    Pairing neighbours moves one image between devices, where reversing the batch would move them all.
    """
    if not augmentation.mixup and not augmentation.cutmix:
        return images, targets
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
    mixed = own * images + (1 - own) * jnp.roll(images, 1, axis=0)
    return mixed.astype(images.dtype), kept * targets + (1 - kept) * jnp.roll(targets, 1, axis=0)


def _box(key: jax.Array, height: int, width: int, area: jax.Array) -> jax.Array:
    """[H, W, 1]: a box of the image's proportions, centred anywhere."""
    centre = jax.random.uniform(key, (2,))
    rows, columns = (
        jnp.abs((jnp.arange(length) + 0.5) / length - centre[axis]) < jnp.sqrt(area) / 2
        for axis, length in enumerate((height, width))
    )
    return rows[:, None, None] & columns[:, None]
