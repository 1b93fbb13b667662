"""Transformers against plain loops written from the paper's equations."""

import itertools
import math

import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.special

from tests.trees import assert_close, randomised
from vit_jax.errors import UserError
from vit_jax.models import Execution, create_backbone, create_model, layers, model_spec, positions

TINY = dict(width=16, depth=3, mlp_dim=24, num_heads=2)
IMAGES = np.random.default_rng(0).standard_normal((2, 8, 12, 2)).astype(np.float32)
ROWS, COLUMNS = 2, 3


def build(name="B/4", execution=None, images=IMAGES, **changes):
    model = create_backbone(model_spec(name, **{**TINY, **changes}), execution)
    return model, randomised(jax.eval_shape(model.init, jax.random.key(0), images))


def norm(x, p):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def linear(x, p):
    return x @ p["kernel"] + p["bias"]


def attention_by_loops(x, p, first):
    q, k, v = (linear(x, p[name]).reshape(len(x), 2, 8) for name in ("query", "key", "value"))
    out = np.zeros_like(q)
    for head, i in itertools.product(range(2), range(len(x))):
        logits = np.array([q[i, head] @ k[j, head] for j in range(len(x))])
        if "relative" in p and i >= first:
            for j in range(first, len(x)):
                logits[j] += q[i, head] @ p["relative"][i - j + len(x) - first - 1]
        out[i, head] = scipy.special.softmax(logits / math.sqrt(8)) @ v[:, head]
    return linear(out.reshape(len(x), -1), p["out"])


def block_by_loops(x, p, first=0):
    x = x + attention_by_loops(norm(x, p["attention_norm"]), p["attention"], first)
    h = linear(norm(x, p["mlp_norm"]), p["mlp"]["hidden"])
    h = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
    return x + linear(h, p["mlp"]["out"])


def table_by_loops(spec, p):
    table = [p.get("class_token", np.zeros(16))] if spec.pool == "token" else []
    for r, c in itertools.product(range(ROWS), range(COLUMNS)):
        if spec.position == "learned":
            table.append(p["grid"][r, c])
        elif spec.position == "learned_2d":
            table.append(np.concatenate([p["columns"][c], p["rows"][r]]))
        else:
            (a, b), steps = ((r, c), 4) if spec.position == "sincos" else ((c, r), 3)
            waves = [(math.sin, a), (math.cos, a), (math.sin, b), (math.cos, b)]
            table.append([f(at / 10000 ** (i / steps)) for f, at in waves for i in range(4)])
    return np.array(table)


def vit_by_loops(spec, p, image):
    first = int(spec.pool == "token")
    cells = itertools.product(range(ROWS), range(COLUMNS))
    embed = p["patch_embedding"]
    patches = [image[4 * r : 4 * r + 4, 4 * c : 4 * c + 4].astype(float) for r, c in cells]
    x = [np.tensordot(patch, embed["kernel"], 3) + embed["bias"] for patch in patches]
    x = np.array([p["class_token"], *x] if first else x)
    for i in range(spec.depth):
        block = p[f"block_{i}"]
        if spec.position not in ("none", "relative") and (i == 0 or spec.position_at != "stem"):
            x = x + table_by_loops(
                spec, (block if spec.position_at == "each_layer" else p).get("position", {})
            )
        if spec.family == "vit":
            x = block_by_loops(x, block, first)
            continue
        x = x.reshape(ROWS, COLUMNS, -1)
        x = np.stack([block_by_loops(x[r], block["row"]) for r in range(ROWS)])
        x = np.stack([block_by_loops(x[:, c], block["column"]) for c in range(COLUMNS)], axis=1)
        x = x.reshape(ROWS * COLUMNS, -1)
    if spec.final_norm == "before_pool":
        x = norm(x, p["final_norm"])
    pooled = x[0] if first else x.mean(0)
    return norm(pooled, p["final_norm"]) if spec.final_norm == "after_pool" else pooled


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(position="none", pool="mean"),
        dict(position="learned_2d", position_at="each_layer"),
        dict(position_at="each_layer_shared"),
        dict(position="relative"),
        dict(position="relative", pool="mean", final_norm="after_pool"),
        dict(position="sincos"),
        dict(position="sincos_big_vision", pool="mean", final_norm="none"),
        dict(name="Axial-B/4"),
        dict(name="Axial-B/4", position="relative"),
        dict(name="Axial-B/4", position_at="each_layer"),
    ],
    ids=str,
)
def test_matches_the_equations(changes):
    model, variables = build(**changes)
    expected = np.stack([vit_by_loops(model.spec, variables["params"], image) for image in IMAGES])
    assert_close(jax.jit(model.apply)(variables, IMAGES).pooled, expected, 2e-5)


# Each scans two layers: a plain ViT's last computes the class token alone, outside the scan.
@pytest.mark.parametrize(("name", "depth"), [("B/4", 3), ("BN-B/4", 2), ("Axial-B/4", 2)])
def test_scanning_and_rematerialising_change_nothing(name, depth):
    keys = jax.random.split(jax.random.key(1), len(IMAGES))

    def run(**how):
        noise = dict(dropout=0.1, attention_dropout=0.1, drop_path=0.3)
        model, variables = build(name, Execution(**how), depth=depth, **noise)

        def loss(params):
            out, stats = model.apply(
                {**variables, "params": params}, IMAGES, train=True, keys=keys, mutable=["batch_stats"]
            )
            return (out.pooled**3).mean(), stats

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])

    expected = run()
    assert_close(run(scan=True, remat="full"), expected, 2e-5)
    assert_close(run(remat="matmuls"), expected, 2e-5)


def test_an_examples_dropout_does_not_depend_on_its_batch():
    model, variables = build(dropout=0.2, drop_path=0.2)
    keys = jax.random.split(jax.random.key(1), 2)
    run = jax.jit(lambda images, keys: model.apply(variables, images, train=True, keys=keys).pooled)
    assert_close(run(IMAGES[1:], keys[1:]), run(IMAGES, keys)[1:])
    assert not np.allclose(run(IMAGES, keys), run(IMAGES, keys[::-1]), atol=1e-2)
    with pytest.raises(UserError, match="keys"):
        model.apply(variables, IMAGES, train=True)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_as_independent_as_coin_tosses(rate):
    keys = jax.random.split(jax.random.key(0), 16)
    dropped = np.array(layers.dropout(np.ones((16, 64, 1024), np.float32), rate, keys)) == 0
    scores = (dropped - rate) / np.sqrt(rate * (1 - rate))
    # In standard errors: the mean, and correlations along the examples, the tokens and the units.
    errors = [scores.mean() * 1024]
    for axis, lags in enumerate([(1, 2, 5), (1, 2, 3, 8, 16), (1, 2, 3, 4, 8, 16, 64, 128, 256)]):
        errors += [(scores * np.roll(scores, lag, axis)).mean() * 1024 for lag in lags]
    assert np.abs(errors).max() < 4
    for axis in range(3):  # Counts spread as binomial ones do: neither clumped nor too even.
        assert scores.sum(axis).var() / scores.shape[axis] == pytest.approx(1, abs=0.15)


def test_dropout_and_stochastic_depth_keep_the_mean():
    keys, ones = jax.random.split(jax.random.key(0), 4000), np.ones((4000, 4), np.float32)
    dropped, skipped = (
        np.array(layers.dropout(ones, 0.25, keys)),
        ones * np.array(layers.path_scales(keys, 0.25))[:, None],
    )
    for result in (dropped, skipped):
        assert (result == 0).mean() == pytest.approx(0.25, abs=0.02)
        assert result.mean() == pytest.approx(1, abs=0.03)
    assert np.ptp(dropped, axis=1).max() > 0


def test_attention_maps_cover_every_token_of_every_layer():
    model, variables = build(execution=Execution(scan=True, remat="full"))
    out, maps = jax.jit(lambda v: model.apply(v, IMAGES, mutable=["attention_maps"]))(variables)
    assert [leaf.shape for leaf in jax.tree.leaves(maps)] == [(2, 2, 7, 7)] * 3
    assert_close(out.pooled, jax.jit(model.apply)(variables, IMAGES).pooled)


@pytest.mark.parametrize("name", ["B/8", "MoCo-B/8"])
def test_initialisers(name):
    model = create_backbone(model_spec(name, width=96, mlp_dim=192, depth=1))
    p = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3)))["params"]
    block = p["block_0"]
    assert np.abs(block["attention"]["query"]["kernel"]).max() == pytest.approx(math.sqrt(6 / 192), rel=0.01)
    assert np.abs(block["mlp"]["out"]["kernel"]).max() == pytest.approx(math.sqrt(6 / 288), rel=0.01)
    if name == "B/8":
        assert np.std(p["patch_embedding"]["kernel"]) == pytest.approx(192**-0.5, rel=0.05)
        assert np.std(p["position"]["grid"]) == pytest.approx(0.02, rel=0.1)
        assert np.std(block["mlp"]["hidden"]["bias"]) == pytest.approx(1e-6, rel=0.2)
        assert not np.any(p["class_token"])
    else:
        assert np.abs(p["patch_embedding"]["kernel"]).max() == pytest.approx(math.sqrt(6 / 288), rel=0.01)
        assert np.std(p["class_token"]) == pytest.approx(1e-6, rel=0.3)
        assert "position" not in p and not np.any(block["mlp"]["hidden"]["bias"])


def test_position_resizing_is_scipys_zoom():
    table = np.random.default_rng(0).standard_normal((4, 4, 3))
    resized = positions.resize_positions({"position": {"grid": table}}, (4, 4), (6, 10))
    assert_close(resized["position"]["grid"], scipy.ndimage.zoom(table, (1.5, 2.5, 1), order=1))


@pytest.mark.parametrize("name", ["B/4", "Axial-B/4"])
@pytest.mark.parametrize("position", ["learned", "learned_2d", "relative", "sincos"])
def test_every_kind_resizes_to_a_rectangular_grid(name, position):
    at = "each_layer" if position == "learned_2d" else "stem"
    _, small = build(name, position=position, position_at=at)
    _, large = build(name, images=np.zeros((1, 20, 16, 2)), position=position, position_at=at)
    resized = positions.resize_positions(small["params"], (ROWS, COLUMNS), (5, 4))
    assert jax.tree.map(np.shape, resized) == jax.tree.map(np.shape, large["params"])


def test_resized_relative_offsets_keep_their_direction():
    table = np.arange(-24, 25, dtype=float)[:, None]  # Each entry holds its own offset on a 5x5 grid.
    resized = positions.resize_positions({"attention": {"relative": table}}, (5, 5), (9, 9))
    at = resized["attention"]["relative"][:, 0]
    assert [at[80], at[80 + 2], at[80 + 18], at[80 - 18 + 2]] == [0, 1, 5, -4]


def test_resnets_refuse_the_dropout_that_they_do_not_have():
    with pytest.raises(UserError, match=r"model\.drop_path=0\.1 has no effect with model\.family=bit"):
        create_model("R50x1", drop_path=0.1)
