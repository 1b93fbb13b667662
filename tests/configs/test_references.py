"""A key that a config derives from another follows whatever changes that other."""

import copy
import pickle
import re

import pytest
from ml_collections import ConfigDict, FieldReference

from vit_jax import UserError, cli, configs, experiment, load_config
from vit_jax.experiment.recipe import read_recipe
from vit_jax.settings.sweep_format import expand, grid, sweep

WARMUP = "schedule.warmup_steps"
FILE = """
from vit_jax.configs import quickstart

def get_config(share=10):
    config = quickstart.get_config()
    config.schedule.warmup_steps = config.get_ref("total_steps") // share
    config.eval_every = config.schedule.get_ref("warmup_steps") * 2.0
    return config
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    return str(tmp_path / "mine.py")


def test_flags_reach_the_recipe(mine, monkeypatch):
    def train(config, workdir, **_):
        assert read_recipe(config).values["schedule"]["warmup_steps"] == 5
        assert repr(config.eval_every) == "10"
        return {"step": 50, "train/loss": 1.0, "best": None}

    monkeypatch.setattr(experiment, "train", train)
    assert cli.main(["train", f"--config={mine}", "--config.total_steps=50"]) == 0


def test_references_outlive_reloading_and_copying_and_an_explicit_value_wins(mine):
    first = load_config(mine)
    for again in (load_config(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert load_config(again, {"total_steps": 70})[WARMUP] == 7
        again.total_steps = 30
        assert (again[WARMUP], again.eval_every, first[WARMUP]) == (3, 6, 100)
    for overrides in ({WARMUP: 1, "total_steps": 70}, {"total_steps": 70, WARMUP: 1}):
        pinned = load_config(load_config(first, overrides), {"total_steps": 90})
        assert (pinned.total_steps, pinned[WARMUP], pinned.eval_every) == (90, 1, 2)


def test_other_ways_to_write_a_reference():
    plain = ConfigDict({"schedule": {}, "total_steps": 100})
    plain.schedule.warmup_steps = (plain.get_ref("total_steps") * 1).to_float().to_int() // 10
    plain.eval_every = plain.get_ref("total_steps")
    steps, complete = FieldReference(100), configs.defaults()
    complete.total_steps, complete.eval_every, complete.schedule.warmup_steps = steps, steps, steps // 10
    for given in (plain, complete, {"total_steps": steps, "eval_every": steps, WARMUP: steps // 10}):
        config = load_config(given, {"total_steps": 50})
        assert (config.eval_every, config[WARMUP], given["total_steps"]) == (50, 5, 100)
        assert load_config(given, {"eval_every": 7}).total_steps == 100


def test_epochs_unset_total_steps_unless_it_follows_them(mine):
    config = load_config("quickstart", {"epochs": 2})
    config.total_steps = config.get_ref("epochs") * 6400 // config.get_ref("batch_size")
    assert load_config(config, {"epochs": 3, "batch_size": 32}).total_steps == 600
    with pytest.raises(UserError, match="that is now unset") as raised:
        load_config(mine, {"epochs": 3})
    cure = dict(re.findall(r"--config\.(\S+)=(\S+)", str(raised.value)))
    assert read_recipe(load_config(mine, {"epochs": 3, **cure})).schedule.warmup_steps is None
    assert load_config(mine, {"epochs": 3, WARMUP: 5}).eval_every == 10


def test_a_reference_that_fails_names_its_key():
    config = load_config("quickstart")
    config.log_every = config.get_ref("batch_size") / config.get_ref("keep_checkpoints")
    config.keep_checkpoints = 2
    for value, words in ((0, "division by zero"), (5, "whole number")):
        with pytest.raises(
            UserError, match=f"log_every from batch_size=64, keep_checkpoints={value}.*{words}"
        ):
            load_config(config, {"keep_checkpoints": value})


def warmups(config, overrides=None):
    return [trial.config[WARMUP] for trial in expand(load_config(config, overrides))]


def test_sweep_trials(mine):
    lengths = grid({"total_steps": [40, 80]})
    assert warmups(sweep(mine, lengths)) == warmups(sweep(load_config(mine), lengths)) == [4, 8]
    assert warmups(sweep(mine, lengths), {"total_steps": 20}) == [2]
    assert warmups(sweep(mine, lengths), {WARMUP: 100}) == [100, 100]
    assert warmups(sweep(mine, [{"total_steps": 40, WARMUP: 9}, {}])) == [9, 100]

    shares = grid({"args.share": [2, 4]})
    assert warmups(sweep(mine, grid(shares, lengths))) == [20, 40, 10, 20]
    assert warmups(sweep(mine, shares, shared={"total_steps": 40})) == [20, 10]
    assert warmups(sweep(mine, shares), {"total_steps": 40}) == [20, 10]
    changed = sweep(mine, grid({"args.share": [2]}, lengths))
    changed.schedule.warmup_steps = changed.get_ref("total_steps") - 1
    assert warmups(changed) == [39, 79]
