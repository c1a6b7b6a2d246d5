"""Named barriers, with ids handed out so that no two collide."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import count

from cutlass import Boolean, Constexpr, Int32, Int64
from cutlass.cute import arch

from tilekit import _dsl, analysis, checked, profiling, ptx, trace, warp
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
        threads, block = sum(role.all_copies.threads for role in roles), analysis.block_threads()
        require(
            0 < threads <= block,
            f"NamedBarrier: its roles have {threads} threads, but the block has {block}.",
        )
        number = 1 + next(trace.once("named barriers", count))
        require(
            number <= len(_free_ids()),
            "NamedBarrier: a block has only 15, and all are taken. Reuse one, or use an Mbarrier.",
        )
        id = trace.at_entry(("barrier id", number), _dsl.placeholder)
        vars(self).update(id=id, threads=threads, number=number)
        trace.at_exit(lambda: _dsl.define(self.id, lambda: _free_ids()[0]))

    def sync(self) -> None:
        """Arrive and wait for the others. Whole warps call. PTX: `barrier.sync`."""
        warp.require_whole("NamedBarrier.sync")
        # The aligned `bar.sync` promises one instruction for all, but each role has its own code.
        with _waiting(self.number, self.threads):
            _dsl.unaligned_sync(self.id, thread_count=self.threads)

    def arrive(self) -> None:
        """Arrive without waiting. Whole warps call. PTX: `barrier.arrive`."""
        warp.require_whole("NamedBarrier.arrive")
        if checked.enabled():
            _arrive_at_twin(self.number, self.threads)
        _dsl.unaligned_arrive(self.id, self.threads)


def _free_ids() -> list[int]:
    """In the order to take them: low ids first, since high ones cost occupancy."""
    callers = analysis.callers()
    taken = {value for term in _dsl.named_barrier_ids() for value in callers.values(term)}
    # An id that is only known at run time is most likely a low one.
    return sorted(set(_IDS) - taken, reverse=None in taken)


def _arrive_at_twin(number: int, threads: int) -> Callable[[], Boolean]:
    """A hardware barrier cannot time out, so an mbarrier goes first. Gives a test of that one."""
    twin = trace.at_entry(("barrier twin", number), lambda: Mbarrier.allocate(threads))
    where = ptx.At(twin.address)
    phase = ptx.emit("mbarrier.arrive.shared.b64", Int64, where)
    return lambda: ptx.emit("mbarrier.test_wait.shared.b64", Boolean, where, phase)


def _waiting(number: int, threads: int) -> AbstractContextManager[None]:
    """What checked mode and timelines put around a wait at a hardware barrier."""
    if checked.enabled():
        all_arrived = _arrive_at_twin(number, threads)
        checked.bounded_wait(all_arrived, f"the {threads} threads of a barrier")
    return profiling.region(profiling.WAIT + "a barrier")


def barrier(role: Role | None = None) -> None:
    """Wait for all threads of `role`, or of the block, and see their writes. PTX: `bar.sync`."""
    block = Role.given("barrier", None)
    role = Role.given("barrier", role)
    role.require_caller("barrier")
    warp.require_whole("barrier")
    if role.warps == 1:
        warp.sync()
        return
    if role.copies > 1:
        for first in role.warp_range[:: role.warps]:
            copy = replace(role, first_warp=first, copies=1)
            with _dsl.when(copy.active()):
                barrier(copy)
        return
    id, number = 0, 0
    if role.warps != block.warps:
        own = trace.once(("barrier", role.warp_range), lambda: NamedBarrier(role))
        id, number = own.id, own.number
    with _waiting(number, role.threads):
        arch.barrier(barrier_id=id, number_of_threads=role.threads)
