"""Combining a fragment's values along an axis: in each thread, each warp, and then the role."""

import functools
from collections.abc import Callable
from typing import Any

from tilekit import ldst, warp
from tilekit.roles import Role
from tilekit.sync.barriers import barrier
from tilekit.tile import Tile


def reduce_along(
    axis: int, held: dict[tuple[int, int], Any], combine: Callable[[Any, Any], Any], role: Role
) -> list[Any]:
    """From a thread's values by their places, the total of each of its rows, or of its columns."""
    totals: dict[int, Any] = {}
    for place, value in held.items():
        kept = place[1 - axis]
        totals[kept] = combine(totals[kept], value) if kept in totals else value
    values = list(totals.values())
    for lanes in (1, 2) if axis else (4, 8, 16):
        values = [combine(value, warp.shuffle_xor(value, lanes)) for value in values]
    return _across_warps(values, combine, role) if axis == 0 and role.warps > 1 else values


def _across_warps(values: list[Any], combine: Callable[[Any, Any], Any], role: Role) -> list[Any]:
    """Combine each value with those of the role's other warps that have the same lane % 4."""
    dtype, quad = values[0].dtype, warp.lane() & 3
    shared = Tile(dtype, (role.copies, role.warps, len(values), 4), swizzle=0).allocate()
    for i, value in enumerate(values):
        at = role.copy(), role.warp(), i, quad
        ldst.SharedStore(dtype.width)(shared, value, warp.lane() < 4, index=at)
    barrier(role)
    load = functools.partial(ldst.SharedLoad(dtype.width), shared)
    totals = [
        functools.reduce(
            combine, (load(index=(role.copy(), w, i, quad)) for w in range(role.warps))
        )
        for i in range(len(values))
    ]
    barrier(role)
    return totals
