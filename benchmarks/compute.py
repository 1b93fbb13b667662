"""Pre-training compute counted from the real modules, beside the ViT paper's Table 6.

python benchmarks/compute.py

Models are traced at 224 px, with 1,000 classes and no pre-logits layer. GMACs cover the backbone's
convolutions, dense layers and both attention matmuls. The paper's 859 exaFLOPs for R50+L/16 at 7 epochs is
not half of its 1,668 at 14.
"""

from vit_jax.models import counting, model_spec

JFT_IMAGES = 303e6
# The paper's exaFLOPs, by model and epochs on JFT.
TABLE_6 = {
    **{("B/32", 7): 55, ("B/16", 7): 224, ("L/32", 7): 196, ("L/16", 7): 783, ("L/16", 14): 1567},
    **{("H/14", 14): 4262, ("R50x1", 7): 50, ("R50x2", 7): 199, ("R101x1", 7): 96, ("R152x1", 7): 141},
    **{("R152x2", 7): 563, ("R152x2", 14): 1126, ("R200x3", 14): 3306, ("R50+B/32", 7): 106},
    **{("R50+B/16", 7): 274, ("R50+L/32", 7): 246, ("R50+L/16", 7): 859, ("R50+L/16", 14): 1668},
}


def exaflops(name: str, epochs: int) -> float:
    """A multiply-accumulate is two FLOPs, and the backward pass costs twice the forward one."""
    return 6 * counting.measure(model_spec(name)).macs * JFT_IMAGES * epochs / 1e18


def main() -> None:
    print("| Model | Epochs | Parameters | GMACs | exaFLOPs, ours | exaFLOPs, paper | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (name, epochs), published in TABLE_6.items():
        size, ours = counting.measure(model_spec(name)), exaflops(name, epochs)
        print(
            f"| {name} | {epochs} | {size.params:,} | {size.macs / 1e9:.2f} | {ours:,.0f} | {published:,} |"
            f" {ours / published - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()
