"""Lets the sides of a comparison take turns, so that whatever else the machine is doing slows them alike.

Another library's side runs in a process of its own, which may use another interpreter. So this file needs
only NumPy.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Side = tuple[str, str]  # A library and its setting.


def timed(step: Callable[[], Any], steps: int, wait: Callable[[Any], Any] = lambda _: None) -> list[float]:
    """Their seconds, by the clock and of CPU time. `wait` gets the last one's result."""
    start = time.perf_counter(), time.process_time()
    for _ in range(steps):
        result = step()
    wait(result)
    return [time.perf_counter() - start[0], time.process_time() - start[1]]


def take_turns(turns: dict[Side, Callable[[], Any]], rounds: int) -> dict[Side, np.ndarray]:
    """Each side's [rounds, 2] seconds. In a first round the sides compile, so it is left out."""
    seconds: dict[Side, list[Any]] = {side: [] for side in turns}
    for _ in range(1 + rounds):
        for side, turn in turns.items():
            time.sleep(0.2)  # Idle worker threads spin for a while before they sleep.
            seconds[side].append(turn())
    return {side: np.array(each[1:]) for side, each in seconds.items()}


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


@contextlib.contextmanager
def started(python: str, module: str, work: dict[str, Any], failure: str) -> Iterator[Callable[..., Any]]:
    """Starts a module that calls `serve`. Gives a function that calls a method there, by its name."""
    command, root = [python, "-m", module, json.dumps(work)], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(*request: Any) -> Any:
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\n")
            if not (answer := process.stdout.readline()):
                raise SystemExit(failure)
            return json.loads(answer)

        yield call


def serve(create: Callable[[dict[str, Any]], Any]) -> None:
    """The other end of `started`: answers calls to the methods of `create(work)`."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no answer.
        server = create(json.loads(sys.argv[1]))
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(server, method)(*arguments)), file=answers, flush=True)
