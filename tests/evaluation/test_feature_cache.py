"""One cache of features behind `fit`, `eval`, `predict`, `embed` and `vit_jax.load`."""

import contextlib
import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

import vit_jax
from tests import runs
from tests.evaluation.support import random_weights, refusal, run_eval, write_colours, write_image
from tests.trees import randomised
from vit_jax import UserError, cache, data, features, inference, weights
from vit_jax.cli import main
from vit_jax.data import images
from vit_jax.evaluation.frozen import Frozen
from vit_jax.evaluation.imagenet import _Unframed
from vit_jax.forward import Forward
from vit_jax.inference import Model
from vit_jax.models import Classifier, Execution, model_spec


@pytest.fixture(autouse=True)
def computed(tmp_path, monkeypatch):
    """An empty cache. Calling this gives the images that a backbone has run on since the last call."""
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("VIT_JAX_FEATURES_GB")
    counts, run = [], Forward.on_images
    monkeypatch.setattr(Forward, "on_images", lambda *given: counts.append(len(given[2])) or run(*given))
    return lambda: sum(counts.pop() for _ in list(counts))


@pytest.fixture
def paths():
    return [str(write_image(pathlib.Path(f"{number}.png"), number)) for number in range(11)]


def test_every_command_uses_the_features_of_fit_and_gives_the_same(exported, computed, capsys, monkeypatch):
    folder = write_colours(pathlib.Path("photos"), {"train": 5, "test": 3})
    files = sorted(map(str, folder.glob("*/*/*.png")))
    vit_jax.fit(exported, folder, "run", {"execution.dtype": "float32"})
    assert computed() == 24

    def results():
        assert main(["embed", f"--weights={exported}", "--out=f.npz", *files]) == 0
        with np.load("f.npz") as saved:
            embedded = saved["features"]
        tops = vit_jax.load("run").predict(files)
        return (
            embedded,
            [[each["probability"] for each in top] for top in tops],
            run_eval(capsys, "run", folder)["loss"],
            run_eval(capsys, exported, folder)["loss"],  # Another head on the same backbone.
            run_eval(capsys, exported, folder, "--protocol=knn", "--neighbours=3")["confusion"],
            run_eval(capsys, exported, folder, "--protocol=fewshot", "--shots=2")["accuracy"],
        )

    cached = results()
    assert computed() == 0
    monkeypatch.setenv("VIT_JAX_FEATURES_GB", "0")
    for ours, uncached in zip(cached, results(), strict=True):
        np.testing.assert_allclose(ours, uncached, rtol=1e-4, atol=1e-5)
    assert computed() > 4 * 24


def test_cached_new_and_unreadable_images_keep_their_places(paths, computed, monkeypatch):
    monkeypatch.setattr(inference, "_BATCH_SIZE", 2)
    monkeypatch.setattr(features, "_MOST_WAITING", 2)
    model = Model(random_weights(3, pre_logits=5))
    pixels = np.stack([images.prepare(path, model.weights.preprocessing) for path in paths]) / 127.5 - 1
    expected = model.module.apply(model.variables, pixels, method="features")[1]
    model.features([*paths[1:6], *paths[7:10]])
    assert computed() == 8
    np.testing.assert_allclose(model.features(paths, "pre_logits"), expected, atol=1e-5)
    assert computed() == 3

    pathlib.Path(paths[2]).write_bytes(pathlib.Path(paths[2]).read_bytes()[:60])  # Its header is sound.
    pathlib.Path(paths[3]).write_text("no picture")
    results, best = list(model.stream(paths, 1)), model.logits(pixels).max(axis=1, keepdims=True)
    assert [str(error).split()[0] for error in results[2:4]] == paths[2:4] and computed() == 0
    probabilities = 1 / np.exp(model.logits(pixels) - best).sum(axis=1)
    found = [top[0]["probability"] for top in results[:2] + results[4:]]
    np.testing.assert_allclose(found, np.delete(probabilities, [2, 3]), rtol=1e-4)


def test_nothing_that_changes_the_features_shares_them(paths, computed):
    loaded = random_weights(3)

    def reading(**changes):
        return dataclasses.replace(loaded, preprocessing=dataclasses.replace(loaded.preprocessing, **changes))

    for model in (
        Model(loaded),
        Model(loaded, "bfloat16_matmul"),
        Model(loaded, "bfloat16"),
        Model(loaded, "int8"),
        Model(random_weights(3, seed=1)),
        Model(dataclasses.replace(loaded, spec=loaded.spec.replace(num_heads=4))),
        Model(reading(mean=(0.4,))),
        Model(reading(crop_fraction=0.8)),
        Model(loaded, pixel_range=(0, 4095)),
    ):
        model.features(paths)
        assert computed() == 11
    Model(reading(mean=(0.5,) * 3)).features([shutil.copy(path, f"copy-{path}") for path in paths])
    assert computed() == 0


def test_int8_and_merged_tokens_reach_the_model_and_have_their_own_features(paths, computed):
    spec = random_weights(0).spec.replace(depth=2)  # Merging in the last block changes no class token.
    shapes = jax.eval_shape(Classifier(spec, 0).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    loaded = weights.Weights(spec, randomised(shapes["params"], 0), data.Preprocessing((8, 8)))
    weights.export(loaded, "hf", "model")
    pixels = np.stack([images.prepare(path, loaded.preprocessing) for path in paths]) / np.float32(127.5) - 1
    found = []
    for dtype, merged in (("float32", 0), ("float32", 1), ("int8", 1)):
        flags = [f"--dtype={dtype}", f"--merge_tokens={merged}"]
        assert main(["embed", "--weights=model", "--out=f.npz", *flags, *paths]) == 0 and computed() == 11
        found.append(vit_jax.load("model", dtype=dtype, merge_tokens=merged).features(paths))
        assert computed() == 0
        module = Classifier(spec.replace(merge_tokens=merged), 0, Execution(dtype))
        np.testing.assert_allclose(found[-1], jax.jit(module.apply)(loaded.variables, pixels), atol=1e-4)
    assert np.abs(np.diff(found, axis=0)).max(axis=(1, 2)).min() > 1e-3
    with pytest.raises(UserError, match="merge_tokens"):
        vit_jax.load("model", merge_tokens=-1)


def test_fit_eval_and_inspect_follow_merging(computed, capsys):
    spec = random_weights(0).spec.replace(depth=2)
    shapes = jax.eval_shape(Classifier(spec, 0).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    weights.export(
        weights.Weights(spec, randomised(shapes["params"], 0), data.Preprocessing((8, 8))), "hf", "model"
    )
    folder = write_colours(pathlib.Path("photos"), {"train": 5, "test": 3})
    fitted = vit_jax.fit("model", folder, "run", {"execution.dtype": "float32", "model.merge_tokens": "1"})
    assert computed() == 24 and vit_jax.load("run").weights.spec.merge_tokens == 1
    assert run_eval(capsys, "run", folder)["loss"] == pytest.approx(fitted["eval/loss"], rel=1e-3)
    assert computed() == 0
    run_eval(capsys, "run", folder, "--config.model.merge_tokens=0")
    assert computed() == 9
    assert main(["inspect", "--weights=run", "--out=figures", "--json", str(folder / "test")]) == 0
    assert "merged" in json.loads(capsys.readouterr().out)["skipped"]["attention"]


def test_edited_variables_are_used_and_leave_the_cache_true(paths):
    edited, fresh = Model(random_weights(0)), Model(random_weights(0))
    edited.features(paths[:8])
    edited.variables["params"]["backbone"]["final_norm"]["bias"] += 100
    np.testing.assert_allclose(edited.features(paths), fresh.features(paths) + 100, atol=1e-4)


def test_a_resnet_has_no_tokens_to_merge(monkeypatch):
    loaded = dataclasses.replace(random_weights(0), spec=model_spec("R50x1"))
    monkeypatch.setattr(inference, "read_weights", lambda *_: loaded)
    with pytest.raises(UserError, match="cannot merge tokens"):
        vit_jax.load("resnet", merge_tokens=4)


def test_a_store_that_reads_files_its_own_way_has_its_own_features(colours, computed):
    frozen, split = Frozen(random_weights(0)), data.open_source(data.SourceSpec(str(colours))).splits["test"]
    for kind, new in ((type(split.store), 21), (_Unframed, 21), (_Unframed, 0)):
        split.store.__class__ = kind
        features.whole(lambda split: frozen.features(split, "pooled"), split)
        assert computed() == new


def test_a_few_images_neither_hash_the_weights_nor_touch_the_disk(paths, monkeypatch):
    monkeypatch.delattr(features.Extractor, "_identity")
    Model(random_weights(3)).predict(paths[:7])
    assert not pathlib.Path("cache/features").exists()


def test_the_oldest_values_make_room_and_a_huge_job_only_reads():
    def job(name, count):
        keys = [f"{name} {number}".encode() for number in range(count)]
        with contextlib.closing(cache.Table("features", 200_000, count)) as table:
            found = sum(table.get(key) == key.ljust(1500) for key in keys)
            for key in keys:
                table.put({key: key.ljust(1500)})
        assert table.path.stat().st_size <= 200_000 and table.path.stat().st_mode & 0o077 == 0
        return found

    assert [job(name, 40) for name in "abcdd"] == [0, 0, 0, 0, 40]
    assert [job("huge", 100), job("huge", 100), job("d", 40), job("a", 40)] == [0, 0, 40, 0]


def test_a_cache_that_cannot_be_used_only_costs_time(paths, computed):
    model, path = Model(random_weights(3)), pathlib.Path("cache/features/features.sqlite")
    expected = model.features(paths)
    path.write_bytes(b"damaged" * 1000)
    for new in (22, 11, 0):  # The damaged file is replaced.
        np.testing.assert_array_equal(model.features(paths), expected)
        assert computed() == new
    shutil.rmtree("cache")
    pathlib.Path("cache").write_text("not a folder")
    np.testing.assert_array_equal(model.features(paths), expected)


def test_a_bad_limit_is_refused(paths, capsys, monkeypatch):
    weights.export(random_weights(3), "hf", "model")
    monkeypatch.setenv("VIT_JAX_FEATURES_GB", "lots")
    assert "VIT_JAX_FEATURES_GB" in refusal(capsys, "predict", "--weights=model", *paths)


@pytest.mark.slow
def test_two_hosts_score_together_as_one_does(exported, colours, capsys):
    flags = [f"--coordinator=127.0.0.1:{runs.free_port()}", "--num_processes=2", "--config.batch_size=16"]
    command = ["eval", f"--weights={exported}", f"--data={colours}", "--json", *flags]
    hosts = [runs.start(*command, f"--process_id={number}") for number in range(2)]
    (printed, errors), _ = (host.communicate(timeout=600) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0], errors
    together, alone = json.loads(printed[printed.index("{") :]), run_eval(capsys, exported, colours)
    assert together["confusion"] == alone["confusion"]
    assert together["loss"] == pytest.approx(alone["loss"], rel=1e-4)
