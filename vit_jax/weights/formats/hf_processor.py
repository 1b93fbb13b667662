"""Hugging Face's preprocessor_config.json, to and from `Preprocessing`."""

import dataclasses
from typing import Any

from vit_jax.data.images import enlarged
from vit_jax.data.specs import Preprocessing
from vit_jax.weights import statements
from vit_jax.weights.bundle import Doubt, Weights
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.formats import pixels

_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic", 4: "area"}


@dataclasses.dataclass(frozen=True)
class _Defaults:
    """What a processor class does where the file is silent."""

    size: int = 224
    by_short_side: bool = False  # What a size of one number means.
    crops: bool = False
    resample: int = 3
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)


_CLASSES = {
    "ViT": _Defaults(resample=2),
    "DeiT": _Defaults(256, crops=True),
    "Beit": _Defaults(),
    "Siglip": _Defaults(),
    "ConvNext": _Defaults(384, by_short_side=True),
    **dict.fromkeys(("Bit", "CLIP"), _Defaults(224, True, True, mean=pixels.CLIP.mean, std=pixels.CLIP.std)),
    "DINOv3ViT": _Defaults(resample=2, mean=pixels.IMAGENET.mean, std=pixels.IMAGENET.std),
}
# The class that transformers takes for a model type if the file names none. For the others it is ViT's.
_USUAL_CLASSES = {
    "resnet": "ConvNext",
    **dict.fromkeys(("bit", "dinov2", "dinov2_with_registers"), "Bit"),
    "dinov3_vit": "DINOv3ViT",
    "deit": "DeiT",
    "clip": "CLIP",
    "siglip": "Siglip",
}


def read(
    settings: Settings, model_type: str, weights: Weights, fixed_size: tuple[int, int] | None
) -> Weights:
    """`fixed_size` is the only size that the model takes. A step that we cannot repeat is a doubt."""
    channels = weights.preprocessing.channels
    usual = _USUAL_CLASSES.get(model_type, "ViT")
    name = settings.get("image_processor_type", settings.get("feature_extractor_type", usual))
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    defaults = _CLASSES.get(kind, _CLASSES["ViT"])

    default = fixed_size if fixed_size and kind == "ViT" else (defaults.size, defaults.size)
    size, keeps_aspect = _size(settings, "size", default, defaults.by_short_side)
    crop = size
    if kind == "ConvNext":  # It crops below 384 px, and squashes from there on.
        if not 0 < (fraction := settings.get("crop_pct", 0.875)) <= 1:
            raise settings.error("crop_pct", "should be above 0 and at most 1")
        if keeps_aspect := crop[0] < 384:
            size = (int(crop[0] / fraction),) * 2
    if settings.get("do_center_crop", defaults.crops):
        crop, _ = _size(settings, "crop_size", (224, 224), False)

    mean = settings.numbers("image_mean", defaults.mean, 1, channels)
    std = settings.numbers("image_std", defaults.std, 1, channels)
    if not settings.get("do_normalize", True):
        mean, std = (0.0,), (1.0,)
    # Ours describe pixels in [0, 1].
    unit = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    if not unit > 0:
        raise settings.error("rescale_factor", "should be above 0")
    crops = keeps_aspect or crop != size
    preprocessing = Preprocessing(
        size=fixed_size or crop,
        channels=channels,
        resize="short_side" if keeps_aspect else "squash",
        crop_fraction=min(crop[0] / size[0], 1.0),
        interpolation=settings.choose("resample", defaults.resample, _PILLOW_FILTERS),
        mean=tuple(value / unit for value in mean),
        std=tuple(value / unit for value in std),
        crop_rounding="down" if crops else "nearest",
    )
    sides = settings.values.get("size")
    steps = {
        f"is for {name}, which vit-jax does not know": kind not in _CLASSES,
        "does not resize": not settings.get("do_resize", True),
        "pads": settings.get("do_pad", False),
        "limits the longest edge": isinstance(sides, dict) and sides.get("longest_edge"),
        f"resizes to {size} and gives {crop}": (
            crop != preprocessing.size or size != enlarged(crop, preprocessing.crop_fraction)
        ),
    }
    if unmatched := [step for step, applies in steps.items() if applies]:
        problem = f"has an image processor that {', and '.join(unmatched)}, so vit-jax cannot repeat it"
        choices = "#resize=squash (the whole image) or #resize=short_side (its centre)"
        weights = weights.doubting(Doubt("images", ("resize",), problem, choices))
    if kind not in _CLASSES and not settings.values.keys() >= {"image_mean", "image_std"}:
        weights = weights.doubting(statements.NORMALISATION)
    return dataclasses.replace(weights, preprocessing=preprocessing)


def describes(settings: Settings, preprocessing: Preprocessing, fixed_size: tuple[int, int] | None) -> bool:
    """Whether the file is still as `write` made it. Reading it may not give every detail back."""
    return settings.values == write(preprocessing) and fixed_size in (None, preprocessing.size)


def _size(
    settings: Settings, key: str, default: tuple[int, int], by_short_side: bool
) -> tuple[tuple[int, int], bool]:
    if not isinstance(settings.values.get(key), dict):
        return settings.sides(key, default), by_short_side and not isinstance(settings.values.get(key), list)
    sides = settings.section(key)
    if sides.get("shortest_edge", 0):
        return sides.sides("shortest_edge", ()), True
    return sides.sides("height", (), 1) + sides.sides("width", (), 1), False


def write(preprocessing: Preprocessing) -> dict[str, Any]:
    height, width = preprocessing.size
    resized = enlarged(preprocessing.size, preprocessing.crop_fraction)
    keeps_aspect = preprocessing.resize == "short_side"
    crops = keeps_aspect or preprocessing.crop_fraction < 1
    repeats = preprocessing.channels
    return {
        # ViT's processor cannot crop in transformers 4; BiT's can.
        "image_processor_type": "BitImageProcessor" if crops else "ViTImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": max(resized)}
        if keeps_aspect
        else {"height": resized[0], "width": resized[1]},
        "resample": {name: code for code, name in _PILLOW_FILTERS.items()}[preprocessing.interpolation],
        **({"do_center_crop": True, "crop_size": {"height": height, "width": width}} if crops else {}),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": (list(preprocessing.mean) * repeats)[:repeats],
        "image_std": (list(preprocessing.std) * repeats)[:repeats],
    }
