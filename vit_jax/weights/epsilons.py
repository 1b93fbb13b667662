"""Epsilons that a library fixes, and rescaling weights so that they compute the same under them.

A norm gives the same answer if its input grows by a factor and its epsilon by that factor's square.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vit_jax.models import ModelSpec
from vit_jax.weights import layout, position_tables
from vit_jax.weights.bundle import Weights

# timm's and transformers', for BiT and the hybrids' stems alike.
TORCH_CONVOLUTIONS: dict[str, Any] = dict(conv_standardisation="variance", conv_eps=1e-8, group_norm_eps=1e-5)

# An epsilon this far below a LayerNorm's input variance moves ViT-B/16's logits by a few millionths.
_NEGLIGIBLE = 2.5e-6


def of_convolutions(spec: ModelSpec) -> dict[str, Any]:
    return {field: getattr(spec, field) for field in TORCH_CONVOLUTIONS}


def convert(weights: Weights, wanted: Mapping[str, Any]) -> Weights:
    """The same function under other constants for standardised convolutions and a stem's GroupNorm."""
    old = weights.spec
    if not (old.hybrid or old.family == "bit") or of_convolutions(old) == wanted:
        return weights
    new = old.replace(**wanted)
    # Only the root's norm, whose input is far above any epsilon, is not compensated.
    gain = math.sqrt(new.group_norm_eps / old.group_norm_eps)

    def rescale(path: str, leaf: np.ndarray) -> np.ndarray:
        if path == "patch_embedding/kernel":
            return leaf / gain
        if old.hybrid and not path.startswith("stem/"):
            return leaf
        return leaf * (_filter_gains(leaf, old, new) if path.endswith("kernel") else gain)

    return _rescaled(dataclasses.replace(weights, spec=new), rescale)


def _filter_gains(kernel: np.ndarray, old: ModelSpec, new: ModelSpec) -> np.ndarray:
    """Solves c / divisor_new(c * filter) = 1 / divisor_old(filter) for each filter's c."""
    std = kernel.astype(np.float64).std((0, 1, 2))
    eps = max(old.conv_eps, 1e-16)
    divisor = std + eps if old.conv_standardisation == "std" else np.sqrt(std**2 + eps)
    squares_apart = eps * (2 * std + eps) if old.conv_standardisation == "std" else np.full_like(std, eps)
    if new.conv_standardisation == "std":
        return new.conv_eps * (divisor + std) / squares_apart
    return np.sqrt(new.conv_eps / squares_apart)


def stream_gain(weights: Weights, eps: float) -> float:
    """By how much to scale a ViT's residual stream for a library whose LayerNorm epsilon is `eps`.

    The exact factor for Hugging Face's 1e-12 is 1,000, which would overflow float16. So this is the first
    power of two that makes the epsilon negligible for a blank image's tokens, if that is smaller.
    """
    backbone, exact = weights.params["backbone"], math.sqrt(eps / max(weights.spec.norm_eps, 1e-18))
    if weights.spec.pre_norm or weights.spec.registers or weights.spec.position == "rotary":
        return exact  # The table alone does not tell these models' first tokens.
    tokens = position_tables.as_table(weights) + backbone["patch_embedding"]["bias"]
    for row, name in enumerate(name for name in ("class_token", "distillation_token") if name in backbone):
        tokens[row] += backbone[name] - backbone["patch_embedding"]["bias"]
    enough = math.sqrt(eps / max(_NEGLIGIBLE * float(tokens.var(-1).min()), 1e-18))
    return min(exact, 2.0 ** max(math.ceil(math.log2(enough)), 0))


def scale_stream(weights: Weights, gain: float, norm_eps: float) -> Weights:
    """Scales everything that writes to the residual stream. Positions become a learned table."""
    weights = dataclasses.replace(weights, spec=weights.spec.replace(norm_eps=norm_eps))
    if gain == 1:
        return weights
    if weights.spec.position != "rotary":
        weights = position_tables.as_learned(weights)
    writers = ("patch_embedding/", "class_token", "distillation_token", "registers", "position/", "pre_norm/")
    return _rescaled(weights, lambda path, x: x * gain if path.startswith(writers) or "/out/" in path else x)


def _rescaled(weights: Weights, rescale: Callable[[str, np.ndarray], np.ndarray]) -> Weights:
    flat = layout.flatten(weights.params["backbone"])
    backbone = {path: np.asarray(rescale(path, np.asarray(leaf)), np.float32) for path, leaf in flat.items()}
    return dataclasses.replace(weights, params={**weights.params, "backbone": layout.unflatten(backbone)})
