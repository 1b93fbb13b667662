"""The arithmetic of `benchmarks.inference`, and its way of calling another process."""

import sys

import numpy as np
import pytest

from benchmarks import inference, turns


def test_ratios_are_to_the_fastest_peer_round_by_round():
    seconds = {("vit-jax", "int8"): [1, 1, 2], ("torch", "float32"): [1, 8, 8], ("openvino", ""): [2, 4, 3]}
    rows = inference.speeds({side: np.array(each) for side, each in seconds.items()}, 8)
    assert [" ".join(row.split()) for row in rows.values()] == [
        "8.00 images/s 2.00x (1.50 to 4.00)",
        "1.00 images/s 0.50x (0.38 to 2.00)",
        "2.67 images/s the baseline",
    ]


def test_quality_leaves_out_what_fills_the_last_batch():
    features, reference = np.array([[3, 4], [0, 2], [9, 0]]), np.array([[2, 0], [0, 1], [0, 1]])
    head = {"kernel": np.eye(2), "bias": np.zeros(2)}
    text = inference.quality(features, reference, np.array([1, 1]), head)
    assert text == " cosine 0.8000, lowest 0.6000; top-1 100.0%, agreement 50.0%"


def test_a_side_may_print_and_may_fail(tmp_path, monkeypatch):
    (tmp_path / "side.py").write_text("from benchmarks import turns; turns.serve(lambda x: print(1) or x)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with turns.started(sys.executable, "side", {"batch": 8}, "It failed.") as call:
        assert call("get", "batch") == 8
        with pytest.raises(SystemExit, match="It failed"):
            call("no_such_method")
