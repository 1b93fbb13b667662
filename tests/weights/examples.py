"""Tiny models with every parameter randomised, on our side and on PyTorch's."""

import dataclasses
import functools

import jax
import numpy as np

from tests.trees import assert_close, randomised
from vit_jax.data.specs import Preprocessing
from vit_jax.models import Classifier, model_spec
from vit_jax.weights import Weights, read
from vit_jax.weights.layout import variable_shapes

_TINY = dict(width=16, depth=2, mlp_dim=24, num_heads=2)
LABELS = ("ant", "bee", "蝶")


def vit(name="Ti/4", **changes):
    return model_spec(name, **{**_TINY, **changes})


def resnet(name, **changes):
    return model_spec(name, **{"units": (1, 2), "width_factor": 0.125, "groups": 4, **changes})


def random_weights(spec, size=(12, 12), num_classes=3, preprocessing=None, **fields):
    preprocessing = preprocessing or Preprocessing(size)
    variables = randomised(variable_shapes(spec, preprocessing, num_classes))
    fields.setdefault("labels", LABELS if num_classes == 3 else None)
    return Weights(spec, variables["params"], preprocessing, variables.get("batch_stats", {}), **fields)


def with_head(weights, **changes):
    """As after fine-tuning: with a new head of three classes, and no pre-logits layer."""
    spec = weights.spec.replace(pre_logits=0, **changes)
    head = randomised({"kernel": np.empty((spec.pooled_width, 3)), "bias": np.empty(3)})
    params = {"backbone": weights.params["backbone"], "head": head}
    return dataclasses.replace(weights, spec=spec, params=params, labels=LABELS)


def at_size(weights, size):
    return dataclasses.replace(weights, preprocessing=dataclasses.replace(weights.preprocessing, size=size))


def assert_reads_back(path, ours):
    back = read(path)
    for field in ("spec", "preprocessing", "labels", "sigmoid"):
        assert getattr(back, field) == getattr(ours, field)
    assert_close(back.variables, ours.variables, 2e-6)


def pixels(weights, count=2):
    shape = (count, *weights.preprocessing.size, weights.preprocessing.channels)
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)


@functools.cache
def _forward(spec, num_classes):
    return jax.jit(Classifier(spec, num_classes).apply)


def outputs(weights, images):
    """Logits, or the features of a model with no head."""
    return np.asarray(_forward(weights.spec, weights.num_classes)(weights.variables, images))


def randomise_torch(module):
    import torch

    rng = np.random.default_rng(0)
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = rng.standard_normal(tuple(tensor.shape), np.float32)
        if name.endswith("weight") and tensor.ndim > 1:
            noise /= np.sqrt(noise[0].size)
        else:
            noise = 1 + 0.2 * np.tanh(noise) if name.endswith(("weight", "running_var")) else 0.2 * noise
        tensor.copy_(torch.as_tensor(noise))
    return module.eval()


def assert_agrees(weights, module, pick=lambda output: getattr(output, "logits", output)):
    """Within 1e-4, on outputs that depend on the image by far more than that."""
    import torch

    images = pixels(weights)
    with torch.no_grad():
        expected = pick(module.eval()(torch.from_numpy(images).permute(0, 3, 1, 2))).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 2e-3
    np.testing.assert_allclose(outputs(weights, images), expected, rtol=0, atol=1e-4)
