"""VTAB's table against TFDS's own builders, and the protocol on data sets with those builders' features."""

import json

import numpy as np
import pytest

import vit_jax
from tests.data.samples import write_tfds
from tests.evaluation.support import refusal, run_eval
from vit_jax import data
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.sources.tfds.schema import Schema
from vit_jax.data.sources.tfds.vtab import DERIVED_LABELS, GROUPS, TASKS
from vit_jax.studies import vtab

# The major versions that VTAB names. docs/evaluation.md lists the builders that have moved on.
VTAB_VERSIONS = {"sun397": "4.", "dmlab": "2.0.1", "kitti": "3.1.0"}
VTAB_VERSIONS |= dict.fromkeys(
    ("oxford_flowers102", "patch_camelyon", "eurosat", "dsprites", "smallnorb"), "2."
)


def real_builder(name, data_dir):
    """From its code alone: the check for published metadata would go to a bucket."""
    tfds = tensorflow_datasets()
    dataset, _, config = name.partition("/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda self: None)
        return tfds.builder_cls(dataset)(data_dir=str(data_dir), **({"config": config} if config else {}))


def data_spec(task, **changes):
    config = vit_jax.load_config(
        f"vtab:task={task}", {f"data.{key}": value for key, value in changes.items()}
    )
    return data.SourceSpec(**config.data.to_dict())


def test_the_groups_have_7_4_and_8_tasks_and_the_score_is_the_mean_of_tasks():
    accuracy = dict(zip(GROUPS, (0.9, 0.6, 0.3), strict=True))
    result = vtab.summarise(
        [
            {"name": name, "group": t.group, "accuracy": accuracy[t.group], "count": 1}
            for name, t in TASKS.items()
        ]
    )
    assert result["groups"] == pytest.approx(accuracy) and result["complete"]
    assert result["mean"] == pytest.approx((7 * 0.9 + 4 * 0.6 + 8 * 0.3) / 19)


@pytest.mark.parametrize("name", TASKS)
def test_a_task_trains_on_1000_examples_that_it_is_not_tested_on(name):
    splits = tensorflow_datasets().core.splits
    names = ("train", "validation", "test")
    infos = splits.SplitDict([splits.SplitInfo(split, [737_280], 0) for split in names])

    def spans(text):
        instruction = splits.AbstractSplit.from_spec(text)
        return [(p.splitname, p.from_ or 0, p.to or 737_280) for p in instruction.to_absolute(infos)]

    spec = data_spec(name)
    train, ((tested, start, stop),) = spans(spec.train_split), spans(spec.test_split)
    assert [last - first for _, first, last in train] == [800, 200]
    assert all(split != tested or last <= start or first >= stop for split, first, last in train)


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("clevr_count", [[0] * 3], 0),
        ("clevr_count", [[0] * 10], 7),
        *(
            ("clevr_distance", [[[1, 1, 50], [99, 99, depth]]], band)
            for depth, band in ((7.9, 0), (8, 0), (8.1, 1), (9, 2), (9.2, 3), (10, 4), (10.1, 5))
        ),
        *(
            ("kitti_distance", [[3, 2], [[0, 0, 1], [0, 0, depth]]], band)  # A pedestrian is nearer.
            for depth, band in ((-1, 0), (8, 0), (8.5, 1), (20, 1), (21, 2))
        ),
        ("kitti_distance", [[5], [[0, 0, 4]]], 3),
        *(("dsprites_location", [value], band) for value, band in ((0, 0), (1, 0), (2, 1), (31, 15))),
        *(("dsprites_orientation", [value], band) for value, band in ((2, 0), (3, 1), (5, 2), (39, 15))),
    ],
)
def test_derived_labels(name, features, expected):
    rule = DERIVED_LABELS[name]
    assert rule.label(dict(zip(rule.features, map(np.array, features), strict=True))) == expected


@pytest.mark.slow
def test_every_task_fits_its_real_builder(tmp_path):
    moved_on = set()
    for name, task in TASKS.items():
        builder = real_builder(task.dataset, tmp_path)
        schema = Schema(builder.info, data_spec(name), need_labels=True)
        assert len(schema.class_names) == task.num_classes and not schema.multi_label, name
        if not str(builder.version).startswith(VTAB_VERSIONS.get(builder.name, "3.")):
            moved_on.add(f"{builder.name}:{builder.version}")
    assert moved_on == {"kitti:3.3.0", "oxford_iiit_pet:4.0.0"}


def write_like(name, data_dir, splits):
    features = dict(real_builder(name, data_dir).info.features.items())
    write_tfds(data_dir, name, features, splits, shards=1)


def kitti_scene(*depths):
    box = tensorflow_datasets().features.BBox(0.0, 0.0, 1.0, 1.0)
    fixed = dict(type=0, truncated=0, occluded=0, alpha=0, bbox=box, dimensions=[1, 1, 1], rotation_y=0)
    objects = [fixed | {"location": [0, 0, depth]} for depth in depths]
    return {"image": np.zeros((8, 8, 3), np.uint8), "image/file_name": "", "objects": objects}


def clevr_scene(*depths):
    fixed = {"color": 0, "material": 0, "shape": 0, "size": 0, "rotation": 0, "3d_coords": [0, 0, 0]}
    objects = [fixed | {"pixel_coords": [0, 0, depth]} for depth in depths]
    return {
        "image": np.zeros((8, 8, 3), np.uint8),
        "file_name": "",
        "objects": objects,
        "question_answer": [],
    }


@pytest.mark.slow
def test_derived_labels_are_read_from_real_records(tmp_path):
    def opened(task, **splits):
        spec = data_spec(task, data_dir=str(tmp_path), **splits)
        return data.open_source(spec, learns=False, checked=False).splits

    write_like("kitti", tmp_path, {"train": [kitti_scene(9)], "test": [kitti_scene(30, 5), kitti_scene()]})
    assert sorted(opened("kitti_distance", train_split="train")["test"].labels()) == [0, 3]

    scenes = [clevr_scene(12, 8.7, 11), clevr_scene(*[10.5] * 10)]
    write_like("clevr", tmp_path, {"train": scenes, "validation": scenes, "test": [clevr_scene()]})
    for task, labels in (("clevr_count", [0, 7]), ("clevr_distance", [2, 5])):
        splits = opened(task, train_split="train")
        assert list(splits) == ["train", "test"] and sorted(splits["test"].labels()) == labels

    factors = dict(shape=0, scale=0, orientation=39, x_position=5, y_position=30)
    sprite = {f"{kind}_{key}": value for key, value in factors.items() for kind in ("label", "value")}
    write_like("dsprites", tmp_path, {"train": [sprite | {"image": np.ones((64, 64, 1), np.uint8)}]})
    for task, label in (("dsprites_location", 2), ("dsprites_orientation", 15)):
        split = opened(task, train_split="train", test_split="train")["test"]
        (batch,) = data.eval_batches(split, data.Preprocessing((8, 8)), batch_size=1)
        assert batch["label"].tolist() == [label] and (batch["image"] == np.full(3, 255)).all()


@pytest.mark.slow
def test_the_protocol_resumes_task_by_task(exported, tmp_path, capsys):
    counts = {"train": 810, "validation": 205, "test": 9}
    pixels = np.zeros((8, 8, 3), np.uint8)
    examples = {split: [{"image": pixels, "file_name": "", "label": 3}] * n for split, n in counts.items()}
    scenes = {split: [kitti_scene(9)] * n for split, n in counts.items()}
    examples["train"][:20] = [examples["train"][0] | {"label": 4}] * 20  # One class alone is refused.
    scenes["train"][:20] = [kitti_scene(30)] * 20
    write_like("dtd", tmp_path / "tfds", examples)
    write_like("kitti", tmp_path / "tfds", scenes)
    settings = {"image_size": 8, "batch_size": 8, "total_steps": 3}
    flags = ["--protocol=vtab", "--workdir=vtab", *(f"--config.{k}={v}" for k, v in settings.items())]

    message = refusal(capsys, "eval", f"--weights={exported}", "--data=tfds", *flags)
    assert "17 VTAB task(s)" in message and "--tasks=dtd,kitti_distance" in message
    first = run_eval(capsys, exported, "tfds", *flags, "--tasks=dtd")
    assert first["tasks"] == [{"name": "dtd", "group": "natural", "accuracy": 1.0, "count": 9}]
    summary = tmp_path / "vtab/dtd/summary.json"
    assert json.loads(summary.read_text())["train_examples"] == 1000
    written = summary.stat().st_mtime_ns

    both = run_eval(capsys, exported, "tfds", *flags, "--tasks=kitti_distance")
    assert both["groups"] == {"natural": 1.0, "structured": 1.0} and not both["complete"]
    assert run_eval(capsys, exported, "tfds", *flags, "--tasks=dtd,kitti_distance") == both
    assert summary.stat().st_mtime_ns == written
    assert json.loads((tmp_path / "vtab/vtab.json").read_text())["tasks"] == both["tasks"]
