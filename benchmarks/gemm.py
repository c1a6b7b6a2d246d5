"""`ops.matmul` against cuBLAS, in bf16. Sizes are M x N x K."""

import torch

from benchmarks.results import measure
from tilekit import ops
from tilekit.debug import timing

LARGE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (4096, 4096, 14336)]
OTHERS = [
    *[(1024, 1024, 1024), (2048, 2048, 2048), (3000, 3000, 3000), (1536, 6144, 4096)],
    *[(6144, 5120, 2560), (16384, 3072, 768), (512, 512, 16384), (16, 14336, 4096)],
    (4096, 50257, 768),
]
SUSTAINED = {"rounds": 3, "pause": 0.2, "replays": 60}


def operands(m, n, k, weights_transposed=True):
    a = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    return a, a.new_empty(n, k).normal_().T if weights_transposed else a.new_empty(k, n).normal_()


def product(group, m, n, k, *, weights_transposed=True, **options):
    inputs = timing.cold_inputs(lambda: operands(m, n, k, weights_transposed))
    a, b = inputs[0]
    torch.testing.assert_close(
        ops.matmul(a, b), (a.float() @ b.float()).bfloat16(), atol=0.1, rtol=0.01
    )
    cases = {f"{m}x{n}x{k}": ops.matmul}
    return measure(
        group, cases, ("cuBLAS", torch.mm), inputs, 2 * m * n * k / 1e12, "TFLOP/s", **options
    )


def run():
    for size in LARGE:
        yield from product("Large a @ w.T", *size, rounds=21)
    for size in LARGE:
        yield from product("Large a @ w.T, sustained", *size, **SUSTAINED)
    for size in LARGE[:2]:
        yield from product("Large a @ b", *size, weights_transposed=False)
    for size in OTHERS:
        yield from product("Other a @ w.T", *size)
