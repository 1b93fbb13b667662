"""What a file states is read. What it leaves open is refused, with a cure that every command takes."""

import argparse
import json
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from timm.models import VisionTransformer

import vit_jax
from tests.runs import tiny_flags
from tests.weights.examples import random_weights, randomise_torch, vit
from vit_jax import UserError, cli, weights

pytestmark = pytest.mark.usefixtures("one_device")
NAMES = sorted(map(str, range(12)))  # As torchvision's ImageFolder numbers these folders.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FROM_WEIGHTS = {
    f"model.{key}": None for key in ("name", "width", "depth", "mlp_dim", "patch_size", "num_heads")
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """model.pth is right on every image of set/, with ImageNet's statistics and the mean of the patches."""
    home, random = tmp_path_factory.mktemp("unstated"), np.random.default_rng(0)
    colours = (random.integers(30, 220, (12, 1, 3)) + np.arange(3)[:, None]).astype(np.uint8)
    for (label, number), name in zip(np.ndindex(12, 3), np.repeat(NAMES, 3), strict=True):
        (home / "set" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), tuple(colours[label, number])).save(home / f"set/{name}/{number}.png")
    backbone = randomise_torch(VisionTransformer(8, 4, num_classes=0, embed_dim=48, depth=1, num_heads=2))
    images = torch.tensor((colours.reshape(36, 3) / 255 - MEAN) / STD).float()[..., None, None]
    with torch.no_grad():
        features = backbone.forward_features(images.expand(-1, -1, 8, 8))[:, 1:].mean(1).double()
    kernel = torch.linalg.pinv(features, rtol=1e-4) @ torch.eye(12).repeat_interleave(3, 0).double()
    assert (features @ kernel).argmax(1).tolist() == np.repeat(range(12), 3).tolist()
    state = {f"backbone.{name}": x for name, x in backbone.state_dict().items()}
    torch.save(state | {"fc.weight": kernel.T.float().contiguous()}, home / "model.pth")
    return home


def run(capsys, *arguments):
    status = cli.main([*map(str, arguments)])
    output = capsys.readouterr()
    return status, output.err if status else output.out


def training(home, out, **keys):
    keys = {"data.source": home / "set", "data.holdout": 0, "data.layout": "accept", **keys}
    return ["train", *tiny_flags(keys, image_size=8, total_steps=1, batch_size=8), f"--workdir={out}"]


COMMANDS = {
    "predict": (lambda w, home, out: ["predict", f"--weights={w}", home / "set/0"], "normalisation pool"),
    "embed": (
        lambda w, home, out: ["embed", f"--weights={w}", f"--out={out}.npz", home / "set/0"],
        "normalisation",
    ),
    "eval": (
        lambda w, home, out: ["eval", f"--weights={w}", f"--data={home}/set"],
        "normalisation pool classes",
    ),
    "export": (
        lambda w, home, out: ["export", f"--weights={w}", "--format=timm", f"--out={out}"],
        "normalisation pool",
    ),
    "inspect": (
        lambda w, home, out: ["inspect", f"--weights={w}", f"--out={out}", home / "set/0/0.png"],
        "normalisation",
    ),
    "filters": (lambda w, home, out: ["inspect", f"--weights={w}", f"--out={out}"], ""),
    "fit": (
        lambda w, home, out: [
            "fit",
            f"--weights={w}",
            f"--data={home}/set",
            f"--workdir={out}",
            "--config.data.holdout=0",
            "--config.data.layout=accept",
        ],
        "normalisation",
    ),
    "init_from": (lambda w, home, out: training(home, out, init_from=w, **FROM_WEIGHTS), "normalisation"),
    "keep_head": (
        lambda w, home, out: training(home, out, init_from=w, keep_head=True, **FROM_WEIGHTS),
        "normalisation pool classes",
    ),
    "teacher": (
        lambda w, home, out: training(home, out, **{"objective.name": "distill", "objective.teacher": w}),
        "normalisation pool classes",
    ),
}
RIGHT = {"normalisation": "imagenet", "pool": "patch_mean", "classes": "sorted"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_asks_for_what_it_depends_on(name, home, tmp_path, capsys):
    (command, needs), asked = COMMANDS[name], []
    location = f"{home}/model.pth#num_heads=2"
    while (result := run(capsys, *command(location, home, tmp_path / "out")))[0]:
        offered = [
            key for key, value in RIGHT.items() if f"#{key}={value} " in result[1].partition("error: ")[2]
        ]
        assert result[0] == 2 and offered and not {*offered} & {*asked}, result[1]
        asked += offered
        location += "".join(f"#{key}={RIGHT[key]}" for key in offered)
    assert sorted(asked) == sorted(needs.split())
    assert name != "eval" or "100.00%" in result[1].partition("\n")[0]


def test_python_is_refused_alike(home):
    model, photo = vit_jax.load(f"{home}/model.pth#pool=patch_mean", num_heads=2), home / "set/10/0.png"
    pixels = (np.asarray(Image.open(photo))[None] / 255 - MEAN) / STD
    assert model.logits(pixels).argmax() == NAMES.index("10")
    for call in (model.predict, model.features):
        with pytest.raises(UserError, match="#normalisation=imagenet"):
            call(photo)
    own = f"#mean={','.join(map(str, MEAN))}#std={','.join(map(str, STD))}#classes={','.join(NAMES)}"
    model = vit_jax.load(f"{home}/model.pth#pool=patch_mean{own}", num_heads=2)
    assert model.predict(photo)[0][0]["label"] == "10"


def test_config_keys_state_the_normalisation_too(home, tmp_path, capsys):
    keys = {"preprocess.mean": ",".join(map(str, MEAN)), "preprocess.std": ",".join(map(str, STD))}
    location = f"{home}/model.pth#num_heads=2#pool=patch_mean#classes=sorted"
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    _, output = run(capsys, "eval", f"--weights={location}", f"--data={home}/set", "--json", *flags)
    assert json.loads(output)["accuracy"] == 1
    assert run(capsys, *training(home, tmp_path, init_from=location, **FROM_WEIGHTS, **keys))[0] == 0
    assert vit_jax.load(tmp_path).weights.preprocessing.mean == MEAN
    assert vit_jax.load(f"{tmp_path}@last#classes={','.join('abcdefghijkl')}").labels[-1] == "l"


INDICES = {name: index for index, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    "entries",
    [
        {"class_to_idx": INDICES, "args": argparse.Namespace(mean=MEAN, std=STD, lr=0.1, classes=12)},
        {"classes": NAMES, "mean": torch.tensor(MEAN), "std": torch.tensor(STD).reshape(3, 1, 1)},
        {"idx_to_class": dict(reversed([*enumerate(NAMES)])), "normalization": {"mean": MEAN, "std": STD}},
        {"hyper_parameters": {"class_names": NAMES, "data": {"image_mean": MEAN, "image_std": STD}}},
        {
            "config": {
                "id2label": {str(i): x for x, i in INDICES.items()},
                "label2id": INDICES,
                "mean": MEAN,
                "std": STD,
            }
        },
    ],
    ids=lambda entries: "-".join(entries),
)
def test_a_checkpoints_entries_are_read(entries, home, tmp_path, capsys):
    torch.save({"state_dict": torch.load(home / "model.pth"), **entries}, path := tmp_path / "last.ckpt")
    location = f"{path}#pool=patch_mean"
    _, output = run(capsys, "eval", f"--weights={location}", "--num_heads=2", f"--data={home}/set", "--json")
    assert json.loads(output)["accuracy"] == 1
    assert weights.read(f"{location}#normalization=none", num_heads=2).preprocessing.std == (1.0,)


@pytest.mark.parametrize(
    ("entry", "labels"), [("idx_to_class", ("1", "2", "0")), ("class_to_idx", ("2", "0", "1"))]
)
def test_an_entrys_name_tells_numbers_from_classes_that_are_numbers(entry, labels, tmp_path):
    model = VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=1, num_heads=2)
    args = argparse.Namespace(val_resize_size=10, val_crop_size=8)  # Those of torchvision's training script.
    torch.save({"model": model.state_dict(), entry: {0: 1, 1: 2, 2: 0}, "args": args}, tmp_path / "a.pth")
    read = weights.read(tmp_path / "a.pth", num_heads=2)
    assert (read.labels, read.preprocessing.crop_fraction) == (labels, 0.8)


def test_a_class_may_have_the_name_of_a_setting_and_one_logit_is_for_the_second(tmp_path):
    model = VisionTransformer(8, 4, num_classes=1, embed_dim=16, depth=1, num_heads=2)
    settings = {"class_to_idx": {"mean": 0, "std": 1}, "num_heads": 2}
    torch.save({"model": model.state_dict(), "config": settings}, tmp_path / "binary.pth")
    read = weights.read(tmp_path / "binary.pth")
    assert read.labels == ("std",) and [doubt.keys for doubt in read.doubts] == [("mean", "std")]


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("#normalise=half", "unknown key normalise. Choose from: normalisation"),
        ("#normalisation=cifar", "takes imagenet or half or clip or none"),
        ("#mean=123,116,103#std=1", "pixels from 0 to 1"),
        ("#mean=0,0#std=1", "2 values"),
        ("#std=nan", "takes one number"),
        ("#num_heads=two", "a whole number"),
        ("#classes=absent.txt", "names no file"),
        ("#classes=" + ",".join(f"class{number}" for number in range(100)), "names 100 classes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_statement(suffix, message, home):
    with pytest.raises(UserError, match=message):
        weights.read(f"{home}/model.pth{suffix}", num_heads=2)


@pytest.fixture
def folder(tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = transformers.ViTConfig(**sizes, patch_size=4, image_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    return tmp_path


def test_a_folder_without_its_processor(folder):
    with pytest.raises(UserError, match="#normalisation=half"):
        weights.read(folder).require("images")
    transformers.ViTImageProcessor(size=8).save_pretrained(folder)
    assert not weights.read(folder).doubts


def test_every_file_of_a_folder_is_accounted_for(folder):
    harmless = ["README.md", "training_args.bin", "optimizer.pt", "rng_state_0.pth", "all_results.json"]
    for name in (
        *harmless,
        "pytorch_model.bin",
        "tokenizer.json",
        "checkpoint-5/adapter_config.json",
        "a.png",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    weights.read(folder)
    for name in ("head.pt", "adapter_model.safetensors", "labels.txt"):
        (folder / name).write_text("cat\ndog\n")
    with pytest.raises(UserError, match=r"adapter_model\.safetensors, head\.pt, labels\.txt") as raised:
        weights.read(folder)
    ignore, classes = re.findall(r"#\S+", str(raised.value))
    assert weights.read(f"{folder}{ignore}").labels is None
    assert weights.read(f"{folder}{ignore}{classes}").labels == ("cat", "dog")
    assert weights.read(f"{folder}{classes}#ignore=head.pt#ignore=adapter_model.safetensors").labels


def test_an_export_opens_among_the_files_of_its_project(tmp_path):
    weights.export(random_weights(vit()), "hf", tmp_path)
    (tmp_path / "photos.csv").write_text("path\n")
    assert not weights.read(tmp_path).doubts
    (tmp_path / "head.pt").write_text("")
    with pytest.raises(UserError, match=r"#ignore=head\.pt"):
        weights.read(tmp_path)
