"""Libraries round the central crop's offset differently, which moves the picture by a pixel."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from vit_jax.data import Preprocessing, images
from vit_jax.errors import UserError

DOWN = Preprocessing((28, 28), 3, "short_side", 0.875, "bicubic", crop_rounding="down")


def test_rounding_down_gives_the_pixels_of_transformers():
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor
    processor = kind(size={"shortest_edge": 32}, crop_size=28, do_rescale=False, do_normalize=False)
    moved = 0
    for shape in [(50, side) for side in range(41, 70)] + [(375, 500), (500, 333), (20, 31)]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        theirs = np.moveaxis(np.asarray(processor(image)["pixel_values"][0]), 0, 2)
        np.testing.assert_array_equal(images.prepare(image, DOWN), theirs)
        moved += (images.prepare(image, dataclasses.replace(DOWN, crop_rounding="nearest")) != theirs).any()
    assert moved


def test_weights_stored_without_the_key_round_to_the_nearest():
    stored = dataclasses.asdict(DOWN)
    assert Preprocessing.from_dict(stored).crop_rounding == "down"
    del stored["crop_rounding"]
    assert Preprocessing.from_dict(stored).crop_rounding == "nearest"
    with pytest.raises(UserError, match="crop_rounding"):
        Preprocessing(crop_rounding="up")
