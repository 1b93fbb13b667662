"""Running and ranking sweeps."""

import csv
import json
import time

import numpy as np
import pytest

from tests import runs
from vit_jax import UserError, cli, configs, experiment, migrations, outputs, storage
from vit_jax.data.images import UnreadableImage
from vit_jax.errors import Diverged, Interrupted, RunFailed
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings.sweep_format import grid, sweep
from vit_jax.studies import sweep as runner
from vit_jax.studies import sweep_ledger, sweep_table

RATE = "optimizer.learning_rate"


def tiny_sweep(rates=(0.1, 0.3, 0.2), seeds=(0, 1), **options):
    return sweep("quickstart", grid({RATE: rates}), seeds=seeds, shared=runs.TINY, **options)


@pytest.fixture
def trained(monkeypatch):
    """Stands in for the trainer: validation accuracy rises with the rate, and test accuracy falls."""
    calls = []

    def train(config, workdir, overwrite=False):
        rate, seed = config[RATE], config.seed
        calls.append((rate, seed))
        outputs.remove(Workdir(workdir).check(overwrite=True) if overwrite else [])
        if rate + seed > 1.5:
            raise Diverged("The loss is nan at step 2.")
        summary = {"validation/accuracy": rate + seed / 10, "eval/accuracy": 0.95 - rate}
        storage.write_json(workdir / "summary.json", summary)
        return summary

    monkeypatch.setattr(experiment, "train", train)
    monkeypatch.setattr(experiment, "check", lambda config: None)
    monkeypatch.setattr(runner.gc, "collect", lambda: None)
    return calls


def test_ranks_on_validation_with_the_spread_over_seeds(trained, tmp_path):
    result = runner.run(tiny_sweep(), tmp_path)
    assert result == json.loads((tmp_path / "sweep.json").read_text())
    assert [(row["rank"], row["settings"][RATE]) for row in result["table"]] == [(1, 0.3), (2, 0.2), (3, 0.1)]
    scores = [result["table"][0][key] for key in ("runs", "mean", "std", "test_mean", "test_std")]
    assert scores == pytest.approx([2, 0.35, 0.1 / 2**0.5, 0.65, 0])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [float(row["mean"]) for row in rows] == pytest.approx([0.35, 0.25, 0.15])
    assert all(
        (tmp_path / path / "summary.json").exists() for row in rows for path in row["workdirs"].split()
    )


def test_a_diverged_trial_is_recorded_and_never_wins(trained, tmp_path):
    config = tiny_sweep((2.0, 0.9, 0.1))
    result = runner.run(config, tmp_path)
    statuses = [trial["status"] for trial in result["trials"]]
    assert statuses == ["diverged", "diverged", "finished", "diverged", "finished", "finished"]
    table = [(row["rank"], row["settings"][RATE], row["runs"]) for row in result["table"]]
    assert table == [(1, 0.1, 2), (2, 0.9, 1), (None, 2.0, 0)]
    assert "1 (1 diverged)" in sweep_table.as_text(result)
    assert runner.run(config, tmp_path) == result
    assert len(trained) == 6
    with pytest.raises(RunFailed, match="Every trial diverged"):
        runner.run(tiny_sweep((2.0,)), tmp_path)


def test_shards_share_a_workdir(trained, tmp_path):
    first = runner.run(tiny_sweep(), tmp_path / "shared", (0, 2))
    assert [trial["status"] for trial in first["trials"]] == ["finished", "pending"] * 3
    runner.run(tiny_sweep(), tmp_path / "shared", (1, 2))
    whole = runner.run(tiny_sweep(), tmp_path / "shared")
    assert len(trained) == len(set(trained)) == 6
    assert whole == runner.run(tiny_sweep(), tmp_path / "alone")


def test_an_interrupted_sweep_goes_on_from_the_same_trial(trained, tmp_path, monkeypatch):
    train = experiment.train

    def stop_at_the_fourth(config, workdir, overwrite):
        if len(trained) == 3:
            raise Interrupted
        return train(config, workdir)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(experiment, "train", stop_at_the_fourth)
        runner.run(tiny_sweep(), tmp_path)
    so_far = json.loads((tmp_path / "sweep.json").read_text())["trials"]
    assert [trial["status"] for trial in so_far] == ["finished"] * 3 + ["pending"] * 3
    runner.run(tiny_sweep(), tmp_path)
    assert len(trained) == len(set(trained)) == 6


def entry(name, summary):
    return dict(id=name, settings={"about.summary": name}, status="finished", workdir="t", summary=summary)


def test_a_loss_ranks_upwards_and_a_selected_checkpoint_counts():
    released = {"validation/loss": 9.0, "best": {"validation/loss": 1.0, "eval/loss": 1.5}}
    overfitted = migrations.summary(released)
    without_test_split = {"validation/loss": 2.0, "eval/loss": 2.0, "best": None}
    entries = [entry("nan", {"validation/loss": float("nan")}), entry("b", without_test_split)]
    table = sweep_table.rank("validation/loss", [*entries, entry("a", overfitted)])
    found = [(row["trials"], row["mean"], row["std"], row["test_mean"]) for row in table]
    assert found == [(["a"], 1.0, None, 1.5), (["b"], 2.0, None, None), (["nan"], None, None, None)]


def test_text_stays_text_in_the_csv(tmp_path):
    names = ["=1+1", "@SUM(A1)", 'a,"b"\nc', "猫"]
    sweep_table.write(tmp_path, "validation/loss", [entry(name, {"validation/loss": -1.0}) for name in names])
    with open(tmp_path / "results.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["about.summary"] for row in rows] == ["'=1+1", "'@SUM(A1)", *names[2:]]
    assert rows[0]["mean"] == "-1.0"


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({RATE: -1}, "learning_rate must be"),
        ({"model.num_heads": 3}, "does not divide"),
        ({"data.source": ""}, "There is no data"),
        ({"data.source": "no-such-folder"}, "does not exist"),
        ({"batch_size": 17}, "batch shards"),
        ({"objective.name": "byol"}, "Nothing measures validation/accuracy"),
    ],
)
def test_a_mistake_in_the_last_trial_stops_the_first(trained, tmp_path, last, message):
    with pytest.raises(UserError, match=rf"In trial .*{next(iter(last))}=.*{message}"):
        runner.run(sweep("quickstart", [{}, last], shared=runs.TINY), tmp_path / "sweep")
    assert not trained
    assert not (tmp_path / "sweep").exists()


def test_checking_builds_each_model():
    with pytest.raises(UserError, match=r"In trial .*patch_embedding"):
        runner.check(sweep("quickstart", [{}, {"optimizer.freeze": "patch_embeding"}], shared=runs.TINY))


def test_an_unmeasured_metric_stops_the_sweep_after_one_trial(trained, tmp_path):
    with pytest.raises(UserError, match="it measured validation/accuracy"):
        runner.run(tiny_sweep(metric="validation/accuracy_"), tmp_path)
    assert len(trained) == 1


def test_command(trained, tmp_path, capsys):
    command = ["sweep", "--config=quickstart_sweep", f"--workdir={tmp_path}", "--config.sweep.seeds=0"]
    assert cli.main([*command, "--dry-run"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert not trained
    assert cli.main([*command, "--shard=1/3"]) == 0
    assert "rerun without --shard" in capsys.readouterr().out
    assert cli.main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["table"][0]["settings"] == {RATE: 0.03}

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text("{}")
    for flag, message in [
        ("--shard=3/3", "from 0 to N - 1"),
        ("--shard=half", "I/N"),
        ("--config=quickstart", "sweep.seeds"),
        (f"--workdir={tmp_path / 'run'}", "single run"),
        (f"--workdir={tmp_path / 'sweep.json'}", "is a file"),
    ]:
        assert cli.main([*command, flag]) == 2
        assert message in capsys.readouterr().err
    assert cli.main(["sweep", "--config=quickstart"]) == 2
    assert "vit-jax train" in capsys.readouterr().err


@pytest.mark.slow
def test_six_real_trials_killed_halfway_give_the_same_table(tmp_path):
    config = configs.load_config(tiny_sweep((0.003, 1e30, 0.03)), {"total_steps": 40, "checkpoint_every": 20})
    storage.write_json(tmp_path / "six.json", configs.as_json(config))

    def start(name):
        with open(tmp_path / f"{name}.log", "a") as log:
            flags = (f"--config={tmp_path / 'six.json'}", f"--workdir={tmp_path / name}", "--json")
            return runs.start("sweep", *flags, stderr=log)

    def finish(name):
        process = start(name)
        output, _ = process.communicate()
        assert process.returncode == 0, (tmp_path / f"{name}.log").read_text()
        return json.loads(output)

    unbroken = finish("unbroken")
    statuses = [trial["status"] for trial in unbroken["trials"]]
    assert statuses == ["finished"] * 2 + ["diverged"] * 2 + ["finished"] * 2

    workdirs = [tmp_path / "killed" / trial["workdir"] for trial in unbroken["trials"]]
    process = start("killed")
    try:
        while process.poll() is None and not any(p.name.isdigit() for p in workdirs[4].glob("checkpoints/*")):
            time.sleep(0.005)
    finally:
        process.kill()
        process.communicate()
    assert process.returncode == -9
    assert not (workdirs[5] / "summary.json").exists()
    written_at = (workdirs[0] / "summary.json").stat().st_mtime_ns

    assert finish("killed")["table"] == unbroken["table"]
    assert (tmp_path / "killed/results.csv").read_bytes() == (tmp_path / "unbroken/results.csv").read_bytes()
    assert runs.rows(workdirs[4]) == runs.rows(tmp_path / "unbroken" / unbroken["trials"][4]["workdir"])
    assert (workdirs[0] / "summary.json").stat().st_mtime_ns == written_at


@pytest.mark.usefixtures("one_device")
def test_trials_on_changed_data_are_not_ranked_together(tmp_path):
    def write_data(seed):
        rng = np.random.default_rng(seed)
        x, y = rng.integers(256, size=(60, 8, 8), dtype=np.uint8), np.arange(60) % 10
        np.savez(tmp_path / "data.npz", x_train=x, y_train=rng.permutation(y), x_test=~x, y_test=y)

    shared = runs.TINY | {"data.source": str(tmp_path / "data.npz")}
    config = sweep("quickstart", grid({RATE: (0.1, 0.2)}), shared=shared)
    write_data(0)
    runner.run(config, tmp_path / "sweep", (0, 2))
    write_data(1)
    with pytest.raises(UserError, match=r"(?s)Trial .* has finished.*does not have the examples"):
        runner.run(config, tmp_path / "sweep")
    write_data(0)
    assert [row["runs"] for row in runner.run(config, tmp_path / "sweep")["table"]] == [1, 1]


def test_an_error_of_any_class_names_its_trial(trained, tmp_path, monkeypatch):
    def train(config, workdir, overwrite):
        raise UnreadableImage("a.jpg", "is empty")

    monkeypatch.setattr(experiment, "train", train)
    with pytest.raises(UnreadableImage, match=r"In trial .*a\.jpg is empty"):
        runner.run(tiny_sweep(), tmp_path)


def test_the_table_is_written_a_bounded_number_of_times_and_last_of_all(trained, tmp_path, monkeypatch):
    write, train, written = sweep_table.write, experiment.train, []

    def counting(folder, metric, entries):
        written.append(sum(entry["status"] == "finished" for entry in entries))
        return write(folder, metric, entries)

    def stop_at_the_last(config, workdir, overwrite):
        if len(trained) == 59:
            raise Interrupted
        return train(config, workdir)

    monkeypatch.setattr(sweep_table, "write", counting)
    monkeypatch.setattr(experiment, "train", stop_at_the_last)
    monkeypatch.setattr(sweep_ledger, "_TABLE_SECONDS", float("inf"))
    with pytest.raises(Interrupted):
        runner.run(tiny_sweep([rate / 100 for rate in range(1, 61)], seeds=(0,)), tmp_path)
    assert written == [*range(0, 60, 3), 59]


def test_a_users_file_in_the_last_trials_folder_stops_the_first(trained, tmp_path):
    mine = tmp_path / "trials" / runner.check(tiny_sweep())[-1].id / "metrics.jsonl"
    storage.write_whole(mine, "mine\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl is not an earlier output"):
        runner.run(tiny_sweep(), tmp_path)
    assert not trained
    runner.run(tiny_sweep(), tmp_path, overwrite=True)
    assert len(trained) == 6 and not mine.exists()
