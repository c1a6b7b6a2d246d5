"""The private names of the CuTe DSL that reports depend on."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cutlass._mlir import ir
from cutlass._mlir_helpers.op import loc_transform

from tilekit._dsl import _KERNEL_OPS, shared_bytes


def inside_kernels(module: Any, visit: Callable[[str, int], None]) -> None:
    """Call `visit` as if from within each kernel, with its name and its dynamic shared bytes."""
    kernels = []

    def collect(op: Any) -> Any:
        if op.name in _KERNEL_OPS:
            kernels.append(op)
            return ir.WalkResult.SKIP
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
    for kernel in reversed(kernels):  # `trace.once` may remember only the last.
        asked = "smem.config_smem_size" in kernel.attributes  # By the launch's `smem=`.
        nbytes = kernel.attributes["smem.config_smem_size"].value if asked else shared_bytes(kernel)
        with ir.InsertionPoint.at_block_begin(kernel.regions[0].blocks[0]):
            visit(kernel.attributes["sym_name"].value, nbytes)


@contextmanager
def recording_stacks() -> Iterator[None]:
    """Locate each operation that is traced by the Python calls that led to it."""
    with ir.loc_tracebacks(max_depth=24), loc_transform(lambda _: None):
        yield


def relocate(module: Any, wanted: Callable[[str], bool]) -> None:
    """Move each operation to the innermost of its recorded calls that is in a `wanted` file."""

    def visit(op: Any) -> Any:
        calls = re.finditer(r'\("([^"]+)":(\d+):', str(op.location))
        file, line = next((call.groups() for call in calls if wanted(call[1])), ("unknown", 0))
        op.location = ir.Location.file(file, int(line), 0)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
