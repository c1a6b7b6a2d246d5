"""Named barriers, with ids handed out so that no two collide."""

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64
from cutlass.cute import arch

from tilekit import _dsl, analysis, checked, ptx, trace, warp
from tilekit.errors import require, require_type
from tilekit.roles import Role
from tilekit.sync.mbarrier import Mbarrier

_IDS = range(1, 16)


@dataclass(frozen=True, init=False)
class NamedBarrier:
    """A hardware barrier among the threads of some roles.

    Each round, every one of those threads calls either `sync` or `arrive`. Once the kernel is
    traced it gets the lowest id that neither tilekit nor a `cute.arch.barrier` of yours has.
    """

    id: Int32
    threads: Constexpr[int]
    number: Constexpr[int]
    """Which of the kernel's named barriers this is."""

    def __init__(self, *roles: Role) -> None:
        trace.require_kernel("NamedBarrier")
        for role in roles:
            require_type("NamedBarrier", "role", role, Role)
        threads, block = sum(role.threads for role in roles), analysis.block_threads()
        require(
            0 < threads <= block,
            f"NamedBarrier: its roles have {threads} threads, but the block has {block}.",
        )
        made: list[NamedBarrier] = trace.once("named barriers", list)
        made.append(self)
        number = len(made)
        require(
            number <= len(_free_ids()),
            "NamedBarrier: a block has only 15, and all are taken. Reuse one, or use an Mbarrier.",
        )
        id = trace.at_entry(("barrier id", number), _dsl.placeholder)
        vars(self).update(id=id, threads=threads, number=number)
        trace.at_exit(lambda: _dsl.define(self.id, lambda: _free_ids()[0]))

    def sync(self) -> None:
        """Arrive and wait for the others. Whole warps call. PTX: `bar.sync`."""
        warp.require_whole("NamedBarrier.sync")
        _meet(self.id, self.number, self.threads, wait=True)

    def arrive(self) -> None:
        """Arrive without waiting. Whole warps call. PTX: `bar.arrive`."""
        warp.require_whole("NamedBarrier.arrive")
        _meet(self.id, self.number, self.threads, wait=False)


def _free_ids() -> list[int]:
    """In the order to take them: low ids first, since high ones cost occupancy."""
    callers = analysis.callers()
    taken = {value for term in _dsl.named_barrier_ids() for value in callers.values(term)}
    # An id that is only known at run time is most likely a low one.
    return sorted(set(_IDS) - taken, reverse=None in taken)


def _meet(id: Any, number: int, threads: int, *, wait: bool) -> None:
    if checked.enabled():
        # A hardware barrier cannot time out, so an mbarrier goes first.
        twin = trace.at_entry(("barrier twin", number), lambda: Mbarrier.allocate(threads))
        where = ptx.At(twin.address)
        phase = ptx.emit("mbarrier.arrive.shared.b64", Int64, where)
        if wait:
            checked.bounded_wait(
                lambda: ptx.emit("mbarrier.test_wait.shared.b64", Boolean, where, phase),
                f"the {threads} threads of a barrier",
            )
    (arch.barrier if wait else arch.barrier_arrive)(barrier_id=id, number_of_threads=threads)


def barrier(role: Role | None = None) -> None:
    """Wait for all threads of `role`, or of the block, and see their writes. PTX: `bar.sync`."""
    block = Role.given("barrier", None)
    role = Role.given("barrier", role)
    role.require_caller("barrier")
    warp.require_whole("barrier")
    if role.warps == 1:
        warp.sync()
    elif role.warps == block.warps:
        _meet(0, 0, role.threads, wait=True)
    else:
        trace.once(("barrier", role.warp_range), lambda: NamedBarrier(role)).sync()
