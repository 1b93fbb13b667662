"""Small weights and folders for the protocols' tests."""

import json

import jax
import numpy as np
from PIL import Image

from tests.trees import randomised
from vit_jax.cli import main
from vit_jax.data import Preprocessing
from vit_jax.models import Classifier, model_spec
from vit_jax.weights import Weights

COLOURS = {"blue": (40, 40, 220), "green": (40, 220, 40), "red": (220, 40, 40)}


def random_weights(num_classes, labels=None, seed=0, **changes):
    spec = model_spec("Ti/4", depth=1, width=16, mlp_dim=16, num_heads=2, **changes)
    shapes = jax.eval_shape(Classifier(spec, num_classes).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    params = randomised(shapes["params"], seed)
    return Weights(spec, params, Preprocessing((8, 8)), labels=labels and tuple(labels), origin="the model")


def write_image(path, seed, colour=None, side=8):
    """Noise around a colour, or around a random one."""
    rng = np.random.default_rng(seed)
    pixels = (rng.integers(0, 256, 3) if colour is None else colour) + rng.normal(0, 30, (side, side, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, "PNG")
    return path


def write_colours(root, counts, side=8):
    """`counts` gives each split's images a class; the split "" has no folder."""
    for offset, (split, count) in enumerate(counts.items()):
        for number, (name, colour) in enumerate(COLOURS.items()):
            for index in range(count):
                write_image(root / split / name / f"{index}.png", (offset, number, index), colour, side)
    return root


def run_eval(capsys, weights, source, *flags):
    data = [f"--data={source}"] if source else []
    capsys.readouterr()  # Whatever the test's own set-up printed.
    status = main(["eval", f"--weights={weights}", *data, "--json", *flags])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return json.loads(printed.out)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err
