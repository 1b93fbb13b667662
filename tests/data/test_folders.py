import io
import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import distance, encoded, evaluate, open_source, photo, take_batches, write_photos
from vit_jax import data
from vit_jax.data import Augmentation, Preprocessing, images, scan
from vit_jax.errors import UserError

NATIVE = Preprocessing(size=(40, 48))
TURNED_BACK = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF's orientations, to Pillow's inverse turns.


def png(pixels, depth, colour_type):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], depth, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def oddities():
    """Each file's name, its content, and what a person sees in it."""
    rgb = photo(0)
    grey, palette = rgb.convert("L"), rgb.quantize(64)
    deep = np.asarray(grey).astype(np.uint16) * 257
    alpha = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (40, 1))

    def on_white(image, opacity):
        return np.asarray(image.convert("RGB")) * (opacity[..., None] / 255) + 255 - opacity[..., None]

    def lossy(image, *format, **options):
        content = encoded(image, *format, **options)
        return content, Image.open(io.BytesIO(content)).convert("RGB")

    def exif(orientation):
        tags = Image.Exif()
        tags[0x0112] = orientation
        return tags

    rgba = Image.fromarray(np.dstack([rgb, alpha]))
    key_colour = np.where(np.asarray(grey) == grey.getpixel((9, 9)), 255, grey).astype(np.uint8)
    files = {
        "UPPER.JPG": lossy(rgb),
        "really a png.JPEG": (encoded(rgb, "PNG"), rgb),
        "really webp.jpg": lossy(rgb, "WEBP"),
        "cmyk.jpg": lossy(rgb.convert("CMYK")),
        "cmyk.tif": (encoded(rgb.convert("CMYK"), "TIFF"), rgb),
        "grey.jpg": lossy(grey),
        "grey.png": (encoded(grey, "PNG"), grey),
        "progressive.jpeg": lossy(rgb, progressive=True),
        "trailer.jpg": (encoded(rgb) + b"camera notes", lossy(rgb)[1]),
        "alpha.png": (encoded(rgba, "PNG"), on_white(rgb, alpha)),
        "alpha.webp": (encoded(rgba, "WEBP", lossless=True), on_white(rgb, alpha)),
        "grey alpha.png": (encoded(rgba.convert("LA"), "PNG"), on_white(grey, alpha)),
        "key colour.png": (
            encoded(grey, "PNG", transparency=grey.getpixel((9, 9))),
            Image.fromarray(key_colour),
        ),
        "palette.png": (encoded(palette, "PNG"), palette),
        "clear.gif": (
            encoded(palette, "GIF", transparency=3),
            on_white(palette, 255 * (np.asarray(palette) != 3)),
        ),
        "moving.gif": (encoded(palette, "GIF", save_all=True, append_images=[photo(1)]), palette),
        "one bit.png": (encoded(grey.convert("1"), "PNG"), grey.convert("1")),
        "deep.png": (png(deep.astype(">u2"), 16, 0), grey),
        "deep colour.png": (png((np.asarray(rgb, np.uint16) * 257).astype(">u2"), 16, 2), rgb),
        "deep.tiff": (encoded(Image.fromarray(deep), "TIFF"), grey),
        "float.tiff": (encoded(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF"), grey),
        "plain.bmp": (encoded(rgb, "BMP"), rgb),
        "[1] 写真 (копия).png": (encoded(rgb, "PNG"), rgb),
    }
    for orientation, turn in TURNED_BACK.items():
        content = encoded(rgb.transpose(turn), quality=100, subsampling=0, exif=exif(orientation))
        files[f"turned {orientation}.jpg"] = (content, rgb)
    for name, format in (("turned.png", "PNG"), ("turned.tif", "TIFF"), ("turned.webp", "WEBP")):
        files[name] = (encoded(rgb.transpose(2), format, exif=exif(6), lossless=True), rgb)
    pytest.importorskip("pillow_heif").register_heif_opener()
    files["phone.HEIC"] = lossy(rgb, "HEIF")
    return {
        name: (content, np.asarray(seen.convert("RGB") if isinstance(seen, Image.Image) else seen))
        for name, (content, seen) in files.items()
    }


@pytest.fixture(scope="module")
def odd_folder(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("odd [1]"), oddities()
    (root / "Train/odd ones").mkdir(parents=True)
    for name, (content, _) in files.items():
        (root / "Train/odd ones" / name).write_bytes(content)
    return root, {name: seen for name, (_, seen) in files.items()}


@pytest.mark.parametrize("verify", [True, False])
def test_every_oddity_is_the_picture_a_person_sees(odd_folder, verify):
    root, seen = odd_folder
    split = open_source(root, holdout=0, verify=verify).splits["train"]
    names = [os.path.basename(split.name_of(index)) for index in range(split.count)]
    assert sorted(names) == sorted(seen)
    evaluated = evaluate(split, NATIVE)["image"]
    (batch,) = take_batches(split, 1, preprocessing=NATIVE, batch_size=split.count)
    trained = batch["views"][0][np.argsort(batch["index"])]
    for index, name in enumerate(names):
        predicted = images.prepare(split.name_of(index), NATIVE)
        with Image.open(split.name_of(index)) as image:
            from_pillow = images.prepare(image, NATIVE)
        for pixels in (evaluated[index], trained[index], predicted, from_pillow):
            assert distance(pixels, seen[name]).mean() < 1, name


@pytest.mark.parametrize("channels", [1, 3])
def test_every_oddity_is_cropped_as_its_plain_twin_is(odd_folder, channels, tmp_path):
    root, seen = odd_folder
    np.savez(
        tmp_path / "twins.npz", x_train=np.stack([seen[n] for n in sorted(seen)]).round().astype(np.uint8)
    )
    views = [Augmentation(crop="inception", min_area=0.3)]
    odd, plain = (
        take_batches(split, 1, views, channels=channels, batch_size=len(seen))[0]["views"][0]
        for path in (root, tmp_path / "twins.npz")
        for split in [open_source(path, need_labels=False).splits["train"]]
    )
    assert distance(odd, plain).mean(axis=tuple(range(1, 3 if channels == 1 else 4))).max() < 1


def test_clutter_links_and_nesting(tmp_path):
    accented = unicodedata.normalize("NFD", "café")
    root = write_photos(
        tmp_path / "set",
        [
            "TRAIN/cat/a.jpg",
            "TRAIN/cat/2019/may/b.jpg",
            f"TRAIN/{accented}/a.jpg",
            "TRAIN/stray.jpg",
            "Valid/café/a.jpg",
            "Valid/dog/a.jpg",
            "Test/no label.jpg",
            "samples/a.jpg",
            "../elsewhere/a.jpg",
            "TRAIN/.ipynb_checkpoints/a.jpg",
            "__MACOSX/TRAIN/cat/a.jpg",
            "TRAIN/cat/._a.jpg",
        ],
    )
    for name in (".DS_Store", "TRAIN/cat/Thumbs.db", "TRAIN/cat/notes.txt"):
        (root / name).write_text("not an image")
    (root / "TRAIN/empty").mkdir()
    (root / "TRAIN/dog").symlink_to(tmp_path / "elsewhere")
    (root / "TRAIN/cat/link.jpg").symlink_to(tmp_path / "elsewhere/a.jpg")
    (root / "TRAIN/cat/loop").symlink_to(root)
    source = open_source(root)
    assert source.class_names == ("café", "cat", "dog")
    assert {role: list(split.labels()) for role, split in source.splits.items()} == {
        "train": [0, 1, 1, 1, 2],
        "validation": [0, 2],
    }
    assert {"TRAIN/cat/notes.txt", "TRAIN/stray.jpg", "samples/a.jpg", "Test/no label.jpg"} < set(
        source.ignored
    )


@pytest.mark.parametrize(
    ("paths", "classes", "roles"),
    [
        (["bus/a.jpg", "train/a.jpg"], ("bus", "train"), ["train"]),
        (
            ["train/bus/a.jpg", "train/train/a.jpg", "val/bus/a.jpg"],
            ("bus", "train"),
            ["train", "validation"],
        ),
        (["pets/train/cat/a.jpg", "pets/test/dog/a.jpg"], ("cat", "dog"), ["train", "test"]),
        (["pets/cat/a.jpg", "pets/dog/a.jpg"], ("cat", "dog"), ["train"]),
        (["test/cat/a.jpg"], ("cat",), ["test"]),
        (["10/a.jpg", "9/a.jpg"], ("9", "10"), ["train"]),
    ],
)
def test_layouts(paths, classes, roles, tmp_path):
    source = open_source(write_photos(tmp_path, paths))
    assert (source.class_names, list(source.splits)) == (classes, roles)


def test_two_validation_folders_need_a_choice(tmp_path):
    write_photos(tmp_path, ["train/a/0.jpg", "train/b/0.jpg", "val/a/0.jpg", "valid/a/1.jpg"])
    with pytest.raises(UserError, match="validation_split"):
        open_source(tmp_path)
    assert open_source(tmp_path, validation_split="valid").splits["validation"].key_of(0) == "valid/a/1.jpg"


def test_unlabelled_photos(tmp_path):
    write_photos(tmp_path, ["a.jpg", "b.jpg", "holiday/c.jpg"])
    source = open_source(tmp_path, need_labels=False)
    assert not source.labelled and list(source.splits) == ["train"]
    assert list(take_batches(source.splits["train"], 1, batch_size=3)[0]["label"]) == [-1] * 3
    assert len(data.find_images([tmp_path, tmp_path / "a.jpg"])) == 4
    with pytest.raises(UserError, match="no labels"):
        open_source(tmp_path / "holiday")


def test_the_held_out_split_is_stratified_and_stays_put(tmp_path):
    def add(counts, prefix):
        for name, count in counts.items():
            (tmp_path / name).mkdir(exist_ok=True)
            for number in range(count):
                (tmp_path / name / f"{prefix}{number}.jpg").touch()
        source = open_source(tmp_path, verify=False, holdout=0.2)
        assert source.held_out
        return source, [{split.key_of(i) for i in range(split.count)} for split in source.splits.values()]

    source, (train, held) = add({"common": 400, "rare": 2, "single": 1, "usual": 100}, "m")
    common, rare, single, usual = np.bincount(source.splits["validation"].labels(), minlength=4)
    assert (rare, single) == (1, 0) and 60 < common < 100 and 10 < usual < 30
    _, (new_train, new_held) = add({"aardvark": 20, "common": 50, "usual": 90}, "a")
    assert train < new_train and held < new_held and not new_train & new_held


def test_the_fingerprint_follows_the_examples_and_not_the_place(tmp_path):
    root = write_photos(tmp_path / "here", ["a/0.jpg", "a/1.jpg", "b/0.jpg"])
    before = open_source(root).fingerprint
    moved = shutil.copytree(root, tmp_path / "there", copy_function=shutil.copyfile)
    assert open_source(moved, verify=False).fingerprint == before
    (moved / "a/1.jpg").rename(moved / "b/1.jpg")
    write_photos(root, ["a/1.jpg"], first_seed=9)
    assert len({before, open_source(moved).fingerprint, open_source(root).fingerprint}) == 3


def bad_files():
    huge = bytearray(encoded(photo(0), "BMP"))
    huge[18:26] = struct.pack("<ii", 10_000, 9_000)
    files = {"empty.jpg": (b"", "is empty"), "page.jpg": (b"<html>404</html>", "is not an image")}
    for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"):
        whole = encoded(photo(0, 96, 80), format)
        files[f"cut.{format}"] = (whole[: len(whole) * 3 // 4], "cannot be read|damaged")
    return {**files, "huge.bmp": (bytes(huge), "limit of 89,000,000 pixels")}


@pytest.mark.parametrize("name", bad_files())
def test_a_bad_image_is_named_before_training_and_skipped_only_on_request(name, tmp_path):
    content, reason = bad_files()[name]
    write_photos(tmp_path, ["a/0.jpg", "b/0.jpg"])
    (tmp_path / "a" / name).write_bytes(content)
    with pytest.raises(UserError, match=rf"(?s)a/{name} [^\n]*({reason}).*skip_unreadable"):
        open_source(tmp_path)
    for verify in (True, False):
        source = open_source(tmp_path, skip_unreadable=True, verify=verify)
        assert (source.splits["train"].count, len(source.skipped)) == (2, 1)


def test_heic_names_its_extra(tmp_path, monkeypatch):
    (tmp_path / "a.heic").write_bytes(oddities()["phone.HEIC"][0])
    monkeypatch.setattr(images, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(UserError, match="heic extra"):
        images.open_image(tmp_path / "a.heic")


def test_the_scan_reads_only_what_is_new(tmp_path, monkeypatch):
    read, inspect = [], scan.examine
    monkeypatch.setattr(scan, "examine", lambda path: read.append(os.path.basename(path)) or inspect(path))
    write_photos(tmp_path, ["a/0.jpg", "b/1.jpg"])
    open_source(tmp_path, verify=False)
    assert not read
    open_source(tmp_path)
    open_source(tmp_path)
    assert read == ["0.jpg", "1.jpg"]
    os.utime(tmp_path / "b/1.jpg", (0, 0))
    write_photos(tmp_path, ["b/2.jpg"])
    open_source(tmp_path)
    assert read[2:] == ["1.jpg", "2.jpg"]
    next((tmp_path / ".cache/scans").iterdir()).write_bytes(b"PK\3\4 damaged")
    open_source(tmp_path)
    assert len(read) == 7


@pytest.mark.slow
@pytest.mark.parametrize("size", [(90, 61), (61, 90), (1000, 33)])
def test_short_side_cropping_is_torchvisions(size):
    from torchvision import transforms

    image = photo(0, *size)
    expected = transforms.CenterCrop(28)(transforms.Resize(32)(image))
    prepared = images.prepare(image, Preprocessing(size=(28, 28), resize="short_side", crop_fraction=0.875))
    assert distance(prepared, expected).max() <= (size[0] == 1000)


def test_a_folder_that_is_made_the_test_split_does_not_also_validate(tmp_path):
    write_photos(
        tmp_path, [f"{split}/{name}/{i}.jpg" for split in ("train", "val") for name in "ab" for i in range(2)]
    )
    assert list(open_source(tmp_path, test_split="validation").splits) == ["train", "test"]
