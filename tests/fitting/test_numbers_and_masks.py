"""Regression and segmentation, through every command that takes them."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import linear_model, metrics, pipeline, preprocessing

import vit_jax
from tests import runs, shapes
from vit_jax import cli
from vit_jax.analysis import trace_attention, write_report
from vit_jax.cli import closing
from vit_jax.data import SourceSpec, images
from vit_jax.data.augment import on_device
from vit_jax.data.sources import row_fields
from vit_jax.errors import UserError
from vit_jax.experiment import tuning
from vit_jax.fitting import patches, ridge
from vit_jax.objectives.segmentation import pixel_losses
from vit_jax.settings import sweep_format
from vit_jax.studies import protocols, sweep

KEYS = {"numbers": {"data.target_key": "height,width"}, "masks": {"data.mask_key": "mask"}}
SMALL = {"image_size": 16, "model.name": "Ti/4", "evaluators.batch_size": 8, "augment.crop": "none"}
pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(shapes.write(tmp_path_factory.mktemp("shapes"), 80))


def config(folder, kind, **more):
    return runs.tiny({**SMALL, "data.source": str(folder), **KEYS[kind], "total_steps": 60, **more})


@pytest.fixture(scope="module")
def made(folder, tmp_path_factory):
    """The workdir and the summary of each command for each kind. `fit` starts from the trained masks."""
    root, found = tmp_path_factory.mktemp("runs"), {}
    with runs.on_one_device():
        for kind in KEYS:
            found["train", kind] = root / kind, vit_jax.train(config(folder, kind), root / kind)
        for kind, keys in KEYS.items():
            workdir = root / f"fit_{kind}"
            found["fit", kind] = workdir, vit_jax.fit(root / "masks", folder, workdir, keys)
    return found


def rows_of(folder, split):
    return [row for row in csv.DictReader((folder / "labels.csv").open()) if row["split"] == split]


def photos(folder, split="test"):
    return [str(folder / row["image"]) for row in rows_of(folder, split)]


def numbers(folder, split="test"):
    return np.array([[row["height"], row["width"]] for row in rows_of(folder, split)], float)


def true_masks(folder, split="test"):
    return [np.asarray(Image.open(folder / row["mask"])) // 255 for row in rows_of(folder, split)]


def logits_of(model, paths):
    own = model.weights.preprocessing
    pixels = np.asarray(on_device.normalise(np.stack([images.prepare(path, own) for path in paths]), own))
    return pixels, model.logits(pixels)


def enlarged(logits, size):
    return torch.nn.functional.interpolate(logits.permute(0, 3, 1, 2), size, mode="bilinear")


@pytest.mark.parametrize("command", ["train", "fit"])
def test_the_scores_of_numbers_are_scikit_learns(command, made, folder):
    workdir, summary = made[command, "numbers"]
    listed = vit_jax.load(workdir).predict(photos(folder))
    assert [entry["label"] for entry in listed[0]] == ["height", "width"]
    predicted, true = [[entry["value"] for entry in each] for each in listed], numbers(folder)
    wanted = {
        "mae": metrics.mean_absolute_error(true, predicted),
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "r2": metrics.r2_score(true, predicted),
    }
    assert wanted["mae"] < 4  # In the data's units, although the widths are above 1,000.
    result = protocols.evaluate(workdir, folder)
    for name, value in wanted.items():
        assert summary[f"eval/{name}"] == pytest.approx(value, abs=1e-3)
        assert result[name] == pytest.approx(value, abs=1e-3)
    one = protocols.evaluate(workdir, folder, overrides={"data.target_key": "width"})
    assert one["mae"] == pytest.approx(result["per_target"][1]["mae"])


@pytest.mark.parametrize("command", ["train", "fit"])
def test_the_scores_of_masks_are_scikit_learns_at_their_own_size(command, made, folder):
    workdir, summary = made[command, "masks"]
    model, truth = vit_jax.load(workdir), true_masks(folder)
    logits = torch.tensor(logits_of(model, photos(folder))[1])
    predicted = [
        enlarged(x[None], mask.shape)[0].argmax(0).numpy() for x, mask in zip(logits, truth, strict=True)
    ]
    for ours, theirs in zip(model.segment(photos(folder)), predicted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    pixels = [np.concatenate([mask.ravel() for mask in each]) for each in (truth, predicted)]
    miou, result = metrics.jaccard_score(*pixels, average="macro"), protocols.evaluate(workdir, folder)
    assert miou > 0.75
    assert [summary["eval/miou"], result["miou"]] == pytest.approx([miou] * 2)
    assert result["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*pixels))


def test_eval_matches_classes_by_name_and_leaves_out_ignored_pixels(made, folder, tmp_path):
    workdir = made["fit", "masks"][0]
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    for path in (copy / "masks").iterdir():
        mask = np.asarray(Image.open(path)) // 255
        mask[:, :9] = 255
        Image.fromarray(mask).save(path)
    predicted = vit_jax.load(workdir).segment(photos(folder))
    pixels = [
        np.concatenate([mask[:, 9:].ravel() for mask in each]) for each in (true_masks(folder), predicted)
    ]
    wanted = metrics.jaccard_score(*pixels, average="macro")
    assert protocols.evaluate(workdir, copy)["miou"] == pytest.approx(wanted)
    with pytest.raises(UserError, match=r"have the class 1, but the model's are 0, 255"):
        protocols.evaluate(workdir, copy, overrides={"data.mask_ignore": "none"})


def test_eval_reads_masks_as_the_weights_training_did(made, folder, tmp_path):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    (copy / "second").mkdir()
    for path in (copy / "masks").iterdir():
        mask = 1 - np.asarray(Image.open(path)) // 255
        mask[:, :9] = 255
        Image.fromarray(mask).save(copy / "second" / path.name)
    text = (copy / "labels.csv").read_text().replace("mask,", "mask,other,")
    (copy / "labels.csv").write_text(re.sub(r"masks/(\S+?),", r"masks/\1,second/\1,", text))
    keys = {"data.mask_key": "other", "data.mask_ignore": "none"}
    summary = vit_jax.fit(made["train", "masks"][0], copy, tmp_path / "run", keys)
    exported = vit_jax.weights.export(vit_jax.load(tmp_path / "run").weights, "onnx", tmp_path / "a.onnx")
    for weights in (tmp_path / "run", exported):
        assert protocols.evaluate(weights, copy)["miou"] == pytest.approx(summary["eval/miou"])


def test_another_evaluators_error_is_not_taken_for_a_heads():
    assert closing.run_scores({"eval/rmse": 0.5}, "nowhere") == ""


def test_the_fitted_head_is_scikit_learns_ridge(made, folder):
    workdir, summary = made["fit", "numbers"]
    model = vit_jax.load(workdir)
    theirs = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(summary["fit"]["l2"]))
    theirs.fit(model.features(photos(folder, "train")).astype(float), numbers(folder, "train"))
    wanted = theirs.predict(model.features(photos(folder)))
    np.testing.assert_allclose(logits_of(model, photos(folder))[1], wanted, atol=0.02)
    assert [each["l2"] for each in summary["fit"]["tried"]] == list(ridge.PENALTIES)


def test_the_fitted_head_of_masks_has_the_least_loss(made, folder):
    workdir, summary = made["fit", "masks"]
    model, side = vit_jax.load(workdir), 4 * patches.PIXELS_A_PATCH
    grids = torch.tensor(model.features(photos(folder, "train"), "grid"), dtype=torch.float64)
    sampled = [
        Image.fromarray(mask).resize((side, side), Image.Resampling.NEAREST)
        for mask in true_masks(folder, "train")
    ]
    truth, deviation = torch.tensor(np.array(sampled)).long(), grids.std((0, 1, 2), correction=0)

    def total(kernel, bias):
        loss = torch.nn.functional.cross_entropy(enlarged(grids @ kernel + bias, (side, side)), truth)
        return (
            loss * 16 * len(grids) + summary["fit"]["l2"] / 2 * (kernel * deviation[:, None]).square().sum()
        )

    head = [
        torch.tensor(model.weights.params["head"][x], dtype=torch.float64).requires_grad_()
        for x in ("kernel", "bias")
    ]
    ours, solver = total(*head).item(), torch.optim.LBFGS(head, max_iter=300, line_search_fn="strong_wolfe")

    def closure():
        solver.zero_grad()
        (value := total(*head)).backward()
        return value

    solver.step(closure)
    assert ours == pytest.approx(total(*head).item(), rel=0.01)


def test_the_pixel_loss_is_pytorchs():
    random = np.random.default_rng(0)
    logits, masks = random.normal(size=(3, 4, 5, 3)), random.choice(np.uint8([0, 1, 2, 255]), (3, 13, 17))
    each = torch.nn.functional.cross_entropy(
        enlarged(torch.tensor(logits), (13, 17)),
        torch.tensor(masks).long(),
        ignore_index=255,
        reduction="none",
    )
    np.testing.assert_allclose(pixel_losses(logits.astype(np.float32), masks), each.mean((1, 2)), rtol=1e-5)


@pytest.mark.parametrize("kind", KEYS)
def test_onnx_gives_the_same_and_reads_back(kind, made, folder, tmp_path):
    model = vit_jax.load(made["train", kind][0])
    pixels, wanted = logits_of(model, photos(folder)[:3])
    path = vit_jax.weights.export(model.weights, "onnx", tmp_path / "model.onnx")
    (given,) = onnxruntime.InferenceSession(str(path)).run(
        None, {"pixel_values": pixels.transpose(0, 3, 1, 2)}
    )
    np.testing.assert_allclose(np.moveaxis(given, 1, -1), wanted, atol=1e-3)
    assert vit_jax.load(path).predict(photos(folder)[:1]) == model.predict(photos(folder)[:1])


def test_other_formats_refuse_a_head_of_masks(made, tmp_path):
    with pytest.raises(UserError, match=r"predicts masks. Use --format=onnx\."):
        vit_jax.weights.export(vit_jax.load(made["train", "masks"][0]).weights, "hf", tmp_path / "hf")


def test_predict_writes_a_column_for_each_number(made, folder, tmp_path, capsys):
    weights, paths = f"--weights={made['fit', 'numbers'][0]}", photos(folder)[:2]
    assert not cli.main(["predict", weights, *paths, f"--out={tmp_path}/out.csv"])
    assert not cli.main(["predict", weights, *paths])
    rows = list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))
    assert list(rows[0]) == ["path", "height", "width", "error"]
    assert f"{float(rows[0]['width']):.6g}  width" in capsys.readouterr().out


def test_predict_writes_masks_with_the_values_of_the_training_masks(made, folder, tmp_path):
    workdir, paths = made["fit", "masks"][0], photos(folder)[:2]
    command = ["predict", f"--weights={workdir}", *paths, f"--out={tmp_path}/out"]
    assert not cli.main(command) and not cli.main(command)
    for path, mask in zip(paths, vit_jax.load(workdir).segment(paths), strict=True):
        np.testing.assert_array_equal(Image.open(tmp_path / "out" / Path(path).name), 255 * mask)
    for taken in ("masks", "images"):  # Neither the true masks nor the photos are replaced.
        assert cli.main([*command[:-1], f"--out={folder / taken}"]) == 2
    (shares,) = vit_jax.load(workdir).predict(paths[1])
    assert {each["label"]: each["share"] for each in shares}["255"] == mask.mean()


@pytest.mark.parametrize("command", ["train", "fit"])
@pytest.mark.parametrize("kind", KEYS)
def test_the_report_and_the_closing_words(command, kind, made, folder, tmp_path, capsys):
    workdir, summary = made[command, kind]
    page = Path(write_report(workdir, tmp_path / "report.html")).read_text()
    wanted = {"numbers": ("Predicted against true", 20), "masks": ("under its true mask", 11)}[kind]
    assert wanted[0] in page and page.count("data:image/jpeg") == wanted[1]
    assert not cli.main(["eval", f"--weights={workdir}", f"--data={folder}"])
    score = f"{summary['eval/mae']:.2f}"[:3] if kind == "numbers" else f"{summary['eval/miou']:.2%}"
    assert re.match(rf"Mean [\w ]+: {score}\d* on 20 images", capsys.readouterr().out)


@pytest.mark.parametrize("kind", KEYS)
def test_attention_is_traced_with_no_class_as_its_caption(kind, made, folder):
    assert trace_attention(vit_jax.load(made["fit", kind][0]), photos(folder)[:1]).captions == [""]


@pytest.mark.parametrize("kind", KEYS)
def test_a_kept_head_predicts_as_before(kind, made, folder, tmp_path):
    workdir, summary = made["train", kind]
    keys = {"init_from": str(workdir), "keep_head": True, "total_steps": 1, "optimizer.learning_rate": 1e-9}
    again = vit_jax.train(config(folder, kind, **keys), tmp_path / "a")
    metric = "eval/mae" if kind == "numbers" else "eval/miou"
    assert again[metric] == pytest.approx(summary[metric], abs=1e-3)
    with pytest.raises(UserError, match="Set keep_head=False"):
        vit_jax.train(config(folder, "masks" if kind == "numbers" else "numbers", **keys), tmp_path / "b")


@pytest.mark.parametrize("kind", KEYS)
def test_tuning_never_hands_over_less(kind, made, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(tuning, "_EPOCHS", 1)
    summary = vit_jax.fit(made["train", "masks"][0], folder, tmp_path, KEYS[kind], tune=True)
    about, metric = summary["tuning"], "mae" if kind == "numbers" else "miou"
    assert about["metric"] == f"validation/{metric}"
    assert about["chosen"] == (
        about["tuned"] <= about["frozen"] if kind == "numbers" else about["tuned"] >= about["frozen"]
    )
    assert protocols.evaluate(tmp_path, folder)[metric] == pytest.approx(summary[f"eval/{metric}"], abs=1e-3)


def test_masks_change_their_size_with_a_phase(folder, tmp_path):
    keys = {"schedule.phases": ("0.5 image_size=8",), "augment.crop": "inception", "augment.flip": True}
    assert vit_jax.train(config(folder, "masks", **keys), tmp_path)["eval/miou"] > 0.7


@pytest.mark.parametrize("kind", KEYS)
def test_the_commands_that_look_before_a_run(kind, folder):
    flags = runs.tiny_flags({**SMALL, "data.source": folder, **KEYS[kind]})
    key = [f"--{name.removeprefix('data.')}={value}" for name, value in KEYS[kind].items()]
    assert not cli.main(["data", "check", str(folder), *key])
    assert not cli.main(["doctor", *flags])
    assert not cli.main(["plan", *flags, "--tpu=v5e-8", "--basis=rough"])
    assert not cli.main(["benchmark", *flags, "--seconds=0.1"])


def test_fit_takes_a_masks_folder_without_a_key(made, tmp_path):
    source = shapes.write(tmp_path / "data", 100, table=False)
    summary = vit_jax.fit(made["train", "numbers"][0], source, tmp_path / "run", {"data.holdout": 0.3})
    assert vit_jax.load(tmp_path / "run").labels == ["0", "255"]
    assert summary["eval/miou"] > 0.5


def test_a_class_may_be_called_mask(made, tmp_path):
    shapes.write(tmp_path / "data", 10, table=False)
    (tmp_path / "data/images").rename(tmp_path / "data/nomask")
    for path in (tmp_path / "data/masks").rename(tmp_path / "data/mask").iterdir():
        Image.fromarray(shapes.rectangle(50 + int(path.stem))[0]).save(path.with_name(f"other{path.name}"))
        path.unlink()
    vit_jax.fit(made["train", "numbers"][0], tmp_path / "data", tmp_path / "run")
    assert vit_jax.load(tmp_path / "run").labels == ["mask", "nomask"]


def test_class_folders_about_masks_beside_unlabelled_images_are_classes(tmp_path):
    for name, numbers in (
        ("train/with_mask", range(4)),
        ("train/without_mask", range(4, 8)),
        ("test", range(3)),
    ):
        (tmp_path / name).mkdir(parents=True)
        for number in numbers:
            Image.fromarray(shapes.rectangle(number)[0]).save(tmp_path / name / f"{number}.png")
    assert not row_fields.has_only_masks(SourceSpec(str(tmp_path)))


def test_runs_of_numbers_are_compared_in_their_own_units(made, tmp_path):
    workdirs, summaries = zip(*(made[command, "numbers"] for command in ("train", "fit")), strict=True)
    assert not cli.main(["report", *map(str, workdirs), f"--out={tmp_path}/both.html"])
    assert all(f">{each['eval/mae']:.4g}<" in (tmp_path / "both.html").read_text() for each in summaries)


def test_protocols_for_classes_refuse_other_targets(made, folder):
    with pytest.raises(UserError, match="scores classes"):
        protocols.evaluate(made["train", "masks"][0], folder, "finetune", KEYS["numbers"])


def test_a_sweep_ranks_by_the_lowest_error(folder, tmp_path):
    base = config(folder, "numbers", total_steps=20)
    swept = sweep_format.sweep(base, sweep_format.grid({"optimizer.learning_rate": [1e-9, 3e-3]}))
    result = sweep.run(swept, tmp_path)
    assert result["metric"] == "validation/mae"
    assert result["table"][0]["mean"] < result["table"][1]["mean"]
    assert "validation/mae" in Path(write_report(tmp_path, tmp_path / "report.html")).read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.target_key": "a", "objective.name": "mae"}, "data.target_key has no effect with"),
        ({"data.target_key": "a", "data.mask_key": "b"}, "data.mask_key has no effect with"),
        ({"data.mask_key": "a", "preprocess.crop_fraction": 0.9}, "nothing may be cropped away"),
        ({"data.mask_ignore": "0"}, "no effect without masks"),
        ({"data.mask_key": "a", "image_size": 18}, "patches that cover"),
        ({"data.mask_key": "a", "augment.randaugment_ops": 1}, "cannot carry a mask"),
    ],
)
def test_mistakes_are_refused_without_the_data(keys, message):
    with pytest.raises(UserError, match=message):
        vit_jax.experiment.check(runs.tiny(SMALL | keys))


def test_a_batch_that_is_run_in_pieces_keeps_its_order(made, folder, monkeypatch):
    whole = vit_jax.load(made["train", "masks"][0]).features(photos(folder))
    monkeypatch.setattr("vit_jax.features._PIXELS_A_CORE", 3 * 16**2)
    np.testing.assert_allclose(
        vit_jax.load(made["train", "masks"][0]).features(photos(folder)), whole, atol=1e-5
    )
