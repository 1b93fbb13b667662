"""Every speed ratio, each beside a baseline run with it.

    python -m benchmarks.speed [tpu] [cpu] [gpu] [input]

Each part is a program of its own, with more options under --help. `benchmarks.inference` is not among them,
since it needs released weights, labelled photos and other runtimes.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# Separate processes, since planning for a TPU confines JAX to the CPU.
PARTS = {
    "tpu": ["benchmarks.tpu"],
    "cpu": ["benchmarks.against_torch", "cpu"],
    "gpu": ["benchmarks.against_torch", "gpu"],
    "input": ["benchmarks.input"],
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--photos", help="a folder of JPEGs for `input` (default: generated ones)")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    failed = []
    for part in args.parts or PARTS:
        options = ["--photos", str(Path(args.photos).resolve())] if part == "input" and args.photos else []
        print(f"\n== {part}", flush=True)
        command = [sys.executable, "-m", *PARTS[part], *options]
        if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
            failed.append(part)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
