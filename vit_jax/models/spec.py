"""What a model is (`ModelSpec`), apart from how it is run (`Execution`), and the papers' names for models."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from vit_jax import components, limits, migrations
from vit_jax.components import Between, Kind, Section
from vit_jax.errors import unknown
from vit_jax.models.axial_resnet import AxialResNet
from vit_jax.models.axial_vit import AxialViT
from vit_jax.models.backbone import Backbone, Role
from vit_jax.models.execution import Execution
from vit_jax.models.resnet import BiT, ResNet
from vit_jax.models.vit import ViT


class _Backbones(Kind):
    def cure(self, names: Iterable[str]) -> str:
        return f"use a model of the family {' or '.join(names)}"


BACKBONES = _Backbones(
    "model.family",
    dict(vit=ViT, axial_vit=AxialViT, bit=BiT, resnet=ResNet, axial_resnet=AxialResNet),
    Backbone,
)
FAMILIES = tuple(BACKBONES.built_in)


class ModelSpec(Section):
    """Everything that decides a model's parameters and outputs. Checkpoints store it as JSON."""

    KINDS = (BACKBONES,)

    family: str = "vit"  # The kind of backbone. See docs/extending.md#a-backbone for your own.
    # The width of a tanh layer before the head, or 0 for none.
    pre_logits: Annotated[int, Between(0), limits.WIDTH, Role.RUN] = 0
    head_bias: Annotated[float, Role.RUN] = 0.0  # The initial bias of the head.

    def __getattr__(self, name: str) -> Any:
        """Also what the family's `Config` has beside its keys, so that a layer takes either of the two."""
        if name.startswith("_") or name in self.built_in_keys():
            return super().__getattr__(name)
        return getattr(self.chosen()[0].config, name)

    @property
    def backbone(self) -> Backbone:
        """An unbound module, which answers questions about the model."""
        return self.chosen()[0].component(self, parent=None)

    @property
    def is_transformer(self) -> bool:
        return issubclass(self.chosen()[0].component, ViT)

    @property
    def has_batch_norm(self) -> bool:
        return self.backbone.has_batch_statistics((224, 224, 3))

    def grid(self, image_size: tuple[int, int]) -> Any:
        """Rows and columns of the feature grid, if the backbone has one."""
        return self.backbone.feature_grid((*image_size, 3))

    def unseen_edge(self, image_size: tuple[int, int]) -> tuple[int, int]:
        return self.backbone.unseen_edge(image_size)

    def keys_of(self, *roles: Role) -> list[str]:
        """The keys with one of `roles`, among those that this model uses."""
        used = self.used_keys()
        return [key for key in components.marked(self.declared_keys(), *roles) if key in used]

    def is_default(self, key: str) -> bool:
        return getattr(self, key) == self.declared_keys()[key].default

    def extends(self, other: "ModelSpec") -> bool:
        """Whether this is a user's subclass of another family, and so can start from its weights."""
        is_subclass = isinstance(self.backbone, type(other.backbone)) and self.family != other.family
        return is_subclass and self.backbone.is_users

    def constants(self) -> list[str]:
        """The keys with no role: they change what the weights compute, but training absorbs the change."""
        return [key for key in self.used_keys() if key not in ("family", *self.keys_of(*Role))]

    def for_new_run(self) -> Self:
        """Without what belonged to the run that trained it: dropout and the head's options."""
        return self.replace(**{key: self.declared_keys()[key].default for key in self.keys_of(Role.RUN)})

    def without_adapters(self) -> Self:
        """The model that LoRA's adapters merge into."""
        return (
            self.replace(lora_rank=0, lora_on=self.declared_keys()["lora_on"].default)
            if self.lora_rank
            else self
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelSpec":
        """From a file, which is not trusted to name code to import."""
        stored = migrations.model(stored)
        with components.only_imported():
            known = cls.keys_with(stored)
            spec = cls(**{key: value for key, value in stored.items() if key in known})
        if not (gone := stored.keys() - known.keys()):
            return spec
        if not spec.backbone.is_users:
            raise TypeError(f"unexpected key {min(gone)!r}")
        raise components.Unavailable(
            f"These weights were made with model.{min(gone)}, which the Config of {spec.family} no longer"
            " has. Add that field back."
        )


def create_backbone(spec: ModelSpec, execution: Execution | None = None, name: str | None = None) -> Backbone:
    """`name` is for a backbone inside another module."""
    return spec.chosen()[0].component(spec, execution or Execution(), name=name)


# ViT's Table 1; Ti and S are from Google's code.
SIZES = {
    "ti": dict(depth=12, width=192, mlp_dim=768, num_heads=3),
    "s": dict(depth=12, width=384, mlp_dim=1536, num_heads=6),
    "b": dict(depth=12, width=768, mlp_dim=3072, num_heads=12),
    "l": dict(depth=24, width=1024, mlp_dim=4096, num_heads=16),
    "h": dict(depth=32, width=1280, mlp_dim=5120, num_heads=16),
}
RESNET_UNITS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}

_MOCO = dict(position="sincos", gelu="erf", init="moco")
_DINOV2 = dict(gelu="erf", layer_scale=True, position_grid=(37, 37), position_resize="bicubic")
_DINOV3 = dict(gelu="erf", layer_scale=True, registers=4, position="rotary", rotary_rescale=2.0)
_BICUBIC = dict(gelu="erf", position_resize="bicubic")
_PREFIXES: dict[str, dict[str, Any]] = {
    "": {},
    "axial-": dict(family="axial_vit", pool="mean", position="learned_2d"),
    "moco-": _MOCO,
    "bn-": dict(_MOCO, mlp_norm="batch"),
    "dinov2-": _DINOV2,
    "dinov2-reg-": dict(_DINOV2, registers=4, position_resize="bicubic_antialias"),
    "dinov3-": dict(_DINOV3, key_bias=False, norm_eps=1e-5),
    "siglip-": dict(_BICUBIC, gelu="tanh", pool="attention"),
    "clip-": dict(_BICUBIC, gelu="quick", pre_norm=True, patch_bias=False, norm_eps=1e-5),
    "deit-distilled-": dict(_BICUBIC, distillation_token=True, pool="token_and_distillation"),
    "deit3-": dict(_BICUBIC, layer_scale=True, layer_scale_init=1e-4, class_position=False),
    "mae-": dict(_BICUBIC, position="sincos_mae", position_grid=(14, 14)),
}
_BIT = dict(
    family="bit", group_norm_eps=1e-5, conv_standardisation="variance", conv_eps=1e-10, zero_pad_pool=True
)

# The variants that the papers report. Any size takes any patch, and any ResNet any depth and width.
MODEL_NAMES = (
    *("Ti/16", "S/32", "S/16", "B/32", "B/16", "B/8", "L/32", "L/16", "H/14"),
    *("R+Ti/16", "R26+S/32", "R26+B/32", "R50+B/32", "R50+B/16", "R50+L/32", "R50+L/16"),
    *("R50x1", "R50x2", "R101x1", "R152x1", "R152x2", "R152x4", "R200x3"),
    *("Axial-B/32", "Axial-B/16", "AxialResNet50"),
    *("MoCo-S/16", "MoCo-B/16", "MoCo-L/16", "MoCo-H/14", "BN-B/16", "BN-H/14", "BN-L/7", "ResNet50"),
)
# One of each later backbone, to suggest for a misspelt name.
_LATER_NAMES = (
    *("DINOv2-S/14", "DINOv2-reg-S/14", "DINOv3-S/16", "SigLIP-B/16", "CLIP-B/16"),
    *("DeiT-distilled-B/16", "DeiT3-B/16", "MAE-B/16"),
)


def model_spec(name: str, **overrides: Any) -> ModelSpec:
    """The architecture called `name`, or the backbone `module:Name`, with any of its keys changed."""
    if components.is_external(name):
        name, overrides = "B/16", {"family": name, **overrides}
    plain = name.strip().lower().replace("_", "/").replace("vit-", "")
    fields = _transformer(plain) or _hybrid(plain) or _resnet(plain)
    if not fields:
        raise unknown("model", name, (*MODEL_NAMES, *_LATER_NAMES))
    if components.is_external(family := overrides.get("family", "")):
        # The name sets only the keys that the backbone inherits from the named one.
        named, own = (BACKBONES.find(each).Config for each in (fields.get("family", "vit"), family))
        fields = {key: x for key, x in fields.items() if _field(own, key) is _field(named, key) is not None}
    return ModelSpec(**fields | overrides)


def _field(config: type, key: str) -> Any:
    return getattr(config, "__dataclass_fields__", {}).get(key)


def _transformer(name: str) -> dict[str, Any] | None:
    if not (match := re.fullmatch(rf"({'|'.join(_PREFIXES)})(ti|s|b|l|h)/([1-9]\d*)", name)):
        return None
    prefix, size, patch = match.groups()
    fields = {**SIZES[size], **_PREFIXES[prefix], "patch_size": int(patch)}
    if size == "s" and fields.get("init") == "moco":
        fields["num_heads"] = 12
    return fields


def _hybrid(name: str) -> dict[str, Any] | None:
    """The number after the slash is the ResNet's whole stride, not a patch size."""
    if not (match := re.fullmatch(r"r(\d*)\+(ti|s|b|l|h)/(16|32)", name)):
        return None
    layers, size, stride = match.groups()
    if not layers:
        # Google's R+Ti/16 cuts the root's stride-4 map into patches of 8, so its true stride is 32.
        return {**SIZES[size], "hybrid": True, "patch_size": int(stride) // 2}
    if not (units := _units(int(layers))):
        return None
    if stride == "16":  # Stage 4's units move into stage 3.
        units = (*units[:2], units[2] + units[3])
    return {**SIZES[size], "hybrid": True, "units": units, "patch_size": 1}


def _resnet(name: str) -> dict[str, Any] | None:
    fields: dict[str, Any]
    if match := re.fullmatch(r"(?:bit-)?r(\d+)x(\d+(?:\.\d+)?)", name):
        fields = {**_BIT, "width_factor": float(match[2])}
    elif match := re.fullmatch(r"axial-?resnet-?(\d+)", name):
        fields = {"family": "axial_resnet", "num_heads": 8}
    elif match := re.fullmatch(r"resnet-?(\d+)", name):
        fields = {"family": "resnet"}
    else:
        return None
    units = _units(int(match[1]))
    return {**fields, "units": units} if units else None


def _units(layers: int) -> tuple[int, ...] | None:
    """A unit has three layers, and the root and head two more. Spare units go to stage 3."""
    if layers in RESNET_UNITS:
        return RESNET_UNITS[layers]
    total, ragged = divmod(layers - 2, 3)
    each, spare = divmod(total, 4)
    return None if ragged or each < 1 else (each, each, each + spare, each)
