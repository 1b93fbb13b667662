"""ViTs with timm's layers. The tensors show most options, so a family states only the rest."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import heads, statements
from vit_jax.weights.bundle import Doubt
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import pixels

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Family:
    # Other architectures may have the same tensors and use them differently, so only these names are read.
    names: str
    exported_as: str  # An architecture whose arguments give the others.
    preprocessing: Preprocessing  # For a state dict with no config.json.
    norm_eps: float = 1e-6
    position_resize: str = "bicubic_antialias"
    keeps_grid: bool = False  # The stored table is interpolated for every image size, and never replaced.
    is_eva: bool = False  # Its class is `Eva`, which has rotary positions and its own names.
    may_be_gated: bool = False  # Its larger models have a SwiGLU.
    doubt: Doubt | None = None  # What only its name or its settings tell.
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)  # From its tensors' names to timm's.
    token_row: bool = False  # Its position table always has a row for the class token.
    is_authors: bool = False  # Only its authors' code writes such files, and that has `preprocessing`.


_HEADS = {
    **dict(tiny=3, xsmall=4, small=6, small_plus=6, medium=8, betwixt=10, base=12, huge_plus=20),
    **dict.fromkeys(("large", "so400m", "huge", "giant", "giantopt", "gigantic"), 16),
    "7b": 32,
}
_OTHER_HEADS = {
    r"vit_giant_\w+_dinov2": 24,
    r"vit_base_patch16_plus_clip_\d+": 14,
    r"vit_base_patch16_gap_224|vit_[lh]_\d+": 16,
    r"vit_b_\d+|vit_small|vit_base": 12,  # MoCo v3's ViT-S has twice the usual number.
}
_SIZE = f"({'|'.join(_HEADS)})"
_PAPER_SIZE = "(tiny|small|base|large|huge|giant|gigantic)"
# All of SigLIP's weights were trained with the tanh form, but timm gives it only to these.
_GELUS = {
    r"\w+_quickgelu_\d+": "quick",
    r"vit_(base_patch32|so400m_patch16|giantopt_patch16)_siglip\w+|vit_large_patch16_siglip\w*_512": "tanh",
}
# What timm's training script takes for a name and its tag, unless its arguments give a mean and a std.
_NORMALISATIONS = {
    r"deit.*|resnet\d+(\..*)?|.*dinov2.*|.*dinov3[^.]*(\.\w*lvd.*)?|.*\.(dino|mae)|.*\.\w*ijepa": "imagenet",
    r".*_siglip.*|resnetv2.*|.*\.(augreg|orig).*|vit_(tiny|small|base)_patch(16|32)_\d+": "half",
    r".*_clip_.*\.(openai|metaclip|dfn|datacomp).*": "clip",
}

PLAIN = Family(
    rf"(?:vit|deit)_{_PAPER_SIZE}_(?:patch\d+(?:_gap)?|r_s16_p8|r\d+_s\d+)_\d+(?:_in21k|_miil)?",
    "vit_base_patch16_224",
    Preprocessing(resize="short_side", crop_fraction=0.9, interpolation="bicubic"),
    position_resize="linear",  # As in the paper's code, which most of these weights come from.
)
DISTILLED = Family(rf"deit_{_SIZE}_distilled_patch16_\d+", "deit_base_distilled_patch16_224", pixels.STANDARD)
DEIT3 = Family(
    rf"deit3_{_SIZE}_patch\d+_\d+",
    "deit3_base_patch16_224",
    dataclasses.replace(pixels.STANDARD, crop_fraction=1.0),
)
DINOV2 = Family(
    rf"vit_{_SIZE}_patch14_(?:reg4_)?dinov2",
    "vit_base_patch14_dinov2",
    pixels.STANDARD,
    keeps_grid=True,
    may_be_gated=True,
)
_AUTHORS_NAMES = {
    r"^blocks\.\d+\.(?=\d)": "blocks.",  # Their training groups the blocks, which keep their numbers.
    r"^(register|storage)_tokens$": "reg_token",
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w1\.": ".mlp.fc1_g.",
    r"\.mlp\.w2\.": ".mlp.fc1_x.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}
AUTHORS_DINOV2_WITH_REGISTERS = dataclasses.replace(DINOV2, renames=_AUTHORS_NAMES, is_authors=True)
AUTHORS_DINOV2 = dataclasses.replace(AUTHORS_DINOV2_WITH_REGISTERS, position_resize="bicubic_offset")
GATED_DINOV2 = dataclasses.replace(DINOV2, exported_as="vit_giant_patch14_dinov2")
DINOV3 = Family(
    rf"vit_{_SIZE}_patch16_dinov3(?:_qkvb)?",
    "vit_base_patch16_dinov3_qkvb",
    pixels.DINOV3,
    norm_eps=1e-5,
    position_resize="linear",  # It has no table.
    is_eva=True,
    may_be_gated=True,
    doubt=heads.FEATURES_POOL,
)
AUTHORS_DINOV3 = dataclasses.replace(
    DINOV3, doubt=None, renames=_AUTHORS_NAMES | {r"\.ls(\d)\.gamma": r".gamma_\1"}, is_authors=True
)
CLIP = Family(
    rf"vit_{_SIZE}_patch\d+_(?:plus_)?clip_(?:quickgelu_)?\d+",
    "vit_base_patch16_clip_224",
    pixels.CLIP,
    norm_eps=1e-5,
    doubt=statements.GELU,
)
OPEN_CLIP = dataclasses.replace(
    CLIP,
    renames={
        r"^conv1\.": "patch_embed.proj.",
        r"^class_embedding$": "cls_token",
        r"^positional_embedding$": "pos_embed",
        r"^ln_pre\.": "norm_pre.",
        r"^ln_post\.": "norm.",
        r"^transformer\.resblocks\.": "blocks.",
        r"\.ln_(\d)\.": r".norm\1.",
        r"\.ls_(\d)\.": r".ls\1.",
        r"\.in_proj_": ".qkv.",
        r"\.out_proj\.": ".proj.",
        r"\.c_fc\.": ".fc1.",
        r"\.c_proj\.": ".fc2.",
    },
    token_row=True,
)
SIGLIP = Family(
    rf"vit_{_SIZE}_patch\d+_siglip_(?:gap_)?\d+",
    "vit_base_patch16_siglip_224",
    pixels.SIGLIP,
    doubt=statements.GELU,
)
TORCHVISION = dataclasses.replace(
    PLAIN,
    names=r"vit_([blh])_\d+",
    preprocessing=pixels.IMAGENET,
    renames={
        r"^conv_proj\.": "patch_embed.proj.",
        r"^class_token$": "cls_token",
        r"^encoder\.pos_embedding$": "pos_embed",
        r"^encoder\.ln\.": "norm.",
        r"^encoder\.layers\.encoder_layer_": "blocks.",
        r"\.ln_(\d)\.": r".norm\1.",
        r"\.self_attention\.in_proj_": ".attn.qkv.",
        r"\.self_attention\.out_proj\.": ".attn.proj.",
        r"\.mlp\.(0|linear_1)\.": ".mlp.fc1.",  # The published files have the second.
        r"\.mlp\.(3|linear_2)\.": ".mlp.fc2.",
        r"^heads\.pre_logits\.": "pre_logits.fc.",
        r"^heads\.": "",
    },
    token_row=True,
)
MOCO = dataclasses.replace(PLAIN, names="vit_(small|base)", preprocessing=pixels.IMAGENET, is_authors=True)
MAE = dataclasses.replace(
    PLAIN, names=r"(?:mae_)?vit_(base|large|huge)_patch1[46]", preprocessing=pixels.STANDARD, is_authors=True
)
FAMILIES = (PLAIN, DISTILLED, DEIT3, DINOV2, DINOV3, CLIP, SIGLIP, TORCHVISION, MOCO, MAE)
# Tensors that only one library's files have, the most telling first.
_LIBRARIES = {
    ("class_token",): TORCHVISION,
    ("class_embedding",): OPEN_CLIP,
    ("rope_embed.periods",): AUTHORS_DINOV3,
    ("register_tokens",): AUTHORS_DINOV2_WITH_REGISTERS,
    ("mask_token", "blocks.0.ls1.gamma"): AUTHORS_DINOV2,
    ("blocks.0.0.norm1.weight",): AUTHORS_DINOV2,
    ("mask_token", "decoder_pred.weight"): MAE,
}


def of_name(architecture: str) -> Family | None:
    return next((family for family in FAMILIES if re.fullmatch(family.names, architecture)), None)


def of_tensors(tensors: Tensors, architecture: str) -> Family:
    """`architecture` is empty if the file names none."""
    own = (family for marks, family in _LIBRARIES.items() if tensors.arrays.keys() >= {*marks})
    if family := next(own, None) or of_name(architecture):
        return family
    if {"blocks.0.gamma_1", "cls_token", "reg_token"} <= tensors.arrays.keys() and "pos_embed" not in tensors:
        return DINOV3
    marks = {"dist_token": DISTILLED, "norm_pre.weight": CLIP, "attn_pool.latent": SIGLIP}
    if mark := tensors.first_of(marks):
        return marks[mark]
    if "blocks.0.ls1.gamma" not in tensors:
        return PLAIN
    # DeiT III's table has no row for the class token. DINOv2's lacks one only if there are registers.
    rows = tensors.shape("pos_embed", 3)[1] if "pos_embed" in tensors else 0
    return DEIT3 if (rows**0.5).is_integer() and "reg_token" not in tensors else DINOV2


def of_spec(spec: ModelSpec) -> Family:
    """The family that a model is exported as."""
    marks = [
        (spec.position == "rotary", DINOV3),
        (spec.hybrid, PLAIN),
        (spec.distillation_token, DISTILLED),
        (spec.swiglu, GATED_DINOV2),
        (spec.pre_norm and spec.norm_eps == CLIP.norm_eps, CLIP),
        (spec.pool == "attention", SIGLIP),
        (spec.layer_scale and not spec.class_position and not spec.registers, DEIT3),
        (spec.layer_scale, DINOV2),
    ]
    return next((family for applies, family in marks if applies), PLAIN)


def _first(table: Mapping[str, _T], architecture: str, otherwise: _T) -> _T:
    return next((value for names, value in table.items() if re.fullmatch(names, architecture)), otherwise)


def attention_heads(architecture: str) -> int:
    """0 if the name does not tell."""
    match = next(filter(None, (re.fullmatch(family.names, architecture) for family in FAMILIES)), None)
    return _first(_OTHER_HEADS, architecture, _HEADS.get(match[1], 0) if match else 0)


def gelu(architecture: str) -> str:
    return _first(_GELUS, architecture, "erf")


def normalisation(tagged: str) -> str:
    return _first(_NORMALISATIONS, tagged, "")
