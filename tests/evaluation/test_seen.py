"""Weights remember which images trained them, and no score counts those."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import vit_jax
from tests import runs
from tests.evaluation.support import random_weights, refusal, run_eval, write_image
from vit_jax import UserError, cli, data, storage, weights
from vit_jax.data.sources.arrays import SyntheticStore
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.weights import notes, seen
from vit_jax.weights.seen import Seen

RELEASE = Path(__file__).parents[1] / "fixtures/release-0.1"
pytestmark = pytest.mark.usefixtures("one_device")


def synthetic(count):
    return data.Split.whole(SyntheticStore("train", count, (8, 8, 3), 10))


def remembered(location, folder):
    """How many of the folder's images."""
    split = data.open_source(data.SourceSpec(str(folder), holdout=0)).splits["train"]
    return len(vit_jax.load(location).weights.seen.among(split))


def noise(folder, seed):
    for name in ("cat", "dog"):
        for index in range(20):
            write_image(Path(folder, name, f"{index}.png"), (seed, name == "cat", index), (128, 128, 128))
    return folder


@pytest.fixture
def fitted(exported):
    """The summary of the workdir "run", which has learnt the noise in "photos" by heart."""
    return vit_jax.fit(
        exported, noise("photos", 0), "run", {"data.holdout": 0.3, "execution.dtype": "float32"}
    )


def test_a_million_images_take_four_bytes_each_and_match_no_others():
    everything = synthetic(2_000_000)
    known = Seen.of(everything.select(range(1_000_000)))
    assert len(known.packed) < 4.2e6
    np.testing.assert_array_equal(Seen.from_text(known.as_text(), "").among(everything), range(1_000_000))


def test_what_does_not_fit_is_not_remembered(monkeypatch, caplog):
    monkeypatch.setattr(seen, "MOST", 10)
    caplog.set_level("INFO", "vit_jax")
    earlier = Seen.of(synthetic(6))
    assert len(Seen.of(synthetic(4), [earlier, None, earlier]).marks) == 10 and not caplog.text
    assert Seen.of(synthetic(5), [earlier]) == Seen.of(synthetic(5)) and "at most 10" in caplog.text
    assert Seen.of(synthetic(11), [earlier]) == earlier


@pytest.mark.parametrize("text", ["", "not base64", "AAAA", Seen.of(synthetic(9)).as_text()[:-8], 7])
def test_a_damaged_list_is_refused(text):
    with pytest.raises(UserError, match="the export has a damaged list"):
        Seen.from_text(text, "the export")


def test_eval_scores_only_the_other_images_under_any_names(fitted, capsys):
    for path in list(Path("photos").glob("*/*")):
        path.rename(path.with_name(f"2024_{path.name}"))
    result = run_eval(capsys, "run", Path("photos").rename("moved"))
    assert (result["count"], result["left_out"]) == (fitted["eval/count"], fitted["train_examples"])
    assert result["loss"] == result["held_out"]["loss"] == pytest.approx(fitted["eval/loss"], abs=1e-4)
    assert cli.main(["eval", "--weights=run", "--data=moved"]) == 0
    assert f"{fitted['train_examples']} more images were left out" in capsys.readouterr().out
    assert run_eval(capsys, "run", noise("others", 1))["left_out"] == 0


@pytest.mark.parametrize("protocol", ["knn", "fewshot"])
def test_protocols_on_features_leave_them_out_too(protocol, fitted, capsys):
    shutil.copytree("photos", "both/test")
    noise("both/train", 1)
    result = run_eval(capsys, "run", "both", f"--protocol={protocol}")
    assert (result["count"], result["left_out"]) == (fitted["eval/count"], fitted["train_examples"])


def test_with_no_image_left_eval_refuses_and_its_cures_work(exported, capsys):
    vit_jax.fit(exported, noise("photos", 0), "all", {"data.holdout": 0})
    command = ["eval", "--weights=all", "--data=photos"]
    assert "All 40 images" in (message := refusal(capsys, *command)) and "--split=train" in message
    assert cli.main([*command, "--split=train"]) == 0
    assert "was trained on these images" in capsys.readouterr().out.splitlines()[-1]
    result = run_eval(capsys, "all", "photos", "--split=train")
    assert (result["count"], result["trained_on"]) == (40, True)
    assert "trained_on" not in run_eval(capsys, "all", noise("others", 1), "--split=train")


def test_weights_that_do_not_know_say_so(exported, colours, capsys):
    assert run_eval(capsys, exported, colours)["left_out"] is None
    assert cli.main(["eval", f"--weights={exported}", f"--data={colours}"]) == 0
    assert "do not list their training images" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["hf", "timm", "npz", "onnx"])
def test_every_export_remembers(format):
    if format == "onnx":
        pytest.importorskip("onnx")
    model = dataclasses.replace(random_weights(3), seen=Seen.of(synthetic(1000)))
    out = weights.export(model, format, f"model.{format}")
    assert weights.read(out).seen == model.seen
    assert not out.is_dir() or len((out / "config.json").read_text()) < 4000


def test_the_list_leaves_the_tensors_as_safetensors_reads_them():
    arrays = {"a": np.arange(3.0), "b": np.ones(5, np.float32)}
    np.testing.assert_equal(
        safetensors.numpy.load(notes.as_safetensors(arrays, Seen.of(synthetic(9)))), arrays
    )


def test_a_studys_copy_remembers(fitted):
    study = InitialWeights(storage.as_path("study"))
    study.keep("run")
    assert remembered(study.copy_of("run"), "photos") == fitted["train_examples"]


def test_a_fit_inherits_and_does_not_score_what_trained_its_weights(fitted):
    shutil.copytree("photos", "both/test")
    summary = vit_jax.fit("run", Path(noise("both/train", 1)).parent, "second")
    assert summary["eval/count"] == fitted["eval/count"]
    assert (remembered("second", "photos"), remembered("second", "both")) == (fitted["train_examples"], 40)


def test_a_run_whose_scored_images_all_trained_its_weights_is_refused(exported):
    vit_jax.fit(exported, noise("photos", 0), "all", {"data.holdout": 0})
    with pytest.raises(UserError, match=r"a test split of new images.*data.holdout=0"):
        vit_jax.fit("all", "photos", "second", {"data.holdout": 0.2})
    assert "eval/count" not in vit_jax.fit("all", "photos", "unscored", {"data.holdout": 0})
    unasked = vit_jax.fit("all", "photos", "unasked")
    assert "eval/count" not in unasked and unasked["train_examples"] == 40
    Path("photos").rename(Path(noise("both/test", 1)).with_name("train"))
    assert vit_jax.fit("all", "both", "second")["eval/count"] == 40


def test_a_run_remembers_its_initial_weights_images_and_all_that_it_went_on_with(fitted):
    settings = {"init_from": "run", "data.source": noise("second", 1), "data.holdout": 0, "total_steps": 2}
    vit_jax.train(runs.tiny(settings | {"model.name": None, "model.patch_size": 4}), "tuned")
    shutil.rmtree("run")
    later = {"data.source": noise("third", 2), "total_steps": 4, "allow_changes": True}
    vit_jax.train(vit_jax.load_config("tuned/config.json", later), "tuned")
    counts = [remembered("tuned", folder) for folder in ("photos", "second", "third")]
    assert counts == [fitted["train_examples"], 40, 40]
    assert remembered("tuned/checkpoints/2", "third") == 0


def test_a_student_without_labels_remembers_only_its_teachers_images(fitted):
    settings = {"objective.name": "distill", "objective.teacher": "run", "data.source": noise("second", 1)}
    vit_jax.train(runs.tiny(settings, total_steps=2), "student")
    assert (remembered("student", "photos"), remembered("student", "second")) == (fitted["train_examples"], 0)


def test_a_released_run_knows_its_own_data(capsys):
    for name in ("fitted", "photos"):
        shutil.copytree(RELEASE / name, name)
    summary = json.loads(Path("fitted/summary.json").read_text())
    result = run_eval(capsys, "fitted", "photos")
    assert (result["accuracy"], result["left_out"]) == (pytest.approx(summary["eval/accuracy"]), 0)
    assert "All 27 images" in refusal(capsys, "eval", "--weights=fitted", "--data=photos/train")


def test_a_run_with_no_list_is_scored_on_what_it_held_out_unless_its_data_has_changed(fitted, capsys):
    record = json.loads((path := Path("run/checkpoints/1/_CHECKPOINT_METADATA")).read_text())
    del record["custom_metadata"]["arrays"]["seen"]
    path.write_text(json.dumps(record))
    result = run_eval(capsys, "run", shutil.copytree("photos", "moved"))
    assert (result["count"], result["left_out"]) == (fitted["eval/count"], fitted["train_examples"])

    Path("photos/cat/0.png").rename("photos/cat/renamed.png")
    assert "All 40 images" in refusal(capsys, "eval", "--weights=run", "--data=photos")
    assert run_eval(capsys, "run", Path("photos").rename("unknown"))["left_out"] is None


def test_a_run_that_starts_from_one_with_no_list_inherits_its_images(fitted):
    record = json.loads((path := Path("run/checkpoints/1/_CHECKPOINT_METADATA")).read_text())
    del record["custom_metadata"]["arrays"]["seen"], record["custom_metadata"]["run"]["inputs"]["pixels"]
    path.write_text(json.dumps(record))
    again = vit_jax.fit("run", "photos", "again", {"data.holdout": 0.6})
    assert again["eval/count"] == fitted["eval/count"]
    assert remembered("again", "photos") == fitted["train_examples"]


def test_keeping_copies_scores_every_image_and_says_so(fitted, capsys):
    result = run_eval(capsys, "run", "photos", "--config.data.copies=keep")
    assert (result["count"], result["trained_on"]) == (40, True)
