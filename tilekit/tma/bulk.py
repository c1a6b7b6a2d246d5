"""Bulk copies of contiguous bytes, with no tensor map. The whole warp calls, and one lane issues.

Addresses and sizes are multiples of 16 bytes, and a size may be a run-time value.
"""

from typing import Any

from cutlass import Int32, Int64, Numeric, cute

from tilekit import _dsl, analysis, checked, cluster, ptx, target, trace, warp
from tilekit.errors import require, require_range
from tilekit.ldst.address import Space, address, ensure_aligned
from tilekit.ldst.hints import L2, l2_hint
from tilekit.sync import fence
from tilekit.sync.mbarrier import Mbarrier
from tilekit.tma.groups import Reduction, commit_stores, reduction_type
from tilekit.tma.rules import GRANULE

_COMPLETION = "mbarrier::complete_tx::bytes"


def _size(call: str, nbytes: Any, limit: int | None = None) -> Int32:
    trace.require_kernel(call)
    target.SM_90.require(call)
    require_range(call, "nbytes", nbytes, 0, limit or target.shared_capacity())
    warp.require_uniform(call, nbytes)
    rule = f"{call} moves a multiple of {GRANULE} bytes"
    require(
        not analysis.never_multiple(nbytes, GRANULE),
        f"{rule}, which {nbytes if isinstance(nbytes, int) else 'this size'} is not. "
        "Round it down, and move the rest with ldst.",
    )
    checked.ensure(lambda: Int32(nbytes) & (GRANULE - 1) == 0, f"{rule}, not {{}},", Int32(nbytes))
    return Int32(nbytes)


def _at(call: str, pointer: Any, space: Space, swizzle: int = 0) -> ptx.At:
    number = address(call, pointer, space, GRANULE)
    require(
        _dsl.swizzle_of(pointer)[0] == swizzle,
        f"{call} moves bytes in order, so a swizzle on one side would scramble them. "
        "Give the tile `swizzle=0`, or use a tma.Map.",
    )
    warp.require_uniform(call, pointer)
    ensure_aligned(call, number, GRANULE)
    return ptx.At(number)


def load_bytes(
    source: cute.Pointer,
    destination: cute.Pointer,
    nbytes: Any,
    barrier: Mbarrier,
    *,
    l2: L2 | Int64 | None = None,
) -> None:
    """Start copying from global to shared memory. PTX: `cp.async.bulk`.

    The barrier is told to expect the bytes, so arrive after the last load of a phase.
    """
    call = "tma.load_bytes"
    size, (hint, policy) = _size(call, nbytes), l2_hint(call, l2)
    operands = _at(call, destination, "shared"), _at(call, source, "global"), size
    require(not Mbarrier.given(call, barrier).pair, f"{call}: only tiled loads can serve a pair.")
    with warp.elected(call):
        barrier.expect(size)
        name = ptx.opcode("cp.async.bulk.shared::cluster.global", _COMPLETION, hint)
        ptx.emit(name, *operands, ptx.At(barrier.address), *policy)


def store_bytes(
    destination: cute.Pointer,
    source: cute.Pointer,
    nbytes: Any,
    *,
    reduce: Reduction | None = None,
    dtype: type[Numeric] | None = None,
    l2: L2 | Int64 | None = None,
) -> None:
    """Start copying from shared to global memory, as one group. PTX: `cp.async.bulk`.

    It sees the writes that `tma.store` does, and `wait_stores` waits for it. With `reduce`, each
    element is combined atomically with what is there (`cp.reduce.async.bulk`). The elements are
    of `dtype`, which "min" and "max" need for integers: a pointer does not know their sign.
    """
    call = "tma.store_bytes"
    size, (hint, policy) = _size(call, nbytes), l2_hint(call, l2)
    operands = _at(call, destination, "global"), _at(call, source, "shared"), size
    require(
        dtype or reduce not in ("min", "max") or destination.dtype.is_float,
        f"{call}: to reduce integers by {reduce!r}, say whether they are signed with `dtype`.",
    )
    combine = reduce and f"{reduce}.{reduction_type(call, reduce, dtype or destination.dtype)}"
    name = ptx.opcode(
        "cp", reduce and "reduce", "async.bulk.global.shared::cta.bulk_group", hint, combine
    )
    fence.async_proxy()
    warp.sync()
    with warp.elected(call):
        ptx.emit(name, *operands, *policy)
    commit_stores()


def send_bytes(
    source: cute.Pointer, destination: cute.Pointer, nbytes: Any, barrier: Mbarrier, *, peer: Any
) -> None:
    """Start copying from this block's shared memory to block `peer`'s. PTX: `cp.async.bulk`.

    `destination` and `barrier` are given as they lie in this block. The copy counts as one arrival
    at the peer's barrier, whose phase then waits for the bytes. The source must stay as it is
    until then.
    """
    call = "tma.send_bytes"
    size, swizzle = (
        _size(call, nbytes),
        _dsl.swizzle_of(source)[0] if isinstance(source, cute.Pointer) else 0,
    )
    here = _at(call, source, "shared", swizzle)
    local = _at(call, destination, "shared", swizzle).address, Mbarrier.given(call, barrier).address
    there, arrived = (ptx.At(cluster.peer_address(call, number, peer)) for number in local)
    fence.async_proxy()
    warp.sync()
    with warp.elected(call):
        barrier.arrive(expect_bytes=size, peer=peer, relaxed=True)
        ptx.emit(
            f"cp.async.bulk.shared::cluster.shared::cta.{_COMPLETION}", there, here, size, arrived
        )


def prefetch_bytes(source: cute.Pointer, nbytes: Any, *, l2: L2 | Int64 | None = None) -> None:
    """Start bringing global memory into L2. PTX: `cp.async.bulk.prefetch.L2`."""
    call = "tma.prefetch_bytes"
    size, (hint, policy) = _size(call, nbytes, 2**31 - 1), l2_hint(call, l2)
    where = _at(call, source, "global")
    with warp.elected(call):
        ptx.emit(ptx.opcode("cp.async.bulk.prefetch.L2.global", hint), where, size, *policy)
