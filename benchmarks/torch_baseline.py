"""PyTorch's side of `against_torch`, in a process of its own so that it may use another interpreter.

It reads the work from its argument, as JSON. Each line on stdin names a setting and a number of steps. It
runs those, and prints the seconds they took, by the clock and of CPU time.
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch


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


def compile_in_place(model: torch.nn.Module, work: dict[str, Any]) -> None:
    if work["device"] == "cuda":
        model.compile()
    elif not work["train"]:
        # Freezing makes the weights constants, which are then packed for oneDNN once.
        torch._inductor.config.freezing = True
        model.compile()
    else:  # The blocks share one compiled function, which saves minutes of compiling on a small CPU.
        for block in (module for module in model.modules() if type(module).__name__ == "ViTLayer"):
            block.compile()


def create_step(model: torch.nn.Module, setting: str, work: dict[str, Any]) -> Callable[[], torch.Tensor]:
    """`setting` is float32, autocast or bfloat16 (weights and all), and may end in +compile."""
    precision, _, compiled = setting.partition("+")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = copy.deepcopy(model).to(dtype).train(work["train"])
    if compiled:
        compile_in_place(model, work)
    images = torch.randn(work["batch"], 3, 224, 224, device=work["device"], dtype=dtype)
    labels = torch.randint(1000, (work["batch"],), device=work["device"])
    autocast = torch.autocast(work["device"], torch.bfloat16, enabled=precision == "autocast")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)

    def logits() -> torch.Tensor:
        result = model(images)
        return getattr(result, "logits", result)

    def infer() -> torch.Tensor:
        with torch.inference_mode(), autocast:
            return logits().sum()

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        with autocast:
            loss = torch.nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        optimizer.step()
        return loss

    return train if work["train"] else infer


def main() -> None:
    work = json.loads(sys.argv[1])
    torch.set_float32_matmul_precision("high" if work["device"] == "cuda" else "highest")  # As JAX does.
    model, library = create_model(work)
    steps = {setting: create_step(model, setting, work) for setting in work["settings"]}
    print(f"{library} on torch {torch.__version__}", flush=True)
    for setting, count in map(str.split, sys.stdin):
        start = time.perf_counter(), time.process_time()
        for _ in range(int(count)):
            result = steps[setting]()
        result.item()  # Waits for the GPU.
        print(time.perf_counter() - start[0], time.process_time() - start[1], flush=True)


if __name__ == "__main__":
    main()
