"""Hugging Face's preprocessor_config.json, to and from `Preprocessing`."""

from typing import Any

from vit_jax.data.images import enlarged
from vit_jax.data.specs import Preprocessing
from vit_jax.weights.folders import Settings

_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic", 4: "area"}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def read(
    settings: Settings, model_type: str, channels: int, fixed_size: tuple[int, int] | None
) -> Preprocessing:
    """Each processor class has its own defaults. `fixed_size` is the only size that the model takes."""
    usual = {"resnet": "ConvNext", "bit": "Bit"}.get(model_type, "ViT")
    kind = settings.get("image_processor_type", settings.get("feature_extractor_type", usual))
    is_bit, is_convnext = kind.startswith(("Bit", "CLIP")), kind.startswith("ConvNext")
    by_short_side = is_bit or is_convnext

    default = (384, 384) if is_convnext else fixed_size or (224, 224)
    size, keeps_aspect = _size(settings, "size", default, by_short_side)
    crop = size
    if is_convnext:  # It crops below 384 px, and squashes from there on.
        keeps_aspect = crop[0] < 384
        if keeps_aspect:
            size = (int(crop[0] / settings.get("crop_pct", 0.875)),) * 2
    elif settings.get("do_center_crop", is_bit or kind.startswith("DeiT")):
        crop, _ = _size(settings, "crop_size", (224, 224), False)

    mean, std = (_CLIP_MEAN, _CLIP_STD) if is_bit else ((0.5,), (0.5,))
    mean, std = (
        settings.numbers("image_mean", mean, 1, channels),
        settings.numbers("image_std", std, 1, channels),
    )
    if not settings.get("do_normalize", True):
        mean, std = (0.0,), (1.0,)
    # Ours describe pixels in [0, 1].
    unit = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    return Preprocessing(
        size=fixed_size or crop,
        channels=channels,
        resize="short_side" if keeps_aspect else "squash",
        crop_fraction=min(crop[0] / size[0], 1.0),
        interpolation=settings.choose("resample", 3 if by_short_side else 2, _PILLOW_FILTERS),
        mean=tuple(value / unit for value in mean),
        std=tuple(value / unit for value in std),
    )


def _size(
    settings: Settings, key: str, default: tuple[int, int], by_short_side: bool
) -> tuple[tuple[int, int], bool]:
    if not isinstance(settings.values.get(key), dict):
        return settings.sides(key, default), by_short_side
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
