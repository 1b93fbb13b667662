"""Hugging Face `transformers` folders: ViT, BiT and ResNet."""

import dataclasses
import json
import logging
from typing import Any

import numpy as np
import safetensors.numpy

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.models.resnets.residual import EXPANSION, root_width
from vit_jax.weights import epsilons, layout, notes
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import places
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import hf_layouts, hf_processor
from vit_jax.weights.layout import QKV, Layout, inexpressible
from vit_jax.weights.position_tables import Size

log = logging.getLogger(__name__)

_FIRST_TENSORS = places.first_tensors("hf")
_GELUS = {
    "gelu": "erf",
    "gelu_python": "erf",
    "gelu_pytorch_tanh": "tanh",
    "gelu_new": "tanh",
    "gelu_fast": "tanh",
}
_MULTI_LABEL, _REGRESSION = "multi_label_classification", "regression"


def family_of(tensors: Tensors) -> str | None:
    """Which model a file without its config.json holds, if it is one of these."""
    prefixes = ("", *(f"{family}." for family in hf_layouts.FAMILIES))
    return next(filter(None, (places.family_of(tensors.arrays, "hf", prefix) for prefix in prefixes)), None)


def check_supported(config: Settings) -> str:
    return config.choose("model_type", "", {family: family for family in hf_layouts.FAMILIES})


def read(
    tensors: Tensors,
    config: Settings,
    processor: Settings | None,
    num_heads: int | None,
    size: Size | None = None,
) -> Weights:
    family = check_supported(config)
    prefix = f"{family}." if tensors.under(f"{family}.").arrays else ""
    plan = hf_layouts.of(family, prefix, as_loaded=bool(tensors.under(f"{prefix}layers.").arrays))
    tensors.discard(r".*\.(num_batches_tracked|mask_token)")
    head = plan.modules["head"] + ".weight"
    has_head = tensors.first_of((head, plan.modules["head"] + ".bias"))
    if has_head and tensors.under(f"{prefix}pooler.").arrays:
        log.warning(
            f"Dropped from {tensors.origin}: the pooler, as transformers' classifier reads the class token."
            " If your model reads pooler_output, its outputs differ from those of vit-jax."
        )
        tensors.discard(r"(vit\.)?pooler\..*")
    num_classes = tensors.shape(head, 2)[0] if has_head else 0
    width, channels, patch_size, _ = tensors.shape(prefix + _FIRST_TENSORS[family], 4)

    stated = None
    if family == "vit":
        spec = _vit_spec(tensors, plan, config, num_heads, width, patch_size)
        stated = config.sides("image_size", ()) if "image_size" in config.values else None
    else:
        spec = _resnet_spec(tensors, prefix, config, family, width)
    only_size = Preprocessing(stated or Preprocessing().size, channels)
    weights = plan.read(tensors, spec, only_size, num_classes, size_is_stated=bool(stated), size=size)

    noted = notes.read(config.section(notes.KEY)) if notes.KEY in config.values else None
    fixed_size = weights.preprocessing.size if family == "vit" else None
    if processor is None:
        log.warning("%s has no preprocessor_config.json; assuming transformers' defaults.", tensors.origin)
    if noted and processor and hf_processor.describes(processor, noted.preprocessing, fixed_size):
        preprocessing = noted.preprocessing
    else:
        preprocessing = hf_processor.read(processor or Settings("", {}), family, channels, fixed_size)
    weights = dataclasses.replace(weights, preprocessing=preprocessing, labels=_labels(config, num_classes))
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


def _vit_spec(
    tensors: Tensors, plan: Layout, config: Settings, num_heads: int | None, width: int, patch_size: int
) -> ModelSpec:
    hidden = plan.modules["block_{}/mlp/hidden"]
    width = config.get("hidden_size", width)
    depth = config.get("num_hidden_layers", tensors.count(hidden.format(r"(\d+)")))
    mlp_dim = tensors.shape(hidden.format(0) + ".weight", 2)[0]
    biases = [
        plan.modules["block_{}/attention/" + name].format(i) + ".bias" for i in range(depth) for name in QKV
    ]
    if not config.get("qkv_bias", bool(tensors.first_of(biases))):
        tensors.arrays = dict.fromkeys(biases, np.zeros(width, np.float32)) | tensors.arrays
    config.require(pooler_act="tanh")
    stated = config.get("num_attention_heads", 0)
    return ModelSpec(
        width=width,
        depth=depth,
        mlp_dim=config.get("intermediate_size", mlp_dim),
        num_heads=layout.attention_heads(tensors.origin, stated, num_heads, width),
        patch_size=patch_size,
        gelu=config.choose("hidden_act", "gelu", _GELUS),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        pre_logits=tensors.rows(plan.modules["pre_logits"] + ".weight"),
    )


def _resnet_spec(tensors: Tensors, prefix: str, config: Settings, family: str, width: int) -> ModelSpec:
    units = layout.unit_counts(tensors, prefix + r"encoder\.stages\.{}\.layers\.{}\.")
    spec = ModelSpec(family, units=config.get("depths", units, list), width_factor=width / 64, pool="mean")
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


def write(weights: Weights) -> dict[str, bytes]:
    spec = weights.spec
    layout.check_plain("hf", spec)
    name, config = _vit_config(weights) if spec.is_transformer else _resnet_config(spec)
    config |= {
        "model_type": spec.family,
        "architectures": [name + ("ForImageClassification" if weights.num_classes else "Model")],
        "num_channels": weights.preprocessing.channels,
        notes.KEY: notes.write(weights, labels=False),
    }
    if weights.num_classes:
        labels = weights.labels or _placeholders(weights.num_classes)
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: i for i, label in enumerate(labels)}
        config["problem_type"] = (
            _REGRESSION if weights.regression else _MULTI_LABEL if weights.sigmoid else None
        )
    plan = hf_layouts.of(spec.family, f"{spec.family}." if weights.num_classes else "")
    arrays = plan.write(epsilons.convert(weights, epsilons.TORCH_CONVOLUTIONS))
    epsilons.add_batch_counters(arrays)
    return {
        "model.safetensors": safetensors.numpy.save(arrays, {"format": "pt"}),
        "preprocessor_config.json": json.dumps(hf_processor.write(weights.preprocessing), indent=2).encode(),
        "config.json": json.dumps(config, indent=2).encode(),
    }


def _vit_config(weights: Weights) -> tuple[str, dict[str, Any]]:
    spec, (height, width) = weights.spec, weights.preprocessing.size
    if spec.hybrid:
        raise inexpressible("hf", "a hybrid, which timm and npz can")
    if spec.pool != "token":
        raise inexpressible("hf", "a ViT with no class token, which timm and npz can")
    if spec.final_norm == "none":
        raise inexpressible("hf", "a ViT with no final LayerNorm, which timm can")
    if spec.pre_logits and weights.num_classes:
        raise inexpressible("hf", "a pre-logits layer under a head, which npz can")
    return "ViT", {
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.num_heads,
        "intermediate_size": spec.mlp_dim,
        "hidden_act": "gelu" if spec.gelu == "erf" else "gelu_pytorch_tanh",
        "layer_norm_eps": spec.norm_eps,
        "image_size": height if height == width else [height, width],
        "patch_size": spec.patch_size,
        "qkv_bias": True,
        "pooler_output_size": spec.pre_logits or spec.width,
    }


def _resnet_config(spec: ModelSpec) -> tuple[str, dict[str, Any]]:
    root = root_width(spec.backbone.config)
    config: dict[str, Any] = {
        "embedding_size": root,
        "depths": list(spec.units),
        "hidden_sizes": [EXPANSION * root * 2**i for i in range(len(spec.units))],
        "hidden_act": "relu",
    }
    if spec.family == "resnet":
        return "ResNet", {**config, "layer_type": "bottleneck"}
    epsilons.check_torch_bit("hf", spec)
    if root % 8 or root % spec.groups or len(spec.units) > 4:
        raise inexpressible(
            "hf", "a BiT with over four stages, or a width that 8 or its groups do not divide"
        )
    return "Bit", {**config, "layer_type": "preactivation", "num_groups": spec.groups}
