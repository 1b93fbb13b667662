"""transformers' ViTs. One description of each family serves reading and writing."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vit_jax.data.specs import Preprocessing
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import pixels
from vit_jax.weights.layout import QKV, QKV_LAYERS, fused, nested


@dataclasses.dataclass(frozen=True)
class ModelClass:
    """One of a family's classes, and what it makes of the last block's tokens."""

    name: str
    prefix: str = ""  # Where it keeps the backbone.
    heads: tuple[str, ...] = ()  # Its linear classifiers. It gives the mean of their logits.
    pool: str = "token"
    final_norm: str = "before_pool"
    needs: str = ""  # The module of ours that only this class has.
    unused: tuple[str, ...] = ()  # The modules of ours that it holds and never reads.
    has_pooler: bool = False


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    title: str
    # Our modules' names to theirs. Of "A|B", A is the name on disk and B the one in transformers 5's memory.
    modules: Mapping[str, str]
    blocks: str  # The same for what comes before a block's number.
    block: Mapping[str, str]
    classes: tuple[ModelClass, ...]  # The first that fits is taken.
    preprocessing: Preprocessing  # For a model that was saved without its processor.
    # Our keys, as all its models set them.
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Our keys in which its models differ, and the setting that states each.
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    gated: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A SwiGLU's rows in `block`.
    # The settings that leave biases out, and those biases.
    biases: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Released configs omit these.
    written: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Settings that every export has.
    position_resize: str = "bicubic"
    keeps_grid: bool = False  # The stored table is interpolated for every image size, and never replaced.
    takes_any_size: bool = False  # So its processor, and not its config, decides the size.
    is_square: bool = False  # It cannot hold a table of another shape.
    has_mlp_ratio: bool = False  # It states the MLP's width as a whole multiple of the model's.
    mask_token: tuple[int, ...] = ()  # The leading axes of a token that only pre-training reads.
    tower_type: str = ""  # With a text tower: the `model_type` of the classes that have no classifier.
    flat: tuple[str, ...] = ()  # The modules of ours that it stores with no leading axes.


_QKV_BIAS = {"qkv_bias": tuple(f"{layer}/bias" for layer in QKV_LAYERS)}
_ATTENTION = {
    **{f"attention/{name}": f"attention.attention.{name}|attention.{name[0]}_proj" for name in QKV},
    "attention/out": "attention.output.dense|attention.o_proj",
}
_DINO_BLOCK = {
    "attention_norm": "norm1",
    "attention_scale/gain": "layer_scale1.lambda1",
    "mlp_norm": "norm2",
    "mlp_scale/gain": "layer_scale2.lambda1",
}
_MLP = {"mlp/hidden": "mlp.fc1", "mlp/out": "mlp.fc2"}
_EMBEDDINGS = {
    "patch_embedding": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "position": "embeddings.position_embeddings",
    "final_norm": "layernorm",
}
_TOWER_HOME = "vision_model."
_TOWER = {
    "patch_embedding": "embeddings.patch_embedding",
    "position": "embeddings.position_embedding.weight",
    "final_norm": "post_layernorm",
}
_TOWER_BLOCK = {
    "attention_norm": "layer_norm1",
    **{f"attention/{name}": f"self_attn.{name[0]}_proj" for name in QKV},
    "attention/out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    **_MLP,
}
_POOL = {
    "probe": "probe",
    **fused(QKV_LAYERS, "attention.in_proj_"),
    "attention/out": "attention.out_proj",
    "mlp_norm": "layernorm",
    **_MLP,
}
_HEAD = ("classifier",)

VIT = Family(
    "vit",
    "ViT",
    modules={**_EMBEDDINGS, "pre_logits": "pooler.dense"},
    blocks="encoder.layer|layers",
    block={
        "attention_norm": "layernorm_before",
        **_ATTENTION,
        "mlp_norm": "layernorm_after",
        "mlp/hidden": "intermediate.dense|mlp.fc1",
        "mlp/out": "output.dense|mlp.fc2",
    },
    classes=(ModelClass("ViTForImageClassification", "vit.", _HEAD), ModelClass("ViTModel", has_pooler=True)),
    preprocessing=Preprocessing(),
    biases=_QKV_BIAS,
    defaults={"layer_norm_eps": 1e-12},
    position_resize="linear",  # As in the paper's code, which these weights come from.
)
MAE = dataclasses.replace(
    VIT,
    model_type="vit_mae",
    title="MAE",
    classes=(ModelClass("ViTMAEModel"),),
    preprocessing=pixels.STANDARD,
    defaults={"layer_norm_eps": 1e-12, "num_attention_heads": 12},
    written={"mask_ratio": 0.0},  # Otherwise it hides patches even when it is not training.
    position_resize="bicubic",
    keeps_grid=True,
)
DEIT = dataclasses.replace(
    VIT,
    model_type="deit",
    title="DeiT",
    modules={**VIT.modules, "distillation_token": "embeddings.distillation_token"},
    classes=(
        ModelClass("DeiTForImageClassification", "deit.", _HEAD),
        ModelClass(
            "DeiTForImageClassificationWithTeacher",
            "deit.",
            ("cls_classifier", "distillation_classifier"),
            "token_and_distillation",
        ),
        ModelClass("DeiTModel", has_pooler=True),
    ),
    preprocessing=pixels.STANDARD,
    fixed={"distillation_token": True},
    defaults=MAE.defaults,
    position_resize="bicubic",
)
DINOV2 = Family(
    "dinov2",
    "DINOv2",
    modules=_EMBEDDINGS,
    blocks="encoder.layer",
    block={**_DINO_BLOCK, **_ATTENTION, **_MLP},
    classes=(
        ModelClass("Dinov2ForImageClassification", "dinov2.", _HEAD, "token_and_mean"),
        ModelClass("Dinov2Model"),
    ),
    preprocessing=dataclasses.replace(pixels.STANDARD, crop_rounding="down"),
    fixed={"layer_scale": True},
    options={"swiglu": "use_swiglu_ffn"},
    gated={
        "mlp/gate": "mlp.weights_in[0/2]|mlp.gate_proj",
        "mlp/hidden": "mlp.weights_in[1/2]|mlp.up_proj",
        "mlp/out": "mlp.weights_out|mlp.down_proj",
    },
    biases=_QKV_BIAS,
    defaults={"num_attention_heads": 12},
    keeps_grid=True,
    takes_any_size=True,
    is_square=True,
    has_mlp_ratio=True,
    mask_token=(1,),
)
DINOV2_WITH_REGISTERS = dataclasses.replace(
    DINOV2,
    model_type="dinov2_with_registers",
    modules={**_EMBEDDINGS, "registers": "embeddings.register_tokens"},
    classes=(
        ModelClass(
            "Dinov2WithRegistersForImageClassification", "dinov2_with_registers.", _HEAD, "token_and_mean"
        ),
        ModelClass("Dinov2WithRegistersModel"),
    ),
    options={**DINOV2.options, "registers": "num_register_tokens"},
    position_resize="bicubic_antialias",
)
DINOV3 = Family(
    "dinov3_vit",
    "DINOv3",
    modules={
        "patch_embedding": "embeddings.patch_embeddings",
        "class_token": "embeddings.cls_token",
        "registers": "embeddings.register_tokens",
        "final_norm": "norm",
    },
    blocks="layer|model.layer",
    block={
        **_DINO_BLOCK,
        **{f"attention/{name}": f"attention.{name[0]}_proj" for name in (*QKV, "out")},
        "mlp/hidden": "mlp.up_proj",
        "mlp/out": "mlp.down_proj",
    },
    classes=(ModelClass("DINOv3ViTModel"),),
    preprocessing=pixels.DINOV3,
    fixed={"layer_scale": True, "position": "rotary"},
    options={"swiglu": "use_gated_mlp", "registers": "num_register_tokens", "key_bias": "key_bias"},
    gated={"mlp/gate": "mlp.gate_proj"},
    biases={
        "query_bias": ("attention/query/bias",),
        "value_bias": ("attention/value/bias",),
        "proj_bias": ("attention/out/bias",),
        "mlp_bias": ("mlp/hidden/bias", "mlp/gate/bias", "mlp/out/bias"),
    },
    defaults={"layer_norm_eps": 1e-5, "num_attention_heads": 6},
    position_resize="linear",  # It has no table.
    takes_any_size=True,
    mask_token=(1, 1),
)
CLIP = Family(
    "clip",
    "CLIP",
    modules={**_TOWER, "class_token": "embeddings.class_embedding", "pre_norm": "pre_layrnorm"},
    blocks="encoder.layers",
    block=_TOWER_BLOCK,
    classes=(
        ModelClass(
            "CLIPForImageClassification", _TOWER_HOME, _HEAD, "patch_mean", "none", unused=("final_norm",)
        ),
        ModelClass("CLIPVisionModelWithProjection", _TOWER_HOME, needs="projection"),
        ModelClass("CLIPVisionModel", _TOWER_HOME),
    ),
    preprocessing=dataclasses.replace(pixels.CLIP, crop_rounding="down"),
    fixed={"pre_norm": True, "patch_bias": False},
    options={"projection": "projection_dim"},
    defaults={"layer_norm_eps": 1e-5, "num_attention_heads": 12, "hidden_act": "quick_gelu"},
    is_square=True,
    tower_type="clip_vision_model",
    flat=("class_token", "position"),
)
SIGLIP = Family(
    "siglip",
    "SigLIP",
    modules={**_TOWER, **nested("attention_pool/", "head.", _POOL)},
    blocks="encoder.layers",
    block=_TOWER_BLOCK,
    classes=(
        ModelClass("SiglipForImageClassification", _TOWER_HOME, _HEAD, "mean"),
        ModelClass("SiglipVisionModel", _TOWER_HOME, pool="attention", needs="attention_pool/mlp/out"),
        ModelClass("SiglipVisionModel", _TOWER_HOME, pool="mean"),
    ),
    preprocessing=pixels.SIGLIP,
    defaults={"num_attention_heads": 12, "hidden_act": "gelu_pytorch_tanh"},
    is_square=True,
    tower_type="siglip_vision_model",
    flat=("position",),
)

FAMILIES = {
    family.model_type: family
    for family in (VIT, MAE, DEIT, DINOV2, DINOV2_WITH_REGISTERS, DINOV3, CLIP, SIGLIP)
}
# Every `model_type` of config.json, to its family's.
MODEL_TYPES = {each: name for name, family in FAMILIES.items() for each in (name, family.tower_type) if each}


def block_rows(
    blocks: Iterable[str], block: Mapping[str, str], tensors: Tensors | None, in_memory: bool = False
) -> dict[str, str]:
    """A layout's rows, with the names that `tensors` has, or else those on disk or `in_memory`."""

    def spelt(names: list[str]) -> str:
        held = (name for name in names if tensors and tensors.holds(name.format(0).partition("[")[0]))
        return next(held, names[-1 if in_memory else 0])

    start = spelt([name + ".{}." for name in blocks])
    return {
        "block_{}/" + ours: spelt([start + x for x in theirs.split("|")]) for ours, theirs in block.items()
    }


def spellings(name: str) -> Iterator[str]:
    """A tensor's name, and its other names on disk and in memory."""
    yield name
    if match := re.fullmatch(r"(.+?)\.(\d+)\.(.+)(\.\w+)", name):
        for family in FAMILIES.values():
            for row in (*family.block.values(), *family.gated.values()):
                blocks, layers = family.blocks.split("|"), row.split("|")
                if match[1] in blocks and match[3] in layers:
                    yield from (f"{x}.{match[2]}.{y}{match[4]}" for x, y in itertools.product(blocks, layers))
