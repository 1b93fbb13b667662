import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import distance, evaluate, open_source, photo, take_batches, write_photos
from vit_jax import data
from vit_jax.data import Augmentation, Preprocessing, images, order
from vit_jax.data.pipeline import train_input
from vit_jax.errors import UserError

RANDOM_ACCESS = ["folder", "npz", "array_record", "tfrecord"]
CROPPED = (Augmentation(crop="inception"), Augmentation(crop="pad", padding=2))
SMALL = Preprocessing(size=(16, 16))


def joined(batches, key):
    return np.concatenate([np.stack(b["views"], 1) if key == "views" else b[key] for b in batches])


def assert_same(first, second):
    for key in ("views", "label", "index"):
        np.testing.assert_array_equal(joined(first, key), joined(second, key))


@pytest.mark.parametrize("count", [1, 2, 3, 17, 64, 1000, 4097])
def test_a_permutation_visits_everything_once(count):
    assert sorted(order.permute(np.arange(count), count, keys=5)) == list(range(count))


def test_permutations_are_even_and_need_no_table():
    firsts = order.permute(np.zeros(20_000, int), 10, keys=np.arange(20_000))
    np.testing.assert_allclose(np.bincount(firsts) / 20_000, 0.1, atol=0.01)
    spread = order.permute(np.arange(4096), 3 * 10**9, keys=0) / 3e9
    assert abs(spread.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(spread[1:], spread[:-1])[0, 1]) < 0.06


@pytest.mark.parametrize("kind", RANDOM_ACCESS)
def test_the_global_batch_is_the_same_for_any_hosts_and_start(kind, locations):
    split = open_source(locations(kind)).splits["train"]
    assert split.random_access
    whole = take_batches(split, 5, CROPPED)
    halves = [take_batches(split, 2, CROPPED, start_step=3, host=host, num_hosts=2) for host in range(2)]
    assert_same(whole[3:], [batch for step in zip(*halves, strict=True) for batch in step])
    index = joined(whole, "index")
    assert sorted(index[:20]) == sorted(index[20:]) == list(range(20))
    assert list(index[:20]) != list(index[20:])
    np.testing.assert_array_equal(joined(whole, "label"), split.labels()[index])
    assert whole[0]["views"][0].dtype == np.uint8
    assert whole[0]["label"].dtype == whole[0]["index"].dtype == np.int32
    # An example is cropped anew in each epoch.
    views = joined(whole, "views")[:, 0]
    assert (views[:20][np.argsort(index[:20])] != views[20:][np.argsort(index[20:])]).any(
        (1, 2, 3)
    ).sum() > 17


def test_a_stream_resumes_exactly_and_hosts_share_it(locations):
    split = open_source(locations("stream"), shuffle_buffer=6).splits["train"]
    assert not split.random_access
    first, second = (take_batches(split, 10, CROPPED, host=host, num_hosts=2) for host in range(2))
    assert_same(second[6:], take_batches(split, 4, CROPPED, host=1, num_hosts=2, start_step=6))
    epochs = np.hstack([joined(batches, "index").reshape(4, 10) for batches in (first, second)])
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 4
    np.testing.assert_array_equal(joined(second, "label"), split.labels()[joined(second, "index")])


@pytest.mark.parametrize("kind", ["stream", "array_record"])
def test_a_selection_reads_only_the_files_that_hold_it(kind, locations, tmp_path):
    copy = shutil.copytree(locations(kind), tmp_path / "copy")
    whole = open_source(copy).splits["train"]
    labels = whole.labels()
    next(copy.glob("*/*train*-00002-of-*")).unlink()
    split = open_source(copy).splits["train"]
    chosen = [9, 0, 4, 8, 5]
    (batch,) = take_batches(split.select(chosen), 1, batch_size=5)
    np.testing.assert_array_equal(batch["label"], labels[chosen][batch["index"]])
    assert sorted(batch["index"]) == list(range(5))
    assert len(evaluate(split, SMALL, batch_size=20, host=0, num_hosts=2)["index"]) == 10
    with pytest.raises(UserError, match="00002-of-00003"):
        evaluate(split, SMALL, batch_size=20, host=1, num_hosts=2)


@pytest.mark.parametrize("kind", ["npz", "stream"])
def test_repeats_are_differently_augmented_copies(kind, locations):
    split = open_source(locations(kind)).splits["train"]
    batches = take_batches(split, 5, [Augmentation(crop="inception", repeats=3)], batch_size=12)
    for batch in batches:
        assert list(batch["index"]) == list(batch["index"][:4]) * 3
        assert len({view.tobytes() for view in batch["views"][0]}) > 9
    assert sorted(np.concatenate([batch["index"][:4] for batch in batches])) == list(range(20))


def test_the_seed_changes_order_and_shifts_match_with_and_without_tensorflow(locations):
    split = open_source(locations("npz")).splits["train"]
    shift = Augmentation(crop="pad", padding=2)
    gathered = take_batches(split, 5, [shift])
    assert list(gathered[0]["index"]) != list(take_batches(split, 1, [shift], seed=1)[0]["index"])
    decoded = take_batches(split, 5, [shift, Augmentation(crop="inception")])
    np.testing.assert_array_equal(joined(gathered, "views")[:, 0], joined(decoded, "views")[:, 0])
    offsets = set()
    for index, (view,) in zip(joined(gathered, "index"), joined(gathered, "views"), strict=True):
        padded = np.pad(photo(index, 16, 16), ((2, 2), (2, 2), (0, 0)))
        (offset,) = [(y, x) for y, x in np.ndindex(5, 5) if (padded[y : y + 16, x : x + 16] == view).all()]
        offsets.add(offset)
    assert {y for y, _ in offsets} == {x for _, x in offsets} == set(range(5))


@pytest.mark.parametrize("kind", [*RANDOM_ACCESS, "stream"])
@pytest.mark.parametrize(("batch_size", "num_hosts"), [(3, 1), (6, 2), (16, 2)])
def test_evaluation_scores_every_example_once(kind, batch_size, num_hosts, locations):
    split = open_source(locations(kind)).splits["test"]
    hosts = [
        list(data.eval_batches(split, SMALL, batch_size=batch_size, host=host, num_hosts=num_hosts))
        for host in range(num_hosts)
    ]
    batches = [batch for step in zip(*hosts, strict=True) for batch in step]
    assert {batch["image"].shape for batch in batches} == {(batch_size // num_hosts, 16, 16, 3)}
    mask, index = joined(batches, "mask"), joined(batches, "index")
    assert len(mask) == -(-7 // batch_size) * batch_size
    assert sorted(index[mask]) == list(range(7))
    expected = {seed: images.prepare(photo(seed), SMALL) for seed in range(20, 27)}
    seeds = [
        min(expected, key=lambda s: distance(expected[s], x).mean()) for x in joined(batches, "image")[mask]
    ]
    assert sorted(seeds) == list(expected)
    assert list(joined(batches, "label")[mask]) == [seed % 3 for seed in seeds]


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(size=(16, 20)),
        Preprocessing(size=(64, 64), interpolation="bicubic", channels=1),
        Preprocessing(size=(14, 14), resize="short_side", crop_fraction=0.875, interpolation="bicubic"),
        Preprocessing(size=(10, 12), resize="short_side", interpolation="area"),
        Preprocessing(size=(13, 13), resize="short_side", crop_fraction=13 / 16, crop_rounding="down"),
    ],
)
def test_training_without_a_crop_sees_what_evaluation_and_prediction_see(preprocessing, locations):
    split = open_source(locations("folder")).splits["test"]
    evaluated = evaluate(split, preprocessing)["image"]
    np.testing.assert_array_equal(
        evaluated, [images.prepare(split.name_of(i), preprocessing) for i in range(7)]
    )
    (batch,) = take_batches(split, 1, preprocessing=preprocessing)
    assert distance(batch["views"][0], evaluated[batch["index"]]).mean() < 0.5


@pytest.mark.parametrize(
    ("view", "side", "tolerance"),
    [
        (Augmentation(crop="inception", min_area=0.5), 100, 0.5),
        (Augmentation(crop="inception", min_area=0.5, interpolation="bicubic"), 100, 0.7),
        (Augmentation(crop="inception", min_area=0.5), 16, 0.5),  # Antialiased.
        (Augmentation(crop="inception", min_area=0.5, fast_decode=True), 16, 8),
    ],
)
def test_a_crop_made_while_decoding_is_pillows(view, side, tolerance, tmp_path):
    from vit_jax.data.augment import crops

    (tmp_path / "a").mkdir()
    photo(0, 96, 80).save(tmp_path / "a/0.jpg", quality=95)
    (batch,) = take_batches(open_source(tmp_path, holdout=0).splits["train"], 1, [view], size=(side, side))
    for pixels, (seed,) in zip(
        batch["views"][0], order.view_seeds(range(8), 0, views=1, seed=0), strict=True
    ):
        (top, left, _), (height, width, _) = map(
            np.array, crops.inception_box([80, 96, 3], (0.5, 1.0), (1, 1), seed)
        )
        assert height * width >= 0.5 * 96 * 80
        crop = Image.open(tmp_path / "a/0.jpg").crop((left, top, left + width, top + height))
        expected = crop.resize((side, side), Image.Resampling[view.interpolation.upper()])
        assert distance(pixels, expected).mean() < tolerance


def test_resize_crop_takes_windows_of_the_squashed_image(locations):
    split = open_source(locations("folder")).splits["test"].select([0])
    (batch,) = take_batches(split, 1, [Augmentation(crop="resize_crop", crop_fraction=0.8)], size=(48, 48))
    larger = np.asarray(Image.open(split.name_of(0)).resize((60, 60), Image.Resampling.BILINEAR))
    windows = {(y, x): larger[y : y + 48, x : x + 48] for y, x in np.ndindex(13, 13)}
    best = [min((distance(w, view).mean(), at) for at, w in windows.items()) for view in batch["views"][0]]
    assert max(error for error, _ in best) < 0.5
    assert len({at for _, at in best}) > 5


def test_a_file_that_goes_bad_during_training_is_named(tmp_path):
    split = open_source(write_photos(tmp_path, ["a/0.jpg", "a/1.jpg"]), holdout=0).splits["train"]
    (tmp_path / "a/1.jpg").write_bytes(b"")
    with pytest.raises(UserError, match=r"a/1\.jpg is empty"):
        take_batches(split, 1)


def test_a_batch_that_hosts_cannot_share_is_refused():
    with pytest.raises(UserError, match="Use 9"):
        take_batches(open_source("synthetic").splits["train"], 1, num_hosts=3)


@pytest.mark.slow
def test_tensorflow_comes_late_and_silently_and_lets_the_program_end(stored):
    program = f"""
import sys
from vit_jax import data
def first(source):
    split = data.open_source(data.SourceSpec(source=source), image_size=(16, 16)).splits["train"]
    size = data.Preprocessing(size=(16, 16))
    next(data.eval_batches(split, size, batch_size=4))
    batches = data.train_batches(split, [data.Augmentation(crop="pad")], size, batch_size=4, seed=0)
    next(batches)
    return batches
first("synthetic"), first({str(stored / "arrays.npz")!r})
assert "tensorflow" not in sys.modules
left_open = first({str(stored / "as_tfrecord")!r}), first({str(stored / "folder")!r})
assert [device.device_type for device in sys.modules["tensorflow"].config.get_visible_devices()] == ["CPU"]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_pipeline_has_no_tuner_whose_sleep_would_delay_closing(locations):
    split = open_source(locations("folder")).splits["train"]
    feed = train_input._Feed(split, [data.Augmentation()], SMALL, 4, 0, range(4), in_blocks=False)
    assert feed._dataset(0).options().autotune.enabled is False
