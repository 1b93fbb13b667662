"""DINOv2's steps against PyTorch, written from the papers, and the mask token of released weights."""

import shutil

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import vit_jax
from tests import learners, runs
from tests.objectives.test_formulas import embed, encode, linear, sinkhorn, tensors
from tests.trees import assert_close, randomised
from vit_jax import UserError
from vit_jax.analysis import inspection
from vit_jax.objectives import dinov2
from vit_jax.runtime import checkpoints
from vit_jax.training.state import flatten

KEYS = {
    "image_size": 16,
    "objective.name": "dinov2",
    "objective.local_views": 1,
    "objective.local_size": 16,
    "objective.local_blur": 0.0,
    "objective.teacher_temperature": (0.2, 0.2),
    "objective.ibot_weight": 0.7,
    "objective.koleo_weight": 0.3,
    "objective.koleo_group": 4,
    "objective.freeze_prototypes_share": 0.0,
}
CENTRES = {"centre": np.linspace(-0.3, 0.3, 7), "patch_centre": np.linspace(0.2, -0.1, 7)}


def logits(x, head):
    x = linear(F.gelu(linear(F.gelu(linear(x, head["dense_0"])), head["dense_1"])), head["dense_2"])
    return F.normalize(x, dim=-1) @ F.normalize(head["prototypes"]).T


def koleo(features):
    x = F.normalize(features)
    nearest = (x @ x.T).detach().fill_diagonal_(-2).argmax(1)
    return -torch.log((x - x[nearest]).norm(dim=1) + 1e-8).mean()


def reference(student, teacher, centres, views, masks, balanced=False):
    """The three losses, and the next centres. `masks` is [2, batch, patches]."""
    head = "patch_projector" if "patch_projector" in student else "projector"
    taught = [encode(embed(view, teacher["backbone"]), teacher["backbone"]) for view in views[:2]]
    shown = [embed(view, student["backbone"]) for view in views]
    for at in (0, 1):
        shown[at] = torch.where(masks[at, ..., None], student["mask_token"]["embedding"], shown[at])
    seen = [encode(x, student["backbone"]) for x in shown]
    found = {
        "centre": logits(torch.cat(taught)[:, 0], teacher["projector"]).detach(),
        "patch_centre": logits(torch.stack(taught)[:, :, 1:][masks], teacher[head]).detach(),
    }
    whole, parts = (
        sinkhorn(x, 0.2) if balanced else F.softmax((x - centres[name]) / 0.2, 1) for name, x in found.items()
    )
    dino = [
        F.cross_entropy(logits(x[:, 0], student["projector"]) / 0.1, target)
        for large, target in enumerate(whole.chunk(2))
        for index, x in enumerate(seen)
        if index != large
    ]
    guesses, counts = logits(torch.stack(seen[:2])[:, :, 1:][masks], student[head]), masks.sum(2).flatten()
    crops = zip(guesses.split(counts.tolist()), parts.split(counts.tolist()), strict=True)
    ibot = sum(F.cross_entropy(guess / 0.1, target) for guess, target in crops if len(guess)) / len(counts)
    spread = sum(koleo(x[first::4, 0]) for x in seen[:2] for first in range(4)) / 8
    losses = {"dino_loss": sum(dino) / len(dino), "ibot_loss": ibot, "koleo_loss": spread}
    return losses, {name: 0.9 * centres[name] + 0.1 * x.mean(0) for name, x in found.items()}


def masks_of(learner, batch, step=0):
    key = jax.random.fold_in(jax.random.key(0), step)
    hidden = np.array(jax.jit(lambda: learner.objective.prepare(batch, key)["hidden"])())
    patches = np.prod(learner.objective.grid)
    masks = np.stack([np.isin(np.arange(2 * patches), row) for row in hidden])
    return masks.reshape(len(hidden), 2, patches).swapaxes(0, 1)


@pytest.mark.parametrize(
    "changes",
    [{"microbatch_size": 8}, {"objective.sinkhorn": True, "objective.patch_head": True}],
    ids=["centred", "sinkhorn"],
)
def test_the_losses_their_gradient_and_the_centres(changes):
    optimizer = {"optimizer.name": "sgd", "optimizer.clip_norm": None}
    learner = learners.learner(KEYS | changes | optimizer)
    state, batch = jax.device_get(learner.init(0)), learners.random_batch(learner)
    state = state._replace(
        params=randomised(state.params),
        average=randomised(state.params, 1),
        objective=state.objective | {name: x.astype(np.float32) for name, x in CENTRES.items()},
    )
    student, centres = tensors(state.params), {name: torch.tensor(x) for name, x in CENTRES.items()}
    masks, balanced = torch.tensor(masks_of(learner, batch)), "objective.sinkhorn" in changes
    losses, centres = reference(student, tensors(state.average), centres, batch["views"], masks, balanced)
    total = losses["dino_loss"] + 0.7 * losses["ibot_loss"] + 0.3 * 2 * losses["koleo_loss"]
    total.backward()

    state, metrics = learner.step(jax.device_put(state, learner.shardings), batch)
    for name, expected in (losses | {"loss": total}).items():
        assert float(metrics[name]) == pytest.approx(expected.item(), rel=1e-4), name
    gradients = {name: leaf.grad.numpy() for name, leaf in flatten(student).items()}
    assert np.abs(gradients["mask_token/embedding"]).max() > 1e-3
    assert_close(state.optimizer["momentum"].trace, gradients, 2e-4)
    assert_close(
        {name: state.objective[name] for name in centres},
        {name: x.numpy() for name, x in centres.items()},
        1e-5,
    )


def test_koleo_finds_neighbours_that_nearly_coincide():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=8) + 1e-4 * rng.normal(size=(6, 8))).astype(np.float32)
    expected = koleo(theirs := tensors(features))
    expected.backward()
    value, gradient = jax.value_and_grad(dinov2.koleo)(features)
    assert float(value) == pytest.approx(expected.item(), rel=1e-3)
    assert_close(gradient, theirs.grad.numpy(), 1e-2 * theirs.grad.abs().max().item())
    assert np.isfinite(jax.grad(dinov2.koleo)(np.ones((3, 4), np.float32))).all()


def test_half_of_the_large_crops_get_blocks_of_evenly_spread_shares():
    learner = learners.learner(KEYS | {"image_size": (48, 64), "batch_size": 64})
    masks = masks_of(learner, learners.random_batch(learner)).reshape(2, 64, 12, 16)
    is_masked = masks.any((2, 3))
    assert (is_masked.sum(0) == 1).all() and 16 < is_masked[0].sum() < 48
    masks = masks[is_masked]
    assert_close(np.sort(masks.mean((1, 2))), np.linspace(0.1, 0.5, 64), 0.01)
    # Of patches that were drawn one by one, only about a third would have a hidden neighbour on a given side.
    assert (masks[:, 1:] & masks[:, :-1]).sum() / masks.sum() > 0.7
    assert (masks[..., 1:] & masks[..., :-1]).sum() / masks.sum() > 0.7
    assert masks.any((0, 1)).all() and masks.any((0, 2)).all()


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ({"microbatch_size": 8}, {"objective.koleo_group": 8}),
        ({"microbatch_size": 1}, {"objective.koleo_weight": 0}),
        (
            {"microbatch_size": 8, "objective.koleo_group": 8, "objective.sinkhorn": True},
            {"objective.sinkhorn": False},
        ),
        ({"model.pool": "token_and_mean"}, {"objective.patch_head": True}),
        ({"model.conv_stem": (4,), "model.patch_size": 2}, {"objective.name": "dino"}),
    ],
    ids=str,
)
def test_a_refusal_has_a_cure_that_works(keys, cure):
    ((key, value),) = cure.items()
    keys = {"objective.name": "dinov2", "objective.local_views": 0} | keys
    with pytest.raises(UserError, match=f"{key}={value}"):
        learners.learner(keys)
    learner = learners.learner(keys | cure)
    jax.eval_shape(learner.step.gradients, learner.abstract_state, learner.step.abstract_batch)


def test_a_released_mask_token_starts_the_run_and_stays_with_its_weights(tmp_path, one_device):
    shape = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**shape))
    model.save_pretrained(tmp_path / "zeros")
    assert vit_jax.load(f"{tmp_path}/zeros#normalisation=imagenet").weights.pretraining is None
    token = torch.nn.init.normal_(model.embeddings.mask_token).detach().numpy()[0]
    model.save_pretrained(tmp_path / "released")
    released = f"{tmp_path}/released#normalisation=imagenet"
    assert inspection.illustrate(vit_jax.load(released).weights, [np.zeros((8, 8, 3), np.uint8)]) == {}

    keys = {"objective.name": "dinov2", "objective.local_views": 0, "objective.freeze_backbone_share": 1.0}
    keys |= {"objective.hidden_dim": 8, "objective.prototypes": 7, "model.name": None, "model.lora_rank": 2}
    keys |= {"init_from": released, "data.source": "digits", "image_size": 8, "batch_size": 16}
    vit_jax.train(vit_jax.load_config({}, keys | {"total_steps": 2}), tmp_path / "run")
    kept = vit_jax.load(tmp_path / "run").weights.pretraining.params
    assert_close(kept, {"mask_token": {"embedding": token}}, 1e-6)


@pytest.mark.parametrize("name", ["ssl_adapt:lora=True,cpu=True", "ssl_quickstart:objective=lejepa"])
def test_a_preset_resumes_bit_for_bit(name, tmp_path, one_device):
    keys = {"data.source": "digits", "image_size": 8, "batch_size": 16, "augment.jitter": 0}
    keys |= {"total_steps": 4, "checkpoint_every": 2, "objective.hidden_dim": 8, "monitor.queue_size": 0}
    if "adapt" in name:
        vit_jax.train(runs.tiny(), tmp_path / "pretrained")
        keys |= {"init_from": str(tmp_path / "pretrained"), "augment.size": 8, "objective.prototypes": 7}
    else:
        keys |= {"model.depth": 1, "model.patch_size": 4, "optimizer.name": "adamw"}

    def train():
        vit_jax.train(vit_jax.load_config(name, keys), tmp_path / "run")
        return checkpoints.read_arrays(last, ["params", "average", "objective", "optimizer"])

    last = tmp_path / "run/checkpoints/4"
    unbroken = train()
    shutil.rmtree(last)
    (tmp_path / "run/summary.json").unlink()
    assert_close(train(), unbroken, 0)
