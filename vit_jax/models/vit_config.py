"""The keys of a ViT."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from vit_jax.components import Between, Count
from vit_jax.errors import UserError
from vit_jax.models.backbone import Role
from vit_jax.models.resnets.residual import GroupNormConfig

LEARNED_POSITIONS = ("learned", "learned_2d")
Position = Literal["none", "learned", "learned_2d", "relative", "sincos", "sincos_big_vision"]
DropRate = Annotated[float, Between(0, 0.99), Role.RUN]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(GroupNormConfig):
    """The inherited keys describe a hybrid's stem."""

    is_stem: ClassVar[bool] = True

    width: Annotated[Count, Role.SIZE] = 768
    depth: Annotated[Count, Role.SIZE] = 12
    mlp_dim: Annotated[Count, Role.SIZE] = 3072
    num_heads: Annotated[Count, Role.SIZE] = 12
    patch_size: Annotated[Count, Role.SIZE] = 16  # For a hybrid, in cells of the stem's feature map.
    hybrid: Annotated[bool, Role.SIZE] = False  # A ResNet stem feeds the patches.
    pool: Annotated[Literal["token", "mean"], Role.MEANING] = "token"
    final_norm: Annotated[Literal["before_pool", "after_pool", "none"], Role.MEANING] = "before_pool"
    position: Annotated[Position, Role.MEANING] = "learned"
    position_at: Annotated[Literal["stem", "each_layer", "each_layer_shared"], Role.MEANING] = "stem"
    mlp_norm: Annotated[Literal["layer", "batch"], Role.SIZE] = "layer"  # "batch" is MoCo v3's ViT-BN.
    gelu: Literal["tanh", "erf"] = "tanh"
    norm_eps: Annotated[float, Between(0)] = 1e-6
    init: Annotated[Literal["original", "moco", "big_vision"], Role.INIT] = "original"
    dropout: DropRate = 0.0
    attention_dropout: DropRate = 0.0
    drop_path: DropRate = 0.0  # The last block's rate; it rises linearly from 0.

    def __post_init__(self) -> None:
        if self.width % self.num_heads:
            divisors = [n for n in range(1, self.width + 1) if self.width % n == 0]
            nearest = min(divisors, key=lambda n: abs(n - self.num_heads))
            raise UserError(
                f"model.num_heads={self.num_heads} does not divide model.width={self.width}; try {nearest}."
            )
        if self.position_at != "stem" and self.position not in LEARNED_POSITIONS:
            raise UserError(f"model.position_at={self.position_at} needs a learned model.position.")
        multiple = {"learned_2d": 2, "sincos": 4, "sincos_big_vision": 4}.get(self.position, 1)
        if self.width % multiple:
            raise UserError(f"model.position={self.position} needs a model.width divisible by {multiple}.")

    @property
    def stride(self) -> int:
        return self.patch_size * (super().stride if self.hybrid else 1)

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Convolutions pad, but patches drop a ragged edge."""
        rows, columns = (
            -(-side // (self.stride // self.patch_size)) // self.patch_size for side in image_size
        )
        return rows, columns
