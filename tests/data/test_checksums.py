"""Copies are known in arrays, in data from Python and in prepared data, as they are among files."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import encoded, open_source, photo, write_photos
from vit_jax import UserError, data
from vit_jax.data import scan
from vit_jax.data.sources import indexed
from vit_jax.data.sources.tfds import checksums
from vit_jax.data.tools import prepare

PIXELS, LABELS = np.stack([photo(seed) for seed in range(8)]), np.arange(8) // 4
FILES = [f"{label}/{seed}.png" for seed, label in enumerate(LABELS)]


def from_python(items):
    return data.open_source(data.SourceSpec(holdout=0), data={"train": items})


def test_an_image_has_one_checksum_in_every_source(tmp_path):
    root = write_photos(tmp_path / "photos", FILES)
    np.savez(tmp_path / "set.npz", x=PIXELS.transpose(0, 3, 1, 2), y=LABELS)
    forms = [
        *PIXELS[:2],
        root / FILES[2],
        str(root / FILES[3]),
        photo(4),
        encoded(photo(5), "BMP"),
        *PIXELS[6:],
    ]
    sources = [open_source(tmp_path / "set.npz", holdout=0), from_python([*zip(forms, LABELS, strict=True)])]
    assert {source.content for source in sources} == {open_source(root, holdout=0).content}
    assert open_source("synthetic").content is None


def test_an_array_on_disk_is_read_once_until_it_changes(tmp_path, monkeypatch):
    pixels = np.random.RandomState(0).randint(0, 256, (70, 512, 512), np.uint8)
    np.savez(path := tmp_path / "set.npz", x=pixels)
    first = open_source(path, need_labels=False).content
    with monkeypatch.context() as patch:
        patch.delattr(scan, "checksum_of")
        assert open_source(path, need_labels=False).content == first
    pixels[40, 3, 3] += 1
    np.savez(path, x=pixels)
    assert open_source(path, need_labels=False).content != first


def test_every_image_from_python_counts_up_to_the_limit(tmp_path, monkeypatch):
    items = [(np.full((2, 2), index, np.uint8), index % 2) for index in range(200)]
    changed = [[*items[:at], (items[at][0][:1], at % 2), *items[at + 1 :]] for at in range(0, 200, 20)]
    assert len({from_python(each).content for each in (items, *changed)}) == 11
    monkeypatch.setattr(indexed, "MOST_BYTES", 1000)
    assert from_python(items).content is None
    paths = [(write_photos(tmp_path, FILES) / name, label) for name, label in zip(FILES, LABELS, strict=True)]
    first = from_python(paths).content
    monkeypatch.delattr(scan, "examine")
    assert first and from_python(paths).content == first


def test_groups_come_from_an_array(tmp_path):
    np.savez(
        path := tmp_path / "set.npz", x_train=PIXELS, y_train=LABELS, Patient_train=[*"aabbc", "", "", "a"]
    )
    kin = open_source(path, holdout=0, group_key="patient").splits["train"].kin()
    assert kin.tolist() == [0, 0, 1, 1, 2, 3, 4, 0]
    with pytest.raises(UserError, match=r"data\.group_key=patient, or set data\.group_key=none"):
        open_source(path)
    assert open_source(path, group_key="none").held_out
    with pytest.raises(UserError, match="needs an array lesion_train"):
        open_source(path, group_key="lesion")


class Patients(data.Reader):
    @dataclasses.dataclass(frozen=True)
    class Config:
        group_key: str | None = "patient"

    def splits(self):
        return {"train": [{"image": x, "label": i % 2, "patient": i // 3} for i, x in enumerate(PIXELS)]}


def test_groups_come_from_a_key_of_each_item(monkeypatch):
    monkeypatch.setattr("__main__.Patients", Patients, raising=False)
    kin = open_source("__main__:Patients", holdout=0).splits["train"].kin()
    assert kin.tolist() == [0, 0, 0, 1, 1, 1, 2, 2]
    with pytest.raises(UserError, match=r"train\[0\] is not a dict with the key 'lesion'"):
        open_source("__main__:Patients", group_key="lesion")


@pytest.mark.parametrize("kind", ["array_record", "stream"])
def test_a_record_has_one_checksum_through_any_slice(kind, locations, monkeypatch):
    whole = open_source(locations(kind)).splits
    train, test = whole["train"].checksums(), whole["test"].checksums()
    assert len({*train, *test}) == 27
    cut = open_source(locations(kind), train_split="train[3:15]+test[2:]", test_split="test[:2]").splits
    assert cut["train"].checksums().tolist() == [*train[3:15], *test[2:]]
    monkeypatch.setattr(checksums, "MOST_RECORDS", 26)
    assert open_source(locations(kind)).content is None


def test_prepared_data_knows_the_original_files(tmp_path):
    root = write_photos(tmp_path / "photos", FILES)
    done = prepare.prepare(open_source(root, holdout=0), tmp_path / "out", shards=3)
    split = open_source(done.folder, train_split="train[2:]", holdout=0).splits["train"]
    stored = [scan.examine(example.content).checksum for example in split.examples()]
    assert split.checksums().tolist() == stored
    (Path(done.folder) / checksums.FILE).write_bytes(b"PK")
    with pytest.raises(UserError, match="damaged"):
        open_source(done.folder).splits["train"].checksums()


def test_prepare_notices_rewritten_images_of_the_same_size(tmp_path):
    names = [name.replace("png", "bmp") for name in FILES]
    spec = data.SourceSpec(str(root := write_photos(tmp_path / "photos", names)))
    folder = Path(prepare.prepare_spec(spec, tmp_path / "out").folder)
    Image.fromarray(255 - PIXELS[0]).save(root / names[0])
    with pytest.raises(UserError, match="other images"):
        prepare.prepare_spec(spec, tmp_path / "out")

    # The first release's plan cannot tell, so its shards must not be given these images' checksums.
    plan = json.loads((folder / prepare.PLAN).read_text())
    del plan["content"]
    (folder / prepare.PLAN).write_text(json.dumps(plan))
    (folder / checksums.FILE).unlink()
    prepare.prepare_spec(spec, tmp_path / "out")
    assert json.loads((folder / prepare.PLAN).read_text()) == plan and not (folder / checksums.FILE).exists()


def test_prepare_keeps_groups_on_one_side(tmp_path):
    arrays = {"x_train": PIXELS[:6], "y_train": np.arange(6) % 2, "patient_train": [*"aabbcc"]}
    np.savez(path := tmp_path / "set.npz", **arrays)
    with pytest.raises(UserError, match="group_key=patient"):
        prepare.prepare_spec(data.SourceSpec(str(path)), tmp_path / "out")
    np.savez(path, **arrays, x_test=PIXELS[6:], y_test=[0, 1], patient_test=[*"cd"])
    done = prepare.prepare_spec(data.SourceSpec(str(path), group_key="patient"), tmp_path / "out")
    assert done.counts == {"train": 4, "test": 2}
