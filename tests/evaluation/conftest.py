import pytest

from tests.evaluation.support import random_weights, write_colours
from vit_jax import weights


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Default workdirs are under the current folder.


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Random weights whose classes are the colours in another order, and one more."""
    model = random_weights(4, ["red", "violet", "Blue", "green, verdant"])
    return str(weights.export(model, "hf", tmp_path_factory.mktemp("exported") / "model"))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), {"train": 20, "test": 7})
