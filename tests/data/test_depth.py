"""Pixels of more than 8 bits reach the model on one scale for the whole data set."""

import dataclasses
import io
import json
import re
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import distance, encoded, evaluate, open_source, take_batches, write_tfds
from tests.data.test_folders import png
from vit_jax import cli
from vit_jax.data import Preprocessing, SourceSpec, depth, images
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.tools import prepare
from vit_jax.errors import UserError
from vit_jax.models import model_spec

NATIVE = Preprocessing(size=(8, 8))
RAMP = np.linspace(0, 1, 64).reshape(8, 8)
SHARES = [RAMP, RAMP.T * 0.5, 0.25 + RAMP[::-1] * 0.25]  # Only the first is ever white.


def tiff(values, order="<"):
    """Uncompressed, with any bands. Pillow writes only one deep band."""
    height, width, bands = values.shape
    body, start = values.astype(values.dtype.newbyteorder(order)).tobytes(), 8 + 4 * bands
    kinds = [8 * values.itemsize] * bands + [3 if values.dtype.kind == "f" else 1] * bands
    longs = {256: width, 257: height, 259: 1, 262: 2 if bands == 3 else 1, 273: start, 277: bands}
    tags = {tag: (4, 1, value) for tag, value in {**longs, 278: height, 279: len(body)}.items()}
    tags |= {258: (3, bands, 8), 339: (3, bands, 8 + 2 * bands)}
    directory = b"".join(struct.pack(order + "HHII", tag, *tags[tag]) for tag in sorted(tags))
    head = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "I", start + len(body))
    head += struct.pack(f"{order}{2 * bands}H", *kinds)
    return head + body + struct.pack(order + "H", len(tags)) + directory + bytes(4)


def colour(values):
    return np.dstack([values] * 3).round().astype(np.uint16)


def grey(dtype, format):
    return lambda values: encoded(Image.fromarray(values.astype(dtype)), format)


KINDS = {
    "12-bit PNG": (0, 4095, grey(np.uint16, "PNG")),
    "10-bit TIFF": (0, 1023, grey(np.uint16, "TIFF")),
    "12-bit colour PNG": (0, 4095, lambda values: png(colour(values).astype(">u2"), 16, 2)),
    "10-bit colour TIFF": (0, 1023, lambda values: tiff(colour(values))),
    "big-endian colour TIFF": (0, 4095, lambda values: tiff(colour(values), ">")),
    "signed TIFF": (-1000, 3000, grey(np.int32, "TIFF")),
    "reflectance": (0, 1.2, grey(np.float32, "TIFF")),
    "decibels": (-25, -5, grey(np.float32, "TIFF")),
}


def write(root, kind):
    black, white, save = KINDS[kind]
    for number, shares in enumerate(SHARES):
        (root / f"{number}").mkdir(parents=True)
        (root / f"{number}/a.png").write_bytes(save(black + shares * (white - black)))
    return root


def assert_shares(pixels, shares=SHARES):
    assert distance(np.asarray(pixels)[..., 0], np.clip(shares, 0, 1) * 255).max() < 1


def trained(split, preprocessing):
    (batch,) = take_batches(split, 1, preprocessing=preprocessing, batch_size=split.count)
    return batch["views"][0][np.argsort(batch["index"])]


@pytest.mark.parametrize("kind", KINDS)
def test_one_range_serves_training_evaluation_and_prediction(kind, tmp_path, caplog):
    source = open_source(write(tmp_path / "set", kind), holdout=0)
    assert source.pixel_range == pytest.approx(KINDS[kind][:2])
    assert open_source(tmp_path / "set", verify=False).pixel_range == source.pixel_range  # From the cache.
    split, kept = source.splits["train"], dataclasses.replace(NATIVE, pixel_range=source.pixel_range)
    assert_shares(evaluate(split, NATIVE)["image"])
    assert_shares(trained(split, NATIVE))
    assert_shares([images.prepare(split.name_of(index), kept) for index in range(3)])
    with Image.open(split.name_of(0)) as opened:
        assert_shares([images.prepare(opened, kept)], SHARES[:1])
    assert not caplog.text


@pytest.mark.parametrize("kind", ["folder", "npz"])
def test_the_users_range_outranks_the_weights_which_outranks_the_measured(kind, tmp_path):
    location = write(tmp_path / "set", "12-bit PNG")
    if kind == "npz":
        np.savez(location := tmp_path / "set.npz", x=(np.array(SHARES) * 4095).astype(np.uint16), y=range(3))
    weights = dataclasses.replace(NATIVE, pixel_range=(0, 8190))
    measured, declared = (
        open_source(location, holdout=0, pixel_range=given).splits["train"] for given in (None, (0, 2047.5))
    )
    for pixels in (lambda *given: evaluate(*given)["image"], trained):
        assert_shares(pixels(measured, weights), np.array(SHARES) / 2)
        assert_shares(pixels(measured, NATIVE))
        assert_shares(pixels(declared, weights), np.array(SHARES) * 2)
    assert_shares([images.prepare((RAMP * 8190).astype(np.uint16), weights)], [RAMP])


def test_weights_stored_without_a_range_keep_the_range_of_each_type(tmp_path):
    stored = {key: value for key, value in dataclasses.asdict(NATIVE).items() if key != "pixel_range"}
    old, folder = Preprocessing.from_dict(stored), write(tmp_path, "12-bit PNG")
    with pytest.raises(UserError, match=r"3 of 3 images are nearly blank(.|\n)*pixel_range=0,65535$"):
        evaluate(open_source(folder, holdout=0).splits["train"], old)
    split = open_source(folder, holdout=0, pixel_range=(0, 65535)).splits["train"]
    assert_shares(evaluate(split, old)["image"], np.array(SHARES) / 16)


def cures(refusal):
    return [tuple(map(float, pair)) for pair in re.findall(r"pixel_range=(\S+),(\S+)", str(refusal))]


def noise(white, count=24, black=0):
    return np.random.RandomState(0).uniform(black, white, (count, 16, 16))


def scale_of(pictures, stated=None):
    return dataclasses.replace(depth.Scale.of(map(depth.extremes, pictures)), stated=stated)


@pytest.mark.parametrize("where", [np.s_[0, 0, 0], np.s_[:, 0, 0], np.s_[:3, :4], np.s_[:3]])
@pytest.mark.parametrize("value", [20000, 65535, -32768])
def test_hot_pixels_and_a_few_hot_files_do_not_move_the_range(where, value):
    pictures = noise(4095).astype(np.int32)
    pictures[where] = value
    assert scale_of(pictures).settle().pixel_range == (0, 4095)


def test_a_few_brighter_images_are_not_clipped():
    assert scale_of([*noise(1500), *noise(4095, 2)]).settle().pixel_range == (0, 4095)


@pytest.mark.parametrize(
    ("pictures", "stated", "own", "words"),
    [
        (noise(4095), (0, 65535), None, "stated range.*24 of 24 images are nearly blank"),
        (noise(4095), (0, 255), None, "stated range.*clipping"),
        (noise(4095), (-900, -100), None, "stated range.*clipping"),
        (noise(16383), None, (0, 4095), "weights' range.*clipping"),
        (noise(4095), None, (0, 1), "weights' range.*clipping"),
        (noise(1), None, (0, 4095), "weights' range.*blank"),
        (noise(0.03), None, None, "measured range.*blank"),
        ([*noise(4095), *noise(65535, 12)], None, None, "measured range.*24 of 36"),
    ],
)
def test_a_range_that_spoils_most_images_is_refused_and_each_cure_works(pictures, stated, own, words):
    with pytest.raises(UserError, match=words) as refusal:
        scale_of(pictures, stated).settle(own)
    assert len(cures(refusal.value)) == (1 if stated else 2)
    for cure in cures(refusal.value):
        assert scale_of(pictures, cure).settle(own).pixel_range == cure


def test_windows_and_images_that_are_flat_by_nature_are_accepted(tmp_path):
    scans = noise(3000, black=-1000)
    assert scale_of(scans, (0, 80)).settle().pixel_range == (0, 80)
    assert scale_of(scans).settle((-160, 240)).pixel_range == (-160, 240)
    levels = noise(20) + np.linspace(0, 4000, 24)[:, None, None]
    assert scale_of(levels).settle().pixel_range == scale_of(levels).settle((0, 4095)).pixel_range
    np.savez(tmp_path / "dark.npz", x=noise(3).astype(np.uint8), y=np.arange(24) % 2)
    assert evaluate(open_source(tmp_path / "dark.npz").splits["train"], NATIVE)["image"].max() <= 2


@pytest.mark.parametrize("form", ["array", "Pillow", "path", "bytes", "npz", "tfds"])
def test_every_form_of_the_same_images_has_the_same_scale(form, tmp_path):
    paths = sorted(write(tmp_path / "set", "12-bit colour PNG").glob("*/a.png"))
    arrays = [colour(4095 * shares) for shares in SHARES]
    if form == "npz":
        np.savez(tmp_path / "set.npz", x=arrays, y=range(3))
        source = open_source(tmp_path / "set.npz", holdout=0)
    elif form == "tfds":
        kinds = tensorflow_datasets().features
        features = {
            "image": kinds.Image(shape=(8, 8, 1), dtype=np.uint16),
            "label": kinds.ClassLabel(num_classes=3),
        }
        examples = [{"image": array[..., :1], "label": n} for n, array in enumerate(arrays)]
        source = open_source(
            write_tfds(tmp_path, "deep", features, {"train": examples}, shards=1).data_dir, holdout=0
        )
    else:
        forms = {"array": arrays, "path": paths, "bytes": [path.read_bytes() for path in paths]}
        given = forms.get(form) or [Image.open(io.BytesIO(content)) for content in forms["bytes"]]
        source = open_source("", holdout=0, data={"train": [*zip(given, range(3), strict=True)]})
    assert source.pixel_range == (0, 4095)
    for own, share in ((None, 1), ((0, 8190), 0.5)):
        found = evaluate(source.splits["train"], dataclasses.replace(NATIVE, pixel_range=own))
        assert_shares(found["image"][np.argsort(found["label"])], np.array(SHARES) * share)


def test_single_images_are_never_scaled_by_their_company(tmp_path):
    paths = sorted(write(tmp_path, "12-bit PNG").glob("*/a.png"))
    with pytest.raises(UserError, match="do not say which values") as refusal:
        images.scaled_for(paths, NATIVE)
    (cure,) = cures(refusal.value)
    assert_shares([images.prepare(path, images.scaled_for([path], NATIVE, cure)) for path in paths])
    for white, dtype in ((65535, np.uint16), (1, float)):
        array = (RAMP * white).astype(dtype)
        assert_shares([images.prepare(array, images.scaled_for([array], NATIVE))], [RAMP])
    with pytest.raises(UserError, match="normalised"):
        images.scaled_for([RAMP * 2 - 1], NATIVE)


@pytest.mark.parametrize("action", ["check", "prepare"])
def test_the_data_commands_refuse_a_range_that_blanks_the_images(action, tmp_path, capsys):
    command = ["data", action, str(write(tmp_path / "set", "10-bit TIFF")), "--json"]
    command += [f"--out={tmp_path}/out"] * (action == "prepare")
    assert cli.main([*command, "--pixel_range=5,5"]) == cli.main([*command, "--pixel_range=0,65535"]) == 2
    assert cli.main([*command, capsys.readouterr().err.split()[-1]]) == 0
    if action == "check":
        report = json.loads(capsys.readouterr().out)
        assert (report["pixel_range"], report["blank"]) == ([0, 1023], [])


@pytest.mark.parametrize("packed", [False, True])
def test_prepared_data_remembers_its_range(packed, tmp_path):
    location = str(write(tmp_path / "set", "decibels"))
    location = shutil.make_archive(location, "zip", location) if packed else location
    source = open_source(
        prepare.prepare_spec(SourceSpec(location, holdout=0), tmp_path / "out").folder, holdout=0
    )
    found = evaluate(source.splits["train"], NATIVE)
    assert source.pixel_range == (-25, -5)
    assert_shares(found["image"][np.argsort(found["label"])])
    with pytest.raises(UserError, match="prepared with -25,-5") as refusal:
        source.scale.settle((-30, 0))
    assert dataclasses.replace(source.scale, stated=cures(refusal.value)[-1]).settle((-30, 0)).applied


@pytest.mark.parametrize(
    ("dtype", "bands", "words"), [(np.float32, 3, "32-bit float"), (np.uint16, 13, "16-bit")]
)
def test_a_tiff_that_pillow_cannot_read_is_not_called_damaged(dtype, bands, words):
    content = tiff(np.ones((8, 8, bands), dtype))
    with pytest.raises(UserError, match=rf"{bands} band\(s\) of {words}.*\.npz"):
        images.open_image(content)
    with pytest.raises(UserError, match="damaged"):
        images.open_image(content[:100])


def test_settings_that_are_seldom_meant():
    assert Preprocessing((224, 224), mean=(0.485, 0.456, 0.406)).cautions() == []
    (edge,) = Preprocessing((224, 250)).cautions(model_spec("B/16").unseen_edge((224, 250)))
    assert model_spec("R50+B/16").unseen_edge((224, 250)) == (0, 0)  # Convolutions pad.
    assert "0 row(s) and 10 column(s)" in edge


def speckle(white, seed, side=64):
    return np.random.RandomState(seed).randint(0, white + 1, (side, side)).astype(np.uint16)


@pytest.mark.parametrize("spot", [np.s_[3, 3], np.s_[:, 7]])
def test_saturated_pixels_in_every_image_neither_move_white_nor_hide_a_wrong_range(spot):
    pictures = [speckle(4095, seed) for seed in range(8)]
    for picture in pictures:
        picture[spot] = 65535
    scale = depth.Scale.of(map(depth.extremes, pictures))
    assert scale.settle().pixel_range == (0, 4095)
    with pytest.raises(UserError, match=r"nearly blank.*=0,4095"):
        scale.settle((0, 65535))


@pytest.mark.parametrize("whites", [(4095, 65535), (65535, 4095)])
def test_a_split_on_another_scale_is_refused(whites, tmp_path):
    for split, white, count in zip(("train", "test"), whites, (20, 2), strict=True):
        for seed in range(count):
            (folder := tmp_path / split / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(speckle(white, seed, 16)).save(folder / f"{seed}.png")
    with pytest.raises(UserError, match=rf"one split, whose images fit 0,{whites[1]} .*=0,{whites[0]}$"):
        open_source(tmp_path).scale.settle()
    assert open_source(tmp_path, pixel_range=(0, whites[0])).scale.settle().pixel_range == (0, whites[0])
