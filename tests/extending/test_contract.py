"""Every built-in backbone and objective keeps the contract, and the check finds those that do not."""

import pytest

from vit_jax import UserError, objectives
from vit_jax.models.spec import FAMILIES
from vit_jax.testing import check_contract

MINE = "tests.extending.mine"
SMALL_VIT = {"model.depth": 1, "model.width": 16, "model.mlp_dim": 16, "model.num_heads": 2}
SMALL_RESNET = {"model.units": (1,), "model.width_factor": 1 / 16}
SMALL_HEADS = {"objective.hidden_dim": 8, "objective.output_dim": 4, "objective.blur": (0, 0)}
BACKBONES = {
    "vit": {"model.name": "Ti/4", **SMALL_VIT, "model.drop_path": 0.1},
    "axial_vit": {"model.name": "Axial-Ti/8", **SMALL_VIT},
    "bit": {"model.name": "R50x1", **SMALL_RESNET},
    "resnet": {"model.name": "ResNet50", **SMALL_RESNET},
    "axial_resnet": {"model.name": "AxialResNet50", **SMALL_RESNET},
}
OBJECTIVES = {
    "supervised": None,  # The backbones' cases use it.
    "regression": {"augment.mixup": 0.5},
    "segmentation": {"augment.flip": True, "augment.crop": "inception"},
    "linear_probe": {},
    "masked_patch": {},
    **dict.fromkeys(("moco_v3", "simclr", "byol"), SMALL_HEADS),
    "swav": {**SMALL_HEADS, "objective.prototypes": 7},
    "mae": {"objective.decoder_width": 8, "objective.decoder_depth": 1, "objective.decoder_heads": 2},
    "dino": {**SMALL_HEADS, "objective.prototypes": 7, "objective.local_views": 2},
    "dinov2": {
        **SMALL_HEADS,
        "objective.prototypes": 7,
        "objective.local_views": 1,
        "objective.koleo_group": 4,
    },
    "lejepa": {**SMALL_HEADS, "objective.view_count": 3},
    "distill": None,  # Its own tests make a teacher.
}
CASES = {
    **BACKBONES,
    **{name: {"objective.name": name, **keys} for name, keys in OBJECTIVES.items() if keys is not None},
    "own": {"model.family": f"{MINE}:Net", "model.noise": 0.2, "objective.name": f"{MINE}:Taught"},
}


def test_every_built_in_component_has_a_case():
    assert set(BACKBONES) == set(FAMILIES) and set(OBJECTIVES) == set(objectives.spec.OBJECTIVES.built_in)


@pytest.mark.parametrize("name", CASES)
def test_the_contract_holds(name):
    report = check_contract(CASES[name])
    if name in ("resnet", "axial_resnet"):
        assert "BatchNorm" in report.pop("accumulation")
    assert set(report.values()) == {"passed"} and len(report) >= 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.family": f"{MINE}:OneKeyForAll"}, "changes with microbatch_size"),
        ({"objective.name": f"{MINE}:OfTheWholeBatch"}, "changes with microbatch_size"),
        ({"model.family": f"{MINE}:Detached"}, "No gradient reaches the backbone"),
        ({"model.family": f"{MINE}:Mistaken"}, "has_batch_statistics gives True, but a trace gives False"),
        ({"objective.name": f"{MINE}:Forgetful"}, "they differ in seen"),
        ({"model.family": f"{MINE}:WithFlaxDropout"}, r"Use vit_jax\.models\.layers\.dropout"),
        ({"model.family": f"{MINE}:WithoutOptions"}, r"must take \(images, \*, train"),
        ({"objective.name": f"{MINE}:Verbose"}, "The metric each must be one number"),
        ({"model.family": f"{MINE}:Bare"}, r"Bare must return Features\(pooled, grid\)"),
    ],
)
def test_a_broken_promise_is_named(overrides, message):
    with pytest.raises((AssertionError, UserError), match=message):
        check_contract({"model.family": f"{MINE}:Net", **overrides})
