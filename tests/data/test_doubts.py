"""Layouts that could be misread. Each is refused, and each cure that is printed gives what it promises."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import cures, open_source
from tests.data.test_tables import ANIMALS, lines, pictures, write
from vit_jax.errors import UserError

PETS, FLAT = pictures("{animal}/{i}.jpg"), pictures("{i}.jpg")
ALL = ("cat dog owl", 12)  # The classes, and the size of each split.
BIRDS = {
    **pictures("images/{animal}/{animal}_{i}.jpg"),
    "images.txt": lines("", lambda i: f"{i + 1} {ANIMALS[i % 3]}/{ANIMALS[i % 3]}_{i}.jpg"),
    "classes.txt": "1 cat\n2 dog\n3 owl\n",
    "train_test_split.txt": lines("", lambda i: f"{i + 1} {int(i < 9)}"),
}


def folders(*patterns, count=12):
    return {path: None for pattern in patterns for path in pictures(pattern + "/{i}.jpg", count)}


def table(header, rest, path="{i}.jpg", count=12):
    return lines(header, lambda i: f"{path.format(i=i, animal=ANIMALS[i % 3])},{rest(i)}", count)


def listed(rows, path="{animal}/{i}.jpg"):
    return "".join(path.format(i=i, animal=ANIMALS[i % 3]) + "\n" for i in rows)


def outcome(path, learns=True, **keys):
    source = open_source(path, learns, holdout=0, **keys)
    names = " ".join(source.class_names) if source.num_classes < 10 else source.num_classes
    return names, *(split.count for split in source.splits.values())


# The files, the source among them, words of the refusal, and the outcome of each cure in turn.
DOUBTFUL = {
    "years above the classes": (
        folders("2019/{animal}", "2020/{animal}"),
        "",
        "share the subfolders cat, dog, owl",
        [("cat dog owl", 24), ("2019 2020", 24)],
    ),
    "families of classes": (
        folders("lung/healthy", "lung/ill", "colon/healthy tissue", "colon/tumour", count=3),
        "",
        "hold the subfolders",
        [("colon/healthy tissue colon/tumour lung/healthy lung/ill", 12), ("colon lung", 12)],
    ),
    "a test folder in each class": (
        PETS | folders("{animal}/test", count=6),
        "",
        "paths such as cat/test/0.jpg",
        [("cat dog owl", 12, 6), ("cat dog owl", 18)],
    ),
    "splits in the files' names": (
        pictures("{animal}/train_{i}.jpg") | pictures("{animal}/test_{i}.jpg", 6),
        "",
        "paths such as cat/test_0.jpg",
        [("cat dog owl", 12, 6), ("cat dog owl", 18)],
    ),
    "a list with a split's word in its name": (
        PETS | {"eval_errors.txt": listed(range(3))},
        "",
        "eval_errors.txt may hold",
        [("cat dog owl", 9, 3), ALL],
    ),
    "lists for parts of one split": (
        PETS | {"day_test.txt": listed([0, 1]), "night_test.txt": listed([2, 3])},
        "",
        "several test splits",
        [("cat dog owl", 8, 4)],
    ),
    "splits beside the table": (
        FLAT
        | {"t.csv": table("path,label", lambda i: ANIMALS[i % 3])}
        | {"splits/all_splits.csv": table("path,split", lambda i: ["train", "test"][i > 8])},
        "t.csv",
        "all_splits.csv may hold",
        [("cat dog owl", 9, 3), ALL],
    ),
    "a test table with only a fact": (
        folders("train", "test")
        | {"train.csv": table("path,scar,target", lambda i: f"{i % 2},{ANIMALS[i % 3]}")}
        | {"test.csv": table("path,scar", lambda i: i % 2)},
        "",
        "would be its column 'scar'",
        [ALL],
    ),
    "years": (folders("2019", "2020"), "", "years", [("2019 2020", 24)]),
    "patients": (folders("train/patient1", "train/patient2"), "", "patients", [("patient1 patient2", 24)]),
    "splits with no classes": (folders("train_1", "train_2"), "", "like splits", [("train_1 train_2", 24)]),
    "a split among the classes": (
        PETS | folders("test"),
        "",
        "test may be no class",
        [ALL, ("cat dog owl test", 24)],
    ),
    "images and masks": (folders("images", "masks"), "", "kinds of files", [("images masks", 24)]),
    "masks among the photos": (
        PETS | pictures("{animal}/{i}_mask.jpg"),
        "",
        "like masks",
        [ALL, ("cat dog owl", 24)],
    ),
    "splits in a class": (
        folders("photos/train/{animal}", "photos/test/{animal}", "drawings/{animal}"),
        "",
        "Give .*/photos as the source",
        [("drawings photos", 36)],
    ),
    "two spellings": (
        folders("Cat", "cat", "dog"),
        "",
        "'Cat' and 'cat'",
        [("Cat cat dog", 36)],
    ),
    "other classes held out": (
        folders("train/{animal}", "test/{animal}s"),
        "",
        "no training images of 'cats'",
        [("cat cats dog dogs owl owls", 12, 12)],
    ),
    "a class for each image": (folders("x{i}"), "", "a class of its own", [(12, 12)]),
    "a second training folder": (
        folders("train/{animal}", "train2/{animal}", "test/{animal}"),
        "",
        "'train2' that would not be used",
        [("cat dog owl", 24, 12), ("cat dog owl", 12, 12)],
    ),
    "more classes beside the splits": (
        folders("train/{animal}", "test/{animal}") | folders("extra/{animal}", count=6),
        "",
        "extra/ has the classes",
        [("cat dog owl", 6, 12), ("cat dog owl", 12, 12)],
    ),
    "most images in no class": (folders("a", "b", count=2) | FLAT, "", "in no class folder", [("a b", 4)]),
    "a table with other labels": (
        PETS | {"labels.csv": table("path,health", lambda i: ["ill", "well"][i % 2], "{animal}/{i}.jpg")},
        "",
        "labels.csv is not used",
        [("ill well", 12), ALL],
    ),
    "folders that the table calls batches": (
        PETS
        | {"t.csv": table("path,batch,defect", lambda i: f"{ANIMALS[i % 3]},{i % 2}", "{animal}/{i}.jpg")},
        "",
        "other labels, in 'defect'",
        [("0 1", 12), ALL],
    ),
    "a table of ids": (BIRDS, "", "train_test_split.txt", [ALL]),
    "a format that is not read": (PETS | {"setid.mat": "MATLAB"}, "", "setid.mat", [ALL]),
    "JSON of no known shape": (
        PETS | {"a.json": json.dumps([[f"{i}.jpg", i % 2] for i in range(12)])},
        "",
        "a.json",
        [ALL],
    ),
    "a file beside each image": (
        PETS | {path.replace(".jpg", ".txt"): "0 0.5 0.5 0.1 0.1" for path in PETS},
        "",
        "Files such as cat/0.txt",
        [ALL],
    ),
    "a list for no stated reason": (PETS | {"blurred.txt": listed(range(3))}, "", "blurred.txt", [ALL]),
    "several lists for one split": (
        PETS | {"test1.txt": listed(range(3)), "test2.txt": listed(range(6, 12))},
        "",
        "several test splits",
        [("cat dog owl", 9, 3)],
    ),
    "images in no list": (
        PETS | {"train.txt": listed(range(6)), "test.txt": listed(range(9, 12))},
        "",
        "3 images are in no list",
        [("cat dog owl", 6, 3), ("cat dog owl", 9, 3)],
    ),
    "a list beside the table": (
        FLAT
        | {"t.csv": table("path,label", lambda i: ANIMALS[i % 3]), "test.txt": listed(range(3), "{i}.jpg")},
        "t.csv",
        "test.txt may hold some",
        [("cat dog owl", 9, 3), ALL],
    ),
    "two tables for one split": (
        FLAT
        | {
            "train_a.csv": table("path,label", lambda i: ANIMALS[i % 3]),
            "train_b.csv": table("path,label", lambda i: ANIMALS[i % 3], count=9),
        },
        "",
        "several tables of labels",
        [ALL],
    ),
    "more labelled images in another table": (
        FLAT
        | pictures("x{i}.jpg")
        | {
            "train.csv": table("path,label", lambda i: ANIMALS[i % 3]),
            "train_extra.csv": table("path,label", lambda i: ANIMALS[i % 3], "x{i}.jpg"),
        },
        "",
        "not used.*train_extra.csv",
        [ALL],
    ),
    "a column of folds": (
        FLAT | {"t.csv": table("path,label,cv fold", lambda i: f"{ANIMALS[i % 3]},{i // 3}")},
        "t.csv",
        "'cv fold' .* is not used",
        [("cat dog owl", 9, 3), ALL],
    ),
    "a slip in a split's name": (
        FLAT
        | {
            "t.csv": table(
                "path,label,split",
                lambda i: f"{ANIMALS[i % 3]},{'test' if i > 8 else 'train' + '2' * (i == 0)}",
            )
        },
        "t.csv",
        "'train2' that would not be used",
        [("cat dog owl", 9, 3), ("cat dog owl", 8, 3)],
    ),
    "ages": (
        pictures("{i}.jpg", 60) | {"t.csv": table("path,age", lambda i: i % 20, count=60)},
        "t.csv",
        "measurements",
        [(20, 60)],
    ),
    "decimals": (
        pictures("{i}.jpg", 60) | {"t.csv": table("path,label", lambda i: i % 20 / 7, count=60)},
        "t.csv",
        "measurements",
        [(20, 60)],
    ),
    "ids that fit photos and masks": (
        pictures("images/p{i}.jpg")
        | pictures("annotations/trimaps/p{i}.png")
        | {"annotations/list.txt": lines("", lambda i: f"p{i} {ANIMALS[i % 3]}")},
        "annotations/list.txt",
        "could be trimaps/p0.png or ../images/p0.jpg",
        [ALL],
    ),
    "a row with no label": (
        FLAT | {"t.csv": table("path,label", lambda i: ANIMALS[i % 3] if i else "nan")},
        "t.csv",
        "0.jpg has no label",
        [("cat dog owl", 11), ("cat dog nan owl", 12), ALL],
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_every_cure_that_is_printed_works(name, tmp_path):
    files, source, words, outcomes = DOUBTFUL[name]
    with pytest.raises(UserError, match=words) as refusal:
        outcome(write(tmp_path, files) / source)
    advised = [keys for keys in cures(refusal.value) if keys != {"join": "FILE"}]
    assert [outcome(tmp_path / source, **keys) for keys in advised] == outcomes


HARMLESS = {
    "a README and lists of the classes": {
        "README.txt": listed(range(12)),
        "classes.txt": "cat\ndog\nowl\n",
        "names.json": json.dumps(dict(zip("123", ANIMALS, strict=True))),
        "words.txt": "".join(f"{name}\ta word\n" for name in [*ANIMALS, *(f"n{i}" for i in range(50))]),
    },
    "a picture and notes": {"preview.jpg": None, "cat/notes.txt": "Seen in May.", "LICENSE": "MIT"},
    "boxes that name their class": {path[:-3] + "xml": f"<a><name>{path[:3]}</name></a>" for path in PETS},
    "a table of sizes": {"sizes.csv": table("path,width,height", lambda i: "8,8", "{animal}/{i}.jpg")},
    "more about the images": {
        "t.csv": table(
            "path,class_id,age,owner_id", lambda i: f"{i % 3},{i % 2},{i // 2}", "{animal}/{i}.jpg"
        )
    },
    "facts under a split's word": {"evaluation_1.csv": table("f,blur", lambda i: i / 9, "{animal}/{i}.jpg")},
    "notes in another encoding": {"info.xml": '<?xml version="1.0" encoding="GB2312"?><info/>'},
    "a list of all the images": {"files.txt": listed(range(12))},
    "a table of images that are not here": {"test.csv": table("path,label", lambda i: i % 2, "t{i}.jpg")},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_files_that_change_nothing_stop_nothing(name, tmp_path):
    assert outcome(write(tmp_path, PETS | HARMLESS[name])) == ALL


def test_masks_are_known_by_their_few_colours(tmp_path):
    (write(tmp_path, folders("scans")) / "outlines").mkdir()
    for i in range(12):
        Image.fromarray(np.uint8(np.arange(64).reshape(8, 8) > i)).save(tmp_path / f"outlines/{i}.png")
    with pytest.raises(UserError, match=r"like masks.*data\.ignore=outlines\b"):
        open_source(tmp_path, need_labels=False)
    assert open_source(tmp_path, need_labels=False, ignore="outlines").splits["train"].count == 12


def test_a_mask_beside_its_photo_and_a_cure_that_keeps_what_is_ignored(tmp_path):
    for path in write(tmp_path, PETS | {"setid.mat": "MATLAB"}).glob("*/*.jpg"):
        Image.fromarray(np.uint8(np.eye(8) * 255)).save(path.with_suffix(".png"))
    with pytest.raises(UserError, match="like masks") as refusal:
        outcome(tmp_path, ignore="setid.mat")
    assert outcome(tmp_path, **cures(refusal.value)[0]) == ALL


def test_lists_in_the_class_folders_and_numbers_without_their_zeros(tmp_path):
    lists = {f"{name}/test.txt": f"{number}.jpg" for number, name in enumerate(ANIMALS)}
    assert outcome(write(tmp_path / "a", PETS | lists)) == ("cat dog owl", 9, 3)
    labels = {"GT-final_test.csv": table("Filename,ClassId", lambda i: i % 2, "x{i}.jpg")}
    files = folders("train/000", "train/001") | pictures("test/x{i}.jpg") | labels
    assert outcome(write(tmp_path / "b", files)) == ("000 001", 24, 12)


def test_the_only_table_is_no_test_split_and_an_unclear_one_gives_fields(tmp_path):
    facts = table("path,age,sex,lesion_id", lambda i: f"{i % 4},{i % 2},{i // 2}")
    write(tmp_path, FLAT | {"rapid_test.csv": table("path,label", lambda i: i // 6), "facts.csv": facts})
    assert list(open_source(tmp_path, group_key="lesion_id").splits) == ["train", "validation"]


def test_one_class_can_be_scored_but_not_learned(tmp_path):
    with pytest.raises(UserError, match="nothing to learn"):
        outcome(write(tmp_path, folders("cat")), layout="plain")
    assert outcome(tmp_path, learns=False) == ("cat", 12)


def test_numbered_classes_are_no_measurements(tmp_path):
    write(tmp_path, pictures("{i}.jpg", 60))
    for header, number in (("path,species", lambda i: i % 20), ("path,taxon_id", lambda i: i % 20 * 371)):
        assert outcome(write(tmp_path, {"t.csv": table(header, number, count=60)}) / "t.csv") == (20, 60)


def test_labels_in_doubt_are_left_out_where_none_are_needed(tmp_path):
    assert outcome(write(tmp_path, folders("2019", "2020")), need_labels=False) == ("", 24)


@pytest.mark.parametrize(
    ("encoding", "names", "is_refused"),
    [("cp1251", "кошка собака", True), ("gbk", "狗 猫", True), ("cp1252", "ação café", False)],
)
def test_an_encoding_that_is_not_western_has_to_be_named(encoding, names, is_refused, tmp_path):
    path = write(tmp_path, FLAT) / "t.csv"
    path.write_text(table("path,label", lambda i: names.split()[i % 2]), encoding)
    if is_refused:
        with pytest.raises(UserError, match=r"not UTF-8.*data\.encoding=cp1251"):
            outcome(path)
    assert outcome(path, encoding=encoding if is_refused else None) == (names, 12)


def test_split_keys_name_lists(tmp_path):
    lists = {
        f"lists/{role}{n}.txt": listed(range(3 * ((at + n) % 4), 3 * ((at + n) % 4) + 3))
        for n in (1, 2)
        for at, role in enumerate(("train", "val", "test"))
    }
    keys = dict(train_split="train2", validation_split="val2.txt", test_split="lists/test2.txt")
    source = open_source(write(tmp_path, PETS | lists), **keys)
    assert [split.key_of(0) for split in source.splits.values()] == ["cat/6.jpg", "cat/9.jpg", "cat/0.jpg"]
    assert [split.count for split in source.splits.values()] == [3, 3, 3]
    with pytest.raises(UserError, match="another split's list"):
        open_source(tmp_path, train_split="train2", test_split="val1")


def test_a_split_key_names_a_second_table_of_labels(tmp_path):
    tables = {
        name: table("id,label", lambda i: ANIMALS[i % 3], name[0] + "{i}") for name in ("a.csv", "b.csv")
    }
    write(tmp_path, pictures("img/a{i}.jpg") | pictures("img/b{i}.jpg") | tables)
    assert outcome(tmp_path / "a.csv", test_split="b.csv") == ("cat dog owl", 12, 12)


@pytest.mark.parametrize("source", ["", "images.txt"])
def test_tables_are_joined_by_id(source, tmp_path):
    numbers = {"image_class_labels.txt": lines("", lambda i: f"{12 - i} {(11 - i) % 3 + 1}")}
    keys = dict(split_key="train_test_split", train_split="1", test_split="0", label_key="image_class_labels")
    joined = "image_class_labels.txt,train_test_split.txt"
    test = open_source(write(tmp_path, BIRDS | numbers) / source, join=joined, **keys).splits["test"]
    assert [test.key_of(i).rpartition("/")[2] for i in range(3)] == ["cat_9.jpg", "dog_10.jpg", "owl_11.jpg"]
    assert (test.count, test.labels().tolist()) == (3, [0, 1, 2])


@pytest.mark.parametrize("source", ["", "t.csv"])
@pytest.mark.parametrize(
    "second",
    [
        lines("Visit;diagnosis", lambda i: f"v{5 - i};{ANIMALS[(5 - i) % 3]}", 6),
        lines("diagnosis,photo", lambda i: f"{ANIMALS[(11 - i) // 2 % 3]},{11 - i}"),
    ],
)
def test_labels_come_from_a_joined_table(source, second, tmp_path):
    write(tmp_path, FLAT | {"t.csv": table("path,visit", lambda i: f"v{i // 2}"), "more.csv": second})
    train = open_source(tmp_path / source, join="more.csv", label_key="diagnosis", holdout=0).splits["train"]
    found = {train.key_of(index): label for index, label in enumerate(train.labels())}
    assert found == {f"{i}.jpg": i // 2 % 3 for i in range(12)}


def test_a_table_that_shares_nothing_is_not_joined(tmp_path):
    write(tmp_path, FLAT | {"t.csv": table("path,label", lambda i: i % 2), "more.csv": "a,b\nx,1\ny,2\n"})
    with pytest.raises(UserError, match=r"data\.join: .*more\.csv has no column"):
        open_source(tmp_path / "t.csv", join="more.csv")


@pytest.mark.parametrize("cell", ["Photos\\{animal}\\P{i}.JPG", "P{i}.JPG", "P{i}"])
def test_letter_case_does_not_matter_if_one_file_fits(cell, tmp_path):
    write(
        tmp_path, pictures("photos/{animal}/p{i}.jpg") | {"t.csv": table("", lambda i: ANIMALS[i % 3], cell)}
    )
    assert open_source(tmp_path / "t.csv", holdout=0).splits["train"].key_of(0) == "photos/cat/p0.jpg"
    write(tmp_path, {"photos/cat/p0.Jpg": None})
    with pytest.raises(UserError, match=r"does not exist|could be"):
        open_source(tmp_path / "t.csv")


def test_images_with_no_extension(tmp_path):
    paths = [f"{ANIMALS[i % 3]}/1.2.{i}" + ".jpg" * (i > 5) for i in range(12)]
    assert outcome(write(tmp_path, dict.fromkeys(paths) | {"cat/Makefile": "all:"})) == ALL
    write(tmp_path, {"t.csv": lines("path,label", lambda i: f"{paths[i]},{i % 2}")})
    assert outcome(tmp_path / "t.csv") == ("0 1", 12)
