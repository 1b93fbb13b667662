"""MAE: encodes a few of an image's patches, and reconstructs the others' pixels with a small decoder."""

import dataclasses
import math
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.components import Above, Between, Count, Layers, Section, Width
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError
from vit_jax.models import Execution, ModelSpec, create_backbone, layers
from vit_jax.models.positions import PositionTable
from vit_jax.objectives.base import Objective, Outcome, Pass, Task, Tree, example_keys

_AS_THE_ENCODER = ("patch_size", "gelu", "norm_eps", "init", "position_grid", "position_resize")


class Decoder(nn.Module):
    spec: Any  # A ViT's ModelSpec.
    execution: Execution
    channels: int

    @nn.compact
    def __call__(self, tokens: jax.Array, kept: jax.Array, grid: tuple[int, int]) -> jax.Array:
        """`tokens` end with the patches in `kept`. Gives every patch's pixels."""
        spec, count, patches = self.spec, kept.shape[1], math.prod(grid)
        z = layers.dense(spec.width, self.execution, "embedding")(tokens)
        mask_token = self.param("mask_token", nn.initializers.normal(0.02), (spec.width,))
        # A matmul, since a scatter is slow on a TPU.
        places = jax.nn.one_hot(kept, patches, dtype=z.dtype).mT
        shown = jnp.matmul(places, z[:, -count:], precision="highest" if z.dtype == jnp.float32 else None)
        filled = jnp.where(places.any(-1, keepdims=True), shown, mask_token) + PositionTable(spec, grid)()
        z = jnp.concatenate([z[:, :-count], filled.astype(z.dtype)], axis=1)
        blocks: Any = create_backbone(spec, self.execution, name="transformer")
        _, z = blocks.pool(blocks.encode_tokens(z, grid))
        outputs = layers.dense(spec.patch_size**2 * self.channels, self.execution, "pixels")
        return outputs(z[:, -patches:]).astype(jnp.float32)


class MAE(Objective):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):
        mask_ratio: Annotated[float, Above(0), Between(0, 0.99)] = 0.75  # The share of patches to hide.
        normalise_targets: bool = True  # Standardise each target patch by its own mean and variance.
        decoder_width: Width = 512  # The width of the decoder's tokens.
        decoder_depth: Layers = 8  # The number of the decoder's blocks.
        decoder_heads: Count = 16  # The number of attention heads in each of the decoder's blocks.
        decoder_mlp_ratio: Annotated[float, Above(0)] = 4.0  # The decoder's MLP width over its width.

        def __post_init__(self) -> None:
            if self.decoder_width % math.lcm(self.decoder_heads, 4):
                raise UserError("objective.decoder_width must be divisible by 4 and by decoder_heads.")

    kept_parts = ("decoder",)

    def __init__(self, spec: Section, task: Task) -> None:
        super().__init__(spec, task)
        self.require_raw_patches()
        model, config = task.model, self.config
        if obstacle := model.needs_every_patch:
            raise UserError(f"{obstacle} needs every patch in its place, but {spec.name} encodes only some.")
        if model.patch_dropout:
            raise UserError("objective.mask_ratio already drops patches; set model.patch_dropout=0.")
        self.seen = task.augmentation.preprocessing_from(task.preprocessing)
        self.grid, self.masked = model.grid(self.seen.size), model.replace(patch_dropout=config.mask_ratio)
        if math.prod(self.grid) < 2:
            raise UserError(f"{spec.name} needs two patches or more. Raise image_size.")
        width, inherited = config.decoder_width, {key: getattr(model, key) for key in _AS_THE_ENCODER}
        size = dict(width=width, depth=config.decoder_depth, num_heads=config.decoder_heads)
        mlp_dim = math.ceil(round(config.decoder_mlp_ratio * width, 6))
        decoder = ModelSpec(**size, **inherited, mlp_dim=mlp_dim, position="sincos_mae", pool="mean")
        self.decoder = Decoder(decoder, task.execution, task.preprocessing.channels)

    @property
    def passes(self) -> list[Pass]:
        """The decoder's output layer costs what a patch projection would."""
        size = self.seen.size
        return [Pass(self.masked, size, "backbone"), Pass(self.decoder.spec, size, "decoder")]

    def init(self, key: jax.Array) -> Tree:
        backbone_key, decoder_key = jax.random.split(key)
        _, variables = self.init_backbone(backbone_key)
        token, kept = jnp.zeros((1, 1, self.task.model.width)), jnp.zeros((1, 1), jnp.int32)
        variables["params"]["decoder"] = self.decoder.init(decoder_key, token, kept, self.grid)["params"]
        return variables

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        (view,), patches = batch["views"], math.prod(self.grid)
        view_keys, mask_keys, keys = (example_keys(part, len(view)) for part in jax.random.split(key, 3))
        kept = layers.draw_patches(mask_keys, patches, self.masked.kept_patches(patches))
        return {"pixels": view, "view_keys": view_keys, "keys": keys, "kept": kept}

    def _predict(self, params: Tree, state: Tree, examples: Tree, train: bool) -> tuple[Tree, Outcome]:
        """The true and the predicted patches, as [batch, patches, pixels], and which were hidden."""
        images = on_device.augment(examples["view_keys"], examples["pixels"], self.views[0], self.seen)
        kept, mode = examples["kept"], {"train": train, "keys": examples["keys"], "method": "encode_only"}
        (pooled, tokens), state = self.run_backbone(params, state, images, kept, **mode)
        guess: Any = self.decoder.apply({"params": params["decoder"]}, tokens, kept, self.grid)
        truth = layers.cut_patches(images, self.task.model.patch_size).reshape(guess.shape)
        hidden = 1 - jax.nn.one_hot(kept, guess.shape[1]).sum(axis=1)
        return {"truth": truth, "guess": guess, "hidden": hidden[..., None]}, Outcome(state, {}, pooled)

    def _mean_and_deviation(self, patches: jax.Array) -> tuple[Any, Any]:
        if not self.config.normalise_targets:
            return 0.0, 1.0
        variance = patches.var(-1, keepdims=True, ddof=min(1, patches.shape[-1] - 1))
        return patches.mean(-1, keepdims=True), jnp.sqrt(variance + 1e-6)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        found, outcome = self._predict(params, state, examples, train=True)
        mean, deviation = self._mean_and_deviation(found["truth"])
        errors = jnp.square(found["guess"] - (found["truth"] - mean) / deviation).mean(-1, keepdims=True)
        return (errors * found["hidden"]).sum() / found["hidden"].sum(), outcome

    def illustrate(self, params: Tree, state: Tree, examples: Tree) -> dict[str, jax.Array]:
        found, _ = self._predict(params, state, examples, train=False)
        truth, hidden, side = found["truth"], found["hidden"], self.task.model.patch_size
        mean, deviation = self._mean_and_deviation(truth)
        title = "Reconstruction" + ", with true patch statistics" * self.config.normalise_targets
        shown = {"Input": jnp.nan, title: found["guess"] * deviation + mean, "Original": truth}
        merged = {name: jnp.where(hidden, patches, truth) for name, patches in shown.items()}
        return {name: layers.join_patches(patches, self.grid, side) for name, patches in merged.items()}
