"""The dry run's steps, hours and warnings."""

import re

import pytest

from tests.launch.cloud import ZONE
from tests.runs import tiny
from vit_jax import cli, load_config
from vit_jax.experiment import plan
from vit_jax.launch import forecast
from vit_jax.launch.request import Job, Machines, Policy, Request

PLACE = ["--workdir=gs://bucket/demo", f"--zone={ZONE}"]
TOO_BIG = ["--config=benchmark", "--config.model.depth=4", "--config.batch_size=16384", "--tpu=v5e-4", *PLACE]


def request(slices=1, sweep=False, **policy):
    return Request("demo", Machines("v5e-16", slices=slices), Job("", "", sweep=sweep), Policy(**policy))


def figures(text):
    found = re.search(r"Rough estimate: (\S+) hours and (\S+) chip-hours", text)
    return [float(figure.replace(",", "")) for figure in found.groups()]


@pytest.mark.slow
def test_the_dry_run_shows_the_steps_and_the_plans_hours(capsys):
    config, data = "pretrain:model=B/16,dataset=imagenet", "--config.data.data_dir=gs://bucket/tfds"
    assert cli.main(["launch", f"--config={config}", data, "--tpu=v5e-64", *PLACE, "--dry-run"]) == 0
    printed, report = (
        capsys.readouterr().out,
        plan.plan_training(load_config(config), "v5e-64", basis="rough"),
    )
    assert "1 run of 93,835 steps of 4,096 images" in printed and "WARNING" not in printed
    assert figures(printed) == pytest.approx([report["hours"], report["chip_hours"]], rel=0.05)


@pytest.mark.parametrize("slices", [[], pytest.param(["--slices=2", "--queued"], marks=pytest.mark.slow)])
def test_a_step_that_will_not_fit_is_warned_of_with_flags_that_cure_it(capsys, slices):
    assert cli.main(["launch", *TOO_BIG, *slices, "--dry-run"]) == 0
    cure = re.search(r"will probably not fit on v5e-4.* It should fit with (.*)", capsys.readouterr().out)[1]
    assert cli.main(["launch", *TOO_BIG, *slices, *cure.split(), "--dry-run"]) == 0
    assert "not fit" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_real_launch_warns_too_and_goes_on(lab, cloud, gcloud, capsys):
    cloud.hosts = 1
    lab.trainer("")
    assert cli.main(["launch", *TOO_BIG, "--poll_seconds=0.03"]) == 0
    assert "will probably not fit" in capsys.readouterr().err


def test_a_sweep_takes_as_long_as_its_slowest_slice_and_plans_few_of_its_trials(monkeypatch):
    planned, real = [], plan.plan_training
    monkeypatch.setattr(plan, "plan_training", lambda *a, **k: planned.append(real(*a, **k)) or planned[-1])
    trials = [tiny(seed=seed, total_steps=(3 - seed % 2 * 2) * 10**7) for seed in range(40)]
    made = forecast.make(request(slices=2, sweep=True, max_hours=0.01), trials)
    (report,) = planned
    assert "40 trials, 800,000,000 steps in all" in made.summary
    expected = [20 * report["hours"], 20 * report["chip_hours"] * 4 / 3]
    assert figures(made.summary) == pytest.approx(expected, rel=0.05)
    assert "will not finish within --max_hours=0.01" in made.warnings[0]


@pytest.mark.slow
def test_the_shapes_that_are_not_planned_are_scaled_from_those_that_are(monkeypatch):
    trials = [
        load_config("benchmark", {"model.depth": depth, "total_steps": 10**6}) for depth in (3, 2, 4, 5)
    ]
    exact = forecast.make(request(sweep=True), trials)
    monkeypatch.setattr(forecast, "MOST_PLANS", 2)
    scaled = forecast.make(request(sweep=True), trials)
    assert "Of the 4 shapes of step, 2 were planned" in scaled.summary
    assert figures(scaled.summary) == pytest.approx(figures(exact.summary), rel=0.2)


def test_a_sweep_with_one_step_too_large_is_warned_of_and_still_estimated():
    made = forecast.make(request(sweep=True), [tiny(), tiny(image_size=256, batch_size=2**20)])
    assert ["will probably not fit" in warning for warning in made.warnings] == [True]
    assert "once they fit" in made.summary


@pytest.mark.parametrize(
    "overrides, words",
    [
        ({"total_steps": None, "epochs": 3, "data.num_examples": None}, "--config.data.num_examples"),
        ({"model.name": None, "init_from": "hf:not/downloaded"}, "comes from init_from"),
    ],
)
def test_what_cannot_be_known_is_not_guessed(overrides, words):
    summary = forecast.make(request(), [tiny(overrides)]).summary
    assert words in summary and "Rough" not in summary
