"""The options of later backbones, against a plain reference that is written from their formulas."""

import itertools
import math

import jax
import numpy as np
import pytest
import scipy.special

from tests.models.test_transformers import COLUMNS, IMAGES, ROWS, build, norm
from tests.models.variants import VARIANTS
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.models import Execution, counting, model_spec, positions, rotary

CELLS = list(itertools.product(range(ROWS), range(COLUMNS)))


def linear(x, p):
    return x @ p["kernel"] + p.get("bias", 0)


def turned(x, scale):
    """[tokens, 8] queries or keys of one head, whose last tokens are the patches."""
    x = x.copy()
    for token, (r, c) in zip(x[-len(CELLS) :], CELLS, strict=True):
        places = 2 * (r + 0.5) / ROWS - 1, 2 * (c + 0.5) / COLUMNS - 1
        angles = [2 * math.pi * scale * at / 100 ** (4 * k / 8) for at in places for k in range(2)]
        for j, angle in enumerate(angles):
            point = complex(token[j], token[j + 4]) * np.exp(1j * angle)
            token[j], token[j + 4] = point.real, point.imag
    return x


def attention(queries, x, p, scale=None):
    heads = []
    for head in (slice(0, 8), slice(8, 16)):
        q, k, v = (linear(y, p[name])[:, head] for y, name in [(queries, "query"), (x, "key"), (x, "value")])
        if scale:
            q, k = turned(q, scale), turned(k, scale)
        heads.append(scipy.special.softmax(q @ k.T / math.sqrt(8), axis=-1) @ v)
    return linear(np.concatenate(heads, axis=-1), p["out"])


def mlp(x, p, gelu):
    h = linear(x, p["hidden"])
    if "gate" in p:
        gate = linear(x, p["gate"])
        return linear(gate * scipy.special.expit(gate) * h, p["out"])
    share = scipy.special.expit(1.702 * h) if gelu == "quick" else scipy.special.ndtr(h)
    return linear(h * share, p["out"])


def interpolated(table, size, method):
    torch = pytest.importorskip("torch")
    channels_first = torch.tensor(np.asarray(table, float)).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(
        channels_first, size, mode="bicubic", antialias=method == "bicubic_antialias"
    )
    return resized[0].permute(1, 2, 0).numpy()


def table(spec, p):
    if spec.position == "learned":
        cells = p["grid"]
    else:
        cells = np.zeros((*spec.position_grid, 16))
        for r, c in np.ndindex(spec.position_grid):
            waves = [(math.sin, c), (math.cos, c), (math.sin, r), (math.cos, r)]
            cells[r, c] = [f(at / 10000 ** (k / 4)) for f, at in waves for k in range(4)]
    if spec.position_grid:
        cells = interpolated(cells, (ROWS, COLUMNS), spec.position_resize)
    return cells.reshape(-1, 16)


def reference(spec, p, image, scale=1.0):
    embed, places = p["patch_embedding"], p.get("position", {})
    patches = [image[4 * r : 4 * r + 4, 4 * c : 4 * c + 4].astype(float) for r, c in CELLS]
    x = np.array([np.tensordot(patch, embed["kernel"], 3) + embed.get("bias", 0) for patch in patches])
    if spec.position != "rotary":
        x += table(spec, places)
    tokens = [p[name] + places.get(name, 0) for name in ("class_token", "distillation_token") if name in p]
    x = np.array([*tokens, *p.get("registers", []), *x])
    if spec.pre_norm:
        x = norm(x, p["pre_norm"])
    for i in range(spec.depth):
        block = p[f"block_{i}"]
        gains = [block[name]["gain"] if spec.layer_scale else 1 for name in ("attention_scale", "mlp_scale")]
        normed = norm(x, block["attention_norm"])
        x = x + gains[0] * attention(normed, normed, block["attention"], spec.position == "rotary" and scale)
        x = x + gains[1] * mlp(norm(x, block["mlp_norm"]), block["mlp"], spec.gelu)
    if spec.final_norm == "before_pool":
        x = norm(x, p["final_norm"])
    patches = x[-len(CELLS) :]
    if spec.pool == "attention":
        pool = p["attention_pool"]
        (y,) = attention(pool["probe"][None], patches, pool["attention"])
        y = y + mlp(norm(y, pool["mlp_norm"]), pool["mlp"], spec.gelu)
    else:
        parts = dict(token=x[0], distillation=x[1], mean=patches.mean(0), patch_mean=patches.mean(0))
        y = np.concatenate([parts[name] for name in spec.pool.split("_and_")])
    if spec.final_norm == "after_pool":
        y = norm(y, p["final_norm"])
    return y @ p["projection"]["kernel"] if spec.projection else y


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_the_formulas(name):
    model, variables = build(depth=2, **VARIANTS[name])
    expected = np.stack([reference(model.spec, variables["params"], image) for image in IMAGES])
    assert expected.shape == (2, model.spec.pooled_width)

    @jax.jit
    def run(variables):
        return model.apply(variables, IMAGES), model.apply(variables, IMAGES, grid=True)

    quick, whole = run(variables)
    assert_close([quick.pooled, whole.pooled], [expected, expected], 2e-5)
    assert whole.grid.shape == (2, ROWS, COLUMNS, 16)


def test_what_is_turned_off_has_no_parameter():
    off = dict(patch_bias=False, key_bias=False, class_position=False, distillation_token=True, registers=2)
    p = build(**off)[1]["params"]
    assert p["patch_embedding"].keys() == p["block_0"]["attention"]["key"].keys() == {"kernel"}
    assert p["position"].keys() == {"grid"}
    placed = build(distillation_token=True, registers=2, position_grid=(5, 7))[1]["params"]["position"]
    assert jax.tree.map(np.shape, placed) == dict(
        grid=(5, 7, 16), class_token=(16,), distillation_token=(16,)
    )


@pytest.mark.parametrize("method", ["bicubic", "bicubic_antialias"])
def test_bicubic_interpolation_is_pytorchs(method):
    for old, new in [((37, 37), (16, 16)), ((14, 14), (24, 9)), ((2, 5), (7, 2)), ((1, 3), (4, 3))]:
        grid = np.random.default_rng(0).standard_normal((*old, 3))
        resized = positions.resize_positions({"position": {"grid": grid}}, old, new, method)
        assert_close(resized["position"]["grid"], interpolated(grid, new, method), 1e-9)
