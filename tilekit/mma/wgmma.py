"""Hopper's warpgroup MMA, one instruction a call. All four warps of a warpgroup call."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import AddressSpace, Boolean, Int32, Int64, Uint32, cute

from tilekit import _dsl, analysis, numeric, ptx, target, trace, warp
from tilekit.errors import UsageError, require, require_constant, user_line
from tilekit.mma.descriptor import SharedOperand
from tilekit.mma.operands import K_BYTES, register_type, type_names
from tilekit.sync.pipeline import warps_with_mmas_in_flight

M = 64
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


@dataclass(frozen=True, init=False)
class Descriptor(SharedOperand):
    """A (rows, K) tile in shared memory, as WGMMA addresses it."""

    def pinned(self) -> "Descriptor":
        """The same, with its parts worked out from here on.

        Out of a loop, the compiler would hoist two registers for each instruction along K.
        """
        pinned = copy.copy(self)
        vars(pinned).update(start=ptx.emit("mov.b32", Int32, self.start))
        return pinned

    def bits(self) -> Int64:
        """The 64-bit descriptor."""
        leading, stride = self.strides
        low = self.start + (leading >> 4 << 16)
        high = stride >> 4 | _SWIZZLE_CODES[self.swizzle] << 30
        return ptx.emit("mov.b64", Int64, [low, high], pure=True)


def _require_warpgroups(call: str) -> None:
    warp.require_warpgroups(call)
    target.WGMMA.require(call)


def fence() -> None:
    """Order register accesses before the MMAs that follow. PTX: `wgmma.fence`."""
    _require_warpgroups("wgmma.fence")
    ptx.emit("wgmma.fence.sync.aligned")


def commit() -> None:
    """Close a group of MMAs. PTX: `wgmma.commit_group`."""
    _require_warpgroups("wgmma.commit")
    ptx.emit("wgmma.commit_group.sync.aligned")


def wait(pending: int = 0, *results: cute.Tensor) -> None:
    """Wait for all but the last `pending` groups. PTX: `wgmma.wait_group`.

    Name the register tensors that are then complete, or the compiler may read them too early.
    """
    _require_warpgroups("wgmma.wait")
    require_constant("wgmma.wait", "pending", pending, 0, 7)
    _require_untouched(_in_flight())
    _in_flight().clear()
    ptx.emit("wgmma.wait_group.sync.aligned", pending)
    warps_with_mmas_in_flight().difference_update(analysis.callers().warps)
    for result in results:
        pin(result)


def pin(d: cute.Tensor) -> None:
    """Keep the compiler from moving accesses to a register tensor across this point. No PTX."""
    _update(d, "// $0")


def forget(d: cute.Tensor) -> None:
    """Say that a register tensor's values are no longer needed, which frees them. No PTX."""
    word = register_type(d.element_type)
    _assign(d, ptx.emit("// $0", [word] * (cute.size(d) * d.element_type.width // 32)))


def _assign(d: cute.Tensor, registers: list[Any]) -> None:
    d.store(numeric.bitcast(numeric.vector(registers), d.element_type).reshape(d.shape))


def _update(d: cute.Tensor, template: str, *operands: Any) -> None:
    """Emit an instruction whose first operand, read and written, is the register tensor."""
    registers = numeric.registers(d.load(), register_type(d.element_type))
    _assign(d, ptx.emit(template, [ptx.InOut(value) for value in registers], *operands))


def issue(
    d: cute.Tensor, a: Descriptor | cute.TensorSSA, b: Descriptor, accumulate: Any = True
) -> None:
    """Start `d (+)= a @ b.T` for 64 rows and 32 bytes of K. PTX: `wgmma.mma_async`.

    `d` is a register tensor of N / 2 values, laid out as a `Fragment`. `a` is a descriptor, or
    this thread's 128 bits of the operand. 32-bit floats are read as tf32.
    """
    call = "wgmma"
    _require_warpgroups(call)
    require(
        isinstance(d, cute.Tensor) and d.memspace == AddressSpace.rmem,
        f"{call}: the accumulator must be a register tensor, from `cute.make_rmem_tensor`.",
    )
    require(
        isinstance(b, Descriptor)
        and (
            isinstance(a, Descriptor)
            or (isinstance(a, cute.TensorSSA) and numeric.bit_size(a) == 128)
        ),
        f"{call}: B must be a wgmma.Descriptor, and A another or a vector of 128 bits.",
    )
    names = type_names(call, d.element_type, a.dtype, b.dtype)
    n, k, integer = 2 * cute.size(d), 8 * K_BYTES // b.dtype.width, names[0] == "s32"
    require(
        8 <= n <= 256 and n % (16 if integer and n > 24 else 8) == 0,
        f"{call}: N is {n}, but must be a multiple of 8 up to 256"
        f"{', and of 16 above 24 for integers' * integer}.",
    )
    shared = [operand for operand in (a, b) if isinstance(operand, Descriptor)]
    for operand in shared:
        label, rows = ("B", n) if operand is shared[-1] and operand is b else ("A", M)
        require(
            operand.shape[0] >= rows and operand.shape[1] >= k,
            f"{call}: {label} must be at least {rows}x{k}, but is {operand.shape}.",
        )
        require(
            operand.k_major or operand.dtype.width == 16,
            f"{call}: {label} holds {operand.dtype.__name__}, so K must be its contiguous axis. "
            "Only 16-bit operands can be read transposed.",
        )
    operands = [a.bits() if isinstance(a, Descriptor) else numeric.registers(a, Uint32), b.bits()]
    signs = [] if integer else [1, 1]
    transposes = [int(not operand.k_major) for operand in shared if operand.dtype.width == 16]
    name = ptx.opcode(f"wgmma.mma_async.sync.aligned.m{M}n{n}k{k}", *names)
    _require_untouched(_in_flight())
    _update(d, name, *operands, Boolean(accumulate), *signs, *transposes)
    _in_flight()[_dsl.identity(d)] = _Flight(
        d, set(_dsl.accesses(d)), set(_dsl.branches()), user_line()
    )


class _Flight(NamedTuple):
    """An accumulator as it was when its last MMA was issued."""

    d: cute.Tensor
    accesses: set[Any]
    branches: set[Any]
    line: str


def _in_flight() -> dict[Any, _Flight]:
    def start() -> dict[Any, _Flight]:
        flights: dict[Any, _Flight] = {}
        trace.finally_check(lambda: _require_untouched(flights))
        return flights

    return trace.once("accumulators in flight", start)


def _require_untouched(flights: dict[Any, _Flight]) -> None:
    for d, earlier, branches, line in flights.values():
        if any(
            op not in earlier and branches <= set(where) for op, where in _dsl.accesses(d).items()
        ):
            raise UsageError(
                "wgmma: the accumulator is read or written while an MMA may still be writing it. "
                f"Call `wgmma.commit()` and `wgmma.wait(0, accumulator)` first.\n  at {line}"
            )
