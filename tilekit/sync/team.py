"""Warp specialisation: the roles of a block, their register budgets, and the launch they need."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
from cutlass.cute import arch

from tilekit import _dsl, analysis, target, trace, warp
from tilekit.errors import require
from tilekit.roles import Role
from tilekit.target import WARP, WARPGROUP

_REGISTER_FILE = 65536
_MAX_WARPS = 32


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
            first = _round_up(end) if role.warps >= WARPGROUP or role.registers != budget else end
            self._roles[name] = replace(role, first_warp=first, name=name)
            end, budget = first + role.warps, role.registers
        self._warps = _round_up(end) if budget else end
        require(
            self._warps <= _MAX_WARPS,
            f"Team: these roles take {self._warps} warps, but a block has at most {_MAX_WARPS}.",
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
        self, kernel: Any, *, grid: Any, cluster: int | tuple[int, ...] = 1, **options: Any
    ) -> None:
        """Launch `kernel(arguments)` with this team as its block. `options` go to the DSL."""
        trace.require_launcher("Team.launch")
        shape = (*(cluster if isinstance(cluster, tuple) else (cluster,)), 1, 1)[:3]
        if math.prod(shape) > 1:
            target.SM_90.require("A cluster")
            options["cluster"] = shape
        kernel.launch(grid=grid, block=self.threads, **{"min_blocks_per_mp": 1, **options})

    def run(self, **bodies: Callable[[], None]) -> None:
        """Run each role's function in its warps, with its budget. The whole block calls, once.

        Make it the kernel's last statement: ptxas drops a budget if the branches meet again
        before a role's work.
        """
        threads = math.prod(trace.block_shape("Team.run"))
        require(
            bodies.keys() == self._roles.keys(),
            f"Team.run: pass one function for each of {', '.join(self._roles)}; "
            f"got {', '.join(bodies) or 'none'}.",
        )
        require(
            threads == self.threads == len(analysis.calling_threads()),
            f"Team.run: the team has {self.threads} threads, but "
            f"{len(analysis.calling_threads())} get here. Launch it with `team.launch`, "
            "and call `run` outside any condition on the thread.",
        )
        # Roles with one budget share a branch: a warpgroup must run one and the same setmaxnreg.
        by_budget = itertools.groupby(self._roles.values(), lambda role: role.registers)
        sections = [list(roles) for _, roles in by_budget]
        initial = self._check_budgets(sections)

        def run_section(roles: list[Role]) -> None:
            budget = roles[0].registers
            if budget and budget != initial and target.REGISTER_BUDGETS:
                grow = budget > initial
                (arch.setmaxregister_increase if grow else arch.setmaxregister_decrease)(budget)
            _branch([(role.active(), bodies[role.name]) for role in roles])

        _branch(
            [
                (warp.index() < _round_up(roles[-1].warp_range.stop), partial(run_section, roles))
                for roles in sections
            ],
            exhaustive=True,
        )

    def _check_budgets(self, sections: list[list[Role]]) -> int:
        """Return the registers that each thread has at launch."""
        blocks = _dsl.launch_shape()[2]
        groups = _round_up(self._warps) // WARPGROUP
        initial = min(256, _REGISTER_FILE // (max(blocks, 1) * groups * WARPGROUP * WARP) // 8 * 8)
        if not any(roles[0].registers for roles in sections):
            return initial
        require(
            blocks > 0,
            "Team.run: ptxas ignores register budgets unless the launch sets `min_blocks_per_mp`. "
            "Launch the kernel with `team.launch`.",
        )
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
        return initial


def _branch(cases: Sequence[tuple[Any, Callable[[], None]]], exhaustive: bool = False) -> None:
    """A run-time if/elif chain. If `exhaustive`, the last case is the else."""
    (condition, body), *rest = cases

    def then() -> None:
        body()

    if rest:
        cutlass.if_generate(condition, then, lambda: _branch(rest, exhaustive))
    elif exhaustive:
        body()
    else:
        cutlass.if_generate(condition, then)
