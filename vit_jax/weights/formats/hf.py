"""Hugging Face `transformers` folders: the ViTs in `hf_families.py`, BiT and ResNet."""

import dataclasses
import json
from typing import Any

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.resnet import EXPANSION, root_width
from vit_jax.weights import epsilons, layout, notes, statements
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import hf_families, hf_processor, hf_vit, mae_decoder, resnets
from vit_jax.weights.layout import Layout, inexpressible, nested

_STAGES = "encoder.stages.{}.layers.{}."
_RESNET_UNIT = (
    "layer.{}.convolution",
    "layer.{}.normalization",
    "shortcut.convolution",
    "shortcut.normalization",
)
_RESNETS = {
    "bit": {
        "root_conv": "embedder.convolution",
        **resnets.units(_STAGES, resnets.BIT_UNIT),
        "final_norm": "norm",
    },
    "resnet": {
        "root_conv": "embedder.embedder.convolution",
        "root_norm": "embedder.embedder.normalization",
        **resnets.units(_STAGES, _RESNET_UNIT, "012"),
    },
}
# The settings that change a ResNet's outputs but not its tensors.
_RESNET_SETTINGS: dict[str, dict[str, Any]] = {
    "bit": dict(
        layer_type="preactivation", global_padding=None, embedding_dynamic_padding=False, output_stride=32
    ),
    "resnet": dict(layer_type="bottleneck", downsample_in_first_stage=False, downsample_in_bottleneck=False),
}
_FAMILIES = {**hf_families.MODEL_TYPES, **{family: family for family in _RESNETS}}
_MULTI_LABEL, _REGRESSION = "multi_label_classification", "regression"
_MAE_KEYS = {
    "decoder_num_attention_heads": "decoder_heads",
    "mask_ratio": "mask_ratio",
    "norm_pix_loss": "normalise_targets",
}


def _resnet_layout(family: str, prefix: str = "") -> Layout:
    """A classifier keeps all but its head under the model type's name; a bare encoder has no prefix."""
    return Layout({**nested("", prefix, _RESNETS[family]), "head": "classifier.1"})


def check_supported(config: Settings) -> str:
    if config.get("model_type", "") in ("siglip2", "siglip2_vision_model"):
        raise layout.naflex(config.origin)
    return config.choose("model_type", "", _FAMILIES)


def read(found: Contents) -> Weights:
    tensors, processor = found.tensors, found.processor
    shown = found.architecture.family if found.architecture.family in _RESNETS else hf_vit.family_of(tensors)
    family = check_supported(config := found.config or Settings(tensors.origin, {"model_type": shown}))
    decoder = mae_decoder.split_off(tensors, "decoder.")
    if vit := hf_families.FAMILIES.get(family):
        weights = hf_vit.read(found, vit, config)
        stated = {ours: config.values[key] for key, ours in _MAE_KEYS.items() if key in config.values}
        if not stated.get("mask_ratio", 1):  # Saved for features, so it says nothing about pre-training.
            del stated["mask_ratio"]
        weights = mae_decoder.attach(weights, decoder, hf_families.MAE.block, **stated)
    else:
        weights = _read_resnet(tensors, config, family)

    noted = notes.read(config.section(notes.KEY)) if notes.KEY in config.values else None
    fixed_size = weights.preprocessing.size if vit and not vit.takes_any_size else None
    if noted and (not processor or hf_processor.describes(processor, noted.preprocessing, fixed_size)):
        weights = dataclasses.replace(weights, preprocessing=noted.preprocessing)
    elif processor or not vit:
        weights = hf_processor.read(processor or Settings("", {}), family, weights, fixed_size)
    if not noted and not processor:
        weights = weights.doubting(statements.NORMALISATION)
    weights = dataclasses.replace(weights, labels=_labels(config, weights.num_classes))
    weights = with_problem_type(weights, config)
    if not noted:
        return weights
    return epsilons.convert(
        notes.refine(weights, noted, hf_processor.write), epsilons.of_convolutions(noted.spec)
    )


def with_problem_type(weights: Weights, config: Settings) -> Weights:
    """What the logits mean to transformers' pipeline. It writes this key in timm's folders too."""
    if not (problem := config.get("problem_type", "")):
        return weights
    return dataclasses.replace(weights, sigmoid=problem == _MULTI_LABEL, regression=problem == _REGRESSION)


def _read_resnet(tensors: Tensors, config: Settings, family: str) -> Weights:
    config.require(hidden_act="relu", **_RESNET_SETTINGS[family])
    stated = {"groups": config.get("num_groups", 32)} if family == "bit" else {}
    if depths := config.get("depths", []):
        stated["units"] = depths
    return resnets.read(tensors, _resnet_layout(family), family, Preprocessing(), **stated)


def _labels(config: Settings, num_classes: int) -> tuple[str, ...] | None:
    names = config.get("id2label", {})
    if not num_classes or all(name == f"LABEL_{i}" for i, name in names.items()):
        return None
    if set(names) != set(map(str, range(num_classes))):
        raise UserError(
            f"{config.origin} names {len(names)} classes in id2label, but the classifier's weight has rows "
            f"0 to {num_classes - 1}. They come from different models; fetch or save the folder again."
        )
    return tuple(str(names[str(i)]) for i in range(num_classes))


def check(weights: Weights) -> None:
    if weights.spec.is_transformer:
        hf_vit.choose(weights)
    else:
        _resnet_config(weights)


def write(weights: Weights) -> dict[str, bytes]:
    spec = weights.spec
    if spec.is_transformer:
        config, arrays = hf_vit.write(weights)
    else:
        config = _resnet_config(weights)
        plan = _resnet_layout(spec.family, f"{spec.family}." if weights.num_classes else "")
        arrays = resnets.write(weights, plan)
    config[notes.KEY] = notes.write(weights, lists=False)
    if weights.num_classes:
        labels = weights.labels or [f"LABEL_{i}" for i in range(weights.num_classes)]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: i for i, label in enumerate(labels)}
        config["problem_type"] = (
            _REGRESSION if weights.regression else _MULTI_LABEL if weights.sigmoid else None
        )
    return {
        "model.safetensors": notes.as_safetensors(arrays, weights.seen),
        "preprocessor_config.json": json.dumps(hf_processor.write(weights.preprocessing), indent=2).encode(),
        "config.json": json.dumps(config, indent=2).encode(),
    }


def _resnet_config(weights: Weights) -> dict[str, Any]:
    spec = weights.spec
    layout.check_plain("hf", spec)
    root, name = root_width(spec.backbone.config), "Bit" if spec.family == "bit" else "ResNet"
    config: dict[str, Any] = {
        "model_type": spec.family,
        "architectures": [name + ("ForImageClassification" if weights.num_classes else "Model")],
        "num_channels": weights.preprocessing.channels,
        "embedding_size": root,
        "depths": list(spec.units),
        "hidden_sizes": [EXPANSION * root * 2**i for i in range(len(spec.units))],
        "hidden_act": "relu",
        "layer_type": _RESNET_SETTINGS[spec.family]["layer_type"],
    }
    if spec.family == "resnet":
        return config
    resnets.check_bit("hf", spec)
    if root % 8 or root % spec.groups or len(spec.units) > 4:
        raise inexpressible(
            "hf", "a BiT with over four stages, or a width that 8 or its groups do not divide"
        )
    return {**config, "num_groups": spec.groups}
