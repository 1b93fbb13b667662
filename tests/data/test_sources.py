import dataclasses
import gzip
import struct

import numpy as np
import pytest

from tests.data.samples import evaluate, open_source, photo, take_batches, write_photos, write_tfds
from vit_jax.data import Augmentation, Preprocessing, SourceSpec, images
from vit_jax.data.libraries import tensorflow, tensorflow_datasets
from vit_jax.data.sources.tfds import records, vtab
from vit_jax.errors import RunFailed, UserError

PIXELS = np.random.RandomState(0).randint(0, 256, (6, 5, 7, 3), np.uint8)


def keys(split):
    return {split.key_of(index) for index in range(split.count)}


def npz(tmp_path, **arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    return tmp_path / "set.npz"


def test_digits():
    source = open_source("digits", need_validation=True)
    assert sum(split.count for split in source.splits.values()) == 1797
    assert not keys(source.splits["train"]) & keys(source.splits["validation"])
    assert set(np.bincount(source.splits["validation"].labels())) <= {14, 15}
    assert evaluate(source.splits["test"], Preprocessing(size=(8, 8), channels=1))["image"].max() == 255


def test_synthetic_data_can_be_learnt_and_has_any_size():
    source = open_source("synthetic", num_examples=300_000_000, num_classes=4, image_size=(8, 12))
    (batch,) = take_batches(source.splits["train"], 1, size=(8, 12), batch_size=64, start_step=10**7)
    means = np.stack([batch["views"][0][batch["label"] == label].mean(0) for label in range(4)])
    test = evaluate(source.splits["test"], Preprocessing(size=(8, 12)), batch_size=256)
    assert (np.abs(test["image"][:, None] - means).sum((2, 3, 4)).argmin(1) == test["label"]).all()


@pytest.mark.parametrize("kind", ["folder", "npz", "array_record", "stream"])
def test_fractions_nest_and_leave_evaluation_alone(kind, locations):
    quarter, half = (
        open_source(locations(kind), fraction=f, need_validation=True).splits for f in (0.25, 0.5)
    )
    assert keys(quarter["train"]) < keys(half["train"])
    assert half["train"].count == round((20 - half["validation"].count) / 2)
    assert keys(quarter["validation"]) == keys(half["validation"])
    assert not keys(half["validation"]) & keys(half["train"]) and half["test"].count == 7


@pytest.mark.parametrize("kind", ["folder", "npz", "array_record", "stream"])
def test_slices_and_exclusion(kind, locations, tmp_path):
    splits = open_source(locations(kind), train_split="train[:75%]", validation_split="train[75%:]").splits
    assert [split.count for split in splits.values()] == [15, 5, 7]
    assert len(keys(splits["train"]) | keys(splits["validation"])) == 20
    listed = sorted(keys(splits["validation"]))
    (tmp_path / "list.txt").write_text("".join(f"{key}\twhy\r\n" for key in listed))
    assert keys(open_source(locations(kind), exclude=str(tmp_path / "list.txt")).splits["train"]) == keys(
        splits["train"]
    )
    (tmp_path / "list.txt").write_text("other.jpg\n")
    with pytest.raises(UserError, match="None of the 1 examples"):
        open_source(locations(kind), exclude=str(tmp_path / "list.txt"))
    with pytest.raises(UserError, match="Did you mean 'train'"):
        open_source(locations(kind), train_split="trian[:5]")


@pytest.mark.parametrize(
    "stored_as",
    [PIXELS, PIXELS / 255, PIXELS.astype(np.int64), PIXELS * np.uint16(257), PIXELS.transpose(0, 3, 1, 2)],
)
def test_npz_pixels(stored_as, tmp_path):
    split = open_source(npz(tmp_path, X_test=stored_as, y_test=np.arange(6))).splits["test"]
    np.testing.assert_array_equal(evaluate(split, Preprocessing(size=(5, 7)))["image"], PIXELS)


@pytest.mark.parametrize(
    ("labels", "numbers", "names"),
    [
        (np.array([[2], [0], [1]], float), [2, 0, 1], ("0", "1", "2")),
        (np.eye(3)[[2, 0, 1]], [2, 0, 1], ("0", "1", "2")),
        (np.array(["dog", "cat", "dog"]), [1, 0, 1], ("cat", "dog")),
        (np.array([[1, 1], [0, 1], [0, 0]]), [[0, 1], [1, -1], [-1, -1]], ("0", "1")),
    ],
)
def test_npz_labels(labels, numbers, names, tmp_path):
    source = open_source(npz(tmp_path, x_test=PIXELS[:3], y_test=labels))
    assert (source.splits["test"].labels().tolist(), source.class_names) == (numbers, names)


def test_a_large_npz_stays_on_disk_and_keeps_any_channels(tmp_path):
    pixels = np.random.RandomState(0).randint(0, 256, (900, 64, 64, 5), np.uint8)
    source = open_source(npz(tmp_path, x_train=pixels), need_labels=False)
    assert source.channels == 5 and isinstance(source.splits["train"].store._pixels, np.memmap)
    (batch,) = take_batches(source.splits["train"], 1, size=(64, 64), channels=5)
    np.testing.assert_array_equal(batch["views"][0], pixels[batch["index"]])
    assert images.prepare(pixels[0], Preprocessing(size=(8, 8), channels=5)).shape == (8, 8, 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS}, "needs arrays x_train.*It has: images"),
        ({"x_train": PIXELS}, "no y_train"),
        ({"x_train": PIXELS, "y_train": np.arange(5)}, "has 6 images"),
        ({"x_train": PIXELS.reshape(6, -1), "y_train": np.arange(6)}, "must hold images"),
        ({"x_train": PIXELS / 128 - 1, "y_train": np.arange(6)}, "before any normalisation"),
        ({"x_train": PIXELS * np.nan, "y_train": np.arange(6)}, "runs from nan"),
        ({"x_train": PIXELS, "y_train": np.arange(6) - 1}, "one is -1"),
        ({"x_train": PIXELS, "y_train": np.arange(6) / 2}, "one is 0.5"),
        ({"x_train": PIXELS, "y_train": np.arange(6).astype(object)}, "plain arrays"),
        ({"x_train": PIXELS, "y_train": np.arange(6), "class_names": ["a"]}, "need 6"),
    ],
)
def test_a_bad_npz_is_explained(arrays, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_source(npz(tmp_path, **arrays))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("digit", "Did you mean digits"),
        ("cifar10", "write tfds:cifar10"),
        ("tfds:as_tfrecrd", "Did you mean 'as_tfrecord'"),
        ("tfds:cifar10", "vit-jax data download cifar10"),
        ("tfds:as_tfrecord:2.0.0", "not prepared"),
        ("tfds:no such/", "cannot be opened"),
    ],
)
def test_a_missing_source_is_explained(source, message, stored):
    with pytest.raises(UserError, match=message):
        open_source(source, data_dir=str(stored))


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        (SourceSpec(), {"fraction": 0}),
        (SourceSpec(), {"holdout": 1}),
        (Preprocessing(), {"mean": (0.5, 0.5)}),
        (Preprocessing(), {"std": (0.0,)}),
        (Augmentation(), {"crop": "inceptoin"}),
        (Augmentation(), {"erase": float("nan")}),
        (Augmentation(), {"repeats": 0}),
        (Augmentation(), {"blur_sigma": (2.0, 1.0)}),
    ],
)
def test_a_bad_setting_is_named(spec, change):
    with pytest.raises(UserError, match=next(iter(change))):
        dataclasses.replace(spec, **change)


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_tfds_slices_hold_what_tfds_reads(kind, stored):
    text = "train[3:12]+test[50%:]"
    builder = tensorflow_datasets().builder_from_directory(stored / f"as_{kind}/1.0.0")
    if kind == "tfrecord":
        expected = builder.as_dataset(text).as_numpy_iterator()
    else:
        expected = builder.as_data_source(text)
    source = open_source(
        f"tfds:as_{kind}", data_dir=str(stored), train_split=text, label_key="seed", num_classes=27
    )
    assert sorted(source.splits["train"].labels()) == sorted(example["seed"] for example in expected)
    assert "test" not in source.splits  # It is being trained on.


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    kinds, root = tensorflow_datasets().features, tmp_path_factory.mktemp("scenes")
    features = {
        "image": kinds.Image(shape=(4, 4, 1)),
        "label": kinds.ClassLabel(num_classes=3),
        "tags": kinds.Sequence(kinds.ClassLabel(num_classes=5)),
        "objects": kinds.Sequence({"where": kinds.Tensor(shape=(2,), dtype=np.float32)}),
    }

    def examples(label):
        image = [np.full((4, 4, 1), i, np.uint8) for i in range(4)]
        return [
            {"image": image[i], "label": label(i), "tags": list(range(i)), "objects": [{"where": [0, i]}] * 2}
            for i in range(4)
        ]

    splits = {
        "train": examples(lambda i: i % 3),
        "validation": examples(lambda i: 0),
        "test": examples(lambda i: -1),
    }
    write_tfds(root, "scenes", features, splits, shards=1)
    return root


def test_small_tfds_images_are_decoded_once_and_a_withheld_test_split_is_not_scored(scenes):
    source = open_source(scenes)
    assert list(source.splits) == ["train", "validation"] and source.channels == 1
    (batch,) = take_batches(source.splits["train"].select([3, 1, 0]), 1, size=(4, 4), channels=1)
    np.testing.assert_array_equal(batch["views"][0][:, 0, 0, 0] % 3, batch["label"])
    np.testing.assert_array_equal(batch["label"], source.splits["train"].labels()[[3, 1, 0]][batch["index"]])


def test_lists_of_labels_are_padded_and_never_cut(scenes):
    source = open_source(scenes, label_key="tags", max_labels=3)
    (batch,) = take_batches(source.splits["train"], 1, size=(4, 4))
    for pixels, labels in zip(batch["views"][0], batch["label"], strict=True):
        assert list(labels) == [tag if tag < pixels[0, 0, 0] else -1 for tag in range(3)]
    with pytest.raises(UserError, match=r"raise data\.max_labels"):
        open_source(scenes, label_key="tags", max_labels=2).splits["train"].labels()


def test_a_derived_label_and_its_image_transform(scenes, monkeypatch):
    rule = vtab.DerivedLabel(("objects/where",), 7, lambda x: x["objects/where"].sum(), lambda x: x * 50)
    monkeypatch.setattr(vtab, "DERIVED_LABELS", {"depth": rule})
    source = open_source(scenes, label_key="depth")
    assert source.num_classes == 7
    (batch,) = take_batches(source.splits["train"], 1, size=(4, 4))
    np.testing.assert_array_equal(batch["views"][0][:, 0, 0, 2], batch["label"] * 25)
    evaluated = evaluate(source.splits["train"], Preprocessing(size=(4, 4)))
    assert sorted(evaluated["image"][:, 0, 0, 2]) == sorted(evaluated["label"] * 25) == [0, 50, 100, 150]
    with pytest.raises(UserError, match="Did you mean 'depth'"):
        open_source(scenes, label_key="dept")


def test_fashion_mnist_is_built_from_idx_files(tmp_path, monkeypatch):
    from tensorflow_datasets.image_classification import mnist

    from vit_jax.data import fashion_mnist

    assert fashion_mnist.main([str(tmp_path), f"--data_dir={tmp_path}/tfds"]) == 2
    pixels = np.stack([photo(seed, 28, 28).convert("L") for seed in range(4)])
    for prefix, constant in (("train", "_TRAIN_EXAMPLES"), ("t10k", "_TEST_EXAMPLES")):
        monkeypatch.setattr(mnist, constant, 4)
        content = struct.pack(">4I", 2051, 4, 28, 28) + pixels.tobytes()
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I4B", 2049, 4, 0, 1, 2, 3))
    assert fashion_mnist.main([str(tmp_path), f"--data_dir={tmp_path}/tfds"]) == 0
    source = open_source("tfds:fashion_mnist", data_dir=str(tmp_path / "tfds"))
    test = evaluate(source.splits["test"], Preprocessing(size=(28, 28), channels=1))
    assert source.class_names[1] == "Trouser"
    np.testing.assert_array_equal(test["image"][..., 0], pixels[test["label"]])


TABLE = "path,label\na.jpg,cat\nsub/b c.jpg,dog\né.jpg,cat\n"


def labels_of(tmp_path, content, **options):
    write_photos(tmp_path, ["a.jpg", "sub/b c.jpg", "é.jpg"])
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    source = open_source(tmp_path / "labels.csv", holdout=0, **options)
    return {
        role: [[source.class_names[n] for n in np.atleast_1d(row) if n >= 0] for row in split.labels()]
        for role, split in source.splits.items()
    }


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.split("\n", 1)[1],
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n;\r\n\r\n"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.encode("cp1252"),
        TABLE.replace("\n", "\r").replace(",", " , ").replace("/", "\\"),
        "My photos, sorted\n\n" + TABLE + "# the end\n",
        TABLE.replace("é", "e\u0301"),
        'id,Class,File,notes\n1,cat,a.jpg,"one;\ntwo"\n2,dog,./sub/b c.jpg,\n3,cat,é.jpg,\n3,cat,é.jpg,\n',
    ],
)
def test_a_table_as_spreadsheets_save_it(content, tmp_path):
    assert labels_of(tmp_path, content) == {"train": [["cat"], ["dog"], ["cat"]]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("path,labels\na.jpg,cat;dog\né.jpg,dog\n", {}),
        ("path;labels\na.jpg;cat | dog\né.jpg;dog\n", {}),
        ("a.jpg,cat,dog\né.jpg,dog\n", {}),
        ("path,label\na.jpg,cat,dog\né.jpg,dog\n", {}),
        ("path,label 1,label 2,age\na.jpg,cat,dog,3\né.jpg,,dog,4\n", {}),
        ('path,labels\na.jpg,"cat, dog"\né.jpg,dog\n', {}),
        ('path,label\na.jpg,"cat, dog"\né.jpg,dog\n', {"multi_label": True}),
        ("path,label\na.jpg,cat\né.jpg,dog\na.jpg,dog\n", {"multi_label": True}),
    ],
)
def test_several_labels_a_row(content, options, tmp_path):
    assert labels_of(tmp_path, content, **options) == {"train": [["cat", "dog"], ["dog"]]}


def test_class_numbers_in_a_table(tmp_path):
    content = "file,class_id,remarks\na.jpg,12.0,blurred\né.jpg,12\0,\n"
    assert labels_of(tmp_path, content) == {"train": [["12"], ["12"]]}


def test_a_table_with_splits_and_commas_in_names(tmp_path):
    content = 'file,split,label\na.jpg,Train,"tench, Tinca tinca"\né.jpg,val,dog\n'
    assert labels_of(tmp_path, content) == {"train": [["tench, Tinca tinca"]], "validation": [["dog"]]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no images"),
        (TABLE + "gone.jpg,cat\n", "gone.jpg does not exist"),
        (TABLE + "a.jpg,dog\n", "line 5: a.jpg is labelled 'dog' here"),
        (TABLE + ",dog\n", "line 5"),
        (TABLE.replace("dog", ""), "line 3: sub/b c.jpg has no label"),
        (TABLE.replace("dog", '"dog'), "quotation mark"),
        ("path,breed,age\na.jpg,cat,3\n", "'breed', 'age'.*label_key"),
        ("path,label,split\na.jpg,cat,train\na.jpg,cat,test\n", "both train and test"),
    ],
)
def test_a_bad_table_is_explained(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        labels_of(tmp_path, content)


@pytest.mark.parametrize("kind", ["folder", "npz", "array_record"])
def test_examples_set_aside_for_scoring_are_not_trained_on_too(kind, locations):
    assert list(open_source(locations(kind), test_split="train[80%:]").splits) == ["test"]
    with pytest.raises(UserError, match="no fair test"):
        open_source(locations(kind), train_split="train", validation_split="train[80%:]")


def test_row_numbers_in_a_csv_with_no_header_are_no_labels(tmp_path):
    write_photos(tmp_path, [f"{n}.jpg" for n in range(12)])
    (tmp_path / "list.csv").write_text("".join(f"{n},{n}.jpg,{'ab'[n % 2]}\n" for n in range(12)))
    source = open_source(tmp_path / "list.csv")
    assert source.class_names == ("a", "b") and not source.multi_label


def test_a_network_fault_is_not_called_damage(monkeypatch):
    class Failing:
        def __init__(self, error):
            self.error = error

        def with_options(self, options):
            return self

        def as_numpy_iterator(self):
            raise self.error

        read_bytes = as_numpy_iterator

    errors = tensorflow().errors
    with pytest.raises(RunFailed, match="503"):
        next(records.iterate(Failing(errors.UnavailableError(None, None, "503"))))
    with pytest.raises(UserError, match="damaged"):
        next(records.iterate(Failing(errors.DataLossError(None, None, "bad checksum"))))
    monkeypatch.setattr(images.storage, "as_path", lambda _: Failing(ConnectionResetError("reset")))
    with pytest.raises(RunFailed, match="could not be reached"):
        images.open_image("gs://bucket/a.jpg")


def test_a_rare_class_with_no_training_images_is_pointed_out(tmp_path):
    paths = [
        f"{split}/{name}/{i}.jpg" for split in ("train", "test") for name in ("cat", "dog") for i in (0, 1)
    ]
    source = open_source(write_photos(tmp_path, [*paths, "test/owl/0.jpg"]), learns=True)
    assert "no training images of 'owl'" in source.notes[-1]
