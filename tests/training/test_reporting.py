"""What a run prints and logs, and what it does when it cannot."""

import json
import logging
import math

import pytest

import vit_jax
from tests.runs import rows, tiny
from vit_jax import storage
from vit_jax.errors import RunFailed
from vit_jax.runtime import reporting
from vit_jax.runtime.record import Progress
from vit_jax.runtime.reporting import events
from vit_jax.runtime.workdir import Workdir
from vit_jax.training.loop_spec import LoopSpec

PROBE = {"objective.name": "linear_probe", "optimizer.name": "sgd", "optimizer.weight_decay": 0}
PROBE |= {"optimizer.clip_norm": None, "optimizer.learning_rate": 0.1, "optimizer.reference_batch": 4}
PROBE |= {"schedule.decay": "linear", "schedule.warmup_share": 0, "total_steps": 4}


@pytest.mark.parametrize(
    ("log_every", "total_steps", "interval"),
    [(50, 1000, 50), (50, 500, 50), (50, 300, 25), (50, 70, 5), (50, 9, 1), (37, 100, 1), (10, 12, 10)],
)
def test_a_long_interval_shrinks_to_a_divisor_in_a_short_run(log_every, total_steps, interval):
    assert LoopSpec(log_every=log_every).log_interval(total_steps) == interval


@pytest.mark.usefixtures("one_device")
def test_a_short_run_logs_a_curve_and_keeps_its_config(tmp_path):
    vit_jax.train(tiny(log_every=50), tmp_path)
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert json.loads((tmp_path / "config.json").read_text())["log_every"] == 50


def test_the_time_left_is_said_before_the_first_row(tmp_path, caplog):
    reporter = reporting.Reporter(Workdir(tmp_path), 0, 300, 16)
    with caplog.at_level(logging.INFO):
        reporter.forecast(1, 30.0)
        reporter.show_pace(2, 20.0)
    reporter.close()
    assert "the 299 left take 2:29:30" in caplog.text and "2/300: 0.8 images/s, 1:39:20 left" in caplog.text


def test_a_quick_first_step_gives_no_time_left(tmp_path, caplog):
    reporter = reporting.Reporter(Workdir(tmp_path), 0, 300, 16)
    with caplog.at_level(logging.INFO):
        reporter.forecast(1, 0.7)
    reporter.close()
    assert caplog.messages == ["step 1/300 took 0.7 s."]


@pytest.mark.parametrize(("key", "value", "shown"), [("mae", 40.817, "40.82"), ("miou", 0.9, "90.00%")])
def test_the_score_of_numbers_or_masks_is_printed(key, value, shown, tmp_path, caplog):
    reporter = reporting.Reporter(Workdir(tmp_path), 0, 300, 16)
    with caplog.at_level(logging.INFO):
        reporter.write({"step": 50, "train/loss": 1.0, f"validation/{key}": value}, [{}])
    reporter.close()
    assert caplog.messages == [f"step 50/300: loss 1.0000, validation/{key} {shown}"]


@pytest.mark.parametrize(("name", "schedule"), [("moco_v3", "cosine"), ("byol", "constant")])
@pytest.mark.usefixtures("one_device")
def test_the_teachers_momentum_is_printed_and_logged(name, schedule, tmp_path, caplog):
    settings = {
        "name": name,
        "hidden_dim": 8,
        "output_dim": 8,
        "momentum": 0.9,
        "momentum_schedule": schedule,
    }
    with caplog.at_level(logging.INFO):
        vit_jax.train(tiny({f"objective.{key}": value for key, value in settings.items()}), tmp_path)
    cosine = [1 - 0.5 * (1 + math.cos(math.pi * step / 6)) * 0.1 for step in (1, 3, 5)]
    expected, said = (cosine, "rising to 1") if schedule == "cosine" else ([0.9] * 3, "constant")
    assert [row["train/teacher_momentum"] for row in rows(tmp_path)] == pytest.approx(expected)
    assert f"teacher momentum 0.9, {said}" in caplog.text


def test_a_metric_that_a_checkpoints_steps_lack_is_summed_up_from_the_rest():
    progress = Progress(window=[{"loss": 1.0}, {"loss": 3.0, "teacher_momentum": 0.9}])
    assert progress.summarise() == {"train/loss": 2.0, "train/teacher_momentum": 0.9}


def test_each_probes_true_rate_is_printed_and_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        config = tiny(PROBE | {"objective.rate_factors": (0.5, 3)}, need_validation=True)
        summary = vit_jax.train(config, tmp_path)
    peaks, first = [0.2, 1.2], rows(tmp_path)[0]  # 0.1 x 16 / 4 x the factor.
    assert [first[f"train/learning_rate/probe_{i}"] for i in (0, 1)] == pytest.approx([0.15, 0.9])
    assert summary["validation/probe_rate"] == peaks[summary["validation/probe"]]
    tried = json.loads((tmp_path / "evaluation.json").read_text())["validation/rates"]
    assert [(row["learning_rate"], row["peak_rate"]) for row in tried] == [(0.05, 0.2), (0.3, 1.2)]
    assert "sgd at 0.2, 1.2 (a probe each)" in caplog.text
    assert f"probe at the rate {summary['validation/probe_rate']}" in caplog.text


@pytest.mark.usefixtures("one_device")
def test_a_lone_probes_factor_is_obeyed_or_refused(tmp_path, caplog):
    settings = PROBE | {"objective.rate_factors": (0.5,)}
    with pytest.raises(vit_jax.UserError, match="which adamw undoes"):
        vit_jax.train(tiny(settings | {"optimizer.name": "adamw"}), tmp_path / "refused")
    with caplog.at_level(logging.INFO):
        vit_jax.train(tiny(settings), tmp_path / "run")
    assert rows(tmp_path / "run")[0]["train/learning_rate"] == pytest.approx(0.75 * 0.2)
    assert "sgd at 0.2," in caplog.text


@pytest.mark.parametrize("call", ["__init__", "write_scalars", "flush", "close"])
@pytest.mark.parametrize("cause", ["No space left on device", "Input/output error"])
def test_only_a_full_disk_under_the_events_ends_a_run(call, cause, tmp_path, monkeypatch, caplog):
    import tensorflow as tf
    from clu import metric_writers

    def fail(*_):
        raise tf.errors.ResourceExhaustedError(None, None, f"events.out; {cause}")

    def use():
        writer = events.Events(storage.Path(tmp_path))
        for step in (1, 2):
            writer.write({"step": step, "train/loss": 1.0})
        writer.close()

    monkeypatch.setattr(metric_writers.SummaryWriter, call, fail)
    if "space" in cause:
        with pytest.raises(RunFailed, match="is full"):
            use()
    else:
        use()
        assert caplog.text.count(cause) == 1


@pytest.mark.usefixtures("one_device")
def test_a_trace_that_the_end_of_the_run_cuts_short_is_written(tmp_path):
    vit_jax.train(tiny(profile_at=0), tmp_path)
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
