"""Backbones, and the classifier that goes on top of any of them."""

from vit_jax import moved
from vit_jax.models import compatibility
from vit_jax.models.backbone import Backbone, Features, Role
from vit_jax.models.block import Block
from vit_jax.models.classifier import Classifier, create_model
from vit_jax.models.execution import Execution
from vit_jax.models.names import MODEL_NAMES, model_spec
from vit_jax.models.spec import ModelSpec, create_backbone
from vit_jax.models.vit import ViT

__all__ = [
    "MODEL_NAMES",
    "Backbone",
    "Block",
    "Classifier",
    "Execution",
    "Features",
    "ModelSpec",
    "Role",
    "ViT",
    "create_backbone",
    "create_model",
    "model_spec",
]

compatibility.restore_what_old_flax_needs()

moved.keep_attributes(__name__)
