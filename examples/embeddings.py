"""Trains against a vector for each image, such as its caption's embedding: python embeddings.py

A table works as well as these Python items. Give it a column "embedding", with cells such as [0.1, 0.7].
"""

import math

import numpy as np
import optax
from sklearn.datasets import load_digits

import vit_jax
from vit_jax.models import Classifier
from vit_jax.objectives import Objective, Outcome, Supervised


class Align(Supervised):
    Config = Objective.Config
    needs_labels = False
    fields = ("embedding",)

    @property
    def model(self):
        """The backbone, with a linear layer that is as wide as the embeddings."""
        width = math.prod(self.task.fields["embedding"].shape)
        return Classifier(self.task.model, width, self.task.execution)

    def targets(self, rows):
        return rows["fields"]["embedding"].reshape(len(rows["keys"]), -1)

    def loss(self, params, state, examples, step):
        images, embeddings = self.images_and_targets(examples)
        outputs, state = self.classify(params, state, images, examples["keys"])
        cosine = optax.cosine_similarity(outputs, embeddings, epsilon=1e-2).mean()  # The head starts at 0.
        return 1 - cosine, Outcome(state, {"cosine": cosine})


def items():
    """Digits, each with a random vector that stands in for a text encoder's output for its name."""
    digits, vectors = load_digits(), np.random.default_rng(0).normal(size=(10, 32))
    pixels = (digits.images * (255 / 16)).astype(np.uint8)
    return [{"image": x, "embedding": vectors[y]} for x, y in zip(pixels, digits.target, strict=True)]


if __name__ == "__main__":
    config = vit_jax.load_config("quickstart", {"objective.name": "embeddings:Align"})
    summary = vit_jax.train(config, "runs/embeddings", data={"train": items()})
    print(f"Cosine to the embeddings: {summary['train/cosine']:.3f}")
