"""Each export is loaded by the library that it is for, and reads back as it was."""

import dataclasses
import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from tests.weights.examples import (
    LABELS,
    assert_agrees,
    assert_reads_back,
    outputs,
    pixels,
    random_weights,
    resnet,
    vit,
)
from vit_jax import UserError, cli, weights
from vit_jax.data import images
from vit_jax.data.specs import Preprocessing

CROPPED = Preprocessing((12, 12), 3, "short_side", 0.72, "bicubic", (0.4, 0.5, 0.6), (0.2,))
STEM = dict(depth=1, units=(), patch_size=2)


def in_timm(path):
    return timm.create_model(f"local-dir:{path}", pretrained=True)


@pytest.mark.parametrize(
    ("spec", "preprocessing"),
    [
        (vit(dropout=0.1), CROPPED),
        (vit("MoCo-Ti/4", norm_eps=1e-2), Preprocessing((8, 16), channels=1)),
        (resnet("R50x1"), Preprocessing((18, 27))),
        (resnet("ResNet50", groups=32), Preprocessing((18, 27))),
    ],
    ids=["vit", "sincos", "bit", "resnet"],
)
def test_transformers_loads_it(spec, preprocessing, tmp_path):
    ours = random_weights(spec, preprocessing=preprocessing, sigmoid=spec.family == "bit")
    weights.export(ours, "hf", tmp_path)
    model, loading = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading.values())
    assert tuple(model.config.id2label.values()) == LABELS
    assert_agrees(ours, model)
    assert_reads_back(tmp_path, ours)


def test_transformers_loads_an_encoder_with_its_pooler(tmp_path):
    ours = random_weights(vit(pre_logits=8), num_classes=0)
    weights.export(ours, "hf", tmp_path)
    assert_agrees(ours, transformers.AutoModel.from_pretrained(tmp_path), lambda output: output.pooler_output)
    assert_reads_back(tmp_path, ours)


def test_what_transformers_changes_later_wins_over_our_note(tmp_path):
    weights.export(random_weights(vit(), preprocessing=CROPPED), "hf", tmp_path / "first")
    model = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "first", id2label={0: "yes", 1: "no"}, ignore_mismatched_sizes=True
    )
    model.save_pretrained(tmp_path / "second")
    transformers.ViTImageProcessor(size=12, image_mean=[0.1] * 3).save_pretrained(tmp_path / "second")
    back = weights.read(tmp_path / "second")
    assert (back.labels, back.preprocessing.resize) == (("yes", "no"), "squash")
    assert back.preprocessing.mean == pytest.approx((0.1,) * 3)


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        (vit(), (8, 12)),
        (vit(gelu="erf", norm_eps=1e-12, width=22, mlp_dim=15), (12, 12)),
        (vit(pool="mean", final_norm="after_pool", position="sincos_big_vision", norm_eps=1e-2), (12, 12)),
        (vit(pool="mean", final_norm="none", position="none"), (12, 12)),
        (vit("R+Ti/16", **STEM), (16, 24)),
        pytest.param(vit("R26+Ti/32"), (64, 64), marks=pytest.mark.slow),
        pytest.param(
            resnet("R50x1", units=(3, 4, 6, 3), width_factor=1, groups=32), (64, 64), marks=pytest.mark.slow
        ),
        pytest.param(
            resnet("ResNet50", units=(1, 1, 2, 1), width_factor=1, groups=32),
            (40, 40),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["vit", "small_epsilon", "pooled", "bare", "root_hybrid", "hybrid", "bit", "resnet"],
)
def test_timm_loads_it(spec, size, tmp_path):
    ours = random_weights(spec, size, sigmoid=True)
    model = in_timm(weights.export(ours, "timm", tmp_path))
    assert tuple(model.pretrained_cfg["label_names"]) == LABELS
    assert_agrees(ours, model)
    assert_reads_back(tmp_path, ours)


def shrunk(ours, factor, chosen):
    flat = weights.layout.flatten(ours.params)
    flat = {name: x * factor if any(part in name for part in chosen) else x for name, x in flat.items()}
    return dataclasses.replace(ours, params=weights.layout.unflatten(flat))


def test_timm_agrees_where_the_epsilons_matter(tmp_path):
    ours = random_weights(vit("R+Ti/16", **STEM, norm_eps=1e-12), (16, 24))
    ours = shrunk(ours, 1e-3, ("root_conv", "patch_embedding", "class_token", "position", "/out/"))
    assert_agrees(ours, in_timm(weights.export(ours, "timm", tmp_path)))
    naive = dataclasses.replace(ours, spec=ours.spec.replace(norm_eps=1e-6))
    assert np.abs(outputs(naive, pixels(ours)) - outputs(ours, pixels(ours))).max() > 1e-2


def test_a_factored_table_is_spelt_out(tmp_path):
    ours = random_weights(vit(position="learned_2d"), (8, 12))
    assert_agrees(ours, in_timm(weights.export(ours, "timm", tmp_path)))
    assert weights.read(tmp_path).spec.position == "learned"


@pytest.mark.parametrize("preprocessing", [Preprocessing((12, 12)), CROPPED], ids=["squash", "crop"])
def test_their_image_processors_make_our_pixels(preprocessing, tmp_path):
    ours = random_weights(vit(), preprocessing=preprocessing)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 61, 3), np.uint8))
    expected = images.prepare(picture, preprocessing)
    processor = transformers.AutoImageProcessor.from_pretrained(weights.export(ours, "hf", tmp_path / "hf"))
    data_config = timm.data.resolve_model_data_config(
        in_timm(weights.export(ours, "timm", tmp_path / "timm"))
    )
    for made in (
        processor(picture, return_tensors="pt").pixel_values[0],
        timm.data.create_transform(**data_config)(picture),
    ):
        levels = 255 * (made.permute(1, 2, 0).numpy() * preprocessing.std + preprocessing.mean)
        np.testing.assert_allclose(levels, expected, atol=2.01)


@pytest.mark.parametrize("spec", [vit(pre_logits=0), vit("R+Ti/16", **STEM)], ids=["vit", "hybrid"])
def test_timm_loads_our_npz_as_googles(spec, tmp_path):
    ours = random_weights(spec, (16, 16))
    path = weights.export(ours, "npz", tmp_path / "model.npz")
    model = timm.create_model(
        "vit_tiny_r_s16_p8_224" if spec.hybrid else "vit_tiny_patch16_224",
        **dict(img_size=16, patch_size=spec.patch_size, embed_dim=16, depth=spec.depth, num_heads=2),
        **dict(mlp_ratio=1.5, num_classes=3, act_layer="gelu_tanh"),
    )
    with torch.no_grad():
        model.load_pretrained(str(path))
    assert_agrees(ours, model)
    assert_reads_back(path, ours)


@pytest.mark.parametrize(
    ("format", "spec", "reason"),
    [
        *((format, vit("Axial-Ti/4"), "axial") for format in ("hf", "timm", "npz")),
        ("hf", vit(position="relative"), "relative"),
        ("npz", vit(position_at="each_layer_shared"), "every layer"),
        ("timm", vit(mlp_norm="batch"), "BatchNorm"),
        ("hf", vit(pool="mean"), "no class token"),
        ("hf", vit(pre_logits=8), "pre-logits"),
        ("hf", vit("R+Ti/16", **STEM), "hybrid"),
        ("hf", resnet("R50x1", units=(1,), zero_pad_pool=False), "zero_pad_pool"),
        ("timm", vit(pre_logits=8), "pre-logits"),
        ("timm", resnet("R50x1", units=(1,)), "BiT other than"),
        ("npz", vit(pool="mean", final_norm="after_pool"), "final_norm"),
        ("npz", resnet("ResNet50", units=(1,)), "BatchNorm ResNet"),
    ],
)
def test_a_model_that_the_format_cannot_express_is_refused(format, spec, reason, tmp_path):
    with pytest.raises(UserError, match=f"{format} format cannot express .*{reason}"):
        weights.export(random_weights(spec), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_nothing_else_is_overwritten(tmp_path):
    ours = random_weights(vit())
    (tmp_path / "config.json").write_text('{"seed": 0}')
    with pytest.raises(UserError, match="would be overwritten"):
        weights.export(ours, "hf", tmp_path)
    with pytest.raises(UserError, match="is a folder"):
        weights.export(ours, "npz", tmp_path)
    with pytest.raises(UserError, match="Cannot write"):
        weights.export(ours, "npz", tmp_path / "config.json" / "model.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"seed": 0}']
    for _ in range(2):
        folder = weights.export(ours, "hf", tmp_path / "out")
    with pytest.raises(UserError, match="read from"):
        weights.export(weights.read(folder), "timm", folder)


def test_the_command(tmp_path, capsys):
    ours = random_weights(vit())
    source, out = weights.export(ours, "npz", tmp_path / "in.npz"), tmp_path / "new" / "folder"
    assert cli.main(["export", f"--weights={source}", "--format=hf", f"--out={out}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"format": "hf", "path": str(out)}
    assert_reads_back(out, ours)
    assert cli.main(["export", f"--weights={source}", "--format=onxx", f"--out={out}"]) == 2
    assert "Did you mean 'onnx'" in capsys.readouterr().err
