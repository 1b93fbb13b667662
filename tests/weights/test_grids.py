"""A position table holds a number of patches. Their grid comes from the file's settings or the user."""

import re

import numpy as np
import pytest
import torch
import transformers
from timm.models import VisionTransformer

import vit_jax
from tests.runs import tiny
from tests.weights.examples import assert_agrees, random_weights, randomise_torch, vit
from vit_jax import UserError, weights


def save(path, size, **options):
    model = VisionTransformer(size, 4, num_classes=3, embed_dim=16, depth=1, num_heads=2, **options)
    torch.save(randomise_torch(model).state_dict(), path)
    return model


def test_a_table_that_is_not_square_needs_its_size(tmp_path):
    model = save(path := tmp_path / "wide.pth", (8, 24))
    assert_agrees(weights.read(path, num_heads=2, image_size=(8, 24)), model)
    assert_agrees(weights.read(f"{path}#8x24", num_heads=2, image_size=(24, 8)), model)
    for size in (None, (16, 16)):
        with pytest.raises(UserError, match=r"13 rows.* Set image_size .* #8x24") as raised:
            weights.read(path, num_heads=2, image_size=size)
        assert "damaged" not in str(raised.value)
    with pytest.raises(UserError, match="13 rows, which do not fit 8x32"):
        weights.read(f"{path}#8x32", num_heads=2)


def test_fine_tuning_gives_the_table_the_runs_size(tmp_path):
    model = save(path := tmp_path / "wide.pth", (8, 24))
    shape = {f"model.{key}": None for key in ("name", "width", "depth", "mlp_dim", "patch_size")}
    settings = {**shape, "model.num_heads": 2, "optimizer.learning_rate": 0.0}
    vit_jax.train(
        tiny(settings, init_from=f"{path}#normalisation=half", image_size="8x24", total_steps=1),
        tmp_path / "run",
    )
    table = vit_jax.load(tmp_path / "run").weights.params["backbone"]["position"]
    np.testing.assert_array_equal(table["grid"], model.pos_embed.detach()[0, 1:].reshape(2, 6, 16))


@pytest.mark.parametrize(
    ("size", "options"), [((8, 32), {}), ((12, 20), {}), ((8, 32), {"no_embed_class": True})]
)
def test_a_table_that_could_be_square_needs_its_size(size, options, tmp_path):
    model = save(path := tmp_path / "wide.pth", size, **options)
    with pytest.raises(UserError, match=f"fit both .* #16x16 or #{size[0]}x{size[1]}"):
        weights.read(path, num_heads=2, image_size=size)
    assert_agrees(weights.read(f"{path}#{size[0]}x{size[1]}", num_heads=2, image_size=size), model)


@pytest.mark.parametrize(("size", "options"), [((12, 20), {}), ((16, 16), {"no_embed_class": True})])
def test_a_square_reading_that_needs_a_missing_row_is_not_guessed(size, options, tmp_path):
    model = save(path := tmp_path / "model.pth", size, **options)
    with pytest.raises(UserError, match="#16x16 or #12x20"):
        weights.read(path, num_heads=2)
    assert_agrees(weights.read(f"{path}#{size[0]}x{size[1]}", num_heads=2), model)


def test_a_new_size_leaves_a_square_table_square(tmp_path):
    model = save(path := tmp_path / "square.pth", (16, 16))
    assert_agrees(weights.read(path, num_heads=2, image_size=(8, 24)), model)
    assert_agrees(weights.read(f"{path}#16x16", num_heads=2, image_size=(8, 32)), model)
    for format in ("hf", "timm", "npz"):
        stated = weights.export(random_weights(vit(), (16, 16)), format, tmp_path / format)
        assert weights.read(stated, image_size=(8, 32)).preprocessing.size == (16, 16)
    weights.export(random_weights(vit(position="sincos"), (16, 16)), "timm", tmp_path / "fixed")
    (tmp_path / "fixed/config.json").unlink()
    read = weights.read(tmp_path / "fixed/model.safetensors", num_heads=2, image_size=(8, 32))
    assert (read.spec.position, read.preprocessing.size) == ("sincos", (16, 16))


def test_transformers_and_googles_tables(tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
    config = transformers.ViTConfig(**sizes, patch_size=4, image_size=[12, 20])
    model = randomise_torch(transformers.ViTForImageClassification(config))
    torch.save(model.state_dict(), path := tmp_path / "wide.pth")
    with pytest.raises(UserError, match=r"16 rows.* #12x20"):
        weights.read(path, num_heads=2)
    assert_agrees(read := weights.read(f"{path}#mean=0#std=1", num_heads=2, image_size=(12, 20)), model)

    with pytest.raises(UserError, match=r"cannot express model\.gelu=erf and") as raised:
        weights.export(read, "npz", tmp_path / "ours.npz")
    (cure,) = re.findall(r"#\S+", str(raised.value))
    read = weights.read(f"{path}#mean=0#std=1#12x20{cure}", num_heads=2)
    with np.load(weights.export(read, "npz", tmp_path / "ours.npz")) as file:
        np.savez(tmp_path / "bare.npz", **{name: file[name] for name in file if name != weights.notes.KEY})
    position = weights.read(f"{tmp_path}/bare.npz#12x20").params["backbone"]["position"]["grid"]
    np.testing.assert_array_equal(
        position, model.vit.embeddings.position_embeddings.data[0, 1:].view(3, 5, 16)
    )
