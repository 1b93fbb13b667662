"""Reads and writes timm's ViTs: its `VisionTransformer`, and its `Eva` for DINOv3."""

import math
from typing import Any

import numpy as np

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, heads, layout, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import places
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import mae_decoder, resnets, timm_families
from vit_jax.weights.formats.timm_families import Family
from vit_jax.weights.layout import QKV_LAYERS, Layout, fused, inexpressible, nested
from vit_jax.weights.position_tables import Size

BIT_UNITS = resnets.units("stages.{}.blocks.{}.", resnets.BIT_UNIT)  # A hybrid's stem has them too.
_STEM = places.HYBRID_STEM
# timm has one function for each stem, and its arguments cannot change the ResNet.
_HYBRIDS = {
    (): "vit_tiny_r_s16_p8_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
}
_MLP = {"mlp/hidden": "mlp.fc1", "mlp/out": "mlp.fc2"}
_BLOCK = {
    "attention_norm": "norm1",
    **fused(QKV_LAYERS, "attn.qkv"),
    "attention/out": "attn.proj",
    "attention_scale/gain": "ls1.gamma",
    "mlp_norm": "norm2",
    **_MLP,
    "mlp_scale/gain": "ls2.gamma",
}
_EVA_BLOCK = {"attention_scale/gain": "gamma_1", "mlp_scale/gain": "gamma_2"}
_NO_KEY_BIAS = {"attention/query/bias": "attn.q_bias", "attention/value/bias": "attn.v_bias"}
_FUSED_GATE = fused(("mlp/gate", "mlp/hidden"), "mlp.fc1")
_SEPARATE_GATE = {"mlp/gate": "mlp.fc1_g", "mlp/hidden": "mlp.fc1_x"}
_POOL = {
    "probe": "latent",
    "attention/query": "q",
    **fused(QKV_LAYERS[1:], "kv"),
    "attention/out": "proj",
    "mlp_norm": "norm",
    **_MLP,
}
_PROJECTION = "visual.head.proj"  # Where open_clip keeps it beside a tower from timm.
_TWO_HEADS = ("head", "head_dist")
_GELUS = {"gelu": "erf", "gelu_tanh": "tanh", "quick_gelu": "quick"}
_GLOBAL_POOLS = {
    **dict.fromkeys(("token", "token_and_distillation"), "token"),
    **dict.fromkeys(("mean", "patch_mean"), "avg"),
    "attention": "map",
}


def _layout(spec: ModelSpec, gate_is_fused: bool, token_row: bool = False) -> Layout:
    block = (
        _BLOCK | (_EVA_BLOCK if spec.position == "rotary" else {}) | ({} if spec.key_bias else _NO_KEY_BIAS)
    )
    if spec.swiglu:
        block |= _FUSED_GATE if gate_is_fused else _SEPARATE_GATE
    root = _STEM + ("stem." if spec.units else "")
    return Layout(
        {
            "stem/root_conv": root + "conv",
            "stem/root_norm": root + "norm",
            **nested("stem/", _STEM, BIT_UNITS),
            "patch_embedding": "patch_embed.proj",
            "class_token": "cls_token",
            "distillation_token": "dist_token",
            "registers": "reg_token",
            "position": "pos_embed",
            "pre_norm": "norm_pre",
            **nested("block_{}/", "blocks.{}.", block),
            "final_norm": "fc_norm" if _pools_first(spec) else "norm",
            **nested("attention_pool/", "attn_pool.", _POOL),
            "projection": _PROJECTION,
            "pre_logits": "pre_logits.fc",
            "head": "head",
        },
        token_row=token_row,
    )


def _pools_first(spec: ModelSpec) -> bool:
    """One token is normalised alike before and after it is taken."""
    return spec.final_norm == "after_pool" and spec.pool != "token"


def read(
    found: Contents, family: Family, config: Settings, preprocessing: Preprocessing, has_size: bool
) -> Weights:
    """Unless the config has the size, it comes from the position table."""
    tensors, num_heads, size = found.tensors, found.num_heads, found.size
    if "conv_proj.conv_last.weight" in tensors:
        raise UserError(
            f"{tensors.origin} has torchvision's convolutional stem, which vit-jax does not build."
        )
    decoder = mae_decoder.split_off(tensors)
    for pattern, replacement in family.renames.items():
        tensors.rename(pattern, replacement)
    layout.check_not_naflex(tensors, "patch_embed.proj.weight")
    width, channels, patch_size, _ = tensors.shape("patch_embed.proj.weight", 4)
    arguments = config.section("model_args")
    stated_heads = arguments.get("num_heads", timm_families.attention_heads(config.get("architecture", "")))
    if family is timm_families.OPEN_CLIP:
        _from_open_clip(tensors, arguments)
    elif family is timm_families.AUTHORS_DINOV3:
        arguments = _from_dinov3(tensors, width)
        stated_heads = arguments.get("num_heads", 0)
    elif family.is_authors and family.keeps_grid and num_heads is None and width % 64 == 0:
        stated_heads = width // 64  # As in each of DINOv2's sizes.
    num_heads = layout.attention_heads(tensors.origin, stated_heads, num_heads, width)
    spec = _spec(tensors, family, config, arguments, width).replace(
        patch_size=patch_size, num_heads=num_heads
    )
    if root := tensors.first_of((f"{_STEM}stem.conv.weight", f"{_STEM}conv.weight")):
        width, channels, *_ = tensors.shape(root, 4)
        units = layout.unit_counts(tensors, _STEM + r"stages\.{}\.blocks\.{}\.")
        spec = spec.replace(hybrid=True, units=units, width_factor=width / 64, **epsilons.TORCH_CONVOLUTIONS)
    if family.keeps_grid and (has_size or not (size and size.is_trained and _fits(tensors, spec, size))):
        size = None  # It is the size to run at, and says nothing of the table.
    may_lack_rows = family.position_resize != "linear" and not family.token_row
    if spec.position == "learned" and (may_lack_rows or spec.registers):
        spec = _settle_token_rows(
            tensors, spec, preprocessing.size if has_size else size.pixels if size else None
        )
    if spec.distillation_token and "head.weight" in tensors:
        heads.join_heads(tensors, _TWO_HEADS, "head", spec.width)
    if spec.final_norm == "after_pool" and not _pools_first(spec):
        tensors.rename(r"^fc_norm\.", "norm.")
        spec = spec.replace(final_norm="before_pool")

    has_bias = any(name.endswith((".attn.qkv.bias", ".attn.q_bias")) for name in tensors.arrays)
    weights = _layout(spec, "blocks.0.mlp.fc1.weight" in tensors, family.token_row).read(
        tensors,
        spec,
        preprocessing.with_channels(channels),
        tensors.rows("head.weight"),
        size_is_stated=has_size,
        size=size,
        zeros=[f"block_{i}/{x}/bias" for i in range(spec.depth) for x in QKV_LAYERS if not has_bias],
    )
    weights = mae_decoder.attach(weights, decoder, _BLOCK)
    return position_tables.keep_grid(weights) if family.keeps_grid else weights


def as_published(weights: Weights) -> Weights:
    """timm keeps CLIP's projection in the head's place, with a bias of zeros."""
    head = weights.params.get("head")
    if not (weights.spec.is_transformer and weights.spec.pre_norm and head) or weights.labels:
        return weights
    if head["bias"].any() or not head["kernel"].any():
        return weights
    return heads.head_as_projection(weights)


def _from_open_clip(tensors: Tensors, arguments: Settings) -> None:
    if "norm_pre.weight" not in tensors and "global_pool" not in arguments.values:
        raise UserError(f"{tensors.origin} may be a CLIPA. Keep the model's open_clip_config.json beside it.")
    if "proj" in tensors:
        tensors.arrays[f"{_PROJECTION}.weight"] = tensors.arrays.pop("proj").T
    if arguments.get("fc_norm", False):
        tensors.rename(r"^norm\.", "fc_norm.")


def _from_dinov3(tensors: Tensors, width: int) -> Settings:
    """Takes the authors' buffers, and gives the `model_args` that they stand for."""
    (count,) = tensors.shape(name := "rope_embed.periods", 1)
    periods = tensors.take(name, (count,))
    # They may be stored in bfloat16, which blurs the base's third digit.
    base = float(f"{abs(periods[-1]) ** (count / (count - 1)):.2g}") if count > 1 else 100.0
    if width % (4 * count) or not np.allclose(periods, base ** (np.arange(count) / count), rtol=0.02):
        raise tensors.error(name, "does not hold the powers of one base")
    for mask in [name for name in tensors.arrays if name.endswith(".attn.qkv.bias_mask")]:
        bias = tensors.take(mask.removesuffix("_mask"), (3 * width,)) * tensors.take(mask, (3 * width,))
        query, key, value = np.split(bias, 3)
        if key.any():
            raise tensors.error(mask, "does not hide the keys' bias")
        attention = mask.removesuffix("qkv.bias_mask")
        tensors.arrays |= {f"{attention}q_bias": query, f"{attention}v_bias": value}
    tensors.discard(r"local_cls_norm\..*")  # Only pre-training's small crops pass through it.
    stated = dict(num_heads=width // (4 * count), rope_temperature=base, rope_rescale_coords=2.0)
    return Settings(tensors.origin, {**stated, "global_pool": "token"})


def _spec(tensors: Tensors, family: Family, config: Settings, arguments: Settings, width: int) -> ModelSpec:
    name, pools_first = config.get("architecture", ""), "fc_norm.weight" in tensors
    gelu = timm_families.gelu(name)
    if name.startswith("vit_giant_") and family is timm_families.DINOV2:
        arguments.require(act_layer="silu")
    elif "act_layer" in arguments.values:
        gelu = arguments.choose("act_layer", "gelu", _GELUS)
    pools = {pool: pool for pool in ("", *_GLOBAL_POOLS.values())}
    pool = arguments.choose("global_pool", config.get("global_pool", ""), pools)
    hidden = tensors.first_of(("blocks.0.mlp.fc1_x.weight",)) or "blocks.0.mlp.fc1.weight"
    mlp_dim = tensors.shape(hidden, 2)[0]
    is_fused = mlp_dim == 2 * tensors.shape("blocks.0.mlp.fc2.weight", 2)[1]
    # Other architectures have other gates, in tensors of the same shapes.
    swiglu = family.may_be_gated and (is_fused or "fc1_x" in hidden)
    has_pre_norm = "norm_pre.weight" in tensors
    spec = ModelSpec(
        width=width,
        depth=tensors.count(r"blocks\.(\d+)\."),
        mlp_dim=mlp_dim // 2 if swiglu and is_fused else mlp_dim,
        num_heads=1,
        pool=_pool(tensors, pool or ("avg" if pools_first or family.is_eva else "token")),
        final_norm="after_pool" if pools_first else "before_pool" if "norm.weight" in tensors else "none",
        position="learned" if "pos_embed" in tensors else "none",
        position_resize=family.position_resize,
        gelu=gelu,
        norm_eps=family.norm_eps,
        pre_logits=tensors.rows("pre_logits.fc.weight"),
        distillation_token="dist_token" in tensors,
        registers=tensors.shape("reg_token", 3)[1] if "reg_token" in tensors else 0,
        pre_norm=has_pre_norm,
        patch_bias=not has_pre_norm and family is not timm_families.OPEN_CLIP,
        projection=tensors.rows(f"{_PROJECTION}.weight"),
        swiglu=swiglu,
        layer_scale=("blocks.0.gamma_1" if family.is_eva else "blocks.0.ls1.gamma") in tensors,
    )
    if not family.is_eva:
        return spec
    return spec.replace(
        position="rotary",
        key_bias="blocks.0.attn.qkv.bias" in tensors,
        rotary_base=float(arguments.get("rope_temperature", 100.0)),
        rotary_rescale=float(arguments.get("rope_rescale_coords", 1.0)),
    )


def _pool(tensors: Tensors, global_pool: str) -> str:
    if "attn_pool.latent" in tensors:
        return "attention"
    if "cls_token" not in tensors:
        return "mean"
    if "dist_token" in tensors:
        return "token_and_distillation"
    return "patch_mean" if global_pool == "avg" else "token"


def _fits(tensors: Tensors, spec: ModelSpec, size: Size) -> bool:
    rows = tensors.shape("pos_embed", 3)[1] if "pos_embed" in tensors else 0
    return 0 <= rows - math.prod(spec.grid(size.pixels)) <= spec.prefix_tokens


def _settle_token_rows(tensors: Tensors, spec: ModelSpec, size: tuple[int, int] | None) -> ModelSpec:
    """The table has a row for no token, for every token, or (in DINOv2's own files) for all but registers."""
    rows, tokens = tensors.shape("pos_embed", 3)[1], position_tables.token_rows(spec)
    kinds = (0, spec.prefix_tokens, tokens)
    fitting = [n for n in kinds if size and rows - n == math.prod(spec.grid(size))]
    fitting += [n for n in kinds if rows > n and math.isqrt(rows - n) ** 2 == rows - n]
    extra = fitting[0] if fitting else tokens
    if extra > tokens:  # A register is a parameter, so its position is just a part of it.
        table = tensors.take("pos_embed", (1, rows, spec.width))
        registers = tensors.take("reg_token", (1, spec.registers, spec.width))
        tensors.arrays["reg_token"] = registers + table[:, tokens:extra]
        tensors.arrays["pos_embed"] = np.delete(table, range(tokens, extra), axis=1)
    return spec.replace(class_position=False) if tokens and not extra else spec


def architecture(weights: Weights) -> tuple[str, dict[str, Any]]:
    """The name and the `model_args` that build the model in timm."""
    spec, size = weights.spec, weights.preprocessing.size
    layout.check_plain("timm", spec, also=layout.OPTIONS)
    family = timm_families.of_spec(spec)
    if problem := next((what for what, applies in _problems(weights, family).items() if applies), None):
        raise inexpressible("timm", problem)
    hidden = spec.mlp_dim * (2 if spec.swiglu and not family.is_eva else 1)
    ratio = hidden / spec.width
    arguments = {
        "img_size": list(size),
        "patch_size": spec.patch_size,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.num_heads,
        "mlp_ratio": ratio if int(ratio * spec.width) == hidden else ratio + 1e-9,  # timm truncates.
        "class_token": spec.has_class_token,
        "global_pool": _GLOBAL_POOLS[spec.pool],
    }
    layer_scale = spec.layer_scale_init or 1e-5 if spec.layer_scale else None  # To timm, 0 means none.
    if family.is_eva:
        return family.exported_as, arguments | {
            "init_values": layer_scale,
            "num_reg_tokens": spec.registers,
            "swiglu_mlp": spec.swiglu,
            "swiglu_align_to": 1,  # Any number but 0 keeps the gate apart.
            "dynamic_img_size": not any(spec.unseen_edge(size)),  # It takes only whole patches.
            "use_fc_norm": _pools_first(spec),
            "use_post_transformer_norm": spec.final_norm != "none" and not _pools_first(spec),
            "rope_temperature": spec.rotary_base,
            **({"rope_rescale_coords": spec.rotary_rescale} if spec.rotary_rescale > 1 else {}),
        }
    arguments |= {"final_norm": spec.final_norm != "none", "fc_norm": _pools_first(spec)}
    if not spec.swiglu:
        arguments["act_layer"] = {ours: theirs for theirs, ours in _GELUS.items()}[spec.gelu]
    if family is not timm_families.PLAIN or spec.layer_scale:
        arguments["init_values"] = layer_scale
    options = {"reg_tokens": spec.registers, "pre_norm": spec.pre_norm, "no_embed_class": _lacks_rows(spec)}
    arguments |= {name: value for name, value in options.items() if value}
    return _HYBRIDS[spec.units] if spec.hybrid else family.exported_as, arguments


def _lacks_rows(spec: ModelSpec) -> bool:
    """The distilled class has rows for its tokens whatever its arguments say."""
    return not spec.class_position and not spec.distillation_token


def _problems(weights: Weights, family: Family) -> dict[str, object]:
    """What timm has no class for, and whether the model is that."""
    spec, size = weights.spec, weights.preprocessing.size
    is_rotary, pools_by_attention = spec.position == "rotary", spec.pool == "attention"
    reads_both = spec.pool == "token_and_distillation" or (spec.pool == "token" and weights.num_classes)
    problems = {
        "a pre-logits layer, which fine-tuning removes": spec.pre_logits,
        "a class token joined to the mean of the patches": spec.pool == "token_and_mean",
        f"model.pre_norm={spec.pre_norm} with model.patch_bias={spec.patch_bias}": (
            spec.pre_norm == spec.patch_bias
        ),
        f"model.key_bias={spec.key_bias} with model.position={spec.position}": spec.key_bias == is_rotary,
        "a projection without model.pre_norm": spec.projection and not spec.pre_norm,
        f"a distillation token with model.pool={spec.pool}": spec.distillation_token and not reads_both,
        "a distillation token beside registers, SwiGLU, a projection or a norm after the pooling": (
            spec.distillation_token
            and (spec.registers or spec.swiglu or spec.projection or _pools_first(spec))
        ),
        "rotary positions beside a stem, a distillation token, attention pooling or model.pre_norm": (
            is_rotary and (spec.hybrid or spec.distillation_token or pools_by_attention or spec.pre_norm)
        ),
        f"rotary positions with model.gelu={spec.gelu}": is_rotary and not spec.swiglu and spec.gelu != "erf",
        # Another epsilon is matched by scaling the residual stream, and only a norm undoes that.
        f"model.final_norm=none with model.norm_eps={spec.norm_eps}": (
            spec.final_norm == "none" and spec.norm_eps != family.norm_eps
        ),
        "attention pooling beside SwiGLU": pools_by_attention and spec.swiglu,
        f"attention pooling with model.norm_eps={spec.norm_eps}": (
            pools_by_attention and spec.norm_eps != family.norm_eps
        ),
    }
    if not spec.hybrid:
        return problems
    is_known = spec.units in _HYBRIDS and (spec.width_factor, spec.groups) == (1, 32)
    return problems | {
        "a stem other than those of the paper's hybrids": not is_known,
        "a hybrid with SwiGLU or a distillation token": spec.swiglu or spec.distillation_token,
        "a hybrid whose patches do not tile the stem's feature map": any(
            -(-side * spec.patch_size // spec.stride) % spec.patch_size for side in size
        ),
    }


def write(weights: Weights) -> dict[str, np.ndarray]:
    weights = heads.projection_as_head(weights)
    spec, tokens = weights.spec, position_tables.token_rows(weights.spec)
    has_two_heads = spec.distillation_token and weights.num_classes
    if has_two_heads:
        weights = heads.widened(weights, "token_and_distillation")
    arrays = _layout(spec, gate_is_fused=spec.position != "rotary").write(weights)
    if has_two_heads:
        heads.split_head(arrays, "head", _TWO_HEADS)
    if (table := arrays.get("pos_embed")) is not None:
        padded = np.insert(table, [tokens] * spec.registers, 0, axis=1)
        arrays["pos_embed"] = np.ascontiguousarray(table[:, tokens:]) if _lacks_rows(spec) else padded
    return arrays
