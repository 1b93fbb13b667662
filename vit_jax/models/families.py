"""Finds a family's backbone: the family's name is its module's name."""

import importlib

from vit_jax.models.backbone import Backbone
from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec

_CLASSES = {
    "vit": "ViT",
    "axial_vit": "AxialViT",
    "bit": "BiT",
    "resnet": "ResNet",
    "axial_resnet": "AxialResNet",
}


def create_backbone(spec: ModelSpec, execution: Execution | None = None) -> Backbone:
    module = importlib.import_module(
        f"vit_jax.models.{'' if spec.is_transformer else 'resnets.'}{spec.family}"
    )
    return getattr(module, _CLASSES[spec.family])(spec, execution or Execution())
