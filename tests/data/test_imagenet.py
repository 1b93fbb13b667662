"""`data prepare` as a program: killed, on several cores, in a bucket, and as docs/imagenet.md uses it."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import joblib
import psutil
import pytest

from tests import bucket
from tests.data import packs
from tests.data.samples import encoded, photo
from tests.runs import TINY
from vit_jax.weights.classes import imagenet_ids

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The program, with workers however little data there is.
PROGRAM = [
    sys.executable,
    "-c",
    "import vit_jax.cli as c, vit_jax.data.parallel as p; p.WORTHWHILE_BYTES = 0; c.run_program()",
]


def run(*words, env=None, status=0):
    done = subprocess.run(
        [*PROGRAM, *map(str, words)], env={**os.environ, **(env or {})}, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr * bool(status)


def written(root):
    return {path.name: path.read_bytes() for path in root.glob("*/1.0.0/[!.]*")}


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_workers_end_with_a_killed_run_and_the_rerun_gives_the_same_bytes(tmp_path):
    images = [encoded(photo(seed, 400, 300)) for seed in range(7)]
    train = {f"{packs.WNIDS[i // 150]}_{i}.JPEG": (images[i % 7], i // 150) for i in range(600)}
    source = packs.write(tmp_path / "in", packs.hub({**packs.imagenet(), "train": train}, shards=30))
    command = ["data", "prepare", str(source), "--shards=40", "--max_side=300"]
    run(*command, f"--out={tmp_path}/whole", env={"LOKY_MAX_CPU_COUNT": "1"})

    folder, finished = tmp_path / "out/in/1.0.0", {}
    command.append(f"--out={tmp_path}/out")
    stops = [
        (".scratch/*.json", signal.SIGKILL),
        ("*.array_record*", signal.SIGTERM),
        ("*.array_record*", signal.SIGKILL),
    ]
    for pattern, kind in stops:
        child, before = psutil.Popen([*PROGRAM, *command]), len(list(folder.glob(pattern)))
        while len(list(folder.glob(pattern))) < before + 2:
            assert child.poll() is None
            time.sleep(0.01)
        workers = [process for process in child.children() if "LokyProcess" in " ".join(process.cmdline())]
        child.send_signal(kind)
        assert child.wait() == (75 if kind == signal.SIGTERM else -kind) and len(workers) > 1
        assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(workers, 5)[1])
        assert not (folder / "dataset_info.json").exists()
        now = {path: path.stat().st_mtime_ns for each, _ in stops for path in folder.glob(each)}
        assert finished.items() <= now.items()
        finished = now
    run(*command)
    assert written(tmp_path / "out") == written(tmp_path / "whole")
    assert all(path.stat().st_mtime_ns == at for path, at in finished.items() if path.parent == folder)
    assert not [path for path in folder.iterdir() if path.is_dir()]


def test_a_workers_error_reaches_the_user_as_it_is(tmp_path):
    files = packs.webdataset(packs.imagenet())
    files["imagenet1k-train-0001.tar"] = files["imagenet1k-train-0001.tar"][:3000]
    said = run("data", "prepare", packs.write(tmp_path / "in", files), f"--out={tmp_path}/out", status=2)
    assert "imagenet1k-train-0001.tar is cut short" in said and "Traceback" not in said


def upload(server, folder, files):
    for name, content in files.items():
        server.objects[f"{folder}/{name}"] = (content, next(server.counter))


@pytest.mark.parametrize("layout", [packs.official, packs.hub, packs.webdataset])
def test_a_bucket_gives_the_same_bytes_as_a_disk(layout, tmp_path):
    files = layout(packs.imagenet())
    local = packs.write(tmp_path / "in", files)
    run("data", "prepare", local, f"--out={tmp_path}/out", "--shards=2", env={"LOKY_MAX_CPU_COUNT": "1"})
    with bucket.serve(tmp_path) as server:
        upload(server, "in", files)
        places = ("gs://bucket/in", "--out=gs://bucket/out", "--scratch=gs://bucket/scratch")
        run("data", "prepare", *places, "--shards=2", env=server.env)
        made = {name: content for name, (content, _) in server.objects.items() if not name.startswith("in/")}
    assert made.pop("out/in/1.0.0/.finished.json")
    assert made == {f"out/in/1.0.0/{name}": content for name, content in written(tmp_path / "out").items()}
    assert not list(tmp_path.glob(".cache/prepare/*"))


def test_the_walk_from_imagenets_files_to_a_launch(tmp_path):
    text = (ROOT / "docs/imagenet.md").read_text().replace("\\\n", "").replace("my-bucket", bucket.BUCKET)
    text = text.replace("IMAGENET_FOLDER", str(tmp_path / "imagenet"))
    prepare, doctor, plan, dry_run, launch = (
        shlex.split(line)[1:] for line in text.splitlines() if line.startswith("vit-jax ")
    )
    assert [*launch, "--dry-run"] == dry_run
    wnids = imagenet_ids()
    packs.write(tmp_path / "imagenet", packs.official(packs.imagenet(wnids, 2, 10), wnids[::-1]))
    small = {key: value for key, value in TINY.items() if key.startswith("model.")}
    small |= {"image_size": 32, "data.num_examples": 2000}
    small = [f"--config.{key}={value}" for key, value in small.items()]
    with bucket.serve(tmp_path) as server:
        env = {**server.env, "VIT_JAX_LAUNCHES": str(tmp_path / "launches")}
        assert "Wrote 2,000 train, 10 validation images in 1,000 classes" in run(
            *prepare, "--layout=accept", env=env
        )
        assert "2,000 train, 10 test; 1000 classes" in run(*doctor, *small, env=env)
        assert "chip-hours" in run(*plan, *small, env=env)
        assert "v5litepod-64" in run(*dry_run, *small, env=env)

        def train(config, workdir, *flags):
            short = ("total_steps=2", "batch_size=16", "evaluators.batch_size=64", "schedule.warmup_steps=1")
            words = (config, launch[2], *(f"--config.{setting}" for setting in short), *flags)
            run("train", *words, f"--workdir={tmp_path / workdir}", env=env)
            return (tmp_path / workdir / "summary.json").read_text()

        few_shot = (
            "--config.evaluators.fewshot=(1,)",
            "--config.evaluators.fewshot_source=tfds:imagenet2012",
        )
        assert "fewshot_1" in train(launch[1], "pretrain", *small, *few_shot)
        start = (
            f"--config.init_from={tmp_path}/pretrain",
            "--config.model.name=None",
            "--config.image_size=32",
        )
        assert "accuracy" in train("--config=transfer:dataset=imagenet", "transfer", *start)
