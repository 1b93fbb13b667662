"""Backbones, and the classifier that goes on top of any of them."""

import flax
import jax.core
import jax.extend.core
from packaging.version import Version

from vit_jax.models.backbone import Backbone, Features, Role
from vit_jax.models.blocks import Block
from vit_jax.models.classifier import Classifier, create_model
from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec, create_backbone, model_spec
from vit_jax.models.vit import ViT

__all__ = [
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

# Colab has Flax 0.11, which looks for this function in `jax.core`, and JAX 0.11, which keeps it elsewhere.
if Version(flax.__version__) < Version("0.12.8"):
    vars(jax.core).setdefault("get_opaque_trace_state", jax.extend.core.get_opaque_trace_state)
