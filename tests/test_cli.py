"""The program as users type it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.runs import tiny_flags
from vit_jax import cli


def test_train_then_predict(tmp_path, capsys):
    command = [sys.executable, "-m", "vit_jax.main", *tiny_flags(), "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["eval/count"] == 355
    own_lines = ("model", "data", "devices", "steps", "rate", "Compil", "step ")
    assert [line for line in result.stderr.splitlines() if not line.startswith(own_lines)] == []

    Image.fromarray(np.eye(20, dtype=np.uint8) * 255).save(tmp_path / "a digit.png")
    assert (
        cli.main(
            [
                "predict",
                f"--weights={tmp_path}/runs/quickstart",
                "--top=10",
                "--json",
                str(tmp_path / "a digit.png"),
            ]
        )
        == 0
    )
    (entry,) = json.loads(capsys.readouterr().out)
    probabilities = [guess["probability"] for guess in entry["top"]]
    assert entry["path"].endswith("a digit.png") and all(g["label"] == str(g["index"]) for g in entry["top"])
    assert probabilities == sorted(probabilities, reverse=True) and sum(probabilities) == pytest.approx(1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--config.batch_sise=8", "Did you mean 'batch_size'"),
        ("--config.learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("--config.batch_size=many", "batch_size must be a whole number"),
        ("--config.batch_size=0", "at least 1"),
        ("--config.batch_size=30", "nearest that does is 32"),
        ("--config.batch_size", "needs a value"),
        ("--config.optimizer.learning_rate=nan", "optimizer.learning_rate must be"),
        ("--config.image_size=8x", "224x320"),
        ("--config.image_size=2", "smaller than one 4x4 patch"),
        ("--config.model.name=B16", "Did you mean 'B/16'"),
        ("--config.model.num_heads=5", "try 4"),
        ("--config.optimizer.name=adam", "Did you mean 'adamw'"),
        ("--config.optimizer.freeze=hed", "Did you mean 'head'"),
        ("--config.data.source=digit", "digits"),
        ("--config.init_from=nowhere.npz", "nowhere.npz"),
        ("--config.total_steps=None", "total_steps or epochs"),
        ("--config=quikstart", "Did you mean 'quickstart'"),
        ("--config=benchmark:modle=B/16", "Did you mean 'model'"),
        ("--config=finetune", "needs your data"),
        ("--config=missing.py", "does not exist"),
        ("--wrkdir=x", "unrecognized arguments"),
    ],
)
def test_mistakes_get_one_message_and_status_2(flags, words, tmp_path, capsys):
    assert cli.main(["train", "--config=quickstart", f"--workdir={tmp_path}", flags]) == 2
    message = capsys.readouterr().err
    assert words in message and "Traceback" not in message and "Compiling" not in message


def test_overrides_are_parsed_by_the_keys_type():
    typed = {
        "image_size": "32x48",
        "total_steps": "1e4",
        "optimizer.clip_norm": "None",
        "optimizer.freeze": "patch_embedding,block_0",
        "schedule.drop_at": "(0.5, 0.75)",
        "execution.scan": "true",
        "model.position": "none",
        "data.source": "123",
    }
    c = vit_jax.load_config("quickstart", typed)
    assert (c.image_size, c.total_steps, c.optimizer.clip_norm) == ((32, 48), 10_000, None)
    assert (c.optimizer.freeze, c.schedule.drop_at) == (("patch_embedding", "block_0"), (0.5, 0.75))
    assert (c.execution.scan, c.model.position, c.data.source) == (True, "none", "123")
    with pytest.raises(AttributeError, match="batch_size"):
        c.batch_sise = 1


def test_a_users_config_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "def get_config(steps=5):\n    return {'total_steps': 10 // steps, 'model': {'name': 'S/16'}}\n"
    )
    config = vit_jax.load_config(f"{path}:steps=2")
    assert (config.total_steps, config.model.name, config.mesh.fsdp) == (5, "S/16", 1)
    with pytest.raises(vit_jax.UserError, match="line 2: ZeroDivisionError"):
        vit_jax.load_config(f"{path}:steps=0")
