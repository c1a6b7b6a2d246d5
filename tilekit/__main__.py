"""The command line: `python -m tilekit demo`."""

import argparse

import torch

from tilekit import UsageError, debug, ops, runtime
from tilekit.debug import timing
from tilekit.ops import products

_SIZE = 4096
_HOPPER = "sm_90a"


def run_demo() -> None:
    def operands() -> list[torch.Tensor]:
        x, w = torch.randn(2, _SIZE, _SIZE, dtype=torch.bfloat16, device="cuda")
        return [x, w.T]

    print(f"ops.matmul on {torch.cuda.get_device_name()}: {_SIZE} x {_SIZE} x {_SIZE}, bf16")
    a, b = (operand.round() for operand in operands())
    torch.testing.assert_close(
        ops.matmul(a, b), (a.double() @ b.double()).to(a.dtype), rtol=0, atol=0
    )
    print("The result is exact on small integers.")
    seconds = timing.compare(
        {"tilekit": ops.matmul, "cuBLAS": torch.mm}, timing.cold_inputs(operands)
    )
    for name, taken in seconds.items():
        print(
            f"{name:8} {2 * _SIZE**3 / taken / 1e12:4.0f} TFLOP/s  {seconds['cuBLAS'] / taken:.2f}x"
        )


def demo(arch: str | None) -> None:
    if arch is None and torch.cuda.is_available() and runtime.local_arch() == _HOPPER:
        run_demo()
        return
    if arch is None:
        print(f"There is no Hopper GPU here, so the GEMM is compiled for {_HOPPER} and not run.\n")
    print(debug.report(*products.specimen(), arch=arch or _HOPPER))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tilekit")
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser(
        "demo", help="run the GEMM beside cuBLAS, or compile it if there is no GPU"
    )
    command.add_argument("--arch", help=f"only compile, for this target (such as {_HOPPER})")
    try:
        demo(parser.parse_args().arch)
    except UsageError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
