"""A linear layer with its bias and GELU, on Hopper. Run it: python examples/fused_epilogue.py"""

import torch
from cutlass import Float32, cute

import tilekit as tk
from tilekit import mma, runtime, tma

BM, BN, BK = 128, 256, 64
CLUSTER = 2
TEAM = tk.Team(math=tk.Role(8, registers=232), load=tk.Role(1, registers=40))


@cute.kernel
def linear_kernel(x: tma.Map, w: tma.Map, bias, y: tma.Map, order):
    acc = mma.Accumulator((BM, BN), TEAM.math)
    pipe = tk.Pipeline(x, w, stages=4, producer=TEAM.load, consumer=TEAM.math)
    backlog = tma.Backlog(tma.Outbox(y, TEAM.math, per_warp=True), (BM, BN))

    def load():
        for turn in order.mine():
            m, n = order[turn]
            for k in range(x.count(1)):
                tma.fill(pipe, x[m, k], w[n, k])

    def math():
        for turn in order.mine():
            acc.begin()
            for _ in range(x.count(1)):
                stage = pipe.wait()
                acc.mma(*stage.tiles, release=stage)
                backlog.send_piece()  # Of the last tile, while the tensor cores work on this one.
            backlog.flush()
            index, sums = order[turn], acc.read()
            sums += tk.Fragment.load(bias, index, like=sums).to(Float32)
            backlog.put(index, sums.map(tk.gelu))
        backlog.flush()

    TEAM.run(load=load, math=math)


@runtime.function(aligned_ends=["bias", "y"])
@cute.jit
def linear_gelu(x, w, bias, y, stream):
    """y = gelu(x @ w.T + bias)"""
    x_map, w_map = tma.Map(x, (BM, BK)), tma.Map(w, (BN, BK), multicast=CLUSTER)
    every_row = cute.make_layout((x.shape[0], bias.shape[0]), stride=(0, bias.stride[0]))
    order = tk.TileOrder(x_map.count(0), w_map.count(0), cluster=CLUSTER)
    bias_matrix, y_map = cute.make_tensor(bias.iterator, every_row), tma.Map(y, (16, 64))
    kernel = linear_kernel(x_map, w_map, bias_matrix, y_map, order)
    TEAM.launch(kernel, grid=order.grid, cluster=CLUSTER, stream=stream)


if __name__ == "__main__":
    x, w = (torch.randn(rows, 520, dtype=torch.bfloat16, device="cuda") for rows in (4100, 3000))
    bias, y = torch.randn(3000, dtype=x.dtype, device="cuda"), x.new_empty(4100, 3000)
    linear_gelu(x, w, bias, y)
    expected = torch.nn.functional.gelu(x.float() @ w.float().T + bias, approximate="tanh")
    torch.testing.assert_close(y.float(), expected, atol=0.01, rtol=0.01)
    print("y = gelu(x @ w.T + bias) agrees with torch")
