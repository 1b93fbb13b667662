"""A damaged, foreign or unsafe file is a UserError that names it."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import timm
import torch
import torchvision

from tests.weights.examples import random_weights, vit
from vit_jax import UserError, weights
from vit_jax.weights.files import torch_pickle

TENSOR = "vit.encoder.layer.1.output.dense.weight"


@pytest.fixture
def folder(tmp_path):
    return weights.export(random_weights(vit()), "hf", tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("replacement", "problem"),
    [
        (None, "is missing"),
        (np.ones((24, 16), np.float32), r"has shape \(24, 16\), .* needs \(16, 24\)"),
        (np.full((16, 24), np.nan, np.float32), "holds NaN"),
        (np.ones((16, 24), np.int8), "holds int8"),
    ],
)
def test_a_bad_tensor_is_named(replacement, problem, folder):
    arrays = safetensors.numpy.load((folder / "model.safetensors").read_bytes()) | {TENSOR: replacement}
    safetensors.numpy.save_file(
        {name: x for name, x in arrays.items() if x is not None}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match=f"model.safetensors: tensor '{TENSOR}' {problem}"):
        weights.read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "swin"}, "model_type='swin' is not supported"),
        ({"hidden_act": "relu"}, "hidden_act='relu' is not supported"),
        ({"hidden_size": "big"}, "hidden_size='big' is not a valid value"),
        ({"num_hidden_layers": 1}, r"no place in the model: vit\.encoder\.layer\.1"),
        ({"image_size": 16}, "position_embeddings' has shape"),
        ({"id2label": {"0": "ant"}}, "names 1 classes"),
        ({"architecture": "vit_base_patch16_rpn_224"}, "is not a plain ViT"),
        ({"vit_jax_export": {"version": 2}}, "newer vit-jax"),
    ],
)
def test_a_config_that_does_not_fit(changes, message, folder):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        weights.read(folder)


@pytest.mark.parametrize("kind", ["safetensors", "npz", "zipped.pth", "legacy.pth"])
def test_a_file_cut_anywhere_is_named(kind, folder, tmp_path):
    path = tmp_path / f"weights.{kind}"
    whole = (folder / "model.safetensors").read_bytes()
    if kind == "npz":
        whole = weights.export(weights.read(folder), "npz", path).read_bytes()
    elif kind != "safetensors":
        state = {name: torch.tensor(x) for name, x in safetensors.numpy.load(whole).items()}
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zipped.pth")
        whole = path.read_bytes()
    for length in (0, 3, 20, 500, len(whole) - 1, len(whole) * 2 // 3):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"weights.{kind} is") as raised:
            weights.read(path, num_heads=2)
    assert "truncated" in str(raised.value)
    assert kind == "zipped.pth" or "at tensor '" in str(raised.value)


def test_a_tensor_with_no_bytes_left_is_not_read_from_other_memory(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"weight": torch.ones(4)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-16])
    with pytest.raises(UserError, match="truncated or damaged at tensor 'weight'"):
        torch_pickle.list_legacy(path, str(path)).tensors["weight"].read()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused(zipped, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "moco.pth.tar"
    torch.save({"state_dict": {}, "extra": MakesFolder()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"asks to run \w+\.mkdir"):
        weights.read(path)
    assert not (tmp_path / "ran").exists()


def test_things_that_are_not_weights(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=np.zeros(3))
    np.savez(tmp_path / "objects.npz", params=np.array({}))
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1")
    for location, message in {
        tmp_path / "data.npz": "it holds x_train",
        tmp_path / "objects.npz": "Python objects at tensor 'params'",
        tmp_path / "pointer.bin": "git lfs pull",
        tmp_path: "no config.json",
        tmp_path / "absent.npz": "does not exist",
        "google/vit-base-patch16-224": "write hf:google/vit-base-patch16-224",
        "hf:not a name": "write hf:OWNER/NAME",
    }.items():
        with pytest.raises(UserError, match=message):
            weights.read(location)


def timm_state(name="vit_tiny_patch16_224", **options):
    tiny = dict(img_size=8, patch_size=4, embed_dim=16, depth=1, num_heads=2) if "patch" in name else {}
    return timm.create_model(name, num_classes=2, **tiny, **options).state_dict()


def save_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/config.json", "{}")


def save_convolutional_stem(path):
    stem = [torchvision.models.vision_transformer.ConvStemConfig(4, 3, 2)]
    torch.save(
        torchvision.models.VisionTransformer(4, 2, 1, 2, 8, 8, conv_stem_configs=stem).state_dict(), path
    )


@pytest.mark.filterwarnings("ignore")  # PyTorch has deprecated TorchScript and quantised tensors.
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "whole pickled module"),
        (
            lambda path: torch.save(torch.nn.Linear(2, 2), path, _use_new_zipfile_serialization=False),
            "whole pickled",
        ),
        (lambda path: torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(path)), "TorchScript"),
        (lambda path: torch.save({"w": torch.ones(2).to(torch.float8_e4m3fn)}, path), "special tensors"),
        (
            lambda path: torch.save({"w": torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)}, path),
            "quantised",
        ),
        (
            lambda path: safetensors.torch.save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, path),
            "float32",
        ),
        (lambda path: torch.save({"net": torch.nn.Linear(2, 2).state_dict()}, path), r"holds net\.bias"),
        (lambda path: torch.save(timm_state(qk_norm=True), path), "k_norm.* variant"),
        (
            lambda path: torch.save(timm_state("resnext50_32x4d", layers=(1, 1, 1, 1)), path),
            "shape.* variant",
        ),
        (lambda path: torch.save(timm_state("resnet50d", layers=(1, 1, 1, 1)), path), "not a model that"),
        (save_convolutional_stem, "convolutional stem"),
        (save_archive, "zip archive of other files"),
        (lambda path: path.write_text('{"abc": {"d": 1}}'), "not a weights file"),
    ],
)
def test_a_sound_file_is_told_what_it_is(save, message, tmp_path):
    save(tmp_path / "model.pt")
    with pytest.raises(UserError, match=message) as raised:
        weights.read(tmp_path / "model.pt", num_heads=2)
    assert "damaged" not in str(raised.value) and "truncated" not in str(raised.value)


@pytest.mark.slow
def test_reading_needs_neither_torch_nor_tensorflow(folder, tmp_path):
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    torch.save({name: torch.tensor(x) for name, x in arrays.items()}, tmp_path / "vit.pth")
    script = (
        "import sys; from vit_jax import weights;"
        "[weights.read(path, num_heads=2) for path in sys.argv[1:]];"
        "assert not {'torch', 'tensorflow', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "vit.pth"], check=True)
