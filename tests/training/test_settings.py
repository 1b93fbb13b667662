"""Settings that are senseless, misspelt, or changed on resume."""

import dataclasses
import shutil

import jax.numpy as jnp
import pytest

import vit_jax
from tests.runs import rows, tiny
from tests.training.test_runs import stop_after
from vit_jax import data, experiment
from vit_jax.errors import UserError
from vit_jax.experiment import evaluators
from vit_jax.experiment.recipe import read_recipe
from vit_jax.runtime.record import Progress
from vit_jax.settings import schema
from vit_jax.training import step
from vit_jax.training.loop_spec import LoopSpec

LOOP = {field.name for field in dataclasses.fields(LoopSpec)}
NUMERIC = [
    name
    for name, key in schema.keys().items()
    if key.kind in (int, float, tuple[float, ...])
    and (name in LOOP or name.startswith(("optimizer.", "schedule.", "mesh.", "objective.")))
]


@pytest.mark.parametrize("name", NUMERIC)
def test_no_number_may_be_negative(name):
    with pytest.raises(UserError, match=name):
        read_recipe(tiny({name: -1 if schema.keys()[name].kind in (int, float) else (0.5, -1)}))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.epsilon": 0},
        {"optimizer.trust": 0, "optimizer.name": "lars"},
        {"objective.corruption": 0, "objective.name": "masked_patch"},
        {"objective.label_smoothing": 1},
        {"objective.blur": (0, 2)},
        {"objective.freeze_prototypes_steps": 2**40},
        {"hang_minutes": 1e18},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_senseless_values_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        read_recipe(tiny(settings))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"select_by": "validation/acuracy"}, "Did you mean 'validation/accuracy'"),
        ({"select_by": "val/loss"}, "Did you mean 'validation/loss'"),
        ({"select_by": "validation/knn"}, "Choose from: validation/accuracy"),
        ({"select_by": "validation/fewshot_2", "evaluators.fewshot": (5,)}, "mean 'validation/fewshot_5'"),
        ({"objective.name": "simclr"}, "evaluators.knn=True"),
    ],
)
def test_select_by_is_checked_before_anything_is_trained_or_written(settings, said, tmp_path):
    with pytest.raises(UserError, match=said):
        vit_jax.train(tiny(settings, keep_best=True, eval_every=2), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_evaluators_give_the_metrics_that_they_declare():
    settings = {
        "evaluators.knn": True,
        "evaluators.fewshot": (1,),
        "data.num_classes": 10,
        "data.channels": 1,
    }
    built = experiment.abstract_run(tiny(settings))
    source = data.open_source(data.SourceSpec("digits"), need_validation=True)
    state = built.learner.init(0)
    for hook in evaluators.create_hooks(built, source):
        given = hook.evaluator(state, lambda: None)
        assert {name for name in given if name.startswith("validation/")} == set(hook.better)


def test_a_metric_that_the_best_row_lacks_starts_a_new_comparison():
    progress = Progress(best={"step": 1, "validation/accuracy": 0.9})
    assert progress.select({"step": 2, "validation/knn": 0.1}, "validation/knn")


@pytest.mark.usefixtures("one_device")
def test_a_new_seed_on_resume_is_applied_wholly(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "vit_jax")
    # With a rate of 0 and the same first weights, a step's loss depends only on its batch and its draws.
    settings = {"optimizer.learning_rate": 0, "model.dropout": 0.5, "log_every": 1}

    def init(self, seed, real=step.Learner.init):
        head = {"kernel": jnp.arange(160.0).reshape(16, 10) % 3}
        state = real(self, 0, {"params": {"head": head}})
        return state._replace(seed=state.seed + seed)

    monkeypatch.setattr(step.Learner, "init", init)
    vit_jax.train(tiny(settings, seed=1), tmp_path / "new")
    stop_after(3, tiny(settings), tmp_path / "changed", monkeypatch)
    vit_jax.train(tiny(settings), shutil.copytree(tmp_path / "changed", tmp_path / "old"))
    vit_jax.train(tiny(settings, seed=1, allow_changes=True), tmp_path / "changed")
    old, new = rows(tmp_path / "old"), rows(tmp_path / "new")
    assert rows(tmp_path / "changed") == old[:3] + new[3:] != old
    assert "follow seed=1" in caplog.text
