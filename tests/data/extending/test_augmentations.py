import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageOps

import vit_jax
from tests.data.samples import open_source, photo, take_batches
from vit_jax import UserError, data
from vit_jax.data import Augmentation, libraries
from vit_jax.data.augment import on_device
from vit_jax.experiment.recipe import read_recipe

UNIT = data.Preprocessing(mean=(0.0,), std=(1.0,))
PIXELS = np.stack([photo(seed, 8, 8) for seed in range(8)])


class Dim(data.DeviceOperation):
    @dataclasses.dataclass(frozen=True)
    class Config:
        dim_by: float = 0.5

    def __call__(self, key, image):
        return image * self.config.dim_by


class Mark(data.DeviceOperation):
    def __call__(self, key, image):
        return image.at[0, 0, 0].set(jax.random.uniform(key))


class OtherMark(data.DeviceOperation):
    def __call__(self, key, image):
        return image.at[0, 0, 1].set(jax.random.uniform(key))


class Halve(data.DeviceOperation):
    def __call__(self, key, image):
        return image[::2]


class Round(data.DeviceOperation):
    def __call__(self, key, image):
        return image.astype(jnp.uint8)


class Stamp(data.HostOperation):
    def __call__(self, rng, image):
        image[0, :4, 0] = rng.integers(256, size=4)
        return image


class Invert(data.HostOperation):
    def __call__(self, rng, image):
        rng.random()
        return ImageOps.invert(Image.fromarray(image))


class Scale(data.HostOperation):
    def __call__(self, rng, image):
        return image / 255


class Broken(data.HostOperation):
    def __call__(self, rng, image):
        return 1 / 0


class Corner(data.Crop):
    def __call__(self, rng, image):
        return image[:4, :4]


class Nothing(data.Crop):
    def __call__(self, rng, image):
        return image[:0]


def own(*classes):
    return tuple(each if isinstance(each, str) else f"{__name__}:{each.__name__}" for each in classes)


def augmented(**keys):
    view = Augmentation(**keys)
    run = jax.jit(lambda keys: on_device.augment(keys, PIXELS, view, UNIT))
    return np.asarray(run(jax.random.split(jax.random.key(0), len(PIXELS))))


@pytest.fixture(params=["npz", "folder", "stream"])
def split(request, locations, monkeypatch):
    if request.param == "npz":
        monkeypatch.setattr(libraries, "tensorflow", lambda: pytest.fail("Arrays need no TensorFlow."))
    return open_source(locations(request.param)).splits["train"]


def test_a_list_of_ones_own_follows_the_built_ins_and_any_other_is_complete():
    flipped = augmented(flip=True)
    np.testing.assert_allclose(augmented(flip=True, device=own(Dim), dim_by=0.25), flipped / 4, atol=1e-6)
    np.testing.assert_allclose(augmented(flip=True, solarise=1, device=own(Dim, "flip")), flipped / 2, 1e-6)
    np.testing.assert_array_equal(augmented(flip=True, device=()), augmented())
    assert (
        augmented(solarise=1, device=own(Dim, "solarise")) != augmented(solarise=1, device=own(Dim))
    ).any()


def test_a_device_operation_changes_no_others_draws():
    both = augmented(flip=True, greyscale=0.5, device=own(OtherMark, Mark))
    np.testing.assert_array_equal(both[:, 1:], augmented(flip=True, greyscale=0.5)[:, 1:])
    np.testing.assert_array_equal(both[:, 0, 0, 0], augmented(device=own(Mark))[:, 0, 0, 0])
    assert len(np.unique(both[:, 0, 0, :2])) == 2 * len(both)


def test_host_operations_run_on_every_path_with_draws_of_their_own(split):
    views = [Augmentation(host=own(*classes)) for classes in ([Invert, Stamp], [Invert], [])]
    first, second = take_batches(split, 2, views)
    stamped, inverted, plain = second["views"]
    np.testing.assert_array_equal(inverted, 255 - plain)
    np.testing.assert_array_equal(stamped[:, 1:], inverted[:, 1:])
    (resumed,) = take_batches(split, 1, [Augmentation(host=own(Stamp)), Augmentation()], start_step=1)
    np.testing.assert_array_equal(resumed["views"][0][:, 0, :4, 0], stamped[:, 0, :4, 0])
    np.testing.assert_array_equal(resumed["views"][1], plain)
    assert len(np.unique([*first["views"][0][:, 0, :4, 0], *stamped[:, 0, :4, 0]], axis=0)) == 16


def test_a_host_operation_may_come_before_randaugment(locations):
    split = open_source(locations("npz")).splits["train"]
    before, after = (
        take_batches(split, 1, [Augmentation(randaugment_ops=1, host=host)])[0]["views"][0]
        for host in (own(Stamp, "randaugment"), own(Stamp))
    )
    (alone,) = take_batches(split, 1, [Augmentation(host=own(Stamp))])[0]["views"]
    np.testing.assert_array_equal(after[:, 0, :4, 0], alone[:, 0, :4, 0])
    assert (before != after).any()


def test_ones_own_crop_is_resized_to_its_view(split):
    (batch,) = take_batches(split, 1, [Augmentation(*own(Corner), size=(6, 10))])
    (example,) = split.select(batch["index"][:1]).examples()
    corner = Image.fromarray(np.asarray(split.store.picture(example.content))[:4, :4])
    np.testing.assert_array_equal(batch["views"][0][0], corner.resize((10, 6), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("crop", ["pad", "inception"])
def test_a_view_has_its_own_size(crop, locations):
    split = open_source(locations("folder")).splits["train"]
    (batch,) = take_batches(split, 1, [Augmentation(crop, size=8), Augmentation(crop)])
    assert [view.shape for view in batch["views"]] == [(8, 8, 8, 3), (8, 16, 16, 3)]
    (small,) = take_batches(split, 1, [Augmentation(crop)] * 2, size=(8, 8))
    np.testing.assert_array_equal(batch["views"][0], small["views"][0])


@pytest.mark.parametrize("kind", ["npz", "stream"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"host": own(Scale)}, r"Scale must return uint8 \[16, 16, 3\].* but returned float64"),
        ({"host": own(Broken)}, r"Broken failed: .*test_augmentations.py, line \d+: ZeroDivisionError"),
        ({"crop": own(Nothing)[0]}, "Nothing must return .* at least one pixel"),
    ],
)
def test_a_faulty_host_operation_is_named(kind, keys, message, locations):
    with pytest.raises(UserError, match=message):
        take_batches(open_source(locations(kind)).splits["train"], 1, [Augmentation(**keys)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"device": own(Halve)}, r"Halve must return float32 \[8, 8, 3\].* returned float32 \[4, 8, 3\]"),
        ({"device": own(Round)}, "but returned uint8"),
        ({"device": own(Stamp)}, "not a subclass of .*DeviceOperation"),
        ({"device": own("erase", Dim)}, "must list it after"),
        ({"device": own(Dim, Dim)}, "twice"),
        ({"device": ("flop",)}, "Did you mean 'flip'"),
        ({"size": (8, 0)}, "augment.size must be"),
    ],
)
def test_other_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        augmented(**keys)


@pytest.mark.parametrize(
    ("key", "without", "with_it"),
    [
        ("min_area", {"crop": "resize_crop"}, {"crop": "inception"}),
        ("interpolation", {"crop": "pad"}, {"crop": "resize_crop"}),
        ("padding", {}, {"crop": "pad"}),
        ("blur_sigma", {}, {"blur": 0.5}),
        ("jitter_strength", {}, {"jitter": 0.5}),
        ("randaugment_std", {}, {"randaugment_ops": 1}),
        ("cutmix_share", {"cutmix": 1}, {"cutmix": 1, "mixup": 1}),
        ("flip", {"device": ("blur",)}, {"device": own(Dim)}),
        ("dim_by", {}, {"device": own(Dim)}),
    ],
)
def test_a_key_is_used_only_where_it_has_an_effect(key, without, with_it):
    assert key not in Augmentation(**without).used_keys() and key in Augmentation(**with_it).used_keys()


def test_flags_set_an_operations_keys_and_copies_keep_them():
    flags = {"augment.dim_by": "0.1", "augment.device": own(Dim)[0], "augment.size": "4x8"}
    view = read_recipe(vit_jax.load_config("quickstart", flags)).augment
    assert (view.dim_by, view.size, dataclasses.replace(view, size=4).size) == (0.1, (4, 8), (4, 4))
    assert pickle.loads(pickle.dumps(view)) == view
