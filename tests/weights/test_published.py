"""Published weights, fetched from Hugging Face, against the libraries that they were published for."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import vit_jax
from tests.weights.examples import outputs

pytestmark = pytest.mark.slow
# At 3:2 the centre crop's margins are whole pixels; transformers and timm round a half differently.
PHOTOS = [Image.fromarray(photo[:400, :600]) for photo in load_sample_images().images]


def assert_same(ours, pixels, expected):
    """The same logits from the same pixels, and the same class from our own preprocessing."""
    np.testing.assert_allclose(ours.logits(pixels.permute(0, 2, 3, 1).numpy()), expected, rtol=0, atol=1e-4)
    best = [prediction[0] for prediction in ours.predict(PHOTOS)]
    assert [entry["index"] for entry in best] == expected.argmax(-1).tolist()
    np.testing.assert_allclose(
        [entry["probability"] for entry in best], expected.softmax(-1).amax(-1), atol=0.02
    )


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
@torch.no_grad()
def test_transformers_classifier(name):
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(PHOTOS, return_tensors="pt").pixel_values
    theirs, ours = (
        transformers.AutoModelForImageClassification.from_pretrained(name),
        vit_jax.load(f"hf:{name}"),
    )
    assert list(ours.labels) == [theirs.config.id2label[i] for i in range(1000)]
    assert_same(ours, pixels, theirs(pixels).logits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("facebook/dinov2-small", {}),
        ("google/siglip-base-patch16-224", {}),
        ("facebook/vit-mae-base", {"mask_ratio": 0.0}),
    ],
)
@torch.no_grad()
def test_todays_backbones_give_transformers_features(name, options):
    """The crops of these sizes have odd margins, which the weights must round as transformers does."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    photos = [PHOTOS[0].resize((343, 256)), noise.resize((256, 391))]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt").pixel_values
    theirs, ours = transformers.AutoModel.from_pretrained(name, **options), vit_jax.load(f"hf:{name}")
    output = getattr(theirs, "vision_model", theirs)(pixels)
    expected = output.get("pooler_output", output.last_hidden_state[:, 0])
    actual = outputs(ours.weights, pixels.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert torch.cosine_similarity(torch.tensor(ours.features(photos)), expected).min() > 0.999


@torch.no_grad()
def test_timm_classifier():
    theirs = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    pixels = torch.stack([transform(photo) for photo in PHOTOS])
    assert_same(vit_jax.load("hf:timm/resnet50.a1_in1k"), pixels, theirs(pixels))


@torch.no_grad()
def test_the_21k_encoder_gives_features_and_refuses_to_predict():
    name = "google/vit-base-patch16-224-in21k"
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(PHOTOS, return_tensors="pt").pixel_values
    ours, expected = (
        vit_jax.load(f"hf:{name}"),
        transformers.AutoModel.from_pretrained(name)(pixels).pooler_output,
    )
    np.testing.assert_allclose(
        outputs(ours.weights, pixels.permute(0, 2, 3, 1).numpy()), expected, rtol=0, atol=1e-4
    )
    with pytest.raises(vit_jax.UserError, match="no classification head"):
        ours.predict(PHOTOS)
