"""How far the host runs ahead of the devices, and what a signal does."""

import logging
import signal
import socket
import threading
import types

import jax
import numpy as np
import pytest

import vit_jax
from tests.runs import tiny
from tests.training.test_runs import steps
from vit_jax.errors import Interrupted
from vit_jax.runtime import checkpoints, guards, hosts, pacing, reporting
from vit_jax.training import loop, sharding


class Device:
    """Runs queued steps one after another, on a clock that moves only while the host waits."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = 0.0
        monkeypatch.setattr(pacing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))

    def launch(self, seconds):
        done = self.busy_until = max(self.now, self.busy_until) + seconds
        return types.SimpleNamespace(
            is_ready=lambda: self.now >= done,
            block_until_ready=lambda: setattr(self, "now", max(self.now, done)),
        )


@pytest.mark.parametrize(("seconds", "queued"), [(1 / 64, 2), (0.75, 1.5), (30, 0)])
def test_queued_work_is_bounded_by_time_and_fast_steps_stay_queued(seconds, queued, monkeypatch):
    device, pacer, ahead = Device(monkeypatch), pacing.Pacer(), []
    for step in range(300):
        pacer.add(device.launch(seconds if step else 60))
        ahead.append(device.busy_until - device.now)
    assert ahead[0] == 0 and max(ahead) == ahead[-1] == queued
    assert pacer.step_seconds == seconds and pacer.is_slow == (seconds == 30)


def test_votes_are_read_at_once_while_steps_are_slow(monkeypatch):
    vote = hosts.Vote(sharding.create_mesh())
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts.jax, "make_array_from_process_local_data", lambda to, x: jax.device_put(x, to))
    assert [vote.cast(value) for value in (1, 0, 0, 0)] == [0, 0, 1, 0]
    assert [vote.cast(value, slow=True) for value in (0, 1, 0, 2, 0)] == [0, 0, 1, 2, 0]
    assert [vote.cast(value) for value in (0, 1, 0, 0)] == [0, 0, 0, 1]


def test_a_signal_is_acknowledged_without_the_main_thread_and_passed_on(monkeypatch):
    said, (ours, event_loops) = threading.Event(), socket.socketpair()
    monkeypatch.setattr(guards.log, "warning", lambda text: "Stopping" in text and said.set())
    event_loops.setblocking(False)
    before = signal.set_wakeup_fd(event_loops.fileno())
    with ours, event_loops:
        try:
            with guards.StopSignals():
                signal.signal(signal.SIGINT, lambda *_: None)  # As if its handler had no turn yet.
                signal.raise_signal(signal.SIGINT)
                assert said.wait(60)
        finally:
            assert signal.set_wakeup_fd(before) == event_loops.fileno()
        assert ours.recv(1) == bytes([signal.SIGINT])


def test_a_signal_during_compilation_stops_before_any_step(tmp_path, monkeypatch):
    def interrupt(text):
        if text.startswith("Compiling"):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop.log, "info", interrupt)
    with pytest.raises(Interrupted, match="before the first step"):
        vit_jax.train(tiny(), tmp_path)
    assert steps(tmp_path) == []


@pytest.mark.parametrize(("during_save", "saved"), [(True, 3), (False, 2)])
def test_a_second_ctrl_c_loses_no_save(during_save, saved, tmp_path, monkeypatch, caplog):
    def interrupt(_, step):
        for _ in range((1 if during_save else 2) * (step == 3)):
            signal.raise_signal(signal.SIGINT)

    def save(self, step, *arguments, real=checkpoints.Saver.save):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
        real(self, step, *arguments)

    monkeypatch.setattr(reporting.Reporter, "advance", interrupt)
    monkeypatch.setattr(checkpoints.Saver, "save", save)
    with caplog.at_level(logging.INFO), pytest.raises(KeyboardInterrupt):
        vit_jax.train(tiny(checkpoint_every=2, keep_checkpoints=1), tmp_path)
    assert steps(tmp_path) == [saved] and np.isfinite(vit_jax.load(tmp_path).params["head"]["bias"]).all()
    assert "Stopping" in caplog.text and "Quitting" in caplog.text
    assert "step 1/6 took" in caplog.text
