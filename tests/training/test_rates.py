"""Runs that differ only in their rates, weight decay or seed share their programs."""

import jax
import optax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import vit_jax
from tests import learners
from tests.runs import TINY, rows
from tests.trees import assert_close
from vit_jax.runtime import compilation
from vit_jax.runtime.workdir import Workdir, read_checkpoint
from vit_jax.settings import sweep_format
from vit_jax.studies import sweep

ONE = {
    "optimizer.learning_rate": 0.01,
    "schedule.start_rate": 0.0,
    "schedule.end_rate": 0.0,
    "optimizer.rate_multipliers": ("head=1",),
    "optimizer.layer_decay": 1.0,
    "optimizer.weight_decay": 0.0,
}
OTHER = {
    "optimizer.learning_rate": 0.03,
    "schedule.start_rate": 0.02,
    "schedule.end_rate": 0.01,
    "optimizer.rate_multipliers": ("head=3",),
    "optimizer.layer_decay": 0.5,
    "optimizer.weight_decay": 0.4,
}


def halves_its_decay(learning_rate, weight_decay=0.0):
    decays = isinstance(weight_decay, float) and weight_decay > 0
    decay = optax.add_decayed_weights(weight_decay / 2) if decays else optax.identity()
    return optax.chain(decay, optax.sgd(learning_rate))


def reads_its_rate(learning_rate, weight_decay=0.0):
    return optax.sgd(max(float(learning_rate(1)), weight_decay / 100))


def keeps_its_rate(learning_rate, weight_decay=0.0):
    return optax.inject_hyperparams(optax.adamw)(learning_rate, weight_decay=weight_decay)


def program(settings):
    return learners.learner({"schedule.warmup_steps": 2, **settings}).step.lower().as_text()


@pytest.mark.parametrize(
    ("name", "decay"),
    [("adamw", "cosine"), ("sgd", "step"), ("lamb", "linear"), ("lars", "constant"), ("muon", "cosine")],
)
def test_the_step_is_one_program(name, decay):
    shared = {"optimizer.name": name, "schedule.decay": decay}
    shared |= {"schedule.end_rate": 0.0} if decay in ("step", "constant") else {}
    assert program(ONE | shared) == program(OTHER | shared)


def test_so_it_is_with_a_final_weight_decay():
    key = "optimizer.final_weight_decay"
    assert program(ONE | {key: 0.0}) == program(OTHER | {key: 0.2}) != program(OTHER)


def test_so_it_is_for_the_rates_of_a_users_optimizer():
    shared = {"optimizer.name": "optax:lion", "optimizer.weight_decay": 0.1}
    assert program(ONE | shared) == program(OTHER | shared)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.name": "sgd", "optimizer.final_weight_decay": 0.1},
        *(
            {"optimizer.name": f"{__name__}:{f.__name__}"}
            for f in (halves_its_decay, reads_its_rate, keeps_its_rate)
        ),
    ],
)
def test_the_updates_are_those_that_constants_give(settings):
    learner = learners.learner(OTHER | {"schedule.warmup_steps": 2} | settings)
    state = learners.random_state(learner)
    params = {name: x for name, x in learner.trainable(state.params).items() if name.endswith("kernel")}

    def updates(optimizer):
        def update(held, _):
            return optimizer.update(params, held, params)[::-1]

        return jax.lax.scan(update, learner.rates.constant.optimizer.init(params), length=10)[1]

    found = jax.jit(lambda rates: updates(learner.rates.rule(rates).optimizer))(state.rates)
    assert_close(found, updates(learner.rates.constant.optimizer))


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts them, with an empty cache for which every program is too quick to be worth keeping."""
    events = []

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    settings = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 1e6}
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    jax.monitoring.register_event_listener(listen)
    yield lambda: events.count("compile_requests_use_cache") - events.count("cache_hits")
    jax.monitoring.unregister_event_listener(listen)
    apply(before)


@pytest.mark.usefixtures("one_device")
def test_a_sweep_compiles_for_its_first_trial_only(compilations, tmp_path, monkeypatch):
    counts = []

    def run_trial(*arguments, real=sweep._run_trial):
        before, summary = compilations(), real(*arguments)
        counts.append(compilations() - before)
        return summary

    monkeypatch.setattr(sweep, "_run_trial", run_trial)
    config = sweep_format.sweep("quickstart", [ONE, OTHER], seeds=(0, 1), shared=TINY)
    trials = sweep.run(config, tmp_path / "sweep")["trials"]
    assert counts[0] >= 3 and counts[1:] == [0, 0, 0]
    assert len({trial["summary"]["train/loss"] for trial in trials}) == 4

    last = tmp_path / "sweep" / trials[-1]["workdir"]
    with compilation.without_cache():
        vit_jax.train(str(last / "config.json"), tmp_path / "alone")
    assert rows(tmp_path / "alone") == rows(last)
    alone, in_sweep = (
        read_checkpoint(Workdir(each).checkpoint(6)).arrays for each in (tmp_path / "alone", last)
    )
    assert alone == in_sweep and not any(name.startswith("rates") for name in alone)
