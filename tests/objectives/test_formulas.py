"""Each loss and its gradient against PyTorch, written from the papers' formulas."""

import itertools
import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import learners
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.objectives import lejepa, masked_patch, supervised, swav
from vit_jax.training.state import flatten


def tensors(tree):
    return jax.tree.map(lambda x: torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True), tree)


def linear(x, p):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(x, p):
    return F.layer_norm(x, x.shape[-1:], p["scale"], p["bias"], 1e-6)


def embed(pixels, p):
    images = torch.tensor(np.array(pixels) / 127.5 - 1).permute(0, 3, 1, 2)
    kernel, bias = p["patch_embedding"]["kernel"], p["patch_embedding"]["bias"]
    return F.conv2d(images, kernel.permute(3, 2, 0, 1), bias, stride=4).flatten(2).mT


def encode(x, p):
    first = (p["class_token"] + p["position"]["class_token"]).expand(len(x), 1, -1)
    x, block = torch.cat([first, x + p["position"]["grid"].flatten(0, 1)], 1), p["block_0"]
    y = norm(x, block["attention_norm"])
    qkv = (
        linear(y, block["attention"][n]).unflatten(-1, (2, 8)).transpose(1, 2)
        for n in ("query", "key", "value")
    )
    x = x + linear(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2), block["attention"]["out"])
    y = F.gelu(linear(norm(x, block["mlp_norm"]), block["mlp"]["hidden"]), approximate="tanh")
    return norm(x + linear(y, block["mlp"]["out"]), p["final_norm"])


def features(pixels, p):
    return encode(embed(pixels, p["backbone"]), p["backbone"])[:, 0]


def head(x, p, layers, hidden_norm=True, output_norm=False):
    for i in range(layers - 1):
        x = linear(x, p[f"dense_{i}"])
        if hidden_norm:
            x = F.batch_norm(x, None, None, p[f"norm_{i}"]["scale"], p[f"norm_{i}"]["bias"], training=True)
        x = F.relu(x)
    x = linear(x, p[f"dense_{layers - 1}"])
    return F.batch_norm(x, None, None, training=True) if output_norm else x


def moco_v3(p, teacher, views):
    q = [
        head(head(features(v, p), p["projector"], 3, True, True), p["predictor"], 2, True, True)
        for v in views
    ]
    k = [head(features(v, teacher), teacher["projector"], 3, True, True).detach() for v in views]
    logits = [F.normalize(q[a]) @ F.normalize(k[1 - a]).T / 0.2 for a in (0, 1)]
    return sum(2 * 0.2 * F.cross_entropy(each, torch.arange(16)) for each in logits)


def simclr(p, _, views):
    z = F.normalize(head(torch.cat([features(v, p) for v in views]), p["projector"], 3, True, True))
    total = 0
    for i in range(32):
        others = torch.stack([torch.exp(z[i] @ z[j] / 0.1) for j in range(32) if j != i]).sum()
        total = total - torch.log(torch.exp(z[i] @ z[(i + 16) % 32] / 0.1) / others)
    return total / 16


def byol(p, teacher, views):
    q = [head(head(features(v, p), p["projector"], 2), p["predictor"], 2) for v in views]
    z = [head(features(v, teacher), teacher["projector"], 2).detach() for v in views]
    return sum(((F.normalize(q[a]) - F.normalize(z[1 - a])) ** 2).sum(1).mean() for a in (0, 1))


def sinkhorn(scores, epsilon=0.05):
    q = torch.exp(scores.detach().T / epsilon)
    q = q / q.sum()
    for _ in range(3):
        q = q / q.sum(1, keepdim=True) / q.shape[0]
        q = q / q.sum(0, keepdim=True) / q.shape[1]
    return q.T * q.shape[1]


def swav_loss(p, _, views):
    scores = [F.normalize(head(features(v, p), p["projector"], 2, False)) @ p["prototypes"].T for v in views]
    return (
        -sum((sinkhorn(scores[1 - a]) * F.log_softmax(scores[a] / 0.1, 1)).sum(1).mean() for a in (0, 1)) / 2
    )


def compare(learner, reference):
    loss, gradients = learners.loss_and_gradients(learner)
    state = learners.random_state(learner)
    params = tensors(state.params)
    expected = reference(params, tensors(state.objective).get("teacher"), learners.random_batch(learner))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(gradients, {name: leaf.grad.numpy() for name, leaf in flatten(params).items()}, 2e-4)


@pytest.mark.parametrize(
    ("name", "reference"), [("moco_v3", moco_v3), ("simclr", simclr), ("byol", byol), ("swav", swav_loss)]
)
def test_siamese_losses(name, reference):
    compare(learners.learner({"objective.name": name}), lambda p, t, batch: reference(p, t, batch["views"]))


def test_lejepa_and_sigreg():
    learner = learners.learner({"objective.name": "lejepa", "objective.sigreg_weight": 0.3})
    directions = F.normalize(torch.tensor(np.array(jax.random.normal(jax.random.key(0), (256, 6)))).double())
    points = torch.linspace(-3, 3, 33, dtype=torch.float64)
    gaussian = torch.exp(-(points**2) / 2)

    def epps_pulley(samples):
        characteristic = torch.exp(1j * samples[..., None] * points).mean(0)
        return len(samples) * torch.trapezoid((characteristic - gaussian).abs() ** 2 * gaussian, points)

    def reference(p, _, batch):
        z = head(torch.cat([features(view, p) for view in batch["views"]]), p["projector"], 3).view(4, 16, 6)
        sigreg = torch.stack([epps_pulley(view @ directions.T) for view in z]).mean()
        return 0.7 * ((z - z.mean(0)) ** 2).mean() + 0.3 * sigreg

    compare(learner, reference)


def test_sigreg_is_least_for_a_standard_gaussian():
    samples, directions = np.random.default_rng(0).normal(size=(2000, 32)), np.eye(32)
    assert 0.6 < lejepa.sigreg(samples, directions) < 1.6
    for other in (0.7 * samples, samples + 0.3, np.sign(samples)):
        assert lejepa.sigreg(other, directions) > 20


@pytest.mark.parametrize("target", ["mean_colour", "colour_grid", "pixels"])
def test_masked_patch_losses(target):
    learner = learners.learner({"objective.name": "masked_patch", "objective.target": target})

    def colour(block):
        red, green, blue = (int(block[..., channel].mean()) >> 5 for channel in range(3))
        return 64 * red + 8 * green + blue

    def reference(p, _, batch):
        key = jax.random.fold_in(jax.random.key(0), 0)
        drawn = jax.device_get(
            jax.jit(lambda: learner.objective.prepare(batch, key) | {"keys": 0, "view_keys": 0})()
        )
        pixels = np.array(batch["views"][0])
        clean = embed(pixels, p["backbone"])
        x = [
            [p["mask_token"] if drawn["masked"][b, i] else clean[b, drawn["shown"][b, i]] for i in range(4)]
            for b in range(16)
        ]
        out = linear(encode(torch.stack([torch.stack(row) for row in x]), p["backbone"])[:, 1:], p["decoder"])
        losses = []
        for b, i in np.argwhere(drawn["scored"]):
            patch = pixels[b, i // 2 * 4 : i // 2 * 4 + 4, i % 2 * 4 : i % 2 * 4 + 4]
            if target == "pixels":
                losses.append(F.mse_loss(out[b, i], torch.tensor(patch.ravel() / 127.5 - 1)))
            else:
                cells = [patch] if target == "mean_colour" else list(patch.reshape(16, 3))
                losses.append(
                    F.cross_entropy(out[b, i].reshape(-1, 512), torch.tensor([colour(c) for c in cells]))
                )
        return torch.stack(losses).mean()

    compare(learner, reference)


def test_supervised_loss():
    def reference(p, _, batch):
        logits = linear(torch.tanh(linear(features(batch["views"][0], p), p["pre_logits"])), p["head"])
        return F.cross_entropy(logits, torch.tensor(np.array(batch["label"])).long(), label_smoothing=0.1)

    compare(learners.learner({"objective.label_smoothing": 0.1, "model.pre_logits": 8}), reference)


def test_sigmoid_loss_sums_over_classes_and_ignores_padding():
    logits = np.random.default_rng(0).standard_normal((2, 4)).astype(np.float32)
    targets = supervised.dense_targets(np.array([[0, 2], [3, -1]]), 4)
    wanted = torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 1]])
    expected = F.binary_cross_entropy_with_logits(torch.tensor(logits), wanted, reduction="none").sum(1)
    assert_close(supervised.cross_entropy(logits, targets, "sigmoid"), expected.numpy())


@pytest.mark.parametrize("rate", [0.5, 0.15])
def test_corruption_is_80_10_10_of_the_rate(rate):
    keys = jax.random.split(jax.random.key(0), 500)
    drawn = jax.device_get(jax.jit(jax.vmap(lambda key: masked_patch.draw_corruption(key, 100, rate)))(keys))
    scored, swapped = drawn["scored"], drawn["shown"] != np.arange(100)
    assert set(scored.sum(1)) == {100 * rate}
    assert not (drawn["masked"] | swapped)[~scored].any() and not (drawn["masked"] & swapped).any()
    assert [drawn["masked"][scored].mean(), swapped[scored].mean()] == pytest.approx([0.8, 0.1], abs=0.015)


def test_colour_grid_averages_areas_when_cells_straddle_pixels():
    pixels = np.random.default_rng(0).integers(256, size=(1, 6, 6, 1)).astype(np.float32)
    shares = np.array([[2, 1, 0, 0, 0, 0], [0, 1, 2, 0, 0, 0], [0, 0, 0, 2, 1, 0], [0, 0, 0, 0, 1, 2]])
    expected = (shares @ pixels[0, :, :, 0] @ shares.T) // (9 * 32)
    np.testing.assert_array_equal(masked_patch.colour_classes(pixels, 6, 4)[0, 0], expected.ravel())


def test_sinkhorn_survives_an_epsilon_that_overflows_float32():
    scores = np.random.default_rng(0).uniform(-1, 1, (12, 5)).astype(np.float32)
    assert_close(
        swav.sinkhorn(scores, 0.005, 3), sinkhorn(torch.tensor(scores).double(), 0.005).numpy(), 1e-4
    )


def test_teacher_frozen_projection_and_queue_over_steps():
    learner = learners.learner(
        {
            "objective.name": "moco_v3",
            "objective.momentum": 0.5,
            "objective.freeze_patches": True,
            "optimizer.weight_decay": 0.5,
            "optimizer.decay_on": ".*",
            "monitor.queue_size": 32,
            "monitor.gradients": True,
        }
    )
    state = learners.random_state(learner)
    for step in (1, 2, 3):
        before, batch = jax.tree.map(np.array, state), learners.random_batch(learner, step)
        state, metrics = learner.step(state, batch)
        after = jax.tree.map(np.array, state)
        m = 1 - 0.5 * (1 + math.cos(math.pi * step / 10)) / 2
        student = {name: after.params[name] for name in ("backbone", "projector")}
        moved = jax.tree.map(
            lambda old, new, m=m: m * old + (1 - m) * new, before.objective["teacher"], student
        )
        assert_close(after.objective["teacher"], moved)
        for name, value in flatten(after.params).items():
            assert np.array_equal(value, flatten(before.params)[name]) == ("patch_embedding" in name), name
        slot = (step - 1) % 2
        np.testing.assert_array_equal(after.queue["labels"][slot], batch["label"])
        assert_close(
            after.queue["features"][slot],
            features(batch["views"][0], tensors(before.params)).detach().numpy(),
            1e-4,
        )
        assert 0 < metrics["gradient_max/first_layer"] < metrics["gradient_norm"]


def test_prototypes_stay_put_at_first_and_stay_unit():
    learner = learners.learner({"objective.name": "swav", "objective.freeze_prototypes_steps": 2})
    state, seen = learners.random_state(learner), []
    for _ in range(3):
        state, _ = learner.step(state, learners.random_batch(learner))
        seen.append(np.array(state.params["prototypes"]))
    assert [np.allclose(a, b, atol=1e-6) for a, b in itertools.pairwise(seen)] == [True, False]
    assert_close(np.linalg.norm(seen[-1], axis=1), np.ones(7))


def test_the_two_views_differ_as_in_the_paper():
    objective = learners.learner(
        {"objective.name": "byol", "objective.blur": (1, 0.1), "objective.solarise": (0, 0.2)}
    ).objective
    assert [(view.blur, view.solarise) for view in objective.views] == [(1, 0), (0.1, 0.2)]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"objective.name": "moco_v3", "model.mlp_norm": "batch", "microbatch_size": 4}, "BatchNorm"),
        ({"model.name": "ResNet14", "microbatch_size": 4}, "BatchNorm"),
        ({"objective.name": "masked_patch", "model.name": "R14x1"}, "raw patches"),
        ({"objective.name": "simclr", "augment.mixup": 0.2}, "augment.mixup"),
        ({"objective.name": "moco"}, "Did you mean 'moco_v3'"),
    ],
)
def test_refusals(overrides, words):
    with pytest.raises(UserError, match=words):
        learners.learner(overrides)
