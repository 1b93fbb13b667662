"""Workdirs, data and weights on gs://, through the real client libraries and a loopback server."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests import bucket
from tests.runs import start, tiny_flags


@pytest.fixture
def server(tmp_path):
    with bucket.serve(tmp_path) as running:
        yield running


def run(server, *arguments):
    process = start(*arguments, "--json", env=server.env)
    out, log = process.communicate(timeout=900)
    assert process.returncode == 0, log
    return json.loads(out), log


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(server):
    rng, objects = np.random.default_rng(0), server.objects
    for number in range(20):
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        objects[f"photos/{'test' if number < 7 else 'train'}/{'ab'[number % 2]}/{number}.png"] = (
            file.getvalue(),
            1,
        )
    flags = tiny_flags({"data.source": "gs://bucket/photos"}, checkpoint_every=1)
    train = ("train", *flags, "--workdir=gs://bucket/run")

    def logged():
        return [
            (row["step"], row["train/loss"])
            for row in map(json.loads, objects["run/metrics.jsonl"][0].splitlines())
        ]

    def saved():
        return sorted({name.split("/")[2] for name in objects if name.startswith("run/checkpoints/")} - {""})

    first, _ = run(server, *train)
    unbroken = logged()
    assert first["eval/count"] == 7 and saved() == ["4", "5", "6"]
    assert any("tfevents" in name for name in objects) and "run/lock.json" not in objects

    # As after a kill in the last save, with the save before it damaged too.
    del objects["run/summary.json"], objects["run/checkpoints/6/commit_success.txt"]
    objects["run/checkpoints/5/_CHECKPOINT_METADATA"] = (b"{", 1)
    second, log = run(server, *train)
    assert "Resuming from step 4" in log and any(name.startswith("run/damaged/5-") for name in objects)
    assert logged() == unbroken and second["eval/loss"] == first["eval/loss"] and saved() == ["4", "5", "6"]

    run(server, "export", "--weights=gs://bucket/run", "--format=hf", "--out=gs://bucket/exported")
    scored, _ = run(server, "eval", "--weights=gs://bucket/exported", "--data=gs://bucket/photos")
    assert (scored["accuracy"], scored["count"]) == (first["eval/accuracy"], 7)
