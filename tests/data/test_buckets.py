"""Sources at gs:// paths, against a server on loopback.

TFRecord is left out: TensorFlow's own client reads it, and that cannot be pointed at another server.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import bucket

PROGRAM = """
import sys
import numpy as np
from tests.data.samples import evaluate, open_source, take_batches
from vit_jax import cli, data, environment

local, remote = sys.argv[1], "gs://bucket"
for root in (local + "/out", remote):
    assert cli.main(["data", "prepare", f"{remote}/folder", f"--out={root}/prepared", "--shards=2"]) == 0
assert len(data.find_images([f"{remote}/folder/test"])) == 7
for name in ("folder", "folder/list.csv", "arrays.npz", "as_array_record", "prepared"):
    here = open_source(f"{local}/out/{name}" if name == "prepared" else f"{local}/{name}")
    there = open_source(f"{remote}/{name}")
    assert here.fingerprint == there.fingerprint, name
    both = here.splits["train"], there.splits["train"]
    np.testing.assert_equal(*(take_batches(s, 3, [data.Augmentation(crop="inception")]) for s in both))
    np.testing.assert_equal(*(evaluate(split, data.Preprocessing(size=(8, 8))) for split in both))
both = [open_source(f"{root}/folder", cache_photos=True).splits["train"] for root in (local, remote, remote)]
first, *others = (take_batches(split, 3, [data.Augmentation(crop="inception")]) for split in both)
np.testing.assert_equal(others, [first, first])
assert len(list(environment.cache_dir("photos").iterdir())) == 2 * 20
assert open_source("tfds:folder", data_dir=f"{remote}/prepared").splits["test"].count == 7
assert cli.main(["data", "check", f"{remote}/missing"]) == 2
"""


@pytest.mark.slow
def test_a_bucket_gives_the_same_batches_as_a_disk(stored, tmp_path):
    local = shutil.copytree(stored, tmp_path / "local", ignore=shutil.ignore_patterns("as_tfrecord"))
    (local / "folder/list.csv").write_text("train/0/0.jpg,a\ntrain/1/1.jpg,b\n")
    with bucket.serve(tmp_path) as server:
        for path in filter(Path.is_file, local.rglob("*")):
            server.objects[str(path.relative_to(local))] = (path.read_bytes(), next(server.counter))
        environment = {**os.environ, **server.env}
        command = [sys.executable, "-c", PROGRAM, str(local)]
        root = Path(__file__).parents[2]
        result = subprocess.run(
            command, env=environment, cwd=root, capture_output=True, text=True, timeout=500
        )
    assert result.returncode == 0, result.stderr[-3000:]
