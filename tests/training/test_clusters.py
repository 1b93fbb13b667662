"""GPU clusters: which cards a Slurm task takes, and a compilation cache that several hosts can use."""

import json
import os
import subprocess
import sys

import pytest

from tests import bucket
from tests.runs import free_port
from vit_jax.runtime import slurm

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("tasks", "number", "others", "expected"),
    [
        ("1(x4)", 0, {"CUDA_VISIBLE_DEVICES": EIGHT}, []),
        ("1(x4)", 0, {}, []),
        ("8(x2)", 5, {"CUDA_VISIBLE_DEVICES": EIGHT, "SLURM_GPUS_ON_NODE": "8"}, [5]),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": EIGHT}, [4, 5, 6, 7]),
        ("2(x2),1", 0, {"CUDA_VISIBLE_DEVICES": EIGHT, "SLURM_NODEID": "2"}, []),
        ("4", 3, {"CUDA_VISIBLE_DEVICES": "3"}, []),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_PER_TASK": "a100:4"}, []),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}, []),
        ("2", 1, {}, None),
        ("1", 0, {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
    ],
)
def test_a_task_takes_its_share_of_the_nodes_gpus(tasks, number, others, expected):
    environ = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(number), **others}
    assert slurm.own_gpus(environ) == expected


def run_all(program, environments):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env=os.environ | own,
            stdout=subprocess.PIPE,
            text=True,
        )
        for own in environments
    ]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_nodes(*own):
    job = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"), "2"),
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1,127.0.0.1",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_LOCALID": "0",
        "JAX_COORDINATOR_PORT": str(free_port()),
    }
    return [job | {"SLURM_PROCID": str(n), "SLURM_NODEID": str(n)} | extra for n, extra in enumerate(own)]


COMPILE = """
import json
import vit_jax, jax
from jax._src import compiler
from vit_jax.runtime import compilation, hosts

hosts.start()
compilation.enable_cache()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.jit(lambda x: jax.numpy.sin(x) * 3)(1.0)
options = compiler.get_compile_options(1, 1)
print(json.dumps({
    "gpus": jax.config.values["jax_cuda_visible_devices"],
    "hosts": jax.process_count(),
    "asked_the_cache": any(event.endswith("compile_requests_use_cache") for event in events),
    "hit": any(event.endswith("cache_hits") for event in events),
    "autotuner": options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir,
}))
"""


def cache(folder):
    return {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def test_nodes_keep_all_their_gpus_and_use_no_cache_that_they_do_not_share(tmp_path):
    found = run_all(COMPILE, two_nodes(cache(tmp_path / "first"), cache(tmp_path / "second")))
    assert found == 2 * [{"gpus": "all", "hosts": 2, "asked_the_cache": False, "hit": False, "autotuner": ""}]


@pytest.mark.slow
def test_a_shared_cache_is_used_without_the_autotuners(tmp_path):
    found = run_all(COMPILE, two_nodes(cache(tmp_path), cache(tmp_path)))
    assert [(host["asked_the_cache"], host["autotuner"]) for host in found] == 2 * [(True, "")]
    (alone,) = run_all(COMPILE, [cache(tmp_path)])
    assert alone["autotuner"].startswith(str(tmp_path))


@pytest.mark.parametrize("first", ["vit_jax, jax", pytest.param("jax, vit_jax", marks=pytest.mark.slow)])
def test_a_cache_in_a_bucket_works_and_is_kept_from_the_autotuner(first, tmp_path):
    with bucket.serve(tmp_path) as server:
        program, environment = COMPILE.replace("vit_jax, jax", first), server.env | cache("gs://bucket/cache")
        environment["EPATH_USE_TF"] = "0"
        found = [run_all(program, [environment])[0] for _ in range(2)]
    assert [(run["hit"], run["autotuner"]) for run in found] == [(False, ""), (True, "")]
