"""The other runtimes' side of `benchmarks.inference`. Each gives the pooled features of normalised images."""

import functools
import importlib.metadata
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import turns

Runner = Callable[[np.ndarray], np.ndarray]


def cached(path: Path, write: Callable[[Path], Any]) -> Path:
    if not path.exists():
        write(partial := path.with_suffix(".partial.onnx"))
        partial.replace(path)
    return path


def torch_model(name: str, size: int) -> Any:
    import torch
    import transformers

    class Pooled(torch.nn.Module):
        def __init__(self, backbone: torch.nn.Module) -> None:
            super().__init__()
            self.backbone = backbone

        def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
            return self.backbone(pixel_values).last_hidden_state[:, 0]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    backbone = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa")
    backbone.pooler = None
    # DINOv2 would interpolate its position table at every call.
    embeddings, config = backbone.embeddings, backbone.config
    tokens = torch.empty(1, 1 + (size // config.patch_size) ** 2, config.hidden_size)
    table = embeddings.interpolate_pos_encoding(tokens, size, size).detach()
    embeddings.position_embeddings = torch.nn.Parameter(table)
    return Pooled(backbone).eval()


class Peers:
    """A runner is named by its runtime, its setting, and whose ONNX export it runs, if any."""

    def __init__(self, work: dict[str, Any]) -> None:
        self.work, self.folder = work, Path(work["folder"])
        self.batches = np.load(work["batches"], mmap_mode="r")
        self.first = np.array(self.batches[0])
        self.runners: dict[tuple[str, ...], Runner] = {}
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self.folder / "inductor"))

    def versions(self, packages: list[str]) -> str:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)

    def time(self, name: list[str], steps: int) -> list[float]:
        return turns.timed(functools.partial(self.runner(*name), self.first), steps)

    def features(self, name: list[str]) -> list[list[float]]:
        return np.concatenate([self.runner(*name)(np.array(batch)) for batch in self.batches]).tolist()

    def runner(self, *name: str) -> Runner:
        if name not in self.runners:
            self.runners[name] = getattr(self, name[0])(*name[1:])
        return self.runners[name]

    @functools.cached_property
    def model(self) -> Any:
        return torch_model(self.work["model"], self.first.shape[-1])

    def graph(self, exporter: str) -> Path:
        def write(path: Path) -> None:
            import torch

            example = (torch.from_numpy(self.first),)
            torch.onnx.export(self.model, example, path, external_data=False, verbose=False)

        if exporter in self.work["exports"]:
            return Path(self.work["exports"][exporter])
        version = importlib.metadata.version("torch")
        return cached(self.folder / f"torch-{version}-batch{len(self.first)}.onnx", write)

    def onnxruntime(self, setting: str, exporter: str) -> Runner:
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        onnxruntime.disable_telemetry_events()
        path = self.graph(exporter)
        if setting.startswith("int8"):
            name = f"{path.stem}-{zlib.crc32(path.read_bytes()):08x}-{setting}-{onnxruntime.__version__}.onnx"
            how = dict(op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=setting != "int8")
            path = cached(self.folder / name, functools.partial(quantize_dynamic, path, **how))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.work["cores"]
        options.add_free_dimension_override_by_name("batch", len(self.first))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda pixels: session.run(None, {"pixel_values": pixels})[0]

    def openvino(self, setting: str, exporter: str) -> Runner:
        sys.modules["openvino_telemetry"] = None  # Without it, OpenVINO reports nothing to its makers.
        import openvino

        core = openvino.Core()
        model = core.read_model(self.graph(exporter))
        model.reshape(list(self.first.shape))
        threads = {"INFERENCE_NUM_THREADS": self.work["cores"], "ENABLE_HYPER_THREADING": True}
        request = core.compile_model(model, "CPU", threads).create_infer_request()
        return lambda pixels: request.infer([pixels], share_inputs=True)[0]

    def torch(self, setting: str) -> Runner:
        import torch

        from benchmarks import torch_baseline

        torch.set_num_threads(self.work["cores"])
        _, forward = torch_baseline.in_setting(self.model, setting, {"device": "cpu", "train": False})
        return lambda pixels: forward(torch.from_numpy(pixels)).float().numpy()


if __name__ == "__main__":
    turns.serve(Peers)
