"""Today's backbones in and out of transformers, with every parameter randomised."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from transformers.models.vit_mae import modeling_vit_mae

from tests.weights.examples import (
    assert_agrees,
    assert_reads_back,
    at_size,
    random_weights,
    randomise_torch,
    vit,
    with_head,
)
from vit_jax import UserError, weights
from vit_jax.data import images
from vit_jax.data.augment import on_device

SHAPE = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=12)
TINY = dict(SHAPE, intermediate_size=24)
DINO = dict(SHAPE, mlp_ratio=2)
TEXT = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, vocab_size=8)
TOWERS = dict(vision_config=TINY, text_config=dict(TEXT, bos_token_id=0, eos_token_id=1, pad_token_id=2))
# A case's name starts with its class. Then come its config's class and settings.
CASES = {
    "Dinov2Model": ("Dinov2", DINO),
    "Dinov2Model-swiglu": ("Dinov2", dict(DINO, mlp_ratio=4, use_swiglu_ffn=True, qkv_bias=False)),
    "Dinov2ForImageClassification": ("Dinov2", DINO),
    "Dinov2WithRegistersModel": ("Dinov2WithRegisters", dict(DINO, use_swiglu_ffn=True)),
    "Dinov2WithRegistersForImageClassification": ("Dinov2WithRegisters", dict(DINO, num_register_tokens=2)),
    "DINOv3ViTModel": ("DINOv3ViT", dict(TINY, num_register_tokens=4)),
    "DINOv3ViTModel-gated": (
        "DINOv3ViT",
        dict(TINY, use_gated_mlp=True, hidden_act="silu", key_bias=True, value_bias=False, mlp_bias=False),
    ),
    "SiglipModel": ("Siglip", TOWERS),
    "SiglipVisionModel": ("SiglipVision", dict(TINY, image_size=14)),
    "SiglipForImageClassification": ("Siglip", TOWERS),
    "CLIPModel": ("CLIP", dict(TOWERS, projection_dim=8)),
    "CLIPVisionModel": ("CLIPVision", TINY),
    "CLIPVisionModelWithProjection": ("CLIPVision", dict(TINY, projection_dim=16, hidden_act="gelu")),
    "CLIPForImageClassification": ("CLIP", TOWERS),
    "DeiTModel": ("DeiT", TINY),
    "DeiTForImageClassification": ("DeiT", dict(TINY, image_size=[8, 12])),
    "DeiTForImageClassificationWithTeacher": ("DeiT", TINY),
    "ViTMAEModel": ("ViTMAE", dict(TINY, mask_ratio=0.0)),
}


def build(case, **changes):
    config, settings = CASES[case]
    config = getattr(transformers, f"{config}Config")(**{**settings, **changes}, num_labels=3)
    return randomise_torch(getattr(transformers, case.partition("-")[0])(config))


class Output(torch.nn.Module):
    """Whatever a class gives for an image: its logits, its embedding or its pooled features."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, pixels):
        output = getattr(self.model, "get_image_features", self.model)(pixels, **self.options)
        name = next((name for name in ("logits", "image_embeds", "pooler_output") if name in output), None)
        return output[name] if name else output.last_hidden_state[:, 0]


def in_transformers(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model


def saved(model, folder, suffix="#normalisation=imagenet"):
    model.save_pretrained(folder / "theirs")
    return weights.read(f"{folder}/theirs{suffix}")


@pytest.mark.parametrize("case", CASES)
def test_in_and_out(case, tmp_path, caplog):
    read = saved(model := build(case), tmp_path)
    assert "Dropped" not in "".join(r.message for r in caplog.records if r.levelno >= logging.WARNING)
    assert_agrees(read, Output(model))

    exported = in_transformers(weights.export(read, "hf", tmp_path / "ours"))
    towers = {"SiglipModel": "SiglipVisionModel", "CLIPModel": "CLIPVisionModelWithProjection"}
    assert type(exported).__name__ == towers.get(case, type(model).__name__)
    assert_agrees(read, Output(exported))
    assert_reads_back(tmp_path / "ours", read)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c not in ("CLIPVisionModelWithProjection", "ViTMAEModel")]
)
def test_a_state_dict_with_no_config(case, tmp_path):
    """Its names are those that transformers holds in memory."""
    model = build(case)
    torch.save({"model": model.state_dict()}, path := tmp_path / "last.pt")
    with pytest.raises(UserError, match="--num_heads"):
        weights.read(path)
    if case.startswith("CLIP"):
        with pytest.raises(UserError, match="#gelu=quick"):
            weights.read(path, num_heads=2)
        path = f"{path}#gelu=quick"
    read = weights.read(
        path, num_heads=2, image_size=(8, 12) if case == "DeiTForImageClassification" else None
    )
    assert_agrees(at_size(read, (12, 12)) if case.startswith("DINOv3") else read, Output(model))


@pytest.mark.parametrize("case", ["Dinov2Model", "Dinov2WithRegistersModel", "DINOv3ViTModel"])
def test_the_processor_decides_the_size(case, tmp_path):
    """The table is for 28 px. Its interpolation, and the crop's rounding, are those of transformers."""
    processor = transformers.BitImageProcessor(size={"shortest_edge": 15}, crop_size=12)
    processor.save_pretrained(tmp_path / "theirs")
    read = saved(model := build(case, image_size=28), tmp_path, "")
    assert read.preprocessing.size == (12, 12)
    assert read.spec.position_grid == (() if case == "DINOv3ViTModel" else (7, 7))
    assert_agrees(read, Output(model))
    assert_agrees(wide := weights.read(f"{tmp_path}/theirs#16x36"), Output(model))

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (15, 23, 3), np.uint8))
    ours = on_device.normalise(images.prepare(photo, read.preprocessing)[None], read.preprocessing)
    expected = processor(photo, return_tensors="pt").pixel_values.permute(0, 2, 3, 1)
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert_agrees(wide, Output(in_transformers(weights.export(wide, "hf", tmp_path / "ours"))))
    assert_reads_back(tmp_path / "ours", wide)


@pytest.mark.parametrize("case", ["SiglipVisionModel", "CLIPVisionModel", "DeiTModel", "ViTMAEModel"])
def test_positions_are_interpolated_as_transformers_does(case, tmp_path):
    read = saved(model := build(case), tmp_path)
    assert_agrees(at_size(read, (8, 20)), Output(model, interpolate_pos_encoding=True))


def test_mae_is_read_without_its_decoder(tmp_path, caplog):
    decoder = dict(decoder_hidden_size=8, decoder_num_hidden_layers=1, decoder_num_attention_heads=2)
    model = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**TINY, **decoder))
    embeddings = randomise_torch(model).vit.embeddings
    rows_first = modeling_vit_mae.build_2d_sinusoidal_position_embedding(3, 3, 16, cls_token=True)
    embeddings.position_embeddings.data = rows_first.roll(8, -1)[None]
    read = saved(model, tmp_path)
    assert (read.spec.position, read.spec.position_grid) == ("sincos_mae", (3, 3))
    assert "If your model uses them" not in caplog.text
    embeddings.config.mask_ratio = 0.0
    assert_agrees(read, Output(model.vit))
    assert_agrees(larger := at_size(read, (20, 20)), Output(model.vit, interpolate_pos_encoding=True))

    exported = in_transformers(weights.export(read, "hf", tmp_path / "ours"))
    assert type(exported).__name__ == "ViTMAEModel"
    assert_agrees(read, Output(exported))
    assert_reads_back(tmp_path / "ours", read)
    tuned = with_head(larger)
    assert_agrees(tuned, in_transformers(weights.export(tuned, "hf", tmp_path / "tuned")))


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("Dinov2Model", {}, "Dinov2ForImageClassification"),
        ("Dinov2WithRegistersModel", dict(pool="patch_mean"), "Dinov2WithRegistersForImageClassification"),
        ("DeiTModel", {}, "DeiTForImageClassification"),
    ],
)
def test_a_new_head_is_exported(case, changes, expected, tmp_path):
    tuned = with_head(saved(build(case), tmp_path), **changes)
    folder = weights.export(tuned, "hf", tmp_path / "ours")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    assert type(model).__name__ == expected
    assert_agrees(tuned, model)
    assert_reads_back(folder, tuned)


def test_a_widened_head_that_transformers_trained_stays_wide(tmp_path):
    folder = weights.export(with_head(saved(build("Dinov2Model"), tmp_path)), "hf", tmp_path / "ours")
    model = in_transformers(folder)
    model.classifier.weight.data += 0.1 * torch.arange(32)
    assert_agrees(read := saved(model, tmp_path / "again"), model)
    assert read.spec.pool == "token_and_mean"


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("DINOv3ViTModel", "a DINOv3 with a head"),
        ("SiglipModel", "SiglipForImageClassification has pool=mean"),
        ("CLIPModel", "CLIPForImageClassification has pool=patch_mean"),
    ],
)
def test_a_head_with_no_class_is_sent_to_timm(case, reason, tmp_path):
    with pytest.raises(UserError, match=f"cannot express .*{reason}.* Use --format=timm or"):
        weights.export(with_head(saved(build(case), tmp_path)), "hf", tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("changes", "size", "reason"),
    [
        (dict(layer_scale=True), (12, 12), "mlp_dim=24"),
        (dict(layer_scale=True, mlp_dim=32), (8, 12), "not square"),
        (dict(registers=2), (12, 12), "layer_scale=False"),
        (dict(swiglu=True), (12, 12), "swiglu=True"),
        (dict(pool="patch_mean", final_norm="after_pool"), (12, 12), "pool=patch_mean"),
    ],
)
def test_mixtures_that_no_class_has_are_refused(changes, size, reason, tmp_path):
    with pytest.raises(UserError, match=f"hf format cannot express .*{reason}.* Use --format=timm"):
        weights.export(random_weights(vit(**changes), size), "hf", tmp_path)


@pytest.mark.parametrize(
    ("case", "suffix"),
    [
        ("Dinov2Model", "#pool=token"),
        ("CLIPVisionModelWithProjection", "#pool=token#gelu=quick"),
        ("SiglipVisionModel", "#pool=attention"),
    ],
)
def test_a_users_head_reads_the_pooled_features(case, suffix, tmp_path):
    backbone = build(case, **({"hidden_act": "quick_gelu"} if case.startswith("CLIP") else {}))
    model = torch.nn.Sequential(Output(backbone), randomise_torch(torch.nn.Linear(16, 3)))
    safetensors.torch.save_model(model, path := tmp_path / "mine.safetensors")
    assert_agrees(weights.read(f"{path}{suffix}", num_heads=2), model)


def test_settings_that_a_released_config_omits(tmp_path):
    """SigLIP's names almost none, and CLIP's first ones were under another key."""
    wide = dict(TINY, hidden_size=24, num_attention_heads=12)
    for case, key in (("SiglipModel", "vision_config"), ("CLIPModel", "vision_config_dict")):
        model = build(case, vision_config=wide)
        model.save_pretrained(folder := tmp_path / case)
        config = {"model_type": model.config.model_type, "vision_config": {}, key: {"patch_size": 4}}
        (folder / "config.json").write_text(json.dumps(config))
        processor = {"size": 12, "crop_size": 12, "image_mean": [0.25] * 3}
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
        assert_agrees(read := weights.read(folder), Output(model))
        assert read.preprocessing.mean == pytest.approx((0.25,) * 3)


def test_what_we_do_not_build_is_refused(tmp_path):
    naflex = transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TINY, num_patches=9))
    torch.save(naflex.state_dict(), tmp_path / "naflex.pt")
    for read in (lambda: saved(naflex, tmp_path), lambda: weights.read(tmp_path / "naflex.pt", num_heads=2)):
        with pytest.raises(UserError, match=r"NaFlex.* fixed resolution"):
            read()
    with pytest.raises(UserError, match="hidden_act='gelu' is not supported"):
        saved(build("DINOv3ViTModel-gated", hidden_act="gelu"), tmp_path)


def test_deit_iii_becomes_a_dinov2(tmp_path):
    spec = vit(layer_scale=True, class_position=False, mlp_dim=32, position_resize="bicubic_antialias")
    ours = dataclasses.replace(random_weights(spec), sigmoid=True)
    assert_agrees(ours, in_transformers(weights.export(ours, "hf", tmp_path)))
    assert_reads_back(tmp_path, ours)
