"""Prints the last step that a workdir has logged. A worker runs it after a crash."""

import sys

from vit_jax import storage
from vit_jax.training import journal


def last_step(workdir: str) -> int:
    return max(
        (row["step"] for row in journal.read_rows(storage.as_path(workdir) / "metrics.jsonl")), default=0
    )


if __name__ == "__main__":
    print(last_step(sys.argv[1]))
