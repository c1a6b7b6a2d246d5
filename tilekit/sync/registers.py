"""Moving registers between the warpgroups of a block. A `Team` does this for its roles."""

from cutlass.cute import arch

from tilekit import _dsl, analysis, target, warp
from tilekit.errors import require
from tilekit.roles import require_budget
from tilekit.target import WARP, WARPGROUP

_REGISTER_FILE = 65536


def registers_at_launch(call: str) -> int:
    """The registers that each thread starts with, in a kernel that changes that number."""
    blocks = _dsl.launch_shape()[2]
    require(
        blocks > 0,
        f"{call}: ptxas ignores register budgets unless the launch sets `min_blocks_per_mp`. "
        "Set it, or launch the kernel with `team.launch`.",
    )
    threads = -(-analysis.block_threads() // (WARP * WARPGROUP)) * WARP * WARPGROUP
    return min(256, _REGISTER_FILE // (blocks * threads) // 8 * 8)


def set_registers(count: int, *, previous: int | None = None) -> None:
    """Give each thread `count` registers. Whole warpgroups call. PTX: `setmaxnreg`.

    Growing waits until other warpgroups have given enough up. `previous` is the number that the
    threads have now, if not that at launch; synchronise the warpgroup between two changes.
    """
    call = "set_registers"
    warp.require_warpgroups(call)
    target.REGISTER_BUDGETS.require(call)
    require_budget(call, count)
    at_launch = registers_at_launch(call)
    others = analysis.block_threads() // (WARP * WARPGROUP) - 1
    most = at_launch + others * (at_launch - 24)
    require(
        count <= most,
        f"{call}: {count} registers could never be granted. The block has at most {most} for one "
        "warpgroup.",
    )
    if count > (previous or at_launch):
        arch.setmaxregister_increase(count)
    elif count < (previous or at_launch):
        arch.setmaxregister_decrease(count)
