"""No image is on both sides of a split: not as a copy, and not through its group."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.data.samples import cures, encoded, open_source, photo, write_photos
from tests.data.test_tables import ANIMALS, lines, pictures, write
from vit_jax import cli
from vit_jax.data import SourceSpec, scan, sources
from vit_jax.errors import UserError


def keys(source):
    return {role: {split.key_of(i) for i in range(split.count)} for role, split in source.splits.items()}


def test_copies_are_held_out_together(tmp_path):
    write_photos(tmp_path, paths := [f"{ANIMALS[i % 3]}/{i}.png" for i in range(90)])
    for path in paths:
        Image.open(tmp_path / path).save(tmp_path / path.replace(".png", " (1).bmp"))
    train, held = ({key[:-4].removesuffix(" (1)") for key in x} for x in keys(open_source(tmp_path)).values())
    assert held and not train & held and len(train | held) == 90
    assert not open_source(tmp_path).left_out


def test_copies_of_held_out_images_are_left_out_and_counted(tmp_path, capsys):
    write(
        tmp_path, {path: None for x in ("train", "val", "test") for path in pictures(x + "/{animal}/{i}.jpg")}
    )
    content = (tmp_path / "test/cat/0.jpg").read_bytes()
    (tmp_path / "train/cat/noted.jpg").write_bytes(content[:2] + b"\xff\xfe\x00\x06note" + content[2:])
    shutil.copy(tmp_path / "test/dog/1.jpg", tmp_path / "val/dog/again.jpg")
    shutil.copy(tmp_path / "train/owl/2.jpg", tmp_path / "train/cat/2.jpg")
    assert [split.count for split in open_source(tmp_path).splits.values()] == [13, 12, 12]
    assert [split.count for split in open_source(tmp_path, copies="keep").splits.values()] == [14, 13, 12]
    assert cli.main(["data", "check", str(tmp_path), "--json", "--strict"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert (report["left_out"], len(report["duplicates"]), report["under_two_labels"]) == (2, 3, 1)
    assert "1 train images, such as train/cat/noted.jpg, are left out" in " ".join(report["understood"])


def test_a_split_that_is_a_copy_of_the_test_split(tmp_path):
    write(tmp_path, pictures("train/{animal}/{i}.jpg") | pictures("test/{animal}/{i}.jpg"))
    shutil.copytree(tmp_path / "test", tmp_path / "val")
    source = open_source(tmp_path, need_validation=True)
    assert source.held_out and all(key.startswith("train/") for key in keys(source)["validation"])
    shutil.copytree(tmp_path / "train", tmp_path / "test", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"Every training image .* is a copy") as refusal:
        open_source(tmp_path, learns=True)
    assert open_source(tmp_path, learns=True, **cures(refusal.value)[0]).splits["train"].count == 12


def lesions(root, title, split=lambda i: ""):
    table = lines(
        f"path,label,label_id,{title},set",
        lambda i: f"{i}.jpg,{i // 3 % 2},{i // 3 % 2},L{i // 3},{split(i)}",
        120,
    )
    return write(root, pictures("{i}.jpg", 120) | {"t.csv": table}) / "t.csv"


def parted(source):
    train, held = ({int(key[:-4]) // 3 for key in each} for each in keys(source).values())
    return len(train & held)


@pytest.mark.parametrize("title", ["lesion_id", "Patient ID", "PatientID", "subject"])
def test_an_id_that_repeats_has_to_be_named(title, tmp_path):
    with pytest.raises(UserError, match=f"the same '{title}', and") as refusal:
        open_source(path := lesions(tmp_path, title))
    grouped, ungrouped = (open_source(path, **each) for each in cures(refusal.value))
    assert parted(grouped) == 0 < parted(ungrouped) and not grouped.left_out
    assert len(set(grouped.splits["train"].kin())) * 3 == grouped.splits["train"].count


def test_a_named_group_is_kept_out_of_training_if_it_is_in_a_given_split(tmp_path):
    path = lesions(tmp_path, "lesion_id", lambda i: "test" if i > 100 else "train")
    assert parted(open_source(path)) == 1
    grouped = open_source(path, group_key="lesion_id")
    assert parted(grouped) == 0 and grouped.splits["train"].count == 99
    with pytest.raises(UserError, match="Did you mean 'lesion_id'"):
        open_source(path, group_key="lesion")


def test_a_folder_can_be_the_group_and_no_class_is_left_untrained(tmp_path):
    write(tmp_path, {f"{ANIMALS[n % 2]}/visit{n}/{i}.jpg": None for n in range(20) for i in range(3)})
    source = open_source(write(tmp_path, pictures("owl/one/{i}.jpg", 3)), group_key="folder", holdout=0.5)
    train, held = ({os.path.dirname(key) for key in each} for each in keys(source).values())
    assert held and not train & held and "owl/one" in train


def test_a_run_that_has_begun_keeps_its_examples(tmp_path, caplog):
    """As the first release read them: with copies, despite doubts, and only files with an extension."""
    write(
        tmp_path,
        {path: None for x in ("seg_train", "seg_test") for path in pictures(x + "/{animal}/{i}.jpg")},
    )
    shutil.copy(tmp_path / "seg_test/cat/0.jpg", tmp_path / "seg_train/cat/copy.jpg")
    begun = open_source(tmp_path, copies="keep")
    write(tmp_path, {"seg_train/cat/bare": None, "folds.mat": "MATLAB"})
    with pytest.raises(UserError, match=r"folds\.mat"):
        open_source(tmp_path)
    assert keys(sources.reopen_source(SourceSpec(str(tmp_path)), begun.fingerprint)) == keys(begun)
    assert "a new run would not" in caplog.text
    idle = SourceSpec(str(tmp_path), label_key="kind")
    assert keys(sources.reopen_source(idle, begun.fingerprint)) == keys(begun)


def test_a_rewritten_image_of_the_same_size_and_date_stops_a_resume(tmp_path, one_device):
    write_photos(tmp_path / "set", [f"{ANIMALS[i % 2]}/{i}.bmp" for i in range(12)])
    small = {"total_steps": 1, "model.depth": 1, "batch_size": 8, "data.source": str(tmp_path / "set")}
    vit_jax.train(vit_jax.load_config("quickstart", small), tmp_path / "run")
    before = (path := tmp_path / "set/cat/0.bmp").stat()
    path.write_bytes(encoded(Image.fromarray(np.flipud(photo(0))), "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="other pixels"):
        vit_jax.train(vit_jax.load_config("quickstart", small), tmp_path / "run")
    vit_jax.train(
        vit_jax.load_config("quickstart", small | {"allow_changes": True, "total_steps": 2}), tmp_path / "run"
    )


def test_one_picture_has_one_checksum_in_any_form(tmp_path):
    photo(0).convert("L").save(tmp_path / "a.jpg")
    grey = np.asarray(Image.open(tmp_path / "a.jpg"))
    forms = [grey, np.dstack([grey] * 3), grey.astype(np.int64), grey / 255, grey.astype(np.float32)]
    assert set(map(scan.checksum_of, forms)) == {scan.examine(str(tmp_path / "a.jpg")).checksum}
    assert len({scan.checksum_of(each) for each in (grey, grey.T, grey / 256, grey * 16.0)}) == 4


def test_a_large_jpeg_keeps_its_checksum_when_its_notes_change():
    first, second = (encoded(photo(seed, 40, 30).resize((2000, 1500))) for seed in (0, 1))
    noted = first[:2] + b"\xff\xfe\x00\x06note" + first[2:]
    assert scan.examine(first).checksum == scan.examine(noted).checksum != scan.examine(second).checksum


def test_copies_are_found_among_many_items_whose_labels_are_not_read():
    class Repeating:
        classes = ("a", "b")

        def __len__(self):
            return 1500

        def __getitem__(self, index):
            return np.random.RandomState(index // 2).randint(0, 256, (4, 4), np.uint8), index // 2 % 2

    train, held = vit_jax.data.open_source(SourceSpec(), data={"train": Repeating()}).splits.values()
    assert held.count == 150 and not np.isin(held.checksums(), train.checksums()).any()
