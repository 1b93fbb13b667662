"""Reads MAE's decoder from transformers' and the authors' files, so that pre-training can go on."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec
from vit_jax.models.positions import sincos_table
from vit_jax.weights import layout
from vit_jax.weights.bundle import Pretraining, Weights
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import hf_families
from vit_jax.weights.layout import Layout

log = logging.getLogger(__name__)

_NAMES = r"mask_token|decoder_(embed|blocks|layers|norm|pred)\..*|decoder_pos_embed"
_BLOCKS = ("decoder_layers", "decoder_blocks", "decoder_encoder.layer")  # transformers 5 saves the last.
_AUTHORS_HEAD_SIZE = 32


def split_off(tensors: Tensors, prefix: str = "") -> Tensors:
    """Takes the decoder's tensors out of `tensors`."""
    inside = tensors.under(prefix)
    inside.arrays = {name: x for name, x in inside.arrays.items() if prefix or re.fullmatch(_NAMES, name)}
    for name in inside.arrays:
        del tensors.arrays[prefix + name]
    return inside


def attach(weights: Weights, tensors: Tensors, block: Mapping[str, str], **keys: Any) -> Weights:
    """`block` names a block's layers, and `keys` are the objective's keys that the file states.

    The encoder is of use by itself, so a decoder that is not MAE's is only left out.
    """
    if "decoder_embed.weight" not in tensors:
        if tensors.prefix and tensors.arrays.keys() - {"mask_token"}:
            log.info(f"Dropped from {tensors.origin}, as no part of the model: {tensors.prefix}*.")
        return weights
    try:
        return dataclasses.replace(weights, pretraining=_read(tensors, weights, block, keys))
    except UserError as error:
        log.info(f"The decoder is left out. {error}")
        return weights


def _read(tensors: Tensors, encoder: Weights, block: Mapping[str, str], keys: dict[str, Any]) -> Pretraining:
    modules = {"embedding": "decoder_embed", "mask_token": "mask_token", "pixels": "decoder_pred"}
    layers = hf_families.block_rows(_BLOCKS, block, tensors) | {"final_norm": "decoder_norm"}
    modules |= layout.nested("transformer/", "", layers)
    plan, (width, _) = Layout(modules), tensors.shape("decoder_embed.weight", 2)
    heads = keys.get("decoder_heads") or max(width // _AUTHORS_HEAD_SIZE, 1)
    depth = tensors.count(rf"(?:{'|'.join(_BLOCKS)})\.(\d+)\.")
    mlp_dim = plan.outputs(tensors, "transformer/block_0/mlp/hidden")
    _take_table(tensors, encoder.spec.table_grid(encoder.preprocessing.size), width)

    spec = ModelSpec(width=width, depth=depth, mlp_dim=mlp_dim, num_heads=heads, position="none", pool="mean")
    transformer = dict(layout.variable_shapes(spec, Preprocessing(), 0)["params"]["backbone"])
    del transformer["patch_embedding"]
    pixels = encoder.spec.patch_size**2 * encoder.preprocessing.channels
    shapes = {"transformer": transformer, "mask_token": _shape(width)} | {
        name: {"kernel": _shape(inputs, outputs), "bias": _shape(outputs)}
        for name, inputs, outputs in (("embedding", encoder.spec.width, width), ("pixels", width, pixels))
    }
    decoder = layout.unflatten(plan.take(tensors, layout.flatten({"decoder": shapes})))
    size = dict(
        decoder_width=width, decoder_depth=depth, decoder_heads=heads, decoder_mlp_ratio=mlp_dim / width
    )
    return Pretraining({"name": "mae", **keys, **size}, decoder)


def _take_table(tensors: Tensors, grid: tuple[int, int], width: int) -> None:
    if "decoder_pos_embed" not in tensors:
        return
    table = tensors.take("decoder_pos_embed", (1 + math.prod(grid), width)).reshape(-1, width)
    fixed = np.pad(sincos_table(grid, width, "sincos_mae").reshape(-1, width // 4 * 4), ((1, 0), (0, 0)))
    if table.shape != fixed.shape or not np.allclose(table, fixed, atol=1e-2):  # It may be stored in 16 bits.
        raise tensors.error("decoder_pos_embed", "is not MAE's fixed table", "")


def _shape(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)
