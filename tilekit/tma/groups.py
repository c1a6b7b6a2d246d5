"""What tiled and bulk stores share: the groups that they finish in, and their reductions."""

from typing import Literal

from cutlass import Numeric

from tilekit import ptx, target, trace, warp
from tilekit.errors import require, require_constant, require_one_of
from tilekit.ldst import atomic
from tilekit.numeric.conversion import HALVES

Reduction = Literal["add", "min", "max", "and", "or", "xor"]

_REDUCTIONS = {
    "add": {**atomic.TYPES["add"], **{dtype: f"noftz.{name}" for dtype, name in HALVES.items()}},
    **{op: {**atomic.TYPES[op], **HALVES} for op in ("min", "max")},
    **{op: atomic.TYPES[op] for op in ("and", "or", "xor")},
}


def reduction_type(call: str, op: str, dtype: type[Numeric]) -> str:
    """The PTX type with which a store can reduce `dtype` by `op`."""
    require_one_of(call, "reduce", op, _REDUCTIONS)
    names = ", ".join(known.__name__ for known in _REDUCTIONS[op])
    require(dtype in _REDUCTIONS[op], f"{call}: {op!r} takes {names}, not {dtype.__name__}.")
    return _REDUCTIONS[op][dtype]


def commit_stores() -> None:
    """Close a group of stores. PTX: `cp.async.bulk.commit_group`."""
    ptx.emit("cp.async.bulk.commit_group")
    trace.at_exit(wait_stores)  # Shared memory must outlive the copies that read it.


def wait_stores(pending: int = 0, *, written: bool = False) -> None:
    """Wait until all but this warp's last `pending` stores have read their shared memory.

    With `written`, wait until they have also reached global memory. The warp that stored calls.
    PTX: `cp.async.bulk.wait_group`.
    """
    trace.require_kernel("tma.wait_stores")
    target.SM_90.require("tma.wait_stores")
    require_constant("tma.wait_stores", "pending", pending, 0, 63)
    ptx.emit(ptx.opcode("cp.async.bulk.wait_group", not written and "read"), pending)
    warp.sync()
