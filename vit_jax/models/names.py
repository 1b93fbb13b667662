"""The papers' model names, as rows of tables."""

import re
from typing import Any

from vit_jax import components
from vit_jax.errors import unknown, unknown_key
from vit_jax.models.spec import BACKBONES, ModelSpec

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
    chosen = ModelSpec.class_for(fields | overrides).__dataclass_fields__
    for key in overrides.keys() - chosen.keys():
        raise unknown_key("model option", key, chosen)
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
    return {**fields, "units": units, "pool": "mean"} if units else None


def _units(layers: int) -> tuple[int, ...] | None:
    """A unit has three layers, and the root and head two more. Spare units go to stage 3."""
    if layers in RESNET_UNITS:
        return RESNET_UNITS[layers]
    total, ragged = divmod(layers - 2, 3)
    each, spare = divmod(total, 4)
    return None if ragged or each < 1 else (each, each, each + spare, each)
