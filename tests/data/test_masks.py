"""Masks as people save them, how they find their images, and how they follow them."""

import jax
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from tests import shapes
from vit_jax import data
from vit_jax.data import Augmentation, Crop, DeviceOperation, HostOperation, Preprocessing, SourceSpec, masks
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def three_classes(number):
    mask = shapes.rectangle(number)[1]
    mask[:2] = 2
    return mask


def with_palette(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(colours.ravel().tolist())
    return image


def opened(folder, **keys):
    spec = SourceSpec(str(folder), **{"extra_fields": ("mask",), "holdout": 0, **keys})
    return data.open_source(spec, need_labels=False)


def save(folder, pictures, mask="masks/{}.png", photo="images/{}.png"):
    for number, picture in enumerate(pictures):
        for path, image in ((photo, Image.fromarray(shapes.rectangle(number)[0])), (mask, picture)):
            (path := folder / path.format(number)).parent.mkdir(parents=True, exist_ok=True)
            (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
    return folder


def decoded(source, role="train"):
    split = source.splits[role]
    return [split.store.masks(example.fields["mask"]) for example in split.examples()]


SAVED = {
    "indices": (lambda mask, n: mask, ("0", "1", "2")),
    "16 bits": (lambda mask, n: mask.astype(np.uint16) * 1000, ("0", "1000", "2000")),
    "a palette": (lambda mask, n: with_palette(mask, COLOURS[::-1]), ("0", "1", "2")),
    "colours": (lambda mask, n: COLOURS[mask], ("0", "#008000", "#800000")),
    "grey as RGB": (lambda mask, n: np.dstack([mask] * 3), ("0", "1", "2")),
    "a palette each": (
        lambda mask, n: with_palette((mask + n) % 3, np.roll(COLOURS, n, axis=0)),
        ("0", "#008000", "#800000"),
    ),
    "a transparent background": (
        lambda mask, n: np.dstack(
            [np.where(mask[..., None], COLOURS[mask], np.uint8(255)), 255 * mask.clip(0, 1)]
        ),
        ("0", "#008000", "#800000"),
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_classes(way, tmp_path):
    convert, names = SAVED[way]
    truth = [three_classes(n) for n in range(4)]
    source = opened(save(tmp_path, [convert(mask, n) for n, mask in enumerate(truth)]))
    assert source.fields["mask"].classes == names
    np.testing.assert_array_equal(decoded(source), truth)
    written = masks.as_png(truth[0], names)
    if way != "a palette":  # Its indices are written without the palette.
        np.testing.assert_array_equal(source.splits["train"].store.masks(written), truth[0])


@pytest.mark.parametrize("way", ["255", "one bit", "palette", "alpha", "jpeg", "smoothed"])
def test_two_classes(way, tmp_path):
    truth = [shapes.rectangle(n, (192, 256))[1] for n in range(4)]
    convert = {
        "one bit": lambda mask: mask.astype(bool),
        "palette": lambda mask: with_palette(1 - mask, np.array([[255] * 3, [0] * 3])),
        "alpha": lambda mask: np.dstack([0 * mask, 255 * mask]),
        "smoothed": lambda mask: Image.fromarray(255 * mask).filter(ImageFilter.GaussianBlur(1)),
    }.get(way, lambda mask: 255 * mask)
    source = opened(save(tmp_path, map(convert, truth), "masks/{}.jpg" if way == "jpeg" else "masks/{}.png"))
    assert source.fields["mask"].classes == ("0", "255")
    assert np.mean(np.array(decoded(source)) != truth) <= (3e-4 if way == "smoothed" else 0)


def test_255_among_indices_is_ignored_unless_it_is_a_class(tmp_path):
    truth = [np.where(three_classes(n) == 2, np.uint8(255), three_classes(n)) for n in range(3)]
    source = opened(save(tmp_path, truth))
    assert source.fields["mask"].classes == ("0", "1")
    np.testing.assert_array_equal(decoded(source), truth)
    assert opened(tmp_path, mask_ignore="none").fields["mask"].classes == ("0", "1", "255")
    without_0 = opened(tmp_path, mask_ignore="0")
    np.testing.assert_array_equal(decoded(without_0)[0], np.choose(three_classes(0), [255, 0, 1]))


def test_the_cure_for_a_strange_class_keeps_what_is_ignored():
    classes = masks.Classes.named({0: "0", 1: "1", 2: "2", 255: "255"}, ["255"])
    with pytest.raises(UserError, match=r"mask_ignore=255,0\."):
        classes.renumbered(["1", "2"], "here")


def test_a_colour_can_be_ignored(tmp_path):
    source = opened(save(tmp_path, [COLOURS[three_classes(n)] for n in range(2)]), mask_ignore="#800000")
    np.testing.assert_array_equal(decoded(source)[0], np.choose(three_classes(0), [0, 1, 255]))


def test_ambiguous_values_are_refused_with_cures(tmp_path):
    levels = save(tmp_path / "a", [np.uint8([0, 128, 255])[three_classes(n)] for n in range(2)])
    with pytest.raises(UserError, match=r"mask_ignore=none.*mask_ignore=255"):
        opened(levels)
    assert opened(levels, mask_ignore="none").fields["mask"].classes == ("0", "128", "255")
    assert opened(levels, mask_ignore="255").fields["mask"].classes == ("0", "128")
    with pytest.raises(UserError, match="with 1, and others with 255"):
        opened(save(tmp_path / "b", [shapes.rectangle(0)[1], 255 * shapes.rectangle(1)[1]]))
    with pytest.raises(UserError, match="without smoothing"):
        opened(save(tmp_path / "c", [COLOURS[three_classes(n)] for n in range(2)], "masks/{}.jpg"))


def test_lossy_or_smoothed_classes_are_refused(tmp_path):
    truth = [shapes.rectangle(n, (96, 128))[1] for n in range(3)]
    for mask in truth:
        mask[:12, :12] = 2
    for name, levels in (("indices", [0, 2, 4]), ("greys", [0, 255, 128])):
        with pytest.raises(UserError, match="are JPEG files"):
            opened(save(tmp_path / name, [np.uint8(levels)[x] for x in truth], "masks/{}.jpg"))
    resized = [Image.fromarray(COLOURS[x]).resize((200, 150), Image.Resampling.BILINEAR) for x in truth]
    with pytest.raises(UserError, match=r"only in thin lines.*mask_ignore=none"):
        opened(save(tmp_path / "resized", resized))
    assert len(opened(tmp_path / "resized", mask_ignore="none").fields["mask"].classes) > 6
    two = [Image.fromarray(255 * (x % 2)).resize((200, 150), Image.Resampling.BILINEAR) for x in truth]
    assert opened(save(tmp_path / "two", two)).fields["mask"].classes == ("0", "255")


def test_classes_with_one_colour_are_not_merged(tmp_path):
    source = opened(
        save(tmp_path / "a", [with_palette(three_classes(n), COLOURS[[0, 1, 1]]) for n in range(2)])
    )
    assert source.fields["mask"].classes == ("0", "1", "2")
    painted = np.dstack([COLOURS[three_classes(0) % 2], 255 * three_classes(0).clip(0, 1)])
    with pytest.raises(UserError, match="black beside transparency"):
        opened(save(tmp_path / "b", [painted]))


def test_a_mask_of_another_shape_is_refused_and_one_of_another_scale_is_not(tmp_path):
    with pytest.raises(UserError, match=r"images/1.png, .*masks/1.png, is 24x32 pixels.* its 32x24 image"):
        opened(save(tmp_path / "a", [three_classes(0), three_classes(1).T]))
    source = opened(save(tmp_path / "b", [three_classes(0), three_classes(1)[::2, ::2]]))
    assert decoded(source)[1].shape == (12, 16)


@pytest.mark.parametrize(
    ("photo", "mask", "key"),
    [
        ("{split}/images/{{}}.png", "{split}/masks/{{}}.png", None),
        ("images/{split}/{{}}.jpg", "annotations/{split}/{{}}.png", None),
        ("{split}/{{}}.png", "{split}_labels/{{}}.png", None),
        ("{split}/{{}}.png", "{split}/{{}}_mask.png", None),
        ("{split}/{{}}.png", "{split}/{{}}_m.png", "*_m.*"),
        ("{split}/x/{{}}.png", "{split}/y/{{}}.png", "y"),
    ],
)
def test_masks_find_the_images_of_their_own_split(photo, mask, key, tmp_path):
    truth = {"train": [three_classes(n) for n in range(3)], "test": [three_classes(n + 5) for n in range(2)]}
    for split, each in truth.items():
        save(tmp_path, each, mask.format(split=split), photo.format(split=split))
    source = opened(tmp_path, mask_key=key, copies="keep")
    for split, each in truth.items():
        np.testing.assert_array_equal(decoded(source, split), each)


def test_an_image_without_a_mask_borrows_none(tmp_path):
    save(tmp_path, map(three_classes, range(3)), "train/masks/{}.png", "train/images/{}.png")
    save(tmp_path, map(three_classes, range(2)), "test/masks/{}.png", "test/images/{}.png")
    (tmp_path / "test/masks/1.png").unlink()
    (tmp_path / "train/images/1.png").unlink()
    with pytest.raises(UserError, match=r"test/images/1.png has no mask.*unlabelled=skip"):
        opened(tmp_path, copies="keep")
    assert opened(tmp_path, copies="keep", unlabelled="skip").splits["test"].count == 1
    rows = [f"{x}/images/{n}.png,{x}/masks/{n}.png" for x, n in (("train", 0), ("test", 0), ("test", 1))]
    (tmp_path / "t.csv").write_text("\n".join(["image,mask", *rows]))
    with pytest.raises(UserError, match=r"test/masks/1.png, does not exist"):
        opened(tmp_path / "t.csv")


def test_two_masks_for_one_image_and_a_misspelt_key_are_refused(tmp_path):
    save(tmp_path, map(three_classes, range(3)))
    with pytest.raises(UserError, match="no field 'maks'"):
        opened(tmp_path, mask_key="maks")
    save(tmp_path, map(three_classes, range(3)), "labels/{}.png")
    with pytest.raises(UserError, match=r"could have the mask labels/0.png or masks/0.png"):
        opened(tmp_path)
    assert opened(tmp_path, mask_key="masks", ignore="labels").splits["train"].count == 3


@pytest.mark.parametrize("way", ["column", "bare names", "folder", "table and folder"])
def test_a_table_gives_the_splits(way, tmp_path):
    shapes.write(tmp_path, 8)
    path = tmp_path / "labels.csv"
    if way == "bare names":
        path.write_text(path.read_text().replace("masks/", ""))
    if "folder" in way:
        path.write_text(path.read_text().replace(",mask,", ",other,"))
    source = opened(
        path if way.startswith("table") else tmp_path, mask_key="masks" if "folder" in way else "mask"
    )
    np.testing.assert_array_equal(decoded(source, "test")[1], shapes.rectangle(4)[1])
    assert source.splits["train"].count == 6


@pytest.mark.parametrize(
    "form", [np.array, lambda x: with_palette(x, COLOURS), lambda x: torch.tensor(x).long()[None]]
)
def test_python_items(form):
    items = [(shapes.rectangle(n)[0], form(three_classes(n))) for n in range(3)]
    spec = SourceSpec(extra_fields=("mask",), holdout=0)
    source = data.open_source(spec, need_labels=False, data={"train": items})
    np.testing.assert_array_equal(decoded(source), [three_classes(n) for n in range(3)])


class Corner(Crop):
    def __call__(self, rng, image):
        return image[rng.integers(8) :, rng.integers(8) :]

    on_mask = __call__


class Roll(HostOperation):
    def __call__(self, rng, image):
        return np.roll(image, rng.integers(16), axis=0)

    on_mask = __call__


class Slide(DeviceOperation):
    def __call__(self, key, image):
        return jax.numpy.roll(image, jax.random.randint(key, (), 0, 16), axis=1)

    on_mask = __call__


class Twist(DeviceOperation):
    def __call__(self, key, image):
        return image[::-1]


FLIPS = dict(flip=True, flip_vertical=True, quarter_turns=True)
OWN = dict(crop=f"{__name__}:Corner", host=(f"{__name__}:Roll",), device=(f"{__name__}:Slide",))


@pytest.mark.parametrize(
    ("keys", "preprocessing"),
    [
        (FLIPS, {}),
        ({}, dict(resize="short_side", crop_fraction=0.7)),
        (dict(crop="inception", min_area=0.2, **FLIPS), {}),
        (dict(crop="inception", min_area=0.2, fast_decode=True), {}),
        (dict(crop="resize_crop", crop_fraction=0.6), {}),
        (dict(crop="pad", padding=6, flip=True), {}),
        (OWN, {}),
    ],
)
def test_a_mask_follows_its_image(keys, preprocessing, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number in range(8):
        image, mask, *_ = shapes.rectangle(number, (150, 200))
        Image.fromarray(image).save(tmp_path / f"images/{number}.jpg", quality=95)
        Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
    split, view = opened(tmp_path).splits["train"], Augmentation(**keys)
    target = Preprocessing((32, 32), mean=(0.0,), std=(1.0,), **preprocessing)
    batch = next(data.train_batches(split, [view], target, batch_size=16, seed=1))
    draws = jax.random.split(jax.random.key(0), 16)
    images = np.asarray(on_device.augment(draws, batch["views"][0], view, target))[..., 0]
    moved = np.asarray(on_device.augment_masks(draws, batch["fields"]["mask"], view))
    # Only where the image blends the rectangle with its background is the class open.
    assert (moved[images > 0.7] == 1).all() and (moved[images < 0.25] != 1).all()
    assert 0.1 < (moved == 1).mean() < 0.9
    assert (moved == masks.IGNORED).any() == (keys.get("crop") == "pad")
    assert (images[moved == masks.IGNORED] == 0).all()
    (scored,) = data.eval_batches(split, target, batch_size=8, names=["mask"])
    levels, fitted = scored["image"][..., 0] / 255, scored["fields"]["mask"]
    assert (fitted[levels > 0.7] == 1).all() and (fitted[levels < 0.25] == 0).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(randaugment_ops=2), "randaugment cannot carry a mask.*randaugment_ops=0"),
        (dict(mixup=0.5), "cannot be mixed"),
        (dict(device=(f"{__name__}:Twist",)), "Twist cannot carry a mask.*on_mask"),
    ],
)
def test_what_cannot_carry_a_mask_is_refused(keys, message, tmp_path):
    split = opened(save(tmp_path, map(three_classes, range(2)))).splits["train"]
    with pytest.raises(UserError, match=message):
        data.train_batches(split, [Augmentation(**keys)], Preprocessing((8, 8)), batch_size=2, seed=0)
