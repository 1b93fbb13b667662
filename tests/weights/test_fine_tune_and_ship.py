"""From published-style weights and a folder of pictures to the same predictions in other runtimes."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import vit_jax
from vit_jax import cli

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def write_pictures(folder, per_class, rng):
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            noisy = np.clip(colour + rng.normal(0, 30, (16, 16, 3)), 0, 255)
            Image.fromarray(noisy.astype(np.uint8)).save(folder / name / f"{i}.png")
    return sorted(folder.glob("*/*.png"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "Dinov2WithRegisters"])
def test_a_fine_tuned_model_predicts_the_same_in_transformers_and_onnxruntime(family, tmp_path):
    rng = np.random.default_rng(0)
    write_pictures(tmp_path / "data/train", 8, rng)
    paths = write_pictures(tmp_path / "data/test", 3, rng)
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    config = getattr(transformers, f"{family}Config")(
        **sizes, image_size=8, patch_size=4, initializer_range=0.2
    )
    encoder = transformers.AutoModel.from_config(config)
    encoder.save_pretrained(tmp_path / "pretrained")

    overrides = {
        "init_from": str(tmp_path / "pretrained"),
        "data.source": str(tmp_path / "data"),
        "image_size": 16,
        "batch_size": 8,
        "total_steps": 30,
    }
    vit_jax.train(vit_jax.load_config("finetune", overrides), tmp_path / "run")
    for format, out in {"hf": tmp_path / "hf", "onnx": tmp_path / "model.onnx"}.items():
        assert (
            cli.main(["export", f"--weights={tmp_path / 'run'}", f"--format={format}", f"--out={out}"]) == 0
        )

    ours = vit_jax.load(tmp_path / "run")
    predicted = [top[0]["label"] for top in ours.predict(paths)]
    assert predicted == [path.parent.name for path in paths]

    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "hf")
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "hf")
    assert type(model).__name__ == f"{family}ForImageClassification"
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    expected = ours.logits(pixels.permute(0, 2, 3, 1).numpy())
    for logits in (
        model(pixels).logits.detach().numpy(),
        *session.run(None, {"pixel_values": pixels.numpy()}),
    ):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
        assert [model.config.id2label[i] for i in logits.argmax(-1)] == predicted
