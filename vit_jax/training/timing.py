"""Times the parts of a run on the devices at hand. Every host calls these, and gets the slowest's figures."""

import contextlib
import itertools
import math
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from vit_jax import storage
from vit_jax.errors import Diverged
from vit_jax.runtime import checkpoints, hosts
from vit_jax.runtime.workdir import Workdir
from vit_jax.training import capacity, feeding
from vit_jax.training.state import TrainState
from vit_jax.training.step import Learner, Step

_ROUNDS = 3
_BUFFERED_BATCHES = 4  # A pipeline has about this many ready, and they must not count.
_FEWEST_BATCHES = 16  # A block of records lasts 8 steps at a pod's batch size.


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    hosts.gather(None)
    started = time.perf_counter()
    result = jax.block_until_ready(action())
    return result, max(hosts.gather(time.perf_counter() - started))


def random_batch(step: Step) -> Any:
    learner = step.learner
    rng, num_hosts = np.random.default_rng(0), feeding.host_share(learner.mesh)["num_hosts"]

    def fill(leaf: Any) -> np.ndarray:
        limit = 256 if leaf.dtype == np.uint8 else max(learner.objective.task.num_classes, 1)
        shape = (len(leaf) // num_hosts, *leaf.shape[1:])
        is_float = leaf.dtype == np.float32
        return (
            rng.random(shape, leaf.dtype) if is_float else rng.integers(limit, size=shape, dtype=leaf.dtype)
        )

    return feeding.to_devices(jax.tree.map(fill, step.abstract_batch), learner.mesh)


def time_step(step: Step, seconds: float) -> dict[str, Any]:
    """The train step on one batch that stays on the devices: the median of rounds that last `seconds`."""
    compiled, compile_seconds = _timed(lambda: step.lower().compile())
    capacity.check_step(compiled)
    learner = step.learner
    state, batch = learner.init(0), random_batch(step)

    def run(steps: int) -> Any:
        nonlocal state
        for _ in range(steps):
            state, metrics = compiled(state, batch)
        return state, metrics

    (_, metrics), _ = _timed(lambda: run(1))  # The first step also loads the program.
    if not math.isfinite(float(metrics["loss"]) + float(metrics["gradient_norm"])):
        raise Diverged("The first step's loss or gradient is not finite.")
    steps = math.ceil(seconds / _ROUNDS / _timed(lambda: run(1))[1])
    rates = sorted(steps * learner.batch_size / _timed(lambda: run(steps))[1] for _ in range(_ROUNDS))
    return {
        "images_per_second": statistics.median(rates),
        "images_per_second_range": [rates[0], rates[-1]],
        "step_seconds": learner.batch_size / statistics.median(rates),
        "steps_timed": _ROUNDS * steps,
        "memory_bytes": capacity.bytes_of(compiled.memory_analysis()),
        "compile_seconds": compile_seconds,
    }


def time_input(open_batches: Callable[[], Iterator[Any]], batch_size: int, seconds: float) -> dict[str, Any]:
    """The pipeline alone, with nothing waiting for the devices. `batch_size` is over all hosts."""
    started = time.perf_counter()
    with contextlib.closing(open_batches()) as batches:  # type: ignore[type-var]
        next(batches)
        first_batch = time.perf_counter() - started
        list(itertools.islice(batches, _BUFFERED_BATCHES))
        started, count = time.perf_counter(), 0
        while count < _FEWEST_BATCHES or time.perf_counter() - started < seconds:
            next(batches)
            count += 1
        rate = count * batch_size / (time.perf_counter() - started)
    return {
        "images_per_second": min(hosts.gather(rate)),
        "first_batch_seconds": max(hosts.gather(first_batch)),
    }


@contextlib.contextmanager
def scratch_folder(workdir: storage.Path) -> Iterator[storage.Path]:
    """A new folder in `workdir`, which all hosts see, removed afterwards."""

    def make() -> str:
        name = f".benchmark-{uuid.uuid4().hex}"
        with storage.writing(workdir, "--workdir"):
            storage.write_whole(workdir / name / "scratch", "")
        return name

    folder = workdir / hosts.on_lead(make)
    try:
        hosts.check_shared(folder)
        yield folder
    finally:
        if hosts.is_lead():
            folder.rmtree(missing_ok=True)


def time_checkpoint(learner: Learner, folder: storage.Path) -> dict[str, Any]:
    """A run's second save, since its first also compiles the checksums, and a verified restore."""
    state: TrainState | None = learner.init(0).stored
    with contextlib.closing(checkpoints.Saver(Workdir(folder), 1)) as saver:
        for step in (1, 2):
            _, pause = _timed(lambda step=step: saver.save(step, state))  # type: ignore[misc, arg-type]
            _, rest = _timed(lambda: saver.check(wait=True))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    state = None  # A device may not have room for two.
    restored, restore_seconds = _timed(lambda: checkpoints.restore(Workdir(folder), learner.abstract_state))
    assert restored
    return {
        "bytes": size,
        "pause_seconds": pause,
        "save_seconds": pause + rest,
        "restore_seconds": restore_seconds,
    }
