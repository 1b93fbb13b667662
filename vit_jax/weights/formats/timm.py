"""timm's folders (config.json and model.safetensors), and checkpoints of models with its layers."""

import dataclasses
import json
import logging
import math
import re
from typing import Any

from vit_jax.data.images import enlarged
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, heads, layout, notes, position_tables, statements
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import leftovers
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import hf, pixels, resnets, timm_families, timm_vit
from vit_jax.weights.formats.timm_families import Family
from vit_jax.weights.layout import Layout, inexpressible

log = logging.getLogger(__name__)
_RESNETS = {
    "bit": Layout(
        {"root_conv": "stem.conv", **timm_vit.BIT_UNITS, "final_norm": "norm", "head": "head.fc"},
        reshape=lambda name, shape: (*shape, 1, 1) if name == "head.fc.weight" else shape,
    ),
    "resnet": Layout(
        {"root_conv": "conv1", "root_norm": "bn1", "head": "fc"}
        | resnets.units("layer{}.{}.", ("conv{}", "bn{}", "downsample.0", "downsample.1")),
        first=(1, 0),  # Its stages count from 1 and its units from 0.
    ),
}
_RESNET = re.compile(r"resnet(26|50|101|152|200)|resnetv2_\d+x\d+_bit\w*")
_MODEL_ARGS = {
    *("img_size", "patch_size", "in_chans", "num_classes", "embed_dim", "depth", "num_heads", "mlp_ratio"),
    *("class_token", "global_pool", "fc_norm", "final_norm", "pos_embed", "no_embed_class", "qkv_bias"),
    *("act_layer", "layers", "dynamic_img_size", "weight_init", "zero_init_last"),
    *("init_values", "reg_tokens", "pre_norm", "pool_include_prefix"),
    *("num_reg_tokens", "use_fc_norm", "swiglu_mlp", "swiglu_align_to"),  # These and the next are Eva's.
    *("use_post_transformer_norm", "rope_temperature", "rope_rescale_coords"),
}
# timm has one function for each BiT, and its arguments cannot change the ResNet.
_BITS = {
    (units, factor): f"resnetv2_{3 * sum(units) + 2}x{factor}_bit"
    for units, factors in {(3, 4, 6, 3): (1, 3), (3, 4, 23, 3): (1, 3), (3, 8, 36, 3): (2, 4)}.items()
    for factor in factors
}
_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", "box": "area"}
_USUAL = {"bit": Preprocessing(resize="short_side", crop_fraction=0.875), "resnet": pixels.IMAGENET}
# Without its arguments, timm's saver writes the name of the model's class.
_CLASSES = ("visiontransformer", "visiontransformerdistilled", "eva", "resnet", "resnetv2")


def _is_known(tagged: str) -> bool:
    name = tagged.partition(".")[0]
    return bool(timm_families.of_name(name) or _RESNET.fullmatch(name))


def check_supported(config: Settings) -> None:
    name = config.get("architecture", "")
    if name.startswith("naflexvit") or config.section("model_args").get("use_naflex", False):
        raise layout.naflex(config.origin)
    if name and not _is_known(name):
        raise config.error(
            "architecture",
            "is not a plain ViT, DeiT, DINOv2, DINOv3, SigLIP, CLIP, hybrid, BiT or bottleneck ResNet",
        )
    arguments = config.section("model_args")
    for key in arguments.values:
        if key not in _MODEL_ARGS and not str(key).endswith("_rate"):
            raise arguments.error(key, "in model_args changes the model in a way that vit-jax does not build")
    if arguments.get("pool_include_prefix", False):
        raise UserError(
            f"{config.origin} averages its class token together with its patches, which is not built."
        )


def _config_of(origin: str, entries: leftovers.Entries) -> Settings:
    """The architecture and the arguments that a checkpoint's entries name."""

    def names(values: list[Any]) -> set[str]:
        return {name.rpartition("/")[2] for name in values if isinstance(name, str)} - {"", *_CLASSES}

    if own := names([entries.outer.get("arch")]):
        if not _is_known(name := min(own)):
            leftovers.refuse(origin, ["arch"], f" vit-jax does not build the architecture {name}.")
    else:  # Several names may be a student's and a teacher's. Elsewhere than in MoCo, vit_small has 6 heads.
        own = names(entries.named("model|model_name|backbone|arch|architecture"))
        own = {name for name in own if _is_known(name) and not re.fullmatch(timm_families.MOCO.names, name)}
    values: dict[str, Any] = {"global_pool": min(names(entries.named("gp|global_pool")), default="")}
    if len(own) == 1:
        values |= {"architecture": own.pop(), "model_args": next(iter(entries.named("model_kwargs")), {})}
    return Settings(origin, values)


def read_bare(found: Contents) -> Weights:
    """A checkpoint with no config.json."""
    tensors, entries = found.tensors, found.entries
    check_supported(config := _config_of(tensors.origin, entries))
    tagged = config.get("architecture", "")
    # The authors' models for satellite images are among those with this norm, and have other statistics.
    has_other_pixels = "local_cls_norm.weight" in tensors
    is_moco = tensors.prefix.endswith(("base_encoder.", "momentum_encoder."))
    family, weights = _read(found, config, timm_families.MOCO if is_moco else None)
    if family is timm_families.MOCO and weights.spec.is_transformer:
        if not is_moco and weights.spec.position != "sincos":
            leftovers.refuse(tensors.origin, ["arch"], f" Only MoCo v3's {tagged} is known.")
        weights = dataclasses.replace(weights, spec=weights.spec.replace(init="moco"))
    if family.keeps_grid:
        weights = pixels.at_usual_size(weights)
    if family.doubt and not tagged and not (family.is_eva and config.get("global_pool", "")):
        weights = weights.doubting(family.doubt)
    if tensors.prefix.endswith("visual.trunk.") and "class_token" in weights.params["backbone"]:
        weights = weights.doubting(heads.FEATURES_POOL)  # open_clip may have changed it.
    weights = timm_vit.as_published(weights)
    if entries.settings.get("args.mean", ()) is None and (usual := timm_families.normalisation(tagged)):
        return statements.apply(weights, statements.of_location("", {"normalisation": usual}))
    is_as_published = family.is_authors and not (tensors.users_head or found.unplaced or has_other_pixels)
    if is_as_published and (not weights.num_classes or family is timm_families.MOCO):
        return weights
    return weights.doubting(statements.NORMALISATION)


def read(found: Contents) -> Weights:
    config = found.config
    assert config
    _, weights = _read(found, config)
    weights = dataclasses.replace(weights, labels=_labels(config) if weights.num_classes else None)
    if notes.KEY in config.values:
        return hf.with_problem_type(_undo_export(weights, config.section(notes.KEY)), config)
    if not _data(config).values.keys() >= {"mean", "std"}:
        weights = weights.doubting(statements.NORMALISATION)
    return hf.with_problem_type(timm_vit.as_published(weights), config)


def _data(config: Settings) -> Settings:
    return config.section("pretrained_cfg") if "pretrained_cfg" in config.values else config


def _read(found: Contents, config: Settings, family: Family | None = None) -> tuple[Family, Weights]:
    tensors, kind, arguments = found.tensors, found.architecture.family, config.section("model_args")
    name = config.get("architecture", "").partition(".")[0]
    family = family or timm_families.of_tensors(tensors, name)
    is_described = bool(_data(config).values.keys() & {"input_size", "mean"})
    preprocessing = (
        _read_preprocessing(_data(config)) if is_described else _USUAL.get(kind, family.preprocessing)
    )
    if has_size := "img_size" in arguments.values:
        preprocessing = dataclasses.replace(preprocessing, size=arguments.sides("img_size", ()))
    if kind not in _RESNETS:
        untagged = Settings(config.origin, {**config.values, "architecture": name})
        return family, timm_vit.read(found, family, untagged, preprocessing, is_described or has_size)
    arguments.require(act_layer="relu")
    arguments.choose("global_pool", config.get("global_pool", ""), dict.fromkeys(("", "avg")))
    if "layer1.0.conv2.weight" in tensors and "layer1.0.bn3.weight" not in tensors:
        raise UserError(
            f"{tensors.origin} has two-layer units, as ResNet-18; vit-jax builds bottleneck ResNets."
        )
    return family, resnets.read(tensors, _RESNETS[kind], kind, preprocessing)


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
        mean=data.numbers("mean", pixels.IMAGENET.mean, 1, 3, channels)[:channels],
        std=data.numbers("std", pixels.IMAGENET.std, 1, 3, channels)[:channels],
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
    if weights.spec.is_transformer:
        weights = epsilons.scale_stream(weights, 1 / note.get("stream_gain", 1.0), noted.spec.norm_eps)
    weights = notes.refine(weights, noted, _write_preprocessing)
    weights = epsilons.convert(weights, epsilons.of_convolutions(noted.spec))
    if noted.spec.is_transformer and noted.spec.projection == weights.num_classes:
        weights = timm_vit.as_published(weights)
    return dataclasses.replace(weights, sigmoid=noted.sigmoid, regression=noted.regression)


def check(weights: Weights) -> tuple[str, dict[str, Any]]:
    """Gives its name in timm and its `model_args`, if timm can build it."""
    return timm_vit.architecture(weights) if weights.spec.is_transformer else _resnet_arguments(weights.spec)


def write(weights: Weights) -> dict[str, bytes]:
    """A folder for `timm.create_model("local-dir:PATH", pretrained=True)`."""
    spec, note = weights.spec, notes.write(weights, lists=False)
    architecture, arguments = check(weights)
    converted = epsilons.convert(position_tables.on_image_grid(weights), epsilons.TORCH_CONVOLUTIONS)
    if spec.is_transformer and spec.norm_eps != (eps := timm_families.of_spec(spec).norm_eps):
        note["stream_gain"] = gain = epsilons.stream_gain(converted, eps)
        converted = epsilons.scale_stream(converted, gain, eps)
        log.info("timm fixes LayerNorm's epsilon, so the residual stream is scaled by %g to match.", gain)
    arrays = (
        timm_vit.write(converted) if spec.is_transformer else resnets.write(converted, _RESNETS[spec.family])
    )
    num_classes = weights.num_classes or (spec.projection if spec.is_transformer else 0)
    config = {
        "architecture": architecture,
        "num_classes": num_classes,
        "model_args": {**arguments, "in_chans": weights.preprocessing.channels},
        "pretrained_cfg": {
            **_write_preprocessing(weights.preprocessing),
            "fixed_input_size": spec.is_transformer,
            "num_classes": num_classes,
        },
        **({"label_names": list(weights.labels)} if weights.labels else {}),
        notes.KEY: note,
    }
    return {
        "model.safetensors": notes.as_safetensors(arrays, weights.seen),
        "config.json": json.dumps(config, indent=2).encode(),
    }


def _resnet_arguments(spec: ModelSpec) -> tuple[str, dict[str, Any]]:
    layout.check_plain("timm", spec)
    if spec.family == "resnet":
        if len(spec.units) != 4 or spec.width_factor != 1:
            raise inexpressible("timm", "a ResNet that is not four stages at the usual width")
        return "resnet50", {"layers": list(spec.units)}
    resnets.check_bit("timm", spec)
    for shape, name in _BITS.items():
        if shape == (spec.units, spec.width_factor) and spec.groups == 32:
            return name, {}
    raise inexpressible("timm", "a BiT other than R50x1, R50x3, R101x1, R101x3, R152x2 and R152x4")
