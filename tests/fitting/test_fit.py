"""`vit-jax fit`, and training that starts from a fitted head."""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import vit_jax
from tests import runs
from tests.fitting.examples import COLOURS, add_photos, export_backbone
from tests.trees import assert_close
from vit_jax import UserError, analysis, cli, limits, outputs, precision, storage
from vit_jax.data import images
from vit_jax.fitting import head
from vit_jax.runtime import checkpoints
from vit_jax.runtime.workdir import Workdir
from vit_jax.studies import protocols


def test_the_workdir_serves_every_command(backbone, photos, capsys):
    assert cli.main(["fit", f"--weights={backbone}", "--data=photos", "--workdir=my run"]) == 0
    printed, summary = (
        capsys.readouterr().out,
        json.loads((photos.parent / "my run/summary.json").read_text()),
    )
    assert "Balanced accuracy" in printed and "Cross-validation on 47" in printed and "'my run'" in printed
    assert summary["eval/balanced_accuracy"] > 0.7

    scored = protocols.evaluate("my run", "photos", overrides={"execution.dtype": "fastest"})
    in_float32 = protocols.evaluate("my run", "photos")
    for name in ("accuracy", "balanced_accuracy", "loss"):
        assert scored[name] == pytest.approx(summary[f"eval/{name}"], abs=1e-4)
        assert in_float32[name] == pytest.approx(scored[name], abs=0.01)
    model, files = vit_jax.load("my run"), sorted(photos.glob("test/*/*"))
    right = [
        top["label"] == file.parent.name for (top,), file in zip(model.predict(files, 1), files, strict=True)
    ]
    assert np.mean(right) == pytest.approx(summary["eval/accuracy"])

    assert cli.main(["export", "--weights=my run", "--format=onnx", "--out=model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    pixels, (given,) = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("f"), session.get_inputs()
    fed = pixels if given.shape[-1] == 3 else pixels.transpose(0, 3, 1, 2)
    np.testing.assert_allclose(session.run(None, {given.name: fed})[0], model.logits(pixels), atol=2e-3)

    assert cli.main(["report", "my run"]) == 0
    page = (photos.parent / "my run/report.html").read_text()
    assert "=blue" in page and "Cross-validation" in page and "log_every" not in page

    settings = {"init_from": "my run", "keep_head": True, "data.source": "photos", "image_size": 8}
    config = vit_jax.load_config("finetune", settings | {"total_steps": 1, "optimizer.learning_rate": 1e-9})
    assert vit_jax.train(config, "tuned")["eval/loss"] == pytest.approx(summary["eval/loss"], abs=1e-3)
    with pytest.raises(UserError, match="init_from"):
        vit_jax.train(config, "my run")
    with pytest.raises(UserError, match="a training run"):
        vit_jax.fit(backbone, "photos", "tuned", overwrite=True)


def test_only_new_photos_are_decoded_and_the_head_is_as_without_a_cache(backbone, photos, monkeypatch):
    assert vit_jax.fit(backbone, photos, "run")["fit"]["computed"] == 71
    add_photos(photos / "train", (1, 0, 2), seed=2)
    (photos / "train/red/0-0.png").rename(photos / "train/green/relabelled.png")
    shutil.copy(photos / "train/red/2-0.png", photos / "train/red/0-1.png")  # Changed under its old name.
    decoded, real = [], images.fit
    monkeypatch.setattr(images, "fit", lambda *arguments: decoded.append(1) or real(*arguments))
    summary = vit_jax.fit(backbone, photos, "run")
    assert summary["fit"]["computed"] == len(decoded) == 4 and summary["train_examples"] == 50
    assert [path.name for path in (photos.parent / "run/checkpoints").iterdir()] == ["2"]

    for database in (photos.parent / "cache/features").iterdir():
        database.write_bytes(b"damaged" * 1000)
    assert vit_jax.fit(backbone, photos, "anew")["fit"]["computed"] == 74
    assert_close(vit_jax.load("anew").weights.params, vit_jax.load("run").weights.params, 0)


def test_other_weights_or_pixels_do_not_share_features(backbone, photos):
    vit_jax.fit(backbone, photos, "run")
    other = export_backbone(photos.parent / "other", seed=1)
    with pytest.raises(UserError, match="--overwrite"):
        vit_jax.fit(other, photos, "run")
    assert vit_jax.fit(other, photos, "run", overwrite=True)["fit"]["computed"] == 71
    assert vit_jax.fit(backbone, photos, "std", {"preprocess.std": 0.25})["fit"]["computed"] == 71
    larger = vit_jax.fit(backbone, photos, "larger", {"image_size": "12x16"})
    assert larger["fit"]["computed"] == 71
    scored = protocols.evaluate("larger", photos, overrides={"execution.dtype": "fastest"})
    assert scored["loss"] == pytest.approx(larger["eval/loss"], abs=1e-4)


def test_the_processor_decides_the_precision_and_each_has_its_own_features(backbone, photos, monkeypatch):
    for has_bfloat16, dtype in ((True, "bfloat16_matmul"), (False, "float32")):
        monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda answer=has_bfloat16: answer)
        assert vit_jax.fit(backbone, photos, dtype)["fit"]["computed"] == 71
        assert Workdir(photos.parent / dtype).latest().run.machine["dtype"] == dtype
    assert vit_jax.fit(backbone, photos, "asked", {"execution.dtype": "float32"})["fit"]["computed"] == 0


def test_a_failed_save_leaves_the_earlier_head(backbone, photos, monkeypatch):
    vit_jax.fit(backbone, photos, "run")
    before = vit_jax.load("run").weights.params
    add_photos(photos / "train", (0, 0, 3), seed=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.Saver, "save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        vit_jax.fit(backbone, photos, "run")
    assert_close(vit_jax.load("run").weights.params, before, 0)
    assert vit_jax.fit(backbone, photos, "run")["fit"]["computed"] == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_refit_that_is_killed_at_any_moment_leaves_a_model_with_its_own_summary(
    backbone, photos, monkeypatch
):
    vit_jax.fit(backbone, "photos", "run")
    shutil.move(photos / "train/red", photos / "train/pink")
    shutil.move(photos / "test/red", photos / "test/pink")
    moments = []

    def photographing(action):
        def act(*arguments, **options):
            moments.append(shutil.copytree("run", f"moments/{len(moments)}"))
            return action(*arguments, **options)

        return act

    with monkeypatch.context() as patch:
        for module, name in ((storage, "write_whole"), (outputs, "remove")):
            patch.setattr(module, name, photographing(getattr(module, name)))
        vit_jax.fit(backbone, "photos", "run")
    steps = []
    for moment in [*moments, "run"]:
        steps.append(storage.read_json(f"{moment}/summary.json")["step"])
        assert ("pink" in vit_jax.load(moment).labels) == (steps[-1] == 2)
    assert steps.count(1) > 3 and steps[-2:] == [2, 2] and os.listdir("run/checkpoints") == ["2"]
    torn = moments[steps.index(2) - 1]
    with pytest.raises(UserError, match="Repeat that command"):
        analysis.write_report(torn)
    assert vit_jax.fit(backbone, "photos", torn)["step"] == 3 and os.listdir(f"{torn}/checkpoints") == ["3"]
    analysis.write_report(torn)


def test_another_projects_model_needs_overwrite(backbone, photos, monkeypatch):
    workdir = photos.parent / "run"
    vit_jax.fit(backbone, "photos", workdir)
    add_photos(photos.parent / "second/photos", (6, 6, 6), seed=2)
    monkeypatch.chdir("second")
    for split in ("train", "test"):  # The first folder is emptied, and used again for other things.
        for name in COLOURS:
            shutil.move(photos / split / name, photos / split / f"not {name}")
    from_python = {"train": [(str(path), path.parent.name) for path in sorted(photos.glob("test/*/*"))]}
    for data in ("photos", photos):
        with pytest.raises(UserError, match=r"holds a head that was fitted .* \(=blue, green, red\)"):
            vit_jax.fit(backbone, data, workdir)
    assert vit_jax.fit(backbone, from_python, workdir, overwrite=True)["step"] == 2
    assert vit_jax.fit(backbone, from_python, workdir)["step"] == 3
    with pytest.raises(UserError, match="--overwrite"):
        vit_jax.fit(backbone, {"train": from_python["train"][1:]}, workdir)


def test_a_damaged_feature_is_computed_again(backbone, photos):
    wanted = vit_jax.fit(backbone, "photos", "run")["train/loss"]
    (path,) = photos.parent.glob("cache/features/*.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        first, second = (row for (row,) in database.execute("SELECT value FROM features LIMIT 2"))
        flipped = bytes([*first[:3], first[3] ^ 0x10, *first[4:]])
        for number, row in enumerate([flipped, first, second[:-4], 7], 1):
            database.execute("UPDATE features SET value = ? WHERE rowid = ?", [row, number])
    assert vit_jax.fit(backbone, "photos", "run")["train/loss"] == wanted


def test_a_full_scratch_disk_is_not_blamed_on_the_workdir(backbone, photos, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
    assert cli.main(["fit", f"--weights={backbone}", "--data=photos"]) == 1
    assert f"cannot be kept in {photos.parent / 'cache/features'}" in capsys.readouterr().err


def test_a_class_of_one_photo_and_its_copy_is_not_cross_validated(backbone, photos):
    add_photos(photos / "few", (6, 6, 1))
    (photos / "few/=blue/copy.png").write_bytes((photos / "few/=blue/0-0.png").read_bytes())
    summary = vit_jax.fit(backbone, photos / "few", "run", {"data.holdout": 0})
    assert summary["fit"]["images"] == 12


def test_several_labels(backbone, photos):
    tags = {"red": "red;warm", "green": "green", "=blue": "blue"}
    rows = [f"{f.relative_to(photos)},{tags[f.parent.name]},{f.parts[-3]}" for f in photos.glob("*/*/*")]
    (photos / "tags.csv").write_text("\n".join(["path,tags,split", *sorted(rows)]))
    summary = vit_jax.fit(backbone, photos / "tags.csv", "run")
    assert summary["fit"]["metric"] == "map" and summary["eval/map"] > 0.8
    assert vit_jax.load("run").weights.sigmoid
    assert protocols.evaluate("run", photos / "tags.csv")["map"] == pytest.approx(summary["eval/map"])


def test_data_from_python_and_nothing_held_out(backbone, photos):
    pairs = [(np.asarray(Image.open(file)), file.parent.name) for file in sorted(photos.glob("train/*/*"))]
    summary = vit_jax.fit(backbone, {"train": pairs}, "given", {"data.holdout": 0})
    assert "eval/accuracy" not in summary and summary["train_examples"] == 47
    vit_jax.fit(backbone, photos, "files")
    ours, theirs = (vit_jax.load(name).weights for name in ("given", "files"))
    assert ours.labels == theirs.labels
    assert_close(ours.params, theirs.params, 1e-4)
    assert cli.main(["report", "given"]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.optimizer.learning_rate=0.1"], "has no optimizer.learning_rate"),
        (["--config.data.sampling=balanced"], "has no data.sampling"),
        (["--config.data.source=x"], "Use --data"),
        (["--data=photos/train/red"], "class"),
        (["--data=nowhere"], "does not exist"),
        (["--workdir=photos/train/red/0-0.png"], "0-0.png"),
    ],
)
def test_mistakes_are_named(backbone, photos, capsys, flags, message):
    assert cli.main(["fit", f"--weights={backbone}", "--data=photos", *flags]) == 2
    assert message in capsys.readouterr().err


def test_too_many_classes_are_refused_before_any_image_is_read(backbone, photos, monkeypatch):
    monkeypatch.setattr(limits, "FITTED_CLASSES", limits.Limit(2, "classes"))
    with pytest.raises(UserError, match="limit of 2 classes"):
        vit_jax.fit(backbone, photos, "run")
    assert not (photos.parent / "cache/features").exists()


def preset(backbone, **changes):
    small = {
        "init_from": backbone,
        "data.source": "photos",
        "image_size": 8,
        "total_steps": 4,
        "log_every": 2,
    }
    return small | changes


def test_the_preset_starts_from_the_fitted_head_and_resumes_without_fitting(backbone, photos, monkeypatch):
    fitted = vit_jax.fit(backbone, photos, "fitted")
    config = vit_jax.load_config("finetune_adamw", preset(backbone, keep_best=False, refit_head=False))
    whole = vit_jax.train(config, "whole")
    assert whole["fit"]["computed"] == 0 and whole["fit"]["scores"]["eval/loss"] == fitted["eval/loss"]
    start, end = (vit_jax.load(name).weights.params for name in ("fitted", "whole"))
    assert_close(end, start, 1e-4)  # Four steps of about 1e-5.
    assert not np.array_equal(end["head"]["kernel"], start["head"]["kernel"])

    with pytest.raises(ZeroDivisionError):
        vit_jax.train(config, "broken", callbacks=[lambda row: 1 / 0])
    monkeypatch.setattr(head, "fit", None)
    assert vit_jax.train(config, "broken")["fit"] == whole["fit"]
    assert_close(vit_jax.load("broken").weights.params, end, 0)


@pytest.mark.parametrize("changes", [{}, {"optimizer.polyak": 0.5, "mesh.fsdp": 2, "model.lora_rank": 2}])
def test_the_preset_ends_with_the_head_that_fits_its_features(backbone, photos, monkeypatch, changes):
    add_photos(photos / "validation", (4, 4, 4), seed=2)
    settings = preset(backbone, keep_best=False, **changes, **{"optimizer.learning_rate": 0.01})
    config = vit_jax.load_config("finetune_adamw", settings)
    summary = vit_jax.train(config, "run")
    again = vit_jax.fit("run", photos, "again")
    ours, theirs = (vit_jax.load(name).weights.params["head"] for name in ("run", "again"))
    factor = np.linalg.norm(ours["kernel"]) / np.linalg.norm(theirs["kernel"])  # Validation images chose it.
    assert_close(ours, {name: factor * part for name, part in theirs.items()}, 1e-4)
    assert summary["eval/accuracy"] == again["eval/accuracy"] and again["fit"]["computed"] == 24

    def stop_in_the_second(*arguments, real=head.fit, is_tuned, **options):
        if is_tuned:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(head, "fit", stop_in_the_second)
        vit_jax.train(config, "stopped")
    assert Workdir("stopped").steps() == [3]
    vit_jax.train(config, "stopped")
    assert_close(vit_jax.load("stopped").weights.params, vit_jax.load("run").weights.params, 0)


def test_a_run_that_ends_below_its_fitted_head_hands_that_over(backbone, photos, capsys):
    settings = preset(backbone, refit_head=False, **{"optimizer.learning_rate": 3.0})
    assert (
        cli.main(["train", "--config=finetune_adamw", *(f"--config.{k}={x}" for k, x in settings.items())])
        == 0
    )
    printed = capsys.readouterr().out
    assert "hands over the weights of step 0" in printed and "Training took the validation" in printed


def test_keep_best_never_ends_below_the_fitted_head(backbone, photos):
    ruinous = {"optimizer.learning_rate": 3.0, "keep_best": True, "eval_every": 2, "keep_checkpoints": 1}
    only_train = {"data.source": "photos/train", "select_by": "validation/loss", "log_every": 1}
    ruinous["refit_head"] = False
    config = vit_jax.load_config("finetune_adamw", preset(backbone, **ruinous, **only_train))
    with pytest.raises(ZeroDivisionError):
        vit_jax.train(config, "run", callbacks=[lambda row: 1 / 0])
    shutil.rmtree("run/checkpoints/1")  # As if it had been killed before its second save.
    summary, fitted = vit_jax.train(config, "run"), vit_jax.fit(backbone, "photos/train", "fitted")
    assert summary["best"]["step"] == 0 and summary["last"]["validation/loss"] > fitted["validation/loss"]
    assert summary["validation/loss"] == pytest.approx(fitted["validation/loss"], abs=1e-4)
    assert_close(vit_jax.load("run").weights.params, vit_jax.load("fitted").weights.params, 0)
    assert cli.main(["report", "run"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_from": None, "model.name": "Ti/16"}, "init_from"),
        ({"keep_head": True}, "keep_head"),
        ({"model.pre_logits": 8}, "pre_logits"),
        ({"objective.name": "moco_v3"}, "moco_v3"),
    ],
)
def test_fit_head_needs_a_plain_new_head(backbone, photos, changes, message):
    with pytest.raises(UserError, match=f"fit_head.*{message}"):
        vit_jax.train(vit_jax.load_config("finetune", preset(backbone, fit_head=True, **changes)), "run")


@pytest.mark.slow
def test_two_hosts_start_from_one_head(backbone, photos):
    add_photos(photos / "validation", (4, 4, 4), seed=2)  # Or fine-tuning would hold some out.
    flags = [f"--config.{key}={value}" for key, value in preset(backbone).items()]
    flags += [f"--coordinator=127.0.0.1:{runs.free_port()}", "--num_processes=2", "--workdir=two"]
    hosts = [runs.start("train", "--config=finetune_adamw", *flags, f"--process_id={i}") for i in range(2)]
    for host in hosts:
        _, errors = host.communicate(timeout=600)
        assert host.returncode == 0, errors
    vit_jax.fit(backbone, photos, "fitted")
    assert_close(vit_jax.load("two").weights.params, vit_jax.load("fitted").weights.params, 2e-4)
    start, last = (vit_jax.load(name).weights.params["head"]["kernel"] for name in ("fitted", "two@last"))
    assert np.corrcoef(start.ravel(), last.ravel())[0, 1] > 0.99 and abs(start - last).max() > 1e-3
