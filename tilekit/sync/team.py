"""Warp specialisation: the roles of a block, their register budgets, and the launch they need."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import CellType
from typing import Any, TypedDict

import cutlass
from cutlass import cute
from typing_extensions import Unpack

from tilekit import _dsl, analysis, profiling, target, trace, warp
from tilekit.errors import require, require_before_launch, require_constant, require_type
from tilekit.roles import Role
from tilekit.sync.registers import registers_at_launch, set_registers
from tilekit.target import MAX_WARPS, WARP, WARPGROUP


class LaunchOptions(TypedDict, total=False):
    """The options of the DSL's `launch` that tilekit passes on."""

    stream: Any
    smem: int | None
    use_pdl: bool
    min_blocks_per_mp: int
    preferred_smem_carveout: int | None


def _round_up(warps: int) -> int:
    return -(-warps // WARPGROUP) * WARPGROUP


class Team:
    """The roles of a block, placed in the order given and reached by name: `team.math`.

    A role of four or more warps starts on a warpgroup. So does one whose register budget differs
    from that of the role before it, since budgets apply to whole warpgroups.
    """

    def __init__(self, **roles: Role) -> None:
        require(roles, "Team: name at least one role, as in Team(load=Role(1), math=Role(4)).")
        self._roles: dict[str, Role] = {}
        end, budget = 0, None
        for name, role in roles.items():
            require(
                not hasattr(Team, name), f"Team: `{name}` is taken. Give the role another name."
            )
            require_type("Team", name, role, Role)
            first = _round_up(end) if role.warps >= WARPGROUP or role.registers != budget else end
            self._roles[name] = replace(role, first_warp=first, name=name)
            end, budget = self._roles[name].warp_range.stop, role.registers
        self._warps = _round_up(end) if any(role.registers for role in roles.values()) else end
        require(
            self._warps <= MAX_WARPS,
            f"Team: these roles take {self._warps} warps, but a block has at most {MAX_WARPS}.",
        )

    def __getattr__(self, name: str) -> Role:
        roles = vars(self).get("_roles", {})
        if name not in roles:
            raise AttributeError(f"The team has no role `{name}`, only {', '.join(roles)}.")
        role: Role = roles[name]
        return role

    def __repr__(self) -> str:
        return f"Team({', '.join(f'{name}={role!r}' for name, role in self._roles.items())})"

    @property
    def threads(self) -> int:
        """The block size."""
        return WARP * self._warps

    def launch(
        self,
        kernel: Any,
        *,
        grid: Any,
        cluster: int | tuple[int, ...] = 1,
        **options: Unpack[LaunchOptions],
    ) -> None:
        """Launch `kernel(arguments)` with this team as its block. `options` go to the DSL."""
        trace.require_launcher("Team.launch")
        shape = (*(cluster if isinstance(cluster, tuple) else (cluster,)), 1, 1)[:3]
        require_constant("Team.launch", "cluster", math.prod(shape), 1, 16)
        for axis, (blocks, size) in enumerate(zip(cute.wrap(grid), shape, strict=False)):
            if size > 1:
                message = (
                    f"Team.launch: axis {axis} of the grid has {{}} blocks, which is not a multiple"
                )
                require_before_launch(
                    blocks // size * size == blocks, f"{message} of the cluster's {size}.", blocks
                )
        settings: dict[str, Any] = {"min_blocks_per_mp": 1, **options}
        if math.prod(shape) > 1:
            target.SM_90.require("A cluster")
            settings["cluster"] = shape
        kernel.launch(grid=grid, block=self.threads, **settings)
        trace.run_final_checks()

    def run(self, **bodies: Callable[[], None]) -> None:
        """Run each role's function in its warps, with its budget. The whole block calls, once.

        Make it the kernel's last statement: ptxas drops a budget if the branches meet again
        before a role's work.
        """
        threads = math.prod(trace.block_shape("Team.run"))
        require(
            bodies.keys() == self._roles.keys() and all(map(callable, bodies.values())),
            f"Team.run: pass one function, not its result, for each of {', '.join(self._roles)}; "
            f"got {', '.join(bodies) or 'none'}.",
        )
        require(
            threads == self.threads == len(analysis.callers().threads),
            f"Team.run: the team has {self.threads} threads, but "
            f"{len(analysis.callers().threads)} get here. Launch it with `team.launch`, "
            "and call `run` outside any condition on the thread.",
        )
        # Roles with one budget share a branch: a warpgroup must run one and the same setmaxnreg.
        by_budget = itertools.groupby(self._roles.values(), lambda role: role.registers)
        sections = [list(roles) for _, roles in by_budget]
        if any(role.registers for role in self._roles.values()):
            self._check_budgets(sections)

        def run_section(roles: list[Role]) -> None:
            if roles[0].registers and target.REGISTER_BUDGETS:
                set_registers(roles[0].registers)
            _branch(
                [(role.active(), partial(_run_role, role, bodies[role.name])) for role in roles]
            )

        _branch(
            [
                (warp.index() < _round_up(roles[-1].warp_range.stop), partial(run_section, roles))
                for roles in sections
            ],
            exhaustive=True,
        )

    def _check_budgets(self, sections: list[list[Role]]) -> None:
        initial, groups = registers_at_launch(), _round_up(self._warps) // WARPGROUP
        total = sum(
            (roles[0].registers or initial)
            * (_round_up(roles[-1].warp_range.stop) - roles[0].first_warp)
            for roles in sections
        )
        require(
            total <= initial * groups * WARPGROUP,
            f"Team.run: the budgets of the {groups} warpgroups add up to {total // WARPGROUP} "
            f"registers, but the block has {initial * groups} to share out. Lower a budget.",
        )


def _branch(cases: Sequence[tuple[Any, Callable[[], None]]], exhaustive: bool = False) -> None:
    """A run-time if/elif chain. If `exhaustive`, the last case is the else."""
    (condition, body), *rest = cases

    if rest:
        cutlass.if_generate(condition, body, lambda: _branch(rest, exhaustive))
    elif exhaustive:
        body()
    else:
        cutlass.if_generate(condition, body)


def _run_role(role: Role, body: Callable[[], None]) -> None:
    trace.role_names().append(role.name)
    with _variables_restored(body), profiling.region(role.name):
        body()
    trace.role_ends()[trace.role_names().pop()] = _dsl.placeholder()


@contextmanager
def _variables_restored(function: Callable[[], None]) -> Iterator[None]:
    """Undo what tracing a function does to the variables that it captures.

    The DSL rebinds a captured tensor that a loop writes to, to a value that exists only in that
    branch. The next role would then use it.
    """
    saved: dict[int, tuple[CellType, object]] = {}

    def remember(value: object) -> None:
        for cell in getattr(value, "__closure__", None) or ():
            if id(cell) not in saved:
                with suppress(ValueError):  # The variable has no value yet.
                    saved[id(cell)] = cell, cell.cell_contents
                    remember(cell.cell_contents)

    remember(function)
    yield
    for cell, value in saved.values():
        cell.cell_contents = value
