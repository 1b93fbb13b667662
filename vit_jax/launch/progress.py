"""Prints the last step that a workdir has logged. A worker runs it after a crash."""

import json
import sys

from vit_jax import storage


def last_step(workdir: str) -> int:
    try:
        lines = (storage.as_path(workdir) / "metrics.jsonl").read_bytes().splitlines()
    except FileNotFoundError:
        return 0
    for line in reversed(lines):
        try:
            return int(json.loads(line)["step"])
        except (ValueError, KeyError):
            continue  # The crash tore this row.
    return 0


if __name__ == "__main__":
    print(last_step(sys.argv[1]))
