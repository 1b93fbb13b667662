"""Every backbone, exported and run by onnxruntime."""

import collections
import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.models.variants import COVERING, VARIANTS
from tests.trees import assert_close
from tests.weights.examples import outputs, pixels, random_weights, resnet, vit
from vit_jax import UserError, cli, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.weights.formats import onnx as onnx_format

SPECS = {
    "vit": vit(gelu="erf", pre_logits=8),
    "relative": vit(position="relative"),
    "merging": vit(merge_tokens=3),
    "merging_to_a_mean": vit(merge_tokens=3, pool="mean"),
    "batch_norm": vit("BN-Ti/4", pool="mean", final_norm="after_pool"),
    "axial_vit": vit("Axial-Ti/4", depth=1, position_at="each_layer"),
    "hybrid": vit("R50+Ti/16", depth=1, units=(1, 1), width_factor=0.125, groups=4),
    "bit": resnet("R50x1", units=(1, 1)),
    "resnet": resnet("ResNet50", units=(1, 1)),
    "axial_resnet": resnet("AxialResNet50", units=(1, 1), num_heads=2),
    **{name: vit(**VARIANTS[name]) for name in COVERING},
}
QUICK = ("vit", "relative", "merging", "bit", "dinov3", "siglip")


def run(path, images):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"pixel_values": images.transpose(0, 3, 1, 2)})
    return session.get_outputs()[0].name, result


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SPECS]
)
def test_runs_at_any_batch_size_and_reads_back(name, tmp_path, capfd):
    ours = random_weights(SPECS[name], preprocessing=Preprocessing((18, 27), channels=2), sigmoid=True)
    path = weights.export(ours, "onnx", tmp_path / "model.onnx")
    onnx.checker.check_model(str(path), full_check=True)
    images = pixels(ours, 3)
    expected = outputs(ours, images)
    for count in (1, 3):
        output, logits = run(path, images[:count])
        assert output == "logits"
        np.testing.assert_allclose(logits, expected[:count], rtol=0, atol=1e-4)
    assert "Removing initializer" not in capfd.readouterr().err
    back = weights.read(path)
    assert_close(back.variables, ours.variables, 0)
    assert (back.spec, back.preprocessing, back.labels, back.sigmoid) == (
        ours.spec,
        ours.preprocessing,
        ours.labels,
        True,
    )


def test_a_zeroed_head_exports_features(tmp_path):
    headless = random_weights(vit(), num_classes=0)
    head = {"kernel": np.zeros((16, 3), np.float32), "bias": np.zeros(3, np.float32)}
    zeroed = dataclasses.replace(headless, params={**headless.params, "head": head})
    output, features = run(weights.export(zeroed, "onnx", tmp_path / "model.onnx"), pixels(headless))
    assert output == "features"
    np.testing.assert_allclose(features, outputs(headless, pixels(headless)), atol=1e-4)


def operators_that_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.optimised"
    onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return collections.Counter(node.op_type for node in onnx.load(f"{path}.optimised").graph.node)


def test_norms_softmax_and_gelu_run_as_one_operator_each(tmp_path):
    path = weights.export(random_weights(vit(depth=2, gelu="erf")), "onnx", tmp_path / "model.onnx")
    counts = operators_that_run(path)
    assert counts["LayerNormalization"] + counts["SkipLayerNormalization"] == 5
    assert counts["Softmax"] == counts["Gelu"] + counts["BiasGelu"] == 2


def test_int8_runs_in_integers_and_reads_back(tmp_path, capfd, monkeypatch):
    ours = random_weights(vit(depth=2, width=128, mlp_dim=512, pool="mean"))
    exact = weights.export(ours, "onnx", tmp_path / "float32.onnx")
    path = tmp_path / "int8.onnx"
    assert cli.main(["export", f"--weights={exact}", "--format=onnx", "--dtype=int8", f"--out={path}"]) == 0
    onnx.checker.check_model(str(path), full_check=True)
    assert operators_that_run(path)["MatMulIntegerToFloat"] == 12
    assert path.stat().st_size < exact.stat().length / 3
    images = pixels(ours, 3)
    expected, logits = outputs(ours, images), run(path, images)[1]
    assert 0 < np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
    among_others = run(path, np.concatenate([images[:1], 100 * images]))[1]
    np.testing.assert_allclose(among_others[0], logits[0], atol=1e-5)
    assert "Removing initializer" not in capfd.readouterr().err

    monkeypatch.setattr(onnx_format, "LARGEST_FILE", 1000)
    in_two_files = weights.export(ours, "onnx", tmp_path / "large.onnx", dtype="int8")
    np.testing.assert_array_equal(run(in_two_files, images)[1], logits)
    for each in (path, in_two_files):
        error = outputs(weights.read(each), images) - expected
        assert 0 < np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("spec", "format", "dtype", "message"),
    [
        (vit(), "timm", "int8", "only float32; use --format=onnx"),
        (vit(), "onnx", "bfloat16", "dtype"),
        (SPECS["bit"], "onnx", "int8", "this backbone has none"),
    ],
)
def test_a_dtype_that_cannot_be_written_is_refused(spec, format, dtype, message, tmp_path):
    with pytest.raises(UserError, match=message):
        weights.export(random_weights(spec), format, tmp_path / "model", dtype=dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["hf", "timm", "npz"])
def test_only_onnx_merges_tokens(format, tmp_path):
    with pytest.raises(UserError, match=r"cannot express model\.merge_tokens=3\. Use --format=onnx\."):
        weights.export(random_weights(SPECS["merging"]), format, tmp_path / "model")


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "LARGEST_FILE", 1000)
    ours = random_weights(vit())
    path = weights.export(ours, "onnx", tmp_path / "model.onnx")
    np.testing.assert_allclose(run(path, pixels(ours))[1], outputs(ours, pixels(ours)), atol=1e-4)
    assert_close(weights.read(path).params, ours.params, 0)
    data = tmp_path / "model.onnx.data"
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"model\.onnx\.data .* at tensor 'params/"):
        weights.read(path)


def test_a_truncated_file_is_named(tmp_path):
    path = weights.export(random_weights(vit()), "onnx", tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"model\.onnx is truncated"):
        weights.read(path)
