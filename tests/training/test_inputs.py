"""A result belongs to the code, the weights and the data that it came from."""

import itertools
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest

import vit_jax
from tests.data.test_order_of_records import foreign
from tests.runs import on_one_device, rows, tiny
from tests.training.test_runs import stop_after
from vit_jax import user_code, weights
from vit_jax.data.sources.tfds import records
from vit_jax.errors import UserError
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings.sweep_format import grid, sweep
from vit_jax.studies import sweep as runner

pytestmark = pytest.mark.usefixtures("one_device")
LOSS = '''"""{note}"""
from vit_jax.objectives import Supervised

from stale_factor import FACTOR


class Scaled(Supervised):
    def example_losses(self, logits, targets):  # {note}
        return FACTOR * super().example_losses(logits, targets)
'''


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    with on_one_device():
        for seed in (0, 1):
            vit_jax.train(tiny(seed=seed), folder / str(seed))
    return folder / "0", folder / "1"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, text: (tmp_path / f"{name}.py").write_text(text)
    for name in ("stale_loss", "stale_factor"):
        sys.modules.pop(name, None)


def test_edited_code_is_named_and_an_edited_comment_is_not(write, tmp_path, monkeypatch):
    write("stale_loss", LOSS.format(note="One."))
    write("stale_factor", "FACTOR = 1\n")
    config, workdir = tiny({"objective.name": "stale_loss:Scaled"}), tmp_path / "run"
    stop_after(3, config, workdir, monkeypatch)
    write("stale_loss", LOSS.format(note="Another note.").replace("\n\n\n", "\n\n"))
    summary = vit_jax.train(config, workdir)

    write("stale_factor", "FACTOR = 1000\n")
    with pytest.raises(UserError, match=r"code: stale_factor\.py has changed"):
        vit_jax.train(config, workdir)
    assert json.loads((workdir / "summary.json").read_text()) == summary
    longer = vit_jax.load_config(config, {"total_steps": 8})
    assert vit_jax.train(vit_jax.load_config(longer, {"allow_changes": True}), workdir)["step"] == 8
    assert vit_jax.train(longer, workdir)["step"] == 8  # The record now has the new code.


def test_in_a_script_only_what_the_component_uses_counts(write, tmp_path, monkeypatch):
    def checksum(weights="(1, 2)", table="{'k': 1}", array="np.ones(2)", factor=1, other=1):
        write("stale_factor", f"FACTOR = {factor}\n")
        path = tmp_path / f"script_{next(numbers)}.py"
        path.write_text(
            f"import numpy as np, stale_factor\nW, P, A, OTHER = {weights}, {table}, {array}, {other}\n"
            "def scale(x):\n    return W[0] * P['k'] * A * stale_factor.FACTOR * x\n"
            "class Loss:\n    def loss(self, x):\n        return scale(x)\n"
        )
        main = type(sys)("__main__")
        exec(compile(path.read_text(), path, "exec"), vars(main))
        monkeypatch.setitem(sys.modules, "__main__", main)
        return user_code.checksums(["__main__:Loss"])

    numbers = itertools.count()
    assert checksum() == checksum(other=2)
    for change in ({"weights": "(2, 2)"}, {"table": "{'k': 2}"}, {"array": "np.zeros(2)"}, {"factor": 2}):
        assert checksum(**change) != checksum()


def test_other_initial_weights_are_refused_and_deleted_ones_are_not(bases, tmp_path, monkeypatch):
    base, workdir = shutil.copytree(bases[0], tmp_path / "base"), tmp_path / "run"
    config = tiny(init_from=str(base))
    stop_after(3, config, workdir, monkeypatch)
    shutil.rmtree(base)
    summary = vit_jax.train(config, workdir)
    shutil.copytree(bases[1], base)
    with pytest.raises(UserError, match=r"init_from: .*base holds other weights"):
        vit_jax.train(config, workdir)
    shutil.rmtree(base)
    shutil.copytree(bases[0], base)
    assert vit_jax.train(config, workdir) == summary


def test_a_teacher_that_reads_images_in_another_way_is_refused(bases, tmp_path, monkeypatch):
    weights.export(vit_jax.load(bases[0]).weights, "hf", tmp_path / "teacher")
    keys = {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher")}
    config = tiny(keys | {"objective.label_smoothing": 0})
    stop_after(3, config, tmp_path / "run", monkeypatch)
    processor = tmp_path / "teacher/preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"image_mean": [0.25]}))
    with pytest.raises(UserError, match=r"objective\.teacher: .*other preprocessing"):
        vit_jax.train(config, tmp_path / "run")
    assert vit_jax.train(vit_jax.load_config(config, {"allow_changes": True}), tmp_path / "run")["step"] == 6


def test_a_finished_sweep_is_not_reported_for_other_labels(tmp_path):
    images, labels = np.random.default_rng(0).integers(256, size=(64, 8, 8, 1), dtype=np.uint8), np.arange(64)
    np.savez(tmp_path / "set.npz", images=images, labels=labels % 2)
    config = sweep(
        tiny({"data.source": str(tmp_path / "set.npz")}), grid({"optimizer.learning_rate": [0.01]})
    )
    first = runner.run(config, tmp_path / "sweep")
    assert runner.run(config, tmp_path / "sweep") == first
    np.savez(tmp_path / "set.npz", images=images, labels=labels // 32)
    for allowed in (False, True):
        with pytest.raises(UserError, match=r"(?s)does not have the examples.* Use a new --workdir\.$"):
            runner.run(vit_jax.load_config(config, {"allow_changes": allowed}), tmp_path / "sweep")
    assert runner.run(config, tmp_path / "new")["table"] != first["table"]


def test_records_read_in_sequence_resume_on_other_hosts_only_if_allowed(tmp_path, monkeypatch):
    def set_hosts(count, step):
        metadata = workdir / f"checkpoints/{step}/_CHECKPOINT_METADATA"
        stored = json.loads(metadata.read_text())
        stored["custom_metadata"]["run"]["machine"]["hosts"] = count
        metadata.write_text(json.dumps(stored))

    monkeypatch.setattr(records, "IN_MEMORY_BYTES", 0)
    source = foreign(tmp_path / "own/1.0.0", np.random.default_rng(0).integers(4, size=200), 2)
    config, workdir = tiny({"data.source": str(source)}), tmp_path / "run"
    stop_after(3, config, workdir, monkeypatch)
    set_hosts(2, step=3)
    with pytest.raises(UserError, match=r"(?s)hosts: were 2, are now 1.*allow_changes=True"):
        vit_jax.train(config, workdir)
    summary = vit_jax.train(vit_jax.load_config(config, {"allow_changes": True}), workdir)
    set_hosts(2, step=6)
    assert vit_jax.train(config, workdir) == summary  # A finished run reads nothing.


def test_a_name_that_the_weights_contradict_labels_no_run(bases, tmp_path):
    config = tiny({"model.name": "SigLIP-Ti/4", "model.patch_size": tiny().model.patch_size})
    config.init_from = str(bases[0])
    with pytest.raises(UserError, match=r"pool=attention.* --config\.model\.name=None"):
        vit_jax.train(config, tmp_path)
    assert vit_jax.train(vit_jax.load_config(config, {"model.name": None}), tmp_path)["model"] is None


def test_fine_tuning_hands_over_the_fitted_head_if_that_is_best(bases, tmp_path):
    config = tiny({"optimizer.learning_rate": 5.0}, init_from=str(bases[0]), fit_head=True)
    summary = vit_jax.train(config, tmp_path)
    began = summary["fit"]["scores"]["validation/balanced_accuracy"]
    assert rows(tmp_path)[-1]["validation/balanced_accuracy"] < began
    assert summary["best"]["step"] == 0 and summary["validation/balanced_accuracy"] == pytest.approx(began)
    assert vit_jax.load(tmp_path).weights.origin == str(tmp_path / "checkpoints/0")
    with pytest.raises(UserError, match="keep_best: was on"):
        vit_jax.train(vit_jax.load_config(config, {"keep_best": False}), tmp_path)


def test_a_selection_belongs_to_its_evaluations_and_its_data(tmp_path):
    def train(**changes):
        keys = {"early_stopping": 1, "eval_every": 2, "select_by": "validation/count"}  # The first is best.
        return vit_jax.train(tiny(keys | changes), tmp_path)

    assert (train()["step"], train()["best"]["step"]) == (4, 2)
    with pytest.raises(UserError, match="eval_every: was 2"):
        train(eval_every=1)
    with pytest.raises(UserError, match="no step would be trained"):
        train(allow_changes=True, **{"optimizer.learning_rate": 0.5})
    other = {"allow_changes": True, "early_stopping": 5, "data.test_split": "test[:20%]"}
    summary = train(**other)
    assert (summary["step"], summary["best"]["step"], summary["eval/count"]) == (6, 4, 71)
    shutil.rmtree(tmp_path / "checkpoints/4")
    with pytest.raises(UserError, match=r"that it selected.*@last"):
        train(**other)
    assert vit_jax.load(f"{tmp_path}@last").weights.origin.endswith("checkpoints/6")


def test_a_sweep_notices_a_replaced_run_and_trials_of_mixed_code(write, bases, tmp_path):
    def run(seeds, **shared):
        keys = {"init_from": str(base), "objective.name": "stale_loss:Scaled", **shared}
        config = sweep(tiny(keys), grid({"optimizer.learning_rate": [0.01]}), seeds=seeds)
        return runner.run(config, tmp_path / "sweep")

    write("stale_loss", LOSS.format(note=""))
    write("stale_factor", "FACTOR = 1\n")
    base = shutil.copytree(bases[0], tmp_path / "base")
    run((0,))
    write("stale_factor", "FACTOR = 20\n")
    with pytest.raises(UserError, match=r"(?s)stale_factor\.py has changed.* Use a new --workdir\.$"):
        run((0,), allow_changes=True)
    assert run((1, 0), allow_changes=True) == run((1, 0), allow_changes=True)
    with pytest.raises(UserError, match=r"(?s)seed=0.*stale_factor\.py has changed"):
        run((1, 0))
    shutil.rmtree(base)
    vit_jax.train(tiny(total_steps=8), base)
    with pytest.raises(UserError, match="holds other weights than the trials began with"):
        run((1, 2), allow_changes=True)


def test_a_key_that_nothing_read_does_not_strand_what_was_begun_with_it(bases, tmp_path):
    workdir = shutil.copytree(bases[0], tmp_path / "run")
    metadata = workdir / "checkpoints/6/_CHECKPOINT_METADATA"
    stored = json.loads(metadata.read_text())
    stored["custom_metadata"]["run"] |= {"unused_keys": []}
    stored["custom_metadata"]["run"]["config"]["schedule"]["drop_factor"] = 0.5
    metadata.write_text(json.dumps(stored))
    assert vit_jax.train(tiny(), workdir)["step"] == 6

    config = sweep(tiny(), grid({"schedule.drop_factor": [0.5]}))
    with pytest.raises(UserError, match="has no effect"):
        runner.run(config, tmp_path / "sweep")
    (trial,) = runner.check(config, begun=mock.MagicMock(__contains__=lambda *_: True))
    (tmp_path / "sweep/trials" / trial.id).mkdir(parents=True)
    assert [each["status"] for each in runner.run(config, tmp_path / "sweep")["trials"]] == ["finished"]


def test_an_old_runs_details_are_kept_only_if_they_are_of_the_weights_that_load(tmp_path):
    (tmp_path / "evaluation.json").write_text('{"eval/per_class": []}')
    for best, details in ((2, {}), (6, {"eval/per_class": []})):
        (tmp_path / "summary.json").write_text(json.dumps({"step": 6, "best": {"step": best}}))
        assert Workdir(tmp_path).read_evaluation() == details
