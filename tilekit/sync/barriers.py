"""Named barriers, with ids handed out so that no two collide."""

import itertools
from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32, Int64

from tilekit import analysis, checked, ptx, trace, warp
from tilekit.errors import require
from tilekit.roles import Role
from tilekit.sync.mbarrier import Mbarrier

_LAST_ID = 15


@dataclass(frozen=True, init=False)
class NamedBarrier:
    """A hardware barrier among the threads of some roles.

    Each round, every one of those threads calls either `sync` or `arrive`. Ids are taken from 15
    downwards, away from the low ones that hand-written code tends to use.
    """

    threads: Constexpr[int]
    id: Constexpr[int]

    def __init__(self, *roles: Role) -> None:
        trace.require_kernel("NamedBarrier")
        threads, block = sum(role.threads for role in roles), analysis.block_threads()
        require(
            0 < threads <= block,
            f"NamedBarrier: its roles have {threads} threads, but the block has {block}.",
        )
        number = next(trace.once("barrier ids", lambda: itertools.count(_LAST_ID, -1)))
        require(
            number > 0,
            f"NamedBarrier: a block has only {_LAST_ID}, and all are taken. "
            "Reuse one, or use an Mbarrier.",
        )
        vars(self).update(threads=threads, id=number)

    def sync(self) -> None:
        """Arrive and wait for the others. Whole warps call. PTX: `bar.sync`."""
        warp.require_whole("NamedBarrier.sync")
        _meet(self.id, self.threads, wait=True)

    def arrive(self) -> None:
        """Arrive without waiting. Whole warps call. PTX: `bar.arrive`."""
        warp.require_whole("NamedBarrier.arrive")
        _meet(self.id, self.threads, wait=False)


def _meet(number: int, threads: int, *, wait: bool) -> None:
    if checked.enabled():
        # A hardware barrier cannot time out, so an mbarrier goes first.
        twin = trace.at_entry(("barrier twin", number), lambda: Mbarrier.allocate(threads))
        where = ptx.At(twin.address)
        phase = ptx.emit("mbarrier.arrive.shared.b64", Int64, where)
        if wait:
            checked.bounded_wait(
                lambda: ptx.emit("mbarrier.test_wait.shared.b64", Boolean, where, phase),
                f"the {{}} threads of named barrier {number}",
                Int32(threads),
            )
    ptx.emit("bar.sync" if wait else "bar.arrive", number, threads)


def barrier(role: Role | None = None) -> None:
    """Wait for all threads of `role`, or of the block, and see their writes. PTX: `bar.sync`."""
    block = Role.whole_block("barrier")
    role = role or block
    role.require_caller("barrier")
    warp.require_whole("barrier")
    if role.warps == 1:
        warp.sync()
    elif role.warps == block.warps:
        _meet(0, role.threads, wait=True)
    else:
        trace.once(("barrier", role.warp_range), lambda: NamedBarrier(role)).sync()
