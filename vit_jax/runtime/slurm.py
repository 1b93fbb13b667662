"""Which of a node's GPUs a Slurm task uses. JAX would give each task one, and leave the others idle."""

import re
from collections.abc import Mapping

_ALL_VISIBLE: list[int] = []  # JAX hides no device if it is given no ids.


def own_gpus(environ: Mapping[str, str]) -> list[int] | None:
    """`local_device_ids` for `jax.distributed.initialize`. None leaves the choice to JAX."""
    if "SLURM_LOCALID" not in environ or "JAX_LOCAL_DEVICE_IDS" in environ:
        return None
    tasks, number = _tasks_on_this_node(environ), int(environ["SLURM_LOCALID"])
    if tasks == 1:
        return _ALL_VISIBLE
    visible = len(re.findall(r"[^,]+", environ.get("CUDA_VISIBLE_DEVICES", "")))
    if not visible:
        return None
    # With --gpus-per-task or --gpu-bind, a task sees only its own, numbered from 0.
    asked = environ.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]  # As in "a100:4".
    if visible < tasks or visible == int(asked) or visible < int(environ.get("SLURM_GPUS_ON_NODE", "0")):
        return _ALL_VISIBLE
    share = visible // tasks
    return list(range(number * share, (number + 1) * share))


def _tasks_on_this_node(environ: Mapping[str, str]) -> int:
    """Slurm writes 2, 2, 2 and 1 tasks on four nodes as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if by_node := [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]:
        return by_node[int(environ.get("SLURM_NODEID", "0"))]
    nodes = environ.get("SLURM_STEP_NUM_NODES") or environ.get("SLURM_NNODES", "1")
    return -(-int(environ.get("SLURM_STEP_NUM_TASKS", "1")) // int(nodes))
