"""A later backbone's name must not promise what the pretrained weights lack."""

import pytest

from tests import learners
from vit_jax import UserError
from vit_jax.experiment.recipe import read_recipe


def check(name, weights_name):
    pretrained = read_recipe(learners.small({"model.name": weights_name})).model()
    recipe = read_recipe(learners.small({"model.name": name, "init_from": "pretrained"}))
    assert recipe.model(pretrained) == pretrained
    recipe.check_name(pretrained)


@pytest.mark.parametrize(
    ("name", "weights_name", "lacking"),
    [("SigLIP-Ti/4", "Ti/4", "pool=attention"), ("DINOv2-reg-Ti/4", "DINOv2-Ti/4", "registers=4")],
)
def test_a_name_that_the_weights_contradict(name, weights_name, lacking):
    with pytest.raises(UserError, match=f"model.name={name} has {lacking}, but pretrained does not"):
        check(name, weights_name)
    check(None, weights_name)


@pytest.mark.parametrize("name", ["Ti/4", "DINOv2-Ti/4"])
def test_a_name_that_only_says_less(name):
    check(name, "DINOv2-reg-Ti/4")
