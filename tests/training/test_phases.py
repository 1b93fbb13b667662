"""Runs whose image size, augmentation or patch dropout changes on the way."""

import json
import logging
import signal
import threading

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.runs import on_one_device, rows, tiny
from tests.training.test_processes import finish, start_hosts
from tests.training.test_runs import everything, steps, stop_after
from tests.trees import assert_close
from vit_jax import data, experiment, precision
from vit_jax.errors import Interrupted, RunFailed, UserError
from vit_jax.experiment import run
from vit_jax.experiment.phase_input import PhaseInput
from vit_jax.runtime import hardware, reporting
from vit_jax.runtime.workdir import Workdir
from vit_jax.training import phases
from vit_jax.training.stability import StabilityWatch

# Steps 1 and 2 have 4 patches, 3 to 5 have 8 of the 16, and 6 has them all.
PHASED = {
    "model.patch_size": 2,
    "model.patch_dropout": 0.5,
    "augment.crop": "pad",
    "augment.padding": 1,
    "schedule.phases": ("0.33 image_size=4 model.patch_dropout=0",),
    "log_every": 3,
}


def flops(patches, kept):
    """Of one image through the tiny model's one block, forward and back."""
    tokens, width = kept + 1, 16
    return 6 * (patches * 4 * width + 6 * tokens * width**2 + 2 * tokens**2 * width)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    with on_one_device():
        vit_jax.train(tiny(PHASED), workdir)
    return workdir


def summary_of(workdir):
    return json.loads((workdir / "summary.json").read_text())


@pytest.mark.usefixtures("one_device")
def test_resuming_before_at_and_after_a_change_is_exact(whole, tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.INFO):
        for step in (1, 2, 3):
            stop_after(step, tiny(PHASED), tmp_path, monkeypatch)
        vit_jax.train(tiny(PHASED), tmp_path)
    assert_close(everything(tmp_path), everything(whole), 0)
    assert rows(tmp_path) == rows(whole)
    assert summary_of(tmp_path)["exaflops"] == summary_of(whole)["exaflops"]
    assert [line for line in caplog.messages if "begins" in line] == [
        "step 2/6: phase 2 of 3 begins, with the config's own values.",
        "step 5/6: phase 3 of 3 begins, with model.patch_dropout=0.0.",
    ]
    assert "steps 1 to 2: image_size=4 model.patch_dropout=0.0; " in caplog.text


def test_eight_sharded_devices_match_one(whole, tmp_path):
    vit_jax.train(tiny(PHASED | {"mesh.fsdp": 2, "mesh.tensor": 2}), tmp_path)
    assert [row["train/loss"] for row in rows(tmp_path)] == pytest.approx(
        [row["train/loss"] for row in rows(whole)], rel=1e-5
    )
    assert_close(*(everything(each)["optimizer"] for each in (tmp_path, whole)), 1e-4)


def test_compute_is_the_sum_over_the_phases(whole):
    expected = 16 * (2 * flops(4, 4) + 3 * flops(16, 8) + flops(16, 16))
    summary = summary_of(whole)
    assert summary["exaflops"] == expected / 1e18
    assert [(each["first_step"], each["last_step"]) for each in summary["phases"]] == [(1, 2), (3, 5), (6, 6)]
    assert experiment.training_flops(tiny(PHASED | {"data.channels": 1})) == expected


def test_the_weights_are_those_of_the_configs_own_model(whole):
    about = json.loads((whole / "checkpoints/6/_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    assert (
        about["weights"]["preprocessing"]["size"] == [8, 8]
        and about["weights"]["model"]["position_grid"] == []
    )
    assert about["arrays"]["params/backbone/position/grid"]["shape"] == [4, 4, 16]


@pytest.mark.usefixtures("one_device")
def test_a_longer_run_moves_the_changes_and_counts_the_steps_as_they_were_run(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "peak_flops", lambda _: 1e9)
    stop_after(3, tiny(PHASED), tmp_path, monkeypatch)
    summary = vit_jax.train(tiny(PHASED, total_steps=12, allow_changes=True), tmp_path)
    # Step 3 had been run at the full size. Step 4 is now in the first phase.
    assert summary["exaflops"] == 16 * (3 * flops(4, 4) + 8 * flops(16, 8) + flops(16, 16)) / 1e18
    assert summary["speed/utilisation"] == pytest.approx(
        summary["speed/images_per_second"] * (2 * flops(16, 8) + flops(16, 16)) / 3 / 1e9
    )


@pytest.mark.usefixtures("one_device")
def test_a_last_phase_that_does_not_fit_stops_the_run_at_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(
        phases,
        "_memory_limit",
        lambda step: (
            10**9 if step.objective.task.model.patch_dropout or step.objective.task.image_shape[0] == 4 else 1
        ),
    )
    with pytest.raises(RunFailed, match=r"(?s)Out of memory.*From step 6 on, with model.patch_dropout=0"):
        vit_jax.train(tiny(PHASED, checkpoint_every=1), tmp_path)
    assert steps(tmp_path) == []


@pytest.mark.usefixtures("one_device")
def test_each_step_is_traced_once_and_a_signal_ends_the_wait_for_later_ones(tmp_path, monkeypatch):
    traced, ready = [], []

    def trace(phase, *arguments, real=phases.trace):
        traced.append(phase.start)
        return real(phase, *arguments)

    def check_fit(phase, _):
        ready.append(phase.start)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(phases, "trace", trace)
    monkeypatch.setattr(phases, "_check_fit", check_fit)
    with pytest.raises(Interrupted, match="before the first step"):
        vit_jax.train(tiny(PHASED), tmp_path)
    assert traced == [0, 2, 5] and ready == [0]


@pytest.mark.usefixtures("one_device")
def test_a_run_that_fails_before_its_loop_drops_the_steps_that_wait(tmp_path, monkeypatch):
    threads, has_failed = [], threading.Event()

    def compile_slowly(*_):
        threads.append(threading.current_thread())
        has_failed.wait(60)

    def fail(*_):
        raise UserError("These weights do not fit.")

    monkeypatch.setattr(phases, "_MOST_AT_ONCE", 1)
    monkeypatch.setattr(phases.Compiler, "_compile", compile_slowly)
    monkeypatch.setattr(run, "_start", fail)
    with pytest.raises(UserError, match="do not fit"):
        vit_jax.train(tiny(PHASED), tmp_path)
    has_failed.set()
    threads[0].join(10)
    assert len(threads) == 1


@pytest.mark.parametrize(("asked", "kept"), [("fastest", "float32"), ("auto", "auto")])
def test_only_a_float32_that_fastest_chose_outlasts_a_resume(asked, kept, monkeypatch):
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: False)
    built = experiment.abstract_run(tiny({"execution.dtype": asked}), jax.devices()[:1])
    assert (built.task.execution.dtype, built.decisions.dtype) == ("float32", kept)


@pytest.mark.usefixtures("one_device")
def test_a_finished_phase_lets_go_of_its_program(tmp_path):
    def count(_):
        counts.append(sum(each.hlo_modules()[0].name == "jit__step" for each in client.live_executables()))

    client, counts = jax.devices()[0].client, []
    vit_jax.train(tiny(PHASED, log_every=2), tmp_path, callbacks=[count])
    assert np.diff(counts).tolist() == [-1, -1]


def batches_of(settings, split=None, start=0):
    built = experiment.abstract_run(tiny({"data.channels": 1, **settings}), jax.devices()[:1])
    split = split or data.open_source(built.recipe.data, image_size=(8, 8)).splits["train"]
    pipeline = PhaseInput(split, built.task.preprocessing, batch_size=16, seed=0)
    return list(pipeline.chained(built.phases, start))


@pytest.mark.parametrize("crop", ["none", "inception"])
def test_the_examples_come_in_the_order_of_a_run_without_phases(crop):
    plain = batches_of({})
    phased = batches_of({"schedule.phases": f"0.33 image_size=4 augment.crop={crop}, 0.33 image_size=12x4"})
    assert [batch["views"][0].shape[1:3] for batch in phased] == [(4, 4)] * 2 + [(12, 4)] * 2 + [(8, 8)] * 2
    assert_close([batch["index"] for batch in phased], [batch["index"] for batch in plain], 0)
    assert_close(phased[4:], plain[4:], 0)


@pytest.mark.parametrize(
    "settings", [{}, {"augment.crop": "pad", "augment.padding": 2}, {"preprocess.interpolation": "area"}]
)
def test_small_arrays_are_resized_whole_as_pillow_does_it(settings):
    plain, phased = (batches_of(settings | {"schedule.phases": x})[0] for x in ((), "1 image_size=4x6"))
    resample = Image.Resampling.BOX if "preprocess.interpolation" in settings else Image.Resampling.BILINEAR
    expected = [Image.fromarray(image[..., 0]).resize((6, 4), resample) for image in plain["views"][0]]
    assert np.abs(phased["views"][0][..., 0].astype(int) - np.stack(expected)).max() <= 1


def test_the_padding_shrinks_with_images_that_are_decoded():
    white = {"train": [(np.full((20, 20, 1), 255, np.uint8), number % 2) for number in range(32)]}
    spec = experiment.recipe.read_recipe(tiny({"data.source": data.sources.FROM_PYTHON})).data
    settings = {"image_size": 16, "augment.crop": "pad", "schedule.phases": "1 image_size=8"}
    batches = batches_of(settings, data.open_source(spec, data=white).splits["train"])
    views = np.concatenate([batch["views"][0] for batch in batches])
    assert set((views.max(axis=(2, 3)) == 0).sum(axis=1)) == {0, 1, 2}  # Black rows, of a padding of 4 at 16.


def test_a_later_phases_broken_augmentation_fails_at_the_start(tmp_path):
    config = tiny({"schedule.phases": f"0.5 augment.flip=True, 0.5 augment.host=({__name__}:Broken)"})
    with pytest.raises(UserError, match="must return uint8"):
        vit_jax.train(config, tmp_path, callbacks=[lambda _: pytest.fail("It began to train.")])


class Broken(data.augment.base.HostOperation):
    def __call__(self, rng, image):
        return None


def test_the_time_left_goes_by_the_work_that_is_left(tmp_path, caplog):
    def work_until(step):  # After 100 steps, each costs four times as much.
        return step + 3 * max(0, step - 100)

    reporter = reporting.Reporter(Workdir(tmp_path), 0, 200, 16, work_until=work_until)
    with caplog.at_level(logging.INFO):
        reporter.forecast(1, 1.0)
        # These 20 steps took 10 x 1 and 10 x 4 seconds.
        reporter.write({"step": 110, "train/loss": 1.0, "speed/images_per_second": 16 / 2.5}, [{}] * 20)
    reporter.close()
    assert "the 199 left take 08:19" in caplog.text and "06:00 left" in caplog.text


@pytest.mark.parametrize(("changes", "kinds"), [((), ["spike", "dip"]), ((30,), [])])
def test_a_change_of_phase_is_not_taken_for_instability(changes, kinds):
    warnings = []
    watch = StabilityWatch(0, warnings, changes, queued=15)
    for step, gradient, knn in [(30, 1, 0.8), (40, 20, 0.8), (50, 20, 0.6)]:
        row = {"step": step, "monitor/knn": knn, "monitor/count": 1000}
        watch.observe(row, [{"gradient_max/first_layer": gradient}] * (30 if step == 30 else 10))
    assert [warning["kind"] for warning in warnings] == kinds


@pytest.mark.slow
def test_two_hosts_match_one_device(whole, tmp_path):
    logs = finish(start_hosts(tmp_path, PHASED, devices=1), 0, 0)
    assert "phase 3 of 3 begins" in logs[0] and "begins" not in logs[1]
    assert_close(rows(tmp_path), rows(whole), 1e-4)
