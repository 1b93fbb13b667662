"""The files of open_clip, of timm's trainer, and of the authors of DINOv2, DINOv3 and MAE."""

import argparse
import json
import re

import numpy as np
import open_clip
import pytest
import timm
import timm.utils
import torch
from open_clip.push_to_hf_hub import save_for_hf
from PIL import Image

import vit_jax
from tests.weights.examples import assert_agrees, at_size, randomise_torch
from vit_jax import UserError, weights
from vit_jax.weights.formats import pixels

TINY = dict(img_size=12, patch_size=4, embed_dim=16, depth=2, num_heads=2, num_classes=0)
TOWER = dict(image_size=12, patch_size=4, width=16, head_width=8, layers=2)
TEXT = dict(context_length=4, vocab_size=8, width=8, heads=1, layers=1)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 19, 3), np.uint8))


def build(name, **changes):
    return randomise_torch(timm.create_model(name, **TINY | changes))


def saved(checkpoint, path, suffix="", **options):
    torch.save(checkpoint, path)
    return weights.read(f"{path}{suffix}", **options)


class Interpolating(torch.nn.Module):
    """A DINOv2 whose table is scaled by a factor, with a tenth of a cell added, as its authors scale it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        model, table = self.model, self.model.pos_embed[:, 1:].unflatten(1, (7, 7)).permute(0, 3, 1, 2)
        if images.shape[2:] != (28, 28):
            factors = [(side // 4 + 0.1) / 7 for side in images.shape[2:]]
            table = torch.nn.functional.interpolate(table, scale_factor=factors, mode="bicubic")
        patches = (model.patch_embed.proj(images) + table).flatten(2).transpose(1, 2)
        token = (model.cls_token + model.pos_embed[:, :1]).expand(len(images), -1, -1)
        return model.norm(model.blocks(torch.cat([token, patches], 1)))[:, 0]


@pytest.mark.parametrize("size", [(28, 28), (12, 12), (28, 16), (40, 36)])
def test_dinov2s_training_checkpoint(size, tmp_path):
    model = build("vit_small_patch14_dinov2", img_size=28, embed_dim=64, num_heads=1, depth=4)
    state = {"backbone.mask_token": torch.zeros(1, 64), "dino_head.mlp.0.weight": torch.ones(8, 64)}
    state |= {"dino_head.last_layer.weight_g": torch.ones(8, 1)}
    for name, x in model.state_dict().items():
        state["backbone." + re.sub(r"blocks\.(\d)", lambda m: f"blocks.{int(m[1]) // 2}.{m[1]}", name)] = x
    read = saved({"teacher": state}, tmp_path / "teacher_checkpoint.pth")
    assert not read.doubts and read.preprocessing.mean == pixels.IMAGENET.mean
    assert_agrees(read := at_size(read, size), Interpolating(model))
    exported = weights.export(read, "timm", tmp_path / "timm")
    assert_agrees(read, timm.create_model(f"local-dir:{exported}", pretrained=True))


def as_dinov3s_authors(model, base=100.0):
    names = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    if hasattr(model.blocks[0].mlp, "fc1_g"):
        names |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    state = {
        re.sub("|".join(names), lambda match: names[match[0]], name): x
        for name, x in model.state_dict().items()
        if not name.endswith(("q_bias", "v_bias"))
    }
    for i, block in enumerate(model.blocks):
        bias = torch.cat([block.attn.q_bias, torch.ones(32), block.attn.v_bias]).detach()
        mask = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
        state |= {f"blocks.{i}.attn.qkv.bias": bias, f"blocks.{i}.attn.qkv.bias_mask": mask}
    periods = (base ** (torch.arange(4) / 4)).bfloat16()
    return state | {"mask_token": torch.zeros(1, 32), "rope_embed.periods": periods}


@pytest.mark.parametrize(("size", "base"), [("small", 100.0), ("small_plus", 30.0)])
def test_dinov3s_released_file(size, base, tmp_path):
    model = build(f"vit_{size}_patch16_dinov3_qkvb", embed_dim=32, global_pool="token", rope_temperature=base)
    state, path = as_dinov3s_authors(model, base), tmp_path / "dinov3.pth"
    theirs = timm.models.eva.checkpoint_filter_fn(dict(state), model)
    assert theirs.keys() == model.state_dict().keys()  # timm knows these names for the authors'.
    read = saved(state, path, "#12x12")
    assert not read.doubts
    assert_agrees(read, model)
    weights.export(read, "hf", tmp_path / "hf")

    satellite = state | {f"local_cls_norm.{leaf}": torch.ones(32) for leaf in ("weight", "bias")}
    with pytest.raises(UserError, match="#normalisation="):
        saved(satellite, path).require("images")
    with pytest.raises(UserError, match="powers of one base"):
        saved(state | {"rope_embed.periods": torch.tensor([1.0, 2, 3, 40])}, path)


def clip(tower=TOWER, **options):
    settings = {"embed_dim": 8, "vision_cfg": tower, "text_cfg": TEXT, **options}
    kind = open_clip.CustomTextCLIP if "timm_model_name" in tower else open_clip.CLIP
    return randomise_torch(kind(**settings)), settings


TRUNK = dict(
    image_size=12, timm_model_kwargs=dict(img_size=12, patch_size=4, embed_dim=16, depth=1, num_heads=2)
)


@pytest.mark.parametrize(
    ("tower", "options"),
    [
        (TOWER, {}),
        (dict(TOWER, ls_init_value=0.1, image_size=(12, 12)), dict(quick_gelu=True)),
        (dict(TOWER, pool_type="avg", no_ln_pre=True, final_ln_after_pool=True), {}),
        (dict(TRUNK, timm_model_name="vit_base_patch16_siglip_224", timm_pool="map", timm_proj="none"), {}),
        (dict(TRUNK, timm_model_name="vit_base_patch16_224", timm_pool="token", timm_proj="linear"), {}),
    ],
    ids=["plain", "quick", "clipa", "siglip", "trunk"],
)
def test_open_clips_folder(tower, options, tmp_path):
    model, settings = clip(tower, **options)
    data = dict(size=12, mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6), interpolation="bilinear")
    open_clip.set_model_preprocess_cfg(model, data)
    save_for_hf(model, None, settings, tmp_path)
    assert_agrees(weights.read(tmp_path / "open_clip_pytorch_model.bin"), model.visual)
    if tower.get("timm_pool") == "token":
        with pytest.raises(UserError, match="#pool=token"):
            saved(model.state_dict(), tmp_path / "bare", num_heads=2).require("features")
    transform = open_clip.image_transform(12, False, data["mean"], data["std"], interpolation="bilinear")
    with torch.no_grad():
        expected = model.encode_image(transform(PHOTO)[None])
    np.testing.assert_allclose(vit_jax.load(tmp_path).features(PHOTO), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(attentional_pool=True), "has attentional_pool"), (dict(pool_type="avg_all"), "'avg_all' is not")],
)
def test_open_clip_models_that_we_do_not_build(changes, message, tmp_path):
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": {"vision_cfg": changes}}))
    with pytest.raises(UserError, match=message):
        weights.read(tmp_path)


@pytest.mark.parametrize("is_whole", [True, False])
def test_open_clips_state_dict_does_not_state_its_gelu(is_whole, tmp_path):
    model, _ = clip(quick_gelu=True)
    state, path = (model if is_whole else model.visual).state_dict(), tmp_path / "clip.pt"
    with pytest.raises(UserError, match="#gelu=quick"):
        saved(state, path, num_heads=2)
    assert_agrees(read := saved(state, path, "#gelu=quick#num_heads=2"), model.visual)
    with pytest.raises(UserError, match="#normalisation=clip"):
        read.require("images")


def test_open_clips_trainer_keeps_its_settings_above_its_checkpoints(tmp_path):
    def read(model, /, **params):
        if params:
            (tmp_path / "params.txt").write_text("".join(f"{key}: {x}\n" for key, x in params.items()))
        state = {f"module.{name}": x for name, x in model.state_dict().items()}
        checkpoint = {"epoch": 1, "name": "run", "state_dict": state, "global_step": 9, "samples_seen": 90}
        assert_agrees(found := saved(checkpoint, tmp_path / "checkpoints/1.pt", num_heads=2), model.visual)
        return found

    (tmp_path / "checkpoints").mkdir()
    usual, quick = clip()[0], clip(quick_gelu=True)[0]
    assert (found := read(usual)).preprocessing.mean == open_clip.OPENAI_DATASET_MEAN and not found.doubts
    found = read(quick, model="ViT-B-32-quickgelu", image_mean=[0.1], image_std=[0.2], pretrained="openai")
    assert found.preprocessing.mean == (0.1,) and not found.doubts
    assert read(usual, model="ViT-L-14", image_mean=None, pretrained="laion2b_s32b_b82k").doubts


def test_maes_linear_probe(tmp_path):
    model = build("vit_tiny_patch16_224", num_classes=3, num_heads=16)
    model.head = torch.nn.Sequential(torch.nn.BatchNorm1d(16, affine=False, eps=1e-6), model.head)
    randomise_torch(model).head[0].running_var[0] = 1e-5  # So that the epsilon matters.
    model.head[1].weight.data[:, 0] *= 0.003
    args = argparse.Namespace(model="vit_large_patch16", global_pool=False, nb_classes=3)
    read = saved(
        {"model": model.state_dict(), "epoch": 89, "scaler": {}, "args": args}, tmp_path / "probe.pth"
    )
    assert_agrees(read, model)
    weights.require_head(read)


def from_timms_saver(model, folder, /, **args):
    optimizer, args = torch.optim.SGD(model.parameters(), 0.1), argparse.Namespace(**args) if args else None
    timm.utils.CheckpointSaver(model, optimizer, args, checkpoint_dir=str(folder)).save_checkpoint(0, 1.0)
    return folder / "model_best.pth.tar"


def test_timms_checkpoint_names_its_architecture_with_a_tag(tmp_path):
    model = build("vit_tiny_patch16_224", embed_dim=24, num_heads=3, num_classes=3)
    unset = dict(mean=None, std=None, crop_pct=None, interpolation="", gp=None, class_map="", model_kwargs={})
    for name, mean in (("vit_tiny_patch16_224.augreg_in21k", 0.5), ("deit_tiny_patch16_224.fb_in1k", 0.485)):
        assert_agrees(read := weights.read(from_timms_saver(model, tmp_path, model=name, **unset)), model)
        assert read.preprocessing.mean[0] == mean and not read.doubts
    assert weights.read(from_timms_saver(model, tmp_path, model="vit_tiny_patch16_224.mine", **unset)).doubts
    assert_agrees(read := weights.read(from_timms_saver(model, tmp_path), num_heads=3), model)
    assert read.doubts


def test_timms_checkpoint_states_its_arguments(tmp_path):
    changes = dict(act_layer="gelu_tanh", fc_norm=False, num_heads=4)
    model = build("vit_tiny_patch16_224", global_pool="avg", num_classes=3, **changes)
    data = dict(mean=[0.7, 0.55, 0.6], std=[0.14, 0.15, 0.17], crop_pct=1.0, interpolation="bilinear")
    path = from_timms_saver(
        model, tmp_path, model="vit_tiny_patch16_224", gp="avg", model_kwargs=changes, **data
    )
    transform = timm.data.create_transform(**timm.data.resolve_data_config({**data, "img_size": 12}))
    with torch.no_grad():
        expected = model(transform(PHOTO)[None]).softmax(1)[0]
    best = vit_jax.load(path).predict(PHOTO)[0]
    assert [x["probability"] for x in best] == pytest.approx(expected[[x["index"] for x in best]], abs=1e-4)
