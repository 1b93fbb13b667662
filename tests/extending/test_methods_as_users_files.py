"""MAE, DINO, DINOv2, LeJEPA and distillation need nothing that a user's own file lacks."""

import shutil
from pathlib import Path

import jax
import pytest

from tests import learners
from tests.objectives.test_distill import save_teacher
from tests.trees import assert_close
from vit_jax import objectives

CASES = {
    "mae": ("MAE", {"decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}),
    "dino": ("DINO", {"local_views": 1}),
    "dinov2": ("DINOv2", {"local_views": 0}),
    "lejepa": ("LeJEPA", {"view_count": 2}),
    "distill": ("Distill", {"teacher": "teacher", "temperature": 2.0}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_copy_outside_the_package_computes_the_same(name, tmp_path, monkeypatch):
    shutil.copy(Path(objectives.__file__).with_name(f"{name}.py"), tmp_path / f"my_{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    save_teacher(tmp_path / "teacher")

    def loss_and_gradients(chosen):
        learner = learners.learner({f"objective.{key}": x for key, x in {"name": chosen, **keys}.items()})
        state = learner.init(0)
        return jax.jit(learner.step.gradients)(state, learners.random_batch(learner))[::2]

    kind, keys = CASES[name]
    assert_close(loss_and_gradients(f"my_{name}:{kind}"), loss_and_gradients(name), 0)
