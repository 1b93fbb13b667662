"""Folders and arrays as public data sets lay them out, and the checks for layouts that nobody listed."""

import json
import shutil

import numpy as np
import pytest

from tests.data.samples import cures, open_source
from tests.data.test_tables import ANIMALS, SINGLE, contents, expected, lines, pictures, write
from vit_jax.data import SourceSpec, sources
from vit_jax.data.sources import audit
from vit_jax.data.tools import prepare
from vit_jax.errors import UserError


def read(root, *trees, **keys):
    for tree in trees:
        write(root, tree)
    source = open_source(root, holdout=0, **keys)
    return contents(source)


@pytest.mark.parametrize(
    ("train", "held", "role"),
    [
        ("seg_train/seg_train/{animal}", "seg_test/seg_test/{animal}", "test"),
        ("training_set/{animal}", "test_set/{animal}", "test"),
        ("TrainImages/{animal}", "DevImages/{animal}", "validation"),
        ("archive/set/train/images/{animal}", "archive/set/val/images/{animal}", "validation"),
        ("train/{animal}/images", "Test1/{animal}", "test"),
        ("train/pets/{animal}", "eval/pets/{animal}", "validation"),
        ("{animal}/train", "{animal}/test", "test"),
    ],
)
def test_splits_under_other_names_and_in_other_places(train, held, role, tmp_path):
    train, held = train + "/a{i}.jpg", held + "/b{i}.jpg"
    wanted = {"train": expected(SINGLE, train), role: expected(SINGLE, held)}
    assert read(tmp_path, pictures(train), pictures(held)) == wanted


def test_a_picture_beside_the_data_set_does_not_make_it_a_class(tmp_path):
    found = read(tmp_path, pictures("set/{animal}/{i}.jpg"), {"preview.jpg": None})
    assert found == {"train": expected(SINGLE, "set/{animal}/{i}.jpg")}


def test_classes_with_the_words_of_splits_are_classes(tmp_path):
    names = ["bullet_train", "cat", "dog", "owl", "test_tube"]
    found = read(tmp_path, *(pictures(name + "/{i}.jpg", 2) for name in names))
    assert sorted({label for (label,) in found["train"].values()}) == names


@pytest.mark.parametrize("test", ["test", "test/test", "test/images", "test/unknown", "seg_test/seg_test"])
def test_an_unlabelled_test_folder_is_not_used(test, tmp_path):
    train = "train/{animal}/{i}.jpg"
    assert read(tmp_path, pictures(train), pictures(test + "/{i}.jpg")) == {"train": expected(SINGLE, train)}
    assert "has no labels, so it is not used" in " ".join(open_source(tmp_path).notes)


def test_tiny_imagenet(tmp_path):
    train, val = "train/{animal}/images/{animal}_{i}.JPEG", "val/images/val_{i}.JPEG"
    texts = {
        "val/val_annotations.txt": lines("", lambda i: f"val_{i}.JPEG\t{ANIMALS[i % 3]}\t{i % 2}\t2\t9\t{i}"),
        "train/cat/cat_boxes.txt": "cat_0.JPEG\t0\t1\t5\t5\n",
        "wnids.txt": "cat\ndog\nowl\n",
    }
    wanted = {"train": expected(SINGLE, train), "validation": expected(SINGLE, val)}
    assert (
        read(tmp_path, pictures(train), pictures(val), pictures("test/images/test_{i}.JPEG"), texts) == wanted
    )


def test_a_competitions_folder(tmp_path):
    texts = {
        "train.csv": lines("id,label", lambda i: f"{i},{ANIMALS[i % 3]}"),
        "test.csv": lines("id", str),
        "sample_submission.csv": lines("id,label", lambda i: f"{i},cat"),
        "README.txt": "See 1.jpg, for one.",
    }
    found = read(tmp_path, pictures("train_images/{i}.jpg"), pictures("test_images/{i}.jpg"), texts)
    assert found == {"train": expected(SINGLE, "train_images/{i}.jpg")}


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_hugging_faces_image_folder(kind, tmp_path):
    wanted = {}
    for shift, split in enumerate(("train", "test")):
        labels = SINGLE[shift:] + SINGLE[:shift]
        rows = [{"file_name": f"{i}.png", "label": label} for i, (label,) in enumerate(labels)]
        as_csv = ["file_name,label", *(",".join(row.values()) for row in rows)]
        text = "\n".join(as_csv if kind == "csv" else map(json.dumps, rows))
        write(tmp_path, {**pictures(split + "/{i}.png"), f"{split}/metadata.{kind}": text})
        wanted[split] = expected(labels, split + "/{i}.png")
    assert read(tmp_path) == wanted


def test_folders_that_are_only_batches_give_way_to_the_table(tmp_path):
    paths = [f"HAM10000_images_part_{1 + i % 2}/ISIC_{i}.jpg" for i in range(12)]
    table = {"meta.csv": lines("image_id,dx,age", lambda i: f"ISIC_{i},{ANIMALS[i % 3]},{i // 2}")}
    with pytest.raises(UserError, match="'dx', 'age'"):
        read(tmp_path, dict.fromkeys(paths), table)
    assert read(tmp_path, label_key="dx") == {"train": dict(zip(paths, SINGLE, strict=True))}


def test_a_folder_with_an_unclear_table_still_opens_without_labels(tmp_path):
    table = lines("image,camera,age", lambda i: f"{i}.jpg,{i % 2},{i % 3}")
    source = open_source(write(tmp_path, pictures("{i}.jpg") | {"m.csv": table}), need_labels=False)
    assert not source.labelled and source.splits["train"].count == 12
    with pytest.raises(UserError, match=r"data\.label_key"):
        sources.open_with_any_labels(SourceSpec(str(tmp_path)))
    write(tmp_path, {"m.csv": lines("image,caption", lambda i: f"{i}.jpg,picture number {i}")})
    assert not open_source(tmp_path, need_labels=False).labelled


def test_lists_of_the_splits_beside_class_folders(tmp_path):
    texts = {
        "meta/train.txt": lines("", lambda i: f"{ANIMALS[i % 3]}/{i}", 9),
        "meta/test.txt": lines("", lambda i: f"{ANIMALS[i % 3]}/{i + 9}", 3),
        "meta/classes.txt": "cat\ndog\nowl\n",
    }
    path = "images/{animal}/{i}.jpg"
    wanted = {"train": expected(SINGLE, path, range(9)), "test": expected(SINGLE, path, range(9, 12))}
    assert read(tmp_path, pictures(path), texts) == wanted


def test_a_table_that_agrees_with_the_class_folders_may_give_the_splits(tmp_path):
    path = "{animal}/{i}.jpg"
    table = lines(
        "path,label,usage", lambda i: f"{ANIMALS[i % 3]}/{i}.jpg,{i % 3},{['train', 'test'][i > 8]}"
    )
    wanted = {"train": expected(SINGLE, path, range(9)), "test": expected(SINGLE, path, range(9, 12))}
    assert read(tmp_path, pictures(path), {"labels.csv": table}) == wanted
    assert read(tmp_path, layout="plain") == {"train": expected(SINGLE, path)}


def test_tables_that_cannot_be_read_or_told_apart(tmp_path):
    with pytest.raises(UserError, match="Save it as CSV"):
        open_source(write(tmp_path / "old", {"labels.xls": "x"}) / "labels.xls")
    two = dict.fromkeys(["a.csv", "b.csv"], lines("path,label", lambda i: f"{i}.jpg,{i % 2}"))
    with pytest.raises(UserError, match=r"several tables of labels: a\.csv, b\.csv"):
        read(tmp_path / "new", pictures("{i}.jpg"), two)


def test_batches_of_class_folders_are_joined_by_name(tmp_path):
    trees = [pictures(year + "/{animal}/{i}.jpg") for year in ("2019", "2020", "2021")]
    found = read(tmp_path, *trees, train_split="2019+2020", test_split="2021")
    assert (len(found["train"]), found["test"]) == (
        24,
        expected(SINGLE, "2021/{animal}/{i}.jpg"),
    )


def test_splits_inside_a_would_be_class_are_refused(tmp_path):
    trees = [pictures(folder + "/{animal}/{i}.jpg") for folder in ("photos/train", "photos/test", "drawings")]
    with pytest.raises(UserError, match=r"holds the splits test, train. Give .*/photos as the source"):
        read(tmp_path, *trees)


def test_a_run_that_began_with_the_plain_reading_keeps_it(tmp_path, caplog):
    write(tmp_path, pictures("train/{animal}/{i}.jpg") | pictures("test_set/{animal}/{i}.jpg"))
    spec = SourceSpec(str(tmp_path))
    plain, new = open_source(tmp_path, layout="plain"), open_source(tmp_path)
    assert (list(plain.splits), list(new.splits)) == (["train", "validation"], ["train", "test"])
    assert sources.reopen_source(spec, plain.fingerprint).fingerprint == plain.fingerprint
    assert "goes on with the examples" in caplog.text
    assert sources.reopen_source(spec, "other").fingerprint == new.fingerprint


def test_an_archive_is_read_as_its_folder_is_and_its_table_is_pointed_out(tmp_path):
    trees = pictures("seg_train/seg_train/{animal}/{i}.jpg") | pictures(
        "seg_test/seg_test/{animal}/{i}.jpg", 3
    )
    trees["a.csv"] = "0.jpg,dog\n" * 9
    archive = shutil.make_archive(tmp_path / "set", "zip", write(tmp_path / "set", trees))
    with pytest.raises(UserError, match="vit-jax data prepare"):
        open_source(archive)
    with pytest.raises(UserError, match=r"a\.csv in .*data\.ignore='\*\.csv'"):
        prepare.prepare_spec(SourceSpec(archive), tmp_path / "out")
    done = prepare.prepare_spec(SourceSpec(archive, ignore="*.csv"), tmp_path / "out")
    assert (done.counts, done.num_classes) == ({"train": 12, "test": 3}, 3)


PIXELS = np.random.RandomState(0).randint(0, 256, (6, 5, 7), np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0])


def arrays(tmp_path, keys=None, **named):
    np.savez(tmp_path / "set.npz", **named)
    source = open_source(tmp_path / "set.npz", holdout=0, **keys or {})
    return {role: [source.class_names[n] for n in split.labels()] for role, split in source.splits.items()}


@pytest.mark.parametrize(
    ("x", "y"),
    [("{}_images", "{}_labels"), ("{}X", "{}Y"), ("images_{}", "labels_{}"), ("{}_set_x", "{}_set_y")],
)
def test_arrays_under_other_names(x, y, tmp_path):
    named = {"train": LABELS, "val": LABELS[::-1], "test": (LABELS + 1) % 3}
    given = {y.format(split): labels[:, None].astype(np.uint8) for split, labels in named.items()}
    found = arrays(tmp_path, **given, **{x.format(split): PIXELS for split in named})
    assert found == {"train": list("012210"), "validation": list("012210"), "test": list("120021")}


def test_arrays_with_no_splits_or_with_missing_labels(tmp_path):
    assert arrays(tmp_path, images=PIXELS, labels=LABELS, classes=ANIMALS)["train"][:3] == ANIMALS
    for withheld in ({}, {"y_test": np.full(6, -1)}):
        assert list(arrays(tmp_path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS, **withheld)) == ["train"]
    for holes in (np.where(LABELS == 1, -1, LABELS), np.where(LABELS == 1, np.nan, LABELS)):
        with pytest.raises(UserError, match="unlabelled=skip"):
            arrays(tmp_path, x=PIXELS, y=holes)
        assert arrays(tmp_path, {"unlabelled": "skip"}, x=PIXELS, y=holes) == {"train": list("0220")}
    assert arrays(tmp_path, x_train=PIXELS[:2], y_train=[1, -1], x_test=PIXELS[2:]) == {"train": ["1", "-1"]}


@pytest.mark.parametrize("kind", ["folder", "npz", "array_record", "stream"])
def test_overlapping_splits_are_refused(kind, locations):
    keys = dict(train_split="train[:90%]", validation_split="train[:10%]", test_split="train[5%:]")
    with pytest.raises(UserError, match="2 of the 2 validation images") as refusal:
        open_source(locations(kind), **keys)
    assert audit.overlaps(open_source(locations(kind), checked=False, copies="keep", **keys)) == {
        "train/validation": 2,
        "train/test": 17,
        "validation/test": 1,
    }
    cured = open_source(locations(kind), **cures(refusal.value)[0])
    assert [split.count for split in cured.splits.values()] == [18, 2, 7]
    with pytest.raises(UserError, match=r"test images .* in its validation split too"):
        open_source(locations(kind), validation_split="test", test_split="test")
    assert open_source(locations(kind), test_split="test", need_validation=True).held_out
