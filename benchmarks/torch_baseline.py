"""PyTorch's side of `against_torch`, in a process of its own so that it may use another interpreter."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import turns


def create_model(work: dict[str, Any]) -> tuple[torch.nn.Module, str]:
    """`transformers` on a CPU, and `timm` on a GPU. Both use fused attention."""
    spec = work["spec"]
    if work["device"] == "cpu":
        import transformers

        config = transformers.ViTConfig(
            hidden_size=spec["width"],
            num_hidden_layers=spec["depth"],
            num_attention_heads=spec["num_heads"],
            intermediate_size=spec["mlp_dim"],
            patch_size=spec["patch_size"],
            num_labels=1000,
            attn_implementation="sdpa",
        )
        return transformers.ViTForImageClassification(config), f"transformers {transformers.__version__}"
    import timm

    model = timm.models.VisionTransformer(
        patch_size=spec["patch_size"],
        embed_dim=spec["width"],
        depth=spec["depth"],
        num_heads=spec["num_heads"],
        mlp_ratio=spec["mlp_dim"] / spec["width"],
    )
    return model.cuda(), f"timm {timm.__version__}"


def compile_in_place(model: torch.nn.Module, mode: str, work: dict[str, Any]) -> None:
    if work["device"] == "cuda":
        model.compile(mode="default" if mode == "compile" else mode)
    elif not work["train"]:
        # Freezing makes the weights constants, which are then packed for oneDNN once.
        torch._inductor.config.freezing = True
        model.compile()
    else:  # The blocks share one compiled function, which saves minutes of compiling on a small CPU.
        for block in (module for module in model.modules() if type(module).__name__ == "ViTLayer"):
            block.compile()


def in_setting(
    model: torch.nn.Module, setting: str, work: dict[str, Any]
) -> tuple[torch.nn.Module, Callable[[torch.Tensor], Any]]:
    """A copy of the model, and its forward pass.

    `setting` is float32, autocast or bfloat16 (weights and all). It may end in +compile, or on a GPU in
    +reduce-overhead or +max-autotune, which also use CUDA graphs.
    """
    precision, _, mode = setting.partition("+")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = copy.deepcopy(model).to(dtype).train(work["train"])
    if mode:
        compile_in_place(model, mode, work)
    autocast = torch.autocast(work["device"], torch.bfloat16, enabled=precision == "autocast")

    def forward(images: torch.Tensor) -> Any:
        if work["device"] == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.inference_mode(not work["train"]), autocast:
            result = model(images.to(dtype))
        return getattr(result, "logits", result)

    return model, forward


def create_step(model: torch.nn.Module, setting: str, work: dict[str, Any]) -> Callable[[], torch.Tensor]:
    model, forward = in_setting(model, setting, work)
    images = torch.randn(work["batch"], 3, 224, 224, device=work["device"])
    labels = torch.randint(1000, (work["batch"],), device=work["device"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(images).float(), labels)
        loss.backward()
        optimizer.step()
        return loss

    return train if work["train"] else lambda: forward(images).sum()


class Baseline:
    def __init__(self, work: dict[str, Any]) -> None:
        torch.set_float32_matmul_precision("high" if work["device"] == "cuda" else "highest")  # As JAX does.
        model, self.source = create_model(work)
        self.steps = {setting: create_step(model, setting, work) for setting in work["settings"]}

    def library(self) -> str:
        return f"{self.source} on torch {torch.__version__}"

    def time(self, setting: str, steps: int) -> list[float]:
        return turns.timed(self.steps[setting], steps, torch.Tensor.item)  # That waits for the GPU.


if __name__ == "__main__":
    turns.serve(Baseline)
