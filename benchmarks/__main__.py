"""Run the benchmarks: a table on the terminal, and JSON and a plot in a folder."""

import argparse
from pathlib import Path

import torch

from benchmarks import (
    attention,
    debugging,
    fused,
    gemm,
    gemm_draw,
    host,
    on_chip,
    results,
    rows,
    streaming,
    tutorial,
)

SUITES = {
    "gemm": gemm,
    "gemm-draw": gemm_draw,
    "attention": attention,
    "fused": fused,
    "rows": rows,
    "tutorial": tutorial,
    "streaming": streaming,
    "on-chip": on_chip,
    "host": host,
    "debugging": debugging,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a GPU, and this machine has none.\n")

    print(", ".join(f"{key} {value}" for key, value in results.machine().items()), end="\n\n")
    everything = []
    for name in options.suites:
        measured = list(SUITES[name].run())
        print(results.table(measured), end="\n\n", flush=True)
        everything += measured
    results.save(everything, options.out)
    print(f"Wrote results.json and results.png to {options.out}")


if __name__ == "__main__":
    main()
