"""`model.lora_rank`."""

import jax
import numpy as np
import pytest

import vit_jax
from tests import learners, runs
from tests.fitting.examples import add_photos, export_backbone
from tests.models.variants import as_overrides
from tests.trees import assert_close, randomised
from vit_jax import UserError
from vit_jax.models import Classifier, Execution, ModelSpec, lora
from vit_jax.runtime.workdir import Workdir
from vit_jax.studies import protocols
from vit_jax.trees import flatten

EVERY = ("query", "key", "value", "out", "mlp")
LORA = {"model.lora_rank": 2, "model.lora_on": EVERY, "model.depth": 2, "init_from": "unread"}


@pytest.mark.parametrize(
    ("changes", "execution"),
    [
        ({}, {}),
        ({"swiglu": True, "position": "rotary", "key_bias": False}, {"scan": True}),
        ({"merge_tokens": 2}, {}),
        ({"pool": "attention"}, {"remat": "full"}),
        ({"family": "axial_vit", "pool": "mean"}, {}),
    ],
)
def test_the_model_and_its_gradients_are_those_of_the_merged_matrices(changes, execution):
    spec = ModelSpec(
        width=16, depth=3, mlp_dim=24, num_heads=2, patch_size=2, lora_rank=3, lora_on=EVERY, **changes
    )
    adapted, plain = Classifier(spec, 4, Execution(**execution)), Classifier(spec.without_adapters(), 4)
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    params = randomised(jax.eval_shape(adapted.init, jax.random.key(0), images)["params"])
    base, adapters = lora.split(params)

    def with_gradient(model, params):
        return jax.jit(jax.value_and_grad(lambda p: jax.numpy.sin(model.apply({"params": p}, images)).sum()))(
            params
        )

    value, gradient = with_gradient(adapted, params)
    wanted, whole = with_gradient(plain, lora.merged(base, adapters))
    assert float(value) == pytest.approx(float(wanted), abs=1e-4) and len(adapters) >= 18
    for name, of_adapter in lora.split(gradient)[1].items():
        (down, up), of_kernel = adapters[name], flatten(whole)[name]
        assert_close(of_adapter, (of_kernel @ up.T, down.T @ of_kernel), 2e-4)


@pytest.mark.parametrize(
    "execution",
    [{}, {"execution.scan": True}, {"execution.dtype": "bfloat16_matmul"}, {"execution.dtype": "int8"}],
)
def test_frozen_matrices_have_no_gradient_and_no_optimizer_state(execution):
    wide = {
        "model.width": 128,
        "model.mlp_dim": 512,
        "model.pool": "mean",
        "image_size": 16,
        **LORA,
        **execution,
    }
    adapted, whole = (
        learners.learner(wide),
        learners.learner(wide | {"model.lora_rank": 0, "model.lora_on": None}),
    )
    assert all(
        lora.is_adapter(name) or name.startswith("head/")
        for name in adapted.abstract_state.optimizer["adam"].mu
    )
    less, more = (each.step.lower().compile().cost_analysis()["flops"] for each in (adapted, whole))
    assert less < 0.72 * more


@pytest.mark.parametrize(
    "objective",
    [
        {},
        {"objective.name": "moco_v3", **as_overrides("dinov3")},
        pytest.param({"objective.name": "dino", "objective.local_views": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"objective.name": "mae", "image_size": 16, "objective.decoder_width": 16}
            | {"objective.decoder_depth": 1, "objective.decoder_heads": 2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda keys: keys.get("objective.name", "supervised"),
)
def test_any_objective_gives_the_same_gradients_on_any_mesh(objective):
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2, "microbatch_size": 8}
    found = []
    for layout, devices in (({}, 1), (mesh, 8)):
        learner = learners.learner({**LORA, **objective, **layout, "optimizer.name": "sgd"}, devices)
        state, _ = learner.step(learners.random_state(learner), learners.random_batch(learner))
        found.append(jax.device_get(state.optimizer["momentum"].trace))
    of_backbone = {name: x for name, x in found[0].items() if name.startswith("backbone/")}
    assert of_backbone and all(lora.is_adapter(name) and x.any() for name, x in of_backbone.items())
    assert_close(found[1], found[0], 5e-5 * max(1, *(abs(x).max() for x in found[0].values())))


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos(tmp_path / "photos", (12, 12, 12))
    keys = {"init_from": export_backbone(tmp_path / "base"), "data.source": "photos", "image_size": 8}
    with runs.on_one_device():
        yield vit_jax.load_config(
            "finetune", keys | {"total_steps": 6, "optimizer.learning_rate": 0.5, "model.lora_rank": 2}
        )


def test_a_run_resumes_and_opens_as_a_plain_model_with_only_those_matrices_changed(config):
    summary = vit_jax.train(config, "whole")
    with pytest.raises(ZeroDivisionError):
        vit_jax.train(config, "broken", callbacks=[lambda row: 1 / 0])
    vit_jax.train(config, "broken")
    base, tuned, resumed = (vit_jax.load(name).weights for name in ("base", "whole", "broken"))
    assert_close(resumed.params, tuned.params, 0)
    before, after = (flatten(each.params["backbone"]) for each in (base, tuned))
    changed = [name for name in before | after if not np.array_equal(before[name], after[name])]
    assert changed == ["block_0/attention/query/kernel", "block_0/attention/value/kernel"]
    assert (
        tuned.spec == base.spec and np.linalg.matrix_rank(after[changed[1]] - before[changed[1]], 1e-5) == 2
    )
    scored = protocols.evaluate("whole", "photos")
    assert scored["loss"] == pytest.approx(summary["eval/loss"], abs=1e-5)


def test_a_new_layer_of_the_backbone_is_not_left_untrained(config):
    config = vit_jax.load_config(config, {"model.projection": 8})
    with pytest.raises(UserError, match=r"--config.optimizer.unfreeze=backbone/projection\."):
        vit_jax.train(config, "run")
    vit_jax.train(vit_jax.load_config(config, {"optimizer.unfreeze": "backbone/projection"}), "run")
    assert "optimizer/momentum/trace/backbone/projection/kernel" in Workdir("run").latest().arrays


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_from": None, "model.name": "Ti/4"}, "would stay random"),
        ({"model.lora_rank": 0, "optimizer.unfreeze": "block_0"}, "set model.lora_rank"),
        ({"model.lora_rank": 0, "model.lora_on": "key"}, "model.lora_rank=8"),
        ({"model.lora_on": "q_proj"}, "query"),
        ({"model.lora_on": ()}, "no matrix"),
        ({"schedule.phases": "0.5 model.lora_rank=0"}, "cannot change"),
    ],
)
def test_mistakes_are_named(config, changes, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(vit_jax.load_config(config, changes), "run")
