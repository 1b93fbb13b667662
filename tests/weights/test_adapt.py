"""Fitting pretrained weights to the model that will be fine-tuned."""

import jax
import numpy as np
import pytest
import scipy.ndimage

from tests.models.variants import COVERING, VARIANTS
from tests.trees import assert_close
from tests.weights.examples import outputs, pixels, random_weights, resnet, vit
from vit_jax import UserError, inference, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.weights.layout import variable_shapes


def adapt(source, spec, size=(12, 12), num_classes=3, channels=3, **options):
    shapes = variable_shapes(spec, Preprocessing(size, channels), num_classes)
    return weights.adapt(source, shapes, spec, size, **options)


def test_the_whole_head_goes_and_positions_are_interpolated():
    source = random_weights(vit(pre_logits=8, gelu="erf"), origin="old.npz")
    variables, report = adapt(source, vit(pre_logits=8), (20, 28))
    assert list(variables["params"]) == ["backbone"]
    old, new = dict(source.params["backbone"]), dict(variables["params"]["backbone"])
    zoomed = scipy.ndimage.zoom(old["position"]["grid"], (5 / 3, 7 / 3, 1), order=1)
    assert_close(new.pop("position"), {**old.pop("position"), "grid": zoomed})
    assert_close(new, old, 0)
    assert (sorted(report.new), sorted(report.dropped)) == (["head", "pre_logits"],) * 2
    for words in ("old.npz", "position/grid (3, 3, 16) -> (5, 7, 16)", "gelu erf -> tanh"):
        assert words in str(report)


def test_the_head_can_be_kept_if_it_fits():
    source = random_weights(vit(pre_logits=8))
    variables, report = adapt(source, source.spec, keep_head=True)
    assert_close(variables, source.variables, 0)
    assert report.new == report.dropped == report.resized == []
    with pytest.raises(UserError, match=r"unknown to the model.* Or set keep_head=False"):
        adapt(source, source.spec, num_classes=5, keep_head=True)
    with pytest.raises(UserError, match="is pre_logits and head, but"):
        adapt(source, vit(), keep_head=True)
    with pytest.raises(UserError, match="no head to keep"):
        adapt(random_weights(vit(), num_classes=0), vit(), keep_head=True)


@pytest.mark.parametrize(
    "change",
    [{"num_heads": 4}, {"depth": 3}, {"pool": "mean"}, {"position": "sincos"}, {"final_norm": "none"}],
)
def test_another_architecture_is_refused(change):
    ((field, value),) = change.items()
    with pytest.raises(UserError, match=f"has {field}=.*, but the model to train has {field}={value}"):
        adapt(random_weights(vit()), vit(**change))


@pytest.mark.parametrize(
    "spec",
    [vit(), vit(conv_stem=(8,), patch_size=2), resnet("ResNet50", units=(1,))],
    ids=["patches", "stem", "resnet"],
)
@pytest.mark.parametrize(("old", "new"), [(3, 1), (3, 2), (3, 4), (3, 6), (1, 3), (6, 3)])
def test_other_channels_that_show_the_same_image_give_the_same_logits(spec, old, new):
    source = random_weights(spec, preprocessing=Preprocessing((12, 12), old))
    variables, report = adapt(source, spec, channels=new, keep_head=True)
    adapted = weights.Weights(spec, variables["params"], Preprocessing((12, 12), new), source.batch_stats)
    fewest = pixels(adapted if new < old else source)
    before, after = (fewest[..., np.arange(count) % min(old, new)] for count in (old, new))
    np.testing.assert_allclose(outputs(adapted, after), outputs(source, before), atol=1e-4)
    assert len(report.resized) == 1


def test_a_fixed_table_can_start_a_learned_one():
    source = random_weights(vit(position="sincos"))
    variables, _ = adapt(source, vit(), (8, 16), keep_head=True)
    adapted = weights.Weights(vit(), variables["params"], Preprocessing((8, 16)))
    np.testing.assert_allclose(outputs(adapted, pixels(adapted)), outputs(source, pixels(adapted)), atol=1e-6)


def test_axial_resnets_tables_are_resized_and_its_statistics_kept():
    source = random_weights(resnet("AxialResNet50", units=(1,)))
    variables, _ = adapt(source, source.spec, (20, 12))
    old, new = (tree["backbone"]["stage_0"]["unit_0"] for tree in (source.params, variables["params"]))
    assert_close(new["width"], old["width"], 0)
    assert_close(new["height"]["relative_key"][::2], old["height"]["relative_key"])
    assert_close(variables["batch_stats"], source.batch_stats, 0)


def kept_logits(source, names):
    variables, report = adapt(source, source.spec, num_classes=len(names), keep_head=True, class_names=names)
    return outputs(
        weights.Weights(source.spec, variables["params"], source.preprocessing), pixels(source)
    ), report


@pytest.mark.parametrize(
    ("labels", "names", "columns"),
    [
        (("ant", "bee", "cow"), ["cow", "ant", "bee"], [2, 0, 1]),
        (("ant", "bee", "cow"), ["cow", "ant"], [2, 0]),
        (("sea lion", "bee", "cow, ox"), ["Ox", "sea_lion"], [2, 0]),
        (("1", "2", "10"), ["1", "10", "2"], [0, 2, 1]),
    ],
)
def test_a_kept_head_is_matched_by_name(labels, names, columns, caplog):
    source = random_weights(vit(pre_logits=8), labels=labels)
    logits, report = kept_logits(source, names)
    np.testing.assert_allclose(logits, outputs(source, pixels(source))[:, columns], atol=1e-6)
    assert "matched by name" in str(report) and not caplog.text


@pytest.mark.parametrize(
    ("labels", "names", "is_clear"),
    [
        (("ant", "bee", "cow"), ["fourmi", "abeille", "vache"], False),
        (("ant", "bee", "cow"), ["ant", "wasp", "cow"], False),
        (("0", "1", "2"), ["1", "2", "3"], False),
        (("LABEL_0", "LABEL_1", "LABEL_2"), ["ant", "bee", "cow"], False),
        (("ant", "bee", "cow"), ["0", "1", "2"], True),
        (None, ["0", "1", "2"], True),
        (("crane", "bee", "crane"), ["crane", "bee", "crane"], True),
    ],
)
def test_without_names_to_go_by_a_kept_head_needs_its_order(labels, names, is_clear):
    source = random_weights(vit(pre_logits=8), labels=labels)
    if not is_clear:
        with pytest.raises(UserError, match="#classes=data"):
            kept_logits(source, names)
        source = weights.classes.with_classes(source, "data")
    np.testing.assert_array_equal(kept_logits(source, names)[0], outputs(source, pixels(source)))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["bee", "ant", "dog"], r"1 class.*: 'dog'\. The model has 'ant', 'bee', '蝶'"),
        (["ant", "bee", "蝶", "dog"], "1 class.*: 'dog'.* location: #classes=NAME"),
        (["Ant", "ant"], "'Ant', 'ant' share"),
        (["cat", "dog"], "2 class.* keep_head=False"),
    ],
)
def test_names_that_match_in_part_are_refused(names, message):
    with pytest.raises(UserError, match=message):
        kept_logits(random_weights(vit()), names)


@pytest.mark.parametrize("name", [*COVERING, "deit3"])
def test_adapting_to_another_size_keeps_what_the_weights_compute_there(name):
    source = random_weights(vit(**{"position_resize": "bicubic", **VARIANTS[name]}))
    variables, report = adapt(source, source.spec, (8, 20), keep_head=True)
    adapted = weights.Weights(source.spec, variables["params"], Preprocessing((8, 20)))
    np.testing.assert_allclose(outputs(adapted, pixels(adapted)), outputs(source, pixels(adapted)), atol=1e-5)
    assert bool(report.resized) == (source.spec.position == "learned" and not source.spec.position_grid)


@pytest.mark.parametrize(("name", "change"), [("dinov2", {}), ("mae", {"position": "learned"})])
@pytest.mark.parametrize("size", [(12, 12), (8, 20)])
@pytest.mark.parametrize("keeps_grid", [False, True])
def test_a_table_with_its_own_grid_can_keep_it_or_take_the_images(name, change, size, keeps_grid):
    source = random_weights(vit(**VARIANTS[name]))
    spec = source.spec.replace(**change, **{} if keeps_grid else {"position_grid": ()})
    variables, _ = adapt(source, spec, size, keep_head=True)
    adapted = weights.Weights(spec, variables["params"], Preprocessing(size))
    np.testing.assert_allclose(outputs(adapted, pixels(adapted)), outputs(source, pixels(adapted)), atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "change", "new", "dropped"),
    [
        ({}, {"pool": "patch_mean", "final_norm": "after_pool"}, ["final_norm"], ["final_norm"]),
        ({}, {"pool": "token_and_mean"}, [], []),
        ({"projection": 8}, {"projection": 0}, [], ["projection"]),
        ({"projection": 8}, {"pool": "token_and_mean"}, ["projection"], ["projection"]),
        ({"pool": "attention"}, {"pool": "mean"}, [], ["attention_pool"]),
        ({"pool": "mean"}, {"pool": "attention"}, ["attention_pool"], []),
    ],
    ids=str,
)
def test_a_new_head_may_read_the_tokens_in_another_way(keys, change, new, dropped):
    source = random_weights(vit(**keys))
    spec = source.spec.replace(**change)
    variables, report = adapt(source, spec)
    kept = {name: tree for name, tree in source.params["backbone"].items() if name not in dropped}
    assert_close(variables["params"]["backbone"], kept, 0)
    assert [report.new, report.dropped] == [["head", *(f"backbone/{x}" for x in xs)] for xs in (new, dropped)]
    assert all(
        f"{key} {getattr(source.spec, key)} -> {value}" in str(report) for key, value in change.items()
    )
    module, whole = inference.Model(source).trainable(5, **change)
    assert jax.eval_shape(module.apply, whole, pixels(source)).shape == (2, 5)
    with pytest.raises(UserError, match="but the model to train has"):
        adapt(source, spec, keep_head=True)


def test_the_tokens_cannot_change():
    source = random_weights(vit())
    with pytest.raises(UserError, match="pool=patch_mean averages"):
        adapt(source, vit(pool="mean"))
    with pytest.raises(UserError, match=r"model\.pool=mean averages"):
        adapt(random_weights(vit(pool="attention")), vit(pool="patch_mean"))
    with pytest.raises(UserError, match="registers=0"):
        adapt(source, vit(registers=4))
    with pytest.raises(UserError, match="distillation_token=False"):
        adapt(source, vit(**VARIANTS["deit"]))
