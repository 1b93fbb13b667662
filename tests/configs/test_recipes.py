"""The papers' configs hold the papers' values, and say truly where they come from."""

import json
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.configs import catalogue
from tests.configs.catalogue import load
from vit_jax import UserError, cli, configs
from vit_jax.experiment import inputs
from vit_jax.experiment.recipe import read_recipe
from vit_jax.models import model_spec
from vit_jax.settings import provenance, schema, sweep_format

OURS = {"benchmark", "cifar10", "families", "family_member", "fashion_mnist", "finetune", "finetune_adamw"}
OURS |= {
    "finetune_lora",
    "fast:dataset=fashion_mnist",
    "fast:dataset=cifar10",
    "fast:dataset=cifar10,conv=short",
    "fast:dataset=cifar10,conv=long",
    "ssl_adapt",
}


@pytest.mark.parametrize("text", catalogue.VARIANTS)
def test_provenance(text):
    text = "fast:dataset=fashion_mnist" if text == "fast" else text
    about, name = load(text).about, text.partition(":")[0]
    assert about.summary
    assert set(about.assumed) <= set(schema.keys())
    assert not (about.assumed and about.published)
    if not {name, text} & OURS and "quickstart" not in name:
        assert about.source
        assert about.status == provenance.NOT_RERUN
    for run in catalogue.runs(text):
        assert set(run.about.assumed) <= set(about.assumed)
        if run.data.source == "tfds:imagenet2012":
            assert run.data.test_split == "validation"
            assert (run.data.validation_split or "train").startswith("train")


@pytest.mark.parametrize(
    ("arguments", "epochs", "rate", "decay", "weight_decay", "dropout", "clip"),
    [
        ("model=B/32,dataset=jft", 7, 8e-4, "linear", 0.1, 0.0, None),
        ("model=vit-l_16,dataset=jft,epochs=14", 14, 4e-4, "linear", 0.1, 0.0, None),
        ("model=H/14,dataset=jft", 14, 3e-4, "linear", 0.1, 0.0, None),
        ("model=R101x1,dataset=jft", 7, 8e-4, "linear", 0.1, 0.0, None),
        ("model=R50+L/32,dataset=jft", 7, 2e-4, "linear", 0.1, 0.0, None),
        ("model=L/32,dataset=imagenet21k,epochs=30", 30, 1e-3, "linear", 0.03, 0.1, None),
        ("model=L/16", 300, 3e-3, "cosine", 0.3, 0.1, 1.0),
    ],
)
def test_table_3(arguments, epochs, rate, decay, weight_decay, dropout, clip):
    recipe = read_recipe(f"pretrain:{arguments}")
    optimizer, schedule = recipe.optimizer, recipe.schedule
    assert (recipe.batch_size, schedule.warmup_steps, recipe.image_size) == (4096, 10_000, (224, 224))
    assert (recipe.epochs, optimizer.peak_rate(4096), schedule.decay) == (epochs, rate, decay)
    assert (optimizer.weight_decay, recipe.model().dropout or 0.0, optimizer.clip_norm) == (
        weight_decay,
        dropout,
        clip,
    )
    assert not {"optimizer.learning_rate", "epochs"} & set(recipe.values["about"]["assumed"])


@pytest.mark.parametrize(
    ("text", "key", "rate"),
    [
        ("pretrain:model=R200x3,dataset=jft,epochs=14", "optimizer.learning_rate", 6e-4),
        ("pretrain:model=H/14,dataset=imagenet21k", "optimizer.learning_rate", 1e-3),
        ("pretrain:model=R152x2,dataset=jft,epochs=14", "epochs", 6e-4),
        ("pretrain:epochs=90", "epochs", 3e-3),
        ("moco_v3:model=L", "optimizer.learning_rate", 1.5e-4),
        ("moco_v3:epochs=600", "optimizer.weight_decay", 1.5e-4),
        ("moco_v3:objective=byol", "optimizer.learning_rate", 1e-4),
    ],
)
def test_what_no_table_lists_borrows_the_nearest_row_and_says_so(text, key, rate):
    config = load(text)
    assert key in config.about.assumed
    assert not config.about.published
    assert config.optimizer.learning_rate == rate


@pytest.mark.parametrize(
    ("dataset", "steps", "rates", "split"),
    [
        ("imagenet", 20_000, [0.003, 0.01, 0.03, 0.06], "train[99%:]"),
        ("cifar100", 10_000, [0.001, 0.003, 0.01, 0.03], "train[98%:]"),
        ("pets", 500, [0.001, 0.003, 0.01, 0.03], "train[90%:]"),
    ],
)
def test_table_4(dataset, steps, rates, split):
    runs = catalogue.runs(f"transfer_rates:dataset={dataset}")
    assert [run.optimizer.learning_rate for run in runs] == rates
    for run in runs:
        assert (run.total_steps, run.batch_size, run.image_size) == (steps, 512, 384)
        assert (run.optimizer.name, run.optimizer.clip_norm, run.optimizer.weight_decay) == ("sgd", 1, 0)
        assert run.data.validation_split == split


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("transfer_high_res:model=L/16", {"image_size": 512, "optimizer.polyak": 0.9999}),
        ("transfer_high_res:model=H/14", {"image_size": 518, "total_steps": 20_000}),
        ("bit_transfer:dataset=cifar10", {"image_size": 128, "total_steps": 10_000, "augment.mixup": 0.1}),
        ("bit_transfer:dataset=pets", {"image_size": 384, "total_steps": 500, "augment.mixup": 0}),
        ("bit_transfer:model=R152x4", {"image_size": 480, "total_steps": 20_000}),
        ("bit_transfer:dataset=own,examples=19999,tiny_images=True", {"image_size": 128, "total_steps": 500}),
        ("big_vision_s16", {"optimizer.weight_decay": pytest.approx(0.1), "data.train_split": "train[:99%]"}),
        ("moco_v3:model=ViT-S", {"model.name": "MoCo-S/16", "objective.freeze_patches": True}),
        ("moco_v3:model=ViT-BN-L/7", {"model.name": "BN-L/7", "schedule.warmup_epochs": 40}),
        ("moco_v3:model=ResNet-50,epochs=1000", {"optimizer.name": "lars", "objective.momentum": 0.996}),
        ("moco_finetune:model=L", {"epochs": 100, "model.drop_path": 0.5}),
        ("mae_finetune:model=H/14", {"epochs": 50, "model.drop_path": 0.3, "optimizer.layer_decay": 0.75}),
        ("dino:epochs=300", {"objective.learn_prototype_lengths": True}),
        ("dino:epochs=300,model=B/16", {"objective.learn_prototype_lengths": False}),
        ("dino", {"objective.learn_prototype_lengths": False}),
        ("dinov2", {"optimizer.learning_rate": pytest.approx(4e-3 * 2**0.5), "augment.min_area": 0.32}),
        ("lejepa", {"optimizer.learning_rate": 2e-3, "batch_size": 256, "objective.view_count": 4}),
        ("moco_transfer:dataset=flowers", {"optimizer.weight_decay": 0.3, "augment.randaugment_ops": 0}),
        ("masked_patch", {"total_steps": 1_000_000, "optimizer.learning_rate": 2e-4}),
    ],
)
def test_other_recipes(text, expected):
    assert {key: load(text)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "peak"),
    [("moco_v3", 2.4e-3), ("deit", 1e-3), ("pretrain:model=R50x1,dataset=jft,optimizer=sgd", 0.48)],
)
def test_rates_scale_with_the_batch(text, peak):
    recipe = read_recipe(text)
    assert recipe.optimizer.peak_rate(recipe.batch_size) == pytest.approx(peak)


def test_studies_have_the_papers_rows():
    assert len(catalogue.runs("vit_study:name=scaling")) == 18
    assert len(catalogue.runs("vit_study:name=positions")) == 8
    subsets = catalogue.runs("vit_study:name=data_size")
    assert {run.total_steps for run in subsets} == {round(7 * 303e6 / 4096)}
    assert all(run.early_stopping for run in subsets)
    runs = catalogue.runs("vit_study:name=datasets,imagenet21k=PATH,jft=PATH")
    assert {(run.data.source, run.data.num_classes, run.data.train_split) for run in runs} == {
        ("tfds:imagenet2012", 1000, "train[:99%]"),
        ("PATH", 21_843, None),
        ("PATH", 18_291, None),
    }


@pytest.mark.parametrize("text", ["moco_v3", "moco_study:name=rate"])
def test_a_published_result_survives_only_changes_that_cannot_affect_it(text, tmp_path):
    published = load(text).about.published
    assert published
    for harmless in ({"mesh.fsdp": 4}, {"seed": 1}, {"microbatch_size": 64}, {"batch_size": "4096"}):
        assert configs.load_config(text, harmless).about.published == published
    for change in ({"batch_size": 64}, {"total_steps": 10}, {"data.source": "digits"}, {"model.depth": 1}):
        assert not configs.load_config(text, change).about.published
    (tmp_path / "config.json").write_text(json.dumps(configs.as_json(load(text))))
    assert configs.load_config(tmp_path / "config.json").about.published == published


def test_a_config_changed_in_python_loses_its_published_result(tmp_path):
    config = configs.load_config("moco_v3")
    config.optimizer.weight_decay = 0.2
    assert not read_recipe(config).values["about"]["published"]
    (tmp_path / "mine.py").write_text(
        "from vit_jax.configs import pretrain\n"
        "def get_config():\n    config = pretrain.get_config()\n    config.epochs = 3\n    return config\n"
    )
    assert not configs.load_config(tmp_path / "mine.py").about.published


def test_a_run_may_resume_across_every_key_that_leaves_a_result_standing():
    assert set(provenance.NEUTRAL) <= set(inputs.OPERATIONAL)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("pretrain:dataset=imagenet-21k", "imagenet21k"),
        ("pretrain:model=B16", "B/16"),
        ("moco_v3:objective=simclear", "simclr"),
        ("transfer_high_res:model=B/16", "L/16"),
        ("moco_finetune:model=R50", "transfer"),
        ("vit_study:name=position", "positions"),
    ],
)
def test_a_wrong_argument_names_the_cure(text, cure):
    with pytest.raises(UserError, match=cure):
        configs.load_config(text)


def test_list_configs(capsys):
    assert cli.main(["list", "configs", "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert list(rows) == configs.names()
    assert rows["vit_study"]["sweep"] and not rows["pretrain"]["sweep"]
    assert rows["pretrain"]["arguments"]["model"] == "B/16"
    assert cli.main(["list", "configs", "moco_finetune"]) == 0
    assert "83.2%" in capsys.readouterr().out


def test_a_list_is_remembered_without_jax_until_the_code_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    commands = [["list", "configs", "quickstart"], ["list", "keys", "mesh"], ["list", "models", "Ti/16"]]
    assert not any(map(cli.main, commands))
    original = pathlib.Path(cli.__file__).parents[1]
    package = shutil.copytree(original, tmp_path / "vit_jax")

    def in_the_copy(commands):
        script = f"import sys, vit_jax.cli as c; [*map(c.main, {commands})]; print('jax' in sys.modules)"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert in_the_copy(commands) == f"{capsys.readouterr().out}False\n"
    recipe = package / "configs/quickstart.py"
    recipe.write_text(recipe.read_text().replace("A tiny ViT", "An edited ViT"))
    assert "An edited ViT" in in_the_copy(commands[:1])


def test_a_users_config_is_listed_as_it_is_now(tmp_path, capsys):
    for summary in ("First.", "Second."):
        (tmp_path / "own.py").write_text(f"def get_config(): return {{'about': {{'summary': {summary!r}}}}}")
        assert cli.main(["list", "configs", str(tmp_path / "own.py")]) == 0
        assert summary in capsys.readouterr().out


DOCS = pathlib.Path(__file__).parents[2] / "docs"


def test_the_manual_names_every_config():
    text = (DOCS / "configs.md").read_text()
    assert not set(configs.names()) - set(re.findall(r"`(\w+)`", text))


def test_the_configs_in_the_table_of_the_papers_load():
    named = re.findall(r"`(\w+:\w+=[^` ]+)`", (DOCS / "papers.md").read_text().replace("=NAME", "=dtd"))
    assert len(named) > 20
    for text in named:
        load(text)


def test_overriding_epochs_is_not_outranked_by_a_configs_steps():
    assert read_recipe(configs.load_config("finetune", {"epochs": "2"})).steps(1600)[0] == 200
    assert read_recipe(configs.load_config("finetune", {"epochs": 2, "total_steps": 7})).steps(1600)[0] == 7
    swept = sweep_format.sweep("finetune", sweep_format.grid({"epochs": [1, 2]}))
    trials = sweep_format.expand(configs.load_config(swept))
    assert [read_recipe(trial.config).steps(1600)[0] for trial in trials] == [100, 200]


def test_crops_and_rates_follow_the_authors_code():
    areas = {"big_vision_s16": 0.05, "pretrain": 0.05, "deit": 0.08, "moco_v3": 0.08}
    assert {name: configs.load_config(name).augment.min_area for name in areas} == areas
    recipe = read_recipe("moco_transfer")
    assert recipe.optimizer.peak_rate(recipe.batch_size) == pytest.approx(3e-4 * 1024 / 512)


@pytest.mark.parametrize(("name", "weights_of"), [("BN-B/16", "MoCo-B/16"), ("MoCo-S/16", "S/16")])
def test_a_name_that_the_weights_contradict_is_refused(name, weights_of):
    recipe = read_recipe(configs.load_config("finetune", {"model.name": name}))
    with pytest.raises(UserError, match="the weights decide"):
        recipe.model(model_spec(weights_of))
