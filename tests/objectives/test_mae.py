"""MAE against transformers, from a file to a loss, a continued run and a figure."""

import re

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import vit_jax
from tests import learners, runs
from tests.trees import assert_close
from vit_jax import UserError, analysis, experiment, weights
from vit_jax.analysis import inspection
from vit_jax.data.augment import on_device
from vit_jax.models import ViT
from vit_jax.models.positions import sincos_table

SMALL = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, patch_size=4)
DECODER = dict(decoder_hidden_size=32, decoder_num_hidden_layers=2, decoder_intermediate_size=48)
KEYS = {"objective.name": "mae", "objective.decoder_width": 8, "objective.decoder_heads": 2}
KEYS |= {"objective.decoder_depth": 1}


def random_mae(folder, **settings):
    torch.manual_seed(0)
    settings = {"decoder_num_attention_heads": 4, **settings}
    model = transformers.ViTMAEForPreTraining(
        transformers.ViTMAEConfig(image_size=16, **SMALL, **DECODER, **settings)
    )
    for name, parameter in model.named_parameters():
        if "pos" in name:
            table = sincos_table((4, 4), parameter.shape[-1], "sincos_mae").reshape(16, -1)
            parameter.data = torch.tensor(np.pad(table, ((1, 0), (0, 0)))[None])
        else:
            parameter.data = 0.2 * torch.randn_like(parameter) + ("norm" in name and "weight" in name)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size=16).save_pretrained(folder)
    return model.eval()


def losses(location, theirs, count=2):
    """Ours and theirs for one mask, and the gradients of the mask token and the class token."""
    loaded = vit_jax.load(location).weights
    keys = {f"objective.{name}": value for name, value in loaded.pretraining.keys.items()}
    size, statistics = loaded.preprocessing.size, loaded.preprocessing
    config = vit_jax.load_config(
        {},
        {
            "init_from": str(location),
            "model.name": None,
            "image_size": size,
            "batch_size": count,
            "total_steps": 1,
        }
        | {"preprocess.mean": statistics.mean, "preprocess.std": statistics.std, **keys},
    )
    objective = experiment.abstract_run(config, jax.devices()[:1]).learner.objective
    pixels = np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)
    examples = objective.prepare({"views": (pixels,)}, jax.random.key(0))
    params = {"backbone": loaded.params["backbone"], **loaded.pretraining.params}
    loss, gradients = jax.jit(
        jax.value_and_grad(lambda params: objective.loss(params, {"batch_stats": {}}, examples, 0)[0])
    )(params)

    noise = np.ones((count, (size[0] // loaded.spec.patch_size) ** 2), np.float32)
    np.put_along_axis(noise, np.asarray(examples["kept"]), 0, axis=1)
    images = torch.tensor(np.array(on_device.normalise(pixels, statistics))).permute(0, 3, 1, 2)
    expected = theirs(images, noise=torch.tensor(noise)).loss
    expected.backward()
    tokens = theirs.decoder.mask_token, theirs.vit.embeddings.cls_token
    return (
        (float(loss), gradients["decoder"]["mask_token"], gradients["backbone"]["class_token"]),
        (expected.item(), *(token.grad.numpy().ravel() for token in tokens)),
    )


@pytest.mark.parametrize("settings", [{"norm_pix_loss": True}, {"norm_pix_loss": False, "mask_ratio": 0.4}])
def test_the_loss_and_gradients_are_transformers(tmp_path, settings):
    assert_close(*losses(tmp_path, random_mae(tmp_path, **settings)), 1e-4)


@pytest.mark.slow
def test_the_released_model_has_transformers_loss():
    theirs = transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base").eval()
    ours, expected = losses("hf:facebook/vit-mae-base", theirs)
    print(ours[0], expected[0])
    assert ours[0] == pytest.approx(expected[0], abs=1e-4)


def test_the_authors_file_gives_the_same_decoder(tmp_path):
    random_mae(tmp_path, decoder_num_attention_heads=1)
    wanted = vit_jax.load(tmp_path).weights
    weights.export(wanted, "timm", tmp_path / "timm")
    tensors = safetensors.torch.load_file(tmp_path / "timm/model.safetensors")
    theirs = safetensors.torch.load_file(tmp_path / "model.safetensors")
    theirs = {k.removeprefix("decoder."): x for k, x in theirs.items() if k.startswith("decoder.")}
    theirs = {k.replace("decoder_encoder.layer", "decoder_layers"): x for k, x in theirs.items()}
    tensors |= {name: x for name, x in theirs.items() if "decoder_layers" not in name}
    layers = {"norm1": ["layernorm_before"], "norm2": ["layernorm_after"], "mlp.fc1": ["intermediate.dense"]}
    layers |= {"mlp.fc2": ["output.dense"], "attn.proj": ["attention.output.dense"]}
    layers["attn.qkv"] = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    for block in range(2):
        for name, parts in layers.items():
            for leaf in ("weight", "bias"):
                joined = torch.cat([theirs[f"decoder_layers.{block}.{part}.{leaf}"] for part in parts])
                tensors[f"decoder_blocks.{block}.{name}.{leaf}"] = joined
    torch.save({"model": tensors}, tmp_path / "full.pth")
    assert_close(
        vit_jax.load(tmp_path / "full.pth", num_heads=2).weights.pretraining.params,
        wanted.pretraining.params,
        0,
    )


def test_a_decoder_with_other_positions_is_left_out(tmp_path, caplog):
    model = random_mae(tmp_path)
    model.decoder.decoder_pos_embed.data += 1
    model.save_pretrained(tmp_path)
    with caplog.at_level("INFO"):
        assert vit_jax.load(tmp_path).weights.pretraining is None
    assert "not MAE's fixed table" in caplog.text


def test_a_run_goes_on_with_the_decoder_and_hands_it_on(tmp_path, one_device, caplog):
    random_mae(tmp_path / "released")
    released = vit_jax.load(tmp_path / "released").weights.pretraining
    keys = {f"objective.{name}": value for name, value in released.keys.items()}
    keys |= {"model.name": None, "image_size": 16, "batch_size": 8, "total_steps": 1, "data.source": "digits"}
    keys |= {"optimizer.learning_rate": 0.0, "objective.normalise_targets": True}
    with caplog.at_level("INFO"):
        for start, workdir in (("released", "first"), ("first", "second")):
            vit_jax.train(
                vit_jax.load_config({}, keys | {"init_from": str(tmp_path / start)}), tmp_path / workdir
            )
    assert_close(vit_jax.load(tmp_path / "second").weights.pretraining.params, released.params, 0)
    assert caplog.text.count("objective.normalise_targets False -> True") == 1

    caplog.clear()
    keys |= {"init_from": str(tmp_path / "first"), "objective.decoder_depth": 1}
    with caplog.at_level("INFO"):
        vit_jax.train(vit_jax.load_config({}, keys), tmp_path / "smaller")
    assert "new: decoder" in caplog.text and "dropped: decoder" in caplog.text
    assert "objective.decoder_depth 2 -> 1" in caplog.text

    del keys["objective.decoder_depth"]
    config = vit_jax.load_config({}, keys)
    with pytest.raises(vit_jax.UserError, match="would start from random") as raised:
        vit_jax.train(config, tmp_path / "inherited")
    cures = re.findall(r"--config\.(\S+)=(\d+)", str(raised.value))
    for cure, is_new in zip(cures, (False, True), strict=True):
        caplog.clear()
        with caplog.at_level("INFO"):
            vit_jax.train(vit_jax.load_config(config, dict([cure])), tmp_path / str(is_new))
        assert ("new: decoder" in caplog.text) == is_new


def test_inspect_draws_what_transformers_reconstructs(tmp_path):
    theirs = random_mae(tmp_path / "mae")
    loaded = vit_jax.load(tmp_path / "mae").weights
    picture = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    shown, guess, original = inspection.illustrate(loaded, [picture]).values()
    hidden = np.isnan(shown[0, ::4, ::4, 0]).reshape(1, 16)
    assert hidden.sum() == 12
    mean, std = np.float32(loaded.preprocessing.mean), np.float32(loaded.preprocessing.std)
    images = torch.tensor((original - mean) / std).permute(0, 3, 1, 2)
    logits = theirs(images, noise=torch.tensor(hidden).float()).logits.detach()
    expected = np.clip(theirs.unpatchify(logits).permute(0, 2, 3, 1).numpy() * std + mean, 0, 1)
    np.testing.assert_allclose(guess, np.where(np.isnan(shown), expected, original), atol=1e-4)
    files = analysis.inspect(tmp_path / "mae", tmp_path / "figures", [picture])["files"]
    assert str(tmp_path / "figures/reconstructions.png") in files
    analysis.inspect(tmp_path / "mae", tmp_path / "figures", [picture])  # It knows its own files.


def test_a_step_costs_what_the_visible_patches_and_the_decoder_do():
    def macs(tokens, width, depth):
        return depth * (12 * tokens * width**2 + 2 * tokens**2 * width)

    encoder, decoder = macs(50, 768, 12) + 196 * 768**2, macs(197, 512, 8) + 196 * 512 * 768
    counted = experiment.abstract_run(vit_jax.load_config("mae"), jax.devices()[:1]).unchanged.flops_per_image
    assert counted == pytest.approx(6 * (encoder + decoder), rel=0.01)


def test_the_encoder_runs_on_the_visible_patches_alone():
    learner = learners.learner({**KEYS, "image_size": 32, "model.mlp_dim": 26})
    text = learner.step.lower().as_text()
    assert "16x17x26xf32" in text and "16x65x26xf32" not in text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.position": "relative"}, "needs every patch"),
        ({"model.patch_dropout": 0.5}, "already drops patches"),
        ({"image_size": 4}, "two patches or more"),
        ({"augment.mixup": 0.2}, "no labels to mix"),
        ({"objective.decoder_heads": 3}, "divisible"),
        ({"objective.mask_ratio": 0.0}, "must be above 0"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        learners.learner(KEYS | overrides)


def test_the_fine_tuning_recipe_starts_from_a_run(tmp_path, one_device):
    size = {name: value for name, value in runs.TINY.items() if name.startswith("model.")}
    short = {
        **size,
        "model.patch_size": 4,
        "image_size": 8,
        "batch_size": 8,
        "total_steps": 2,
        "data.source": "digits",
    }
    short |= {"data.channels": 3}
    vit_jax.train(vit_jax.load_config("mae:dataset=own", short | KEYS), tmp_path / "mae")
    tuning = vit_jax.load_config("mae_finetune:dataset=own", short | {"init_from": str(tmp_path / "mae")})
    vit_jax.train(tuning, tmp_path / "tuned")
    tuned = vit_jax.load(tmp_path / "tuned").weights
    assert (tuned.num_classes, tuned.spec.pool, tuned.pretraining) == (10, "patch_mean", None)


@pytest.mark.parametrize(("mask_ratio", "is_drawn"), [(0.0, True), (1.0, False)])
def test_inspect_takes_a_model_that_was_saved_with_any_mask_ratio(tmp_path, mask_ratio, is_drawn):
    random_mae(tmp_path / "mae", mask_ratio=mask_ratio)
    result = analysis.inspect(tmp_path / "mae", tmp_path / "figures", [np.zeros((16, 16, 3), np.uint8)])
    assert (tmp_path / "figures/reconstructions.png").exists() == is_drawn
    assert ("mask_ratio" in result["skipped"].get("reconstructions", "")) != is_drawn


class Doubled(ViT):
    def embed(self, images, edit_patches=None, train=False):
        return super().embed(2 * images, edit_patches, train)


class Wrapped(ViT):
    def __call__(self, images, **options):
        return super().__call__(2 * images, **options)


def test_a_users_vit_is_run_through_its_overrides_or_refused():
    def loss(family):
        return learners.loss_and_gradients(learners.learner(KEYS | {"model.family": family}))[0]

    assert abs(loss(f"{__name__}:Doubled") - loss("vit")) > 1e-4
    with pytest.raises(UserError, match="Wrapped cannot encode only some patches"):
        loss(f"{__name__}:Wrapped")
