"""Adapters that peft saved give peft's outputs."""

import copy
import json
import re

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from timm.models._hub import save_for_hf

from tests.weights.examples import assert_agrees, randomise_torch
from tests.weights.test_hf_backbones import TINY, Output, build
from vit_jax import UserError, weights

ATTENTION = ["q_proj", "v_proj"]
LABELS = {0: "ant", 1: "bee", 2: "cow"}


def vit(kind="ViTForImageClassification"):
    return randomise_torch(getattr(transformers, kind)(transformers.ViTConfig(**TINY, id2label=LABELS)))


def adapted(model, folder, base=None, **settings):
    """Saves `base`, or else the model, and an adapter with random values that names it."""
    (base or model).save_pretrained(folder / "base")
    transformers.ViTImageProcessor(size=12, image_mean=0.25).save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    wrapped = trained(model, **settings)
    wrapped.save_pretrained(folder / "adapter")
    return wrapped


def trained(model, **settings):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ATTENTION, **settings}))
    torch.manual_seed(0)
    for parameter in wrapped.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return wrapped.eval()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(use_rslora=True, r=4, lora_alpha=3),
        dict(rank_pattern={"v_proj": 5}, alpha_pattern={r"1\.attention\.q_proj": 20, "proj": 1}),
        dict(use_dora=True, target_modules=["projection", "o_proj", "fc1"]),
        dict(lora_bias=True, target_modules=["k_proj", "v_proj", "fc2", "classifier"]),
        dict(bias="all", modules_to_save=["classifier", "layernorm_after"]),
        dict(layers_to_transform=[1], layers_pattern="layers", init_lora_weights="gaussian"),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_what_peft_writes(settings, tmp_path):
    model = adapted(vit(), tmp_path, **settings)
    assert_agrees(read := weights.read(tmp_path / "adapter"), model)
    assert read.preprocessing.mean == (0.25,) and not read.doubts
    assert read.labels == (None if "modules_to_save" in settings else tuple(LABELS.values()))


def test_the_names_of_older_transformers(tmp_path):
    model = adapted(vit(), tmp_path, target_modules=["q_proj", "o_proj", "fc1", "fc2"], bias="lora_only")
    older = {"vit.layers": "vit.encoder.layer", "q_proj": "attention.query", "o_proj": "output.dense"}
    older |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    state = safetensors.torch.load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    torch.save(
        {re.sub("|".join(older), lambda match: older[match[0]], name): x for name, x in state.items()},
        path.with_suffix(".bin"),
    )
    path.unlink()
    assert_agrees(weights.read(path.with_suffix(".bin")), model)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("Dinov2Model-swiglu", dict(target_modules=["up_proj", "down_proj"], use_dora=True, bias="all")),
        ("DINOv3ViTModel", dict(target_modules="all-linear")),
        ("CLIPModel", dict(target_modules=[*ATTENTION, "visual_projection"])),
        ("SiglipVisionModel", {}),
    ],
)
def test_other_backbones(case, settings, tmp_path):
    model = adapted(build(case), tmp_path, **settings)
    assert_agrees(weights.read(tmp_path / "adapter"), Output(model.base_model.model))


@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_a_classifier_on_a_base_that_has_no_head(family, tmp_path):
    base = vit("ViTModel") if family == "ViT" else build("Dinov2Model")
    base.save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", id2label=LABELS)
    model = adapted(model, tmp_path, base, modules_to_save=["classifier"])
    assert_agrees(read := weights.read(tmp_path / "adapter"), model)
    assert not read.doubts
    model.config.save_pretrained(tmp_path / "adapter")
    transformers.ViTImageProcessor(size=12, image_mean=0.75).save_pretrained(tmp_path / "adapter")
    read = weights.read(tmp_path / "adapter")
    assert (read.labels, read.preprocessing.mean) == (tuple(LABELS.values()), (0.75,))


def test_an_adapter_beside_its_base(tmp_path):
    model = adapted(base := vit(), tmp_path, copy.deepcopy(base))
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/moved")
    with pytest.raises(UserError, match="#base=WEIGHTS"):
        weights.read(tmp_path / "adapter")
    assert_agrees(weights.read(f"{tmp_path}/adapter#base={tmp_path}/base"), model)

    (tmp_path / "adapter").rename(tmp_path / "base/mine")
    with pytest.raises(UserError, match=r"has mine/adapter_config\.json"):
        weights.read(tmp_path / "base")
    for file in (tmp_path / "base/mine").iterdir():
        file.rename(tmp_path / "base" / file.name)
    assert_agrees(weights.read(tmp_path / "base"), model)
    with model.disable_adapter():
        alone = weights.read(f"{tmp_path}/base#ignore=adapter_config.json,adapter_model.safetensors")
        assert_agrees(alone, model)


def test_an_adapter_of_a_timm_model(tmp_path):
    shape = dict(img_size=12, patch_size=4, embed_dim=16, depth=1, num_heads=2, num_classes=3)
    base = randomise_torch(timm.create_model("vit_tiny_patch16_224", **shape))
    save_for_hf(base, tmp_path / "base", safe_serialization=True)
    (model := trained(base, target_modules=["qkv"], modules_to_save=["head"])).save_pretrained(tmp_path / "a")
    assert_agrees(weights.read(f"{tmp_path}/a#base={tmp_path}/base"), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(peft_type="IA3"), "peft_type='IA3' is not supported"),
        (dict(init_lora_weights="pissa"), "'pissa' changed the base model too"),
        (dict(layer_replication=[[0, 2], [1, 2]]), "has layer_replication"),
        (dict(use_dora=True), "lora_magnitude_vector' is missing"),
        (dict(alpha_pattern={"(": 1}), "not valid"),
    ],
)
def test_what_is_not_read_is_refused_by_name(changes, message, tmp_path):
    adapted(vit(), tmp_path)
    edit(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        weights.read(tmp_path / "adapter")


def test_an_adapter_needs_its_own_base_and_its_settings(tmp_path):
    smaller = transformers.ViTModel(transformers.ViTConfig(**TINY | {"num_hidden_layers": 1}))
    model = adapted(vit(), tmp_path, smaller)
    with pytest.raises(UserError, match=r"adapts vit\.layers\.1\.attention.* no such tensor"):
        weights.read(tmp_path / "adapter")
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    with pytest.raises(UserError, match="merge_and_unload"):
        weights.read(tmp_path / "whole.pt")
