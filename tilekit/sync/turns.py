"""Ping-pong: the copies of a role use the tensor cores one after the other."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32, cute, select_

from tilekit import _dsl, trace, warp
from tilekit.roles import Role
from tilekit.sync.mbarrier import Mbarrier, allocate_at_entry


@dataclass(frozen=True, init=False)
class Turns:
    """Deals work to the copies of a role in rotation, and lets one of them run at a time.

    The whole block makes it, before the roles part. Every copy then loops over all the work:

        if turns.claim():
            ...  # The part that one copy runs at a time: the MMAs.
            turns.pass_on()
            ...  # The part that overlaps the next copy's: the epilogue.
        else:
            pipe.skip(stages)

    Warpgroups that all work on each stage take `Turns(role.warpgroups)`, and put their MMAs between
    `wait` and `pass_on`. For a role without copies, `claim` is always true and nothing is emitted.
    """

    barriers: Mbarrier | None
    state: cute.Tensor
    """The copy that gets the next piece of work, and the rounds that this one has had."""
    role: Constexpr[Role]

    def __init__(self, role: Role) -> None:
        trace.require_kernel("Turns")
        role = Role.given("Turns", role)
        barriers = allocate_at_entry(role.warps, role.copies) if role.copies > 1 else None
        vars(self).update(barriers=barriers, state=trace.cell(0, 0), role=role)

    def _after(self, copy: Int32) -> Int32:
        return Int32(select_(copy == self.role.copies - 1, Int32(0), copy + 1))

    def claim(self) -> Any:
        """Whether the next piece of work is this copy's. If so, it first waits for its turn."""
        if self.barriers is None:
            return True
        self.role.require_caller("Turns.claim")
        mine = self.state[0] == self.role.copy()
        self.state[0] = self._after(self.state[0])
        with _dsl.when(mine):
            self.wait()
        return mine

    def wait(self) -> None:
        """Wait for this copy's next turn. Every warp of the copy calls."""
        if self.barriers is not None:
            self.role.require_caller("Turns.wait")
            copy, rounds = self.role.copy(), self.state[1]
            # The first copy starts at once: a fresh barrier passes a wait for parity 1.
            parity = (rounds + Int32(copy == 0)) & 1
            self.barriers[copy].wait(parity, scope="cta", name="the turn of copy {}", number=copy)
            self.state[1] = rounds + 1

    def pass_on(self) -> None:
        """Let the next copy start. Every warp of the copy whose turn it is calls."""
        if self.barriers is not None:
            self.role.require_caller("Turns.pass_on")
            self.barriers[self._after(self.role.copy())].arrive(warp.elect("Turns.pass_on"))
