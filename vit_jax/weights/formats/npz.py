"""Google's .npz files: the original ViTs, AugReg's, hybrids, big_vision's, and Big Transfer (BiT)."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout, notes, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Shape, Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import resnets
from vit_jax.weights.layout import FLAX_LEAVES, Layout, inexpressible, nested

IMAGENET_21K_CLASSES = 21_843  # Every published head of this size was trained with a sigmoid loss.

_BIT_HEAD = "resnet/head/conv2d"
_BIT_UNIT = "{}/standardized_conv2d", "{}/group_norm", "a/proj/standardized_conv2d"
_BIT = Layout(
    {
        "root_conv": "resnet/root_block/standardized_conv2d",
        **resnets.units("resnet/block{}/unit{:02d}/", _BIT_UNIT, "abc"),
        "final_norm": "resnet/group_norm",
        "head": _BIT_HEAD,
        "head/bias": f"{_BIT_HEAD}/bias",
    },
    {"kernel": "/kernel", "scale": "/gamma", "bias": "/beta"},
    first=(1, 1),
    reshape=lambda name, shape: (1, 1, *shape) if name == f"{_BIT_HEAD}/kernel" else shape,
)
_BIT_CONVOLUTIONS: dict[str, Any] = dict(epsilons.TORCH_CONVOLUTIONS, conv_eps=1e-10)
_STEM_CONVOLUTIONS = epsilons.of_convolutions(ModelSpec())

_TABLES = ("Transformer/posembed_input/pos_embedding", "pos_embedding", "Transformer/pos_embedding")
# Before Linen, Flax numbered a module's layers in one sequence; the released files are of that age.
_RELEASED = ("MultiHeadDotProductAttention_1", "LayerNorm_2", "MlpBlock_3")
_LINEN = ("MultiHeadDotProductAttention_0", "LayerNorm_1", "MlpBlock_0")
_BLOCK = "Transformer/encoderblock_"


def _layers(attention: str, mlp_norm: str, mlp: str) -> dict[str, str]:
    rows = {f"attention/{name}": f"{attention}/{name}" for name in (*layout.QKV, "out")}
    return rows | {"mlp_norm": mlp_norm, "mlp/hidden": f"{mlp}/Dense_0", "mlp/out": f"{mlp}/Dense_1"}


def _vit_layout(names: tuple[str, str, str], table: str, num_heads: int) -> Layout:
    stem = resnets.units("block{}/unit{}/", ("conv{}", "gn{}", "conv_proj", "gn_proj"))
    pool = _layers(*_LINEN) | {"mlp_norm": "LayerNorm_0", "probe": "probe"}
    modules = {
        **nested("stem/", "", {"root_conv": "conv_root", "root_norm": "gn_root", **stem}),
        "patch_embedding": "embedding",
        "class_token": "cls",
        "position": table,
        **nested("block_{}/", _BLOCK + "{}/", {"attention_norm": "LayerNorm_0", **_layers(*names)}),
        "final_norm": "Transformer/encoder_norm",
        **nested("attention_pool/", "MAPHead_0/", pool),
        "pre_logits": "pre_logits",
        "head": "head",
    }

    def reshape(name: str, shape: Shape) -> Shape:
        module, leaf = f"/{name}".split("/")[-2:]
        if module in layout.QKV:
            return (*shape[:-1], num_heads, shape[-1] // num_heads)
        if (module, leaf) == ("out", "kernel"):
            return num_heads, shape[0] // num_heads, shape[1]
        return (1, 1, 1, *shape) if module.startswith("gn") else shape

    return Layout(modules, FLAX_LEAVES, first=(1, 1), reshape=reshape)


def read(found: Contents) -> Weights:
    note = found.tensors.arrays.pop(notes.KEY, None)
    noted = None if note is None else notes.parse(note.tobytes(), found.tensors.origin)
    weights = (
        _read_bit(found.tensors, noted) if found.architecture.family == "bit" else _read_vit(found, noted)
    )
    if noted is None:
        return dataclasses.replace(weights, sigmoid=weights.num_classes == IMAGENET_21K_CLASSES)
    weights = epsilons.convert(weights, epsilons.of_convolutions(noted.spec))
    return dataclasses.replace(
        noted, spec=weights.spec, params=weights.params, preprocessing=weights.preprocessing
    )


def _outputs(tensors: Tensors, kernel: str, ndim: int = 2) -> int:
    """The width of an optional layer, or 0."""
    return tensors.shape(kernel, ndim)[-1] if kernel in tensors else 0


def _read_bit(tensors: Tensors, noted: Weights | None) -> Weights:
    tensors.rename(r"standardized_conv2d_\d+", "standardized_conv2d")
    size, channels = resnets.size(tensors, _BIT)
    spec = (noted.spec if noted else ModelSpec("bit", zero_pad_pool=True, **size)).replace(
        **_BIT_CONVOLUTIONS
    )
    preprocessing = noted.preprocessing if noted else Preprocessing(channels=channels)
    return _BIT.read(tensors, spec, preprocessing, _outputs(tensors, f"{_BIT_HEAD}/kernel", 4))


def _read_vit(found: Contents, noted: Weights | None) -> Weights:
    tensors = found.tensors
    # A scanned big_vision model has one block, with a leading depth axis.
    for name, stacked in tensors.under("Transformer/encoderblock/").arrays.items():
        tensors.arrays |= {f"{_BLOCK}{i}/{name}": layer for i, layer in enumerate(stacked)}
    tensors.discard("Transformer/encoderblock/.*")

    names = _RELEASED if tensors.holds(f"{_BLOCK}0/{_RELEASED[0]}/") else _LINEN
    table = tensors.first_of(_TABLES)
    layout.check_not_naflex(tensors, "embedding/kernel")
    patch_size, _, channels, width = tensors.shape("embedding/kernel", 4)
    stated = tensors.shape(f"{_BLOCK}0/{names[0]}/query/kernel", 3)[1]
    spec = ModelSpec(
        width=width,
        depth=tensors.count(_BLOCK + r"(\d+)/"),
        mlp_dim=tensors.shape(f"{_BLOCK}0/{names[2]}/Dense_0/kernel", 2)[1],
        num_heads=layout.attention_heads(tensors.origin, stated, found.num_heads, width),
        patch_size=patch_size,
        pool="token" if "cls" in tensors else "attention" if "MAPHead_0/probe" in tensors else "mean",
        # Only big_vision leaves the table out, for its fixed one.
        position="learned" if table or names == _RELEASED else "sincos_big_vision",
        pre_logits=_outputs(tensors, "pre_logits/kernel"),
    )
    plan = _vit_layout(names, table or _TABLES[0], spec.num_heads)
    if "conv_root/kernel" in tensors:
        size, channels = resnets.size(tensors, plan, "stem/")
        spec = spec.replace(hybrid=True, **size)

    preprocessing, num_classes = Preprocessing(channels=channels), _outputs(tensors, "head/kernel")
    if noted:
        spec = noted.spec.replace(position="learned", position_grid=())
        spec = spec.replace(**_STEM_CONVOLUTIONS) if spec.hybrid else spec
        weights = plan.read(tensors, spec, noted.preprocessing, num_classes, size=found.size)
        return position_tables.as_noted(weights, noted.spec)
    # big_vision evaluates on a crop, except SigLIP.
    if names == _LINEN and table != _TABLES[0] and spec.pool != "attention":
        preprocessing = Preprocessing(preprocessing.size, channels, "short_side", 0.875, "area")
    return plan.read(tensors, spec, preprocessing, num_classes, size_is_stated=False, size=found.size)


def check(weights: Weights) -> None:
    spec, theirs = weights.spec, ModelSpec()
    layout.check_plain("npz", spec)
    if spec.family == "resnet":
        raise inexpressible("npz", "a BatchNorm ResNet")
    if (spec.hybrid or spec.family == "bit") and spec.groups != theirs.groups:
        raise inexpressible(
            "npz", f"a {'stem' if spec.hybrid else 'BiT'} with {spec.groups} GroupNorm groups"
        )
    if spec.family == "bit":
        return resnets.check_bit("npz", spec)
    if spec.position == "rotary":
        raise inexpressible("npz", "rotary positions")
    if spec.pool not in ("token", "mean", "attention"):
        raise inexpressible("npz", f"model.pool={spec.pool}")
    if spec.final_norm == "none" or (spec.final_norm == "after_pool" and spec.pool != "token"):
        raise inexpressible("npz", f"final_norm={spec.final_norm}")
    if own := [key for key in ("gelu", "norm_eps") if getattr(spec, key) != getattr(theirs, key)]:
        what = " and ".join(f"model.{key}={getattr(spec, key)}" for key in own)
        cure = "".join(f"#{key}={getattr(theirs, key)}" for key in own)
        raise inexpressible(
            "npz", f"{what}. To accept slightly different outputs, add {cure} to the location"
        )


def write(weights: Weights) -> bytes:
    """A ViT has the released files' names, or big_vision's for attention pooling. timm reads both."""
    spec = weights.spec
    if spec.family == "bit":
        plan, constants = _BIT, _BIT_CONVOLUTIONS
    else:
        names, table = (_LINEN, _TABLES[1]) if spec.pool == "attention" else (_RELEASED, _TABLES[0])
        plan, constants = _vit_layout(names, table, spec.num_heads), _STEM_CONVOLUTIONS
    arrays: dict[str, Any] = plan.write(epsilons.convert(position_tables.on_image_grid(weights), constants))
    # As bytes, not a string: some readers turn every entry into a device array.
    arrays[notes.KEY] = np.frombuffer(json.dumps(notes.write(weights)).encode(), np.uint8)
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()
