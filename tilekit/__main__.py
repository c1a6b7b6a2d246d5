"""The command line: `python -m tilekit demo`."""

import argparse

import torch
from cutlass import Arch

from tilekit import UsageError, debug, ops, runtime, target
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
    local = torch.cuda.is_available() and Arch[runtime.local_arch()]
    if arch is None and local and target.WGMMA_OR_UMMA.present_on(local):
        run_demo()
        return
    if arch is None:
        print(f"No Hopper or Blackwell GPU is here, so the GEMM is only compiled, for {_HOPPER}.\n")
    arch = arch or _HOPPER
    print(debug.report(*products.specimen(arch=arch), arch=arch))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tilekit")
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser(
        "demo", help="run the GEMM beside cuBLAS, or compile it if there is no GPU"
    )
    command.add_argument(
        "--arch",
        choices=Arch.__members__,
        metavar="ARCH",
        help=f"only compile, for this target (such as {_HOPPER})",
    )
    try:
        demo(parser.parse_args().arch)
    except UsageError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
