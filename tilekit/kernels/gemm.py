"""c = a @ b: a persistent, warp-specialised GEMM with multicast loads."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, const_expr, cute

import tilekit as tk
from tilekit import mma, tma

TEAM = tk.Team(math=tk.Role(8, registers=232), load=tk.Role(1, 40), issue=tk.Role(1, 40))


@dataclass(frozen=True)
class Config:
    """The shape of the work that one block does."""

    m: int = 128
    n: int = 256
    k: int = 64
    stages: int = 4
    cluster: int = 2
    """Blocks, one above the other, that share each tile of B."""
    pair: bool = False
    """On Blackwell: the two blocks multiply as one, and each holds half of B."""
    blocks: int | None = None
    """The most blocks to launch: by default, one for each SM."""


@cute.kernel
def gemm_kernel(
    a: tma.Map, b: tma.Map, c: Any, order: tk.TileOrder, config: Constexpr[Config]
) -> None:
    acc = mma.Accumulator((config.m, config.n), TEAM.math, issuer=TEAM.issue, pair=config.pair)
    pipe = tk.Pipeline(a, b, stages=config.stages, producer=TEAM.load, consumer=acc.issuer)
    if const_expr(isinstance(c, tma.Map)):
        outbox = tma.Outbox(c, TEAM.math, per_warp=True)
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()

    def load() -> None:
        for turn in order.mine():
            m, n = order[turn]
            for k in cutlass.range(a.count(1), unroll=1):
                tma.fill(pipe, a[m, k], b[n, k])

    def math() -> None:
        for turn in order.mine():
            index = order[turn]
            if acc.begin():
                for _ in cutlass.range(a.count(1), unroll=1):
                    stage = pipe.wait()
                    acc.mma(*stage.tiles, release=stage)
            if acc.end():
                if const_expr(isinstance(c, tma.Map)):
                    outbox.store(index, acc.read())
                else:
                    acc.read().store(c, index)

    TEAM.run(load=load, math=math, issue=math)


@cute.jit
def gemm(
    a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, stream: Any, config: Constexpr[Config]
) -> None:
    """`a` and `b` may have either axis contiguous. `c` goes through TMA if its rows are aligned."""
    a_map = tma.Map(a, (config.m, config.k))
    b_map = tma.Map(
        tk.transpose(b), (config.n, config.k), multicast=config.cluster, pair=config.pair
    )
    out = tma.Map(c, (16, 64)) if const_expr(c.iterator.alignment >= 16) else c
    order = tk.TileOrder(
        a_map.count(0), b_map.count(0), cluster=config.cluster, blocks=config.blocks
    )
    kernel = gemm_kernel(a_map, b_map, out, order, config)
    TEAM.launch(kernel, grid=order.grid, cluster=config.cluster, stream=stream, use_pdl=True)
