"""The commands that a missing TFDS data set prints, run as printed with TFDS's own builders."""

import functools
import http.server
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests import bucket
from tests.data import packs
from tests.data.samples import encoded, open_source, photo
from vit_jax import cli
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.errors import UserError


def printed(name, data_dir):
    with pytest.raises(UserError) as refusal:
        open_source(f"tfds:{name}", data_dir=str(data_dir))
    return [shlex.split(command) for command in re.findall("`(.*?)`", str(refusal.value))]


@pytest.fixture
def cifar_site(tmp_path, monkeypatch):
    """Sends TFDS's CIFAR-10 builder to a folder that is served on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        builder, url = tensorflow_datasets().builder_cls("cifar10"), f"http://127.0.0.1:{server.server_port}"
        real = builder._cifar_info.fget
        monkeypatch.setattr(
            builder, "_cifar_info", property(lambda b: real(b)._replace(url=f"{url}/c.tar.gz"))
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "site"
        server.shutdown()


def test_the_printed_command_downloads_and_builds(cifar_site, tmp_path, capsys):
    data_dir = tmp_path / "data sets"
    ((program, *words),) = printed("cifar10", data_dir)
    assert program == "vit-jax" and cli.main(words) == 1
    assert "cifar10 could not be downloaded" in capsys.readouterr().err

    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    files = {f"{batch}.bin": bytes([label]) * (1 + 32 * 32 * 3) for label, batch in enumerate(batches)}
    files["batches.meta.txt"] = "\n".join("abcdefghij").encode()
    packs.write(
        cifar_site,
        {"c.tar.gz": packs.tar({f"cifar-10-batches-bin/{k}": v for k, v in files.items()}, "w:gz")},
    )
    assert cli.main(words) == 0
    source = open_source("tfds:cifar10", data_dir=str(data_dir))
    np.testing.assert_array_equal(np.sort(source.splits["train"].labels()), range(5))
    assert source.class_names[5] == "f" and source.splits["train"].random_access

    (cifar_site / "c.tar.gz").unlink()
    assert cli.main(words) == 0


def resisc(root):
    return packs.write(root, {f"NWPU-RESISC45/beach/{i}.jpg": encoded(photo(i, 256, 256)) for i in range(3)})


def test_the_printed_command_says_what_to_download_by_hand(tmp_path, capsys):
    ((_, *words),) = printed("resisc45", tmp_path)
    words = [word.replace("FOLDER", f"{tmp_path}/mine") for word in words]
    for files in ({}, {"other.txt": b""}):
        packs.write(tmp_path / "mine", files)
        assert cli.main(words) == 2 and "extract it to the manual_dir" in capsys.readouterr().err
    resisc(tmp_path / "mine")
    assert cli.main(words) == 0
    assert open_source("tfds:resisc45", data_dir=str(tmp_path), holdout=0).splits["train"].count == 3


def test_imagenet_is_prepared_from_its_files(tmp_path, capsys, caplog):
    ((_, *words),) = printed("imagenet2012", tmp_path)
    assert cli.main(["data", "download", "imagenet2012", f"--data_dir={tmp_path}"]) == 2
    assert shlex.join(words) in capsys.readouterr().err
    folder = packs.write(tmp_path / "downloaded", packs.official(packs.imagenet()))
    assert cli.main([word.replace("IMAGENET_FOLDER", str(folder)) for word in words]) == 0
    assert "but ImageNet has 1,281,167" in capsys.readouterr().err + caplog.text
    assert open_source("tfds:imagenet2012", data_dir=str(tmp_path)).splits["validation"].count == 6


def test_a_package_that_a_builder_needs_is_named_before_the_download(tmp_path, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "cv2" and find(name, *rest))
    install, (_, *words) = printed("sun397/tfds", tmp_path)
    assert install == ["pip", "install", "opencv-python-headless"]
    assert cli.main(words) == 2 and shlex.join(install) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("cifar1O", "Did you mean 'cifar10"), ("eurosat/grey", "cannot build eurosat/grey")]
)
def test_an_unknown_name_is_explained(name, message, tmp_path, capsys):
    assert cli.main(["data", "download", name, f"--data_dir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_download_into_a_bucket(tmp_path):
    with bucket.serve(tmp_path) as server:

        def run(*words):
            command = [
                Path(sys.executable).with_name("vit-jax"),
                "data",
                *words,
                "--data_dir=gs://bucket/tfds",
            ]
            done = subprocess.run(command, env={**os.environ, **server.env}, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            return done.stdout

        run("download", "resisc45", f"--manual_dir={resisc(tmp_path / 'mine')}")
        assert all(name.startswith("tfds/resisc45/3.0.0/") for name in server.objects)
        assert max(server.objects, key=lambda name: server.objects[name][1]).endswith("dataset_info.json")
        assert re.search(r"2 +1 +beach", run("check", "tfds:resisc45"))
    assert not list(tmp_path.glob(".cache/tfds/*"))
