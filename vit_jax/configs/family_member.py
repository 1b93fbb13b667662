"""A model of about 100,000 parameters from any family, on Fashion-MNIST. `families` compares them."""

from typing import Any

from ml_collections import ConfigDict

from vit_jax.configs import fashion_mnist
from vit_jax.errors import check_choice

_TRANSFORMER = dict(depth=2, width=64, mlp_dim=256, num_heads=4)
_VIT = dict(_TRANSFORMER, name="Ti/7")
_RESNET = dict(units=(1, 1), width_factor=0.5)
MEMBERS: dict[str, dict[str, Any]] = {
    "vit": _VIT,
    "hybrid": dict(_TRANSFORMER, name="R26+S/32", units=(1, 1), width_factor=0.25, groups=8),
    "bit": dict(_RESNET, name="R50x1", groups=8),
    "resnet": dict(_RESNET, name="ResNet50"),
    "axial_vit": dict(_TRANSFORMER, name="Axial-Ti/7", depth=1),  # One layer is two blocks.
    "axial_resnet": dict(_RESNET, name="AxialResNet50", num_heads=4),
    "vit_bn": dict(_TRANSFORMER, name="BN-Ti/7"),
}
VARIANTS = tuple(f"family={family}" for family in MEMBERS)


def get_config(family: str = "vit") -> ConfigDict:
    check_choice("family", family, MEMBERS)
    config = fashion_mnist.get_config()
    config.about.summary = f"A tiny {family} model on Fashion-MNIST, for 500 steps of 64 images."
    config.model.update(dict.fromkeys(config.model) | MEMBERS[family])
    config.data.update(train_split="train[:98%]", validation_split="train[98%:]")
    config.evaluators.batch_size = 400
    config.update(batch_size=64, total_steps=500, log_every=100, eval_every=None, checkpoint_every=None)
    return config
