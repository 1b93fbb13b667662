"""Every mesh and every microbatch size computes what one device does."""

import functools

import jax
import numpy as np
import pytest

from tests import learners
from tests.models.variants import COVERING, VARIANTS, as_overrides
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.training.state import flatten

NOISY = {"augment.flip": True, "model.dropout": 0.1, "model.drop_path": 0.2, "model.depth": 2}
NARROW = {"model.width_factor": 0.125, "image_size": 32}
GROUPED = {**NARROW, "model.groups": 2}
RUNS = {
    "supervised": {**NOISY, "augment.mixup": 0.5, "augment.cutmix": 1.0, "augment.erase": 0.5},
    "noisy_moco_v3": {
        **NOISY,
        "objective.name": "moco_v3",
        "augment.jitter": 0.8,
        "objective.blur": (1, 0.1),
    },
    "patch_dropout": {**NOISY, "image_size": 16, "model.patch_dropout": 0.5},
    "patch_dropout_moco_v3": {
        **as_overrides("dinov3"),
        "objective.name": "moco_v3",
        "model.patch_dropout": 0.3,
    },
    "plain": {"model.pre_logits": 8, "data.num_classes": 6, "model.depth": 2},
    **{name: {"objective.name": name} for name in ("moco_v3", "simclr", "byol", "swav", "masked_patch")},
    "mae": {**NOISY, "objective.name": "mae", "image_size": 16, "objective.decoder_width": 16}
    | {"objective.decoder_depth": 1, "objective.decoder_heads": 2},
    "dino": {**NOISY, "objective.name": "dino", "objective.local_views": 2, "augment.jitter": 0.8},
    "dinov2": {**NOISY, "objective.name": "dinov2", "image_size": 16, "objective.local_views": 1}
    | {"objective.koleo_group": 4},
    "sinkhorn_dinov2": {"objective.name": "dinov2", "objective.local_views": 0, "objective.sinkhorn": True},
    "lejepa": {**NOISY, "objective.name": "lejepa", "objective.view_count": 3},
    "axial": {"model.name": "Axial-B/4", "model.position": "relative"},
    "vit_bn": {"model.name": "BN-B/4", "objective.name": "moco_v3"},
    "hybrid": {**GROUPED, "model.name": "R14+Ti/16"},
    "bit": {**GROUPED, "model.name": "R14x1", "model.units": (1, 1), "objective.name": "byol"},
    "resnet": {**NARROW, "model.name": "ResNet14", "model.units": (1, 1), "objective.name": "moco_v3"},
    "axial_resnet": {**NARROW, "model.name": "AxialResNet14", "model.units": (1, 1)},
    **{name: {"model.depth": 3, "data.num_classes": 6, **as_overrides(name)} for name in VARIANTS},
    "rotary_masked_patch": {**as_overrides("dinov3"), "objective.name": "masked_patch"},
    "rotary_moco_v3": {**as_overrides("dinov3"), "objective.name": "moco_v3", "model.depth": 2},
    "pooled_byol": {**as_overrides("siglip"), "objective.name": "byol", "model.projection": 8},
    "joined_simclr": {**as_overrides("dinov2"), "objective.name": "simclr"},
    "pooled_axial": {"model.name": "Axial-B/4", **as_overrides("siglip"), "model.layer_scale": True},
    "pooled_hybrid": {**GROUPED, "model.name": "R14+Ti/16", **as_overrides("pool_with_registers")},
}
EVERY_AXIS = {"mesh.fsdp": 2, "mesh.tensor": 2}
MICROBATCHED = {**EVERY_AXIS, "microbatch_size": 8}


def loss_and_gradients(overrides, devices=1):
    """From the real step, whose output shardings shape the backward pass: SGD's first momentum."""
    learner = learners.learner({**overrides, "optimizer.name": "sgd"}, devices)
    state, metrics = learner.step(learners.random_state(learner), learners.random_batch(learner))
    return jax.device_get((metrics["loss"], state.optimizer["momentum"].trace))


@functools.cache
def on_one_device(run):
    return loss_and_gradients(RUNS[run])


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("run", "devices", "layout"),
    [
        ("plain", 8, {}),
        ("plain", 8, {"mesh.fsdp": 8}),
        ("plain", 8, {**EVERY_AXIS, "mesh.shard_optimizer": True}),
        ("plain", 8, {"mesh.tensor": 2}),
        ("plain", 1, {"microbatch_size": 4}),
        ("plain", 8, {**EVERY_AXIS, "execution.scan": True, "execution.remat": "full"}),
        slow("moco_v3", 8, {}),
        slow("moco_v3", 1, {"microbatch_size": 4}),
        *[(name, 8, MICROBATCHED) for name in ("supervised", "moco_v3", "masked_patch")],
        ("patch_dropout", 8, {**MICROBATCHED, "execution.scan": True}),
        slow("patch_dropout_moco_v3", 8, MICROBATCHED),
        *[slow(name, 8, MICROBATCHED) for name in ("simclr", "byol", "swav", "axial", "hybrid", "bit")],
        *[slow(name, 8, EVERY_AXIS) for name in ("vit_bn", "resnet", "axial_resnet")],
        slow("noisy_moco_v3", 8, MICROBATCHED),
        *[slow(name, 8, {**MICROBATCHED, "execution.scan": True}) for name in ("mae", "dino")],
        *[slow(name, 8, MICROBATCHED) for name in ("dinov2", "lejepa")],
        slow("sinkhorn_dinov2", 8, EVERY_AXIS),
        ("dinov3", 8, {**MICROBATCHED, "execution.scan": True, "execution.remat": "full"}),
        ("siglip", 8, EVERY_AXIS),
        *[slow(name, 8, {**EVERY_AXIS, "execution.remat": "matmuls"}) for name in COVERING],
        *[
            slow(name, 8, MICROBATCHED)
            for name in RUNS
            if name.startswith(("rotary_m", "pooled_", "joined_"))
        ],
    ],
    ids=str,
)
def test_loss_and_gradients_match_one_device(run, devices, layout):
    expected = on_one_device(run)
    scale = max(np.abs(gradient).max() for gradient in expected[1].values())
    assert scale > 1e-3
    actual = loss_and_gradients({**RUNS[run], **layout}, devices)
    assert_close(actual, expected, 5e-5 * max(scale, 1))


def test_state_is_made_in_its_shards_and_donated():
    learner = learners.learner({**EVERY_AXIS, "optimizer.polyak": 0.9, "mesh.shard_optimizer": True}, 8)
    state = learner.init(seed=0)
    arrays = flatten(state)

    def share(name):
        return arrays[name].size // arrays[name].addressable_shards[0].data.size

    kernel = "backbone/block_0/mlp/hidden/kernel"
    assert [share(f"{group}/{kernel}") for group in ("params", "average", "optimizer/adam/mu")] == [4, 4, 8]
    alone = learners.learner({"optimizer.polyak": 0.9}).init(seed=0)
    assert_close(jax.device_get(state.params), jax.device_get(alone.params), 1e-7)
    learner.step(state, learners.random_batch(learner))
    assert all(array.is_deleted() for name, array in arrays.items() if name != "seed")


def working_memory(overrides):
    learner = learners.learner(overrides)
    lowered = jax.jit(learner.step.gradients).lower(learner.abstract_state, learner.step.abstract_batch)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_microbatches_save_compiled_memory():
    run = {"objective.name": "moco_v3", "image_size": 32, "batch_size": 128, "model.depth": 2}
    assert working_memory({**run, "microbatch_size": 8}) < working_memory(run) / 6


@pytest.mark.parametrize("run", ["supervised", "masked_patch"])
def test_only_a_microbatch_is_held_as_floats(run):
    sizes = {"image_size": 32, "model.patch_size": 16, "batch_size": 1024, "microbatch_size": 8}
    batch_as_float32 = 1024 * 32 * 32 * 3 * 4
    objective = {"objective.name": run} | ({"augment.mixup": 0.5} if run == "supervised" else {})
    assert working_memory(objective | sizes) < batch_as_float32


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"batch_size": 30}, "nearest that does is 32"),
        ({"batch_size": 48, "microbatch_size": 20}, "nearest that does is 16"),
        ({"mesh.fsdp": 3}, "mesh.fsdp=2"),
        ({"mesh.tensor": 16}, "mesh.tensor=8"),
    ],
)
def test_what_does_not_divide_is_refused_with_the_nearest_value(overrides, words):
    with pytest.raises(UserError, match=words):
        learners.learner(overrides, 8)
