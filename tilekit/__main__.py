"""The command line: `python -m tilekit demo` and `python -m tilekit report`."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence

import torch
from cutlass import Arch

from tilekit import UsageError, debug, ops, runtime, target
from tilekit.debug import lookup, timing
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


def report_on(kernel: str, words: Sequence[str], arch: str) -> debug.Report:
    path, _, name = kernel.rpartition(":")
    if path:
        module = lookup.load(path)
        function = lookup.function_in(module, name)
        given = lookup.arguments_for(function, words, vars(module))
        return debug.report(function, *given.args, arch=arch, **given.kwargs)
    if kernel != "matmul":
        raise UsageError(f"report: {kernel!r} is neither `matmul` nor `file.py:function`.")
    specimen = functools.partial(products.specimen, arch=arch)
    given = lookup.arguments_for(specimen, words, vars(products))
    return debug.report(*specimen(*given.args, **given.kwargs), arch=arch)


def report(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tilekit report", description="Say what a kernel compiles to."
    )
    parser.add_argument("kernel", help="matmul, or file.py:function")
    parser.add_argument("arguments", nargs="*", default=[], help=lookup.HOW_TO_PASS)
    _add_arch(parser, f"the target, such as {_HOPPER}; by default this machine's GPU")
    forms = parser.add_mutually_exclusive_group()
    for form in "ptx", "sass", "json":
        forms.add_argument(f"--{form}", action="store_true", help=f"print {form.upper()} instead")
    options = parser.parse_intermixed_args(argv)
    if not (options.arch or torch.cuda.is_available()):
        parser.error(f"there is no GPU to compile for. Name a target, as in --arch {_HOPPER}")
    with contextlib.redirect_stdout(sys.stderr):  # What the user's file prints is not the report.
        found = report_on(options.kernel, options.arguments, options.arch or runtime.local_arch())
        if options.ptx or options.sass:
            text = found.ptx if options.ptx else found.sass
        else:
            text = found.to_json() if options.json else str(found)
    print(text)


def _add_arch(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--arch", choices=Arch.__members__, metavar="ARCH", help=help)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tilekit")
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    command = commands.add_parser(
        "demo", help="run the GEMM beside cuBLAS, or compile it if there is no GPU"
    )
    _add_arch(command, f"only compile, for this target (such as {_HOPPER})")
    # It has a parser of its own, since a subparser cannot take options between its arguments.
    commands.add_parser("report", add_help=False, help="say what a kernel compiles to, with no GPU")
    options, rest = parser.parse_known_args(argv)
    try:
        if options.command == "report":
            report(rest)
        else:
            demo(parser.parse_args(argv).arch)
    except UsageError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
