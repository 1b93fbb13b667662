"""A model is found wherever a trainer put it, the customary one is taken, and the log names the rest."""

import argparse
import collections
import dataclasses
import datetime
import json
import logging
import pathlib
import re
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from timm.models import VisionTransformer
from timm.models._hub import save_for_hf
from torch import nn

from tests.trees import assert_close
from tests.weights.examples import assert_agrees, random_weights, randomise_torch, vit
from vit_jax import UserError, weights
from vit_jax.data.specs import Preprocessing

TIMM = dict(img_size=12, patch_size=4, embed_dim=16, depth=1, num_heads=2, mlp_ratio=1.5, num_classes=3)
HF = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24, patch_size=4)


@pytest.fixture(autouse=True)
def _notes_too(caplog):
    caplog.set_level(logging.INFO, "vit_jax")


def timm_vit(shift=0.0, **changes):
    """Models with different shifts have different outputs."""
    model = randomise_torch(VisionTransformer(**TIMM | changes))
    model.norm.bias.data += shift
    return model


def torchvision_vit(**changes):
    return randomise_torch(
        torchvision.models.VisionTransformer(12, 4, 1, 2, 16, 24, num_classes=3, **changes)
    )


def hf_vit(kind="ViTForImageClassification", **options):
    config = transformers.ViTConfig(**HF, image_size=12, num_labels=3)
    return randomise_torch(getattr(transformers, kind)(config, **options))


def under(prefix, model):
    return {prefix + name: x.clone() for name, x in model.state_dict().items()}


def stepped_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    sum(x.sum() for x in model.parameters()).backward()
    optimizer.step()
    return optimizer


def warnings(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


@pytest.fixture
def load(tmp_path):
    def save_and_read(checkpoint, suffix="", num_heads=2, **options):
        torch.save(checkpoint, tmp_path / "last.ckpt", **options)
        return weights.read(f"{tmp_path}/last.ckpt{suffix}", num_heads=num_heads)

    return save_and_read


@pytest.mark.parametrize("make", [timm_vit, torchvision_vit, hf_vit])
@pytest.mark.parametrize(
    ("keys", "prefix"),
    [
        (["model_state_dict"], ""),
        (["net"], "_orig_mod.module."),
        (["run", 3, "weights"], "net.model."),
        ([], "backbone_"),
        ([], ""),
    ],
)
def test_any_wrapper_and_prefix(make, keys, prefix, load, caplog):
    model = make()
    checkpoint = under(prefix, model)
    for key in reversed(keys):
        checkpoint = {key: checkpoint}
    checkpoint |= {"epoch": 4, "loss": torch.tensor(0.3), "optimizer": stepped_optimizer(model).state_dict()}
    assert_agrees(load(checkpoint), model)
    assert f"loss, optimizer.* ({3 * len(list(model.parameters()))} tensors)" in caplog.text
    assert "Dropped" not in warnings(caplog)


@pytest.mark.parametrize("zipped", [True, False])
def test_what_lightning_saves_beside_the_weights(zipped, load, monkeypatch):
    home = types.ModuleType("trainer_objects")
    monkeypatch.setitem(sys.modules, home.__name__, home)
    for name, base in {"AttributeDict": dict, "Config": object, "Steps": list}.items():
        setattr(home, name, type(name, (base,), {"__module__": home.__name__}))
    config = home.Config()
    vars(config).update(parent=config, steps=home.Steps([1, 2]), dtype=torch.float16, layer=nn.GELU)
    model = timm_vit()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer := stepped_optimizer(model), [3])
    checkpoint = {
        "state_dict": under("model.", model) | {"criterion.weight": torch.ones(3)},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [schedule.state_dict()],
        "callbacks": {"ModelCheckpoint{'monitor': 'a'}": {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": home.AttributeDict(config=config, root=pathlib.Path("data"), arch="mine"),
        "history": collections.defaultdict(list, began=[datetime.datetime(2020, 1, 1)]),
    }
    assert_agrees(load(checkpoint, _use_new_zipfile_serialization=zipped), model)


def test_prefixes_in_safetensors_and_folders(tmp_path):
    model = randomise_torch(timm.create_model("vit_tiny_patch16_224", **TIMM))
    safetensors.torch.save_file(under("student.net.", model), tmp_path / "bare.safetensors")
    assert_agrees(weights.read(tmp_path / "bare.safetensors", num_heads=2), model)
    save_for_hf(model, tmp_path / "timm", model_args=TIMM, safe_serialization=False)
    torch.save({"net": under("module.", model)}, tmp_path / "timm/pytorch_model.bin")
    assert_agrees(weights.read(tmp_path / "timm"), model)

    model, folder = hf_vit(), tmp_path / "sharded"
    model.config.save_pretrained(folder)
    state = under("_orig_mod.", model)
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(state)}
    for file in set(shards.values()):
        safetensors.torch.save_file({k: x for k, x in state.items() if shards[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_agrees(weights.read(folder), model)


def test_flax_moments_are_not_models(tmp_path, caplog):
    ours = random_weights(vit())
    with np.load(weights.export(ours, "npz", tmp_path / "ours.npz")) as file:
        arrays = {name: file[name] for name in file if name != weights.notes.KEY}
    stored = {f"opt/0/mu/{name}": x + 1 for name, x in arrays.items()}
    np.savez(tmp_path / "run.npz", **stored, **{f"train/net/{name}": x for name, x in arrays.items()})
    assert_close(weights.read(tmp_path / "run.npz").params, ours.params, 0)
    assert f"opt/* ({len(arrays)} tensors)" in caplog.text and not warnings(caplog)


@pytest.mark.parametrize(("live", "average"), [("state_dict", "state_dict_ema"), ("model", "model_ema")])
def test_ema_weights_are_taken_as_timm_takes_them(live, average, load, tmp_path, caplog):
    raw, theirs = timm_vit(), timm_vit(2)
    checkpoint = {live: raw.state_dict(), average: under("module.", timm_vit(1))}
    read = load(checkpoint)
    timm.models.load_checkpoint(theirs, str(tmp_path / "last.ckpt"))
    assert_agrees(read, theirs)
    assert f"Taking '{average}.module', the EMA weights" in warnings(caplog)
    assert f"#{live} " in caplog.text
    assert_agrees(chosen := load(checkpoint, f"#{live}"), raw)
    assert chosen.origin == str(tmp_path / "last.ckpt")
    assert chosen.preprocessing == read.preprocessing == load({live: raw.state_dict()}).preprocessing


def test_other_kinds_of_ema(load):
    raw, average = timm_vit(), timm_vit(1)
    averaged = torch.optim.swa_utils.AveragedModel(average).state_dict()
    assert_agrees(load({"model": raw.state_dict(), "modelEMA": averaged}), average)
    assert_agrees(load(under("online_model.", raw) | under("ema_model.", average)), average)
    assert_agrees(load({"model": raw.state_dict(), "model_ema": None, "schema": averaged}), raw)
    partial = {name: x for name, x in average.state_dict().items() if name != "pos_embed"}
    assert_agrees(load({"model": raw.state_dict(), "ema": partial}), raw)


def test_the_customary_model_of_a_pair(load, caplog):
    first, second = timm_vit(), timm_vit(1)
    dino = {"student": under("module.backbone.", first), "teacher": under("backbone.", second)}
    assert_agrees(load(dino), second)
    assert "Taking 'teacher.backbone', the teacher" in warnings(caplog)
    assert_agrees(load(dino, "#student"), first)
    moco = {"state_dict": under("module.encoder_k.", first) | under("module.encoder_q.", second)}
    assert_agrees(load(moco), second)
    assert_agrees(load(moco, "#encoder_k"), first)
    assert_agrees(load({"teacher": first.state_dict(), "model": second.state_dict()}), second)
    outermost = second.state_dict() | {"earlier": first.state_dict()}
    assert_agrees(load(outermost), second)
    assert_agrees(load(outermost, "#earlier"), first)


def test_with_no_custom_the_user_chooses(load, tmp_path):
    first, second = timm_vit(), timm_vit(1, depth=2)
    for one, other in (("best", "last"), ("student", "teacher")):  # A larger teacher is not an average.
        checkpoint = {one: first.state_dict(), other: second.state_dict()}
        with pytest.raises(UserError, match=f"holds 2 models.* #{one} or #{other}"):
            load(checkpoint)
        assert_agrees(load(checkpoint, f"#{one}"), first)
    with pytest.raises(UserError, match=r"no model under 'teach'\. It has #student or #teacher"):
        load(checkpoint, "#teach")
    with pytest.raises(UserError, match="one key and one size"):
        load(checkpoint, "#student#teacher")
    (tmp_path / "last.ckpt").rename(tmp_path / "run#2.ckpt")
    assert_agrees(weights.read(f"{tmp_path}/run#2.ckpt#student", num_heads=2), first)


def wrapped(**modules):
    return randomise_torch(nn.Sequential(collections.OrderedDict(modules)))


def test_a_users_linear_head_is_taken_once_its_pooling_is_stated(load):
    model = wrapped(backbone=timm_vit(num_classes=0), drop=nn.Dropout(), out=nn.Linear(16, 3, bias=False))
    with pytest.raises(UserError, match=r"layer 'out' reads.* #pool=token .* #pool=patch_mean \([^#]*$"):
        weights.require_head(load(model.state_dict()))
    assert_agrees(weights.without_head(load(model.state_dict())), model.backbone)
    assert_agrees(read := load(model.state_dict(), "#pool=token"), model)
    weights.require_head(read)

    model = wrapped(encoder=timm_vit(num_classes=0), classifier=nn.Linear(16, 3))
    apart = {name: module.state_dict() for name, module in model.named_children()}
    assert_agrees(load(apart, "#pool=token"), model)
    live = {name: x + 1 for name, x in model.state_dict().items()}
    assert_agrees(load({"state_dict": live, "state_dict_ema": model.state_dict()}, "#pool=token"), model)


def test_a_linear_layer_in_the_classifiers_place_has_the_librarys_pooling(load):
    for heads in (nn.Linear(16, 3), nn.Sequential(nn.Dropout(), nn.Linear(16, 3))):
        model = torchvision_vit()
        model.heads = randomise_torch(heads)
        assert_agrees(read := load(model.state_dict()), model)
        weights.require_head(read)


READ_OUTS = {
    "token": lambda output: output.last_hidden_state[:, 0],
    "patch_mean": lambda output: output.last_hidden_state[:, 1:].mean(1),
    "token_and_mean": lambda output: torch.cat([READ_OUTS[x](output) for x in ("token", "patch_mean")], 1),
    "pooler": lambda output: output.pooler_output,
}


@pytest.mark.parametrize("pool", READ_OUTS)
@pytest.mark.parametrize(("body", "layer"), [("body.", "fc."), ("vit.", "classifier.")])
def test_each_pooling_that_a_refusal_offers(pool, body, layer, load):
    """The second names are those of transformers' classifier, which has no pooler."""
    encoder, head = hf_vit("ViTModel"), randomise_torch(nn.Linear(32 if "and" in pool else 16, 3))
    checkpoint = under(body, encoder) | under(layer, head)
    with pytest.raises(UserError, match=f"#pool={pool} "):
        weights.require_head(load(checkpoint))
    assert_agrees(load(checkpoint, f"#pool={pool}"), encoder, lambda output: head(READ_OUTS[pool](output)))
    with pytest.raises(UserError, match=f"#pool=mean does not fit.* #pool={pool} "):
        load(checkpoint, "#pool=mean")


def test_a_users_head_on_a_resnet(load):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    encoder, head = randomise_torch(transformers.ResNetModel(config)), randomise_torch(nn.Linear(32, 3))
    read = load(under("body.", encoder) | under("fc.", head), "#12x12#pool=mean")
    assert_agrees(read, encoder, lambda output: head(output.pooler_output.flatten(1)))


@pytest.mark.parametrize(
    "layers",
    [
        dict(norm=nn.LayerNorm(16), head=nn.Linear(16, 3)),
        dict(head=nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))),
        dict(head=nn.Linear(48, 3)),
        dict(projector=nn.Linear(16, 3)),
    ],
)
def test_layers_that_cannot_be_placed_leave_a_backbone(layers, load):
    model = wrapped(backbone=timm_vit(num_classes=0), **layers)
    read = load(model.state_dict())
    assert_agrees(read, model.backbone)
    with pytest.raises(UserError, match=rf"no classification head, and does not say how .*{min(layers)}"):
        weights.require_head(read)


def cure(raised):
    return re.search(r"#ignore=\S+", str(raised.value))[0]


def test_a_backbones_head_does_not_pass_for_the_models(load):
    model = wrapped(backbone=timm_vit(), head=nn.Linear(3, 2))
    apart = {"model": model.backbone.state_dict(), "critic": model.head.state_dict()}
    for checkpoint, key in ((model.state_dict(), "#backbone"), (apart, "#model")):
        with pytest.raises(UserError, match="and the backbone are joined") as raised:
            weights.require_head(load(checkpoint))
        for suffix in (cure(raised), key):
            assert_agrees(read := load(checkpoint, suffix), model.backbone)
            weights.require_head(read)


@pytest.mark.parametrize("make", [timm_vit, torchvision_vit, hf_vit])
@pytest.mark.parametrize("prefix", ["model.", ""])
def test_a_tensor_that_may_change_the_predictions_stops_the_reading(make, prefix, load):
    model = make()
    checkpoint = under(prefix, model) | {"mean": torch.ones(3), "temperature": torch.tensor(2.0)}
    with pytest.raises(UserError, match="mean, temperature") as raised:
        load(checkpoint)
    assert_agrees(load(checkpoint, cure(raised)), model)


@pytest.mark.parametrize(
    "entry",
    [
        {"temperature": 1.7},
        {"temperature": torch.tensor(1.7)},
        {"calibration": {"scale": torch.ones(3)}},
        {"transform": torchvision.transforms.Normalize(0.1, 0.2)},
        {"classes": np.array(["a", "b", "c"])},
        {"mean": [123.7, 116.3, 103.5]},
        {"args": argparse.Namespace(interpolation="lanczos")},
        {"arch": "vit_base_patch16_rpn_224"},
        {"arch": "vit_base"},
        {"classes": ["a", "b", "c"], "class_to_idx": {"a": 0, "b": 2, "c": 1}},
    ],
    ids=lambda entry: "-".join(entry),
)
def test_an_entry_that_is_not_understood_stops_the_reading(entry, load):
    model = timm_vit(embed_dim=24, num_heads=12)
    checkpoint = {"model": model.state_dict(), "epoch": 3, "best_acc1": 0.5, "threshold": None, **entry}
    with pytest.raises(UserError, match=list(entry)[-1]) as raised:
        load(checkpoint, num_heads=12)
    assert_agrees(load(checkpoint, cure(raised).rstrip("."), num_heads=12), model)


def test_a_head_with_more_than_a_linear_layers_tensors(load):
    model = wrapped(backbone=timm_vit(num_classes=0), fc=nn.Linear(16, 3))
    with pytest.raises(UserError, match=r"#ignore=fc\.scale "):
        load(model.state_dict() | {"fc.scale": torch.tensor(30.0)}, "#pool=token")


def test_a_variants_tensors_are_not_offered_to_be_ignored(load):
    with pytest.raises(UserError, match=r"no place in the model: net\.model\.blocks") as raised:
        load({"net": under("model.", timm_vit(qk_norm=True))})
    assert "#ignore" not in str(raised.value)


@pytest.mark.parametrize("family", ["ViT", "Bit", "ResNet"])
def test_transformers_own_state_dicts(family, load, tmp_path, caplog):
    resnet = dict(embedding_size=32, hidden_sizes=[128], depths=[2])
    options = dict(HF, image_size=12, qkv_bias=False, num_hidden_layers=2) if family == "ViT" else resnet
    config = getattr(transformers, f"{family}Config")(**options, num_labels=3)
    model = randomise_torch(getattr(transformers, f"{family}ForImageClassification")(config))
    assert_agrees(bare := load(model.state_dict(), "#12x12"), model)
    config.save_pretrained(tmp_path / "folder")
    torch.save(model.state_dict(), tmp_path / "folder/pytorch_model.bin")
    read = weights.read(tmp_path / "folder")
    assert_agrees(dataclasses.replace(read, preprocessing=Preprocessing((12, 12))), model)
    assert_close(load(model.base_model.state_dict()).params, {"backbone": bare.params["backbone"]}, 0)
    assert "Dropped" not in warnings(caplog) and "linear layer" not in caplog.text
    assert ("*.num_batches_tracked (8 tensors)" in caplog.text) == (family == "ResNet")


@pytest.mark.parametrize("representation_size", [None, 8])
@pytest.mark.parametrize("old_names", [False, True])
def test_torchvisions_vit(representation_size, old_names, load):
    model = torchvision_vit(representation_size=representation_size)
    state = dict(model.state_dict())
    if old_names:
        state = {
            k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): x for k, x in state.items()
        }
        model.load_state_dict(state)
    read = load(state)
    assert_agrees(read, model)
    preset = torchvision.models.ViT_B_16_Weights.IMAGENET1K_V1.transforms()
    fraction = preset.crop_size[0] / preset.resize_size[0]
    mean, std = tuple(preset.mean), tuple(preset.std)
    assert read.preprocessing == Preprocessing((12, 12), 3, "short_side", fraction, "bilinear", mean, std)
