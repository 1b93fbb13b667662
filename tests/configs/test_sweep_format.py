"""How sweeps are written, and what they expand into."""

import json
import statistics

import pytest

from vit_jax import UserError, configs
from vit_jax.settings.sweep_format import draws, expand, grid, log_uniform, sweep, uniform, zipped

RATE = "optimizer.learning_rate"


def trials(config, overrides=None):
    return expand(configs.load_config(config, overrides))


def test_grids_and_zips_combine():
    assert grid({"a": [1, 2]}, zipped({"b": [3, 4], "c": [5, 6]})) == [
        {"a": 1, "b": 3, "c": 5},
        {"a": 1, "b": 4, "c": 6},
        {"a": 2, "b": 3, "c": 5},
        {"a": 2, "b": 4, "c": 6},
    ]


def test_draws_follow_their_distributions_and_stay_put_as_the_search_grows():
    drawn = draws(600, {"a": log_uniform(1e-5, 1e-1), "b": uniform(2, 4), "c": ["x", "y", "z"]})
    assert all(1e-5 <= one["a"] <= 1e-1 and 2 <= one["b"] <= 4 for one in drawn)
    assert statistics.fmean(one["a"] < 1e-3 for one in drawn) == pytest.approx(0.5, abs=0.07)
    assert statistics.fmean(one["b"] for one in drawn) == pytest.approx(3, abs=0.1)
    assert {one["c"] for one in drawn} == {"x", "y", "z"}
    assert draws(5, {"b": uniform(2, 4)}) == [{"b": one["b"]} for one in drawn[:5]]
    assert draws(5, {"b": uniform(2, 4)}, seed=1) != draws(5, {"b": uniform(2, 4)})


def test_every_trial_runs_with_every_seed_and_has_validation_data():
    found = trials(sweep("quickstart", grid({RATE: [0.1, 0.2]}), seeds=(3, 4)))
    expected = [(0.1, 3), (0.1, 4), (0.2, 3), (0.2, 4)]
    assert [(t.config[RATE], t.config.seed) for t in found] == expected
    assert [(t.settings[RATE], t.seed) for t in found] == expected
    assert all(t.config.need_validation and not configs.is_sweep(t.config) for t in found)
    assert len({t.id for t in found}) == 4


def test_an_id_depends_on_the_trials_own_recipe_alone():
    (one,) = trials(sweep("quickstart", grid({RATE: [0.2]})))
    grown = sweep("quickstart", grid({RATE: [0.1, "0.2"], "batch_size": [64, 32]}))
    assert trials(grown, {"log_every": 7, "mesh.fsdp": 2})[2].id == one.id
    for change in ({"total_steps": 5}, {"data.source": "synthetic"}, {"evaluators.fewshot": "5"}):
        assert trials(grown, change)[2].id != one.id
    assert len(trials(sweep("quickstart", grid({"execution.remat": ["none", "full"]})))) == 2


def test_arguments_bring_their_row_and_overrides_reach_every_trial():
    config = sweep("pretrain:dataset=jft", grid({"args.model": ["B/16", "L/16"]}), shared={"epochs": 7})
    config.batch_size = 256
    found = [(t.config.model.pre_logits, t.config[RATE], t.config.batch_size) for t in trials(config)]
    assert found == [(768, 8e-4, 256), (1024, 4e-4, 256)]
    # The override equals the base's own value, and must still reach L/16, however often it is reloaded.
    reloaded = configs.load_config(config, {RATE: "8e-4"})
    assert [t.config[RATE] for t in trials(json.loads(json.dumps(configs.as_json(reloaded))))] == [8e-4, 8e-4]


def test_overriding_a_swept_key_pins_it():
    config = sweep("quickstart", grid({RATE: [0.1, 0.2], "batch_size": [8, 16]}), seeds=(0, 1))
    found = trials(config, {RATE: "0.5", "seed": "9"})
    assert [(t.settings, t.seed, t.config[RATE]) for t in found] == [
        ({"batch_size": 8}, 9, 0.5),
        ({"batch_size": 16}, 9, 0.5),
    ]
    assert [t.seed for t in trials(config, {"sweep.seeds": "5,6,7"})][:3] == [5, 6, 7]


def test_a_plain_dict_can_be_a_sweep():
    found = trials({"total_steps": 3, "sweep": {"trials": [{RATE: 1}, {RATE: 2}], "seeds": range(2)}})
    assert [(t.config[RATE], t.config.total_steps) for t in found] == [(1, 3), (1, 3), (2, 3), (2, 3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grid({RATE: 0.1}), "list of values"),
        (lambda: grid({"model.name": "B/16"}), "list of values"),
        (lambda: grid({RATE: []}), "list of values"),
        (lambda: grid({RATE: [1]}, {RATE: [2]}), "Two axes"),
        (lambda: zipped({"a": [1], "b": [1, 2]}), "a has 1, b has 2"),
        (lambda: log_uniform(0, 1), "0 < low"),
        (lambda: sweep("quickstart", {RATE: [1, 2]}), "as `grid` makes"),
        (lambda: sweep("quickstart", metric="eval/accuracy"), "test data must not"),
        (lambda: sweep("quickstart_sweep"), "another sweep"),
        (lambda: trials(sweep("quickstart", [{"learning_rate": 1}])), RATE),
        (lambda: trials(sweep("quickstart", [{RATE: "fast"}])), "must be a number"),
        (lambda: trials(sweep("pretrain", [{"args.modle": "B/16"}])), "'model'"),
        (lambda: trials(sweep({"epochs": 1}, [{"args.model": "B/16"}])), "config's name"),
        (lambda: trials(sweep("quickstart", [{"seed": 1}], seeds=(2,))), "one place"),
        (lambda: trials("quickstart_sweep", {"sweep.seed": "1"}), "sweep.seeds"),
        (lambda: trials({"sweep": {"trails": [{}]}}), "'trials'"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_sweep_that_began_with_dino_keeps_its_trials():
    rates = grid({"optimizer.learning_rate": [1e-5, 3e-5]})
    shared = {"data.source": "digits", "evaluators.knn": True}
    config = sweep("ssl_adapt", rates, metric="validation/knn", shared=shared)
    released = ["1bee1245f4", "ddc090337f"]
    trials = expand(config, released[:1])
    assert [(trial.id, trial.config.objective.name) for trial in trials] == [
        (id_, "dino") for id_ in released
    ]
    assert {trial.config.objective.name for trial in expand(config)} == {"dinov2"}
