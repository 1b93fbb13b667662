"""Layer-wise decay of the learning rate, for any optimizer and backbone."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests import learners
from vit_jax.errors import UserError
from vit_jax.models import Backbone, Classifier, Features, model_spec
from vit_jax.training import layer_decay
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.training.state import flatten

TINY = dict(depth=2, width=16, mlp_dim=16, num_heads=2)


class Stack(Backbone):
    """Its layers' order is not that of their names."""

    @nn.compact
    def __call__(self, images, *, train=False, keys=None, grid=False):
        x = images
        for name in ("z", "m", "a"):
            x = nn.Dense(4, name=name)(x)
        return Features(x.mean((1, 2)), x if grid else None)


class Misnamed(Stack):
    @nn.nowrap
    def layers_by_depth(self, image):
        return ["z", "b"]


def powers(spec):
    """The powers of the decay that each part's parameters get."""
    shapes = jax.eval_shape(Classifier(spec, 3).init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    factors = layer_decay.multipliers(0.5, spec.backbone, (32, 32, 3), list(flatten(shapes["params"])))
    found = {}
    for name, factor in factors.items():
        parts = name.removeprefix("backbone/").split("/")
        part = "/".join(parts[:2]) if parts[0].startswith(("stage", "stem")) else parts[0]
        found.setdefault(part, set()).add(-np.log2(factor))
    return {part: power for part, (power,) in found.items()}


def test_a_vit_has_the_factors_of_timm_up_to_the_final_norm():
    timm = pytest.importorskip("timm")
    theirs = timm.models.VisionTransformer(32, 4, depth=2, embed_dim=16, num_heads=2)
    groups = pytest.importorskip("timm.optim").param_groups_layer_decay(theirs, layer_decay=0.5)
    scales = {id(param): group["lr_scale"] for group in groups for param in group["params"]}
    expected = {name: -np.log2(scales[id(param)]) for name, param in theirs.named_parameters()}
    assert powers(model_spec("Ti/4", **TINY)) == {
        "class_token": expected["cls_token"],
        "position": expected["pos_embed"],
        "patch_embedding": expected["patch_embed.proj.weight"],
        "block_0": expected["blocks.0.mlp.fc1.weight"],
        "block_1": expected["blocks.1.mlp.fc1.weight"],
        "final_norm": expected["head.weight"],  # As in BEiT and MAE. timm puts it with the last block.
        "head": expected["head.weight"],
    }


def test_parts_that_no_layer_names_join_their_neighbours():
    assert powers(model_spec("ResNet50", units=(1, 2), width_factor=0.125)) == {
        **{"root_conv": 4, "root_norm": 4},
        **{"stage_0/unit_0": 3, "stage_1/unit_0": 2, "stage_1/unit_1": 1, "head": 0},
    }
    hybrid = powers(model_spec("R50+B/16", units=(1,), **TINY))
    assert hybrid["stem/root_norm"] == hybrid["stem/root_conv"] == hybrid["patch_embedding"] == 3


def test_a_users_backbone_goes_by_the_order_of_its_layers():
    assert powers(model_spec(f"{__name__}:Stack")) == {"z": 3, "m": 2, "a": 1, "head": 0}
    with pytest.raises(UserError, match=r"Misnamed\.layers_by_depth, which names b,"):
        powers(model_spec(f"{__name__}:Misnamed"))


@pytest.mark.parametrize("name", ["adamw", "optax:lion"])
def test_the_whole_update_is_scaled(name):
    settings = {"optimizer.name": name, "optimizer.learning_rate": 0.1, "optimizer.weight_decay": 0.5}

    def update(more):
        learner = learners.learner(settings | more)
        state = learners.random_state(learner)
        before = jax.tree.map(np.array, flatten(state.params))
        after = flatten(learner.step(state, learners.random_batch(learner))[0].params)
        return {key: after[key] - before[key] for key in before}

    plain = update({})
    decayed = update({"optimizer.layer_decay": 0.5, "optimizer.rate_multipliers": "block_0=3"})
    for key, factor in {
        "backbone/patch_embedding/kernel": 0.25,
        "backbone/block_0/mlp/out/kernel": 0.5 * 3,
        "backbone/final_norm/scale": 1,
        "head/kernel": 1,
    }.items():
        assert np.abs(plain[key]).mean() > 0.05
        np.testing.assert_allclose(decayed[key], factor * plain[key], atol=1e-6)


@pytest.mark.parametrize("decay", [0.0, -0.5, 1.5])
def test_a_decay_outside_its_range_is_refused(decay):
    with pytest.raises(UserError, match="layer_decay must"):
        OptimizerSpec(layer_decay=decay)
