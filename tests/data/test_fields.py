"""Numeric fields, from each kind of source to the batches."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from tests import shapes
from vit_jax import data
from vit_jax.data import Augmentation, Preprocessing, SourceSpec
from vit_jax.data.masks import as_png
from vit_jax.data.tools import prepare
from vit_jax.errors import UserError

SIZE = Preprocessing((8, 8))


def opened(source="", given=None, need_labels=False, **keys):
    spec = SourceSpec(str(source) or "synthetic", **{"holdout": 0, **keys})
    return data.open_source(spec, need_labels=need_labels, data=given)


def grey(level):
    return np.full((8, 8, 3), level, np.uint8)


def table(folder, cells, name="t.csv", separator=","):
    """Image n is grey at level n."""
    folder.mkdir(exist_ok=True)
    for number in range(len(cells)):
        Image.fromarray(grey(number)).save(folder / f"{number}.png")
    rows = [f"{number}.png{separator}{cell}" for number, cell in enumerate(cells)]
    (folder / name).write_text("\n".join([f"image{separator}size", *rows]) + "\n")
    return folder / name


def write_tfds(folder, file_format, count=12):
    import tensorflow_datasets as tfds

    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "outline": tfds.features.Image(shape=(None, None, 1)),
            "size": tfds.features.Scalar(np.float64),
            "more": {"vector": tfds.features.Tensor(shape=(2,), dtype=np.int64)},
            "name": tfds.features.Text(),
        }
    )
    examples = [
        (
            n,
            {
                "image": grey(n),
                "outline": grey(n % 2)[..., :1],
                "size": n / 2,
                "more": {"vector": [n, -n]},
                "name": "x",
            },
        )
        for n in range(count)
    ]
    return tfds.dataset_builders.store_as_tfds_dataset(
        name="made",
        version="1.0.0",
        features=features,
        split_datasets={"train": examples},
        data_dir=str(folder),
        file_format=file_format,
    ).data_dir


def each_source(kind, folder, monkeypatch):
    """Image n has the size n / 2 and the vector [n, -n]."""
    numbers, keys = np.arange(12), {"extra_fields": ("size", "vector")}
    if kind == "python":
        items = [{"image": grey(n), "size": n / 2, "vector": [n, -n], "caption": "x"} for n in numbers]
        return opened(given={"train": items}, **keys), "vector"
    if kind == "npz":
        arrays = {"size_train": numbers / 2, "vector_train": np.stack([numbers, -numbers], 1)}
        np.savez(folder / "a.npz", x_train=np.stack([*map(grey, numbers)]), **arrays)
        return opened(folder / "a.npz", **keys), "vector"
    if kind == "parquet":
        pictures = {
            "image": [as_png(grey(n)) for n in numbers],
            "label": [as_png(grey(n % 2)) for n in numbers],
        }
        columns = {**pictures, "size": numbers / 2, "vector": [[n, -n] for n in range(12)]}
        pyarrow.parquet.write_table(pyarrow.table(columns), folder / "train.parquet")
        spec = SourceSpec(str(folder / "train.parquet"), mask_key="label", holdout=0, **keys)
        return opened(prepare.prepare_spec(spec, folder / "out").folder, mask_key="label", **keys), "vector"
    if kind.endswith("record") or kind == "prepared stream":
        monkeypatch.setattr("vit_jax.data.sources.tfds.records.IN_MEMORY_BYTES", 0)
        path = write_tfds(folder, kind if kind.endswith("record") else "tfrecord")
        keys = {"extra_fields": ("size", "more/vector")}
        if kind == "prepared stream":
            monkeypatch.setattr("vit_jax.data.sources.tfds.tfds_source.TfdsStore.shuffled", False)
            keys["mask_key"] = "outline"
            path = prepare.prepare(opened(path, **keys), folder / "out").folder
        return opened(path, **keys), "more/vector"
    table(folder, numbers).unlink()
    rows = [{"image": f"{n}.png", "size": n / 2, "vector": [n, -n]} for n in range(12)]
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = opened(folder if kind == "folder" else folder / "t.jsonl", **keys)
    if kind == "prepared":
        source = opened(prepare.prepare(source, folder / "out").folder, **keys)
    return source, "vector"


KINDS = [
    "table",
    "folder",
    "python",
    "npz",
    "parquet",
    "tfrecord",
    "array_record",
    "prepared",
    "prepared stream",
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_stays_with_its_image(kind, tmp_path, monkeypatch):
    source, vector = each_source(kind, tmp_path, monkeypatch)
    split = source.splits["train"]
    training = data.train_batches(split, [Augmentation()], SIZE, batch_size=6, seed=0, start_step=3)
    batch = next(training)
    training.close()
    (scored,) = data.eval_batches(split, SIZE, batch_size=12, names=list(source.fields))
    for pixels, values in ((batch["views"][0], batch["fields"]), (scored["image"], scored["fields"])):
        levels = pixels[:, 0, 0, 0].astype(int)
        assert len(set(levels)) == len(levels)
        assert (values["size"].dtype, values[vector].dtype) == (np.float32, np.int32)
        np.testing.assert_array_equal(values["size"], levels / 2)
        if "mask" in values:
            np.testing.assert_array_equal(values["mask"][:, 0, 0], levels % 2)
        np.testing.assert_array_equal(values[vector], np.stack([levels, -levels], 1))


def test_a_tfds_mask_stays_with_its_image(tmp_path):
    source = opened(write_tfds(tmp_path, "array_record"), mask_key="outline")
    for each in (source, opened(prepare.prepare(source, tmp_path / "out").folder, mask_key="outline")):
        assert each.fields["mask"].classes == ("0", "1")
        batch = next(data.train_batches(each.splits["train"], [Augmentation()], SIZE, batch_size=6, seed=0))
        np.testing.assert_array_equal(batch["fields"]["mask"], batch["views"][0][..., 0] % 2)


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1.5", "-1", "2e3"], ",", [1.5, -1, 2000]),
        (["1,5", "−2", "1200,25"], ";", [1.5, -2, 1200.25]),
        (['"1,234"', "987.5", " 3 "], ",", [1234, 987.5, 3]),
        (["[1 2]", "[3.5  4]", '"(5, 6)"'], ",", [[1, 2], [3.5, 4], [5, 6]]),
    ],
)
def test_numbers_as_people_write_them(cells, separator, values, tmp_path):
    source = opened(table(tmp_path, cells, separator=separator), target_key="Size")
    np.testing.assert_array_equal(source.splits["train"].values()["Size"], values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (['"1,234"', '"2,500"', "3"], "may set off thousands or decimals"),
        (["987", "1.234", "12.000"], "may set off thousands or decimals"),
        (['"[0,5 2,5]"'] * 3, "may set off thousands or decimals"),
        (["1", "12 kg", "3"], "'12 kg', which is no number"),
        (["1", "[1 2]", "3"], "Pad its values to one shape"),
        (["1", "", "3"], r"1.png has no size. That is so for 1 of the 3 train images. .*unlabelled=skip.$"),
    ],
)
def test_what_is_no_number_is_refused(cells, message, tmp_path):
    with pytest.raises(UserError, match=message):
        opened(table(tmp_path, cells), target_key="size")


def test_rows_without_a_value_can_be_left_out(tmp_path):
    source = opened(table(tmp_path, ["1", "NaN", "3"]), target_key="size", unlabelled="skip")
    assert source.splits["train"].values()["size"].tolist() == [1, 3]


def test_an_image_with_two_values_is_refused(tmp_path):
    path = table(tmp_path, ["1", "2"])
    path.write_text(path.read_text() + "0.png,1.0\n")
    assert opened(path, target_key="size").splits["train"].values()["size"].tolist() == [1, 2]
    path.write_text(path.read_text() + "0.png,7\n")
    with pytest.raises(UserError, match="another size here than above"):
        opened(path, target_key="size", multi_label=True)


def test_titles_that_differ_in_case_or_have_a_comma(tmp_path):
    path = table(tmp_path, ["1,2,3", "4,5,6"])
    path.write_text(path.read_text().replace("size", 'w,W,"w, mm"'))
    values = opened(path, target_key='W,"w, mm",w').splits["train"].values()
    assert {name: each[0] for name, each in values.items()} == {"W": 2, "w, mm": 3, "w": 1}


def test_each_split_may_have_its_own_table(tmp_path):
    lines = table(tmp_path, range(10, 18), "train.csv").read_text().splitlines()
    (tmp_path / "train.csv").write_text("\n".join(lines[:6]))
    (tmp_path / "test.csv").write_text("\n".join(lines[:1] + lines[6:]))
    splits = opened(tmp_path, target_key="size").splits
    assert {role: x.values()["size"].tolist() for role, x in splits.items()} == {
        "train": [10, 11, 12, 13, 14],
        "test": [15, 16, 17],
    }


def test_fields_come_beside_labels(tmp_path):
    path = table(tmp_path, ["1,cat", "2,dog", "3,cat", "4,dog"])
    path.write_text(path.read_text().replace("size", "size,animal"))
    source = opened(path, need_labels=True, extra_fields=("size",))
    assert source.class_names == ("cat", "dog")
    assert source.splits["train"].values()["size"].tolist() == [1, 2, 3, 4]


def test_a_missing_field_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no field 'sise', which data.target_key needs. It has: size"):
        opened(table(tmp_path, [1, 2, 3]), target_key="sise")
    with pytest.raises(UserError, match="no field 'size', which the run reads"):
        opened("digits", extra_fields=("size",))
    with pytest.raises(UserError, match=r"train\[0\] has no field 'size'.* 'image', 'label'"):
        opened(given={"train": [{"image": grey(0), "label": 0}]}, extra_fields=("size",))
    with pytest.raises(UserError, match=r"It has: more/vector, size|It has: size, more/vector"):
        opened(write_tfds(tmp_path / "tfds", "tfrecord"), target_key="name")


def test_a_pair_holds_the_one_field():
    source = opened(given={"train": [(grey(n), n / 4) for n in range(5)]}, target_key="target")
    assert not source.labelled
    assert source.splits["train"].values()["target"].tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_a_later_item_is_not_rounded_to_the_first_ones(monkeypatch):
    monkeypatch.setattr("vit_jax.data.sources.indexed.SAMPLE", 1)
    items = [{"image": grey(n), "size": 2.5 if n in range(1, 49) else n} for n in range(50)]
    monkeypatch.setattr("vit_jax.data.order.permute", lambda ids, *_, **__: ids)
    with pytest.raises(UserError, match="those read first were int32"):
        opened(given={"train": items}, target_key="size").splits["train"].values()


def test_the_fingerprint_covers_values_and_masks(tmp_path):
    folder = shapes.write(tmp_path, 8)

    def fingerprints():
        items = [{"image": grey(n), "size": float(n == odd)} for n in range(200)]
        sources = [opened(folder, target_key="height"), opened(folder, mask_key="mask")]
        return [each.fingerprint for each in (*sources, opened(given={"train": items}, target_key="size"))]

    odd = 17
    before = fingerprints()
    assert fingerprints() == before
    odd = 18
    text = (tmp_path / "labels.csv").read_text()
    (tmp_path / "labels.csv").write_text(text.replace("masks/01.png,", "masks/01.png,1"))
    Image.open(tmp_path / "masks/02.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
        tmp_path / "masks/02.png"
    )
    assert all(a != b for a, b in zip(before, fingerprints(), strict=True))


def test_masks_that_the_table_names_are_not_taken_for_forgotten_images(tmp_path):
    folder = shapes.write(tmp_path, 8)
    assert "in masks/" not in " ".join(opened(folder, target_key="height").notes)
    Image.fromarray(grey(0)).save(tmp_path / "masks/other.png")
    assert "1 images in masks/ are not used." in opened(folder, target_key="height").notes
