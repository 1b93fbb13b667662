"""A tiny backbone, and photos that it can tell apart."""

import jax
import numpy as np
from PIL import Image

from tests.trees import randomised
from vit_jax import weights
from vit_jax.data.specs import Preprocessing
from vit_jax.models import Classifier, ModelSpec

COLOURS = {"red": (170, 90, 90), "green": (90, 170, 90), "=blue": (90, 90, 170)}
SPEC = ModelSpec(width=16, depth=1, mlp_dim=16, num_heads=2, patch_size=4)


def export_backbone(folder, seed=0):
    shapes = jax.eval_shape(Classifier(SPEC, 7).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    params = randomised(shapes, seed)["params"]
    return str(weights.export(weights.Weights(SPEC, params, Preprocessing((8, 8))), "hf", folder))


def add_photos(folder, counts, seed=0):
    random = np.random.default_rng(seed)
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.normal(random.normal(colour, 25), 10, (12, 10, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{seed}-{number}.png")
