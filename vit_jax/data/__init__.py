"""Sources of images, and the batches made from them. Importing this does not import TensorFlow."""

from vit_jax.data import device, images, mixing
from vit_jax.data.eval_input import eval_batches
from vit_jax.data.listing import find_images
from vit_jax.data.sources import open_source
from vit_jax.data.specs import Augmentation, Preprocessing, SourceSpec
from vit_jax.data.splits import Source, Split
from vit_jax.data.train_input import choose_shuffle, train_batches

__all__ = [
    "Augmentation",
    "Preprocessing",
    "Source",
    "SourceSpec",
    "Split",
    "choose_shuffle",
    "device",
    "eval_batches",
    "find_images",
    "images",
    "mixing",
    "open_source",
    "train_batches",
]
