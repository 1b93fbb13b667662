"""Writes LoRA's adapters and the head as a folder that peft loads onto the model that they were added to."""

import json
import os
from typing import Any

import numpy as np

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.models import lora
from vit_jax.weights import importing, layout, notes
from vit_jax.weights.bundle import Adapters, Weights
from vit_jax.weights.files import folders
from vit_jax.weights.formats import hf, hf_vit, peft


def check(weights: Weights) -> Adapters:
    if not weights.adapters:
        raise layout.inexpressible("peft", "weights that were not trained with model.lora_rank")
    hf.check(weights)
    return weights.adapters


def write(weights: Weights) -> dict[str, bytes]:
    adapters, (family, kind) = check(weights), hf_vit.choose(weights)
    plan = hf_vit.layout_of(family, kind.prefix, weights.spec.swiglu, in_memory=True)
    modules = {plan.name(name).removesuffix(".weight"): each for name, each in adapters.factors.items()}
    tensors = {
        name: x for name, x in hf_vit.write(weights)[1].items() if name.partition(".")[0] in kind.heads
    }
    for module, (down, up) in modules.items():
        tensors |= {f"{module}.lora_A.weight": down.T, f"{module}.lora_B.weight": up.T}
    rank = len(next(iter(modules.values()))[1])
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "inference_mode": True}
    config |= {"target_modules": sorted(modules), "modules_to_save": list(kind.heads) or None}
    named = {f"base_model.model.{name}": np.ascontiguousarray(x) for name, x in tensors.items()}
    return hf.write(weights) | {
        peft.CONFIG: json.dumps(config | _base(weights, adapters), indent=2).encode(),
        peft.TENSOR_FILES[0]: notes.as_safetensors(named, weights.seen),
    }


def _base(weights: Weights, adapters: Adapters) -> dict[str, Any]:
    """Its name for peft, once it is known that the adapters turn it into these weights."""
    path = folders.parse_location(adapters.base).path
    on_hub, cure = path.startswith("hf:"), "Use --format=hf, which holds the merged model."
    folder = folders.on_hub(path) if on_hub else folders.stored(storage.as_path(path))
    config = folder.settings("config.json") if on_hub or os.path.isdir(path) else None
    if not config or "model_type" not in config.values or folder.find(peft.CONFIG):
        raise UserError(f"peft needs a transformers model as the base, and {path} is none. {cure}")
    theirs = layout.flatten({"backbone": importing.read(adapters.base).params["backbone"]})
    ours = layout.flatten(weights.params)
    for name in (name for name in ours if name.startswith("backbone/")):
        base = theirs.get(name, np.empty(0))
        if base.shape != ours[name].shape or not np.allclose(
            lora.folded(base, adapters.factors.get(name)), ours[name], atol=1e-6
        ):
            raise UserError(f"{name} differs from {path} by more than an adapter can hold. {cure}")
    name, _, revision = path.removeprefix("hf:").partition("@") if on_hub else (os.path.abspath(path), "", "")
    return {"base_model_name_or_path": name, "revision": revision or None}
