import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from tests import learners
from tests.data.samples import distance, open_source, photo, take_batches, write_photos
from tests.speed import lowering
from vit_jax.data import Augmentation, Preprocessing

WIDTH, HEIGHT = 56, 45
PLACE = (0.5, 0.25)
IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406))


def pillow(image, style, level, sign):
    """Each dialect's published meaning of a magnitude, done by Pillow."""
    timm = style == "timm"
    fill = 128 if image.mode == "L" else (124, 116, 104) if timm else (128, 128, 128)
    options = {"fillcolor": fill, "resample": Image.Resampling.BILINEAR if timm else Image.Resampling.NEAREST}
    factor = max(1 + 0.9 * sign * level, 0.1) if timm else 0.1 + 1.8 * level
    shift = sign * level * (0.45 if timm else 100 / 224)
    shear = 0.3 * sign * level

    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, **options)

    expected = {
        "autocontrast": ImageOps.autocontrast(image),
        "equalise": ImageOps.equalize(image),
        "invert": ImageOps.invert(image),
        "posterise": ImageOps.posterize(image, 4 - int(4 * level) if timm else int(4 * level)),
        "solarise": ImageOps.solarize(image, 256 - int(256 * level) if timm else int(256 * level)),
        "solarise_add": image.point(
            lambda value: min(value + int(110 * level), 255) if value < 128 else value
        ),
        "colour": ImageEnhance.Color(image).enhance(factor),
        "contrast": ImageEnhance.Contrast(image).enhance(factor),
        "brightness": ImageEnhance.Brightness(image).enhance(factor),
        "sharpness": ImageEnhance.Sharpness(image).enhance(factor),
        "rotate": image.rotate(30 * sign * level, **options),
        "shear_x": affine(1, shear, 0, 0, 1, 0),
        "shear_y": affine(1, 0, 0, shear, 1, 0),
        "translate_x": affine(1, 0, shift * WIDTH, 0, 1, 0),
        "translate_y": affine(1, 0, 0, 0, 1, shift * HEIGHT),
    }
    if not timm:
        reach, y, x = int(level * 40 * HEIGHT / 224), int(PLACE[0] * HEIGHT), int(PLACE[1] * WIDTH)
        expected["cutout"] = image.copy()
        ImageDraw.Draw(expected["cutout"]).rectangle(
            (x - reach, y - reach, x + reach - 1, y + reach - 1), fill
        )
    return expected


@pytest.mark.parametrize("style", ["big_vision", "timm"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("level", "sign"), [(0.31, 1), (0.93, -1)])
def test_each_operation_is_pillows(style, mode, level, sign):
    from vit_jax.data.augment import pixel_ops
    from vit_jax.data.augment.randaugment import operations, tf

    image = photo(0, WIDTH, HEIGHT).convert(mode).point(lambda value: 20 + 0.7 * value)
    view = Augmentation(randaugment_style=style)
    preprocessing = IMAGENET if mode == "RGB" else Preprocessing()

    def run(pixels, *drawn):
        return {name: call() for name, call in operations(pixels, view, preprocessing, *drawn).items()}

    results = pixel_ops.compiled(run)(*map(tf.constant, (np.atleast_3d(image), level, sign < 0, PLACE)))
    expected = pillow(image, style, level, sign)
    assert set(results) == set(expected)
    for name, result in results.items():
        errors = distance(result.numpy(), expected[name])
        if name.startswith(("rotate", "shear", "translate")):
            # They differ only along the edge of the fill, and where a coordinate rounds from a tie.
            assert (errors > 1).mean() < (0.08 if style == "timm" else 0.005), name
        else:
            assert errors.max() <= 1 and errors.mean() < 0.1, name


@pytest.mark.parametrize(("style", "channels"), [("big_vision", 3), ("timm", 1)])
def test_it_resumes_on_any_hosts(style, channels, tmp_path):
    write_photos(tmp_path, [f"{i % 2}/{i}.jpg" for i in range(12)])
    split = open_source(tmp_path).splits["train"]
    view = Augmentation(
        crop="inception",
        size=(20, 27),
        repeats=2,
        randaugment_ops=2,
        randaugment_std=2.0,
        randaugment_style=style,
    )

    def pixels(steps, **options):
        batches = take_batches(split, steps, [view], channels=channels, batch_size=128, **options)
        return np.concatenate([batch["views"][0] for batch in batches])

    np.testing.assert_array_equal(pixels(1, start_step=1, host=1, num_hosts=2), pixels(2)[192:])


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_it_adds_nothing_to_a_sharded_step(platform, monkeypatch):
    with_it, without = (
        lowering.lower_for(platform, learners.learner(keys, devices=8), monkeypatch).as_text()
        for keys in ({"augment.randaugment_ops": 2}, {})
    )
    assert with_it == without


def test_flags_that_only_jax_knows_do_not_end_the_process():
    program = (
        "import os; from vit_jax.data.augment.pixel_ops import compiled, tf;"
        "print(int(compiled(lambda x: 2 * x)(tf.constant(4))), os.environ['XLA_FLAGS'])"
    )
    environment = {**os.environ, "XLA_FLAGS": "--xla_of_a_later_jax=true"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["8", "--xla_of_a_later_jax=true"], done.stderr


def test_a_flat_image_survives_the_operations_that_stretch():
    from vit_jax.data.augment import pixel_ops

    flat = pixel_ops.tf.fill([8, 8, 3], np.uint8(77))
    for operation in (pixel_ops.autocontrast, pixel_ops.equalise):
        np.testing.assert_array_equal(pixel_ops.compiled(operation)(flat), flat)


@pytest.mark.parametrize(("style", "untouched"), [("big_vision", 0), ("timm", 0.5)])
def test_the_pipeline_draws_every_operation(style, untouched, tmp_path):
    image = photo(0, WIDTH, HEIGHT).point(lambda value: 20 + 0.7 * value)
    np.savez(tmp_path / "one.npz", x_train=np.asarray(image)[None], y_train=[0])
    split = open_source(tmp_path / "one.npz").splits["train"]
    view = Augmentation(randaugment_ops=1, randaugment_magnitude=8, randaugment_style=style)
    preprocessing = Preprocessing(size=(HEIGHT, WIDTH), mean=IMAGENET.mean)
    (batch,) = take_batches(split, 1, [view], preprocessing=preprocessing, batch_size=300)
    known = {(name, s): np.asarray(x) for s in (1, -1) for name, x in pillow(image, style, 0.8, s).items()}
    known["none", 1] = np.asarray(image)
    drawn = [min(known, key=lambda key: distance(known[key], view).mean())[0] for view in batch["views"][0]]
    assert set(drawn) >= {name for name, _ in known} - {"cutout", "none"}
    same = np.mean([(view == known["none", 1]).all() for view in batch["views"][0]])
    assert same == pytest.approx(untouched, abs=0.08)
