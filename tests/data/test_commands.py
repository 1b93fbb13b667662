import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import distance, evaluate, open_source, photo, take_batches, write_photos
from vit_jax import cli
from vit_jax.data import Preprocessing
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.tools import dedup

NATIVE = Preprocessing(size=(40, 48))


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert cli.main(["data", *map(str, words)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words and not status else out + err

    return run


def scene(seed):
    """A picture with detail at several scales."""
    random = np.random.RandomState(seed)
    layers = [Image.fromarray(random.randint(0, 256, (side, side, 3), np.uint8)) for side in (3, 6, 12, 24)]
    resized = [layer.resize((160, 120), Image.Resampling.BICUBIC) for layer in layers]
    return Image.fromarray(np.average(resized, axis=0, weights=(4, 3, 2, 1.5)).astype(np.uint8))


def test_check(run, tmp_path):
    write_photos(tmp_path, ["train/cat/0.png", "train/cat/1.png", "train/dog/0.jpg", "test/dog/0.jpg"])
    photo(1).save(tmp_path / "test/dog/copy.bmp")
    (tmp_path / "train/dog/empty.jpg").touch()
    (tmp_path / "train/dog/notes.txt").touch()
    report = run("check", tmp_path, "--json")
    assert report["splits"] == {
        "train": {"count": 2, "classes": {"cat": 1, "dog": 1}},
        "test": {"count": 2, "classes": {"cat": 0, "dog": 2}},
    }
    assert report["unreadable"] == [f"{tmp_path}/train/dog/empty.jpg is empty."]
    assert report["ignored"] == ["train/dog/notes.txt"]
    assert [[member["path"] for member in group] for group in report["duplicates"]] == [
        [f"{tmp_path}/test/dog/copy.bmp", f"{tmp_path}/train/cat/1.png"]
    ]
    assert "duplicates under two labels: 1" in run("check", tmp_path, "--strict", status=2)


def test_prepare_keeps_pictures_labels_and_splits(run, tmp_path):
    root = write_photos(
        tmp_path / "My Pets", [f"{'ab'[i // 6]}/{i}.{('jpg', 'png', 'gif')[i % 3]}" for i in range(12)]
    )
    tags = Image.Exif()
    tags[0x0112] = 6
    photo(20).transpose(Image.Transpose.ROTATE_90).save(root / "a/turned.jpg", exif=tags)
    command = ("prepare", root, f"--out={tmp_path}/out", "--shards=3", "--json")
    done = run(*command)
    original, prepared = open_source(root), open_source("tfds:my_pets", data_dir=str(tmp_path / "out"))
    assert open_source(tmp_path / "out").fingerprint == open_source(done["folder"]).fingerprint
    assert prepared.class_names == ("a", "b") and prepared.splits["train"].random_access
    by_tfds = tensorflow_datasets().data_source("my_pets", data_dir=tmp_path / "out", download=False)
    for role, split in original.splits.items():
        places = {split.key_of(index): index for index in range(split.count)}
        order = [places[example["file_name"].decode()] for example in by_tfds[role]]
        assert sorted(order) == list(range(split.count)) and (role != "train" or order != sorted(order))
        before, after = evaluate(split, NATIVE), evaluate(prepared.splits[role], NATIVE)
        np.testing.assert_array_equal(before["label"][order], after["label"])
        errors = distance(before["image"][order], after["image"]).mean(axis=(1, 2, 3))
        assert errors.max() < 2 and np.count_nonzero(errors) <= 1

    # An interrupted run carries on, and another data set is not written over this one.
    first, second, _ = sorted((tmp_path / "out").glob("*/*/*-train.*"))
    written, content = first.stat().st_mtime_ns, second.read_bytes()
    second.unlink()
    run(*command)
    assert (first.stat().st_mtime_ns, second.read_bytes()) == (written, content)
    write_photos(root, ["a/new.jpg"])
    assert "other images" in run(*command, status=2)


def test_prepare_several_labels_and_none(run, tmp_path):
    root = write_photos(tmp_path / "photos", ["0.jpg", "1.jpg"])
    many = [f"{number:02}" for number in range(40)]
    (root / "tags.csv").write_text(f"path,labels\n0.jpg,{';'.join(many)}\n1.jpg,07\n")
    source = open_source(run("prepare", root / "tags.csv", "--out", tmp_path, "--json")["folder"], holdout=0)
    assert source.multi_label and source.class_names == tuple(many)
    labels = take_batches(source.splits["train"], 1, batch_size=2)[0]["label"]
    assert sorted(labels.tolist()) == [list(range(40)), [7] + [-1] * 39]

    (root / "tags.csv").unlink()
    folder = run("prepare", root, "--out", tmp_path / "out", "--max_side=24", "--json")["folder"]
    split = open_source(folder, need_labels=False).splits["train"]
    assert [split.store.picture(example.content).size for example in split.examples()] == [(24, 20)] * 2


def test_prepare_converts_a_stream(run, locations, tmp_path):
    source = locations("stream")
    prepared = open_source(run("prepare", source, "--out", tmp_path, "--shards=2", "--json")["folder"])
    before, after = (evaluate(s.splits["train"], NATIVE) for s in (open_source(source), prepared))
    np.testing.assert_array_equal(before["image"], after["image"])


def test_dedup_lists_copies_in_a_form_that_training_excludes(run, tmp_path):
    for folder in ("pool/a", "benchmark"):
        (tmp_path / folder).mkdir(parents=True)
    for seed in range(12):
        scene(seed).save(tmp_path / f"benchmark/{seed}.png")
        scene(100 + seed).save(tmp_path / f"pool/a/other {seed}.jpg")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "benchmark/12.png")
    Image.new("RGB", (9, 9), "blue").save(tmp_path / "pool/a/other blank.png")
    scene(5).crop((12, 0, 160, 112)).save(tmp_path / "benchmark/5.png")
    copies = {
        0: scene(0).resize((64, 64)),
        1: scene(1).crop((10, 3, 155, 110)),
        2: scene(2).convert("L").crop((0, 9, 146, 120)).resize((200, 150)),
        5: scene(5),
    }
    for seed, image in copies.items():
        image.save(tmp_path / f"pool/a/{seed}.jpg", quality=40)
    shutil.copy(tmp_path / "benchmark/12.png", tmp_path / "pool/a/12.png")
    listing = tmp_path / "exclude.txt"
    report = run("dedup", tmp_path / "pool", "--against", tmp_path / "benchmark", "--out", listing, "--json")
    assert {item["key"]: item["duplicates"] for item in report["duplicates"]} == {
        f"a/{seed}.{'png' if seed == 12 else 'jpg'}": f"{tmp_path}/benchmark/{seed}.png"
        for seed in (*copies, 12)
    }
    moved = (tmp_path / "pool").rename(tmp_path / "moved")
    train = open_source(moved, holdout=0, exclude=str(listing)).splits["train"]
    assert [train.key_of(index)[:7] for index in range(train.count)] == ["a/other"] * 13
    assert not run("dedup", moved / "a", "--against", moved / "a", "--json")["duplicates"]


def test_dedup_aligns_a_few_pairs_however_large_the_test_set():
    thumbnails = np.stack([dedup.thumbnail(scene(seed)) for seed in range(250)])
    index = dedup.Index(thumbnails[:200])
    assert not index.search(thumbnails[200:])
    assert index.compared <= 3 * 50


def test_dedup_replaces_only_its_own_list(run, tmp_path):
    root = write_photos(tmp_path / "set", ["a.jpg", "b.jpg"])
    (table := root / "labels.csv").write_text(rows := "path,label\na.jpg,cat\nb.jpg,dog\n")
    (notes := tmp_path / "notes.txt").write_text("mine")
    command = ("dedup", table, "--against", write_photos(tmp_path / "other", ["a.jpg"]), "--out")
    for out in (table, notes):
        assert "--overwrite" in run(*command, out, status=2)
    assert "Cannot write" in run(*command, notes / "list.txt", status=2)
    assert (table.read_text(), notes.read_text()) == (rows, "mine")
    run(*command, notes, "--overwrite")
    run(*command, notes)
    assert notes.read_text().startswith("a.jpg\t")
