"""Distillation's losses against PyTorch, and what a run does with its teacher."""

import shutil

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import vit_jax
from tests import learners, runs
from tests.objectives.test_formulas import embed, encode, linear, tensors
from tests.trees import assert_close
from vit_jax import UserError, cli, experiment
from vit_jax.objectives import ObjectiveSpec, Supervised
from vit_jax.runtime import checkpoints
from vit_jax.testing import check_contract
from vit_jax.training.state import flatten

MEAN, STD = [0.2, 0.4, 0.6], [0.3, 0.2, 0.1]


def save_teacher(folder, size=8, labels="abcde", seed=0, **settings):
    torch.manual_seed(seed)
    shape = dict(hidden_size=12, num_hidden_layers=1, num_attention_heads=3, intermediate_size=8)
    config = transformers.ViTConfig(
        image_size=size, id2label=dict(enumerate(labels)), patch_size=4, **shape | settings
    )
    model = transformers.ViTForImageClassification(config).eval()
    for parameter in model.parameters():
        parameter.data = 0.4 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor = f'{{"size": {size}, "resample": 2, "image_mean": {MEAN}, "image_std": {STD}}}'
    (folder / "preprocessor_config.json").write_text(processor)
    return model.double()


def resized(images, size):
    return F.interpolate(images, size=size, mode="bilinear", antialias=True)


def divergence(logits, taught, temperature):
    log_q, log_p = (F.log_softmax(x / temperature, 1) for x in (logits, taught))
    return temperature**2 * F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def bernoulli_divergence(logits, taught):
    p, q = (torch.distributions.Bernoulli(logits=x) for x in (taught, logits))
    return torch.distributions.kl_divergence(p, q).sum(1).mean()


CASES = {
    "soft": (
        {"objective.temperature": 3.0, "objective.label_weight": 0.25},
        lambda s, t, y: 0.75 * divergence(s, t, 3) + 0.25 * F.cross_entropy(s, y),
    ),
    "hard": (
        {"objective.target": "hard", "objective.label_weight": 0.5, "objective.label_smoothing": 0.1},
        lambda s, t, y: (F.cross_entropy(s, t.argmax(1)) + F.cross_entropy(s, y, label_smoothing=0.1)) / 2,
    ),
    "function_matching": ({"augment.mixup": 1.0}, lambda s, t, y: divergence(s, t, 1)),
    "sigmoid": ({"objective.loss": "sigmoid"}, lambda s, t, y: bernoulli_divergence(s, t)),
    "features": ({"objective.target": "features"}, lambda s, t, y: 1 - F.cosine_similarity(s, t).mean()),
}


def loss_and_gradients(learner):
    state = learners.random_state(learner)
    loss, _, gradients = jax.jit(learner.step.gradients)(state, learners.random_batch(learner))
    return float(loss), gradients


@pytest.mark.parametrize(("case", "size"), [*((case, 12) for case in CASES), ("soft", 4), ("soft", 8)])
def test_the_loss_and_its_gradient(tmp_path, case, size):
    (keys, formula), is_features = CASES[case], case == "features"
    problem = {"problem_type": "multi_label_classification"} if case == "sigmoid" else {}
    teacher = save_teacher(tmp_path, size, **problem)
    learner = learners.learner({"objective.name": "distill", "objective.teacher": str(tmp_path), **keys})
    loss, gradients = loss_and_gradients(learner)

    batch, p = learners.random_batch(learner), tensors(learners.random_state(learner).params)
    assert batch["views"][0].shape[1] == max(size, 8)
    images = torch.tensor(np.array(batch["views"][0]) / 255).permute(0, 3, 1, 2)
    if case == "function_matching":
        examples = learner.objective.prepare(batch, jax.random.fold_in(jax.random.key(0), 0))
        share = float(learner.objective.images_and_targets(examples)[1].max(axis=1).min())
        assert 0.5 <= share < 1
        images = share * images + (1 - share) * images.roll(1, 0)
    theirs = (resized(images, size) - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    taught = teacher.vit(theirs).last_hidden_state[:, 0] if is_features else teacher(theirs).logits
    pixels = 255 * resized(images, 8).permute(0, 2, 3, 1).numpy()
    outputs = linear(
        encode(embed(pixels, p["backbone"]), p["backbone"])[:, 0], p["projector" if is_features else "head"]
    )
    expected = formula(outputs, taught.detach(), torch.tensor(np.array(batch["label"])).long())
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(gradients, {name: leaf.grad.numpy() for name, leaf in flatten(p).items()}, 2e-4)


@pytest.mark.parametrize(("weight", "silent"), [(1.0, slice(16, 32)), (1e-9, slice(0, 16))])
def test_deits_class_token_learns_the_labels_and_its_other_token_the_teacher(tmp_path, weight, silent):
    save_teacher(tmp_path)
    keys = {"objective.name": "distill", "objective.teacher": str(tmp_path), "objective.label_weight": weight}
    keys |= {"model.distillation_token": True, "model.pool": "token_and_distillation"}
    kernel = np.abs(loss_and_gradients(learners.learner(keys))[1]["head/kernel"])
    assert kernel[silent].max() < 1e-6 < 1e-2 < kernel.max()


@pytest.mark.parametrize(
    "keys",
    [
        {"augment.mixup": 1.0, "objective.label_weight": 0.5},
        {
            "objective.target": "features",
            "model.name": "R26x1",
            "model.units": (1,),
            "model.width_factor": 0.5,
        },
    ],
)
def test_the_contract_holds(tmp_path, keys):
    save_teacher(tmp_path, 20)
    report = check_contract({"objective.name": "distill", "objective.teacher": str(tmp_path), **keys})
    assert set(report.values()) == {"passed"}


def distilling(teacher, **keys):
    keys = {f"objective.{name}": value for name, value in keys.items()}
    return runs.tiny(
        {
            "objective.name": "distill",
            "objective.teacher": str(teacher),
            "objective.label_smoothing": 0.0,
            **keys,
        }
    )


def pictures(count=32):
    return list(np.random.default_rng(0).integers(256, size=(count, 8, 8), dtype=np.uint8))


def test_unlabelled_images_take_the_teachers_classes_and_checkpoints_leave_it_out(tmp_path, one_device):
    save_teacher(tmp_path / "teacher", 12)
    config, data = distilling(tmp_path / "teacher"), {"train": pictures()}
    config.checkpoint_every = 3
    vit_jax.train(config, tmp_path / "run", data=data)
    student = vit_jax.load(tmp_path / "run")
    assert student.labels == list("abcde") and student.weights.preprocessing.size == (8, 8)
    assert not checkpoints.read_arrays(tmp_path / "run/checkpoints/6", ["frozen", "objective"])

    shutil.rmtree(tmp_path / "run/checkpoints/6")
    (tmp_path / "run/summary.json").unlink()
    save_teacher(tmp_path / "teacher", 12, seed=1)
    with pytest.raises(UserError, match=r"objective\.teacher: .*teacher"):
        vit_jax.train(config, tmp_path / "run", data=data)
    save_teacher(tmp_path / "teacher", 12)
    vit_jax.train(config, tmp_path / "run", data=data)
    assert_close(vit_jax.load(tmp_path / "run").weights.params, student.weights.params, 0)


def test_the_teachers_classes_are_matched_by_name(tmp_path, one_device):
    teacher = save_teacher(tmp_path / "teacher", labels="edcba")
    teacher.classifier.bias.data[1] = 100.0  # It always says "d".
    teacher.float().save_pretrained(tmp_path / "teacher")
    data = {"train": list(zip(pictures(), "ad" * 16, strict=True))}
    vit_jax.train(distilling(tmp_path / "teacher"), tmp_path / "run", data=data)
    assert vit_jax.load(tmp_path / "run").predict(pictures(1))[0][0]["label"] == "d"
    data = {"train": list(zip(pictures(), "az" * 16, strict=True))}
    with pytest.raises(UserError, match=r"'z'.*objective.target=features"):
        vit_jax.train(distilling(tmp_path / "teacher"), tmp_path / "other", data=data)


def test_what_cannot_work_is_refused(tmp_path, one_device):
    teacher = save_teacher(tmp_path / "multi", problem_type="multi_label_classification")
    teacher.float().vit.save_pretrained(tmp_path / "bare")
    for config, message in [
        (distilling(tmp_path / "multi"), "set objective.loss=sigmoid"),
        (distilling(f"{tmp_path}/bare#normalisation=half"), "is not a classifier"),
        (distilling(tmp_path / "multi", label_weight=0.5), "labels"),
        (distilling(tmp_path / "gone"), "objective.teacher could not be opened: .*gone does not exist"),
        (runs.tiny({"objective.name": "distill"}), "no default for objective.teacher"),
    ]:
        with pytest.raises(UserError, match=message):
            vit_jax.train(config, tmp_path / "run", data={"train": pictures()})


def test_a_flag_turns_a_distillation_config_into_its_baseline():
    config = vit_jax.load_config("distill_quickstart", {"objective.name": "supervised"})
    assert type(experiment.abstract_run(config, jax.devices()[:1]).learner.objective) is Supervised
    for name, target in (("masked_patch", "soft"), ("distill", "pixels")):
        with pytest.raises(UserError, match=f"Unknown objective.target '{target}'"):
            ObjectiveSpec(name=name, target=target)
    with pytest.raises(UserError, match=r"objective\.target=neither has no effect"):
        experiment.check(vit_jax.load_config(config, {"objective.target": "neither"}))


def test_a_plan_needs_no_data_to_count_the_teachers_work(tmp_path):
    save_teacher(tmp_path, 32)
    taught, alone = (
        experiment.abstract_run(config, jax.devices()[:1]).unchanged.flops_per_image
        for config in (distilling(tmp_path, label_weight=0.5), runs.tiny())
    )
    block = 65 * (4 * 12**2 + 2 * 12 * 8) + 2 * 65**2 * 12
    assert taught - alone == pytest.approx(2 * (64 * 48 * 12 + block), rel=0.02)


def test_the_crop_has_the_students_shape_and_a_views_size_is_the_students(tmp_path):
    save_teacher(tmp_path, 8)
    keys = {"objective.name": "distill", "objective.teacher": str(tmp_path), "model.mlp_dim": 26}
    assert learners.learner(keys | {"image_size": (4, 16)}).objective.views[0].size == (8, 32)
    text = (
        learners.learner(keys | {"image_size": 16, "augment.size": 12, "model.depth": 2})
        .step.lower()
        .as_text()
    )
    assert "16x10x26xf32" in text and "16x17x26xf32" not in text


def test_class_weights_do_not_ask_for_labels_that_the_loss_leaves_out(tmp_path, one_device):
    save_teacher(tmp_path / "teacher")
    labelled = distilling(tmp_path / "teacher", class_weights="balanced", label_weight=0.5)
    config = vit_jax.load_config(labelled, {"objective.label_weight": 0})
    summary = vit_jax.train(config, tmp_path / "run", data={"train": pictures()})
    assert "objective.class_weights" in summary["unused_keys"]


def test_a_kept_head_follows_the_teachers_class_names(tmp_path, one_device):
    save_teacher(tmp_path / "teacher")
    student = save_teacher(tmp_path / "student", labels="edcba", seed=1)
    keys = {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher"), "model.name": None}
    keys |= {"init_from": str(tmp_path / "student"), "keep_head": True, "optimizer.learning_rate": 0.0}
    config = vit_jax.load_config({}, keys | {"image_size": 8, "batch_size": 8, "total_steps": 1})
    vit_jax.train(config, tmp_path / "run", data={"train": pictures()})
    bias = vit_jax.load(tmp_path / "run").weights.params["head"]["bias"]
    np.testing.assert_allclose(bias, student.classifier.bias.detach().flip(0))


def test_a_teacher_of_16_bit_images_needs_its_own_range(tmp_path, one_device):
    data = {"train": [(4 * picture.astype(np.uint16), index % 2) for index, picture in enumerate(pictures())]}
    vit_jax.train(runs.tiny({"data.pixel_range": (0, 4095)}), tmp_path / "teacher", data=data)
    config = distilling(tmp_path / "teacher")
    config.data.pixel_range = (0, 1023)
    with pytest.raises(UserError, match=r"Set data.pixel_range=0,4095"):
        vit_jax.train(config, tmp_path / "run", data=data)
    config.data.pixel_range = (0, 4095)
    assert vit_jax.train(config, tmp_path / "run", data=data)["step"] == 6


def test_doctor_opens_the_teacher(tmp_path, capsys):
    assert cli.main(["doctor", "--config=distill_quickstart", f"--config.objective.teacher={tmp_path}/gone"])
    assert f"{tmp_path}/gone" in "".join(capsys.readouterr())
