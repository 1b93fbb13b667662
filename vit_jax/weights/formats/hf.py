"""Hugging Face `transformers` folders: the ViTs in `hf_families.py`, BiT and ResNet."""

import dataclasses
import json
from typing import Any

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.models.resnet import EXPANSION, root_width
from vit_jax.weights import epsilons, layout, notes, statements
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import places
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import hf_families, hf_processor, hf_vit, mae_decoder
from vit_jax.weights.layout import Layout, inexpressible, nested
from vit_jax.weights.position_tables import Size

_BIT_UNIT = {
    **{f"{kind}{i}": f"{kind}{i}" for kind in ("conv", "norm") for i in (1, 2, 3)},
    "shortcut_conv": "downsample.conv",
}
_RESNET_UNIT = {
    **{f"conv{i + 1}": f"layer.{i}.convolution" for i in range(3)},
    **{f"norm{i + 1}": f"layer.{i}.normalization" for i in range(3)},
    "shortcut_conv": "shortcut.convolution",
    "shortcut_norm": "shortcut.normalization",
}
# A classifier keeps all but its head under the model type's name; a bare encoder has no prefix.
_MODULES = {
    "bit": {
        "root_conv": "embedder.convolution",
        **nested("stage_{}/unit_{}/", "encoder.stages.{}.layers.{}.", _BIT_UNIT),
        "final_norm": "norm",
    },
    "resnet": {
        "root_conv": "embedder.embedder.convolution",
        "root_norm": "embedder.embedder.normalization",
        **nested("stage_{}/unit_{}/", "encoder.stages.{}.layers.{}.", _RESNET_UNIT),
    },
}
_RESNETS = tuple(_MODULES)


def _resnet_layout(family: str, prefix: str = "") -> Layout:
    return Layout({**nested("", prefix, _MODULES[family]), "head": "classifier.1"})


_FIRST_TENSORS = places.first_tensors("hf")
_FAMILIES = {**hf_families.MODEL_TYPES, **{family: family for family in _RESNETS}}
_MULTI_LABEL, _REGRESSION = "multi_label_classification", "regression"
_MAE_KEYS = {
    "decoder_num_attention_heads": "decoder_heads",
    "mask_ratio": "mask_ratio",
    "norm_pix_loss": "normalise_targets",
}


def family_of(tensors: Tensors, found: str) -> str:
    """The `model_type` of a file without its config.json. `found` is its architecture's family."""
    return found if found in _RESNETS else hf_vit.family_of(tensors)


def check_supported(config: Settings) -> str:
    if config.get("model_type", "") in ("siglip2", "siglip2_vision_model"):
        raise layout.naflex(config.origin)
    return config.choose("model_type", "", _FAMILIES)


def read(
    tensors: Tensors,
    config: Settings,
    processor: Settings | None,
    num_heads: int | None,
    size: Size | None = None,
) -> Weights:
    family = check_supported(config)
    decoder = mae_decoder.split_off(tensors, "decoder.")
    if vit := hf_families.FAMILIES.get(family):
        weights = hf_vit.read(tensors, vit, config, num_heads, size)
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
    plan = _resnet_layout(family)
    head = plan.name("head/kernel")
    num_classes = tensors.shape(head, 2)[0] if tensors.first_of((head, plan.name("head/bias"))) else 0
    width, channels, *_ = tensors.shape(_FIRST_TENSORS[family], 4)
    spec = _resnet_spec(tensors, config, family, width)
    return plan.read(tensors, spec, Preprocessing(channels=channels), num_classes)


def _resnet_spec(tensors: Tensors, config: Settings, family: str, width: int) -> ModelSpec:
    units = layout.unit_counts(tensors, r"encoder\.stages\.{}\.layers\.{}\.")
    spec = ModelSpec(family, units=config.get("depths", units, list), width_factor=width / 64)
    config.require(hidden_act="relu")
    if family == "resnet":
        config.require(
            layer_type="bottleneck", downsample_in_first_stage=False, downsample_in_bottleneck=False
        )
        return spec
    config.require(
        layer_type="preactivation", global_padding=None, embedding_dynamic_padding=False, output_stride=32
    )
    return spec.replace(
        groups=config.get("num_groups", 32), zero_pad_pool=True, **epsilons.TORCH_CONVOLUTIONS
    )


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


def _placeholders(num_classes: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(num_classes))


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
        arrays = plan.write(epsilons.convert(weights, epsilons.TORCH_CONVOLUTIONS))
        epsilons.add_batch_counters(arrays)
    config[notes.KEY] = notes.write(weights, lists=False)
    if weights.num_classes:
        labels = weights.labels or _placeholders(weights.num_classes)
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
    }
    if spec.family == "resnet":
        return {**config, "layer_type": "bottleneck"}
    epsilons.check_torch_bit("hf", spec)
    if root % 8 or root % spec.groups or len(spec.units) > 4:
        raise inexpressible(
            "hf", "a BiT with over four stages, or a width that 8 or its groups do not divide"
        )
    return {**config, "layer_type": "preactivation", "num_groups": spec.groups}
