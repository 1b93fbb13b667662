"""timm's folders (config.json and model.safetensors) and bare state dicts."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from vit_jax.data.images import enlarged
from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout, notes, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import moco, timm_layouts
from vit_jax.weights.layout import inexpressible
from vit_jax.weights.position_tables import Size

log = logging.getLogger(__name__)

_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}
# Other architectures may have the same tensors and use them differently, so only these are read.
_VIT = re.compile(
    rf"(?:vit|deit)_({'|'.join(_HEADS)})_(?:patch\d+(?:_gap)?|r_s16_p8|r\d+_s\d+)_\d+(?:_in21k|_miil)?"
)
_RESNET = re.compile(r"resnet(26|50|101|152|200)|resnetv2_\d+x\d+_bit\w*")
_MODEL_ARGS = {
    *("img_size", "patch_size", "in_chans", "num_classes", "embed_dim", "depth", "num_heads", "mlp_ratio"),
    *("class_token", "global_pool", "fc_norm", "final_norm", "pos_embed", "no_embed_class", "qkv_bias"),
    *("act_layer", "layers", "dynamic_img_size", "weight_init", "zero_init_last"),
}
# timm has one function for each stem and each BiT, and their arguments cannot change the ResNet.
_HYBRIDS = {
    (): "vit_tiny_r_s16_p8_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
}
_BITS = {
    (units, factor): f"resnetv2_{3 * sum(units) + 2}x{factor}_bit"
    for units, factors in {(3, 4, 6, 3): (1, 3), (3, 4, 23, 3): (1, 3), (3, 8, 36, 3): (2, 4)}.items()
    for factor in factors
}
_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", "box": "area"}
_USUAL = {
    "vit": Preprocessing(resize="short_side", crop_fraction=0.9, interpolation="bicubic"),
    "deit": dataclasses.replace(moco.IMAGENET, interpolation="bicubic"),
    "bit": Preprocessing(resize="short_side", crop_fraction=0.875),
    "resnet": moco.IMAGENET,
}
_DEIT_WRAPPERS = ("model", "model_ema", "teacher", "student")  # DeiT's and DINO's, which prepare alike.

family_of = timm_layouts.family_of


def check_supported(config: Settings) -> None:
    name = config.get("architecture", "")
    if not (_VIT.fullmatch(name) or _RESNET.fullmatch(name)):
        raise config.error("architecture", "is not a plain ViT, DeiT, hybrid, BiT or bottleneck ResNet")
    arguments = config.section("model_args")
    for key in arguments.values:
        if key not in _MODEL_ARGS and not key.endswith("_rate"):
            raise arguments.error(key, "in model_args changes the model in a way that vit-jax does not build")


def _stated_heads(architecture: str) -> int | None:
    return _HEADS[match[1]] if (match := _VIT.fullmatch(architecture)) else None


def read_bare(
    tensors: Tensors, extras: Mapping[str, Any], num_heads: int | None, size: Size | None = None
) -> Weights:
    """A state dict with no config.json. timm's training script saves the architecture's name with it."""
    architecture = extras.get("arch", "")
    if architecture:
        check_supported(Settings(tensors.origin, {"architecture": architecture}))
    kind = family_of(tensors) or "vit"
    if kind == "vit" and (extras.get("wrapper") in _DEIT_WRAPPERS or architecture.startswith("deit")):
        kind = "deit"
    weights = timm_layouts.read(
        tensors,
        _USUAL[kind],
        size_is_stated=False,
        stated_heads=_stated_heads(architecture),
        given_heads=num_heads,
        size=size,
    )
    log.warning("%s does not say how to prepare images; assuming %s.", tensors.origin, weights.preprocessing)
    return weights


def read(tensors: Tensors, config: Settings, num_heads: int | None, size: Size | None = None) -> Weights:
    arguments = config.section("model_args")
    data = config.section("pretrained_cfg") if "pretrained_cfg" in config.values else config
    preprocessing = _read_preprocessing(data)
    if "img_size" in arguments.values:
        preprocessing = dataclasses.replace(preprocessing, size=arguments.sides("img_size", ()))
    pool = arguments.choose(
        "global_pool", config.get("global_pool", ""), {name: name for name in ("", "token", "avg")}
    )
    if pool == "avg" and "cls_token" in tensors:
        raise timm_layouts.pooled_beside_token(config.origin)
    stated = arguments.get("num_heads", _stated_heads(config.get("architecture", "")), int)
    weights = timm_layouts.read(
        tensors, preprocessing, size_is_stated=True, stated_heads=stated, given_heads=num_heads, size=size
    )
    spec = weights.spec
    if spec.is_transformer:
        spec = spec.replace(gelu=arguments.choose("act_layer", "gelu", {"gelu": "erf", "gelu_tanh": "tanh"}))
    else:
        arguments.require(act_layer="relu")
    weights = dataclasses.replace(weights, spec=spec, labels=_labels(config) if weights.num_classes else None)
    return _undo_export(weights, config.section(notes.KEY)) if notes.KEY in config.values else weights


def _labels(config: Settings) -> tuple[str, ...] | None:
    names = config.get("label_names", [], list, dict)
    if isinstance(names, dict):  # By index, and perhaps with gaps.
        names = [names.get(str(i), i) for i in range(config.get("num_classes", len(names)))]
    descriptions = config.get("label_descriptions", {})
    return tuple(str(descriptions.get(str(name), name)) for name in names) or None


def _read_preprocessing(data: Settings) -> Preprocessing:
    channels, height, width = data.sides("input_size", (3, 224, 224), 3)
    if not 0 < (fraction := data.get("crop_pct", 0.875)) <= 1:
        raise data.error("crop_pct", "should be above 0 and at most 1")
    return Preprocessing(
        size=(height, width),
        channels=channels,
        resize=data.choose("crop_mode", "center", {"center": "short_side", "squash": "squash"}),
        crop_fraction=fraction,
        interpolation=data.choose("interpolation", "bicubic", _FILTERS),
        mean=data.numbers("mean", moco.IMAGENET.mean, 1, 3, channels)[:channels],
        std=data.numbers("std", moco.IMAGENET.std, 1, 3, channels)[:channels],
    )


def _write_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    channels, (height, width) = preprocessing.channels, preprocessing.size
    fraction = preprocessing.crop_fraction
    if math.floor(height / fraction) < enlarged((height, width), fraction)[0]:
        fraction -= 1e-9  # timm rounds the resized side down, even from 247.999...
    return {
        "input_size": [channels, height, width],
        "crop_mode": "center" if preprocessing.resize == "short_side" else "squash",
        "crop_pct": fraction,
        "interpolation": {ours: theirs for theirs, ours in _FILTERS.items()}[preprocessing.interpolation],
        "mean": (list(preprocessing.mean) * channels)[:channels],
        "std": (list(preprocessing.std) * channels)[:channels],
    }


def _undo_export(weights: Weights, note: Settings) -> Weights:
    noted = notes.read(note)
    weights = notes.refine(weights, noted, _write_preprocessing)
    weights = epsilons.convert(weights, epsilons.of_convolutions(noted.spec))
    if weights.spec.is_transformer:
        weights = epsilons.scale_stream(weights, 1 / note.get("stream_gain", 1.0), noted.spec.norm_eps)
        weights = position_tables.recognise_fixed(weights)
    return dataclasses.replace(weights, sigmoid=noted.sigmoid, regression=noted.regression)


def write(weights: Weights) -> dict[str, bytes]:
    """A folder for `timm.create_model("local-dir:PATH", pretrained=True)`."""
    spec, note = weights.spec, notes.write(weights, labels=False)
    layout.check_plain("timm", spec)
    architecture, arguments = _vit_arguments(weights) if spec.is_transformer else _resnet_arguments(spec)
    converted = epsilons.convert(weights, epsilons.TORCH_CONVOLUTIONS)
    if spec.is_transformer and spec.norm_eps != timm_layouts.NORM_EPS:
        note["stream_gain"] = gain = epsilons.stream_gain(weights, timm_layouts.NORM_EPS)
        converted = epsilons.scale_stream(converted, gain, timm_layouts.NORM_EPS)
        log.info("timm fixes LayerNorm's epsilon, so the residual stream is scaled by %g to match.", gain)
    config = {
        "architecture": architecture,
        "num_classes": weights.num_classes,
        "model_args": {**arguments, "in_chans": weights.preprocessing.channels},
        "pretrained_cfg": {
            **_write_preprocessing(weights.preprocessing),
            "fixed_input_size": spec.is_transformer,
            "num_classes": weights.num_classes,
        },
        **({"label_names": list(weights.labels)} if weights.labels else {}),
        notes.KEY: note,
    }
    return {
        "model.safetensors": safetensors.numpy.save(timm_layouts.write(converted), {"format": "pt"}),
        "config.json": json.dumps(config, indent=2).encode(),
    }


def _vit_arguments(weights: Weights) -> tuple[str, dict[str, Any]]:
    spec, size = weights.spec, weights.preprocessing.size
    if spec.pre_logits:
        raise inexpressible("timm", "a pre-logits layer, which npz can and fine-tuning removes")
    if spec.hybrid and (spec.units not in _HYBRIDS or (spec.width_factor, spec.groups) != (1, 32)):
        raise inexpressible("timm", "a stem other than those of the paper's hybrids")
    if spec.hybrid and any(-(-side * spec.patch_size // spec.stride) % spec.patch_size for side in size):
        raise inexpressible("timm", "a hybrid whose patches do not tile the stem's feature map")
    ratio = spec.mlp_dim / spec.width
    return _HYBRIDS[spec.units] if spec.hybrid else "vit_base_patch16_224", {
        "img_size": list(size),
        "patch_size": spec.patch_size,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.num_heads,
        "mlp_ratio": ratio if int(ratio * spec.width) == spec.mlp_dim else ratio + 1e-9,  # timm truncates.
        "act_layer": "gelu" if spec.gelu == "erf" else "gelu_tanh",
        "class_token": spec.pool == "token",
        "global_pool": "token" if spec.pool == "token" else "avg",
        "final_norm": spec.final_norm != "none",
        "fc_norm": (spec.pool, spec.final_norm) == ("mean", "after_pool"),
    }


def _resnet_arguments(spec: ModelSpec) -> tuple[str, dict[str, Any]]:
    if spec.family == "resnet":
        if len(spec.units) != 4 or spec.width_factor != 1:
            raise inexpressible("timm", "a ResNet that is not four stages at the usual width, which hf can")
        return "resnet50", {"layers": list(spec.units)}
    epsilons.check_torch_bit("timm", spec)
    for shape, name in _BITS.items():
        if shape == (spec.units, spec.width_factor) and spec.groups == 32:
            return name, {}
    raise inexpressible(
        "timm", "a BiT other than R50x1, R50x3, R101x1, R101x3, R152x2 and R152x4, which hf can"
    )
