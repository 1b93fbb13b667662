"""The keys that make each later backbone out of a plain ViT, for tests at any size."""

_DINOV2 = dict(layer_scale=True, position_grid=(5, 5), position_resize="bicubic", pool="token_and_mean")
_KEYS = {
    "dinov2": _DINOV2,
    "dinov2_registers": dict(_DINOV2, registers=2, swiglu=True, position_resize="bicubic_antialias"),
    "dinov3": dict(
        position="rotary", rotary_rescale=2.0, registers=2, layer_scale=True, swiglu=True, key_bias=False
    ),
    "rotary_mean": dict(position="rotary", pool="mean"),
    "rotary_key_bias": dict(position="rotary"),
    "siglip": dict(pool="attention"),
    "pool_with_registers": dict(pool="attention", registers=1, swiglu=True),
    "clip": dict(pre_norm=True, patch_bias=False, gelu="quick", projection=12),
    "clip_classifier": dict(pre_norm=True, pool="patch_mean", final_norm="none"),
    "deit": dict(distillation_token=True, pool="token_and_distillation"),
    "deit3": dict(layer_scale=True, class_position=False),
    "mae": dict(
        position="sincos_mae",
        position_grid=(4, 4),
        position_resize="bicubic",
        pool="patch_mean",
        final_norm="after_pool",
    ),
}
VARIANTS = {name: {"gelu": "erf", **keys} for name, keys in _KEYS.items()}
# Between them, these have every option.
COVERING = ("dinov2_registers", "dinov3", "siglip", "clip", "deit", "mae")


def as_overrides(name):
    return {f"model.{key}": value for key, value in VARIANTS[name].items()}
