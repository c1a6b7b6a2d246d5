"""Attention on Hopper, with heads 128 wide. Run it: python examples/attention.py"""

import math

import torch
from cutlass import cute

import tilekit as tk
from tilekit import mma, runtime, tma

BM, BN, WIDTH = 128, 128, 128
SCALE = math.log2(math.e) / math.sqrt(WIDTH)  # The hardware has powers of 2, not of e.
TEAM = tk.Team(math=tk.Role(8, registers=240), load=tk.Role(1, 24))


@cute.kernel
def attention_kernel(q: tma.Map, k: tma.Map, v: tma.Map, out):
    q_pipe = tk.Pipeline(q, stages=1, producer=TEAM.load, consumer=TEAM.math)
    kv_pipe = tk.Pipeline(k, v, stages=3, producer=TEAM.load, consumer=TEAM.math)
    products, sums = mma.Accumulator((BM, BN), TEAM.math), mma.Accumulator((BM, WIDTH), TEAM.math)
    m, head, batch = cute.arch.block_idx()

    def load():
        tma.fill(q_pipe, q[batch, head, m, 0])
        for n in range(k.count(2)):
            tma.fill(kv_pipe, k[batch, head, n, 0], v[batch, head, n, 0])

    def attend():
        queries = tk.Fragment.load(*q_pipe.wait().tiles, like=TEAM.math)
        top = tk.Fragment.full((BM, 1), -math.inf, TEAM.math)
        total = tk.Fragment.full((BM, 1), 0.0, TEAM.math)
        for n in range(k.count(2)):
            stage = kv_pipe.wait()
            keys, values = stage.tiles
            products.begin()
            products.mma(queries, keys)
            scores, left = products.read() * SCALE, k.extents[2] - n * BN
            if left < BN:
                scores = tk.where(scores.column_indices() < left, scores, -math.inf)
            new_top = tk.maximum(top, scores.max(1))
            weights, decay = (scores - new_top).map(tk.exp2), (top - new_top).map(tk.exp2)
            top, total = new_top, total * decay + weights.sum(1)
            sums.write(sums.read() * decay)
            sums.mma(weights.to(v.tile.dtype), tk.transpose(values))
            sums.wait(release=stage)
        (sums.read() * (1.0 / total)).store(out, (batch, head, m, 0))

    TEAM.run(load=load, math=attend)


@runtime.function(aligned_ends=["out"])
@cute.jit
def attention(q, k, v, out, stream):
    """All four are (batch, heads, length, 128)."""
    q_map = tma.Map(q, (None, None, BM, WIDTH))
    k_map, v_map = tma.Map(k, (None, None, BN, WIDTH)), tma.Map(v, (None, None, BN, WIDTH))
    grid = q_map.count(2), q.shape[1], q.shape[0]
    TEAM.launch(attention_kernel(q_map, k_map, v_map, out), grid=grid, stream=stream)


if __name__ == "__main__":
    q, k, v, out = torch.randn(4, 2, 8, 1000, WIDTH, dtype=torch.bfloat16, device="cuda")
    attention(q, k, v, out)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(out, expected, atol=0.005, rtol=0.01)
    print("out = softmax(q @ k.T / sqrt(128)) @ v agrees with torch")
