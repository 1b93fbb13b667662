"""Real processes: several hosts, signals, hangs and a full disk."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.runs import TINY, free_port, rows, start, tiny_flags
from tests.trees import assert_close
from tests.weights.examples import random_weights, vit
from vit_jax import storage, weights
from vit_jax.errors import UserError
from vit_jax.runtime import checkpoints, hosts
from vit_jax.runtime.workdir import Workdir

LONG = {"total_steps": 1_000_000, "log_every": 20, "augment.flip": True}
MOCO = {
    "objective.name": "moco_v3",
    "objective.hidden_dim": 8,
    "objective.output_dim": 8,
    "monitor.queue_size": 32,
    "monitor.queries": 37,
}


def start_hosts(workdir, overrides, count=2, devices=2, second=None, folders=(None, None)):
    address = f"127.0.0.1:{free_port()}"

    def flags(index):
        cluster = [f"--coordinator={address}", f"--num_processes={count}", f"--process_id={index}"]
        own = {**overrides, **(second or {})} if index else overrides
        return [*tiny_flags(own), f"--workdir={workdir}", *(cluster if count > 1 else [])]

    return [start("train", *flags(index), devices=devices, cwd=folders[index]) for index in range(count)]


def finish(processes, *statuses):
    try:
        logs = [process.communicate(timeout=900)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert tuple(process.returncode for process in processes) == statuses, "\n".join(logs)
    return logs


def wait_for_training(workdir, processes):
    log, deadline = workdir / "metrics.jsonl", time.monotonic() + 900
    while not (log.exists() and log.stat().st_size):
        assert time.monotonic() < deadline
        assert processes[0].poll() is None, processes[0].stderr.read()
        time.sleep(0.1)


@pytest.fixture
def prime_data(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "data.npz"
    x, y = rng.integers(256, size=(64 + 131, 8, 8, 3), dtype=np.uint8), rng.integers(10, size=64 + 131)
    np.savez(path, x_train=x[:64], y_train=y[:64], x_test=x[64:], y_test=y[64:])
    return str(path)


@pytest.mark.parametrize(
    "recipe",
    [{"augment.mixup": 0.5}, pytest.param(MOCO, marks=pytest.mark.slow)],
    ids=["supervised", "moco_v3"],
)
def test_two_hosts_match_one(recipe, prime_data, tmp_path):
    # SGD, since Adam would turn the rounding noise in gradients that are zero into whole steps.
    recipe = {**recipe, "data.source": prime_data, "augment.crop": "inception", "augment.flip": True}
    recipe |= {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "mesh.fsdp": 4}
    finish(start_hosts(tmp_path / "one", recipe, count=1, devices=4), 0)
    logs = finish(start_hosts(tmp_path / "two", recipe), 0, 0)
    assert "on 2 hosts; mesh" in logs[0] and "; mesh" not in logs[1]
    one, two = (
        checkpoints.read_arrays(
            storage.Path(tmp_path / name / "checkpoints/6"), ["params", "objective", "queue"]
        )
        for name in ("one", "two")
    )
    assert_close(two, one, 1e-4)
    assert_close(rows(tmp_path / "two"), rows(tmp_path / "one"), 1e-4)
    summary = json.loads((tmp_path / "two/summary.json").read_text())
    assert summary.get("eval/count") == 131 or summary["monitor/count"] == 37
    longer = recipe | {"total_steps": 7, "allow_changes": True}
    assert "Resuming from step 6" in finish(start_hosts(tmp_path / "two", longer), 0, 0)[0]


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_the_run_resumes_on_one(tmp_path):
    processes = start_hosts(tmp_path, LONG)
    wait_for_training(tmp_path, processes)
    processes[1].send_signal(signal.SIGTERM)
    logs = finish(processes, 75, 75)
    step = Workdir(tmp_path).steps()[-1]
    assert all(f"saved at step {step}." in log for log in logs)
    shorter = {**LONG, "total_steps": step + 1, "allow_changes": True}
    assert "hosts 2 -> 1" in finish(start_hosts(tmp_path, shorter, count=1), 0)[0]


@pytest.mark.slow
def test_the_survivor_exits_when_its_peer_dies(tmp_path):
    processes = start_hosts(tmp_path, LONG)
    wait_for_training(tmp_path, processes)
    processes[1].kill()
    # Either a collective fails, or JAX misses the peer's heartbeat and aborts.
    status = processes[0].wait(timeout=300)
    assert status in (1, -signal.SIGABRT)
    assert "most recent call" in finish(processes, status, -signal.SIGKILL)[0]


@pytest.mark.slow
def test_hosts_with_different_configs_are_refused(tmp_path):
    for log in finish(start_hosts(tmp_path, {}, second={"seed": 1}), 2, 2):
        assert "seed: host 0 has 0, host 1 has 1" in log


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_hosts_that_read_different_preprocessing_are_refused(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, mean in zip(folders, (0.5, 0.4), strict=True):
        model = random_weights(vit())
        preprocessing = dataclasses.replace(model.preprocessing, mean=(mean,))
        weights.export(dataclasses.replace(model, preprocessing=preprocessing), "hf", folder / "model")
    recipe = {key: None for key in TINY if key.startswith("model.")} | {"model.name": None}
    recipe |= {"model.pool": None, "model.position": None, "init_from": "/proc/self/cwd/model"}
    for log in finish(start_hosts(tmp_path / "run", recipe, folders=folders), 2, 2):
        assert "preprocessing.mean: host 0 has [0.5" in log and "host 1 has [0.4" in log


CHOOSE_A_KERNEL = """
import sys, jax
from tests import renumbered
from vit_jax.models import Execution, kernels, model_spec
from vit_jax.runtime import hosts
from vit_jax.training import kernel_choice

address, index, broken = sys.argv[1:]
jax.distributed.initialize = renumbered.initialize
hosts.start(address, 2, int(index))
kernel_choice._kernel_for = lambda device: "pallas"  # Interpreted here.
if index == broken:
    sound = kernels.fused_attention
    kernels.fused_attention = lambda *args, **options: 2 * sound(*args, **options)
spec = model_spec("B/16", width=32, num_heads=2)
print(kernel_choice.choose_attention("auto", spec, (64, 64), Execution("bfloat16"), verify=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("broken", "path"), [("none", "pallas"), ("1", "plain")])
def test_a_kernel_that_fails_on_one_host_is_dropped_by_both(broken, path, tmp_path):
    address, outputs = f"127.0.0.1:{free_port()}", [tmp_path / index for index in "01"]
    processes = []
    for output in outputs:
        with output.open("w") as file:
            command = [sys.executable, "-c", CHOOSE_A_KERNEL, address, output.name, broken]
            processes.append(subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True))
    logs = finish(processes, 0, 0)
    assert [output.read_text().split()[-1] for output in outputs] == [path, path]
    assert ("on another host" in logs[0], "differs" in logs[1]) == (path == "plain",) * 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_hosts_with_disks_of_their_own_are_refused(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("host") for _ in range(2)]
    for log in finish(start_hosts("/proc/self/cwd/run", {}, folders=folders), 2, 2):
        assert "Host 1 cannot see what host 0 writes" in log


@pytest.mark.slow
def test_a_really_full_disk_harms_nothing(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        finish(start_hosts(disk / "run", {}, count=1), 0)
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 24_000))
        longer = {"total_steps": 8, "allow_changes": True}
        (log,) = finish(start_hosts(disk / "run", longer, count=1), 1)
        assert "is full" in log and "Traceback" not in log
        (disk / "ballast").unlink()
        assert "Resuming from step 6" in finish(start_hosts(disk / "run", longer, count=1), 0)[0]
    finally:
        subprocess.run(["umount", disk], check=True)


def test_the_watchdog_prints_stacks_and_exits():
    program = (
        "import time; from vit_jax.runtime.guards import Watchdog\n"
        "def stuck_step(): time.sleep(600)\n"
        "with Watchdog(minutes=0.01): stuck_step()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "stuck_step" in result.stderr


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "job-0,job-1"}, True),
        ({"TPU_PROCESS_ADDRESSES_PATH": "/var/run/addresses"}, True),
        ({"MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_clusters_are_detected(environ, expected, monkeypatch):
    joined = []
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(hosts.environment, "has_tpu_chips", lambda: False)
    monkeypatch.setattr(hosts.jax.distributed, "initialize", lambda **options: joined.append(options))
    hosts.start()
    assert bool(joined) == expected


def test_a_cloud_tpu_joins_its_pod_and_a_missing_tpu_is_an_error(monkeypatch):
    joined = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hosts.environment, "has_tpu_chips", lambda: True)
    monkeypatch.setattr(hosts.jax.distributed, "initialize", lambda **options: joined.append(options))
    with pytest.raises(UserError, match="JAX found cpu"):
        hosts.start(platform="tpu")
    assert joined
    with pytest.raises(UserError, match="give all three"):
        hosts.start(num_processes=2)
