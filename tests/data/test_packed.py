"""`data prepare` on archives and Parquet files."""

import gzip
import io
import json
import re
import shlex
import shutil
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from tests.data import packs
from tests.data.packs import WNIDS, class_label, jpeg, parquet, records, tar, write
from tests.data.samples import distance, encoded, open_source, photo, take_batches, write_tfds
from vit_jax import cli
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.sources.packed import index, spool
from vit_jax.data.sources.tfds import records as tfds_records
from vit_jax.data.sources.tfds import shard_writer
from vit_jax.errors import UserError

SPLITS = packs.imagenet()
OFFICIAL, HUB, WEBDATASET = packs.official(SPLITS), packs.hub(SPLITS), packs.webdataset(SPLITS)
TRAIN, VAL, DEVKIT = OFFICIAL
LAYOUTS = {
    "official": OFFICIAL,
    "parquet": HUB,
    "webdataset": WEBDATASET,
    "gzip": packs.webdataset(SPLITS, suffix=".tar.gz"),
}
A, B, C = map(jpeg, range(3))


@pytest.fixture
def prepare(tmp_path, capsys, caplog):
    """Writes the files and prepares their folder. Returns the result, or the error."""

    def prepare(files, *flags, status=0):
        root = write(tmp_path / "in", files)
        capsys.readouterr()
        words = ["data", "prepare", str(root), f"--out={tmp_path}/out", "--name=set", "--json", *flags]
        assert cli.main(words) == status
        out, err = capsys.readouterr()
        return err if status else types.SimpleNamespace(**json.loads(out), said=err + caplog.text)

    return prepare


def classes_of(done, split="train"):
    names = open_source(done.folder, holdout=0).class_names
    return {name: [names[label] for label in labels] for name, _, labels in records(done.folder, split)}


def without(files, name):
    return {key: content for key, content in files.items() if key != name}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_of_imagenet_gives_the_same_examples(layout, prepare, tmp_path):
    done = prepare(LAYOUTS[layout], "--shards=2")
    assert done.counts == {"train": 12, "validation": 6} and not done.held_out
    source = open_source("tfds:set", data_dir=str(tmp_path / "out"), test_split="validation")
    assert source.class_names == (tuple(WNIDS) if layout in ("official", "parquet") else tuple("0123"))
    assert source.splits["train"].store.shuffled and take_batches(source.splits["train"], 2)
    for split, examples in SPLITS.items():
        written = {name: (content, label) for name, content, (label,) in records(done.folder, split)}
        # The PNG and the CMYK JPEG become RGB. Every other file is kept as it is, and is not turned.
        for name in list(examples)[:2] if split == "train" else ():
            after, before = (Image.open(io.BytesIO(each[name][0])) for each in (written, examples))
            assert after.mode == "RGB" and distance(after, before.convert("RGB")).mean() < 3
            written[name] = (examples[name][0], written[name][1])
        assert written == examples
    assert not [path for path in Path(done.folder).iterdir() if path.is_dir()]  # No scratch space is left.


@pytest.mark.slow
def test_the_devkit_gives_the_labels_that_torchvision_reads_from_it(prepare, tmp_path, monkeypatch):
    imagenet = pytest.importorskip("torchvision.datasets.imagenet")
    done = prepare(without(OFFICIAL, TRAIN))
    monkeypatch.setattr(imagenet, "_verify_archive", lambda *_: None)  # The checksum is the real file's.
    imagenet.parse_devkit_archive(tmp_path / "in")
    found = classes_of(done, "validation")
    assert [found[name][0] for name in sorted(found)] == imagenet.load_meta_file(tmp_path / "in")[1]


def test_the_class_tars_may_be_out_of_their_outer_tar(prepare, tmp_path):
    write(tmp_path, {TRAIN: OFFICIAL[TRAIN]})
    shutil.unpack_archive(tmp_path / TRAIN, tmp_path / "in/train", filter="data")
    found = classes_of(prepare(without(OFFICIAL, TRAIN)))
    assert found == {name: [name[:9]] for name in SPLITS["train"]}


def assert_uniformly_shuffled(places):
    """`places` are where the records were in the source. Each test fails one true shuffle in 1,000."""
    count = len(places)
    assert sorted(places) == list(range(count))
    # Every block of 64 records draws evenly on every part of the source...
    table = np.histogram2d(np.arange(count), places, (count // 64, 8))[0]
    assert 0.0005 < scipy.stats.chi2_contingency(table).pvalue < 0.9995
    # ...and a record says nothing of the next.
    assert scipy.stats.chi2_contingency(np.histogram2d(places[:-1], places[1:], 8)[0]).pvalue > 0.001


@pytest.mark.parametrize("layout", [packs.official, packs.hub])
def test_input_sorted_by_class_is_written_in_a_random_order(layout, prepare):
    dot = encoded(photo(0, 2, 2), "PNG")
    train = {f"{WNIDS[i // 384]}_{i}.JPEG": (dot, i // 384) for i in range(1536)}
    done = prepare(layout({**SPLITS, "train": train}), "--shards=5")
    assert_uniformly_shuffled([int(name[10:-5]) for name, _, _ in records(done.folder, "train")])
    assert not tensorflow_datasets().builder_from_directory(done.folder).info.disable_shuffling


def test_a_stream_that_tfds_left_in_order_is_shuffled_too(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(tfds_records, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "_STRETCH", 200)
    kinds = tensorflow_datasets().features
    rows = [{"image": np.full((1, 1, 3), i % 256, np.uint8), "label": i} for i in range(512)]
    features = {"image": kinds.Image(), "label": kinds.ClassLabel(num_classes=512)}
    write_tfds(tmp_path / "in", "ordered", features, {"train": rows}, disable_shuffling=True)
    written = records(prepare({}, "--holdout=0", "--shards=3").folder, "train")
    assert_uniformly_shuffled([label for _, _, (label,) in written])
    assert all(Image.open(io.BytesIO(image)).getpixel((0, 0))[0] == i % 256 for _, image, (i,) in written)


@pytest.mark.parametrize(
    ("columns", "features", "flags", "expected"),
    [
        ({"label": ["b", "a"]}, {}, [], [["b"], ["a"]]),
        ({"label": ["10", "9"]}, {}, [], [["10"], ["9"]]),
        ({"label": [2, 0]}, {}, [], [["2"], ["0"]]),
        ({"id": [7, 8], "kind": [1, 0]}, {"kind": class_label("xy")}, [], [["y"], ["x"]]),
        ({"label": [0, 0], "site": ["n", "s"]}, {}, ["--label_key=site"], [["n"], ["s"]]),
        ({"labels": [[0, 2], []]}, {"labels": {"feature": class_label("xyz")}}, [], [["x", "z"], []]),
        ({"label": [0, 1]}, {"label": class_label(["crane"] * 2)}, [], [["crane (0)"], ["crane (1)"]]),
    ],
)
def test_parquet_labels(columns, features, flags, expected, prepare):
    done = prepare({"all.parquet": parquet({"photo": [A, B], **columns}, **features)}, "--holdout=0", *flags)
    assert classes_of(done) == {"all.parquet[0]": expected[0], "all.parquet[1]": expected[1]}


def test_webdataset_labels_in_json_and_a_choice_of_image(prepare):
    files = {}
    for key, kind in (("x/0", "cat"), ("x/1", "dog")):
        files |= {f"{key}.jpg": A, f"{key}.mask.png": B, f"{key}.json": json.dumps({"kind": kind}).encode()}
    shard = {"00000.tar": tar(files), "00000.parquet": parquet({"url": ["x"]})}
    assert "--image_key=jpg or --image_key=mask.png" in prepare(shard, "--label_key=kind", status=2)
    assert "Did you mean 'kind'" in prepare(shard, "--image_key=jpg", "--label_key=kinds", status=2)
    done = prepare(shard, "--image_key=jpg", "--label_key=kind", "--holdout=0")
    assert classes_of(done) == {"x/0.jpg": ["cat"], "x/1.jpg": ["dog"]}


@pytest.mark.parametrize(
    "files",
    [
        {"data/train-00000-of-00001.parquet": parquet({"image": [A, B], "caption": ["a", "b"]})},
        {"00.tar": tar({"a.jpg": A, "a.json": b'{"caption": "a"}'}), "01.tar": tar({"b.jpg": B})},
    ],
)
def test_images_are_written_without_labels_only_if_no_field_is_one(files, prepare):
    assert re.search("--label_key: caption.*--layout=accept", prepare(files, status=2))
    done = prepare(files, "--layout=accept")
    assert done.counts == {"train": 2} and not open_source(done.folder, need_labels=False).labelled


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


PETS = {"cat/a.jpg": A, "dog/b.v2.jpg": B}


@pytest.mark.parametrize(
    "files",
    [
        {"pets.zip": zipped({**PETS, "__MACOSX/cat/._a.jpg": b"", "meta.json": b"{}"})},
        {"pets.tar.gz": tar({f"./pets/{name}": content for name, content in PETS.items()}, "w:gz")},
        {"pets.tar": gzip.compress(tar(PETS))},
        {"pets.tar": tar({"cat.tar": tar({"a.jpg": A}), "dog.tar": tar({"b.v2.jpg": B})})},
        {"cat.tar": tar({"a.jpg": A}), "dog.tar": tar({"b.v2.jpg": B})},
        {"train.zip": zipped({f"train/{k}": v for k, v in PETS.items()}), "test.tar": tar({"dog/c.jpg": C})},
    ],
)
def test_archives_of_class_folders(files, prepare):
    done = prepare(files, "--holdout=0")
    assert {Path(name).name: label for name, label in classes_of(done).items()} == {
        "a.jpg": ["cat"],
        "b.v2.jpg": ["dog"],
    }
    assert list(classes_of(done, "test").values()) == [["dog"]] * ("test.tar" in files)


def test_numbered_archives_are_not_classes(prepare):
    done = prepare({"part1.tar": tar({"a.jpg": A}), "part2.tar": tar({"b.jpg": B})})
    assert (done.counts, done.num_classes) == ({"train": 2}, 0)


def test_other_photos_than_imagenets_are_turned_upright(prepare):
    turned = SPLITS["train"][f"{WNIDS[1]}_0.JPEG"][0]
    ((_, content, _),) = records(prepare({"phone.tar": tar({"a.jpg": turned})}).folder, "train")
    assert Image.open(io.BytesIO(content)).size == photo(0).size[::-1]


SHARD = "imagenet1k-train-0001.tar"
ONE = tar({"a.cls": b"0", "a.jpg": A})
TWO_CLASSES = {"a": class_label("xy"), "b": class_label("xy")}
MISTAKES = {
    "are in ILSVRC2012_devkit_t12.tar.gz": without(OFFICIAL, DEVKIT),
    "lacks ILSVRC2012_img_val.tar": without(OFFICIAL, VAL),
    "img_train.tar is cut short": {**OFFICIAL, TRAIN: OFFICIAL[TRAIN][:25_000]},
    "t12.tar.gz is cut short": {**OFFICIAL, DEVKIT: OFFICIAL[DEVKIT][:-9]},
    "not the devkit's 4: see n02096294": {**OFFICIAL, TRAIN: tar({f"{w}.tar": ONE for w in WNIDS[1:]})},
    "not the 6 that the devkit labels": {**OFFICIAL, VAL: tar({"ILSVRC2012_val_00000001.JPEG": A})},
    "such as data/train-00002-of-00003.parquet": without(HUB, "data/train-00002-of-00003.parquet"),
    "such as data/train-00000-of-00003.parquet": without(HUB, "data/train-00000-of-00003.parquet"),
    "a.parquet is cut short": {"a.parquet": parquet({"image": [A]})[:-20]},
    f"such as {SHARD}": without(without(WEBDATASET, SHARD), "_info.json"),
    "such as imagenet1k-train-0002.tar": without(WEBDATASET, "imagenet1k-train-0002.tar"),
    "such as shard1.tar": {"shard0.tar": ONE, "shard2.tar": ONE},
    "1 of _info.json's 4": {**WEBDATASET, SHARD: ONE},
    "no valid header at byte 1,024": {"00.tar": ONE[:1024]},
    "but the file goes on": {"00.tar": ONE[:1024] + bytes(2**21)},
    "00.tgz is cut short": {"00.tgz": gzip.compress(ONE)[:-4]},
    "a.zip is cut short": {"a.zip": zipped(PETS)[:-30]},
    "are the same shard": {"00.tar": ONE, "00.tar.gz": gzip.compress(ONE)},
    "both Parquet files": {**HUB, "00.tar": ONE},
    "more than one set": {**HUB, "small/train-00000-of-00001.parquet": parquet({"image": [A]})},
    "could be the train or the test": {"train-test-00.tar": ONE},
    "could be the label: a, b": {"x.parquet": parquet({"image": [A], "a": [0], "b": [1]}, **TWO_CLASSES)},
    "could be the image: left, right": {"x.parquet": parquet({"left": [A], "right": [B]})},
    "no column of images": {"x.parquet": parquet({"text": ["a"]})},
    "only the path": {"x.parquet": parquet({"image": [{"bytes": A, "path": ""}, {"path": "b.jpg"}]})},
    "data set's 2 classes": {"x.parquet": parquet({"image": [A], "label": [2]}, label=class_label("xy"))},
    r"is \[1, 0, 0\]": {"x.parquet": parquet({"image": [A], "labels": [[1, 0, 0]]})},
    "list different classes": {
        **HUB,
        **without(packs.hub(SPLITS, "wxyz"), "data/train-00001-of-00003.parquet"),
    },
    "b.jpg .* has no label.*1 of the 2 train": {"00.tar": ONE, "01.tar": tar({"b.jpg": B})},
    "b in .* has a label but no image": {"00.tar": tar({"a.cls": b"0", "a.jpg": A, "b.cls": b"1"})},
    "a.json in .* cannot be read": {"00.tar": tar({"a.json": b"{", "a.jpg": A})},
    "holds no images": {"notes.zip": zipped({"notes.txt": b""})},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_is_missing_damaged_or_ambiguous_is_named(message, prepare, tmp_path):
    assert re.search(message, prepare(MISTAKES[message], status=2))
    assert not list(tmp_path.glob("out/*/*/*.array_record*"))


TABLE, TWO = b"cat/a.jpg,dog\n", tar({"a.cls": b"0", "a.jpg": A, "b.cls": b"1", "b.jpg": B})
DOUBTFUL = {
    "labels.csv in .*pets.zip": {"pets.zip": zipped({**PETS, "labels.csv": TABLE})},
    "labels.csv in .*in are not read": {"pets.zip": zipped(PETS), "labels.csv": TABLE},
    "coco.json in .*notes.zip": {"pets.zip": zipped(PETS), "notes.zip": zipped({"coco.json": b"{}"})},
    "cat/a.xml in": {"pets.zip": zipped({**PETS, "cat/a.xml": b"<name>dog</name>"})},
    "test.txt in": {"00.tar": TWO, "test.txt": b"a.jpg\n"},
    "such as more-00.tar, would not be used": {"train-00.tar": TWO, "more-00.tar": ONE},
    "masks may be no class": {"pets.zip": zipped({**PETS, "masks/c.jpg": C})},
    "c.jpg .* has no label": {"00.tar": TWO, "01.tar": tar({"c.cls": b"-1", "c.jpg": C})},
}


@pytest.mark.parametrize("message", DOUBTFUL)
def test_what_would_go_unused_is_refused_with_a_cure_that_works(message, prepare):
    said = prepare(DOUBTFUL[message], "--holdout=0", status=2)
    cure = re.search(r"(--(ignore|layout|unlabelled)=\S+)\.(\s|$)", said)[1]
    done = prepare({}, "--holdout=0", *shlex.split(cure))
    assert re.search(message, said) and (done.counts, done.num_classes) == ({"train": 2}, 2)


def test_shards_beside_image_files_are_not_passed_over(tmp_path):
    write(tmp_path, {f"{'ab'[i % 2]}/{i}.jpg": jpeg(i) for i in range(6)} | {"00.tar": TWO})
    with pytest.raises(UserError, match=r"such as 00\.tar would not be used.*layout=accept"):
        open_source(tmp_path)
    assert open_source(tmp_path, layout="accept").class_names == ("a", "b")


def test_an_imagenet_that_lacks_images_is_refused(prepare):
    files = {"train.parquet": parquet({"image": [A, B], "label": [0, 999]})}
    flags = "--name=imagenet2012", "--holdout=0"
    assert re.search("ImageNet has 1,281,167.*--layout=accept", prepare(files, *flags, status=2))
    assert prepare({}, *flags, "--layout=accept").counts == {"train": 2}


def test_copies_are_known_in_packs_and_in_what_is_prepared_from_them(prepare, tmp_path):
    files = {"train.zip": zipped({**PETS, "dog/c.jpg": C}), "test.zip": zipped({"dog/d.jpg": C})}
    assert prepare(files).counts == {"train": 2, "test": 1}
    shutil.rmtree(tmp_path / "out")
    done = prepare({}, "--copies=keep")
    assert done.counts["train"] == 3 and open_source(done.folder).splits["train"].count == 2


def test_what_an_earlier_release_began_is_finished_despite_doubts(prepare):
    done = prepare({"pets.zip": zipped({**PETS, "labels.csv": TABLE})}, "--layout=accept")
    assert "labels.csv" in prepare({}, status=2)
    plan = Path(done.folder, "prepared_from.json")
    plan.write_text(json.dumps(without(json.loads(plan.read_text()), "content")))
    assert prepare({}).counts == done.counts


def test_too_little_scratch_space_is_refused_before_any_work(prepare, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
        assert "with --scratch" in prepare(HUB, status=2)
    write(tmp_path / "disk", {"mine.txt": b""})
    prepare(HUB, f"--scratch={tmp_path}/disk")
    assert [path.name for path in (tmp_path / "disk").iterdir()] == ["mine.txt"]


@pytest.fixture
def work(monkeypatch):
    """Counts the packs that are read and the shards that are written, and is interrupted at `.stop`."""
    seen = types.SimpleNamespace(count=0, stop=None)

    def counted(function):
        def call(*arguments):
            if seen.count == seen.stop:
                raise KeyboardInterrupt
            seen.count += 1
            return function(*arguments)

        return call

    monkeypatch.setattr(index.Index, "save", counted(index.Index.save))
    monkeypatch.setattr(shard_writer, "publish", counted(shard_writer.publish))
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize("layout", ["official", "parquet"])
def test_a_run_interrupted_at_every_step_does_each_step_once(layout, prepare, work, tmp_path):
    whole = prepare(LAYOUTS[layout], "--shards=2")
    expected, steps, work.count = contents(whole.folder), work.count, 0
    shutil.rmtree(tmp_path / "out")
    for work.stop in range(1, steps):
        prepare({}, "--shards=2", status=75)
    with pytest.raises(UserError, match="rerun that `vit-jax data prepare`"):
        open_source("tfds:set", data_dir=str(tmp_path / "out"))
    work.stop = None
    for _ in range(2):  # Once it is finished, a rerun reads nothing.
        assert prepare({}, "--shards=2").counts == whole.counts
        assert work.count == steps and contents(whole.folder) == expected


def test_changed_files_are_not_mixed_with_what_is_written(prepare, work):
    prepare({"00.tar": tar({"a.cls": b"0", "a.jpg": A, "b.cls": b"1", "b.jpg": B})})
    swapped = tar({"a.cls": b"1", "a.jpg": A, "b.cls": b"0", "b.jpg": B})
    assert "other images" in prepare({"00.tar": swapped}, status=2)  # Same size.
    work.stop = work.count  # Another listing is refused without reading anything.
    assert "other images" in prepare({"01.tar": ONE}, status=2)


def test_unreadable_images_are_named_and_can_be_skipped(prepare, work):
    said = prepare({"pets.tar": tar({**PETS, "cat/cut.jpg": C[:-300]})}, status=2)
    assert re.search(r"cat/cut.jpg in \S+pets.tar cannot be read(?s:.*)--skip_unreadable", said)
    done = prepare({}, "--skip_unreadable", "--holdout=0")
    assert (done.counts, done.skipped, work.count) == ({"train": 2}, 1, 2)


def test_the_output_may_be_inside_the_source(prepare, tmp_path):
    first, again = (prepare(HUB, f"--out={tmp_path}/in/tfds") for _ in range(2))
    assert first.counts == again.counts


@pytest.mark.parametrize(
    ("files", "source", "name"),
    [
        (OFFICIAL, "", "imagenet2012"),
        ({**HUB, "teaser.jpg": A}, "", "my_files"),
        ({"pets.tar.gz": tar({**PETS, "dog/c.jpg": C}, "w:gz")}, "pets.tar.gz", "pets"),
    ],
)
def test_other_commands_print_the_prepare_command_that_works(files, source, name, tmp_path, capsys):
    source, data_dir = write(tmp_path / "my files", files) / source, str(tmp_path / "data sets")
    assert cli.main(["data", "check", str(source), f"--data_dir={data_dir}"]) == 2
    said = capsys.readouterr().err
    assert cli.main(shlex.split(re.search("`vit-jax (.*?)`", said)[1])) == 0
    assert f"use tfds:{name} " in said and open_source(f"tfds:{name}", data_dir=data_dir).labelled


def test_a_folder_of_photos_is_still_that_with_an_archive_in_it(tmp_path):
    source = open_source(write(tmp_path, {**PETS, "backup.zip": zipped(PETS)}), holdout=0)
    assert source.class_names == ("cat", "dog") and source.ignored == ("backup.zip",)
