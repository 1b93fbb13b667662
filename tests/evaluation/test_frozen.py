"""`eval` and `embed` on fixed weights, against `vit_jax.load` one image at a time."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

import vit_jax
from tests.evaluation.support import random_weights, refusal, run_eval, write_colours, write_image
from vit_jax import data, weights
from vit_jax.cli import main
from vit_jax.errors import UserError
from vit_jax.evaluation import imagenet
from vit_jax.evaluation.frozen import Frozen
from vit_jax.inference import Model
from vit_jax.weights.classes import imagenet_ids
from vit_jax.weights.seen import Seen


def listed(folder):
    paths = sorted(folder.glob("*/*.png"))
    return paths, np.array([path.parent.name for path in paths])


def test_classify_matches_classes_by_name(exported, colours, capsys):
    paths, names = listed(colours / "test")
    truth = np.array([{"red": 0, "blue": 2, "green": 3}[name] for name in names])
    predicted = np.array([top[0]["index"] for top in vit_jax.load(exported).predict(paths)])
    result = run_eval(capsys, exported, colours)
    assert (result["count"], result["split"]) == (21, "test")
    assert result["accuracy"] == pytest.approx((predicted == truth).mean())
    assert [entry["count"] for entry in result["per_class"]] == [7, 0, 7, 7]
    cells, counts = np.unique(np.c_[truth, predicted], axis=0, return_counts=True)
    assert result["confusion"] == np.c_[cells, counts].tolist()

    whole = run_eval(capsys, exported, colours / "test")  # A folder with no splits loses no image.
    assert (whole["split"], whole["confusion"]) == ("all", result["confusion"])
    assert main(["eval", f"--weights={exported}", f"--data={colours}", "--split=train"]) == 0
    assert "of 60 images" in capsys.readouterr().out


def test_another_image_size_interpolates_the_positions(colours):
    model = random_weights(3, ["blue", "green", "red"])
    model.params["backbone"]["position"]["grid"][:] = 0.3  # So that any interpolation gives the same.
    larger = random_weights(3)
    larger.params.update(head=model.params["head"], backbone=dict(model.params["backbone"]))
    position = model.params["backbone"]["position"] | {"grid": np.full((3, 3, 16), 0.3, np.float32)}
    larger.params["backbone"]["position"] = position
    larger = dataclasses.replace(larger, preprocessing=data.Preprocessing((12, 12)))
    paths, _ = listed(colours / "test")
    scores = [{entry["index"]: entry["probability"] for entry in top} for top in Model(larger).predict(paths)]
    loss = -np.mean([np.log(each[index // 7]) for index, each in enumerate(scores)])
    result = Frozen(model, size=(12, 12)).classify(data.open_source(data.SourceSpec(str(colours))), "test")
    assert result["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.fixture(scope="module")
def digit_features():
    """Headless weights, the digits, and each layer's features by another path than `Forward`."""
    model, source = random_weights(0, pre_logits=16), data.open_source(data.SourceSpec("digits"))
    source = dataclasses.replace(source, splits={role: s.sample(0, 300) for role, s in source.splits.items()})
    reference, features = Model(model), {}
    for role, split in source.splits.items():
        pictures = [split.store.picture(example.content) for example in split.examples()]
        features |= {(role, layer): reference.features(pictures, layer) for layer in ("pooled", "pre_logits")}
    return Frozen(model), source, features


def test_fewshot_is_a_ridge_on_the_drawn_examples(digit_features):
    from vit_jax.evaluation.fewshot import Probe

    frozen, source, features = digit_features
    train, test = source.splits["train"], source.splits["test"]
    result, probe = frozen.fewshot(source, "test", (2, 10), seeds=2, l2=4.0), Probe(source, (10,), 2)
    for row in result["by_shots"]:
        for draw, accuracy in zip(probe.draws, row["by_seed"], strict=True):
            chosen = np.isin(train.ids, probe.support.ids[draw[:, : row["shots"]]])
            support = features["train", "pre_logits"][chosen]
            x, queries = (
                np.c_[(each - support.mean(0)) / (support.std(0) + 1e-5), np.full(len(each), 100)]
                for each in (support, features["test", "pre_logits"])
            )
            ridge = RidgeClassifier(4.0, fit_intercept=False).fit(x, train.labels()[chosen])
            assert accuracy == pytest.approx(ridge.score(queries, test.labels()), abs=0.004)
    assert result["accuracy"] == pytest.approx(np.mean(result["by_shots"][1]["by_seed"]))
    assert result["accuracy"] > 0.3 and result["count"] == 300


def test_knn_streams_the_training_split(digit_features, monkeypatch):
    monkeypatch.setattr("vit_jax.evaluation.knn._BANK_CHUNK", 100)
    frozen, source, features = digit_features
    reference = KNeighborsClassifier(10, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    reference.fit(features["train", "pooled"], source.splits["train"].labels())
    expected = reference.score(features["test", "pooled"], source.splits["test"].labels())
    assert frozen.knn(source, "test", 10)["accuracy"] == pytest.approx(expected, abs=0.004)


def test_feature_protocols_hold_images_out_of_a_folder_with_no_splits(exported, tmp_path, capsys):
    folder = write_colours(tmp_path / "flat", {"": 20})
    held_out = data.open_source(data.SourceSpec(str(folder))).splits["validation"].count
    for flags in (["--protocol=knn", "--neighbours=3"], ["--protocol=fewshot", "--shots=5"]):
        result = run_eval(capsys, exported, folder, *flags)
        assert (result["accuracy"], result["count"], result["split"]) == (1.0, held_out, "validation")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--protocol=fewshto"], "Did you mean 'fewshot'"),
        (["--shots=5"], "It is for --protocol=fewshot"),
        (["--protocol=fewshot", "--shots=five"], "--shots"),
        (["--protocol=fewshot", "--shots=0"], "at least 1"),
        (["--protocol=fewshot", "--l2=0"], "l2 must be"),
        (["--protocol=knn", "--neighbours=0"], "neighbours must be"),
        (["--protocol=knn", "--split=train"], "cannot score it"),
        (["--split=tset"], "Did you mean 'test'"),
        (["--config.epochs=3"], "does not train"),
        (["--config.batch_size=0"], "batch_size must be"),
        (["--config.init_from=x"], "Use --weights"),
        (["--data=digits"], "unknown to"),
        (["--data="], "with --data"),
        (["--protocol=real"], "ImageNet's 1,000 classes"),
        (["--protocol=linear", "--rates=0,1"], "above 0"),
        (["--protocol=linear", "--config=finetune"], "no linear probe"),
        (["--protocol=finetune", "--rule=bit", "--config=finetune"], "Drop --config"),
        (["--protocol=vtab", "--tasks=cifar10"], "Did you mean 'cifar100'"),
    ],
)
def test_mistakes_are_named(flags, message, exported, colours, capsys, tmp_path):
    assert message in refusal(capsys, "eval", f"--weights={exported}", f"--data={colours}", *flags)
    assert not (tmp_path / "runs").exists()


def test_weights_with_no_head_cannot_classify(digit_features):
    with pytest.raises(UserError, match="no classification head"):
        digit_features[0].classify(digit_features[1], "test")


def test_knn_and_fewshot_give_scikit_learns_balanced_scores(digit_features):
    from sklearn import metrics

    from vit_jax.evaluation import fewshot, knn

    frozen, source, features = digit_features
    train, truth = source.splits["train"], source.splits["test"].labels()
    bank, queries, probe = (
        features["train", "pooled"],
        features["test", "pooled"],
        fewshot.Probe(source, (5,), 2),
    )
    supports = (np.isin(train.ids, probe.support.ids[draw]) for draw in probe.draws)
    ridges = [fewshot.fit(bank[chosen], train.labels()[chosen], 10).predict(queries) for chosen in supports]
    for result, draws in (
        (
            frozen.knn(source, "test", 5),
            [knn.classify([{"features": bank, "label": train.labels()}], queries, 10, 5)],
        ),
        (frozen.fewshot(source, "test", (2, 5), 2, layer="pooled"), ridges),
    ):
        balanced = np.mean([metrics.balanced_accuracy_score(truth, each) for each in draws])
        f1 = np.mean([metrics.f1_score(truth, each, average=None) for each in draws], 0)
        assert (result["balanced_accuracy"], result["macro_f1"]) == pytest.approx((balanced, f1.mean()))
        assert [entry["f1"] for entry in result["per_class"]] == pytest.approx(f1)


def test_embed_writes_features_with_their_paths(exported, colours, tmp_path, capsys):
    paths = sorted((colours / "test").glob("*/*"))
    expected = vit_jax.load(exported).features(paths)
    for name in ("new/features.npz", "features.csv"):
        assert main(["embed", f"--weights={exported}", f"--out={name}", str(colours / "test")]) == 0
    with np.load("new/features.npz") as saved:
        assert saved["paths"].tolist() == list(map(str, paths))
        np.testing.assert_array_equal(saved["features"], expected)
    with open("features.csv", newline="") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows] == list(map(str, paths))
    np.testing.assert_array_equal(np.float32([row[1:] for row in rows]), expected)
    assert ".npz or .csv" in refusal(capsys, "embed", f"--weights={exported}", "--out=x.png", colours)


@pytest.fixture(scope="module")
def imagenet_model(tmp_path_factory):
    """Its classes are ImageNet's, backwards."""
    model = random_weights(1000, imagenet_ids()[::-1])
    return str(weights.export(model, "hf", tmp_path_factory.mktemp("imagenet") / "model"))


def trained_on(model, path):
    """An export that remembers one image."""
    Path("remembered").mkdir()
    shutil.copy(path, "remembered")
    split = data.open_source(data.SourceSpec("remembered"), need_labels=False).splits["train"]
    return weights.export(dataclasses.replace(weights.read(model), seen=Seen.of(split)), "npz", "trained.npz")


def real_labels(model, paths):
    """Lists in which the best class is right for images 0 and 1, and only the second best for 2."""
    first, second = np.array(
        [[999 - e["index"] for e in top] for top in model.predict(paths, top=2)]
    ).T.tolist()
    worst = [999 - top[-1]["index"] for top in model.predict(paths, top=1000)]
    return [[first[0]], [worst[1], first[1]], [second[2]], [], [worst[4]]]


REAL = {"protocol": "real", "accuracy": 0.5, "top5": 0.75, "count": 4, "unlabelled": 1, "left_out": None}


def test_real_on_files(imagenet_model, tmp_path, capsys):
    # In class folders, the files' order is not that of their numbers.
    paths = [write_image(tmp_path / f"val/n{i % 2}/ILSVRC2012_val_{i + 2:08}.JPEG", i) for i in range(5)]
    (tmp_path / "real.json").write_text(json.dumps([[7], *real_labels(vit_jax.load(imagenet_model), paths)]))
    assert run_eval(capsys, imagenet_model, "val", "--protocol=real", "--labels=real.json") == REAL
    command = ["eval", f"--weights={imagenet_model}", "--data=val", "--protocol=real"]
    assert "--labels=real.json" in refusal(capsys, *command)
    trained = trained_on(imagenet_model, paths[0])
    result = run_eval(capsys, trained, "val", "--protocol=real", "--labels=real.json")
    assert (result["accuracy"], result["count"], result["left_out"]) == (pytest.approx(1 / 3), 3, 1)
    write_image(tmp_path / "val/n0/holiday.png", 0)
    assert "holiday.png" in refusal(capsys, *command, "--labels=real.json")


@pytest.mark.slow
def test_real_on_the_features_of_the_tfds_builder(imagenet_model, tmp_path, capsys):
    from tests.data.samples import write_tfds
    from tests.evaluation.test_vtab import real_builder

    paths = [tmp_path / f"{i}.jpg" for i in range(5)]
    for seed, path in enumerate(paths):
        Image.open(write_image(path, seed)).convert("RGB").save(path)
    examples = [
        {"image": str(path), "original_label": 0, "real_label": labels, "file_name": path.name}
        for path, labels in zip(paths, real_labels(vit_jax.load(imagenet_model), paths), strict=True)
    ]
    info = real_builder("imagenet2012_real", tmp_path).info
    features, keys = dict(info.features.items()), info.supervised_keys
    write_tfds(tmp_path, "imagenet2012_real", features, {"validation": examples}, supervised_keys=keys)
    flags = ["--protocol=real", f"--config.data.data_dir={tmp_path}"]
    assert run_eval(capsys, imagenet_model, "tfds:imagenet2012_real", *flags) == REAL


def test_objectnet(imagenet_model, tmp_path, capsys):
    shared = {"chair": list(range(0, 900, 3)), "mug": [1, 4], "pen": list(range(2, 900, 3))}
    tables = {
        "folder_to_objectnet_label": {name: name.title() for name in (*shared, "tarp")},
        "objectnet_to_imagenet_1k": {
            name.title(): "; ".join(f"thing, {index}" for index in members)
            for name, members in shared.items()
        },
        "pytorch_to_imagenet_2012_id": {str(index): (index + 7) % 1000 for index in range(1000)},
    }
    (tmp_path / "mappings").mkdir()
    for name, table in tables.items():
        (tmp_path / f"mappings/{name}.json").write_text(json.dumps(table))
    lines = [f"thing, {(line - 7) % 1000}\n" for line in range(1000)]
    (tmp_path / "mappings/imagenet_to_label_2012_v2").write_text("".join(lines))
    pictures, truth = [], np.arange(24) % 4
    for index, label in enumerate(truth):
        path = write_image(tmp_path / "images" / (*shared, "tarp")[label] / f"{index}.png", index, side=10)
        pictures.append(Image.open(path).copy())
        ImageOps.expand(pictures[-1], 2, "red").save(path)

    model, kept = vit_jax.load(imagenet_model), truth < 3
    preprocessing = dataclasses.replace(model.weights.preprocessing, **imagenet.OBJECTNET_CROP)
    pixels = np.stack([data.images.prepare(picture, preprocessing) for picture in pictures])
    logits = model.logits(pixels / np.float32(127.5) - 1)[kept, ::-1]
    grouped = np.stack([logits[:, members].max(1) for members in shared.values()], axis=1)
    losses = np.log(np.exp(grouped).sum(1)) - grouped[np.arange(18), truth[kept]]
    among_all = [row.argmax() in [*shared.values()][t] for row, t in zip(logits, truth[kept], strict=True)]

    result = run_eval(capsys, imagenet_model, tmp_path, "--protocol=objectnet")
    assert result["count"] == 18 and result["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    assert result["accuracy"] == pytest.approx((grouped.argmax(1) == truth[kept]).mean())
    assert result["accuracy_among_all"] == pytest.approx(np.mean(among_all))
    trained = trained_on(imagenet_model, tmp_path / "images/chair/0.png")
    result = run_eval(capsys, trained, tmp_path, "--protocol=objectnet")
    assert result["left_out"] == 1 and result["loss"] == pytest.approx(losses[1:].mean(), rel=1e-4)
    command = ["eval", f"--weights={imagenet_model}", "--protocol=objectnet"]
    assert "images/ and mappings/" in refusal(capsys, *command, "--data=images")
