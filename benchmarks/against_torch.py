"""Times the train step and inference beside PyTorch's, on this machine's CPU or its first GPU.

The two take turns, so that whatever else the machine is doing slows both alike.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vit_jax
from vit_jax import experiment
from vit_jax.experiment.assembly import Assembly
from vit_jax.models import Classifier
from vit_jax.training import timing


def train_step(assembly: Assembly) -> Callable[[], Any]:
    learner = assembly.learner
    state, batch = learner.init(0), timing.random_batch(learner)

    def step() -> Any:
        nonlocal state
        state, metrics = learner.step(state, batch)
        return state.step, metrics

    return step


def inference_step(assembly: Assembly) -> Callable[[], Any]:
    learner = assembly.learner
    variables, view = learner.init(0).variables, learner.abstract_batch["views"][0]
    images = jax.device_put(np.random.default_rng(0).standard_normal(view.shape, np.float32), view.sharding)
    forward = jax.jit(Classifier(assembly.subject.model, 1000, assembly.execution).apply)
    return lambda: forward(variables, images)


def time_steps(step: Callable[[], Any], steps: int) -> np.ndarray:
    """Their seconds, by the clock and of CPU time."""
    start = np.array([time.perf_counter(), time.process_time()])
    for _ in range(steps):
        result = step()
    jax.block_until_ready(result)  # The earlier states were donated, and cannot be waited for.
    return [time.perf_counter(), time.process_time()] - start


def compare(model: str, train: bool, device: Any, args: argparse.Namespace) -> str:
    on_cpu = device.platform == "cpu"
    batch, steps = args.batch_size or (8 if on_cpu else 128), 1 if on_cpu else 20
    overrides = {"batch_size": batch, "model.depth": args.depth}
    assembly = experiment.abstract_step(vit_jax.load_config(f"benchmark:model={model}", overrides), [device])
    work = {
        "spec": assembly.subject.model.to_dict(),
        "device": "cpu" if on_cpu else "cuda",
        "dtype": assembly.execution.dtype,
        "batch": batch,
        "train": train,
    }
    command = [args.torch_python, str(Path(__file__).with_name("torch_baseline.py")), json.dumps(work)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as baseline:
        step = (train_step if train else inference_step)(assembly)
        if not (library := baseline.stdout.readline().strip()):
            raise SystemExit("PyTorch's side failed. Install the `dev` extra, or pass --torch_python.")
        ours, theirs = [], []
        for _ in range(1 + args.rounds):
            time.sleep(0.2)  # Idle worker threads spin for a while before they sleep.
            ours.append(time_steps(step, steps))
            time.sleep(0.2)
            print(steps, file=baseline.stdin, flush=True)
            theirs.append(np.array(baseline.stdout.readline().split(), float))
    ours, theirs = np.array(ours[1:]), np.array(theirs[1:])  # The first round compiles.
    ratios, cpu_ratios = (theirs / ours).T
    our_rate, their_rate = (batch * steps / np.median(seconds[:, 0]) for seconds in (ours, theirs))
    return (
        f"{model} {'training' if train else 'inference'}, batch {batch}, {work['dtype']}:"
        f" {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        + (f", {np.median(cpu_ratios):.2f}x by CPU time" if on_cpu else "")
        + f"; {our_rate:.2f} images/s with {assembly.execution.attention} attention,"
        f" {their_rate:.2f} for {library}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=("cpu", "gpu"))
    parser.add_argument("--models", nargs="+", default=["B/16", "S/16"])
    parser.add_argument(
        "--modes", nargs="+", choices=("training", "inference"), default=["training", "inference"]
    )
    parser.add_argument("--batch_size", type=int, help="8 on a CPU and 128 on a GPU")
    parser.add_argument("--depth", type=int, help="fewer blocks, for a quick look")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--torch_python", default=sys.executable, help="an interpreter that has PyTorch")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the card too.
    try:
        device = jax.local_devices(backend=args.platform)[0]
    except RuntimeError:
        print("JAX finds no GPU, so this is unmeasured.")
        return
    print(f"Measured on {device.device_kind} with jax {jax.__version__}: median of {args.rounds} rounds.")
    for model in args.models:
        for mode in args.modes:
            print(compare(model, mode == "training", device, args), flush=True)


if __name__ == "__main__":
    main()
