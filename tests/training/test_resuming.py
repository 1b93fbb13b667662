"""A stopped run ends as an unbroken one does, bit for bit. Each run here combines many features."""

import shutil
import signal

import pytest

import vit_jax
from tests.data.test_photos import shot
from tests.runs import TINY, on_one_device, rows, tiny
from tests.training.test_runs import everything, stop_after
from tests.trees import assert_close
from vit_jax import forward, precision
from vit_jax.errors import Interrupted, UserError
from vit_jax.runtime.workdir import Workdir
from vit_jax.trees import flatten


def interrupt_evaluation(config, workdir, monkeypatch):
    unpad = forward._unpad
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            forward, "_unpad", lambda out: (patch.undo(), signal.raise_signal(signal.SIGINT), unpad(out))[-1]
        )
        vit_jax.train(config, workdir)


def assert_same(broken, whole):
    assert_close(everything(broken), everything(whole), 0)
    assert rows(broken) == rows(whole)


def test_with_augmentation_muon_and_an_average_on_eight_devices(tmp_path, monkeypatch):
    keys = {
        "augment.crop": "inception",
        "augment.randaugment_ops": 1,
        "augment.flip": True,
        "augment.mixup": 0.2,
        "model.dropout": 0.1,
        "optimizer.name": "muon",
        "optimizer.polyak": 0.5,
        "optimizer.layer_decay": 0.8,
        "optimizer.momentum_dtype": "bfloat16",
        "eval_every": 4,
    }
    config, (whole, broken, moved) = tiny(keys), (tmp_path / name for name in ("whole", "broken", "moved"))
    vit_jax.train(config, whole)
    stop_after(3, config, broken, monkeypatch)
    shutil.copytree(broken, moved)
    interrupt_evaluation(config, broken, monkeypatch)
    vit_jax.train(config, broken)
    assert_same(broken, whole)

    held, kernel = flatten(everything(whole)["optimizer"]), "backbone/block_0/mlp/out/kernel"
    assert [(name, x.dtype.name) for name, x in held.items() if name.endswith(kernel)] == [
        (f"momentum/trace/{kernel}", "bfloat16")
    ]
    with on_one_device():
        vit_jax.train(config, moved)
    assert rows(moved)[-1]["train/loss"] == pytest.approx(rows(whole)[-1]["train/loss"], rel=1e-3)


def test_moco_with_its_monitors_keeps_float32_on_a_faster_processor(tmp_path, monkeypatch):
    keys = {
        "objective.name": "moco_v3",
        "objective.hidden_dim": 8,
        "objective.output_dim": 8,
        "augment.crop": "inception",
        "execution.dtype": "fastest",
        "monitor.queue_size": 64,
        "monitor.every": 2,
        "monitor.queries": 30,
        "monitor.gradients": True,
    }
    config, whole, broken = tiny(keys), tmp_path / "whole", tmp_path / "broken"
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: False)
    vit_jax.train(config, whole)
    stop_after(3, config, broken, monkeypatch)
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: True)
    interrupt_evaluation(config, broken, monkeypatch)
    vit_jax.train(config, broken)
    assert_same(broken, whole)
    assert Workdir(broken).latest().run.machine["dtype"] == "float32"
    assert rows(broken, "gradients.jsonl") == rows(whole, "gradients.jsonl")
    assert [row["step"] for row in rows(whole, "gradients.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert "teacher" in everything(whole)["objective"] and rows(whole)[-1]["monitor/count"] == 30

    vit_jax.train(tiny({"optimizer.freeze": "backbone"}, init_from=whole, total_steps=1), tmp_path / "tuned")
    assert_close(*(vit_jax.load(each).params["backbone"] for each in (tmp_path / "tuned", whole)), 0)


def test_the_fast_techniques_on_photos_whose_cache_is_lost(one_device, tmp_path, monkeypatch):
    def config(**more):
        return vit_jax.load_config("fast:dataset=cifar10", TINY | keys | more)

    def fail(row):
        if row["step"] == 4:
            raise ZeroDivisionError

    for number in range(12):
        path = tmp_path / f"photos/{'ab'[number < 3]}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(shot(number, 6))
    keys = {
        "data.source": str(tmp_path / "photos"),
        "data.test_split": None,
        "data.sampling": "balanced",
        "data.cache_photos": True,
        "image_size": 12,
        "schedule.phases": "0.5 image_size=67%",
        "objective.class_weights": (1, 2),
        "optimizer.layer_decay": 0.7,
        "augment.crop": "inception",
        "augment.quarter_turns": True,
        "augment.randaugment_ops": 2,
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: True)
    summary = vit_jax.train(config(), whole)
    assert [phase["last_step"] for phase in summary["phases"]] == [3, 5, 6]

    stop_after(2, config(), broken, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        vit_jax.train(config(), broken, callbacks=[fail])
    assert Workdir(broken).steps()[-1] == 4
    with pytest.raises(UserError, match="quarter_turns: was True"):
        vit_jax.train(config(**{"augment.quarter_turns": False}), broken)
    shutil.rmtree(tmp_path / "cache/photos")
    vit_jax.train(config(**{"data.cache_gb": 0}), broken)
    assert_same(broken, whole)
    assert Workdir(broken).latest().run.machine["dtype"] == "bfloat16_matmul"
    assert not (tmp_path / "cache/photos").exists()
