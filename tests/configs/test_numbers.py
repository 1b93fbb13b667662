"""Numbers that make no sense get a message, wherever they are typed."""

import math
import typing

import pytest

from tests import runs
from tests.evaluation.support import refusal
from vit_jax import UserError, experiment, load_config
from vit_jax.settings import schema
from vit_jax.settings.sweep_format import expand, log_uniform, sweep, uniform

LIMITS = ("optimizer.clip_norm", "checkpoint_minutes", "augment.antialias_above")
NUMERIC = [
    n for n, key in schema.keys().items() if {key.kind, *typing.get_args(key.kind)} & {int, float, object}
]


@pytest.mark.parametrize("value", ["inf", "-inf", "nan", "1e999", math.inf, math.nan])
def test_no_key_takes_a_number_that_is_not_finite(value):
    assert len(NUMERIC) > 80
    for name in NUMERIC:
        if name not in LIMITS or float(value) != math.inf or value == "1e999":
            with pytest.raises(UserError, match=f"{name} must be a finite number"):
                load_config({name: value})


def test_nor_in_a_list_an_argument_or_a_sweep():
    for make in (
        lambda: load_config("quickstart", {"preprocess.mean": "(0.5, 1e999, 0.5)"}),
        lambda: load_config("quickstart", {"preprocess.std": "1,nan,1"}),
        lambda: load_config("quickstart", {"total_steps": "1e30"}),
        lambda: expand(sweep("quickstart", [{"epochs": math.inf}])),
        lambda: uniform(0, math.inf),
        lambda: log_uniform(1, math.inf),
    ):
        with pytest.raises(UserError, match="finite"):
            make()
    with pytest.raises(UserError, match="argument epochs must be"):
        load_config("pretrain:epochs=inf")


def test_infinity_turns_a_limit_off():
    config = runs.tiny(dict.fromkeys(LIMITS, "inf"))
    assert [load_config(config)[name] for name in LIMITS] == [math.inf] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, -1) for name in ("norm_eps", "group_norm_eps", "conv_eps", "width_factor", "units")),
        *(("width_factor", 0), ("units", "2,0")),
    ],
)
def test_senseless_models(name, value):
    with pytest.raises(UserError, match=f"model.{name} must be"):
        experiment.check(runs.tiny({f"model.{name}": value}))


@pytest.mark.parametrize(
    "flag", ["--l2=inf", "--temperature=nan", "--rates=0.1,inf", "--num_heads=-1", "--num_processes=0"]
)
def test_flags(flag, capsys):
    assert f"{flag.partition('=')[0]} must be" in refusal(capsys, "eval", "--weights=w", "--data=d", flag)
