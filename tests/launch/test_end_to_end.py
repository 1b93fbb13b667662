"""The real program, the real gcloud and the real trainer, with local processes for workers."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import vit_jax
from tests import bucket, runs
from tests.launch.cloud import ZONE
from vit_jax import cli
from vit_jax.launch import bundle, lifecycle, record
from vit_jax.launch.manifests import write_folder

pytestmark = pytest.mark.slow


def test_a_launch_is_preempted_twice_and_its_supervisor_killed_and_ends_with_the_same_weights(
    lab, cloud, real_gcloud, real_trainer, tmp_path
):
    steps, workdir = 200, tmp_path / "disk/demo"
    job = runs.tiny_flags(total_steps=steps, checkpoint_every=20, log_every=10)
    place = [f"--workdir={workdir}", f"--mount={workdir.parent}", "--tpu=v6e-16", f"--zone={ZONE}", "--spot"]
    cloud.add_foreign("demo")
    foreign = set(cloud.resources)

    def step():
        file = workdir / "metrics.jsonl"
        return (
            max(map(int, re.findall(r'"step": (\d+),', file.read_text())), default=0) if file.exists() else 0
        )

    @contextlib.contextmanager
    def supervisor():
        with open(tmp_path / "supervisor.log", "a") as log:
            process = runs.start("launch", *job, *place, "--poll_seconds=3", stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print((tmp_path / "supervisor.log").read_text())

    for preempt_at in (50, 110):
        with supervisor() as process:  # Leaving it is a kill -9.
            lab.until(lambda at=preempt_at, process=process: step() >= at or process.poll() is not None)
            cloud.preempt()
            assert process.poll() is None and step() < steps
            if preempt_at == 50:
                lab.until(lambda: sum(verb == "create" for verb, _, _ in cloud.events) == 2)
    with supervisor() as process:
        assert process.wait(lab.patience) == 0

    assert (lab.progress().preemptions, lab.progress().failures) == (2, 0)
    assert [verb for verb, _, _ in cloud.events] == ["create", "delete"] * 3
    assert set(cloud.resources) == foreign
    assert "Resuming from step" in lab.log()

    plain = tmp_path / "plain"
    peers = [f"--coordinator=127.0.0.1:{os.environ['FAKE_PORT']}", "--num_processes=2"]
    hosts = [runs.start("train", *job, f"--workdir={plain}", *peers, f"--process_id={i}") for i in range(2)]
    for host in hosts:
        _, errors = host.communicate(timeout=lab.patience)
        assert host.returncode == 0, errors
    jax.tree.map(
        np.testing.assert_array_equal, vit_jax.load(str(workdir)).params, vit_jax.load(str(plain)).params
    )
    assert runs.rows(workdir) == runs.rows(plain)
    assert json.loads((workdir / "summary.json").read_text())["step"] == steps


def test_a_sweep_over_two_slices_ends_with_the_whole_table(
    lab, cloud, gcloud, real_trainer, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    cloud.hosts, lab.patience = 1, 900
    sweep = [*runs.tiny_flags(), "--config=quickstart_sweep", "--config.sweep.seeds=0", "--slices=2"]
    place = [f"--workdir={tmp_path}/demo", f"--mount={tmp_path}", "--tpu=v6e-1", f"--zone={ZONE}"]
    assert cli.main(["launch", *sweep, *place, "--poll_seconds=1"]) == 0
    trials = json.loads((tmp_path / "demo/sweep.json").read_text())["trials"]
    assert len(trials) > 1 and {trial["status"] for trial in trials} == {"finished"}
    assert any((tmp_path / "demo" / bundle.CACHE_FOLDER).iterdir())
    (last,) = [shard for shard in range(2) if lab.progress(shard).summarising]
    assert "results.csv" in record.Record.load("demo").log(last).read_text()
    assert not cloud.ours()
    script = tmp_path / "job/progress.sh"
    write_folder(script.parent, bundle.build(record.Record.load("demo").request.job), {})
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    steps = subprocess.check_output(["bash", script, "--shard=1/2"], env=os.environ | path)
    assert int(steps) == runs.TINY["total_steps"] * (len(trials) // 2)


def test_a_run_in_a_bucket_caches_its_step_there_and_finishes_unattended(
    lab, cloud, gcloud, real_trainer, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    cloud.hosts, lab.patience = 1, 900
    overrides = {key: str(value) for key, value in runs.TINY.items()}
    with bucket.serve(tmp_path) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        # As if an earlier attempt had compiled and left its notes, and had saved no checkpoint.
        for name in (f"{bundle.CACHE_FOLDER}/old-cache", f"{bundle.NOTES_FOLDER}/old/worker-0.log"):
            server.objects[f"demo/{name}"] = (b"old", 1)
        request = lab.request(tpu="v6e-1", job={"overrides": overrides}, policy={"poll_seconds": 1})
        run = lab.in_thread(lambda gcloud: lifecycle.start(request, bundle.build(request.job), gcloud))
        lab.until(lambda: any(cloud.root.glob("hosts/*/*/tasks/run-1.pid")))
        run.kill()
        lab.skip(3600)
        lab.let_slices_delete_themselves(workers=1)
    assert cli.main(["launch", "resume"]) == 0
    assert "Finished at step 6" in lab.log() and "Error" not in lab.log()
    assert sum(name.startswith(f"demo/{bundle.CACHE_FOLDER}/") for name in server.objects) > 1
    assert (len(cloud.tried), cloud.ours()) == (1, [])


def test_a_benchmark_on_two_workers_prints_one_report(lab, cloud, gcloud, real_trainer, tmp_path, capsys):
    place = [f"--workdir={tmp_path}/demo", f"--mount={tmp_path}", "--tpu=v6e-16", f"--zone={ZONE}"]
    assert cli.main(["launch", "--benchmark", *runs.tiny_flags(), *place, "--poll_seconds=1"]) == 0
    assert "images/s" in capsys.readouterr().out.lower()
    assert json.loads((tmp_path / "demo/benchmark.json").read_text())["images_per_second"] > 0
    assert not cloud.ours()


def test_a_detached_supervisor_outlives_its_command_and_ctrl_c_leaves_the_run_going(
    lab, cloud, real_gcloud, capsys
):
    cloud.hosts = 1
    lab.trainer("linger")
    flags = [
        "--config=quickstart",
        "--workdir=gs://b/demo",
        "--tpu=v6e-8",
        f"--zone={ZONE}",
        "--poll_seconds=2",
    ]
    # A shell's background jobs, which these tests may be, pass on an ignored SIGINT.
    command = runs.start(
        "launch", *flags, "--detach", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    _, said = command.communicate(timeout=lab.patience)
    assert command.returncode == 0, said
    background = int(re.search(r"process (\d+)", said)[1])
    try:
        lab.until(lab.starts)
    finally:
        os.kill(background, signal.SIGINT)
    lab.until(lambda: not record.is_supervised("demo"))
    output = record.Record.load("demo").folder / "supervisor.log"
    lab.until(lambda: "still running and billed" in output.read_text())
    assert cli.main(["launch", "status"]) == 0
    assert "slice ready, run running" in capsys.readouterr().out
    assert cli.main(["launch", "stop"]) == 0
    assert "saved" in lab.log()
    assert not cloud.ours()
