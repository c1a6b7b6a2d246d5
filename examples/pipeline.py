"""Row sums: one warp loads ahead, while eight add. Run it: python examples/pipeline.py"""

import torch
from cutlass import Float32, cute

import tilekit as tk
from tilekit import ldst, runtime, tma, warp

ROWS = 8
TEAM = tk.Team(math=tk.Role(warps=ROWS), load=tk.Role(warps=1))


@cute.kernel
def row_sums_kernel(x: tma.Map, sums):
    pipe = tk.Pipeline(x, stages=4, producer=TEAM.load, consumer=TEAM.math)
    m = cute.arch.block_idx()[0]

    def load():
        for k in range(x.count(1)):
            tma.fill(pipe, x[m, k])

    def math():
        row, total = TEAM.math.warp(), Float32(0)
        for _ in range(x.count(1)):
            stage = pipe.wait()
            values = ldst.lds128(stage.tiles[0], index=(row, warp.lane()))
            stage.release()
            total += values.to(Float32).reduce(cute.ReductionOp.ADD, 0.0, 0)
        total, i = warp.reduce(total), m * ROWS + row
        ldst.stg32(sums, total, (warp.lane() == 0) & (i < sums.shape[0]), index=i)

    TEAM.run(load=load, math=math)


@runtime.function
@cute.jit
def row_sums(x, sums, stream):
    """sums = x.sum(1), in float32."""
    columns = 32 * 128 // x.element_type.width  # 128 bits for each lane.
    x_map = tma.Map(x, (ROWS, columns), swizzle=0)
    TEAM.launch(row_sums_kernel(x_map, sums), grid=x_map.count(0), stream=stream)


if __name__ == "__main__":
    x = torch.randn(1001, 3000, dtype=torch.bfloat16, device="cuda")
    sums = torch.empty(1001, device="cuda")
    row_sums(x, sums)
    torch.testing.assert_close(sums, x.float().sum(1), atol=1e-3, rtol=0)
    print("sums = x.sum(1) agrees with torch")
