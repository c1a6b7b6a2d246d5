"""A product on Hopper's tensor cores, a tile to a block. Run it: python examples/first_wgmma.py"""

import torch
from cutlass import cute

import tilekit as tk
from tilekit import mma, runtime, tma

BM, BN, BK = 128, 128, 64
TEAM = tk.Team(math=tk.Role(warps=4), load=tk.Role(warps=1))


@cute.kernel
def product_kernel(a: tma.Map, b: tma.Map, c):
    acc = mma.Accumulator((BM, BN), TEAM.math)
    pipe = tk.Pipeline(a, b, stages=3, producer=TEAM.load, consumer=TEAM.math)
    m, n, _ = cute.arch.block_idx()

    def load():
        for k in range(a.count(1)):
            tma.fill(pipe, a[m, k], b[n, k])

    def math():
        for _k in range(a.count(1)):
            stage = pipe.wait()
            acc.mma(*stage.tiles, release=stage)
        acc.read().store(c, (m, n))

    TEAM.run(load=load, math=math)


@runtime.function(aligned_ends=["c"])  # Rows that end on 16 bytes get 128-bit stores.
@cute.jit
def product(a, b, c, stream):
    """c = a @ b.T"""
    a_map, b_map = tma.Map(a, (BM, BK)), tma.Map(b, (BN, BK))
    grid = a_map.count(0), b_map.count(0), 1
    TEAM.launch(product_kernel(a_map, b_map, c), grid=grid, stream=stream)


if __name__ == "__main__":
    x, w = (torch.randn(rows, 520, dtype=torch.bfloat16, device="cuda") for rows in (1001, 3000))
    y = x.new_empty(1001, 3000)
    product(x, w, y)
    torch.testing.assert_close(y.float(), x.float() @ w.float().T, atol=0.01, rtol=0.01)
    print("y = x @ w.T agrees with torch")
