"""A product for each expert's rows, on Hopper. Run it: python examples/grouped_gemm.py"""

import itertools

import torch
from cutlass import Int32, Uint32, cute

import tilekit as tk
from tilekit import mma, runtime, tma
from tilekit.errors import require_before_launch

BM, BN, BK = 128, 256, 64
TEAM = tk.Team(math=tk.Role(8, registers=232), load=tk.Role(1, registers=40))


@cute.jit
def for_each_tile(offsets, columns, work):
    """Deal all groups' tiles round the blocks, and call `work` for this block's."""
    turn = Uint32(cute.arch.block_idx()[0])
    for expert in range(offsets.shape[0] - 1):
        start, end = offsets[expert], offsets[expert + 1]
        rows = Uint32(end - start + BM - 1) // BM
        while turn < rows * Uint32(columns):
            work(expert, start + Int32(turn % rows) * BM, end, Int32(turn // rows))
            turn += Uint32(cute.arch.grid_dim()[0])
        turn -= rows * Uint32(columns)


@cute.kernel
def grouped_kernel(x: tma.Map, w: tma.Map, offsets, y_map: tma.Map, y):
    acc = mma.Accumulator((BM, BN), TEAM.math)
    pipe = tk.Pipeline(x, w, stages=4, producer=TEAM.load, consumer=TEAM.math)
    outbox = tma.Outbox(y_map, TEAM.math, per_warp=True)

    def load(expert, row, end, n):
        for k in range(x.count(1)):
            tma.fill(pipe, x.at(row, k * BK), w[expert, n, k])

    def math(expert, row, end, n):
        acc.begin()
        for _ in range(x.count(1)):
            stage = pipe.wait()
            acc.mma(*stage.tiles, release=stage)
        sums = acc.read()
        if row + BM <= end:
            outbox.store(y_map.at(row, n * BN), sums)
        else:  # TMA would write on into the next group's rows.
            mine = sums.row_indices() < end - row
            sums.store(cute.domain_offset((row, 0), y), (0, n), where=mine)

    TEAM.run(
        load=lambda: for_each_tile(offsets, w.count(1), load),
        math=lambda: for_each_tile(offsets, w.count(1), math),
    )


@runtime.function(aligned_ends=["y"])
@cute.jit
def grouped_gemm(x, w, offsets, y, stream):
    """y[rows] = x[rows] @ w[e].T, where expert e has the rows from offsets[e] to offsets[e + 1].

    The offsets are int32 on the GPU, and must rise from 0 to at most the number of rows.
    """
    experts, n, k = w.shape
    require_before_launch(offsets.shape[0] == experts + 1, "Give {} offsets.", experts + 1)
    fits = (x.shape[1] == k) & (y.shape[0] == x.shape[0]) & (y.shape[1] == n)
    require_before_launch(fits, "`x` must be (tokens, {}), and `y` (tokens, {}).", k, n)
    x_map, w_map, y_map = tma.Map(x, (BM, BK)), tma.Map(w, (None, BN, BK)), tma.Map(y, (16, 64))
    kernel = grouped_kernel(x_map, w_map, offsets, y_map, y)
    TEAM.launch(kernel, grid=tk.multiprocessors(), stream=stream)


if __name__ == "__main__":
    bounds = [0, *itertools.accumulate(i * 37 % 301 for i in range(100))]
    x = torch.randn(bounds[-1], 328, dtype=torch.bfloat16, device="cuda")
    w, y = torch.randn(100, 1000, 328, dtype=x.dtype, device="cuda"), x.new_empty(len(x), 1000)
    grouped_gemm(x, w, torch.tensor(bounds, dtype=torch.int32, device="cuda"), y)
    parts = [
        x[start:end].float() @ w[e].float().T
        for e, (start, end) in enumerate(itertools.pairwise(bounds))
    ]
    torch.testing.assert_close(y.float(), torch.cat(parts), atol=0.01, rtol=0.01)
    print("y agrees with a product for each expert")
