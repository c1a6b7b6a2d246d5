"""A persistent, warp-specialised GEMM with multicast loads and any Python function as its epilogue.

One source serves Hopper and Blackwell. Run it: python examples/gemm.py
"""

import cutlass
import torch
from cutlass import cute

import tilekit as tk
from tilekit import mma, runtime, tma

BM, BN, BK = 128, 256, 64
CLUSTER = 2  # Two blocks, one above the other, each load half of B for both.
TEAM = tk.Team(math=tk.Role(8, registers=232), load=tk.Role(1, 40), issue=tk.Role(1, 40))


@cute.kernel
def gemm_kernel(a: tma.Map, b: tma.Map, c: tma.Map, order, epilogue: cutlass.Constexpr):
    acc = mma.Accumulator((BM, BN), TEAM.math, issuer=TEAM.issue)
    pipe = tk.Pipeline(a, b, stages=4, producer=TEAM.load, consumer=acc.issuer)
    outbox = tma.Outbox(c, TEAM.math, per_warp=True)

    def load():
        for turn in order.mine():
            m, n = order[turn]
            for k in range(a.count(1)):
                tma.fill(pipe, a[m, k], b[n, k])

    def math():
        for turn in order.mine():
            if acc.begin():  # On Blackwell `issue` runs this part, a tile ahead of `math`.
                for _ in range(a.count(1)):
                    stage = pipe.wait()
                    acc.mma(*stage.tiles, release=stage)
            if acc.end():
                outbox.store(order[turn], acc.read().map(epilogue))

    TEAM.run(load=load, math=math, issue=math)


@runtime.function
@cute.jit
def gemm(a, b, c, stream, epilogue: cutlass.Constexpr):
    """c = epilogue(a @ b.T)"""
    a_map = tma.Map(a, (BM, BK))
    b_map = tma.Map(b, (BN, BK), multicast=CLUSTER)
    c_map = tma.Map(c, (16, 64))  # What one warp sends at a time.
    order = tk.TileOrder(a_map.count(0), b_map.count(0), cluster=CLUSTER)
    kernel = gemm_kernel(a_map, b_map, c_map, order, epilogue)
    TEAM.launch(kernel, grid=order.grid, cluster=CLUSTER, stream=stream)


def relu(x):
    return cute.where(x > 0, x, 0.0)


if __name__ == "__main__":
    x, w, y = torch.randn(3, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    gemm(x, w, y, relu)
    torch.testing.assert_close(y, torch.relu(x @ w.T), atol=0.01, rtol=0.01)
    print("y = relu(x @ w.T) agrees with torch")
