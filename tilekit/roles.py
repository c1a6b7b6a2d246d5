"""A role: the warps of a block that share one job."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from cutlass import Boolean, Constexpr, Int32
from cutlass.cute import arch

from tilekit import _dsl, analysis, trace, warp
from tilekit.errors import require, require_constant, require_type
from tilekit.target import MAX_WARPS, WARP, WARPGROUP


def require_budget(call: str, registers: int) -> None:
    require(
        type(registers) is int and registers in range(24, 257, 8),
        f"{call}: {registers} registers are not a constant multiple of 8 from 24 to 256.",
    )


@dataclass(frozen=True)
class Role:
    """Consecutive warps, with an optional budget of registers for each of their threads.

    A `Team` names its roles and chooses where each starts. A role used alone starts at
    `first_warp`. With `copies`, that many sets of `warps` warps run the same code, each on work of
    its own: see `Turns`.
    """

    warps: Constexpr[int]
    registers: Constexpr[int | None] = None
    first_warp: Constexpr[int] = 0
    name: Constexpr[str] = field(default="role", compare=False)
    copies: Constexpr[int] = 1

    def __post_init__(self) -> None:
        require_constant("Role", "warps", self.warps, 1, MAX_WARPS)
        require_constant("Role", "copies", self.copies, 1, MAX_WARPS // self.warps)
        require(
            self.copies == 1 or self.warps.bit_count() == 1,
            f"Role: copies have a power of two of warps each, not {self.warps}.",
        )
        if self.registers is not None:
            require_budget("Role", self.registers)

    @staticmethod
    def given(call: str, role: "Role | None") -> "Role":
        """A `role` argument: by default, the whole block."""
        if role is not None:
            require_type(call, "role", role, Role)
            return role
        threads = math.prod(trace.block_shape(call))
        require(
            threads % WARP == 0,
            f"{call} needs whole warps, but the block has {threads} threads. Use a multiple of 32.",
        )
        return Role(threads // WARP, name="block")

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def warp_range(self) -> range:
        return range(self.first_warp, self.first_warp + self.warps * self.copies)

    @property
    def all_copies(self) -> "Role":
        """The warps of every copy, as one role."""
        return replace(self, warps=len(self.warp_range), copies=1)

    @property
    def warpgroups(self) -> "Role":
        """The same warps as copies of one warpgroup, which can then take `Turns`."""
        warps = len(self.warp_range)
        require(warps % WARPGROUP == 0, f"Role.warpgroups: {self} is not whole warpgroups.")
        return replace(self, warps=WARPGROUP, copies=warps // WARPGROUP)

    def __str__(self) -> str:
        return f"`{self.name}` (warps {self.first_warp} to {self.warp_range[-1]})"

    def active(self) -> Boolean | bool:
        """Whether the calling thread belongs to this role: a constant, if that is known."""
        callers = analysis.callers().warps
        if callers.isdisjoint(self.warp_range) or callers.issubset(self.warp_range):
            return not callers.isdisjoint(self.warp_range)
        return (warp.index() >= self.first_warp) & (warp.index() < self.warp_range.stop)

    def warp(self) -> Int32:
        """The calling warp's index within this role, or within its copy of it."""
        index = warp.index() - self.first_warp
        return index & self.warps - 1 if self.copies > 1 else index

    def thread(self) -> Int32:
        """The calling thread's index within this role, or within its copy of it."""
        index = arch.linear_thread_idx() - WARP * self.first_warp
        return index & self.threads - 1 if self.copies > 1 else index

    def copy(self) -> Int32:
        """Which copy of this role the calling thread is in."""
        return (
            self.all_copies.warp() >> self.warps.bit_length() - 1 if self.copies > 1 else Int32(0)
        )

    def at_end(self, emit: Callable[[], None]) -> None:
        """Have this role's threads run `emit` once their work is done."""
        ends = trace.role_ends()

        def finish() -> None:
            # At the kernel's end, this role's state would take registers from every other.
            end = ends.get(self.name)
            with nullcontext() if end is None else _dsl.before(end), _dsl.when(self.active()):
                emit()

        trace.at_exit(finish)

    def require_caller(self, call: str) -> None:
        """Refuse a call that provably is not made by this role's warps."""
        require_callers(call, self)


def require_callers(call: str, *roles: Role) -> None:
    """Refuse a call that provably is not made by warps of these roles."""
    callers, owners = analysis.callers(), " and ".join(map(str, roles))
    warps, members = callers.warps, {warp for role in roles for warp in role.warp_range}
    require(
        WARP * (max(members) + 1) <= analysis.block_threads(),
        f"{call}: {owners} does not fit in a block of {analysis.block_threads()} threads.",
    )
    # A role that the user chose may divide itself between branches. The default may not: there,
    # a call from some of the warps means that a role was left out by mistake.
    if any(role.name == "block" for role in roles):
        allowed = warps == members
    else:
        allowed = warps <= members if callers.exact else not warps.isdisjoint(members)
    require(
        allowed or not warps,
        f"{call} belongs to {owners}, but is called from warps {sorted(warps)}. "
        "Move the call, or pass the role that makes it.",
    )
