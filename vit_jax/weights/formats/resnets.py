"""What every library's ResNets share: the rows of a unit, and how the tensors show the size."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from vit_jax.data.specs import Preprocessing
from vit_jax.models import ModelSpec
from vit_jax.weights import epsilons, layout
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.layout import Layout

TORCH_BIT: dict[str, Any] = dict(epsilons.TORCH_CONVOLUTIONS, zero_pad_pool=True)
BIT_UNIT = "conv{}", "norm{}", "downsample.conv", "downsample.norm"  # In timm and transformers alike.


def units(start: str, layers: tuple[str, ...], labels: Iterable[str] = "123") -> dict[str, str]:
    """`layers` names a unit's convolutions and norms, with a {} for the label, and then the shortcut's."""
    conv, norm, *shortcut = layers
    rows = dict(zip(("shortcut_conv", "shortcut_norm"), shortcut, strict=False))
    for number, label in enumerate(labels, 1):
        rows |= {f"conv{number}": conv.format(label), f"norm{number}": norm.format(label)}
    return layout.nested("stage_{}/unit_{}/", start, rows)


def size(tensors: Tensors, plan: Layout, prefix: str = "") -> tuple[dict[str, Any], int]:
    """The keys that give the size of the ResNet under our `prefix`, and its images' channels."""
    shape = tensors.shape(root := plan.name(f"{prefix}root_conv/kernel"), 4)
    width, channels = shape[:2] if root.endswith(".weight") else (shape[3], shape[2])
    start = re.sub(r"\{.*?\}", "{}", plan.modules[prefix + "stage_{}/unit_{}/conv1"]).rpartition("{}")[0]
    counts = layout.unit_counts(tensors, start.replace(".", r"\.") + "{}[./]", plan.first)
    return {"units": counts, "width_factor": width / 64}, channels


def read(tensors: Tensors, plan: Layout, family: str, preprocessing: Preprocessing, **stated: Any) -> Weights:
    """From PyTorch's tensors. `stated` has the keys that the file's settings give."""
    shown, channels = size(tensors, plan)
    spec = ModelSpec(family, **shown | (TORCH_BIT if family == "bit" else {}) | stated)
    return plan.read(
        tensors, spec, preprocessing.with_channels(channels), tensors.rows(plan.name("head/kernel"))
    )


def check_bit(format_name: str, spec: ModelSpec) -> None:
    if not spec.zero_pad_pool or spec.group_norm_eps != TORCH_BIT["group_norm_eps"]:
        raise layout.inexpressible(format_name, "a BiT without zero_pad_pool=True and group_norm_eps=1e-5")


def write(weights: Weights, plan: Layout) -> dict[str, Any]:
    """For PyTorch, whose BatchNorm expects a counter, though a fixed momentum never reads it."""
    arrays = plan.write(epsilons.convert(weights, epsilons.TORCH_CONVOLUTIONS))
    norms = [name.removesuffix("running_var") for name in arrays if name.endswith(".running_var")]
    return arrays | {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}
