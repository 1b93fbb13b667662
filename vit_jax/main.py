"""`python -m vit_jax.main --config=... --workdir=...`: `train`, as Google's repositories spell it."""

import sys

from vit_jax.cli import run_program

if __name__ == "__main__":
    run_program(["train", *sys.argv[1:]])
