"""Today's backbones in and out of timm and big_vision's files, with every parameter randomised."""

import json

import numpy as np
import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from tests.trees import assert_close
from tests.weights.examples import (
    assert_agrees,
    assert_reads_back,
    at_size,
    outputs,
    pixels,
    random_weights,
    randomise_torch,
    vit,
    with_head,
)
from vit_jax import UserError, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.weights import statements
from vit_jax.weights.formats import timm_families
from vit_jax.weights.formats.timm import _is_known as is_known

TINY = dict(img_size=12, patch_size=4, embed_dim=16, depth=2, num_heads=2, mlp_ratio=1.5, num_classes=3)
CASES = {
    "dinov2": ("vit_small_patch14_dinov2", dict(num_classes=0)),
    "dinov2_registers": ("vit_small_patch14_reg4_dinov2", {}),
    "dinov2_swiglu": ("vit_giant_patch14_reg4_dinov2", {}),
    "dinov3": ("vit_small_patch16_dinov3", {}),
    "dinov3_swiglu": ("vit_small_plus_patch16_dinov3_qkvb", {}),
    "dinov3_ragged": ("vit_small_patch16_dinov3", dict(img_size=14, dynamic_img_size=False)),
    "dinov3_token": (
        "vit_small_patch16_dinov3_qkvb",
        dict(global_pool="token", img_size=(8, 12), rope_temperature=10, swiglu_mlp=True),
    ),
    "siglip": ("vit_base_patch16_siglip_224", dict(num_classes=0)),
    "siglip2": ("vit_so400m_patch16_siglip_256", dict(img_size=14)),
    "siglip_gap": ("vit_base_patch16_siglip_gap_224", {}),
    "clip": ("vit_base_patch16_clip_224", {}),
    "clip_quickgelu": ("vit_base_patch16_clip_quickgelu_224", {}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "deit3": ("deit3_small_patch16_224", {}),
    "fine_tuned_mae": ("vit_base_patch16_224", dict(global_pool="avg")),
    "placed_registers": ("vit_base_patch16_224", dict(reg_tokens=2, init_values=0.1)),
    "late_norm": ("vit_base_patch16_224", dict(fc_norm=True)),
}
NEED_A_CONFIG = ("dinov3_ragged", "dinov3_token", "siglip2", "clip_quickgelu", "late_norm")


def build(case, **changes):
    name, options = CASES[case]
    return randomise_torch(timm.create_model(name, **{**TINY, **options, **changes}))


def saved(model, folder):
    save_for_hf(model, folder / "theirs", safe_serialization=True)
    return weights.read(folder / "theirs")


def in_timm(ours, folder):
    return timm.create_model(f"local-dir:{weights.export(ours, 'timm', folder / 'ours')}", pretrained=True)


@pytest.mark.parametrize("case", CASES)
def test_in_and_out(case, tmp_path):
    read = saved(model := build(case), tmp_path)
    assert_agrees(read, model)
    assert_agrees(read, exported := in_timm(read, tmp_path))
    assert type(exported) is type(model)
    assert_reads_back(tmp_path / "ours", read)


@pytest.mark.parametrize("case", [case for case in CASES if case not in NEED_A_CONFIG])
def test_a_state_dict_with_no_config(case, tmp_path):
    torch.save((model := build(case)).state_dict(), tmp_path / "last.pt")
    location = f"{tmp_path}/last.pt"
    if suffix := {"clip": "#gelu=erf", "siglip": "#gelu=erf"}.get(case, "#pool=patch_mean" * ("v3" in case)):
        with pytest.raises(UserError, match=suffix):
            weights.read(location, num_heads=2).require("features")
    assert_agrees(read := at_size(weights.read(location + suffix, num_heads=2), (12, 12)), model)
    read.require("features", "head")


@pytest.mark.parametrize("case", ["dinov2_registers", "deit3", "distilled", "clip", "siglip"])
def test_positions_are_interpolated_as_timm_does(case, tmp_path):
    read = saved(model := build(case, img_size=28, dynamic_img_size=True), tmp_path)
    assert_agrees(smaller := at_size(read, (8, 12)), model)
    assert_agrees(smaller, in_timm(smaller, tmp_path))


def test_the_authors_dinov2_file_runs_at_224_px(tmp_path):
    model = build("dinov2_swiglu", img_size=518, patch_size=14, num_classes=0, dynamic_img_size=True)
    names = {"mlp.fc1": "mlp.w12", "mlp.fc2": "mlp.w3", "reg_token": "register_tokens"}
    state = {"mask_token": torch.zeros(1, 16)}
    for name, x in model.state_dict().items():
        state[next((name.replace(old, new) for old, new in names.items() if old in name), name)] = x.clone()
    state["pos_embed"] = torch.cat([torch.randn(1, 1, 16), state["pos_embed"]], dim=1)
    torch.save(state, tmp_path / "dinov2.pth")
    model.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(state, model))
    read = weights.read(tmp_path / "dinov2.pth", num_heads=2)
    assert (read.preprocessing.size, read.spec.position_grid) == ((224, 224), (37, 37))
    assert_agrees(read, model)


@pytest.mark.parametrize(
    ("case", "suffix"), [("distilled", "#pool=token_and_distillation"), ("clip", "#pool=token#gelu=erf")]
)
def test_a_users_head_reads_timms_features(case, suffix, tmp_path):
    model = randomise_torch(
        torch.nn.Sequential(build(case, num_classes=0), torch.nn.Linear(16, 3, bias=False))
    )
    torch.save(model.state_dict(), tmp_path / "mine.pt")
    assert_agrees(read := weights.read(f"{tmp_path}/mine.pt{suffix}", num_heads=2), model)
    assert read.num_classes == 3


def test_clips_projection_is_not_a_classifier(tmp_path):
    model = build("clip", num_classes=8)
    model.head.bias.data.zero_()
    read = saved(model, tmp_path)
    assert (read.spec.projection, read.num_classes) == (8, 0)
    assert_agrees(read, model)
    assert_agrees(read, in_timm(read, tmp_path))
    assert_reads_back(tmp_path / "ours", read)
    tuned = with_head(read)
    assert_agrees(tuned, in_timm(tuned, tmp_path))
    back = weights.read(tmp_path / "ours")
    np.testing.assert_allclose(outputs(back, pixels(back)), outputs(tuned, pixels(back)), atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        dict(distillation_token=True, norm_eps=1e-12),
        dict(distillation_token=True, pool="token_and_distillation", class_position=False),
        dict(position="rotary", key_bias=False, gelu="erf", rotary_rescale=2.0, norm_eps=1e-2),
        dict(pre_norm=True, patch_bias=False, registers=1, norm_eps=1e-2),
        dict(position="sincos_mae", position_grid=(3, 3), position_resize="bicubic", norm_eps=1e-12),
        dict(swiglu=True, pool="patch_mean", final_norm="none"),
        dict(pool="attention", registers=2, class_position=False),
    ],
)
def test_our_own_mixtures(changes, tmp_path):
    ours = random_weights(vit(**changes))
    assert_agrees(ours, in_timm(ours, tmp_path))
    assert_reads_back(tmp_path / "ours", ours)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("timm", dict(layer_scale=True, mlp_dim=32, pool="token_and_mean"), "joined.* Use --format=hf or"),
        ("timm", dict(position="rotary"), "key_bias=True.* Use --format=onnx"),
        ("timm", dict(pool="attention", norm_eps=1e-5), "norm_eps.* Use --format=onnx"),
        ("timm", dict(final_norm="none", norm_eps=1e-12), "final_norm=none with .* Use --format=onnx"),
        ("npz", dict(layer_scale=True), "layer_scale=True.* Use --format=timm or"),
        ("npz", dict(position="rotary"), "rotary"),
        ("npz", dict(pool="patch_mean"), "patch_mean.* Use --format=timm or"),
    ],
)
def test_a_refusal_names_the_formats_that_can(format, changes, message, tmp_path):
    with pytest.raises(UserError, match=f"{format} format cannot express .*{message}"):
        weights.export(random_weights(vit(**changes)), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "naflexvit_base_patch16_siglip"}, "NaFlex"),
        ({"architecture": "eva02_base_patch14_224"}, "is not a plain ViT"),
        ({"model_args": {"pool_include_prefix": True}}, "averages its class token together"),
        ({"model_args": {"rope_type": "mixed"}}, "rope_type"),
    ],
)
def test_what_we_do_not_build_is_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_base_patch16_dinov3"} | config))
    with pytest.raises(UserError, match=message):
        weights.read(tmp_path)


def test_every_name_that_we_read_has_timms_constants():
    names = [name for name in timm.list_models() if timm_families.of_name(name)]
    assert {*timm.list_models(["vit_*_clip_*", "vit_*_siglip_*", "vit_*_dinov[23]*", "deit*"])} < {*names}
    assert "vit_base_patch16_gap_224" in names
    for name in names:
        with torch.device("meta"):
            block = timm.create_model(name, depth=1).blocks[0]
        assert timm_families.attention_heads(name) == block.attn.num_heads, name
        assert timm_families.of_name(name).norm_eps == block.norm1.eps, name
        gelu = {"GELU": "erf", "SiLU": "erf", "GELUTanh": "tanh", "QuickGELU": "quick"}
        assert timm_families.gelu(name) == gelu[type(block.mlp.act).__name__], name


def test_every_normalisation_that_we_take_from_a_name_is_timms():
    names = [
        *timm.list_pretrained(["vit_*", "deit*", "resnet*"]),
        *timm.list_models(pretrained=True, include_tags=False),
    ]
    known = {name: x for name in names if is_known(name) and (x := timm_families.normalisation(name))}
    assert len(known) > 250
    for name, ours in known.items():
        theirs = timm.get_pretrained_cfg(name)
        assert np.allclose(statements.NORMALISATIONS[ours], (theirs.mean, theirs.std)), name


def test_big_visions_siglip(tmp_path, caplog):
    """timm's loader of these files is the reference for the names and the shapes."""
    ours = random_weights(vit(pool="attention"), num_classes=0)
    assert_reads_back(path := weights.export(ours, "npz", tmp_path / "ours.npz"), ours)
    with np.load(path) as file:
        arrays = {f"params/img/{name}": file[name] for name in file if name != weights.notes.KEY}
    assert arrays["params/img/MAPHead_0/MultiHeadDotProductAttention_0/out/kernel"].shape == (2, 8, 16)
    text = {"params/txt/head/kernel": np.ones((16, 16)), "params/t": np.ones(1), "params/b": np.ones(1)}
    np.savez(path := tmp_path / "webli.npz", **arrays, **text)

    model = build("siglip", act_layer="gelu_tanh")
    with torch.no_grad():
        model.load_pretrained(str(path))
    assert_agrees(read := weights.read(path), model)
    assert_close(read.params, ours.params, 0)
    assert read.preprocessing == Preprocessing((12, 12))
    assert "If your model uses them" not in caplog.text
