"""Helpers for parameter trees."""

import jax
import numpy as np


def randomised(tree, seed=0):
    """Fills arrays or shapes with noise: zero-initialised layers would hide whatever is behind them."""
    rng = np.random.default_rng(seed)

    def fill(path, leaf):
        name = path[-1].key
        noise = rng.standard_normal(leaf.shape)
        if name == "kernel":
            noise /= np.sqrt(np.prod(leaf.shape[:-1]))
        elif name in ("scale", "var"):
            noise = 1 + 0.2 * np.tanh(noise)
        else:
            noise *= 0.2
        return noise.astype(np.float32)

    return jax.tree_util.tree_map_with_path(fill, tree)


def assert_close(actual, expected, tolerance=1e-5):
    """Leaf by leaf, with the same structure. A tolerance of 0 asks for equality."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            got, wanted, rtol=tolerance, atol=tolerance, err_msg=jax.tree_util.keystr(path)
        )
