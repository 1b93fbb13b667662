"""The speed that a run reports is that of its steps alone, by a clock that only the test moves."""

import json
import re
import types

import pytest

import vit_jax
from tests.runs import tiny
from vit_jax.evaluation import built_in
from vit_jax.runtime import checkpoints, hosts, pacing, reporting
from vit_jax.training import loop, phases


@pytest.mark.usefixtures("one_device")
def test_saves_evaluations_and_compilation_are_not_counted(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "vit_jax")
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = clock.monotonic = lambda: clock.now
    for module in (loop, pacing, reporting):
        monkeypatch.setattr(module, "time", clock)

    def takes(owner, name, seconds, later=None):
        real, durations = getattr(owner, name), iter([seconds])

        def slowly(*arguments):
            clock.now += next(durations, seconds if later is None else later)
            return real(*arguments)

        monkeypatch.setattr(owner, name, slowly)

    takes(pacing.Pacer, "add", 16)  # A step of 16 images, so slow that lines come between the rows too.
    takes(checkpoints.Saver, "save", 100)
    takes(built_in.Classify, "__call__", 200)
    takes(phases.Compiler, "finish", 300)
    takes(hosts.Vote, "cast", 400, later=0)  # The first vote of several hosts compiles.
    summary = vit_jax.train(tiny(total_steps=30, log_every=3, checkpoint_every=7, eval_every=10), tmp_path)

    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert {row["speed/images_per_second"] for row in [*logged, summary]} == {1.0}
    shown = re.findall(r"([\d.,]+) images/s", caplog.text)
    assert len(shown) > len(logged) and set(shown) == {"1.0"}
    assert summary["seconds"] > 30 * 16 + 5 * 100 + 3 * 200 + 300
