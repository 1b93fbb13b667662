"""open_clip's settings, as those of the same image tower in timm."""

import ast
import contextlib
from typing import Any

from vit_jax import limits, storage
from vit_jax.weights.files import leftovers
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.formats import pixels

CONFIG = "open_clip_config.json"
TENSOR_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
# These are read, or show in the tensors, or act only in training. Any other that is on may change the result.
_SETTINGS = {
    *("layers", "width", "head_width", "mlp_ratio", "patch_size", "image_size", "in_chans", "ls_init_value"),
    *("no_ln_pre", "pos_embed_type", "pool_type", "final_ln_after_pool", "patch_dropout", "output_tokens"),
    *("timm_model_name", "timm_model_kwargs", "timm_pool", "timm_proj", "timm_model_pretrained"),
    *("timm_drop", "timm_drop_path", "attn_pooler_queries", "attn_pooler_heads"),
}


def as_timm(config: Settings, ignore: tuple[str, ...]) -> Settings:
    model, data = config.section("model_cfg"), config.section("preprocess_cfg")
    tower = model.section("vision_cfg")
    unknown = [key for key, value in tower.values.items() if value and key not in {*_SETTINGS, *ignore}]
    leftovers.refuse(config.origin, unknown)
    arguments: dict[str, Any] = {"img_size": (size := tower.sides("image_size", (224, 224)))}
    if name := tower.get("timm_model_name", ""):
        if tower.values.get("timm_proj", "linear") not in ("none", "linear"):  # timm's head would project.
            raise tower.error("timm_proj", "is not supported; vit-jax builds 'none', 'linear'")
        arguments |= {"global_pool": tower.get("timm_pool", "avg"), **tower.get("timm_model_kwargs", {})}
    else:
        arguments |= {
            "num_heads": tower.get("width", 768) // max(tower.get("head_width", 64), 1),
            "act_layer": "quick_gelu" if model.get("quick_gelu", False) else "gelu",
            "global_pool": tower.choose("pool_type", "tok", {"tok": "token", "avg": "avg"}),
            "fc_norm": tower.get("final_ln_after_pool", False),
        }
    preprocessing = {
        "input_size": (3, *size),
        "crop_pct": 1.0,
        "crop_mode": data.choose("resize_mode", "shortest", {"shortest": "center", "squash": "squash"}),
        "interpolation": data.get("interpolation", "bicubic"),
        "mean": data.numbers("mean", pixels.CLIP.mean, 1, 3),
        "std": data.numbers("std", pixels.CLIP.std, 1, 3),
    }
    values = {"architecture": name, "model_args": arguments, "pretrained_cfg": preprocessing}
    return Settings(config.origin, values)


def with_run(entries: leftovers.Entries, path: storage.Path) -> leftovers.Entries:
    """Adds the settings of open_clip's trainer, which keeps them in params.txt above its checkpoints.

    Those that the run does not set have the trainer's defaults. Other files say nothing of them.
    """
    if not entries.outer.keys() >= {"name", "epoch"}:
        return entries
    run: dict[str, Any] = {}
    if (params := path.resolve().parent.parent / "params.txt").exists():
        limits.check_file(params)
        for line in params.read_bytes().decode(errors="replace").splitlines():
            key, _, run[key] = line.partition(": ")
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                run[key] = ast.literal_eval(run[key])
    is_quick = run.get("force_quick_gelu") or "quickgelu" in str(run.get("model"))
    usual = {"image_mean": pixels.CLIP.mean, "image_std": pixels.CLIP.std}
    # Pretrained weights bring a normalisation of their own, which the run does not write down.
    settings = {} if run.get("pretrained") else usual
    settings |= {key: value for key, value in run.items() if key.startswith("image_") and value}
    return leftovers.Entries(entries.outer, {**settings, "gelu": "quick" if is_quick else "erf"})
