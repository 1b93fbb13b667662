"""How each family's authors prepare images, for a file that does not say."""

import dataclasses

from vit_jax.data.specs import Preprocessing
from vit_jax.weights.bundle import Weights

IMAGENET = Preprocessing(
    resize="short_side", crop_fraction=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
STANDARD = dataclasses.replace(IMAGENET, interpolation="bicubic")  # DeiT's, DINO's, DINOv2's and MAE's.
DINOV3 = Preprocessing((256, 256), mean=IMAGENET.mean, std=IMAGENET.std)
SIGLIP = Preprocessing(interpolation="bicubic")
CLIP = Preprocessing(
    resize="short_side",
    interpolation="bicubic",
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
)


def at_usual_size(weights: Weights) -> Weights:
    """DINOv2's released table is made for 518 px, and the model is used at 224."""
    return weights.prepared(size=STANDARD.size) if weights.preprocessing.size == (518, 518) else weights
