"""Weights in and out of other libraries' formats, and fitting them to a model to be trained."""

from vit_jax.weights.adaptation import adapt
from vit_jax.weights.bundle import Weights
from vit_jax.weights.classes import for_classes
from vit_jax.weights.exporting import export
from vit_jax.weights.heads import has_head, require_head, without_head
from vit_jax.weights.importing import read

__all__ = [
    "Weights",
    "adapt",
    "export",
    "for_classes",
    "has_head",
    "read",
    "require_head",
    "without_head",
]
