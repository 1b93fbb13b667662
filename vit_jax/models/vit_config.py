"""The keys of a ViT."""

import dataclasses
import math
from typing import Annotated, ClassVar, Literal

from vit_jax import limits
from vit_jax.components import Above, Between, Count, Layers, Width
from vit_jax.errors import UserError
from vit_jax.models.backbone import Role
from vit_jax.models.resnet import GroupNormConfig

LEARNED_POSITIONS = ("learned", "learned_2d")
FIXED_POSITIONS = ("sincos", "sincos_big_vision", "sincos_mae")
Position = Literal[
    "none", "learned", "learned_2d", "relative", "sincos", "sincos_big_vision", "sincos_mae", "rotary"
]
# "mean" and "attention" have no class token. "patch_mean" has one, which it does not read.
Pool = Literal["token", "mean", "patch_mean", "token_and_mean", "token_and_distillation", "attention"]
Resize = Literal["linear", "bicubic", "bicubic_antialias", "bicubic_offset"]
Adapted = Literal["query", "key", "value", "out", "mlp"]
Switch = Annotated[bool, Role.MEANING]
DropRate = Annotated[float, Between(0, 0.99), Role.RUN]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(GroupNormConfig):
    """The inherited keys describe a hybrid's stem."""

    is_stem: ClassVar[bool] = True

    width: Annotated[Width, Role.SIZE] = 768  # The size of each token's vector.
    depth: Annotated[Layers, Role.SIZE] = 12  # The number of blocks.
    mlp_dim: Annotated[Width, Role.SIZE] = 3072  # The hidden width of each block's MLP.
    num_heads: Annotated[Count, Role.SIZE] = 12  # The number of attention heads. It must divide `width`.
    # The side of a patch in pixels or, after a stem, in cells of its feature map.
    patch_size: Annotated[Count, limits.IMAGE_SIDE, Role.SIZE] = 16
    hybrid: Annotated[bool, Role.SIZE] = False  # A ResNet stem feeds the patches.
    # The widths of 3x3 convolutions before the patches. Each halves the grid.
    conv_stem: Annotated[tuple[Width, ...], Role.MEANING] = ()
    # Outside training, average the features of each image and its mirror image.
    mirror: bool = False
    # How the tokens become one feature vector. See docs/models.md#pooling.
    pool: Annotated[Pool, Role.MEANING] = "token"
    # Where the last LayerNorm is.
    final_norm: Annotated[Literal["before_pool", "after_pool", "none"], Role.MEANING] = "before_pool"
    position: Annotated[Position, Role.MEANING] = "learned"  # The kind of position embedding.
    # Where a learned position embedding is added.
    position_at: Annotated[Literal["stem", "each_layer", "each_layer_shared"], Role.MEANING] = "stem"
    # The norm before each MLP. `batch` gives MoCo v3's ViT-BN.
    mlp_norm: Annotated[Literal["layer", "batch"], Role.SIZE] = "layer"
    # The form of GELU: the tanh approximation, the exact one, or `x * sigmoid(1.702 * x)`.
    gelu: Literal["tanh", "erf", "quick"] = "tanh"
    norm_eps: Annotated[float, Between(0)] = 1e-6  # The epsilon of LayerNorm.
    # Whose initialisation to use: the ViT paper's, MoCo v3's or big_vision's.
    init: Annotated[Literal["original", "moco", "big_vision"], Role.INIT] = "original"
    dropout: DropRate = 0.0  # The dropout rate of the activations.
    attention_dropout: DropRate = 0.0  # The dropout rate of the attention weights.
    drop_path: DropRate = 0.0  # The stochastic depth rate of the last block. It rises linearly from 0.
    # Do not compute the examples that `drop_path` drops. See docs/fast.md#skipping-dropped-examples.
    skip_dropped: Annotated[bool, Role.RUN] = False
    # How many tokens each block merges into others. See docs/models.md#token-merging.
    merge_tokens: Annotated[int, Between(0), limits.TOKENS] = 0
    # The share of each image's patches that training leaves out. See docs/fast.md#patch-dropout.
    patch_dropout: DropRate = 0.0
    # Freeze the backbone, and train adapters of this rank. 0 trains it whole. See docs/training.md#lora.
    lora_rank: Annotated[int, Between(0), limits.WIDTH, Role.INIT] = 0
    # The matrices that get an adapter. `out` is the attention's last, and `mlp` is all of the MLP's.
    lora_on: Annotated[tuple[Adapted, ...], Role.INIT] = ("query", "value")

    # The tokens.
    patch_bias: Switch = True  # Whether the patch projection has a bias.
    # BatchNorm after the patch projection, or WeightNorm on it, as MoCo v3 tried.
    patch_norm: Annotated[Literal["none", "batch", "weight"], Role.MEANING] = "none"
    distillation_token: Switch = False  # Whether a second token follows the class token.
    registers: Annotated[int, Between(0), limits.TOKENS, Role.MEANING] = 0  # The number of register tokens.
    # Their positions.
    class_position: Switch = True  # Whether the class and distillation tokens have learned positions.
    position_grid: tuple[Count, ...] = ()  # The position table's rows and columns, if not the image's.
    position_resize: Resize = "linear"  # How the position table is interpolated to another grid.
    rotary_base: Annotated[float, Above(0)] = 100.0  # For `position=rotary`: the base of the periods.
    # For `position=rotary`: the largest factor by which training scales the coordinates.
    rotary_rescale: Annotated[float, Between(1)] = 1.0
    # The blocks.
    pre_norm: Switch = False  # Add a LayerNorm before the first block.
    key_bias: Switch = True  # Whether the attention's keys have a bias.
    swiglu: Switch = False  # Use a gated MLP in place of the GELU one.
    layer_scale: Switch = False  # Multiply each residual branch by a learned gain.
    layer_scale_init: Annotated[float, Role.INIT] = 1e-5  # The first value of that gain.
    # The width of a linear layer without bias after the pooling, or 0 for none.
    projection: Annotated[int, Between(0), limits.WIDTH, Role.MEANING] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.num_heads:
            divisors = [n for n in range(1, self.width + 1) if self.width % n == 0]
            nearest = min(divisors, key=lambda n: abs(n - self.num_heads))
            raise UserError(
                f"model.num_heads={self.num_heads} does not divide model.width={self.width}; try {nearest}."
            )
        if self.distillation_token and not self.has_class_token:
            raise UserError(
                f"model.distillation_token goes beside a class token, and model.pool={self.pool} has none."
                " Use model.pool=token_and_distillation."
            )
        if self.pool == "token_and_distillation" and not self.distillation_token:
            raise UserError("model.pool=token_and_distillation needs model.distillation_token=True.")
        if self.hybrid and self.conv_stem:
            raise UserError(
                "A hybrid has a ResNet for its stem; set model.conv_stem=() or model.hybrid=False."
            )
        limits.IMAGE_SIDE.check("The stride of model.conv_stem", 2 ** len(self.conv_stem))
        self._check_positions()
        if self.lora_rank and not self.lora_on:
            raise UserError("model.lora_on names no matrix to adapt. Set it to query,value for example.")
        if self.patch_dropout and (obstacle := self.needs_every_patch):
            raise UserError(f"{obstacle} needs every patch in its place; set model.patch_dropout=0.")
        if self.merge_tokens and (obstacle := self.needs_every_patch or self._turns_by_place):
            raise UserError(f"{obstacle} needs every patch in its place; set model.merge_tokens=0.")

    def _check_positions(self) -> None:
        if self.position_at != "stem" and self.position not in LEARNED_POSITIONS:
            raise UserError(f"model.position_at={self.position_at} needs a learned model.position.")
        multiple = 4 if self.position in FIXED_POSITIONS else 2 if self.position == "learned_2d" else 1
        if self.width % multiple:
            raise UserError(f"model.position={self.position} needs a model.width divisible by {multiple}.")
        if self.position == "rotary" and (head_dim := self.width // self.num_heads) % 4:
            raise UserError(
                f"model.position=rotary needs a head size that is divisible by 4, not {head_dim}. Change"
                " model.width or model.num_heads."
            )
        limits.IMAGE_SIDE.check("model.position_grid", max(self.position_grid, default=0))
        limits.TOKENS.check("model.position_grid", math.prod(self.position_grid))
        if len(self.position_grid) not in (0, 2):
            raise UserError(
                f"model.position_grid needs rows and columns, such as (37, 37), not {self.position_grid}."
            )

    @property
    def has_stem(self) -> bool:
        return self.hybrid or bool(self.conv_stem)

    @property
    def has_class_token(self) -> bool:
        return self.pool not in ("mean", "attention")

    @property
    def prefix_tokens(self) -> int:
        """The number of tokens before the patches: class token, distillation token, then registers."""
        return self.has_class_token + self.distillation_token + self.registers

    @property
    def has_position_table(self) -> bool:
        return self.position in (*LEARNED_POSITIONS, *FIXED_POSITIONS)

    @property
    def needs_every_patch(self) -> str | None:
        """The setting, if any, that keeps the blocks from running on some of the patches."""
        if self.position_at != "stem":
            return f"model.position_at={self.position_at}"
        return "model.position=relative" if self.position == "relative" else None

    @property
    def _turns_by_place(self) -> str | None:
        return "model.position=rotary" if self.position == "rotary" else None

    def kept_patches(self, patches: int) -> int:
        """How many of an image's patches training sees."""
        return max(1, math.floor(round(patches * (1 - self.patch_dropout), 6)))

    @property
    def pooled_width(self) -> int:
        is_joined = self.pool in ("token_and_mean", "token_and_distillation")
        return self.projection or self.width * (1 + is_joined)

    def table_grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """The grid of the position table in a model that is made for `image_size`."""
        rows, columns = self.position_grid or self.grid(image_size)
        return rows, columns

    @property
    def stride(self) -> int:
        return self.patch_size * (super().stride if self.hybrid else 2 ** len(self.conv_stem))

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """A ResNet pads, but pooling and patches drop a ragged edge."""
        padding = super().stride - 1 if self.hybrid else 0
        rows, columns = ((side + padding) // self.stride for side in image_size)
        return rows, columns
