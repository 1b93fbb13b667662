"""The names of the arrays in a tree, such as "backbone/block_0/mlp/out/kernel"."""

import hashlib
from typing import Any

import jax
from flax import traverse_util

Tree = dict[str, Any]


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Any) -> Tree:
    """Any pytree as {"a/b/c": leaf}."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(flat: Tree) -> Tree:
    return traverse_util.unflatten_dict(flat, sep="/")


def checksum(weights: Tree) -> str:
    """Checkpoints store it, so it must never change."""
    digest = hashlib.sha256()
    for name, array in flatten(weights).items():
        digest.update(f"{name} {array.shape} {array.dtype}".encode() + array.tobytes())
    return digest.hexdigest()[:16]
