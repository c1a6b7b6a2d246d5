"""Combining one value from each thread of a role, or of that role in every block of a cluster."""

import functools
from dataclasses import replace
from typing import Any

import cutlass
from cutlass import Uint32, cute

from tilekit import _dsl, cluster, ldst, numeric, trace, warp
from tilekit.errors import require
from tilekit.roles import Role
from tilekit.sync.barriers import barrier
from tilekit.sync.mbarrier import allocate_at_entry
from tilekit.target import WARP
from tilekit.tile import Tile
from tilekit.warp.exchange import Combine, combiner


def reduce(
    value: Any, op: Combine = "add", role: Role | None = None, *, over_cluster: bool = False
) -> Any:
    """`warp.reduce` over a role, by default the block. All its threads call, and get the result.

    The value has 32, 64 or 128 bits. The order is fixed, so results repeat. With `over_cluster`,
    the role calls in every block of the cluster.
    """
    role, blocks = Role.given("reduce", role), cluster.size() if over_cluster else 1
    role.require_caller("reduce")
    value = value if isinstance(value, cute.TensorSSA) else cutlass.as_numeric(value)
    bits, count = numeric.bit_size(value), blocks * role.warps
    require(
        bits in (32, 64, 128) and role.copies == 1,
        f"reduce takes 32, 64 or 128 bits from a role without copies, not {bits} from {role}.",
    )
    value = warp.reduce(value, op)
    if count == 1:
        return value

    # Calls in a loop take two sets of slots in turn: no warp can be more than one call ahead.
    tile = Tile(Uint32, (2, count * bits // 32), swizzle=0)
    slots, calls = trace.at_entry(object(), lambda: (tile.allocate(), trace.cell(0)))
    side, parity, words = calls[0] & 1, calls[0] >> 1 & 1, numeric.bitcast(value, Uint32)
    calls[0] += 1
    if blocks == 1:
        ldst.SharedStore(bits)(slots, words, warp.elect(), index=(side, role.warp()))
        barrier(role)
    else:
        landed = replace(allocate_at_entry(role.warps, 2), awaited=True)[side]
        with _dsl.when(warp.lane() < blocks):
            mine = side, cluster.rank() * role.warps + role.warp()
            landed.send(slots, words, index=mine, peer=warp.lane())
        landed.arrive(warp.elect(), expect_bytes=blocks * bits // 8)
        landed.wait(parity, name="the values of a reduction")

    width = min(count & -count, WARP)
    load = functools.partial(ldst.SharedLoad(bits), slots, dtype=value.dtype)
    parts = [load(index=(side, i + (warp.lane() & width - 1))) for i in range(0, count, width)]
    return warp.reduce(functools.reduce(combiner("reduce", op, value.dtype), parts), op, width)
