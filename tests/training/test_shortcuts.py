"""Whole runs with int8, token merging, skipped examples and a convolutional stem, all at once."""

import numpy as np
import pytest

import vit_jax
from tests.runs import on_one_device, rows, tiny
from tests.training.test_runs import everything, stop_after
from tests.trees import assert_close
from vit_jax.experiment.benchmark import benchmark

SHORTCUTS = {
    "execution.dtype": "int8",
    "model.conv_stem": (4,),
    "model.patch_size": 1,
    "model.depth": 2,
    "model.merge_tokens": 3,
    "model.drop_path": 0.3,
    "model.skip_dropped": True,
    "model.mirror": True,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    with on_one_device():
        vit_jax.train(tiny(SHORTCUTS), workdir)
    return workdir


@pytest.mark.usefixtures("one_device")
def test_resuming_is_exact(whole, tmp_path, monkeypatch):
    stop_after(3, tiny(SHORTCUTS), tmp_path, monkeypatch)
    vit_jax.train(tiny(SHORTCUTS), tmp_path)
    assert_close(everything(tmp_path), everything(whole), 0)
    assert rows(tmp_path) == rows(whole)


def test_eight_sharded_devices_match_one(whole, tmp_path):
    vit_jax.train(tiny(SHORTCUTS | {"mesh.fsdp": 2, "mesh.tensor": 2}), tmp_path)
    for name in ("train/loss", "eval/loss"):
        eight, one = ([row[name] for row in rows(each) if name in row] for each in (tmp_path, whole))
        assert one and eight == pytest.approx(one, rel=1e-3)


def test_the_weights_run_in_any_precision_and_in_onnx_runtime(whole, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    exact, narrow = (vit_jax.load(whole, dtype=dtype) for dtype in ("float32", "int8"))
    pixels = np.random.default_rng(0).standard_normal((3, 8, 8, 1), np.float32)
    assert_close(narrow.logits(pixels), exact.logits(pixels), 0.05)
    session = onnxruntime.InferenceSession(
        str(vit_jax.weights.export(exact.weights, "onnx", tmp_path / "m.onnx"))
    )
    assert_close(
        session.run(None, {session.get_inputs()[0].name: np.moveaxis(pixels, 3, 1)})[0],
        exact.logits(pixels),
        1e-4,
    )


@pytest.mark.usefixtures("one_device")
def test_benchmark_times_the_int8_step():
    report = benchmark(tiny(SHORTCUTS), seconds=0.01)
    assert report["machine"]["dtype"] == "int8" and "--config.execution.dtype=int8" in report["flags"]
