"""LoRA: a frozen layer's x W becomes x W + (x D) U, where D has few columns and U starts at zero.

The adapter of the layer "query" is its sibling "query_lora", so the other parameters keep their tree.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from vit_jax.models.execution import Execution
from vit_jax.models.vit_config import ViTConfig

SUFFIX = "_lora"
Factors = tuple[Any, Any]  # D and U.


class Adapter(nn.Module):
    rank: int
    outputs: int

    @nn.compact
    def __call__(self, inputs: int) -> Factors:
        bounded = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # As in peft.
        down = self.param("down", lambda key: {"kernel": bounded(key, (inputs, self.rank))})
        up = self.param("up", lambda key: {"kernel": nn.initializers.zeros(key, (self.rank, self.outputs))})
        return down["kernel"], up["kernel"]


def factors(spec: ViTConfig, target: str, layer: str, inputs: int, outputs: int) -> Factors | None:
    """The adapter of `layer` in the module that is running, if `model.lora_on` has its `target`."""
    if not spec.lora_rank or target not in spec.lora_on:
        return None
    return Adapter(spec.lora_rank, outputs, name=layer + SUFFIX)(inputs)


def added(y: jax.Array, x: jax.Array, adapter: Factors | None, execution: Execution) -> jax.Array:
    """A layer's output `y` with its adapter's. Two thin products never form a gradient as large as W."""
    if adapter is None:
        return y
    down, up = (each.astype(execution.dtype) for each in adapter)
    multiply = execution.unquantised.matmul
    return y + multiply(multiply(x.astype(execution.dtype), down), up)


def folded(kernel: Any, adapter: Factors | None) -> Any:
    return kernel if adapter is None else (kernel + adapter[0] @ adapter[1]).astype(kernel.dtype)


def is_adapter(name: str) -> bool:
    return name.endswith((f"{SUFFIX}/down/kernel", f"{SUFFIX}/up/kernel"))


def split(tree: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Factors]]:
    """The tree without its adapters, and those by the names of their kernels."""
    flat = traverse_util.flatten_dict(dict(tree), keep_empty_nodes=True, sep="/")
    layers = {name.rpartition(f"{SUFFIX}/")[0] for name in flat if is_adapter(name)}
    adapters = {
        f"{layer}/kernel": (flat[f"{layer}{SUFFIX}/down/kernel"], flat[f"{layer}{SUFFIX}/up/kernel"])
        for layer in sorted(layers)
    }
    others = {name: leaf for name, leaf in flat.items() if not is_adapter(name)}
    return traverse_util.unflatten_dict(others, sep="/"), adapters


def merged(tree: Mapping[str, Any], adapters: Mapping[str, Factors]) -> dict[str, Any]:
    """The parameters of a plain model that computes the same. It takes what `split` gives."""
    flat = traverse_util.flatten_dict(dict(tree), sep="/")
    for name, (down, up) in adapters.items():
        # In float64, so that the result does not depend on the machine's order of summing.
        flat[name] = (flat[name] + np.asarray(down, np.float64) @ np.asarray(up)).astype(np.float32)
    return traverse_util.unflatten_dict(flat, sep="/")
