"""Files written by the real timm, transformers and PyTorch give those libraries' outputs."""

import argparse
import functools
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from timm.layers import HybridEmbed, StdConv2d, StdConv2dSame
from timm.models import ResNetV2, VisionTransformer
from timm.models._hub import save_for_hf

from tests.trees import assert_close
from tests.weights.examples import assert_agrees, randomise_torch
from vit_jax import UserError, weights
from vit_jax.data.specs import Preprocessing

HF_VIT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, patch_size=4)
HF_RESNET = dict(embedding_size=8, hidden_sizes=[32, 64], depths=[1, 2], num_labels=3)
TIMM_VIT = dict(img_size=12, patch_size=4, embed_dim=16, depth=2, num_heads=2, mlp_ratio=1.5, num_classes=3)


def saved(module, path):
    safetensors.torch.save_file(randomise_torch(module).state_dict(), path)
    return path


def at_size(read, size):
    return weights.Weights(read.spec, read.params, Preprocessing(size), read.batch_stats)


@pytest.mark.parametrize(
    "options",
    [
        dict(image_size=12),
        dict(image_size=[8, 16], qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=1e-2),
    ],
)
def test_hugging_face_vit(options, tmp_path):
    config = transformers.ViTConfig(**HF_VIT, **options, id2label={0: "ant", 1: "bee", 2: "cow"})
    model = randomise_torch(transformers.ViTForImageClassification(config))
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    read = weights.read(tmp_path)
    assert read.labels == ("ant", "bee", "cow")
    assert_agrees(read, model)


def test_a_classifiers_leftover_pooler_is_not_used(tmp_path):
    model = randomise_torch(
        transformers.ViTForImageClassification(transformers.ViTConfig(**HF_VIT, image_size=12))
    )
    model.save_pretrained(tmp_path)
    pooler = {"vit.pooler.dense.weight": torch.randn(16, 16), "vit.pooler.dense.bias": torch.randn(16)}
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | pooler, file)
    assert_agrees(weights.read(tmp_path), model)


def test_hugging_face_pooler_is_pre_logits_and_cannot_predict(tmp_path):
    model = randomise_torch(transformers.ViTModel(transformers.ViTConfig(**HF_VIT, image_size=12)))
    model.save_pretrained(tmp_path)
    read = weights.read(tmp_path / "model.safetensors")
    assert_agrees(read, model, lambda output: output.pooler_output)
    with pytest.raises(UserError, match="no classification head"):
        weights.require_head(read)
    with pytest.raises(UserError, match="has 2 attention heads, not 4"):
        weights.read(tmp_path, num_heads=4)


@pytest.mark.parametrize("family", ["Bit", "ResNet"])
def test_hugging_face_resnets(family, tmp_path):
    config = getattr(transformers, f"{family}Config")(**HF_RESNET, num_groups=4)
    model = randomise_torch(getattr(transformers, f"{family}ForImageClassification")(config))
    model.save_pretrained(tmp_path)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": 21, "image_mean": [0.1, 0.2, 0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    read = weights.read(tmp_path)
    framing = (21, 21), 3, "short_side", 0.875, "bicubic"
    assert read.preprocessing == Preprocessing(*framing, (0.1, 0.2, 0.3), crop_rounding="down")
    assert read.labels is None
    assert_agrees(read, model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(class_token=False, global_pool="avg", act_layer="gelu_tanh"),
        dict(class_token=False, global_pool="avg", fc_norm=False, pos_embed="none"),
        dict(no_embed_class=True, qkv_bias=False, img_size=(8, 12)),
    ],
)
def test_timm_folder(options, tmp_path):
    arguments = {**TIMM_VIT, **options}
    model = randomise_torch(timm.create_model("deit_tiny_patch16_224", **arguments))
    labels = {
        "label_names": ["n1", "n2", "n3"],
        "label_descriptions": {"n1": "ant", "n2": "bee", "n3": "cow"},
    }
    save_for_hf(model, tmp_path, labels, model_args=arguments, safe_serialization=True)
    read = weights.read(tmp_path)
    assert read.labels == ("ant", "bee", "cow")
    assert (read.preprocessing.mean, read.preprocessing.interpolation) == ((0.485, 0.456, 0.406), "bicubic")
    assert_agrees(read, model)


def test_timm_hybrid(tmp_path):
    conv = functools.partial(StdConv2dSame, eps=1e-8)
    stem = ResNetV2((1, 2), num_classes=0, global_pool="", preact=False, stem_type="same", conv_layer=conv)
    embed = functools.partial(HybridEmbed, backbone=stem)
    model = VisionTransformer(**{**TIMM_VIT, "img_size": 24, "patch_size": 1}, embed_layer=embed)
    read = weights.read(saved(model, tmp_path / "hybrid.safetensors"), num_heads=2)
    assert (read.spec.units, read.preprocessing.size) == ((1, 2), (24, 24))
    assert_agrees(read, model)


def test_timm_bit(tmp_path):
    model = ResNetV2(
        (1, 2), num_classes=3, stem_type="fixed", conv_layer=functools.partial(StdConv2d, eps=1e-8)
    )
    assert_agrees(at_size(weights.read(saved(model, tmp_path / "bit.safetensors")), (18, 27)), model)


def test_a_bare_file_asks_for_the_head_count(tmp_path):
    path = saved(VisionTransformer(**TIMM_VIT), tmp_path / "vit.safetensors")
    with pytest.raises(UserError, match="--num_heads"):
        weights.read(path)
    with pytest.raises(UserError, match="3 attention heads do not divide"):
        weights.read(path, num_heads=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(scale_mlp_norm=True), "mlp.norm"),
        (dict(mlp_layer=timm.layers.GluMlp), "fc2.weight' has shape"),
        (dict(global_pool="map"), "cls_token"),
    ],
)
def test_variants_that_we_do_not_build_are_refused(options, message, tmp_path):
    path = saved(VisionTransformer(**TIMM_VIT, **options), tmp_path / "vit.safetensors")
    with pytest.raises(UserError, match=message):
        weights.read(path, num_heads=2)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_files_equal_safetensors(zipped, dtype, tmp_path):
    state = randomise_torch(VisionTransformer(**TIMM_VIT)).to(dtype).state_dict()
    safetensors.torch.save_file(state, tmp_path / "vit.safetensors")
    # A view into a larger storage, with an offset and strides.
    state["head.weight"] = torch.cat([state["head.weight"].T] * 2, dim=1)[:, 3:].T
    checkpoint = {"model": state, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "epoch": 3}
    torch.save(checkpoint, tmp_path / "vit.pth", _use_new_zipfile_serialization=zipped)
    pickled, plain = (weights.read(tmp_path / name, num_heads=2) for name in ("vit.pth", "vit.safetensors"))
    assert_close(pickled.params, plain.params, 0)
    np.testing.assert_array_equal(pickled.params["head"]["kernel"], state["head.weight"].float().T)


def moco_checkpoint(encoder, projector_name, arch, path):
    state = {f"module.base_encoder.{name}": x for name, x in encoder.state_dict().items()}
    state |= {f"module.momentum_encoder.{name}": x + 1 for name, x in encoder.state_dict().items()}
    projector = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4))
    for name, x in projector.state_dict().items():
        state |= {f"module.base_encoder.{projector_name}.{name}": x, f"module.predictor.{name}": x}
    optimizer = torch.optim.AdamW(encoder.parameters()).state_dict()
    torch.save({"epoch": 300, "arch": arch, "state_dict": state, "optimizer": optimizer, "scaler": {}}, path)
    return path


def test_moco_vit(tmp_path):
    model = randomise_torch(
        VisionTransformer(**{**TIMM_VIT, "embed_dim": 24, "num_heads": 12, "num_classes": 0})
    )
    frequencies = 1e4 ** -(torch.arange(6) / 6)
    for row, column in np.ndindex(3, 3):
        waves = [wave(index * frequencies) for index in (row, column) for wave in (torch.sin, torch.cos)]
        model.pos_embed.data[0, 1 + 3 * row + column] = torch.cat(waves)
    model.pos_embed.data[0, 0] = 0
    read = weights.read(moco_checkpoint(model, "head", "vit_small", tmp_path / "moco.pth.tar"))
    assert (read.spec.position, read.spec.num_heads, read.num_classes) == ("sincos", 12, 0)
    assert read.preprocessing.mean == (0.485, 0.456, 0.406)
    assert_agrees(read, model)

    model.pos_embed.data[0, 5, 3] += 1e-3
    read = weights.read(moco_checkpoint(model, "head", "vit_small", tmp_path / "moco.pth.tar"))
    assert read.spec.position == "learned"


@pytest.mark.slow
def test_moco_resnet_50(tmp_path):
    units = (3, 4, 6, 3)
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, units)
    model.fc = torch.nn.Identity()
    randomise_torch(model)
    for name, parameter in model.named_parameters():
        if name.endswith(
            "bn3.weight"
        ):  # Keeps the features near 1, so that 1e-4 means the same at any depth.
            parameter.data *= 0.3
    read = weights.read(moco_checkpoint(model, "fc", "resnet50", tmp_path / "moco.pth.tar"))
    assert read.spec.units == units
    assert_agrees(at_size(read, (40, 35)), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnetv2_50x1_bit", {}),
        ("vit_base_r50_s16_224", {"img_size": 64, "depth": 1}),
        ("vit_small_r26_s32_224", {"img_size": 64, "depth": 1}),
        ("vit_tiny_r_s16_p8_224", {"img_size": 64}),
    ],
)
def test_timms_own_architectures_in_and_out(name, options, tmp_path):
    model = randomise_torch(timm.create_model(name, num_classes=3, **options))
    save_for_hf(model, tmp_path / "theirs", model_args=options, safe_serialization=True)
    read = at_size(weights.read(tmp_path / "theirs"), (64, 64))
    assert_agrees(read, model)
    exported = weights.export(read, "timm", tmp_path / "ours")
    assert_agrees(read, timm.create_model(f"local-dir:{exported}", pretrained=True))
