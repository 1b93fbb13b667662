"""What a model is (`ModelSpec`), apart from how it is run (`Execution`)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vit_jax.errors import UserError, check_choice, check_range

TRANSFORMERS = ("vit", "axial_vit")
FAMILIES = (*TRANSFORMERS, "bit", "resnet", "axial_resnet")
LEARNED_POSITIONS = ("learned", "learned_2d")
CHOICES = {
    "family": FAMILIES,
    "pool": ("token", "mean"),
    "final_norm": ("before_pool", "after_pool", "none"),
    "position": ("none", *LEARNED_POSITIONS, "relative", "sincos", "sincos_big_vision"),
    "position_at": ("stem", "each_layer", "each_layer_shared"),
    "mlp_norm": ("layer", "batch"),
    "gelu": ("tanh", "erf"),
    "init": ("original", "moco", "big_vision"),
    "conv_standardisation": ("std", "variance"),
}


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Everything that decides a model's parameters and outputs. Checkpoints store it as JSON."""

    family: str = "vit"

    # Transformers.
    width: int = 768
    depth: int = 12
    mlp_dim: int = 3072
    num_heads: int = 12
    patch_size: int = 16  # For a hybrid, in cells of the stem's feature map.
    hybrid: bool = False  # A ResNet stem, described by the fields further down, feeds the patches.
    pool: str = "token"
    final_norm: str = "before_pool"
    position: str = "learned"
    position_at: str = "stem"
    mlp_norm: str = "layer"  # "batch" is MoCo v3's ViT-BN.
    gelu: str = "tanh"
    norm_eps: float = 1e-6
    init: str = "original"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0  # The last block's rate; it rises linearly from 0.

    # ResNets, and a hybrid's stem.
    units: tuple[int, ...] = ()  # Residual units in each stage.
    width_factor: float = 1.0
    groups: int = 32
    group_norm_eps: float = 1e-6
    conv_standardisation: str = "std"  # Divide by std + eps, or by sqrt(variance + eps).
    conv_eps: float = 1e-5
    zero_pad_pool: bool = False  # BiT's max-pool: PyTorch ports pad with 0, big_vision with -inf.

    # The classifier on top.
    pre_logits: int = 0  # Width of the tanh layer before the head; 0 has none.
    head_bias: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "units", tuple(self.units))
        for field, valid in CHOICES.items():
            check_choice(f"model.{field}", getattr(self, field), valid)
        for field in ("width", "depth", "mlp_dim", "num_heads", "patch_size", "groups"):
            check_range(f"model.{field}", getattr(self, field), 1)
        for field in ("dropout", "attention_dropout", "drop_path"):
            check_range(f"model.{field}", getattr(self, field), 0, 0.99)
        for field in ("pre_logits", "norm_eps", "group_norm_eps", "conv_eps"):
            check_range(f"model.{field}", getattr(self, field), 0)
        check_range("Each of model.units", min(self.units, default=1), 1)
        if not self.width_factor > 0:
            raise UserError(f"model.width_factor must be above 0, but is {self.width_factor}.")
        if self.is_transformer:
            self._check_transformer()
        elif self.dropout or self.attention_dropout or self.drop_path:
            raise UserError(
                "ResNets have no dropout or stochastic depth; set model.dropout and drop_path to 0."
            )

    def _check_transformer(self) -> None:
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
        if self.family == "axial_vit" and self.pool == "token":
            raise UserError("An axial ViT keeps its grid and has no class token; use model.pool=mean.")

    @property
    def is_transformer(self) -> bool:
        return self.family in TRANSFORMERS

    @property
    def has_batch_norm(self) -> bool:
        return self.mlp_norm == "batch" if self.is_transformer else self.family != "bit"

    @property
    def stride(self) -> int:
        """Pixels along one side of a cell of the feature grid."""
        convolutional = 4 * 2 ** max(len(self.units) - 1, 0)
        if not self.is_transformer:
            return convolutional
        return self.patch_size * (convolutional if self.hybrid else 1)

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns of the feature grid. Convolutions pad; patches drop a ragged edge."""
        patch = self.patch_size if self.is_transformer else 1
        rows, columns = (-(-side // (self.stride // patch)) // patch for side in image_size)
        return rows, columns

    def unseen_edge(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of pixels that lie beyond the last whole patch."""
        rows, columns = (
            max(side - cells * self.stride, 0)
            for side, cells in zip(image_size, self.grid(image_size), strict=True)
        )
        return rows, columns

    def replace(self, **changes: Any) -> "ModelSpec":
        for name in changes:
            check_choice("model option", name, (field.name for field in dataclasses.fields(self)))
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelSpec":
        return cls(**stored)
