"""`plan` with no compiler: the counts against arithmetic by hand, and the result against the compiler's."""

import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks import rough_plan
from vit_jax import cli
from vit_jax.cli.plan import describe
from vit_jax.experiment import plan as planner
from vit_jax.planning import rough, slices

ROWS = rough_plan.compiler_rows()
QUICK = {("B/16", "v6e-4"), ("S/16", "v5e-4")}


def test_the_docs_still_give_the_rows_to_compare_with():
    assert len(ROWS) == 18 and sum(not row.is_fitted for row in ROWS) == 6
    assert {(row.model, row.tpu) for row in ROWS} >= QUICK


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[] if (row.model, row.tpu) in QUICK else pytest.mark.slow) for row in ROWS],
    ids=lambda row: f"{row.model} {row.tpu}",
)
def test_it_is_near_the_compilers_estimate(row):
    report = row.plan()
    assert report["fits"] and report["images_per_second"] == pytest.approx(row.images_per_second, rel=0.3)
    assert report["hbm_bytes"] / 2**30 == pytest.approx(row.hbm_gib, rel=0.35)


def counted(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return rough.count_work(jax.make_jaxpr(function)(*arguments).jaxpr, unit=128)


def test_a_matmul_is_padded_and_its_activation_is_not_stored():
    found = counted(lambda x, w: jnp.tanh(x @ w) @ w.T, (1000, 200), (200, 300))
    assert found.work["xla"]["matmuls"] == 2 * (2 * 1000 * 256 * 384)
    assert found.work["xla"]["memory traffic"] == 2 * 4 * (1000 * 200 + 200 * 300 + 1000 * 300)
    assert found.peak_bytes == 4 * (1000 * 300 + 1000 * 200)


def test_loops_are_counted_by_their_trips_and_remat_trades_memory_for_work():
    def layer(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T)

    def loss(layer):
        return lambda x, w: layer(layer(layer(layer(x, w), w), w), w).sum()

    shapes, one_matmul = ((4096, 128), (128, 1024)), 2 * 4096 * 128 * 1024
    looped = counted(lambda x, w: jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=7)[0], *shapes)
    assert looped.work["xla"]["matmuls"] == 14 * one_matmul
    kept, redone = (counted(jax.grad(loss(f), (0, 1)), *shapes) for f in (layer, jax.checkpoint(layer)))
    assert [found.work["xla"]["matmuls"] / one_matmul for found in (kept, redone)] == [24, 32]
    assert redone.peak_bytes < 0.8 * kept.peak_bytes


SMALL = ("--config=benchmark:model=B/16", "--config.model.depth=2", "--config.model.width=96", "--tpu=v5e-16")


@pytest.fixture
def plan(capsys, monkeypatch):
    for module in (planner, slices):
        monkeypatch.setattr(module, "has_compiler", lambda: False)

    def run(*flags):
        assert cli.main(["plan", "--json", *SMALL, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_it_stands_in_for_the_compiler_and_says_so(plan, capsys):
    report = plan("--config.mesh.fsdp=2", "--config.mesh.tensor=2")
    assert (report["basis"], report["dtype"], report["attention"]) == ("rough", "bfloat16", "pallas")
    assert report["mesh"] == {"data": 4, "fsdp": 2, "tensor": 2} and "These are rough" in describe(report)
    assert report["chip_hours"] == pytest.approx(16 * 100 * 256 / report["images_per_second"] / 3600)
    whole = plan("--tpu=v3-8")
    assert whole["attention"] == "plain" and set(whole["collective_bytes"]) == {"all-reduce"}
    assert report["hbm_breakdown"]["optimizer"] < whole["hbm_breakdown"]["optimizer"] / 2
    assert set(report["collective_bytes"]) == {"all-reduce", "all-gather", "reduce-scatter"}
    for flag, words in {
        "--basis=compiler": "--basis=rough",
        "--config.batch_size=24": "16 batch shards",
        "--config.mesh.tensor=8": "one host",
    }.items():
        assert cli.main(["plan", *SMALL, flag]) == 2 and words in capsys.readouterr().err


def test_muons_share_of_a_step_falls_as_the_slice_grows(plan):
    def extra_seconds(chips):
        flags = ("--config.model.width=768", f"--tpu=v5e-{chips}", f"--config.batch_size={8 * chips}")
        muon, adamw = (plan(*flags, f"--config.optimizer.name={name}") for name in ("muon", "adamw"))
        assert muon["hbm_breakdown"]["optimizer"] < 0.6 * adamw["hbm_breakdown"]["optimizer"]
        gathered = (8 * 768 * 768 + 4 * 768 * 3072) * 2 * (chips - 1) / chips
        assert muon["collective_bytes"].get("all-gather", 0) == pytest.approx(gathered)
        return 8 * chips * (1 / muon["images_per_second"] - 1 / adamw["images_per_second"])

    assert 0 < extra_seconds(4) < 0.6 * extra_seconds(1)
    split = plan("--config.optimizer.name=muon", "--config.mesh.fsdp=2", "--config.mesh.shard_optimizer=True")
    assert "all-to-all" in split["collective_bytes"]


def test_the_suggested_flags_fit(plan):
    report = plan("--config.batch_size=262144")
    assert not report["fits"] and report["hbm_bytes"] > report["hbm_capacity_bytes"] and not report["hours"]
    assert plan("--config.batch_size=262144", *report["suggestion"]["flags"].split())["fits"]


def test_inference_finds_a_batch_that_cannot_be_doubled(plan):
    largest = plan("--inference")["largest_batch"]
    doubled = plan("--inference", "--no_search", f"--config.batch_size={2 * largest['batch_size']}")
    assert largest["fits"] and not doubled["fits"]
