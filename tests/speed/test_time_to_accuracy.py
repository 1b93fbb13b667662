"""The arithmetic and the configs of the time-to-accuracy benchmark."""

import itertools

import pytest

import vit_jax
from benchmarks.time_to_accuracy import ABLATIONS, Mean, time_for_equal_accuracy
from vit_jax.experiment.recipe import read_recipe
from vit_jax.settings import provenance

FULL, HALF = Mean(100, 0.80), Mean(60, 0.78)  # 20 s to start, and 80 s of steps.


@pytest.mark.parametrize(
    ("changed", "factor"), [(FULL, 1), (Mean(120, 0.78), 2), (Mean(100, 0.76), 2.5), (Mean(90, 0.82), 0.5)]
)
def test_a_change_is_priced_in_the_time_that_fast_needs_for_the_same_accuracy(changed, factor):
    assert time_for_equal_accuracy(changed, FULL, HALF) == pytest.approx(factor)


def test_there_is_no_price_if_more_steps_did_not_help():
    assert time_for_equal_accuracy(FULL, FULL, Mean(60, 0.81)) is None


@pytest.mark.parametrize("dataset", ABLATIONS)
def test_each_ablation_is_a_valid_recipe_of_its_own(dataset):
    configs = [vit_jax.load_config(f"fast:dataset={dataset}", x) for x in ({}, *ABLATIONS[dataset].values())]
    assert all(read_recipe(config).model() for config in configs)
    assert len({provenance.checksum(provenance.recipe(config)) for config in configs}) == len(configs)


def test_the_timm_baseline_sees_each_image_shifted_and_flipped_with_its_own_label():
    torch = pytest.importorskip("torch")
    from benchmarks import timm_training

    torch.manual_seed(0)
    images, seen = torch.rand(4, 3, 3, 2), set()
    padded = torch.nn.functional.pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1))
    for views, labels in itertools.islice(timm_training.batches((images, torch.arange(4)), 4, 1), 60):
        for view, label in zip(views, labels, strict=True):
            (how,) = [
                (down, across, flip)
                for down, across, flip in itertools.product(range(3), range(3), ((), (2,)))
                if view.equal(padded[label, :, down : down + 3, across : across + 3].flip(flip))
            ]
            seen.add(how)
    assert len(seen) == 18
