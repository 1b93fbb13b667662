"""DINOv2: DINO, with iBOT's loss on masked patches, and KoLeo, which spreads the images' features apart."""

import dataclasses
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from vit_jax.components import Between, Probability, Section
from vit_jax.errors import UserError
from vit_jax.models.layers import pick
from vit_jax.objectives.base import Outcome, Task, Tree, example_keys
from vit_jax.objectives.dino import DINO, Area
from vit_jax.objectives.siamese import Temperature, unit
from vit_jax.objectives.swav import sinkhorn

_BLOCKS = 16  # Far more than a mask needs.


def block_order(key: jax.Array, count: jax.Array, grid: tuple[int, int]) -> jax.Array:
    """The patches, in the order in which random rectangles of 4 to `count` patches cover them."""
    size, aspect, *places = jax.random.uniform(key, (4, _BLOCKS, 1))
    area, stretch = 4 + size * jnp.maximum(count - 4, 0), 0.3 ** (aspect - 0.5)
    inside = []
    for side, place, factor in zip(grid, places, (stretch, 1 / stretch), strict=True):
        length = jnp.round(jnp.sqrt(area) * factor).clip(1, side)
        offsets = jnp.arange(side) - jnp.floor(place * (side - length + 1))
        inside.append((offsets >= 0) & (offsets < length))
    covers = (inside[0][:, :, None] & inside[1][:, None]).reshape(_BLOCKS, -1)
    return jnp.argsort(jnp.where(covers.any(axis=0), covers.argmax(axis=0), _BLOCKS))


def koleo(features: jax.Array) -> jax.Array:
    """The mean of -log(distance to the nearest other row), for [rows, ..., width] features made unit."""
    rows = jnp.moveaxis(unit(features), 0, -2)
    # Differences, since the cosines of a new network's features may all round to 1.
    squares = jnp.square(rows[..., None, :] - rows[..., None, :, :]).sum(-1)
    nearest = jnp.where(jnp.eye(len(features), dtype=bool), jnp.inf, squares).min(-1)
    return -jnp.log(jnp.sqrt(nearest + 1e-16) + 1e-8).mean()


class DINOv2(DINO):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(DINO.Config):
        teacher_temperature: tuple[Temperature, Temperature] = (0.04, 0.07)  # Before and after its warm-up.
        momentum: Probability = 0.992  # The teacher's first momentum. It rises to 1 on a cosine.
        local_area: tuple[Area, Area] = (0.05, 0.32)  # The least and most of the image in a small crop.
        mask_share: tuple[Area, Area] = (0.1, 0.5)  # The least and most of a masked crop that is hidden.
        ibot_weight: Annotated[float, Between(0)] = 1.0  # The weight of the loss on hidden patches.
        koleo_weight: Annotated[float, Between(0)] = 0.1  # The weight of KoLeo on each large crop.
        # KoLeo finds neighbours among this many images, or the nearest number that divides the batch.
        koleo_group: Annotated[int, Between(2)] = 64
        patch_head: bool = False  # Give the patches a head of their own.
        sinkhorn: bool = False  # Balance the teacher's choices over the batch, instead of centring them.

    kept_parts = ("mask_token",)

    def __init__(self, spec: Section, task: Task) -> None:
        super().__init__(spec, task)
        config, rows = self.config, task.batch_size // task.microbatches
        if not task.model.is_transformer or task.model.has_stem:
            raise UserError("Hiding patches needs a ViT with no stem. Use objective.name=dino.")
        if config.sinkhorn and task.microbatches > 1:
            raise UserError("microbatch_size cannot be exact with Sinkhorn. Set objective.sinkhorn=False.")
        divisors = (n for n in range(2, task.batch_size + 1) if task.batch_size % n == 0)
        self.group = min(divisors, key=lambda n: abs(n - config.koleo_group), default=1)
        if config.koleo_weight and rows % self.group:
            cure = f"objective.koleo_group={rows}" if rows > 1 else "objective.koleo_weight=0"
            raise UserError(
                f"KoLeo compares groups of {self.group} images, so microbatch_size is exact only if it is a"
                f" multiple of that. Change it, or set {cure}."
            )
        self.grid = task.model.grid(task.view_size)
        self.patch_head = "patch_projector" if config.patch_head else "projector"

    @classmethod
    def unused_keys(cls, config: Any) -> dict[str, str]:
        return {"centre_momentum": "objective.sinkhorn=False"} if config.sinkhorn else {}

    @property
    def rate_multipliers(self) -> dict[str, Any]:
        multipliers = super().rate_multipliers
        return multipliers | {"mask_token": multipliers["backbone"]}

    def init(self, key: jax.Array) -> Tree:
        variables, token = super().init(key), jnp.zeros(self.task.model.width)
        params = variables["params"]
        params["mask_token"] = {"embedding": token}
        if self.config.patch_head:
            params[self.patch_head] = self.head.init(jax.random.fold_in(key, 2), token)["params"]
        elif len(params["projector"]["dense_0"]["kernel"]) != len(token):
            raise UserError("The features and the patches differ in width. Set objective.patch_head=True.")
        return variables

    def init_state(self, variables: Tree) -> Tree:
        state = super().init_state(variables)
        sums = state["this_batch"] | {"patch_logits": state["centre"], "patches": jnp.zeros(())}
        return state | {"patch_centre": state["centre"], "this_batch": sums, "last_batch": sums}

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        """One large crop of each image is masked. `hidden` indexes both crops' patches, padded with -1."""
        key, view_key, share_key, block_key = jax.random.split(key, 4)
        size, patches = len(batch["views"][0]), math.prod(self.grid)
        least, most = sorted(self.config.mask_share)
        shares = least + (most - least) * (jax.random.permutation(share_key, size) + 0.5) / size
        counts, slots = jnp.round(shares * patches).clip(1), math.ceil(most * patches)
        order = jax.vmap(block_order, (0, 0, None))(example_keys(block_key, size), counts, self.grid)
        hidden = order[:, :slots] + patches * jax.random.randint(view_key, (size, 1), 0, 2)
        hidden = jnp.where(jnp.arange(slots) < counts[:, None], hidden, -1)
        return super().prepare(batch, key) | {"hidden": hidden}

    def targets(self, logits: jax.Array, centre: jax.Array, step: jax.Array, real: Any = None) -> jax.Array:
        if not self.config.sinkhorn:
            return super().targets(logits, centre, step)
        rows, where = jax.lax.collapse(logits, 0, 2), None if real is None else real.reshape(-1, 1)
        return sinkhorn(rows, self.teacher_temperature(step), 3, where).reshape(logits.shape)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        config, real = self.config, examples["hidden"] >= 0
        chosen = jax.nn.one_hot(examples["hidden"], 2 * math.prod(self.grid))

        def hide(patches: jax.Array) -> jax.Array:
            token = params["mask_token"]["embedding"].astype(patches.dtype)
            return jnp.where(chosen.any(axis=1).reshape(len(patches), -1, 1), token, patches)

        def patch_logits(weights: Tree, grid: Any) -> jax.Array:
            tokens = pick(chosen.astype(grid.dtype), jax.lax.collapse(grid, 1, 4))
            return self.project(weights[self.patch_head], tokens)[1]

        teacher, student, state = self.encode_large(params, state, examples, grid=True, edit_patches=hide)
        dino, outcome = self.match_views(params, state, examples, step, teacher.pooled, student.pooled)
        taught = patch_logits(state["average"], teacher.grid)
        log_q = jax.nn.log_softmax(patch_logits(params, student.grid) / config.temperature)
        each = -(self.targets(taught, state["patch_centre"], step, real) * log_q).sum(-1)
        ibot = each.mean(axis=1, where=real).mean() / 2  # The crop with no mask counts as 0.
        loss, losses = dino + config.ibot_weight * ibot, {"dino_loss": dino, "ibot_loss": ibot}
        if config.koleo_weight and self.group > 1:
            # A group's images lie evenly spaced in the batch, as a microbatch's do, so none is split.
            losses["koleo_loss"] = koleo(student.pooled.reshape(self.group, -1, *student.pooled.shape[1:]))
            loss += config.koleo_weight * 2 * losses["koleo_loss"]
        found = {"patch_logits": taught.sum(axis=(0, 1), where=real[..., None]), "patches": real.sum()}
        sums = outcome.state["this_batch"]
        sums = sums | {name: sums[name] + x for name, x in found.items()}
        return loss, Outcome(outcome.state | {"this_batch": sums}, outcome.metrics | losses, outcome.features)

    def after_update(self, params: Tree, state: Tree, next_step: jax.Array) -> tuple[Tree, Tree]:
        sums, centre = state["this_batch"], state["patch_centre"]
        centre += (1 - self.config.centre_momentum) * (sums["patch_logits"] / sums["patches"] - centre)
        return super().after_update(params, state | {"patch_centre": centre}, next_step)
