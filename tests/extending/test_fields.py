"""Objectives and evaluators that read fields."""

import sys
from pathlib import Path

import optax
import pytest

import vit_jax
from tests import runs
from vit_jax import testing
from vit_jax.errors import UserError
from vit_jax.evaluation.evaluator import Evaluator
from vit_jax.objectives import Supervised

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield __import__("embeddings")
    del sys.modules["embeddings"]


def test_fields_are_sharded_accumulated_and_resumed(example):
    assert set(testing.check_contract({"objective.name": "embeddings:Align"}).values()) == {"passed"}


class Cosine(Evaluator):
    fields = ("embedding",)

    @property
    def metrics(self):
        return {"cosine": "high"}

    def score(self, variables, split, tick):
        def compare(variables, images, labels, fields):
            outputs = self.context.learner.objective.model.apply(variables, images)
            return {"cosine": optax.cosine_similarity(outputs, fields["embedding"])}

        return {"cosine": self.context.forward(compare, self.fields)(variables, split, tick)["cosine"].mean()}


def test_the_example_learns_a_vector_for_each_image(example, tmp_path):
    keys = {"objective.name": "embeddings:Align", "evaluators.use": f"{__name__}:Cosine", "batch_size": 64}
    with runs.on_one_device():
        summary = vit_jax.train(runs.tiny(keys, total_steps=200), tmp_path, data={"train": example.items()})
    assert summary["eval/cosine"] > 0.6  # The mean of the ten vectors would give about 0.3.


class Undeclared(Supervised):
    def prepare(self, batch, key):
        return super().prepare(batch, key) | {"weight": batch["fields"]["weight"]}


class Declared(Undeclared):
    fields = ("weight",)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Undeclared", r"fields = \('weight',\)"), ("Declared", "digits has no field 'weight'")],
)
def test_a_field_that_is_not_there_is_refused(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        vit_jax.train(runs.tiny({"objective.name": f"{__name__}:{name}"}), tmp_path)
