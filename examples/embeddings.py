"""Trains against a vector for each image, such as the embedding of its caption.

    python embeddings.py [WORKDIR]

A table works as well as these Python items: give it a column "embedding", with cells such as [0.1, 0.7].
"""

import math
import sys

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import vit_jax
from vit_jax.evaluation.evaluator import Evaluator
from vit_jax.models import Classifier
from vit_jax.objectives import Objective, Outcome, Supervised


def cosines(outputs, embeddings):
    embeddings = embeddings.reshape(outputs.shape)
    lengths = (jnp.sqrt(jnp.square(each).sum(-1) + 1e-2) for each in (outputs, embeddings))
    return (outputs * embeddings).sum(-1) / math.prod(lengths)


def projector(task):
    """The backbone, with a linear layer that is as wide as the embeddings."""
    return Classifier(task.model, math.prod(task.fields["embedding"].shape), task.execution)


class Align(Supervised):
    Config = Objective.Config
    needs_labels = False
    fields = ("embedding",)

    @property
    def model(self):
        return projector(self.task)

    def targets(self, rows):
        return rows["fields"]["embedding"].reshape(len(rows["keys"]), -1)

    def loss(self, params, state, examples, step):
        images, embeddings = self.images_and_targets(examples)
        outputs, state = self.classify(params, state, images, examples["keys"])
        return 1 - cosines(outputs, embeddings).mean(), Outcome(state, {})


class Cosine(Evaluator):
    fields = ("embedding",)

    def __init__(self, config, context):
        super().__init__(config, context)
        model = projector(context.learner.objective.task)

        def compare(variables, images, labels, fields):
            return {"cosine": cosines(model.apply(variables, images), fields["embedding"])}

        self.forward = context.forward(compare, self.fields)

    @property
    def metrics(self):
        return {"cosine": "high"}

    def score(self, variables, split, tick):
        return {"cosine": self.forward(variables, split, tick)["cosine"].mean()}


def items():
    """Digits, each with a random vector that stands in for a text encoder's output for its name."""
    digits, vectors = load_digits(), np.random.default_rng(0).normal(size=(10, 32))
    pixels = (digits.images * (255 / 16)).astype(np.uint8)
    return [{"image": x, "embedding": vectors[y]} for x, y in zip(pixels, digits.target, strict=True)]


if __name__ == "__main__":
    keys = {"objective.name": "embeddings:Align", "evaluators.use": "embeddings:Cosine"}
    workdir = sys.argv[1] if len(sys.argv) > 1 else "runs/embeddings"
    summary = vit_jax.train(vit_jax.load_config("quickstart", keys), workdir, data={"train": items()})
    print(f"Cosine on held-out images: {summary['eval/cosine']:.3f}")
