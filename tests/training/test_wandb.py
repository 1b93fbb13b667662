"""Weights & Biases, through the real client in offline mode."""

import json
import shutil
import struct
import sys
import types

import pytest
import wandb
from wandb.proto import wandb_internal_pb2

import vit_jax
from tests.runs import rows, tiny
from tests.training.test_processes import finish, start_hosts
from vit_jax import storage
from vit_jax.launch import bundle, preflight
from vit_jax.launch.request import Job
from vit_jax.runtime.reporting import tracking
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings import provenance

ON = {"wandb_project": "demo", "wandb_entity": "team"}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home, nowhere = str(tmp_path_factory.mktemp("wandb")), "http://127.0.0.1:9"
    settings = {
        **{"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"},
        **dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), home),
        # Describing the machine is slow, and may ask a cloud's metadata server.
        **dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"), "true"),
        **dict.fromkeys(("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"), nowhere),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in ("DIR", "NAME", "RUN_GROUP", "API_KEY"):
            patch.delenv(f"WANDB_{name}", raising=False)
        yield
        wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 2**15) and room < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield wandb_internal_pb2.Record.FromString(pieces)
            pieces = b""


def take_attempt(folder):
    """Reads the only attempt in `folder`, and removes it, as a move to another machine would."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    found = {}
    for record in records(path):
        found.setdefault(kind := record.WhichOneof("record_type"), []).append(getattr(record, kind))
    shutil.rmtree(folder / "wandb")

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    history = [values(record.item) for record in found.get("history", [])]
    return types.SimpleNamespace(
        run=found["run"][0],
        config=values(item for record in found["config"] for item in record.update),
        axes={metric.glob_name: metric.step_metric for metric in found["metric"]},
        rows=[{k: v for k, v in row.items() if not k.startswith(("_", "speed/"))} for row in history],
        exit_code=found["exit"][0].exit_code,
    )


def stop_at(step):
    def callback(row):
        if row["step"] == step:
            raise InterruptedError

    return callback


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, offline):
    """A run of six steps that has logged 2 and 4, and saved both."""
    workdir = tmp_path_factory.mktemp("runs") / "first"
    with pytest.raises(InterruptedError):
        vit_jax.train(tiny(ON, checkpoint_every=2), workdir, callbacks=[stop_at(4)])
    return workdir, take_attempt(workdir)


def test_the_config_and_the_rows_are_sent(stopped):
    workdir, attempt = stopped
    assert (attempt.run.project, attempt.run.entity, attempt.run.display_name) == ("demo", "team", "first")
    assert attempt.config == Workdir(workdir).latest().run.config
    assert attempt.rows == rows(workdir) and attempt.axes["*"] == "step" and attempt.exit_code == 1


def test_a_crashed_run_goes_on_elsewhere_and_drops_no_row(stopped, tmp_path):
    workdir = shutil.copytree(stopped[0], tmp_path / "moved")
    shutil.rmtree(workdir / "checkpoints/4")
    vit_jax.train(tiny(wandb_project="demo"), workdir)
    vit_jax.load(workdir)  # The client's files are not in a reader's way.
    attempt = take_attempt(workdir)
    assert attempt.run.run_id == stopped[1].run.run_id and attempt.run.resume
    assert [row["step"] for row in attempt.rows] == [2, 4, 6] and attempt.rows == rows(workdir)
    assert attempt.exit_code == 0


def track(workdir, step, project="demo", known=None):
    record = types.SimpleNamespace(config={"seed": 0}, wandb_id=known)
    with tracking.track(Workdir(workdir), step, project, None, record) as (writers, note):
        for write in writers:
            write({"step": step + 2, "train/loss": 1.0})
    return note


def test_a_run_from_the_first_step_is_new_and_trials_share_a_group(stopped, tmp_path):
    workdir = shutil.copytree(stopped[0], tmp_path / "rates/trials/abc")
    notes = [track(workdir, 0, known=stopped[1].run.run_id), take_attempt(workdir), track(workdir, 0)]
    run = take_attempt(workdir).run
    assert len({stopped[1].run.run_id, notes[0], run.run_id}) == 3
    assert (run.display_name, run.run_group, notes[2]) == ("abc", "rates", run.run_id)


def test_the_id_outlives_an_attempt_with_tracking_off(stopped):
    known = Workdir(stopped[0]).latest().run.wandb_id
    assert track(stopped[0], 4, None, known) == stopped[1].run.run_id
    assert track(stopped[0], 0, None, known) is None and not (stopped[0] / "wandb").exists()


def test_tracking_that_begins_on_resume_sends_the_earlier_rows(stopped, tmp_path):
    workdir = shutil.copytree(stopped[0], tmp_path / "run")
    track(workdir, 4)
    assert take_attempt(workdir).rows == [rows(workdir)[0], {"step": 6, "train/loss": 1.0}]


@pytest.mark.slow
def test_the_host_that_tracks_is_the_one_that_notes_the_id(tmp_path):
    finish(start_hosts(tmp_path, ON), 0, 0)
    about = storage.read_json(tmp_path / "checkpoints/6/_CHECKPOINT_METADATA")["custom_metadata"]
    assert about["run"]["wandb_id"] == take_attempt(tmp_path).run.run_id


def test_the_programs_own_run_is_left_alone(tmp_path):
    with wandb.init(dir=tmp_path / "own") as own:
        track(tmp_path, 0)
        own.log({"still": 1})
        assert wandb.run is own and take_attempt(tmp_path).run.run_id != own.id


@pytest.mark.parametrize("method", ["init", "log", "finish"])
def test_a_failing_client_costs_one_warning(method, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise wandb.errors.CommError("no route")

    with monkeypatch.context() as patch:
        patch.setattr(wandb if method == "init" else wandb.Run, method, fail)
        assert bool(track(tmp_path, 0)) == (method != "init")
    assert [record.message[-8:] for record in caplog.records if "Biases" in record.message] == ["no route"]


def test_a_missing_package_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(vit_jax.UserError, match="pip install wandb"):
        vit_jax.train(tiny(ON), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"wandb_entity": "team"}, "without wandb_project"), ({"wandb_project": "a/b"}, "goes in wandb_entity")],
)
def test_bad_keys_are_refused(keys, message, tmp_path):
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.train(tiny(keys), tmp_path)


def test_the_keys_are_no_part_of_the_recipe():
    assert provenance.recipe(tiny(ON)) == provenance.recipe(tiny())


def test_workers_get_the_client_and_not_the_key(monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", key := "made-up-" * 5)
    files = bundle.build(preflight._with_wandb(Job("quickstart", "gs://bucket/run"))).files
    assert b"\nwandb==" in files["requirements.txt"] and "--setup" in caplog.text
    assert not any(key.encode() in content for content in files.values())
    caplog.clear()
    chosen = Job("quickstart", "gs://bucket/run", pip=["wandb>0.32"], setup="wandb login")
    assert preflight._with_wandb(chosen) == chosen and not caplog.text
