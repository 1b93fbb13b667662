"""TFDS metadata that was written for someone's own TFRecord files does not say how they are ordered."""

import re
import shlex

import numpy as np
import pytest

from tests.data.samples import open_source
from vit_jax import UserError, cli
from vit_jax.data import order
from vit_jax.data.libraries import tensorflow, tensorflow_datasets
from vit_jax.data.sources.tfds import records


def foreign(folder, labels, shards):
    tfds = tensorflow_datasets()
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(shape=(2, 2, 1)), "label": tfds.features.ClassLabel(num_classes=4)}
    )
    encoded = [
        features.serialize_example({"image": np.eye(2, dtype="u1")[..., None], "label": n}) for n in range(4)
    ]
    folder.mkdir(parents=True)
    parts = np.array_split(labels, shards)
    for shard, part in enumerate(parts):
        with tensorflow().io.TFRecordWriter(f"{folder}/own-train.tfrecord-{shard:05}-of-{shards:05}") as file:
            for label in part:
                file.write(encoded[label])
    split = tfds.core.SplitInfo("train", [len(part) for part in parts], num_bytes=0)
    tfds.folder_dataset.write_metadata(data_dir=str(folder), features=features, split_infos=[split])
    return folder


@pytest.mark.parametrize(("shards", "streamed"), [(1, False), (1, True), (4, True)])
def test_a_holdout_from_sorted_records_has_every_class(shards, streamed, tmp_path, monkeypatch):
    if streamed:
        monkeypatch.setattr(records, "IN_MEMORY_BYTES", 0)
    folder = foreign(tmp_path / "own/1.0.0", np.repeat(range(4), 300), shards)
    held = np.bincount(open_source(folder).splits["validation"].labels(), minlength=4)
    assert held.sum() == 120 and held.min() >= 15
    assert np.bincount(open_source(folder, fraction=0.2).splits["train"].labels(), minlength=4).min() > 30
    slices = dict(train_split="train[:75%]", validation_split="train[75%:]")
    for keys in (slices, *[{"shuffle_buffer": 100}] * streamed):
        with pytest.raises(UserError, match="takes whole classes") as refusal:
            open_source(folder, **keys)
        assert open_source(folder, layout="accept", **keys).labelled
    command = re.search("`vit-jax (.*?)`", str(refusal.value))[1].replace("=DIR", f"={tmp_path}/out")
    assert cli.main([*shlex.split(command), "--name=mixed"]) == 0
    assert len(set(open_source(tmp_path / "out", **slices).splits["validation"].labels())) == 4


def test_shuffled_records_still_give_up_their_end(tmp_path):
    folder = foreign(tmp_path / "own/1.0.0", np.random.RandomState(0).randint(0, 4, 400), 2)
    source = open_source(folder)
    assert source.splits["validation"].ids == range(360, 400)


def test_chance_is_not_taken_for_order():
    random = np.random.RandomState(0)
    for count, shares in [(20, [0.5] * 2), (256, [0.97, 0.03]), (256, [0.001] * 1000), (64, [0.1] * 10)]:
        samples = [random.choice(len(shares), count, p=shares) for _ in range(50)]
        assert not any(map(order.is_grouped, samples))
    assert order.is_grouped(np.arange(256) // 2) and order.is_grouped(np.arange(20) // 10)
    assert order.is_grouped(np.arange(256) // 32 * 10 + random.randint(0, 5, 256))  # Mixed within shards.
