"""Moving registers between the warpgroups of a block. A `Team` does this for its roles."""

from cutlass.cute import arch

from tilekit import _dsl, analysis, target, warp
from tilekit.errors import require
from tilekit.roles import require_budget
from tilekit.target import REGISTER_FILE, WARP, WARPGROUP


def registers_at_launch() -> int:
    """The most registers that each thread can start with, as it does if the kernel has budgets."""
    threads = -(-analysis.block_threads() // (WARP * WARPGROUP)) * WARP * WARPGROUP
    return min(256, REGISTER_FILE // (max(_dsl.launch_shape()[2], 1) * threads) // 8 * 8)


def set_registers(count: int, *, previous: int | None = None) -> None:
    """Give each thread `count` registers. Whole warpgroups call. PTX: `setmaxnreg`.

    Growing waits until other warpgroups have given enough up. `previous` is the number that the
    threads have now, if not that at launch; synchronise the warpgroup between two changes.
    """
    call = "set_registers"
    warp.require_warpgroups(call)
    target.REGISTER_BUDGETS.require(call)
    require_budget(call, count)
    require(
        _dsl.launch_shape()[2] > 0,
        "ptxas ignores register budgets unless the launch sets `min_blocks_per_mp`. "
        "Set it, or launch the kernel with `team.launch`.",
    )
    at_launch, callers = registers_at_launch(), analysis.callers()
    groups = analysis.block_threads() // (WARP * WARPGROUP)
    growing = len(callers.warps) // WARPGROUP if callers.exact else 1
    require(
        growing * count + (groups - growing) * 24 <= groups * at_launch,
        f"{call}: {count} registers for {growing} of the {groups} warpgroups could never be "
        f"granted, since the block has {groups * at_launch} to share out.",
    )
    if count > (previous or at_launch):
        arch.setmaxregister_increase(count)
    elif count < (previous or at_launch):
        arch.setmaxregister_decrease(count)
