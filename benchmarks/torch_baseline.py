"""PyTorch's side of `against_torch`, in a process of its own so that it may use another interpreter.

It reads the work from its argument, as JSON. Then for each line on stdin it runs that many steps, and
prints the seconds they took, by the clock and of CPU time.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch


def create_model(work: dict[str, Any]) -> tuple[torch.nn.Module, Callable[[torch.Tensor], torch.Tensor], str]:
    """`transformers`, eager, on a CPU; `timm` under `torch.compile` on a GPU. Both use fused attention."""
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
        model = transformers.ViTForImageClassification(config)
        return model, lambda images: model(images).logits, f"transformers {transformers.__version__}"
    import timm

    model = timm.models.VisionTransformer(
        patch_size=spec["patch_size"],
        embed_dim=spec["width"],
        depth=spec["depth"],
        num_heads=spec["num_heads"],
        mlp_ratio=spec["mlp_dim"] / spec["width"],
    ).cuda()
    return model, torch.compile(model), f"timm {timm.__version__}, compiled"


def create_step(work: dict[str, Any]) -> tuple[Callable[[], torch.Tensor], str]:
    torch.set_float32_matmul_precision("high" if work["device"] == "cuda" else "highest")  # As JAX does.
    model, forward, library = create_model(work)
    images = torch.randn(work["batch"], 3, 224, 224, device=work["device"])
    labels = torch.randint(1000, (work["batch"],), device=work["device"])
    autocast = torch.autocast(work["device"], torch.bfloat16, enabled=work["dtype"] == "bfloat16")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
    model.train(work["train"])

    def infer() -> torch.Tensor:
        with torch.inference_mode(), autocast:
            return forward(images).sum()

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        with autocast:
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return train if work["train"] else infer, f"{library}, torch {torch.__version__}"


def main() -> None:
    step, description = create_step(json.loads(sys.argv[1]))
    print(description, flush=True)
    for line in sys.stdin:
        start = time.perf_counter(), time.process_time()
        for _ in range(int(line)):
            result = step()
        result.item()  # Waits for the GPU.
        print(time.perf_counter() - start[0], time.process_time() - start[1], flush=True)


if __name__ == "__main__":
    main()
