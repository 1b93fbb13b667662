"""The Hub's real client against a loopback server that fails now and then."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http as http

from tests.weights.examples import random_weights, vit
from vit_jax import UserError, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import RunFailed

PROCESSOR, MEAN = "preprocessor_config.json", (0.1, 0.2, 0.3)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        content = path.read_bytes() if path.is_file() else b""
        status = self.server.fault(self.command, path.name) or (200 if content else 404)
        self.send_response(status)
        if status in (200, 404):
            self.send_header("X-Repo-Commit", "a" * 40)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content) * (status == 200)))
        self.end_headers()
        if self.command == "GET" and status == 200:
            self.wfile.write(content)

    do_GET = do_HEAD = answer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = random_weights(vit())
    model = weights.Weights(model.spec, model.params, Preprocessing(model.preprocessing.size, mean=MEAN))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.fault = weights.export(model, "hf", tmp_path / "model"), lambda *_: None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(http, "time", SimpleNamespace(**vars(http.time) | {"sleep": lambda _: None}))
        monkeypatch.setattr("vit_jax.weights.files.folders._PAUSES", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def mean():
    return weights.read("hf:owner/model").preprocessing.mean


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_short_fault_is_retried(hub, method):
    faults = [503, 429]
    hub.fault = lambda *request: request == (method, PROCESSOR) and faults and faults.pop()
    assert mean() == pytest.approx(MEAN) and not faults


@pytest.mark.parametrize("name", [PROCESSOR, "config.json", "model.safetensors"])
@pytest.mark.parametrize(("method", "status"), [("HEAD", 503), ("HEAD", 429), ("GET", 500)])
def test_a_lasting_fault_fails_as_one_that_may_pass(hub, name, method, status):
    hub.fault = lambda *request: request == (method, name) and status
    with pytest.raises(RunFailed, match=rf"{name} of hf:owner/model .* answered {status}.* rerun"):
        mean()
    hub.fault = lambda *_: None
    assert mean() == pytest.approx(MEAN)


@pytest.mark.parametrize("name", ["adapter_config.json", "processor_config.json"])
def test_a_rare_file_is_not_taken_for_absent_before_the_weights_are_cached(hub, name):
    hub.fault = lambda _, asked: asked == name and 503
    with pytest.raises(RunFailed, match=name):
        mean()


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_taken_for_an_absent_file(hub, status):
    hub.fault = lambda _, name: name == PROCESSOR and status
    with pytest.raises(UserError, match=f"answered {status}"):
        mean()


def test_a_file_that_is_really_absent_stays_absent_while_the_hub_is_down(hub):
    (hub.folder / PROCESSOR).unlink()
    for fault in (None, 503):
        hub.fault = lambda *_, fault=fault: fault
        assert mean() == pytest.approx(MEAN)  # From the export's note.


@pytest.mark.parametrize("offline", [False, True])
def test_a_model_that_another_program_cached_loads_while_the_hub_is_down(hub, offline, monkeypatch):
    tensors = safetensors.torch.load_file(hub.folder / "model.safetensors")
    torch.save(tensors, hub.folder / "pytorch_model.bin")
    for name in ("config.json", PROCESSOR, "pytorch_model.bin"):
        huggingface_hub.hf_hub_download("owner/model", name)
    hub.fault = lambda *_: 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert mean() == pytest.approx(MEAN)
    with pytest.raises(UserError if offline else RunFailed, match="not in the local cache"):
        weights.read("hf:owner/other")
