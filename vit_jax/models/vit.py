"""The Vision Transformer (Eqs. 1 to 4), on pixels or, as a hybrid, on a ResNet's feature map."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax import limits
from vit_jax.components import keys_of
from vit_jax.errors import UserError
from vit_jax.models import layers, merging, positions, resnet
from vit_jax.models.attention import AttentionPool, Sequences, wants_maps
from vit_jax.models.backbone import Backbone, Features, Grid, ImageShape, MatrixShape
from vit_jax.models.blocks import Block, is_watched, run_blocks
from vit_jax.models.conv_stem import ConvStem
from vit_jax.models.merging import Sized
from vit_jax.models.positions import PositionTable, resize_positions
from vit_jax.models.resnet import ResNetStem
from vit_jax.models.vit_config import ViTConfig

Edit = Callable[[jax.Array], jax.Array]


class ViT(Backbone):
    Config: ClassVar[Any] = ViTConfig
    block: ClassVar[type[Block]] = Block
    # Heads and the MLP's hidden units are split, so a block needs one all-reduce after each half.
    # Nothing else is: with FSDP too, XLA (jax 0.10 to 0.12, on CPU at least) silently miscomputes the
    # gradient between two layers in a row that both split their outputs, as a head's would.
    tensor_axes = (
        (r"(attention/(query|key|value)|mlp/(gate|hidden))/(kernel|bias)", -1),
        (r"(attention|mlp)/out/kernel", 0),
    )

    def __call__(
        self,
        images: jax.Array,
        *,
        train: bool = False,
        keys: jax.Array | None = None,
        grid: bool = False,
        edit_patches: Edit | None = None,
    ) -> Features:
        """See `Backbone`. `edit_patches` may change the [batch, patches, width] embeddings."""
        if grid and train and self.config.patch_dropout:
            raise UserError("This objective reads every patch's output; set model.patch_dropout=0.")

        def features(images: jax.Array) -> Features:
            z, shape = self.embed(images, edit_patches, train=train)
            z = self.encode_tokens(z, shape, train=train, keys=keys, every_token=grid)
            pooled, z = self.pool(z)
            if not grid or z.shape[1] < math.prod(shape):  # Only `init` lets a block leave out tokens then.
                return Features(pooled)
            return Features(pooled, z[:, -math.prod(shape) :].reshape(len(z), *shape, -1))

        if train or not self.config.mirror or self.is_initializing():
            return features(images)
        mirrored, own = features(images[:, :, ::-1]), features(images)  # A watcher keeps the last pass.
        return own._replace(pooled=(own.pooled + mirrored.pooled) / 2)

    def encode_only(
        self, images: jax.Array, kept: jax.Array, *, train: bool = False, keys: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """What `pool` gives if only the patches with the [batch, count] indices in `kept` are encoded."""
        subclasses = type(self).__mro__[: type(self).__mro__.index(ViT)]
        if any("__call__" in vars(each) for each in subclasses):
            raise UserError(
                f"{type(self).__name__} cannot encode only some patches. Override embed, encode_tokens or"
                " pool instead of __call__."
            )
        z, shape = self.embed(images, None, train=train)
        return self.pool(self.encode_tokens(z, shape, train=train, keys=keys, kept=kept))

    @nn.compact
    def embed(
        self, images: jax.Array, edit_patches: Edit | None = None, train: bool = False
    ) -> tuple[jax.Array, Grid]:
        """Eq. 1: z_0 = [x_class; x_1 E; ...; x_N E] + E_pos. Gives the tokens, and the patches' grid."""
        config = self.config
        if config.hybrid:
            images = ResNetStem(config, self.execution, name="stem")(images)
        elif config.conv_stem:
            images = ConvStem(config.conv_stem, self.execution, name="stem")(images, train)
        z = layers.PatchEmbedding(config, self.execution, name="patch_embedding")(images)
        if config.patch_norm == "batch":
            z = nn.BatchNorm(not train, momentum=0.9, dtype=self.execution.dtype, name="patch_norm")(z)
        batch, rows, columns, width = z.shape
        limits.TOKENS.check("The patches", rows * columns, "Use a smaller image_size or larger patches.")
        z = z.reshape(batch, rows * columns, width)
        if edit_patches:
            z = edit_patches(z)
        if tokens := self._prefix_tokens(batch, z.dtype):
            z = jnp.concatenate([*tokens, z], axis=1)
        if config.has_position_table and config.position_at == "stem":
            z += PositionTable(config, (rows, columns), name="position")().astype(z.dtype)
        return z, (rows, columns)

    @nn.compact
    def encode_tokens(
        self,
        z: jax.Array,
        shape: Grid,
        *,
        train: bool = False,
        keys: jax.Array | None = None,
        every_token: bool = True,
        kept: jax.Array | None = None,
    ) -> jax.Array:
        """Eqs. 2 and 3, in each block: z' = MSA(LN(z)) + z, and then z = MLP(LN(z')) + z'.

        `kept` is [batch, count] indices of the only patches to encode. If it is None, patch dropout draws.
        With a position table at the stem, `z` may also be any of `embed`'s patches, after its other tokens.
        """
        config = self.config
        if not (self.is_users and train and keys is not None):
            keys = layers.training_keys(config, train, keys)
        positions = self._shared_positions(z, shape, layers.fold(keys, config.depth + 1))
        patches = min(math.prod(shape), z.shape[1] - config.prefix_tokens)
        if kept is None and config.patch_dropout and keys is not None:
            draws = layers.fold(keys, config.depth + 2)
            kept = layers.draw_patches(draws, patches, config.kept_patches(patches))
        if kept is not None:
            if obstacle := config.needs_every_patch:
                raise UserError(f"{obstacle} needs every patch in its place, so it cannot encode a subset.")
            z = layers.select_patches(z, kept, patches)
            if positions is not None:
                positions = jnp.stack([layers.select_patches(part, kept, patches) for part in positions])
        z = self.execution.shard_batch(layers.dropout(z, config.dropout, layers.fold(keys, config.depth)))
        if config.pre_norm:
            z = layers.layer_norm(config, self.execution.dtype, "pre_norm")(z)
        if config.merge_tokens and self.block.__call__ is not Block.__call__:
            raise UserError(
                f"{self.block.__name__} cannot merge tokens, since it overrides __call__. Override"
                " after_attention instead, or set model.merge_tokens=0."
            )
        own_positions = shape if config.position_at == "each_layer" else None
        block = self.block(config, self.execution, train, own_positions, parent=None)
        encoded = self.encode(block, z, keys, positions, shape, every_token)
        have_moved = isinstance(encoded, Sized) or encoded.shape[1] != z.shape[1]
        if have_moved and (every_token or wants_maps(self)) and not self.is_initializing():
            cure = (
                "model.merge_tokens=0 (merge_tokens=0 when loading)"
                if config.merge_tokens
                else "another block"
            )
            raise UserError(
                "Tokens that were merged or left out have no place in the image, which a grid, a layer's"
                f" tokens, attention maps and patch objectives need. Use {cure}."
            )
        return merging.repeated(encoded, z.shape[1]) if isinstance(encoded, Sized) else encoded

    @nn.compact
    def pool(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Eq. 4: y = LN(z_L^0), or another summary of z_L. Gives y, and the tokens that it was taken from."""
        config = self.config
        if config.final_norm == "before_pool":
            z = layers.layer_norm(config, "float32", "final_norm")(z)
        y = self._summary(z)
        if config.final_norm == "after_pool":
            y = layers.layer_norm(config, "float32", "final_norm")(y)
        if config.projection:
            y = nn.Dense(config.projection, use_bias=False, name="projection")(y)
        return y, z

    @nn.nowrap
    def _prefix_tokens(self, batch: int, dtype: Any) -> list[jax.Array]:
        """The learned tokens that go before the patches, each kind as [batch, count, width]."""
        config, width, distinct = self.config, self.config.width, nn.initializers.normal(0.02)
        tokens = []
        if config.has_class_token:
            init = nn.initializers.normal(1e-6) if config.init == "moco" else nn.initializers.zeros
            tokens.append(self.param("class_token", init, (width,)))
        if config.distillation_token:
            tokens.append(self.param("distillation_token", distinct, (width,)))
        if config.registers:
            tokens.append(self.param("registers", distinct, (config.registers, width)))
        return [jnp.broadcast_to(x.astype(dtype), (batch, x.size // width, width)) for x in tokens]

    @nn.nowrap
    def _shared_positions(self, z: jax.Array, shape: Grid, keys: layers.Keys) -> jax.Array | None:
        """What every block is told about the tokens' places, if anything."""
        config = self.config
        if config.position_at == "each_layer_shared":
            return PositionTable(config, shape, name="position")()
        if config.position != "rotary":
            return None
        if z.shape[1] != (count := config.prefix_tokens + math.prod(shape)):
            raise UserError(
                f"model.position=rotary needs all {count} tokens in order, but got {z.shape[1]}. To encode"
                " some of the patches, pass their indices as `kept`."
            )
        return positions.rotations(config, shape, keys)

    @nn.nowrap
    def _summary(self, z: jax.Array) -> jax.Array:
        config = self.config
        if config.pool == "token":
            return z[:, 0].astype(jnp.float32)
        if config.pool == "token_and_distillation":
            # One linear head on both tokens is the same function as the mean of DeiT's two heads.
            return z[:, :2].reshape(len(z), -1).astype(jnp.float32)
        patches = z[:, config.prefix_tokens :]
        if config.pool == "attention":
            return AttentionPool(config, self.execution, name="attention_pool")(patches)
        mean = patches.mean(axis=1, dtype=jnp.float32)
        return jnp.concatenate([z[:, 0], mean], axis=-1) if config.pool == "token_and_mean" else mean

    @nn.nowrap
    def encode(
        self,
        block: Block,
        x: jax.Array,
        keys: layers.Keys,
        positions: jax.Array | None,
        shape: Grid,
        needs_grid: bool,
    ) -> jax.Array | Sized:
        """Runs copies of `block`. The last computes the class token alone, if nothing reads the others."""
        config, last = self.config, self.config.depth - 1
        others_are_read = needs_grid or config.pool != "token" or config.mlp_norm == "batch"
        if others_are_read or self.is_users or is_watched(self):
            return run_blocks(self, block, range(config.depth), x, keys, positions)
        x = run_blocks(self, block, range(last), x, keys, positions)
        return run_blocks(self, block.clone(class_token_only=True), [last], x, keys, positions)

    @classmethod
    def unused_keys(cls, config: ViTConfig) -> dict[str, str]:
        needs = [
            (keys_of(resnet.GroupNormConfig), config.hybrid, "model.hybrid=True"),
            (("position_grid", "position_resize"), config.has_position_table, "model.position=learned"),
            (("rotary_base", "rotary_rescale"), config.position == "rotary", "model.position=rotary"),
            (("layer_scale_init",), config.layer_scale, "model.layer_scale=True"),
            (("lora_on",), bool(config.lora_rank), "model.lora_rank=8"),
        ]
        return {key: setting for keys, is_on, setting in needs if not is_on for key in keys}

    @nn.nowrap
    def has_batch_statistics(self, image: ImageShape) -> bool:
        if self.is_users:
            return super().has_batch_statistics(image)
        return "batch" in (self.config.mlp_norm, self.config.patch_norm) or bool(self.config.conv_stem)

    @nn.nowrap
    def layers_by_depth(self, image: ImageShape) -> list[str]:
        stem = resnet.layer_names(self.config.units, "stem/") if self.config.hybrid else []
        stem += [f"stem/conv_{index}" for index in range(len(self.config.conv_stem))]
        return [*stem, "patch_embedding", *(f"block_{index}" for index in range(self.config.depth))]

    @nn.nowrap
    def layer_groups(self, image: ImageShape) -> list[list[str]]:
        tokens = ["class_token", "distillation_token", "registers"]
        inputs = ["stem", "patch_embedding", "patch_norm", *tokens, "position", "pre_norm"]
        return [inputs, *([name] for name in self.layers_by_depth(image) if name.split("/")[0] not in inputs)]

    @nn.nowrap
    def hidden_matrices(
        self, image: ImageShape, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, MatrixShape]:
        after_pixels = [
            f"{name}/kernel" for name in self.layers_by_depth(image)[1 : len(self.config.conv_stem) + 1]
        ]
        of_stem = {
            name: (math.prod(shapes[name][:-1]), shapes[name][-1]) for name in after_pixels if name in shapes
        }
        return of_stem | super().hidden_matrices(image, shapes)

    @nn.nowrap
    def feature_grid(self, image: ImageShape) -> Grid:
        return self.config.grid(image[:2])

    @nn.nowrap
    def unseen_edge(self, image_size: tuple[int, int]) -> tuple[int, int]:
        (rows, columns), stride = self.config.grid(image_size), self.config.stride
        return max(image_size[0] - rows * stride, 0), max(image_size[1] - columns * stride, 0)

    @nn.nowrap
    def attention_shapes(self, image_size: tuple[int, int]) -> list[Any]:
        config, patches = self.config, math.prod(self.config.grid(image_size))
        return [
            Sequences(count + config.prefix_tokens, config.num_heads, config.width // config.num_heads)
            for count in dict.fromkeys((patches, config.kept_patches(patches)))
        ]

    @nn.nowrap
    def abridged(self) -> tuple[dict[str, Any], dict[str, int]]:
        changes, copies = resnet.abridged(self.config.units)
        if self.config.merge_tokens:  # Each block has its own cost.
            return changes, copies
        return {**changes, "depth": 1}, {**copies, "block_0": self.config.depth}

    @nn.nowrap
    def resized(
        self, params: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int], shapes: Mapping[str, Any]
    ) -> dict[str, Any]:
        config = self.config
        if not all(config.grid(new)):
            raise UserError(f"image_size={new} is smaller than one patch of {config.stride} px; raise it.")
        grid = config.table_grid if config.has_position_table else config.grid
        return resize_positions(params, grid(old), grid(new), config.position_resize)

    @nn.nowrap
    def outline(self) -> str:
        return f"depth {self.config.depth}, width {self.config.width}"
