"""Two augmentations of your own: one on the host in Pillow, and one on the device in JAX.

From this folder:

    vit-jax train --config=quickstart \\
        --config.augment.host=augmentation:Rotate --config.augment.degrees=15 \\
        --config.augment.device=augmentation:Cutout --config.augment.holes=2

They run after the built-in operations that the config asks for.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vit_jax.data import DeviceOperation, HostOperation


class Rotate(HostOperation):
    @dataclasses.dataclass(frozen=True)
    class Config:
        degrees: float = 10.0  # Each field is a key: this one is augment.degrees.

    def __call__(self, rng: np.random.Generator, image: np.ndarray) -> Image.Image:
        """`image` is uint8 [height, width, channels]. Draw only from `rng`, so that a run can be resumed."""
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        angle = rng.uniform(-self.config.degrees, self.config.degrees)
        return picture.rotate(angle, Image.Resampling.BILINEAR)


class Cutout(DeviceOperation):
    @dataclasses.dataclass(frozen=True)
    class Config:
        holes: int = 1
        hole_side: float = 0.25  # As a share of the image's side.

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """`image` is float32 [height, width, channels], from 0 to 1."""
        rows, columns = ((jnp.arange(length) + 0.5) / length for length in image.shape[:2])
        reach = self.config.hole_side / 2
        for y, x in jax.random.uniform(key, (self.config.holes, 2)):
            inside = (abs(rows - y) < reach)[:, None] & (abs(columns - x) < reach)
            image = jnp.where(inside[..., None], 0.0, image)
        return image
