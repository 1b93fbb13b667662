"""Reads and writes transformers' ViTs, as `hf_families` describes them."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.models import ModelSpec
from vit_jax.models.vit_config import FIXED_POSITIONS
from vit_jax.weights import heads, layout, position_tables, statements
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Shape, Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import hf_families as families
from vit_jax.weights.formats import pixels
from vit_jax.weights.formats.hf_families import Family, ModelClass
from vit_jax.weights.layout import Layout, inexpressible

# Exports have the first name of each kind.
_GELUS = {
    **dict.fromkeys(("gelu", "gelu_python"), "erf"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "tanh"),
    "quick_gelu": "quick",
}
# A tensor that tells a family from those after it.
_MARKS = {
    "embeddings.patch_embeddings.weight": families.DINOV3,
    "embeddings.register_tokens": families.DINOV2_WITH_REGISTERS,
    "encoder.layer.0.layer_scale1.lambda1": families.DINOV2,
    "embeddings.distillation_token": families.DEIT,
    "embeddings.class_embedding": families.CLIP,
    "embeddings.patch_embedding.weight": families.SIGLIP,
}
_HEAD = "classifier"
_READ_OUTS = ("pooler.dense", "visual_projection")  # No classifier reads these.


def family_of(tensors: Tensors) -> str:
    return _MARKS.get(tensors.first_of(_MARKS) or "", families.VIT).model_type


def layout_of(
    family: Family, prefix: str, swiglu: bool, tensors: Tensors | None = None, in_memory: bool = False
) -> Layout:
    """With the names that `tensors` has, or else those on disk or `in_memory`."""
    blocks = (prefix + name for name in family.blocks.split("|"))
    modules = layout.nested("", prefix, family.modules) | {"projection": "visual_projection", "head": _HEAD}
    modules |= families.block_rows(
        blocks, {**family.block, **(family.gated if swiglu else {})}, tensors, in_memory
    )
    flat = [modules[name] for name in family.flat]

    def reshape(name: str, shape: Shape) -> Shape:
        return shape[-2 if name == modules.get("position") else -1 :] if name in flat else shape

    return Layout(modules, reshape=reshape, token_row=True)


def read(found: Contents, family: Family, config: Settings) -> Weights:
    """With the family's usual preprocessing. The tensors decide the class, and which options are on."""
    tensors, is_bare, named = (
        found.tensors,
        config.values.keys() <= {"model_type"},
        config.get("architectures", []),
    )
    config = _vision_config(config, family, is_bare)
    gated = layout_of(family, "", True, tensors)
    swiglu = bool(family.gated) and gated.tensor("block_0/mlp/gate/kernel") in tensors
    plan = gated if swiglu else layout_of(family, "", False, tensors)
    layout.check_not_naflex(tensors, plan.name("patch_embedding/kernel"))
    width, channels, patch_size, _ = tensors.shape(plan.name("patch_embedding/kernel"), 4)

    kind = next(kind for kind in family.classes if _is_instance(tensors, plan, kind, width, named))
    if len(kind.heads) > 1:
        heads.join_heads(tensors, kind.heads, _HEAD, width)
    _set_aside_unread(tensors, plan, kind)
    num_classes = tensors.shape(f"{_HEAD}.weight", 2)[0] if tensors.holds(f"{_HEAD}.") else 0

    width, stated_heads = config.get("hidden_size", width), config.get("num_attention_heads", 0)
    hidden = plan.tensor("block_0/mlp/hidden/kernel").replace(".0.", r".(\d+).")
    mlp_dim = plan.outputs(tensors, "block_0/mlp/hidden")
    spec = ModelSpec(
        width=width,
        depth=config.get("num_hidden_layers", tensors.count(hidden)),
        mlp_dim=mlp_dim if family.has_mlp_ratio else config.get("intermediate_size", mlp_dim),
        num_heads=layout.attention_heads(tensors.origin, stated_heads, found.num_heads, width),
        patch_size=patch_size,
        pool=kind.pool,
        final_norm=kind.final_norm,
        gelu=_gelu(config, family, swiglu),
        norm_eps=config.get("layer_norm_eps", 1e-6),
        position_resize=family.position_resize,
        swiglu=swiglu,
        **family.fixed,
        **_options(tensors, plan, family, config),
    )
    stated = config.sides("image_size", ()) if "image_size" in config.values else None
    usual = family.preprocessing.with_channels(channels)
    weights = plan.read(
        tensors,
        spec,
        dataclasses.replace(usual, size=stated or usual.size),
        num_classes,
        size_is_stated=bool(stated),
        size=None if family.takes_any_size or (family.keeps_grid and stated) else found.size,
        zeros=_absent_biases(tensors, plan, family, config),
    )
    if family is families.CLIP and is_bare:
        weights = weights.doubting(statements.GELU)
    if family is families.MAE:
        weights = position_tables.recognise_fixed(weights, FIXED_POSITIONS)
    if not family.keeps_grid:
        return weights
    weights = position_tables.keep_grid(weights)
    return pixels.at_usual_size(weights) if family.takes_any_size else weights


def _vision_config(config: Settings, family: Family, is_bare: bool) -> Settings:
    """The vision tower's settings, with those that the file omits."""
    defaults = dict(family.defaults)
    if is_bare:  # The model may have any size.
        defaults.pop("num_attention_heads", None)
    tower = next((key for key in ("vision_config_dict", "vision_config") if config.get(key, {})), None)
    return Settings(config.origin, {**defaults, **(config.section(tower) if tower else config).values})


def _is_instance(tensors: Tensors, plan: Layout, kind: ModelClass, width: int, named: list[str]) -> bool:
    """A user's module may have a classifier's names, but then it keeps layers that the class has not."""
    if not kind.heads:
        return not kind.needs or plan.name(f"{kind.needs}/kernel") in tensors
    head = f"{kind.heads[0]}.weight"
    if head not in tensors or not tensors.prefix.endswith(kind.prefix):
        return False
    is_narrow = kind.pool == "token_and_mean" and tensors.shape(head, 2)[1] == width
    return not is_narrow and (kind.name in named or not tensors.first_of(f"{x}.weight" for x in _READ_OUTS))


def _set_aside_unread(tensors: Tensors, plan: Layout, kind: ModelClass) -> None:
    if not kind.heads and (outputs := tensors.rows(f"{_HEAD}.weight")):
        kernel = tensors.take(f"{_HEAD}.weight", shape := tensors.shape(f"{_HEAD}.weight", 2))
        bias = tensors.take(f"{_HEAD}.bias", (outputs,)) if f"{_HEAD}.bias" in tensors else 0 * kernel[:, 0]
        tensors.users_head = _HEAD, {"kernel": np.ascontiguousarray(kernel.reshape(shape).T), "bias": bias}
    unread = [plan.modules[module] for module in kind.unused] + [*_READ_OUTS] * bool(kind.heads)
    unread += ["head"] * (kind.pool == "mean")  # SigLIP's classifier may hold the attention pooling.
    tensors.discard(rf"({'|'.join(unread)})\..*")
    if (registers := plan.modules.get("registers", "")) in tensors and not tensors.arrays[registers].size:
        del tensors.arrays[registers]


def _gelu(config: Settings, family: Family, swiglu: bool) -> str:
    if not swiglu:
        return config.choose("hidden_act", "gelu", _GELUS)
    # DINOv2's gate ignores the setting.
    return config.choose("hidden_act", "silu", {"silu": "erf"}) if family is families.DINOV3 else "erf"


def _options(tensors: Tensors, plan: Layout, family: Family, config: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "pre_logits" in family.modules:
        config.require(pooler_act="tanh")
        options["pre_logits"] = tensors.rows(plan.name("pre_logits/kernel"))
    if "registers" in family.options and plan.name("registers") in tensors:
        options["registers"] = tensors.shape(plan.name("registers"), 3)[1]
    if "key_bias" in family.options:
        options["key_bias"] = plan.name("block_0/attention/key/bias") in tensors
    if "projection" in family.options:
        options["projection"] = tensors.rows(plan.name("projection/kernel"))
    if family.fixed.get("position") == "rotary":
        options["rotary_base"] = float(config.get("rope_theta", 100.0))
        is_off = config.values.get("pos_embed_rescale", 2.0) is None
        options["rotary_rescale"] = 1.0 if is_off else float(config.get("pos_embed_rescale", 2.0))
    return options


def _absent_biases(tensors: Tensors, plan: Layout, family: Family, config: Settings) -> list[str]:
    return [
        bias
        for setting, biases in family.biases.items()
        if not config.get(setting, plan.tensor(f"block_0/{biases[0]}") in tensors)
        for bias in biases
    ]


def choose(weights: Weights) -> tuple[Family, ModelClass]:
    """The class that computes what the weights do."""
    spec, family = weights.spec, _nearest_family(weights)
    layout.check_plain("hf", spec, also=layout.OPTIONS)
    for key in layout.OPTIONS:
        is_free = key in (*family.options, "class_position")  # A row of zeros is as good as none.
        if not is_free and getattr(spec, key) != family.fixed.get(key, spec.declared_keys()[key].default):
            raise inexpressible("hf", f"a {family.title} with model.{key}={getattr(spec, key)}")
    if spec.hybrid:
        raise inexpressible("hf", "a hybrid")
    if family.has_mlp_ratio and not _mlp_ratio(spec):
        raise inexpressible("hf", f"a {family.title} of width {spec.width} with model.mlp_dim={spec.mlp_dim}")
    if family.is_square and len(set(_stored_size(weights, family))) > 1:
        raise inexpressible("hf", f"a {family.title} whose position table is not square")
    fitting = [kind for kind in family.classes if _computes(kind, weights)]
    if not fitting:
        raise inexpressible("hf", _read_out(weights, family))
    if spec.pre_logits and not fitting[0].has_pooler:
        where = "under a head" if weights.num_classes else f"in a {family.title}"
        raise inexpressible("hf", f"a pre-logits layer {where}")
    return family, fitting[0]


def _nearest_family(weights: Weights) -> Family:
    spec = weights.spec
    if spec.family != "vit":
        return families.VIT
    is_mae = spec.position == "sincos_mae" or (spec.position_grid and spec.position_resize == "bicubic")
    # A pooled ViT from the paper's code or big_vision's does not become a SigLIP.
    is_siglip = spec.pool == "attention" or (spec.pool == "mean" and spec.position_resize != "linear")
    marks = [
        (spec.position == "rotary", families.DINOV3),
        (spec.distillation_token, families.DEIT),
        (spec.pre_norm, families.CLIP),
        (is_siglip, families.SIGLIP),
        (spec.registers, families.DINOV2_WITH_REGISTERS),
        (spec.layer_scale, families.DINOV2),
        (is_mae and not weights.num_classes and not spec.pre_logits, families.MAE),  # It has no classifier.
    ]
    return next((family for applies, family in marks if applies), families.VIT)


def _computes(kind: ModelClass, weights: Weights) -> bool:
    spec = weights.spec
    final_norm = spec.final_norm
    if (spec.pool, final_norm) == ("token", "after_pool"):  # One token is normalised alike either way.
        final_norm = "before_pool"
    return (
        bool(kind.heads) == bool(weights.num_classes)
        and heads.holds_read_out(kind.pool, spec.pool)
        and kind.final_norm == final_norm
        and (kind.needs == "projection") == bool(spec.projection)
    )


def _read_out(weights: Weights, family: Family) -> str:
    """What none of the family's classes does."""
    spec, heads = weights.spec, [kind for kind in family.classes if kind.heads]
    if family is families.VIT and not spec.has_class_token:
        return "a ViT with no class token"
    if weights.num_classes and not heads:
        return f"a {family.title} with a head, since transformers has no such class"
    what = f"a {family.title} with model.pool={spec.pool} and model.final_norm={spec.final_norm}"
    if not weights.num_classes:
        return what
    reads = f"{heads[0].name} has pool={heads[0].pool} and final_norm={heads[0].final_norm}"
    return f"{what} under {'a projection and ' * bool(spec.projection)}a head, since {reads}"


def _mlp_ratio(spec: ModelSpec) -> int:
    """The whole number from which DINOv2 derives the MLP's width, or 0 if there is none."""

    def mlp_dim(ratio: int) -> int:
        return -(-(spec.width * ratio * 2 // 3) // 8) * 8 if spec.swiglu else spec.width * ratio

    return next((r for r in range(1, 2 * spec.mlp_dim // spec.width + 2) if mlp_dim(r) == spec.mlp_dim), 0)


def _interpolates(weights: Weights, family: Family) -> bool:
    """Whether the class makes the same positions from the stored table as we do."""
    spec = weights.spec
    is_alike = family.takes_any_size and spec.position_resize == family.position_resize
    return is_alike and len(set(spec.position_grid)) == 1


def _stored_size(weights: Weights, family: Family) -> tuple[int, ...]:
    """The image size that the exported table is for."""
    if _interpolates(weights, family):
        return tuple(side * weights.spec.patch_size for side in weights.spec.position_grid)
    return weights.preprocessing.size


def write(weights: Weights) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """config.json without the labels, and the tensors."""
    family, kind = choose(weights)
    spec, config = weights.spec, _config(weights, family, kind)
    if not _interpolates(weights, family):
        weights = position_tables.on_image_grid(weights)
    plan = layout_of(family, kind.prefix, spec.swiglu)
    arrays = plan.write(heads.widened(weights, kind.pool))
    if len(kind.heads) > 1:
        heads.split_head(arrays, _HEAD, kind.heads)
    # transformers warns of a tensor that is absent, even if it never reads it.
    for module in kind.unused:
        arrays[plan.name(f"{module}/scale")] = np.ones(spec.width, np.float32)
        arrays[plan.name(f"{module}/bias")] = np.zeros(spec.width, np.float32)
    if family.mask_token:
        arrays[f"{kind.prefix}embeddings.mask_token"] = np.zeros((*family.mask_token, spec.width), np.float32)
    if "registers" in family.modules and not spec.registers:
        arrays[plan.name("registers")] = np.zeros((1, 0, spec.width), np.float32)
    return config, arrays


def _config(weights: Weights, family: Family, kind: ModelClass) -> dict[str, Any]:
    spec, (height, width) = weights.spec, _stored_size(weights, family)
    gelu = next(name for name, ours in _GELUS.items() if ours == spec.gelu)
    config = {
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.num_heads,
        **({"mlp_ratio": _mlp_ratio(spec)} if family.has_mlp_ratio else {"intermediate_size": spec.mlp_dim}),
        "hidden_act": "silu" if spec.swiglu else gelu,
        "layer_norm_eps": spec.norm_eps,
        "image_size": height if height == width else [height, width],
        "patch_size": spec.patch_size,
        "num_channels": weights.preprocessing.channels,
        **dict.fromkeys(family.biases, True),
        **{setting: getattr(spec, key) for key, setting in family.options.items()},
        **family.written,
    }
    if family.classes[-1].has_pooler:
        config["pooler_output_size"] = spec.pre_logits or spec.width
    if spec.position == "rotary":
        rescale = float(spec.rotary_rescale) if spec.rotary_rescale > 1 else None
        config |= {"rope_theta": float(spec.rotary_base), "pos_embed_rescale": rescale}
    if family is families.SIGLIP:
        config["vision_use_head"] = spec.pool == "attention"
    if family.tower_type and kind.heads:  # Its settings are those of both towers.
        config = {"vision_config": config}
    model_type = family.tower_type if family.tower_type and not kind.heads else family.model_type
    return {**config, "model_type": model_type, "architectures": [kind.name]}
