"""DINO's steps against a PyTorch loop that is written from the paper."""

import math
import shutil

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vit_jax
from tests import learners, runs
from tests.objectives.test_formulas import embed, encode, linear, tensors
from tests.trees import assert_close, randomised
from vit_jax import UserError, data
from vit_jax.runtime import checkpoints
from vit_jax.training.state import flatten

KEYS = {
    "objective.name": "dino",
    "objective.local_views": 3,
    "objective.local_size": 4,
    "objective.local_blur": 0.0,
    "objective.teacher_temperature": (0.2, 0.4),
    "objective.teacher_warmup_share": 0.3,
    "objective.freeze_prototypes_share": 0.1,
    "objective.momentum": 0.7,
    "model.position_resize": "bicubic",
}


def logits(pixels, p):
    backbone, side = dict(p["backbone"]), pixels.shape[1] // 4
    table = backbone["position"]["grid"].permute(2, 0, 1)[None]
    table = F.interpolate(table, size=side, mode="bicubic")[0].permute(1, 2, 0)
    backbone["position"] = {**backbone["position"], "grid": table}
    x, head = encode(embed(pixels, backbone), backbone)[:, 0], p["projector"]
    x = linear(F.gelu(linear(F.gelu(linear(x, head["dense_0"])), head["dense_1"])), head["dense_2"])
    lengths = head["lengths"]["prototypes"] if "lengths" in head else torch.ones(7, dtype=x.dtype)
    return F.normalize(x) @ torch._weight_norm(head["prototypes"], lengths[:, None], 0).T


def reference(student, teacher, centre, views, temperature):
    taught = [logits(view, teacher).detach() for view in views[:2]]
    terms = [
        F.cross_entropy(logits(view, student) / 0.1, F.softmax((t - centre) / temperature, dim=1))
        for large, t in enumerate(taught)
        for index, view in enumerate(views)
        if index != large
    ]
    return sum(terms) / len(terms), 0.9 * centre + 0.1 * torch.cat(taught).mean(0)


def start(learner):
    state = jax.device_get(learner.init(0))
    objective = state.objective | {"centre": np.linspace(-0.3, 0.3, 7, dtype=np.float32)}
    state = state._replace(
        params=randomised(state.params), average=randomised(state.params, 1), objective=objective
    )
    return jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, learner.abstract_state))


@pytest.mark.parametrize("local_views", [0, 3])
def test_the_loss_and_its_gradient(local_views):
    learner = learners.learner(KEYS | {"objective.local_views": local_views})
    state, batch = start(learner), learners.random_batch(learner)
    loss, _, gradients = jax.jit(learner.step.gradients)(state, batch)
    student, centre = tensors(state.params), torch.tensor(np.array(state.objective["centre"]))
    expected, _ = reference(student, tensors(state.average), centre, batch["views"], 0.2)
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients, {name: leaf.grad.numpy() for name, leaf in flatten(student).items()}, 1e-4)


@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        (1, {"objective.learn_prototype_lengths": True}),
        (8, {"microbatch_size": 8, "mesh.fsdp": 2, "mesh.tensor": 2}),
    ],
)
def test_four_steps_with_every_schedule(devices, changes):
    optimizer = dict(name="sgd", momentum=0.0, learning_rate=0.1, clip_norm=0.05, clip_each=True)
    optimizer |= dict(weight_decay=0.04, final_weight_decay=2.0, decay_on=(".*",))
    keys = (
        KEYS
        | {f"optimizer.{key}": value for key, value in optimizer.items()}
        | {"schedule.decay": "constant"}
    )
    learner = learners.learner(keys | changes, devices)
    state = start(learner)
    assert ("lengths" in state.params["projector"]) == (devices == 1)
    student, teacher = tensors(state.params), tensors(state.average)
    centre = torch.tensor(np.array(state.objective["centre"]))
    for step, temperature in enumerate([*np.linspace(0.2, 0.4, 3), 0.4]):
        batch = learners.random_batch(learner, step)
        state, metrics = learner.step(state, batch)
        loss, centre = reference(student, teacher, centre, batch["views"], temperature)
        loss.backward()
        assert float(metrics["loss"]) == pytest.approx(loss.item(), rel=1e-4)
        left = (1 + math.cos(math.pi * step / 10)) / 2
        decay, momentum = 2.0 + (0.04 - 2.0) * left, 1 - 0.3 * left
        with torch.no_grad():
            for (name, leaf), average in zip(
                flatten(student).items(), flatten(teacher).values(), strict=True
            ):
                torch.nn.utils.clip_grad_norm_(leaf, 0.05)
                if step or "prototypes" not in name:
                    leaf -= 0.1 * (leaf.grad + decay * leaf)
                average.lerp_(leaf, 1 - momentum)
                leaf.grad = None
    expected = jax.tree.map(lambda x: x.detach().numpy(), (student, teacher, centre))
    assert_close((state.params, state.average, state.objective["centre"]), expected, 1e-4)


@pytest.mark.parametrize("microbatch_size", [None, 1])
def test_the_collapse_measures_cover_the_last_whole_batch(microbatch_size):
    learner = learners.learner(KEYS | {"objective.local_views": 0, "microbatch_size": microbatch_size})
    state, batch = start(learner), learners.random_batch(learner)
    teacher = tensors(state.average)
    taught = torch.stack([logits(view, teacher).detach() for view in batch["views"]])
    taught_centre = taught.mean((0, 1)).float().numpy()
    state = state._replace(objective=state.objective | {"centre": taught_centre})
    chosen = (taught[0] - torch.tensor(taught_centre)).argmax(1).unique()
    # There are more prototypes than dimensions, so the logits give the embeddings back.
    prototypes = F.normalize(teacher["projector"]["prototypes"]).detach()
    embeddings = taught.flatten(0, 1) @ torch.linalg.pinv(prototypes).T
    _, metrics = learner.step(learner.step(state, batch)[0], batch)
    assert len(chosen) > 1 and float(metrics["prototype_use"]) == pytest.approx((len(chosen) - 1) / 6)
    spread = embeddings.var(0, correction=0).sum().sqrt().item()
    assert float(metrics["embedding_spread"]) == pytest.approx(spread, abs=1e-3)


def test_small_crops_cover_their_share_of_the_image():
    (*large, small) = learners.learner(
        {"objective.name": "dino", "objective.local_views": 1, "image_size": 56}
    ).objective.views
    assert [view.size for view in (*large, small)] == [None, None, (24, 24)]
    ramp = np.zeros((200, 200, 3), np.uint8)
    ramp[..., 0], ramp[..., 1] = np.indices((200, 200))
    split = data.open_source(
        data.SourceSpec(holdout=0), data={"train": [ramp] * 4}, need_labels=False
    ).splits["train"]
    (crops,) = next(data.train_batches(split, [small], data.Preprocessing(), batch_size=200, seed=0))["views"]
    areas = (np.ptp(crops[..., :2], axis=(1, 2)) / 23 * 24 / 200).prod(axis=1)
    assert 0.04 < areas.min() < 0.08 and 0.35 < areas.max() < 0.42


def test_adapting_holds_the_backbone_at_first_and_gives_the_teacher(tmp_path, one_device):
    vit_jax.train(runs.tiny(), tmp_path / "pretrained")
    keys = {key: value for key, value in learners.SMALL.items() if key.startswith("objective.")}
    keys |= {
        "objective.freeze_backbone_share": 0.5,
        "objective.local_views": 1,
        "optimizer.learning_rate": 0.01,
    }
    keys |= {
        "init_from": str(tmp_path / "pretrained"),
        "data.source": "digits",
        "image_size": 8,
        "batch_size": 16,
    }
    keys |= {"total_steps": 4, "checkpoint_every": 2, "monitor.every": 2, "monitor.queue_size": 32}
    summary = vit_jax.train(vit_jax.load_config("ssl_adapt:objective=dino", keys), tmp_path / "dino")
    assert {"monitor/knn", "monitor/effective_rank", "train/prototype_use"} <= summary.keys()
    half, last = (
        checkpoints.read_arrays(tmp_path / f"dino/checkpoints/{at}", ["params", "average"]) for at in (2, 4)
    )
    assert_close(
        half["params"]["backbone"], vit_jax.load(tmp_path / "pretrained").weights.params["backbone"], 0
    )
    assert_close(vit_jax.load(tmp_path / "dino").weights.params, {"backbone": last["average"]["backbone"]}, 0)
    assert not np.allclose(*(last[group]["backbone"]["class_token"] for group in ("params", "average")))

    # A new run would get DINOv2 where the objective is left open. This one keeps DINO.
    assert vit_jax.load_config("ssl_adapt").objective.name == "dinov2"
    shutil.rmtree(tmp_path / "dino/checkpoints/4")
    (tmp_path / "dino/summary.json").unlink()
    for _ in range(2):
        vit_jax.train(vit_jax.load_config("ssl_adapt", keys), tmp_path / "dino")
    assert_close(checkpoints.read_arrays(tmp_path / "dino/checkpoints/4", ["params", "average"]), last, 0)
    for name, given in (("ssl_adapt:objective=dinov2", {}), ("ssl_adapt", {"objective.name": "dinov2"})):
        with pytest.raises(UserError, match="was 'dino', is now 'dinov2'"):
            vit_jax.train(vit_jax.load_config(name, keys | given), tmp_path / "dino")


def test_a_collapse_gets_advice_for_this_method(tmp_path, one_device):
    keys = {key: value for key, value in learners.SMALL.items() if key.startswith("objective.")}
    keys |= {
        "objective.name": "dino",
        "objective.local_views": 0,
        "objective.teacher_temperature": (10.0, 10.0),
    }
    keys |= {"objective.temperature": 10.0, "objective.label_smoothing": 0.0}
    (warning,) = vit_jax.train(runs.tiny(keys), tmp_path)["warnings"]
    assert "the same probability" in warning["message"] and "teacher_temperature" in warning["message"]


def test_a_second_average_is_refused():
    with pytest.raises(UserError, match="its own average"):
        learners.learner(KEYS | {"optimizer.polyak": 0.9})
