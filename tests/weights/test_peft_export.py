"""A LoRA run's exports, against peft."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import vit_jax
from tests import runs
from tests.fitting.examples import add_photos, export_backbone
from tests.weights.examples import randomise_torch
from vit_jax import UserError, cli, weights

SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4)
BASES = {
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SIZES, intermediate_size=24, num_labels=5)
    ),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, use_swiglu_ffn=True)),
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos(tmp_path / "photos", (12, 12, 12))

    def train(base="vit", **changes):
        randomise_torch(model := BASES[base]())
        model.save_pretrained("base")
        transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("base")
        keys = {"init_from": "base", "data.source": "photos", "image_size": 8, "total_steps": 4}
        keys |= {
            "optimizer.learning_rate": 0.03,
            "optimizer.freeze": (),
            "keep_best": False,
            "refit_head": False,
        }
        with runs.on_one_device():
            vit_jax.train(vit_jax.load_config("finetune_lora", keys | changes), "run")

    return train


@pytest.mark.parametrize("base", BASES)
def test_peft_the_merged_weights_and_the_adapter_give_the_same_logits(train, base):
    train(base)
    for out, formats in {"adapter": ("hf", "peft", "peft"), "merged": ("peft", "hf")}.items():
        for format in formats:  # An earlier export is replaced.
            assert cli.main(["export", "--weights=run", f"--format={format}", f"--out={out}"]) == 0
    page = (Path(vit_jax.__file__).parents[1] / "docs/deploying.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], found := {})
    pixels = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)
    model, merged = found["model"], transformers.AutoModelForImageClassification.from_pretrained("merged")

    def logits(module):
        with torch.no_grad():
            return module.eval()(pixel_values=torch.from_numpy(pixels).permute(0, 3, 1, 2)).logits.numpy()

    wanted = logits(model)
    for ours in (logits(merged), *(vit_jax.load(name).logits(pixels) for name in ("run", "adapter"))):
        np.testing.assert_allclose(ours, wanted, atol=1e-4, rtol=0)
    assert model.config.id2label[2] == "red" and vit_jax.load("adapter").labels == ["=blue", "green", "red"]
    assert vit_jax.load("adapter").weights.seen.packed == vit_jax.load("run").weights.seen.packed
    for name, parameter in model.named_parameters():
        parameter.data *= "lora_B" not in name
    assert abs(logits(model) - wanted).max() > 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.lora_rank": 0}, "not trained with model.lora_rank. Use --format=hf"),
        ({"optimizer.unfreeze": "final_norm"}, "final_norm/.* more than an adapter.* Use --format=hf"),
        ({"image_size": 12}, "position.* more than an adapter"),
        ({"init_from": "base.npz"}, "is none. Use --format=hf"),
    ],
)
def test_what_an_adapter_cannot_hold_is_refused(train, changes, message):
    weights.export(weights.read(export_backbone("other")), "npz", "base.npz")
    train(**changes)
    with pytest.raises(UserError, match=message):
        weights.export(vit_jax.load("run").weights, "peft", "adapter")
    assert not Path("adapter").exists() and weights.export(vit_jax.load("run").weights, "hf", "merged")


@pytest.mark.parametrize("name", ["adapter_config.json", "processor_config.json"])
def test_no_export_goes_beside_a_file_that_would_outrank_it(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"{name} would change how the export is read"):
        export_backbone(tmp_path)
