"""The one train step and the one loop, with what they need: optimizers, sharding and checkpoints."""

from vit_jax import moved

moved.keep_attributes(__name__)
