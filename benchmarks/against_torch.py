"""Times the train step and inference beside PyTorch's, on this machine's CPU or its first GPU.

All settings of both take turns, so that whatever else the machine is doing slows them alike.
"""

import argparse
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import vit_jax
from benchmarks import turns
from benchmarks.turns import Side
from vit_jax import environment, experiment, precision
from vit_jax.data import parallel
from vit_jax.experiment.build import Run
from vit_jax.models import Classifier, hoisting
from vit_jax.training import timing

_FAILURE = (
    "PyTorch's side failed. Install the `dev` extra, or pass --torch_python. Without a C++ compiler, pass"
    " --no_compile."
)


class Step(NamedTuple):
    compiled: Any
    run: Callable[[], Any]

    def __call__(self) -> Any:
        return self.run()


def train_step(run: Run) -> Step:
    learner = run.learner
    state, batch = learner.init(0), timing.random_batch(learner.step)
    compiled = learner.step.jitted.lower(state, batch).compile()

    def step() -> Any:
        nonlocal state
        state, metrics = compiled(state, batch)
        return state.step, metrics

    return Step(compiled, step)


def inference_step(run: Run) -> Step:
    learner = run.learner
    variables, view = learner.init(0).variables, learner.step.abstract_batch["views"][0]
    images = jax.device_put(np.random.default_rng(0).standard_normal(view.shape, np.float32), view.sharding)
    forward = jax.jit(Classifier(run.task.model, 1000, run.task.execution).apply)
    if parts := hoisting.split(forward.trace(variables, images)):  # As `vit_jax.load` does.
        forward, variables = jax.jit(parts.finish), (variables, jax.jit(parts.prepare)(variables))
    compiled = forward.lower(variables, images).compile()
    return Step(compiled, lambda: compiled(variables, images))


def time_steps(step: Callable[[], Any], steps: int) -> np.ndarray:
    """Waits only for the last, since the earlier states were donated."""
    return np.array(turns.timed(step, steps, jax.block_until_ready))


def assemble(model: str, dtype: str, batch: int, depth: int | None, device: Any) -> Run:
    overrides = {"batch_size": batch, "model.depth": depth, "execution.dtype": dtype}
    return experiment.abstract_run(vit_jax.load_config(f"benchmark:model={model}", overrides), [device])


def torch_settings(train: bool, device: Any, args: argparse.Namespace) -> list[str]:
    """Float32, and every setting that may be the fastest. Nobody trains with bfloat16 weights."""
    if device.platform != "cpu":
        kind = "autocast" if precision.default_dtype(device) == "bfloat16" else "float32"
        return [f"{kind}+{mode}" for mode in ("compile", "reduce-overhead", "max-autotune")]
    settings = ["float32"]
    if precision.cpu_multiplies_bfloat16():
        settings += ["autocast"] if train else ["autocast", "bfloat16"]
    return settings if args.no_compile else [*settings, f"{settings[-1]}+compile"]


def compare(model: str, train: bool, device: Any, args: argparse.Namespace) -> str:
    on_cpu = device.platform == "cpu"
    batch, steps = args.batch_size or (8 if on_cpu else 256), 1 if on_cpu else 20
    asked = args.dtypes or (["float32", "fastest"] if on_cpu else ["fastest"])
    dtypes = dict.fromkeys(precision.choose_dtype(dtype, device) for dtype in asked)
    runs = {dtype: assemble(model, dtype, batch, args.depth, device) for dtype in dtypes}
    task = list(runs.values())[-1].task
    work = {
        "spec": task.model.to_dict(),
        "device": "cpu" if on_cpu else "cuda",
        "settings": torch_settings(train, device, args),
        "batch": batch,
        "train": train,
    }
    with turns.started(args.torch_python, "benchmarks.torch_baseline", work, _FAILURE) as call:
        ours = {dtype: (train_step if train else inference_step)(each) for dtype, each in runs.items()}
        library = call("library")
        sides = {("vit-jax", dtype): partial(time_steps, step, steps) for dtype, step in ours.items()}
        sides |= {("PyTorch", setting): partial(call, "time", setting, steps) for setting in work["settings"]}
        seconds = turns.take_turns(sides, args.rounds)
    title = (
        f"{model} {'training' if train else 'inference'}, batch {batch},"
        f" {task.execution.attention} attention, against {library}"
    )
    return "\n".join([title, *summarise(seconds, batch * steps, on_cpu)])


def summarise(seconds: dict[Side, np.ndarray], images: int, by_cpu_time: bool) -> list[str]:
    """Each side's speed. Then our last precision against each of PyTorch's, and float32 against float32."""
    rates = {side: images / np.median(each[:, 0]) for side, each in seconds.items()}
    lines = [f"  {' '.join(side):<34}{rate:9.2f} images/s" for side, rate in rates.items()]
    ours, theirs = ([side for side in seconds if side[0] == name] for name in ("vit-jax", "PyTorch"))
    pairs = [(ours[0], theirs[0]), *((ours[-1], side) for side in theirs)]
    for our, their in dict.fromkeys(pairs):
        ratios, cpu_ratios = (seconds[their] / seconds[our]).T
        lines.append(
            f"  {our[1]} against {their[1]}: {turns.spread(ratios)}"
            + (f", {np.median(cpu_ratios):.2f}x by CPU time" if by_cpu_time else "")
            + ("  <- PyTorch's fastest" if (our, their) == (ours[-1], max(theirs, key=rates.get)) else "")
        )
    return lines


def conditions(device: Any) -> str:
    where = device.device_kind
    if device.platform == "cpu":
        listing = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
        where = (
            f"{parallel.cores()} core(s) of {name[1] if name else platform.machine()}"
            f" {'with' if precision.cpu_multiplies_bfloat16() else 'without'} bfloat16 instructions"
            f" (GLIBC_TUNABLES={os.environ.get('GLIBC_TUNABLES', '')})"
        )
    return f"{where}, with jax {jax.__version__}"


def keep_freed_memory() -> None:
    """For this process and PyTorch's, so that neither side's step waits for the kernel to find it memory.

    A virtual machine may give memory back to its host between one side's turns, as it would not in training.
    """
    environment.restart_with_allocator(hugetlb=1, mmap_max=0, arena_max=1, trim_threshold=2**40)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=("cpu", "gpu"))
    parser.add_argument("--models", nargs="+", default=["B/16", "S/16"])
    parser.add_argument(
        "--modes", nargs="+", choices=("training", "inference"), default=["training", "inference"]
    )
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=precision.DTYPES,
        help="ours; the last is compared with each of PyTorch's (default: float32 on a CPU, then fastest)",
    )
    parser.add_argument("--batch_size", type=int, help="8 on a CPU and 256 on a GPU")
    parser.add_argument("--depth", type=int, help="fewer blocks, for a quick look")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no_compile", action="store_true", help="on a CPU, leave out torch.compile")
    parser.add_argument("--torch_python", default=sys.executable, help="an interpreter that has PyTorch")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the card too.
    try:
        device = jax.local_devices(backend=args.platform)[0]
    except RuntimeError:
        print("JAX finds no GPU, so this is unmeasured.")
        return
    print(f"Measured on {conditions(device)}: median and range of {args.rounds} rounds.")
    for model in args.models:
        for mode in args.modes:
            print(compare(model, mode == "training", device, args), flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    main()
