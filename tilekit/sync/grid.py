"""A barrier across the whole grid, and the launch that makes it safe."""

import math
from typing import Any

import cutlass
from cutlass import AddressSpace, Int32, Int64, Uint32, cute
from cutlass.cute import arch
from typing_extensions import Unpack

from tilekit import _dsl, ldst, ptx, target, trace
from tilekit.errors import require
from tilekit.sync.barriers import barrier
from tilekit.sync.polling import wait_until
from tilekit.sync.team import LaunchOptions

_ROUND = 1 << 31


def launch_cooperative(
    kernel: Any, *, block: Any, max_blocks: Any = None, **options: Unpack[LaunchOptions]
) -> None:
    """Launch `kernel(arguments)` with as many blocks as the GPU can hold at once.

    The grid has one axis, and at most `max_blocks`. `options` go to the DSL's launch.
    """
    trace.require_launcher("launch_cooperative")
    require("cluster" not in options, "launch_cooperative: the grid cannot be sized for clusters.")
    # The kernel exists only once its launch has traced it, so its occupancy is filled in after.
    resident, threads = _dsl.placeholder(), math.prod(cute.wrap(block))
    blocks = resident * target.multiprocessors()
    if max_blocks is not None:
        blocks = cutlass.max(cutlass.min(blocks, Int32(max_blocks)), 1)
    kernel.launch(grid=(blocks, 1, 1), block=block, cooperative=True, **options)
    _dsl.define(
        resident, lambda: _dsl.blocks_per_multiprocessor(kernel, threads, options.get("smem"))
    )


def _counter() -> cute.Pointer:
    """The word that the driver sets aside for a cooperative launch, as CUDA's headers find it."""
    high, low = (ptx.emit("mov.u32", Uint32, f"%envreg{n}", pure=True) for n in (1, 2))
    workspace = ptx.emit("mov.b64", Int64, [low, high], pure=True)
    return cute.make_ptr(Uint32, workspace + 4, AddressSpace.gmem)


def _has_flipped(counter: cute.Pointer, before: Uint32) -> Any:
    return ldst.ldg32(counter, order="acquire") ^ before >= Uint32(_ROUND)


def grid_barrier() -> None:
    """Wait for every thread of the grid, and see their writes. The whole block calls.

    PTX: between two `bar.sync`, one thread's `atom.release.add` and loop on `ld.acquire`.
    """
    trace.require_kernel("grid_barrier")
    require(
        _dsl.is_cooperative(),
        "grid_barrier would hang unless all blocks are resident. "
        "Launch the kernel with `tilekit.launch_cooperative`.",
    )
    barrier()
    with _dsl.when(arch.linear_thread_idx() == 0):
        # The arrivals of one round add up to 2^31, so the last flips the top bit and no other.
        others = Uint32(math.prod(arch.grid_dim()) - 1)
        share = Uint32(
            cutlass.select_(sum(arch.block_idx()) == 0, Uint32(_ROUND) - others, Uint32(1))
        )
        counter = _counter()
        before = ldst.atomic.add(counter, share, order="release")
        wait_until(lambda: _has_flipped(counter, before), "the grid barrier")
    barrier()
