"""Pretrained weights in one's own code, against `transformers`."""

import jax
import numpy as np
import pytest
import torch
import transformers

import vit_jax
from vit_jax import UserError, trees
from vit_jax.models import Classifier, Execution, create_backbone

PICTURES = np.random.default_rng(0).integers(256, size=(2, 12, 12, 3), dtype=np.uint8)
PIXELS = PICTURES.astype(np.float32) / 127.5 - 1


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=24)
    config = transformers.ViTConfig(**sizes, image_size=12, patch_size=4, num_labels=3)
    theirs = transformers.ViTForImageClassification(config).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    folder = tmp_path_factory.mktemp("hf")
    theirs.save_pretrained(folder)
    transformers.ViTImageProcessor(size=12).save_pretrained(folder)
    return theirs, folder


def torch_pixels():
    return torch.tensor(PIXELS).permute(0, 3, 1, 2)


def test_gradients_in_an_own_loop_are_transformers(pair):
    theirs, folder = pair
    module, variables = vit_jax.load(folder).trainable()
    ours = jax.jit(jax.grad(lambda v: (module.apply(v, PIXELS) ** 2).sum()))(variables)
    loss = theirs(torch_pixels()).logits.square().sum()
    (wanted,) = torch.autograd.grad(loss, theirs.vit.embeddings.cls_token)
    np.testing.assert_allclose(ours["params"]["backbone"]["class_token"], wanted[0, 0], rtol=1e-3, atol=1e-5)


def test_a_new_head_and_size_keep_the_weights_own_constants(pair):
    loaded = vit_jax.load(pair[1])
    module, variables = loaded.trainable(num_classes=7, image_size=(20, 16), drop_path=0.1)
    assert (module.spec.gelu, module.spec.norm_eps, module.spec.drop_path) == ("erf", 1e-12, 0.1)
    assert variables["params"]["head"]["kernel"].shape == (16, 7)
    table = torch.tensor(loaded.weights.params["backbone"]["position"]["grid"]).permute(2, 0, 1)[None]
    wanted = torch.nn.functional.interpolate(table, (5, 4), mode="bilinear", align_corners=True)[0]
    np.testing.assert_allclose(
        variables["params"]["backbone"]["position"]["grid"], wanted.permute(1, 2, 0), atol=1e-6
    )

    # The table at its own size is interpolated to the input in the same way.
    pixels = np.random.default_rng(1).standard_normal((2, 20, 16, 3), np.float32)
    features = jax.jit(lambda v: module.apply(v, pixels, method="features")[0])
    np.testing.assert_allclose(features(loaded.weights.variables), features(variables), atol=1e-5)
    assert "head" not in loaded.trainable(0)[1]["params"]
    with pytest.raises(UserError, match="has num_heads=2, but the model to train has num_heads=4"):
        loaded.trainable(7, num_heads=4)


def test_taking_the_arrays_without_their_module_gets_a_warning(pair, caplog):
    careful, careless = vit_jax.load(pair[1]), vit_jax.load(pair[1])
    assert careful.module and careful.variables and "create_model" not in caplog.text
    assert careless.params and careless.variables
    assert caplog.text.count("need gelu=erf, norm_eps=1e-12") == 1


def test_every_blocks_tokens_and_the_grid_are_transformers(pair):
    theirs, folder = pair
    with torch.no_grad():
        wanted = theirs.vit(torch_pixels(), output_hidden_states=True)
        last = theirs.vit.layernorm.forward
    loaded = vit_jax.load(folder)
    np.testing.assert_allclose(
        loaded.features(PICTURES, "block_0"), wanted.hidden_states[1], rtol=1e-3, atol=1e-4
    )
    grid = wanted.last_hidden_state[:, 1:].reshape(2, 3, 3, 16)
    np.testing.assert_allclose(loaded.features(PICTURES, "grid"), grid, atol=1e-4)
    with pytest.raises(UserError, match="Choose from: pooled, pre_logits, grid, patch_embedding, block_0"):
        loaded.features(PICTURES, "block_3")

    for execution in (Execution(), Execution(scan=True, remat="full")):
        module = Classifier(loaded.weights.spec, 3, execution)

        def both(variables, module=module):
            _, kept = module.apply(variables, PIXELS, capture_intermediates=True)
            captured = kept["intermediates"]["backbone"]["block_2"]["__call__"][0]
            return captured, module.apply(variables, PIXELS, "block_1", "block_2", method="outputs")

        captured, outputs = jax.jit(both)(loaded.weights.variables)
        np.testing.assert_allclose(outputs["block_1"], wanted.hidden_states[2], rtol=1e-3, atol=1e-4)
        for tokens in (captured, outputs["block_2"]):
            np.testing.assert_allclose(
                last(torch.tensor(np.array(tokens))).detach(), wanted.last_hidden_state, atol=1e-4
            )


def test_tokens_may_be_dropped_between_a_vits_stages(pair):
    theirs, folder = pair
    loaded, kept = vit_jax.load(folder).weights, np.array([0, 2, 5, 6])

    def masked(vit, images):
        tokens, shape = vit.embed(images)
        return vit.pool(vit.encode_tokens(tokens[:, kept], shape))[0]

    ours = jax.jit(lambda v: create_backbone(loaded.spec).apply(v, PIXELS, method=masked))
    hook = theirs.vit.embeddings.register_forward_hook(lambda module, inputs, tokens: tokens[:, kept])
    with torch.no_grad(), hook:
        wanted = theirs.vit(torch_pixels()).last_hidden_state[:, 0]
    np.testing.assert_allclose(ours({"params": loaded.params["backbone"]}), wanted, atol=1e-4)


def test_asking_for_layers_in_training_still_moves_batch_statistics():
    module = vit_jax.create_model("ResNet50", 3, units=(1,), width_factor=1 / 16)

    @jax.jit
    def both(key):
        variables, options = module.init(key, PIXELS), dict(train=True, mutable=["batch_stats"])
        outputs, moved = module.apply(variables, PIXELS, "stage_0/unit_0", method="outputs", **options)
        return outputs, moved, module.apply(variables, PIXELS, **options)[1]

    outputs, moved, wanted = both(jax.random.key(0))
    assert outputs["stage_0/unit_0"].shape == (2, 3, 3, 16)
    assert trees.flatten(moved)["batch_stats/backbone/root_norm/mean"].any()
    jax.tree.map(np.testing.assert_allclose, moved, wanted)
