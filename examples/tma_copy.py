"""A copy by TMA, a tile to a block. Run it: python examples/tma_copy.py"""

import torch
from cutlass import cute

import tilekit as tk
from tilekit import runtime, tma, warp

TILE = 16, 128


@cute.kernel
def copy_kernel(x: tma.Map, y: tma.Map):
    buffer, loaded = x.tile.allocate(), tk.Mbarrier.allocate(arrivals=1)
    column, row, _ = cute.arch.block_idx()

    tma.load(x[row, column], buffer, loaded)  # The barrier now expects the tile's bytes,
    loaded.arrive(warp.elect())  # and has its one arrival.
    loaded.wait(parity=0)
    tma.store(y[row, column], buffer)


@runtime.function
@cute.jit
def copy(x, y, stream):
    """y = x, for matrices."""
    x_map, y_map = tma.Map(x, TILE), tma.Map(y, TILE)
    grid = x_map.count(1), x_map.count(0), 1
    copy_kernel(x_map, y_map).launch(grid=grid, block=32, stream=stream)


if __name__ == "__main__":
    x = torch.randn(1001, 3000, dtype=torch.bfloat16, device="cuda")
    y = torch.zeros_like(x)
    copy(x, y)
    torch.testing.assert_close(y, x, atol=0, rtol=0)
    print("y = x agrees with torch")
