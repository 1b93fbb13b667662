"""Tables as public data sets and scripts save them: each is read rightly, or refused with the key to set."""

import json
import os
import zlib

import numpy as np
import pytest

from tests.data.samples import encoded, open_source, photo
from vit_jax import cli
from vit_jax.errors import UserError

ANIMALS = ["cat", "dog", "owl"]
COUNT = 12
SINGLE = [[ANIMALS[i % 3]] for i in range(COUNT)]
SEVERAL = [["cat"], ["dog"], ["cat", "dog"], ["dog", "owl"], ["owl"], ["cat", "dog", "owl"]] * 2


def write(root, files):
    """`files` maps a path to its text. None is a picture."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        picture = encoded(photo(zlib.crc32(path.encode()), 8, 8))
        (root / path).write_bytes(picture if text is None else text.encode())
    return root


def pictures(pattern, count=COUNT):
    return {pattern.format(i=i, animal=ANIMALS[i % 3]): None for i in range(count)}


def lines(header, row, count=COUNT):
    return "\n".join([header] * bool(header) + [row(i) for i in range(count)]) + "\n"


def contents(source):
    """Each split's labels by path."""
    return {
        role: {
            split.key_of(index): sorted(source.class_names[n] for n in np.atleast_1d(row) if n >= 0)
            for index, row in enumerate(split.labels())
        }
        for role, split in source.splits.items()
    }


def read(root, table, name="t.csv", **keys):
    write(root, {**pictures("p{i}.jpg"), name: table})
    return contents(open_source(root / name, holdout=0, **keys))


def expected(labels, pattern="p{i}.jpg", rows=range(COUNT)):
    return {pattern.format(i=i, animal=ANIMALS[i % 3]): labels[i] for i in rows}


def marks(labels, yes, no):
    return ",".join(yes if animal in labels else no for animal in ANIMALS)


@pytest.mark.parametrize("labels", [SINGLE, SEVERAL])
@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("1.0e+00", "0E+00"),
        ("True", "False"),
        ("1", "-1"),
        ("x", ""),
        (" yes", " no"),
    ],
)
def test_a_column_for_each_class(labels, yes, no, tmp_path):
    table = lines(
        ",file,width,cat,dog,owl", lambda i: f"{i},p{i}.jpg,{8 + i % 2},{marks(labels[i], yes, no)}"
    )
    assert read(tmp_path, table) == {"train": expected(labels)}


def test_class_columns_beside_other_facts_are_declared(tmp_path):
    table = lines("path,sex,cat,dog,owl", lambda i: f"p{i}.jpg,{'MF'[i % 2]},{marks(SEVERAL[i], '1', '0')}")
    with pytest.raises(UserError, match=r"'sex'.*data\.label_key=cat,dog,owl"):
        read(tmp_path, table)
    assert read(tmp_path, table, label_key="cat,dog,owl") == {"train": expected(SEVERAL)}


def test_a_titled_label_outranks_yes_or_no_facts_and_train_may_be_a_class(tmp_path):
    table = lines("path,label,blurred,cropped", lambda i: f"p{i}.jpg,{i % 2},{i % 3 == 0},{i % 4 == 0}")
    assert read(tmp_path, table) == {"train": expected([[str(i % 2)] for i in range(COUNT)])}
    table = lines("path,bus,train", lambda i: f"p{i}.jpg,{i % 2},{1 - i % 2}")
    assert read(tmp_path, table) == {"train": expected([["train"], ["bus"]] * 6)}
    table = lines("path,flask,test_tube", lambda i: f"p{i}.jpg,{i % 2},{1 - i % 2}")
    assert read(tmp_path, table) == {"train": expected([["test_tube"], ["flask"]] * 6)}


@pytest.mark.parametrize("unknown", ["0,0,0", "1,-1,0", "nan,nan,nan"])
def test_a_row_of_class_columns_with_no_clear_label(unknown, tmp_path):
    table = lines("path,cat,dog,owl", lambda i: f"p{i}.jpg,{marks(SINGLE[i], '1', '0') if i else unknown}")
    with pytest.raises(UserError, match=r"line 2: p0.jpg has no label.*data\.unlabelled=skip"):
        read(tmp_path, table)
    assert read(tmp_path, table, unlabelled="skip") == {"train": expected(SINGLE, rows=range(1, COUNT))}


@pytest.mark.parametrize("title", ["label", "tags", "findings"])
@pytest.mark.parametrize(
    "spell",
    [
        *(separator.join for separator in (" ", ",", ", ", "|", "; ", "+", " / ", " & ", " and ", "\n")),
        *(str, json.dumps, lambda names: str(tuple(names)), lambda names: str(np.array(names))),
        lambda names: "{" + ",".join(names) + "}",
    ],
)
def test_several_labels_in_a_cell(title, spell, tmp_path):
    table = lines(f"path,{title}", lambda i: 'p{}.jpg,"{}"'.format(i, spell(SEVERAL[i]).replace('"', '""')))
    assert read(tmp_path, table) == {"train": expected(SEVERAL)}


@pytest.mark.parametrize("spell", [str, lambda row: str(np.array(row, float)), lambda row: str(row)[1:-1]])
@pytest.mark.parametrize("as_vector", [False, True])
def test_class_numbers_in_a_cell(spell, as_vector, tmp_path):
    numbers = [[ANIMALS.index(name) for name in names] for names in SEVERAL]
    cells = [[int(n in row) for n in range(3)] if as_vector else row for row in numbers]
    table = lines("path,target", lambda i: f'p{i}.jpg,"{spell(cells[i])}"')
    assert read(tmp_path, table) == {"train": expected([[*map(str, row)] for row in numbers])}


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["hot dog", "not hot dog"],
        ["ace of spades", "two of spades", "ace of clubs", "two of clubs"],
        ["ski", "mask", "ski mask", "tiger cat", "sea lion", "fire engine"],
    ],
)
def test_names_with_spaces_stay_whole(names, tmp_path):
    table = lines("path,labels", lambda i: f"p{i}.jpg,{names[i % len(names)]}")
    assert read(tmp_path, table) == {"train": expected([[names[i % len(names)]] for i in range(COUNT)])}


def test_labels_that_may_be_lists_are_declared(tmp_path):
    names = ["blue", "dark blue", "red", "dark red"]
    table = lines("path,label", lambda i: f"p{i}.jpg,{names[i % 4]}")
    with pytest.raises(UserError, match=r"'dark blue'.*label_separator=space.*label_separator=none"):
        read(tmp_path, table)
    assert read(tmp_path, table, label_separator="none")["train"]["p1.jpg"] == ["dark blue"]
    assert read(tmp_path, table, label_separator="space")["train"]["p1.jpg"] == ["blue", "dark"]


@pytest.mark.parametrize(
    ("header", "second", "key"),
    [
        ("path,label1,label2", ["indoor", "outdoor"], "label1"),
        ("path,label,category", ["indoor", "outdoor"], "label"),
        ("", ["indoor", "outdoor"], "2"),
        ("", ["3", "4"], "2"),
        ("path,label", ["indoor", ""], "label"),
    ],
)
def test_columns_of_different_things_are_not_one_list(header, second, key, tmp_path):
    table = lines(header, lambda i: f"p{i}.jpg,{ANIMALS[i % 3]},{second[i % 2]}")
    with pytest.raises(UserError, match=r"several columns.*data\.label_key"):
        read(tmp_path, table)
    assert read(tmp_path, table, label_key=key) == {"train": expected(SINGLE)}


def test_one_stray_mark_or_an_empty_column_changes_no_meaning(tmp_path):
    table = lines("path,labels", lambda i: f"p{i}.jpg,{' '.join(SEVERAL[i]) if i else 'cat&nbsp;'}")
    with pytest.raises(UserError, match="'cat dog' and 'cat&nbsp;'"):
        read(tmp_path, table)
    with pytest.raises(UserError, match="has no labels"):
        read(tmp_path, lines("path,label,age", lambda i: f"p{i}.jpg,,{i % 3}"))
    assert read(tmp_path, lines("path,label,split", lambda i: f"p{i}.jpg,{ANIMALS[i % 3]},")) == {
        "train": expected(SINGLE)
    }


def test_a_name_and_its_number_are_one_label(tmp_path):
    table = lines("path,species_id,species", lambda i: f"p{i}.jpg,{i % 3},{ANIMALS[i % 3]}")
    assert read(tmp_path, table) == {"train": expected(SINGLE)}


@pytest.mark.parametrize(
    ("title", "trained", "held", "role"),
    [
        ("usage", "Training", "PublicTest", "test"),
        ("data set", "train", "valid", "validation"),
        ("phase", "TRAIN", "dev", "validation"),
        ("is_valid", "False", "True", "validation"),
        ("isTest", "0", "1", "test"),
        ("is_training_img", "1", "0", "test"),
        ("train,test", "1,0", "0,1", "test"),
    ],
)
def test_a_split_column_under_any_title(title, trained, held, role, tmp_path):
    table = lines(f"path,animal,{title}", lambda i: f"p{i}.jpg,{ANIMALS[i % 3]},{trained if i < 9 else held}")
    wanted = {"train": expected(SINGLE, rows=range(9)), role: expected(SINGLE, rows=range(9, 12))}
    assert read(tmp_path, table) == wanted


def test_splits_that_need_a_choice(tmp_path):
    def table(title, values):
        return lines(f"path,label,{title}", lambda i: f"p{i}.jpg,{ANIMALS[i % 3]},{values[i // 3]}")

    def sizes(*arguments, **keys):
        return {role: len(rows) for role, rows in read(tmp_path, table(*arguments), **keys).items()}

    usage = ("Usage", ["Training", "Training", "PublicTest", "PrivateTest"])
    with pytest.raises(UserError, match=r"data\.test_split=P\w+Test\+P"):
        sizes(*usage)
    assert sizes(*usage, validation_split="PublicTest") == {"train": 6, "validation": 3, "test": 3}
    assert sizes(*usage, test_split="PublicTest+PrivateTest") == {"train": 6, "test": 6}
    with pytest.raises(UserError, match=r"line 8: Unknown split 'extra'.*data\.train_split"):
        sizes("use", ["train", "train", "extra", "test"])
    with pytest.raises(UserError, match="Unknown split '0'"):
        sizes("partition", "0012")
    assert sizes("partition", "0012", train_split="0", test_split="2") == {"train": 6, "test": 3}
    assert sizes("fold", "0123", split_key="fold", validation_split="2") == {"train": 9, "validation": 3}


def test_a_stop_after_a_splits_name_loses_no_row(tmp_path):
    names = ["train.", *["train"] * 8, *["test"] * 3]
    table = lines("path,label,split", lambda i: f"p{i}.jpg,{ANIMALS[i % 3]},{names[i]}")
    assert read(tmp_path, table)["train"] == expected(SINGLE, rows=range(9))


def test_splits_in_the_paths(tmp_path):
    paths = [f"data/{'train' if i < 9 else 'test'}/p{i}.jpg" for i in range(COUNT)]
    write(tmp_path, dict.fromkeys(paths))
    table = lines("path,label", lambda i: f"{paths[i]},{ANIMALS[i % 3]}")
    assert list(read(tmp_path, table)["test"]) == sorted(paths[9:])
    assert list(read(tmp_path, table, split_key="none")) == ["train"]


@pytest.mark.parametrize("word", ["nan", "-1", "-1.0", "NA", "None", "null", "#N/A", ""])
def test_a_missing_label_is_no_class(word, tmp_path):
    def table(rows):
        return lines(
            "path,label,split",
            lambda i: f"p{i}.jpg,{word if i in rows else i % 3},{'train' if i < 9 else 'test'}",
        )

    numbers = [[str(i % 3)] for i in range(COUNT)]
    assert read(tmp_path, table({9, 10, 11})) == {"train": expected(numbers, rows=range(9))}
    with pytest.raises(UserError, match=r"line 2: p0.jpg has no label.*1 of the 9 train.*unlabelled=skip"):
        read(tmp_path, table({0}))
    assert read(tmp_path, table({0}), unlabelled="skip")["train"] == expected(numbers, rows=range(1, 9))
    if word:
        assert read(tmp_path, table({0}), unlabelled="keep")["train"]["p0.jpg"] == [word.removesuffix(".0")]


def test_minus_one_is_a_class_beside_one_alone(tmp_path):
    table = lines("path,label", lambda i: f"p{i}.jpg,{(-1) ** i}")
    assert read(tmp_path, table) == {"train": expected([["1"], ["-1"]] * 6)}


@pytest.mark.parametrize(
    ("name", "stored", "cell"),
    [
        ("t.csv", "p{i}.png", "p{i}"),
        ("train.csv", "train_images/{i}.jpg", "{i}"),
        ("t.csv", "img/{i}.jpg", "{i}.0"),
        ("train.csv", "train_images/p{i}.jpg", "p{i}.jpg"),
        ("t.csv", "images/{animal}/p{i}.JPG", "{animal}/p{i}"),
        ("t.csv", "parts/{animal}/1.2.{i}.jpg", "1.2.{i}"),
        ("t.csv", "img/p{i}.jpg", "C:\\Users\\me\\set\\img\\p{i}.jpg"),
        ("annotations/t.csv", "../images/p{i}.jpg", "p{i}.jpg"),
    ],
)
def test_ids_and_bare_names_are_found(name, stored, cell, tmp_path):
    write(tmp_path, pictures(stored.removeprefix("../")))
    if name == "train.csv":  # Test images with the same names are not taken for them.
        write(tmp_path, pictures(stored.replace("train", "test")))
    cells = [cell.format(i=i, animal=ANIMALS[i % 3]) for i in range(COUNT)]
    write(tmp_path, {name: lines("n,id,label", lambda i: f"{COUNT - 1 - i},{cells[i]},{ANIMALS[i % 3]}")})
    assert contents(open_source(tmp_path / name, holdout=0)) == {"train": expected(SINGLE, stored)}


def test_an_id_with_no_file_or_with_two(tmp_path):
    table = lines("id,label", lambda i: f"p{i},{ANIMALS[i % 3]}")
    write(tmp_path, {**pictures("train/p{i}.jpg"), **pictures("test/p{i}.jpg"), "t.csv": table})
    os.remove(tmp_path / "train/p0.jpg")
    with pytest.raises(UserError, match="p0 does not exist"):
        open_source(tmp_path / "t.csv")
    write(tmp_path / "b", {**pictures("rgb/p{i}.jpg"), **pictures("masks/p{i}.png"), "t.csv": table})
    with pytest.raises(UserError, match=r"masks/p0.png or rgb/p0.jpg.*data\.image_dir"):
        open_source(tmp_path / "b/t.csv")
    source = open_source(tmp_path / "b/t.csv", image_dir="rgb", holdout=0)
    assert contents(source) == {"train": expected(SINGLE, "rgb/p{i}.jpg")}


def test_images_that_are_nowhere_near(tmp_path):
    table = lines("id,url,label", lambda i: f"p{i},http://example.invalid/q{i}.jpg,{ANIMALS[i % 3]}")
    with pytest.raises(UserError, match=r"None of the images.*data\.image_dir.*data\.image_key"):
        read(tmp_path, table)
    assert read(tmp_path, table, image_key="id") == {"train": expected(SINGLE)}


def test_two_columns_of_images(tmp_path):
    write(tmp_path, pictures("m{i}.png"))
    rows = lambda i: f"m{i}.png,p{i}.jpg,{ANIMALS[i % 3]}"  # noqa: E731
    assert read(tmp_path, lines("mask_path,image_path,label", rows)) == {"train": expected(SINGLE)}
    with pytest.raises(UserError, match=r"'left', 'right'.*data\.image_key"):
        read(tmp_path, lines("left,right,label", rows))
    assert read(tmp_path, lines("left,right,label", rows), image_key="right") == {"train": expected(SINGLE)}


@pytest.mark.parametrize(
    ("header", "row", "labels"),
    [
        ("", "p{i}.jpg {number}", [[str(i % 3)] for i in range(COUNT)]),
        ("image  label", "p{i}.jpg   {animal}", SINGLE),
        ("# a comment", "p{i} {animal}", SINGLE),
        ("", "{animal} p{i}.jpg", SINGLE),
        ("", "p{i}.jpg wild {animal}", [[f"wild {name}"] for (name,) in SINGLE]),
        ("", "p{i}.jpg {several}", SEVERAL),
        ("image cat dog owl", "p{i}.jpg {marks}", SEVERAL),
        ("12\ncat dog owl", "p{i}.jpg {marks}", SEVERAL),  # As CelebA, with no title above the paths.
    ],
)
def test_lists_separated_by_spaces(header, row, labels, tmp_path):
    def line(i):
        several, signs = " ".join(SEVERAL[i]), marks(SEVERAL[i], "1", "-1").replace(",", " ")
        return row.format(i=i, number=i % 3, animal=ANIMALS[i % 3], several=several, marks=signs)

    assert read(tmp_path, lines(header, line), "t.txt") == {"train": expected(labels)}


def test_a_list_whose_paths_have_spaces(tmp_path):
    write(
        tmp_path, {**pictures("my set/a {i}.jpg"), "t.txt": lines("", lambda i: f"my set/a {i}.jpg {i % 2}")}
    )
    wanted = expected([["0"], ["1"]] * 6, "my set/a {i}.jpg")
    assert contents(open_source(tmp_path / "t.txt", holdout=0)) == {"train": wanted}
    write(tmp_path, {"t.txt": lines("", lambda i: f"my set/a {i}.jpg")})
    assert open_source(tmp_path / "t.txt", need_labels=False).splits["train"].count == COUNT


@pytest.mark.parametrize("labels", [SINGLE, SEVERAL])
def test_json(labels, tmp_path):
    records = [
        {"file_name": f"p{i}.jpg", "label": names if labels is SEVERAL else names[0], "box": {"x": i}}
        for i, names in enumerate(labels)
    ]
    wanted = {"train": expected(labels)}
    assert read(tmp_path, "\ufeff" + "\r\n".join(map(json.dumps, records)) + "\n\n", "t.jsonl") == wanted
    assert read(tmp_path, json.dumps(records, indent=1), "t.json") == wanted
    assert read(tmp_path, json.dumps(records, indent=1), "t.jsonl") == wanted
    assert read(tmp_path, "\r".join(map(json.dumps, records)), "t.jsonl") == wanted
    with pytest.raises(UserError, match="line 2, is not JSON"):
        read(tmp_path, json.dumps(records[0]) + "\n{", "t.jsonl")


def test_check_says_what_it_understood_and_names_its_own_flags(tmp_path, capsys):
    table = lines("id,age,label,usage", lambda i: f"p{i},{i},{'cat' if i % 4 else 'dog'},train")
    write(tmp_path, {**pictures("img/p{i}.jpg"), "t.csv": table})
    assert cli.main(["data", "check", str(tmp_path / "t.csv")]) == 0
    said = capsys.readouterr().out
    assert "images 'id'; labels 'label'; splits 'usage'; not used 'age'; images found in img/." in said
    assert (
        "Classes: 'cat', 'dog'." in said and "largest class is 'cat'" in said and "smallest is 'dog'" in said
    )
    write(tmp_path, {"t.csv": table.replace("dog", "nan", 1)})
    assert cli.main(["data", "check", str(tmp_path / "t.csv")]) == 2
    assert "--unlabelled=skip" in capsys.readouterr().err
    assert cli.main(["data", "check", str(tmp_path / "t.csv"), "--unlabelled=skip"]) == 0
