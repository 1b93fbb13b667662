"""What comes before and after the model agrees with transformers: its pixels and its scores."""

import json
import re

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import vit_jax
from tests.weights.examples import assert_agrees, random_weights, randomise_torch, vit
from vit_jax import UserError, weights
from vit_jax.data import images
from vit_jax.data.augment import on_device
from vit_jax.data.specs import Preprocessing
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.formats import hf_processor

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).resize((120, 80))
CROP = {"do_center_crop": True, "crop_size": 32}
TIMM = dict(img_size=12, patch_size=4, embed_dim=16, depth=1, num_heads=2)


def read_processor(kind, values, fixed_size=None):
    settings = Settings("processor", {"image_processor_type": f"{kind}ImageProcessor", **values})
    return hf_processor.read(settings, "vit", weights.Weights(vit(), {}, Preprocessing()), fixed_size)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *((kind, {}) for kind in ("ViT", "DeiT", "Beit", "Siglip", "ConvNext", "Bit", "CLIP")),
        *((kind, {"size": 40, **CROP}) for kind in ("ViT", "DeiT", "Beit", "Bit")),
        ("DeiT", {"size": 40, "do_center_crop": False}),
        ("ViT", {"size": {"shortest_edge": 40}, **CROP, "do_normalize": False}),
        ("ViT", {"size": [24, 40], "rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
        ("Bit", {"size": [40, 40], **CROP, "resample": 2}),
        ("ViT", {"size": 39, **CROP}),  # The margins are odd.
        ("Bit", {"size": 39, **CROP}),
        ("ConvNext", {"size": 32, "crop_pct": 0.8}),
        ("ConvNext", {"size": 36, "crop_pct": 0.9, **CROP}),
    ],
)
def test_processors_give_our_pixels(kind, values, tmp_path):
    text = json.dumps({"image_processor_type": f"{kind}ImageProcessor", **values})
    (tmp_path / "preprocessor_config.json").write_text(text)
    theirs = AutoImageProcessor.from_pretrained(tmp_path)(PHOTO, return_tensors="pt").pixel_values[0]
    preprocessing = (read := read_processor(kind, values)).preprocessing
    ours = on_device.normalise(images.prepare(PHOTO, preprocessing)[None], preprocessing)[0]
    np.testing.assert_allclose(ours, theirs.permute(1, 2, 0), atol=2.01 / 255 / min(preprocessing.std))
    assert not read.doubts


@pytest.mark.parametrize(
    ("kind", "values", "words"),
    [
        ("MobileViT", {}, "does not know"),
        ("ViT", {"do_resize": False}, "does not resize"),
        ("DeiT", {"size": 24, **CROP}, "resizes to (24, 24) and gives (32, 32)"),
        ("DeiT", {"size": [40, 64], **CROP}, "resizes to (40, 64)"),
        ("ViT", {"size": 64}, "gives (64, 64)"),
        ("Bit", {"size": {"shortest_edge": 40, "longest_edge": 44}, **CROP}, "longest edge"),
    ],
)
def test_a_step_that_we_cannot_repeat_is_refused(kind, values, words):
    read = read_processor(kind, values, (32, 32))
    with pytest.raises(UserError, match=f"{re.escape(words)}.* #resize=squash"):
        read.require("images")
    assert [x.keys for x in read.settled(["resize"]).doubts] == [("mean", "std")] * (kind == "MobileViT")


def test_a_nested_processor_comes_first_as_in_transformers(tmp_path):
    folder = weights.export(random_weights(vit()), "hf", tmp_path)
    nested = {"image_processor_type": "ViTImageProcessor", "size": 12, "image_mean": [0.1, 0.2, 0.3]}
    for content, mean in (({"image_processor": nested}, (0.1, 0.2, 0.3)), ({"patch_size": 4}, (0.5,) * 3)):
        (tmp_path / "processor_config.json").write_text(json.dumps(content))
        assert tuple(AutoImageProcessor.from_pretrained(tmp_path).image_mean) == mean
        assert np.allclose(weights.read(folder).preprocessing.mean, mean)


def test_a_wide_crop_reads_back(tmp_path):
    ours = random_weights(vit(), preprocessing=Preprocessing((8, 16), 3, "short_side", 0.8))
    assert weights.read(weights.export(ours, "hf", tmp_path)).preprocessing == ours.preprocessing


def pipeline_scores(folder):
    rows = transformers.pipeline("image-classification", model=str(folder), device="cpu")(PHOTO)
    return [row["score"] for row in sorted(rows, key=lambda row: row["label"])]


@pytest.mark.parametrize(
    ("count", "problem"),
    [(1, None), (1, "regression"), (2, "regression"), (2, "multi_label_classification"), (2, None)],
)
def test_scores_are_the_pipelines_and_survive_export(count, problem, tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
    config = transformers.ViTConfig(
        **sizes, patch_size=4, image_size=12, num_labels=count, problem_type=problem
    )
    randomise_torch(transformers.ViTForImageClassification(config)).save_pretrained(tmp_path / "theirs")
    transformers.ViTImageProcessor(size=12).save_pretrained(tmp_path / "theirs")
    expected, model = pipeline_scores(tmp_path / "theirs"), vit_jax.load(tmp_path / "theirs")
    read = model.weights
    logits = model.logits(
        on_device.normalise(images.prepare(PHOTO, read.preprocessing)[None], read.preprocessing)
    )
    np.testing.assert_allclose(read.scores(logits)[0], expected, atol=0.01)
    googles = weights.read(f"{tmp_path}/theirs#gelu=tanh#norm_eps=1e-06")
    for format in ("hf", "timm", "npz", "onnx") if count == 1 else ("hf",):
        back = weights.read(
            weights.export(googles if format == "npz" else read, format, tmp_path / f"ours.{format}")
        )
        np.testing.assert_array_equal(back.scores(logits), read.scores(logits))
    np.testing.assert_allclose(pipeline_scores(tmp_path / "ours.hf"), expected, atol=1e-5)


def test_one_logit_in_a_bare_file_is_a_sigmoid(tmp_path):
    model = randomise_torch(timm.create_model("vit_tiny_patch16_224", **TIMM, num_classes=1))
    torch.save(model.state_dict(), tmp_path / "binary.pth")
    picture = np.asarray(PHOTO)
    loaded = vit_jax.load(f"{tmp_path}/binary.pth#normalisation=half", num_heads=2)
    pixels = torch.tensor(images.prepare(picture, loaded.weights.preprocessing)).permute(2, 0, 1) / 127.5 - 1
    expected = model(pixels[None]).sigmoid().item()
    assert loaded.predict(picture)[0][0]["probability"] == pytest.approx(expected, abs=1e-4)


def test_transformers_wrapper_of_a_timm_model(tmp_path):
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=TIMM,
        num_labels=2,
        problem_type="multi_label_classification",
    )
    model = randomise_torch(transformers.TimmWrapperForImageClassification(config))
    config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_agrees(read := weights.read(tmp_path), model)
    assert read.sigmoid
