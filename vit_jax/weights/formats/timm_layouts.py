"""timm's tensor names, which torchvision's ResNet and MoCo v3 share, and the architecture they imply."""

import dataclasses

import numpy as np

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import places
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.layout import QKV, Layout, nested
from vit_jax.weights.position_tables import Size

NORM_EPS = 1e-6
_STEM = places.HYBRID_STEM
_BLOCK = {
    "attention_norm": "norm1",
    **{f"attention/{name}": f"attn.qkv[{name}]" for name in QKV},  # Thirds of one tensor.
    "attention/out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp/hidden": "mlp.fc1",
    "mlp/out": "mlp.fc2",
}
_UNIT = {
    **{f"{kind}{i}": f"{kind}{i}" for kind in ("conv", "norm") for i in (1, 2, 3)},
    "shortcut_conv": "downsample.conv",
    "shortcut_norm": "downsample.norm",
}
_BATCH_NORM_UNIT = {
    **{f"conv{i}": f"conv{i}" for i in (1, 2, 3)},
    **{f"norm{i}": f"bn{i}" for i in (1, 2, 3)},
    "shortcut_conv": "downsample.0",
    "shortcut_norm": "downsample.1",
}
_FIRST_TENSORS = places.first_tensors("timm")


def family_of(tensors: Tensors) -> str | None:
    return places.family_of(tensors.arrays, "timm")


def _layout(spec: ModelSpec) -> Layout:
    if spec.family == "bit":
        modules = {"root_conv": "stem.conv", "final_norm": "norm", "head": "head.fc"}
        return Layout(
            modules | nested("stage_{}/unit_{}/", "stages.{}.blocks.{}.", _UNIT),
            reshape=lambda name, shape: (*shape, 1, 1) if name == "head.fc.weight" else shape,
        )
    if spec.family == "resnet":  # Its stages count from 1 and its units from 0.
        modules = {"root_conv": "conv1", "root_norm": "bn1", "head": "fc"}
        return Layout(modules | nested("stage_{}/unit_{}/", "layer{}.{}.", _BATCH_NORM_UNIT), first=(1, 0))
    root = _STEM + ("stem." if spec.units else "")
    return Layout(
        {
            "stem/root_conv": root + "conv",
            "stem/root_norm": root + "norm",
            **nested("stem/stage_{}/unit_{}/", _STEM + "stages.{}.blocks.{}.", _UNIT),
            "patch_embedding": "patch_embed.proj",
            "class_token": "cls_token",
            "position": "pos_embed",
            **nested("block_{}/", "blocks.{}.", _BLOCK),
            "final_norm": "fc_norm" if (spec.pool, spec.final_norm) == ("mean", "after_pool") else "norm",
            "pre_logits": "pre_logits.fc",
            "head": "head",
        }
    )


def read(
    tensors: Tensors,
    preprocessing: Preprocessing,
    *,
    size_is_stated: bool,
    stated_heads: int | None,
    given_heads: int | None,
    size: Size | None = None,
) -> Weights:
    """Unless the size is stated, a ViT's comes from its position table."""
    family = family_of(tensors) or "vit"
    tensors.discard(r".*\.num_batches_tracked")
    width, channels, patch_size, _ = tensors.shape(_FIRST_TENSORS[family], 4)
    if family == "vit":
        heads = layout.attention_heads(tensors.origin, stated_heads, given_heads, width)
        spec = _vit_spec(tensors, width, patch_size, heads)
        if root := tensors.first_of((f"{_STEM}stem.conv.weight", f"{_STEM}conv.weight")):
            width, channels, *_ = tensors.shape(root, 4)
            units = layout.unit_counts(tensors, _STEM + r"stages\.{}\.blocks\.{}\.")
            spec = spec.replace(
                hybrid=True, units=units, width_factor=width / 64, **epsilons.TORCH_CONVOLUTIONS
            )
        has_bias = any(name.endswith(".attn.qkv.bias") for name in tensors.arrays)
        for i in range(spec.depth):
            layout.split_qkv(tensors, f"blocks.{i}.attn.qkv", ".", spec.width, has_bias)
    else:
        spec = _resnet_spec(tensors, family, width)
    plan, preprocessing = _layout(spec), with_channels(preprocessing, channels)
    num_classes = tensors.rows(plan.modules["head"] + ".weight")
    return plan.read(tensors, spec, preprocessing, num_classes, size_is_stated=size_is_stated, size=size)


def with_channels(preprocessing: Preprocessing, channels: int) -> Preprocessing:
    if channels == preprocessing.channels:
        return preprocessing
    mean, std = ((float(np.mean(values)),) for values in (preprocessing.mean, preprocessing.std))
    return dataclasses.replace(preprocessing, channels=channels, mean=mean, std=std)


def _vit_spec(tensors: Tensors, width: int, patch_size: int, heads: int) -> ModelSpec:
    has_token, pools_first = "cls_token" in tensors, "fc_norm.weight" in tensors
    if has_token and pools_first:
        raise pooled_beside_token(tensors.origin)
    return ModelSpec(
        width=width,
        depth=tensors.count(r"blocks\.(\d+)\."),
        mlp_dim=tensors.shape("blocks.0.mlp.fc1.weight", 2)[0],
        num_heads=heads,
        patch_size=patch_size,
        pool="token" if has_token else "mean",
        final_norm="after_pool" if pools_first else "before_pool" if "norm.weight" in tensors else "none",
        position="learned" if "pos_embed" in tensors else "none",
        gelu="erf",
        norm_eps=NORM_EPS,
        pre_logits=tensors.rows("pre_logits.fc.weight"),
    )


def pooled_beside_token(origin: str) -> UserError:
    return UserError(f"{origin} has a class token but averages its patches, which vit-jax does not build.")


def _resnet_spec(tensors: Tensors, family: str, width: int) -> ModelSpec:
    spec = ModelSpec(family, width_factor=width / 64, pool="mean")
    if family == "bit":
        units = layout.unit_counts(tensors, r"stages\.{}\.blocks\.{}\.")
        return spec.replace(units=units, zero_pad_pool=True, **epsilons.TORCH_CONVOLUTIONS)
    if "layer1.0.conv2.weight" in tensors and "layer1.0.bn3.weight" not in tensors:
        raise UserError(
            f"{tensors.origin} has two-layer units, as ResNet-18; vit-jax builds bottleneck ResNets."
        )
    return spec.replace(units=layout.unit_counts(tensors, r"layer{}\.{}\.", first=(1, 0)))


def write(weights: Weights) -> dict[str, np.ndarray]:
    arrays = _layout(weights.spec).write(weights)
    for name in [name for name in arrays if "[query]" in name]:
        thirds = [arrays.pop(name.replace("query", part)) for part in QKV]
        arrays[name.replace("[query]", "")] = np.concatenate(thirds)
    epsilons.add_batch_counters(arrays)
    return arrays
