"""A warp's place in its block, and the election of the one thread that issues for it."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

from cutlass import Int32
from cutlass.cute import arch

from tilekit import _dsl, analysis, target, trace
from tilekit.errors import require
from tilekit.target import WARP, WARPGROUP


def index() -> Int32:
    """This warp's index in its block. Any thread may call: it is computed as the kernel starts."""
    trace.require_kernel("warp.index")
    return trace.at_entry("warp index", arch.warp_idx)


def lane() -> Int32:
    """This thread's index in its warp. PTX: `%laneid`."""
    return arch.lane_idx()


def _lanes_calling() -> Counter[int]:
    return Counter(thread // WARP for thread in analysis.callers().threads)


def called_by_one_lane() -> bool:
    """Whether the enclosing conditions leave at most one thread in each warp."""
    return all(lanes == 1 for lanes in _lanes_calling().values())


def require_whole(call: str, alternative: str = "") -> None:
    """Refuse a call that provably only a part of a warp makes."""
    trace.require_kernel(call)
    threads = analysis.block_threads()
    for warp, lanes in _lanes_calling().items():
        require(
            lanes == min(WARP, threads - WARP * warp),
            f"{call}: only {lanes} of the threads of warp {warp} get here. "
            f"Call it from the whole warp{alternative}.",
        )


def require_warpgroups(call: str) -> None:
    """Refuse a call that provably only a part of a warpgroup makes."""
    require_whole(call)
    warps = analysis.callers().warps
    require(
        all(w // WARPGROUP * WARPGROUP + i in warps for w in warps for i in range(WARPGROUP)),
        f"{call} needs whole warpgroups, four warps from a multiple of four, "
        f"but is called from warps {sorted(warps)}.",
    )


def require_uniform(call: str, *values: Any) -> None:
    """Refuse integers or pointers that provably differ between lanes, where one lane's count."""
    callers = analysis.callers()
    require(
        not any(callers.must_vary(_dsl.term(value)) for value in values),
        f"{call} makes one copy for the warp, but its lanes pass different places or sizes. "
        "Loop over the copies instead.",
    )


def elect(call: str = "warp.elect") -> Any:
    """True in one thread of each calling warp, the same one every time. PTX: `elect.sync`.

    Under a condition that already picks one thread, such as `thread_idx == 0`, it is that one.
    Under one that depends on both the lane and run-time data, it is the first that is active.
    """
    trace.require_kernel(call)
    if called_by_one_lane():
        return True
    require_whole(call, ", or from one thread of it")
    if analysis.callers().may_diverge:
        return arch.activemask() & arch.lanemask_lt() == 0
    return _dsl.elect() if target.SM_90 else lane() == 0


def elected(call: str = "warp.elected") -> AbstractContextManager[None]:
    """A `with` block that only the thread chosen by `elect` runs."""
    return _dsl.when(elect(call))


def sync() -> None:
    """Wait for the warp's other threads, and see their writes. PTX: `bar.warp.sync`."""
    trace.require_kernel("warp.sync")
    if not called_by_one_lane():
        require_whole("warp.sync")
        arch.sync_warp(arch.activemask() if analysis.callers().may_diverge else -1)
