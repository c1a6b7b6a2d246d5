"""Asynchronous copies from global to shared memory, a few bytes for each thread that calls."""

from typing import Any, Literal

import cutlass
from cutlass import Int32, Int64

from tilekit import ptx, trace
from tilekit.errors import require_constant, require_one_of, require_range
from tilekit.ldst.access import Access, predicate
from tilekit.ldst.hints import L2, l2_hint


def copy(
    source: Any,
    destination: Any,
    bits: Literal[32, 64, 128] = 128,
    pred: Any = True,
    *,
    source_bytes: Any = None,
    cache: Literal["ca", "cg"] | None = None,
    l2: L2 | Int64 | None = None,
    prefetch: Literal[64, 128, 256] | None = None,
) -> None:
    """Start copying `bits` bits from a global pointer to a shared one. PTX: `cp.async`.

    Only the first `source_bytes` are read, or none where `pred` is false; the rest of the
    destination becomes zero. By default 128 bits bypass L1 ("cg"), as narrower copies cannot.
    """
    call = "cp_async.copy"
    require_one_of(call, "bits", bits, (32, 64, 128))
    require_one_of(call, "cache", cache, (None, "ca", "cg") if bits == 128 else (None, "ca"))
    require_one_of(call, "prefetch", prefetch, (None, 64, 128, 256))
    require_range(call, "source_bytes", source_bytes, 0, bits // 8)
    pred = predicate(call, pred)
    read = Access(call, bits, "global", source, None, pred).address
    written = Access(call, bits, "shared", destination, None, True).address
    sizes = [] if source_bytes is None else [Int32(source_bytes)]
    if pred is not True:
        sizes = [Int32(cutlass.select_(pred, Int32(*sizes or [bits // 8]), Int32(0)))]
    hint, policy = l2_hint(call, l2)
    cache = cache or ("cg" if bits == 128 else "ca")
    name = ptx.opcode("cp.async", cache, "shared.global", hint, prefetch and f"L2::{prefetch}B")
    ptx.emit(name, ptx.At(written), ptx.At(read), bits // 8, *sizes, *policy)


def commit() -> None:
    """Close a group of this thread's copies. PTX: `cp.async.commit_group`."""
    trace.require_kernel("cp_async.commit")
    ptx.emit("cp.async.commit_group")


def wait(pending: int | None = None) -> None:
    """Wait for all but this thread's last `pending` groups, or by default for all of its copies.

    Other threads see the data after a barrier. PTX: `cp.async.wait_group`, `cp.async.wait_all`.
    """
    trace.require_kernel("cp_async.wait")
    require_constant("cp_async.wait", "pending", pending, 0, 63)
    if pending is None:
        ptx.emit("cp.async.wait_all")
    else:
        ptx.emit("cp.async.wait_group", pending)
