"""Masked patch prediction (ViT, Appendix B.1.2)."""

import dataclasses
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from vit_jax.components import Probability, Section
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError
from vit_jax.models.layers import cut_patches
from vit_jax.objectives.base import Objective, Outcome, Task, Tree, example_keys

LEVELS = 8  # 3 bits a channel.
CELLS = {"mean_colour": 1, "colour_grid": 4}  # Colours predicted along each side of a patch.


def draw_corruption(key: jax.Array, patches: int, rate: float) -> Tree:
    """For one image: which patches are scored, which get [mask], and whose embedding each one shows."""
    choice_key, kind_key, other_key = jax.random.split(key, 3)
    scored = jax.random.permutation(choice_key, patches) < max(1, round(rate * patches))
    kind, own = jax.random.uniform(kind_key, (patches,)), jnp.arange(patches)
    other = (own + jax.random.randint(other_key, (patches,), 1, max(patches, 2))) % patches
    swapped = scored & (kind >= 0.8) & (kind < 0.9)
    return {"scored": scored, "masked": scored & (kind < 0.8), "shown": jnp.where(swapped, other, own)}


def colour_classes(pixels: jax.Array, size: int, cells: int) -> jax.Array:
    """[batch, patches, cells * cells] indices of 3-bit mean colours, for pixels in 0 to 255."""
    batch, channels = len(pixels), pixels.shape[-1]
    patches = cut_patches(pixels, size).reshape(batch, -1, size, size, channels)
    # Repeating pixels makes this an area average for sizes that the cells do not divide, such as 14.
    times = cells // math.gcd(size, cells)
    patches = patches.repeat(times, axis=2).repeat(times, axis=3)
    side = size * times // cells
    means = patches.reshape(batch, -1, cells, side, cells, side, channels).mean(axis=(3, 5))
    levels = jnp.clip(means // (256 // LEVELS), 0, LEVELS - 1).astype(jnp.int32)
    return (levels * LEVELS ** jnp.arange(channels)[::-1]).sum(-1).reshape(batch, -1, cells * cells)


class MaskedPatch(Objective):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):
        corruption: Probability = 0.5  # The share of patches that are corrupted, above 0.
        # What is predicted for a corrupted patch: its mean colour, a 4 x 4 grid of colours, or its pixels.
        target: Literal["mean_colour", "colour_grid", "pixels"] = "mean_colour"

        def __post_init__(self) -> None:
            if not self.corruption:
                raise UserError("objective.corruption=0 leaves no patch to predict; set it above 0.")

    def __init__(self, spec: Section, task: Task) -> None:
        super().__init__(spec, task)
        model, channels = task.model, task.preprocessing.channels
        self.require_raw_patches()
        if spec.target != "pixels" and channels > 3:
            raise UserError(
                f"3-bit colours of {channels} channels are too many; use objective.target=pixels."
            )
        self.colours = LEVELS**channels
        pixels = model.patch_size**2 * channels
        outputs = pixels if spec.target == "pixels" else CELLS[spec.target] ** 2 * self.colours
        self.decoder = nn.Dense(outputs, dtype=task.execution.dtype, kernel_init=nn.initializers.zeros)

    def init(self, key: jax.Array) -> Tree:
        keys, width = jax.random.split(key, 3), self.task.model.width
        _, variables = self.init_backbone(keys[0])
        variables["params"]["decoder"] = self.decoder.init(keys[1], jnp.zeros(width))["params"]
        variables["params"]["mask_token"] = 0.02 * jax.random.normal(keys[2], (width,))
        return variables

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        (view,) = batch["views"]
        view_keys, mask_keys, keys = (example_keys(part, len(view)) for part in jax.random.split(key, 3))
        patches = math.prod(self.task.model.grid(view.shape[1:3]))
        corruption = jax.vmap(lambda one: draw_corruption(one, patches, self.config.corruption))(mask_keys)
        return {"pixels": view, "view_keys": view_keys, "keys": keys, **corruption}

    def _targets(self, images: jax.Array) -> jax.Array:
        preprocessing, size = self.task.preprocessing, self.task.model.patch_size
        if self.config.target == "pixels":
            return cut_patches(images, size).reshape(len(images), -1, self.decoder.features)
        pixels = jnp.round(255 * (images * jnp.array(preprocessing.std) + jnp.array(preprocessing.mean)))
        return colour_classes(pixels, size, CELLS[self.config.target])

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        def corrupt(embeddings: jax.Array) -> jax.Array:
            # A matmul, since a gather's gradient is a scatter, which is slow on a TPU.
            shown = (
                jax.nn.one_hot(examples["shown"], embeddings.shape[1], dtype=embeddings.dtype) @ embeddings
            )
            return jnp.where(examples["masked"][..., None], params["mask_token"].astype(shown.dtype), shown)

        task = self.task
        images = on_device.augment(
            examples["view_keys"], examples["pixels"], task.augmentation, task.preprocessing
        )
        targets, scored = self._targets(images), examples["scored"]
        features, state = self.run_backbone(
            params, state, images, train=True, keys=examples["keys"], grid=True, edit_patches=corrupt
        )
        outputs = jnp.asarray(self.decoder.apply({"params": params["decoder"]}, features.grid), jnp.float32)
        if self.config.target == "pixels":
            each = (outputs.reshape(targets.shape) - targets) ** 2
        else:
            each = optax.softmax_cross_entropy_with_integer_labels(
                outputs.reshape(*targets.shape, -1), targets
            )
        loss = (each.mean(-1) * scored).sum() / scored.sum()
        metrics = (
            {} if self.config.target == "pixels" else {"loss_over_chance": loss / math.log(self.colours)}
        )
        return loss, Outcome(state, metrics, features.pooled)
