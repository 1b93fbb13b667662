"""Parameters and compute, against the figures of Google's code and of the ViT paper."""

import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks.compute import TABLE_6, exaflops
from vit_jax import cli
from vit_jax.models import Classifier, counting, model_spec
from vit_jax.models.spec import MODEL_NAMES

# At 224 px with 1,000 classes. The ViTs and hybrids are from the tests of Google's vision_transformer.
PARAMS = {
    **{"Ti/16": 5_717_416, "S/32": 22_878_952, "S/16": 22_050_664, "B/32": 88_224_232, "B/16": 86_567_656},
    **{"B/8": 86_576_872, "L/32": 306_535_400, "L/16": 304_326_632, "H/14": 632_045_800},
    **{"R+Ti/16": 6_337_704, "R26+S/32": 36_431_912, "R26+B/32": 101_383_976},
    **{"R50+B/16": 98_659_112, "R50+L/32": 328_994_856},
    **{"R50x1": 25_549_352, "R50x2": 97_988_712, "R50x3": 217_319_080, "R101x1": 44_541_480},
    **{"R101x3": 387_934_888, "R152x1": 60_185_128, "R152x2": 236_335_208, "R152x4": 936_533_224},
    **{"R200x3": 568_633_000, "ResNet50": 25_549_352 + 7_680},
}
POOLED_PARAMS = {"S/16": 22_049_896, "S/32": 22_878_184, "B/16": 86_566_120, "B/32": 88_222_696}


@pytest.mark.parametrize("name", PARAMS)
def test_parameters(name):
    assert counting.measure(model_spec(name)).params == PARAMS[name]


@pytest.mark.parametrize("name", POOLED_PARAMS)
def test_parameters_without_a_class_token(name):
    assert counting.measure(model_spec(name, pool="mean")).params == POOLED_PARAMS[name]


def test_pre_logits_adds_one_square_layer():
    assert counting.measure(model_spec("B/16", pre_logits=768)).params == PARAMS["B/16"] + 768 * 768 + 768


@pytest.mark.parametrize(("name", "epochs"), [row for row in TABLE_6 if row != ("R50+L/16", 7)])
def test_compute_matches_table_6(name, epochs):
    """The row left out is not half of the paper's own figure for 14 epochs."""
    assert exaflops(name, epochs) == pytest.approx(TABLE_6[name, epochs], rel=0.05)


SMALL = dict(width=16, mlp_dim=24, num_heads=2, depth=3)
SMALL_RESNET = dict(units=(1, 3), width_factor=0.125)


@pytest.mark.parametrize(
    "spec",
    [
        model_spec("Ti/8", **SMALL, position_at="each_layer"),
        model_spec("Ti/8", **SMALL, position="relative"),
        model_spec("Axial-Ti/8", **SMALL),
        model_spec("R26+S/32", **SMALL, **SMALL_RESNET),
        model_spec("AxialResNet50", **SMALL_RESNET),
    ],
    ids=lambda spec: spec.family,
)
def test_counting_one_layer_of_each_kind_equals_counting_them_all(spec):
    model, image = Classifier(spec, 5), jax.ShapeDtypeStruct((1, 16, 32, 3), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), image)
    traced = jax.make_jaxpr(lambda v, x: model.apply(v, method=lambda m: m.backbone(x, grid=True)))
    whole = counting.Size(
        counting.count_params(variables["params"]), counting.count_macs(traced(variables, image).jaxpr)
    )
    assert counting.measure(spec, (16, 32), 3, 5) == whole


def test_list_models(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path))
    assert cli.main(["list", "models", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in rows] == list(MODEL_NAMES)
    assert {"name": "B/16", "params": 86_567_656, "gmacs": 17.563} in rows

    with monkeypatch.context() as patch:
        patch.setattr(counting, "measure", lambda spec: pytest.fail("The counts were not remembered."))
        assert cli.main(["list", "models"]) == 0
    assert "86,567,656" in capsys.readouterr().out

    (cached,) = (tmp_path / "lists").iterdir()
    cached.write_text("[{")
    assert cli.main(["list", "models", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == rows


def test_list_refuses_an_unknown_model(capsys):
    assert cli.main(["list", "models", "B16"]) == 2
    assert "'B/16'" in capsys.readouterr().err
