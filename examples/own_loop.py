"""A training loop of your own: python own_loop.py hf:google/vit-base-patch16-224"""

import sys

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import vit_jax

pretrained = vit_jax.load(sys.argv[1])
model, variables = pretrained.trainable(num_classes=10, image_size=32)

digits, preprocessing = load_digits(), pretrained.weights.preprocessing
pixels = (digits.images / 16).repeat(4, axis=1).repeat(4, axis=2)[..., None]
images = (pixels.repeat(preprocessing.channels, axis=3) - preprocessing.mean) / preprocessing.std
optimizer = optax.adam(3e-4)


def loss_of(params, images, labels):
    logits = model.apply({**variables, "params": params}, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(params, state, images, labels):
    loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


params, state = variables["params"], optimizer.init(variables["params"])
for rows in np.random.default_rng(0).integers(len(images), size=(60, 32)):
    params, state, loss = step(params, state, images[rows], digits.target[rows])
    print(f"loss {loss:.4f}")
