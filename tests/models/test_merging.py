"""Token merging, against plain loops from the paper's description, and the hook that it is built on."""

import jax
import numpy as np
import pytest

from tests import learners
from tests.learners import with_kernel
from tests.models.test_options import attention, linear, mlp
from tests.models.test_precision import distance
from tests.models.test_transformers import build, norm
from tests.speed import lowering
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.models import Block, Classifier, Execution, ViT, counting, model_spec
from vit_jax.models.attention import MAPS

IMAGES = np.random.default_rng(2).standard_normal((3, 12, 20, 2), np.float32)  # 15 patches.


def unit(vector):
    return vector / np.linalg.norm(vector)


def merged_by_loops(x, keys, sizes, count, first):
    movers, targets = range(first + 1, len(x), 2), range(first, len(x), 2)
    matches = {i: max((unit(keys[i]) @ unit(keys[j]), j) for j in targets) for i in movers}
    moving = sorted(movers, key=lambda i: -matches[i][0])[:count]
    groups = [[i] for i in (*range(first), *movers) if i not in moving]
    groups += [[j, *(i for i in moving if matches[i][1] == j)] for j in targets]
    return np.array([np.average(x[g], 0, sizes[g]) for g in groups]), np.array(
        [sizes[g].sum() for g in groups]
    )


def reference(spec, p, x):
    """A token of size n is attended to as n copies of itself."""
    sizes, first = np.ones(len(x), int), spec.prefix_tokens
    for index in range(spec.depth):
        block = p[f"block_{index}"]
        normed = norm(x, block["attention_norm"])
        x = x + attention(normed, np.repeat(normed, sizes, axis=0), block["attention"])
        keys = linear(normed, block["attention"]["key"]).reshape(len(x), 2, 8).mean(axis=1)
        x, sizes = merged_by_loops(x, keys, sizes, spec.merge_tokens, first)
        x = x + mlp(norm(x, block["mlp_norm"]), block["mlp"], "erf")
    x = norm(x, p["final_norm"])
    return x[0] if spec.pool == "token" else np.average(x[first:], 0, sizes[first:])


@pytest.mark.parametrize(
    "changes",
    [
        {"merge_tokens": 3},
        {"merge_tokens": 2, "pool": "patch_mean", "registers": 2, "key_bias": False},
        {"merge_tokens": 50, "pool": "mean", "depth": 5},  # Half at most, until one is left.
    ],
)
def test_it_matches_loops(changes):
    model, variables = build(images=IMAGES, gelu="erf", **changes)
    tokens = np.array(model.apply(variables, IMAGES, method="embed")[0], float)
    expected = np.stack([reference(model.spec, variables["params"], x) for x in tokens])
    assert_close(jax.jit(model.apply)(variables, IMAGES).pooled, expected, 5e-5)


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-5), ("bfloat16_matmul", 0.02), ("int8", 0.04)])
def test_merging_equal_tokens_changes_nothing(dtype, within):
    """Each row of patches has one colour, and there are no positions."""
    images = IMAGES[:, ::4, :1].repeat(4, axis=1).repeat(32, axis=2)
    options = dict(images=images, position="none", pool="attention", depth=2)
    (plain, variables), (merging, _) = (
        build(**options),
        build(execution=Execution(dtype), merge_tokens=4, **options),
    )
    assert distance(*(jax.jit(model.apply)(variables, images).pooled for model in (merging, plain))) < within


def test_ties_merge_the_right_number():
    model, variables = build(images=IMAGES, position="none", pool="mean", merge_tokens=3)
    plain = model.clone(spec=model.spec.replace(merge_tokens=0))
    assert_close(*(jax.jit(each.apply)(variables, 0 * IMAGES).pooled for each in (model, plain)), 1e-5)


def test_training_is_the_same_on_eight_devices_with_remat_scan_and_microbatches():
    keys = {"model.depth": 3, "model.merge_tokens": 3, "image_size": 16, "model.patch_dropout": 0.2}
    others = {"mesh.fsdp": 2, "mesh.tensor": 2, "execution.remat": "full", "execution.scan": True}
    one = learners.loss_and_gradients(learners.learner(keys))
    assert_close(
        learners.loss_and_gradients(learners.learner(keys | others | {"microbatch_size": 8}, 8)), one, 1e-4
    )


def test_a_tpu_gets_no_sort_or_scatter_and_its_kernel_until_tokens_have_sizes(monkeypatch):
    with_kernel("pallas", monkeypatch)
    keys = {"image_size": 32, "model.merge_tokens": 8, "model.depth": 3, "execution.dtype": "bfloat16"}
    lowered = lowering.lower_for("tpu", learners.learner(keys, 8), monkeypatch)
    assert [lowering.shape(call.operands[0])[1] for call in lowering.custom_calls(lowered, "tpu_")] == [
        65,
        65,
    ]
    assert not {op.name for op in lowering.operations(lowered.compiler_ir())} & {
        "stablehlo.sort",
        "stablehlo.scatter",
    }


def test_the_cost_is_counted_block_by_block():
    whole, merged = (counting.measure(model_spec("B/16", merge_tokens=r)) for r in (0, 13))
    tokens = [197 - 13 * index for index in range(13)]
    blocks = sum(4 * n * 768**2 + 2 * n * n * 768 + 8 * (n - 13) * 768**2 for n in tokens[:-1])
    assert merged.params == whole.params
    assert merged.macs == pytest.approx(196 * 768**2 + blocks, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.position": "relative"}, "position=relative needs every patch"),
        ({"model.position": "rotary"}, "position=rotary needs every patch"),
        ({"model.position_at": "each_layer"}, "position_at=each_layer needs every patch"),
        ({"model.name": "Axial-B/4"}, "axial ViT needs every patch"),
        ({"objective.name": "masked_patch"}, "no place in the image"),
        ({"objective.name": "mae", "image_size": 16}, "no place in the image"),
        ({"model.family": "tests.extending.mine:Gated"}, "GatedBlock cannot merge"),
    ],
)
def test_what_needs_every_patch_is_refused(changes, cause):
    with pytest.raises(UserError, match=f"{cause}.*model.merge_tokens=0"):
        learners.learner({"model.merge_tokens": 1, **changes}).step.lower()


def test_grids_layers_and_maps_are_refused():
    model, variables = build(images=IMAGES, merge_tokens=1)
    classifier, nested = Classifier(model.spec, 0), {"params": {"backbone": variables["params"]}}
    for call in (
        lambda: model.apply(variables, IMAGES, grid=True),
        lambda: model.apply(variables, IMAGES, mutable=[MAPS]),
        lambda: classifier.apply(nested, IMAGES, "block_1", method="outputs"),
    ):
        with pytest.raises(UserError, match="no place in the image"):
            call()


class Halving(Block):
    def after_attention(self, x, attended, sizes):
        return x[:, : -(-x.shape[1] // 2)], sizes


class Pruned(ViT):
    block = Halving


def test_a_users_block_can_change_the_tokens_between_its_halves():
    model, variables = build(images=IMAGES, gelu="erf", pool="mean", depth=1)
    block, tokens = (
        variables["params"]["block_0"],
        np.array(model.apply(variables, IMAGES, method="embed")[0]),
    )
    normed = norm(tokens[0], block["attention_norm"])
    x = (tokens[0] + attention(normed, normed, block["attention"]))[:8]
    x = norm(x + mlp(norm(x, block["mlp_norm"]), block["mlp"], "erf"), variables["params"]["final_norm"])
    assert_close(Pruned(model.spec).apply(variables, IMAGES).pooled[0], x.mean(axis=0), 2e-5)


def test_a_users_block_that_leaves_out_tokens_trains_but_has_no_grid():
    keys = {"model.family": f"{__name__}:Pruned", "model.depth": 2, "image_size": 16, "execution.scan": True}
    learner = learners.learner(keys)
    learner.step.lower()
    assert counting.measure(learner.objective.task.model, (16, 16)).macs
    with pytest.raises(UserError, match=r"no place in the image.*another block"):
        learners.learner(keys | {"objective.name": "masked_patch"}).step.lower()
