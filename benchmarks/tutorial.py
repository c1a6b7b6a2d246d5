"""The tutorial's examples, beside `torch.mul` on as many bytes, or beside cuBLAS."""

import functools

import torch

from benchmarks.results import measure
from benchmarks.shapes import random
from examples import (
    attention,
    drop_in,
    first_wgmma,
    fused_epilogue,
    gemm,
    pipeline,
    tma_copy,
    vector_copy,
)
from tilekit import runtime
from tilekit.debug import timing

ROWS, COLUMNS = 2**16, 4096
"""Of what is streamed: far more than L2 holds."""
SIZE = 4096
"""Of the cube that is multiplied."""


def streamed(case, function, x, y, expected, **tolerances):
    function(x, y)
    torch.testing.assert_close(y, expected, **tolerances)
    nbytes = x.nbytes + y.nbytes
    source, doubled = (random(nbytes // 8, dtype=torch.float32) for _ in range(2))
    peer = "torch.mul", lambda *_: torch.mul(source, 2, out=doubled)
    group = "Tutorial, memory"
    return measure(group, {case: function}, peer, [(x, y)], nbytes / 1e9, "GB/s", pause=0.005)


def multiplied(case, function, peer):
    inputs = timing.cold_inputs(lambda: [random(SIZE, SIZE) for _ in "xwy"])
    x, w, y = inputs[0]
    function(x, w, y)
    expected = peer(x, w, torch.empty_like(y))
    assert (y - expected).abs().max() <= 0.02 * expected.abs().max(), f"{case} is wrong."
    work = 2 * SIZE**3 / 1e12
    return measure(
        "Tutorial, products", {case: function}, ("cuBLAS", peer), inputs, work, "TFLOP/s"
    )


def memory():
    x, exact = random(ROWS, COLUMNS), {"atol": 0, "rtol": 0}
    flat, sums = x.view(-1), torch.zeros(ROWS, device="cuda")
    yield from streamed(
        "vector_copy", vector_copy.copy, flat, torch.zeros_like(flat), flat, **exact
    )
    yield from streamed("tma_copy", tma_copy.copy, x, torch.zeros_like(x), x, **exact)
    x = x.float()
    yield from streamed("pipeline", pipeline.row_sums, x, sums, x.sum(1), atol=1e-3, rtol=0)
    normalize, expected = runtime.function(drop_in.normalize), torch.nn.functional.normalize(x)
    yield from streamed("drop_in", normalize, x, torch.zeros_like(x), expected)


def products():
    bias = random(SIZE)

    def mm(x, w, y):
        return torch.mm(x, w.T, out=y)

    def mm_with_gelu(x, w, y):
        return torch._addmm_activation(bias, x, w.T, use_gelu=True, out=y)

    yield from multiplied("first_wgmma", first_wgmma.product, mm)
    yield from multiplied("gemm", functools.partial(gemm.gemm, epilogue=lambda sums: sums), mm)
    yield from multiplied(
        "fused_epilogue", lambda x, w, y: fused_epilogue.linear_gelu(x, w, bias, y), mm_with_gelu
    )


def attended():
    inputs = timing.cold_inputs(lambda: [random(2, 16, SIZE, 128) for _ in "qkvo"])
    attention.attention(*inputs[0])
    peer = "torch", lambda q, k, v, _: torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(inputs[0][3], peer[1](*inputs[0]), atol=0.01, rtol=0.01)
    cases, work = {"attention": attention.attention}, 4 * 32 * SIZE**2 * 128 / 1e12
    return measure("Tutorial, attention", cases, peer, inputs, work, "TFLOP/s")


def run():
    yield from memory()
    yield from products()
    yield from attended()
