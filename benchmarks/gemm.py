"""`ops.matmul` and `ops.scaled_matmul` against cuBLAS, and QuACK if it is installed."""

import functools
import importlib.util
from unittest import mock

import torch

import tilekit as tk
from benchmarks.results import measure
from benchmarks.shapes import Shape
from tilekit import ops
from tilekit.debug import timing

BF16 = torch.bfloat16
KINDS = {
    "Large": [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (4096, 4096, 14336)],
    "Medium": [
        *[(1024, 1024, 1024), (2048, 2048, 2048), (3000, 3000, 3000), (1536, 6144, 4096)],
        *[(512, 512, 16384), (16384, 256, 512)],
    ],
    "Decode": [(1, 4096, 14336), (16, 4096, 4096), (16, 14336, 4096), (128, 4096, 4096)],
}
DEEP = [(768, 768, 8192), (512, 1024, 16384), (256, 512, 32768), (128, 1024, 8192)]
DEEP += [(640, 384, 20480), (200, 1280, 13824), (1152, 768, 12288)]
UNALIGNED = [(4096, 50257, 768), (4095, 4097, 4099)]
FLOAT8 = [(4096, 4096, 4096), (8192, 8192, 8192), (16, 14336, 4096)]
SUSTAINED = {"rounds": 3, "pause": 0.2, "replays": 60}


def product(group, shape, ours=ops.matmul, peer=torch.mm, dtype=BF16, **options):
    inputs = timing.cold_inputs(lambda: shape.operands(dtype))
    return compare(group, str(shape), inputs, shape.flops, ours, peer, **options)


def compare(group, case, inputs, flops, ours, peer, **options):
    expected = peer(*inputs[0])
    for function in ours, *options.get("others", {}).values():
        error = (function(*inputs[0]) - expected).abs().max()
        assert error <= 0.02 * expected.abs().max(), f"{case} is wrong."
    return measure(
        group, {case: ours}, ("cuBLAS", peer), inputs, flops / 1e12, "TFLOP/s", **options
    )


def quack_tuned_for(shape):
    """Its own tuner tries all its configurations, each for 20 calls in place of 200 and more."""
    if not importlib.util.find_spec("quack"):
        return {}
    from quack import autotuner, gemm_interface

    timer = "_bench_cuda_graph_l2_rotate"
    brief = functools.partial(getattr(autotuner, timer), warmup_target_ms=5, n_timed_calls=20)
    with mock.patch.object(autotuner, timer, brief):
        gemm_interface.gemm(*shape.operands())
    return {"QuACK": gemm_interface.gemm}


def with_gelu(shape):
    bias = torch.randn(shape.n, dtype=BF16, device="cuda")
    ours = functools.partial(ops.matmul, bias=bias, epilogue=tk.gelu)
    peer = functools.partial(torch._addmm_activation, bias, use_gelu=True)
    return product("Bias and GELU", shape, ours, peer)


def in_float8(shape, fast):
    one = torch.ones((), device="cuda")
    scales = {"scale_a": one, "scale_b": one, "out_dtype": BF16}
    ours = functools.partial(ops.scaled_matmul, **scales, fast_accum=fast)
    peer = functools.partial(torch._scaled_mm, **scales, use_fast_accum=fast)
    return product("fp8" + ", fast accumulation" * fast, shape, ours, peer, torch.float8_e4m3fn)


def batched(count, shape):
    inputs = timing.cold_inputs(
        lambda: [
            x.mT.repeat(count, 1, 1).mT if x.stride(0) == 1 else x.repeat(count, 1, 1)
            for x in shape.operands()
        ]
    )
    case = f"{count} times {shape}"
    return compare("Other calls", case, inputs, count * shape.flops, ops.matmul, torch.bmm)


def other_calls():
    yield from batched(64, Shape(1024, 1024, 128))
    yield from batched(8, Shape(512, 4096, 1024, "NN"))
    shape = Shape(4096, 3072, 2048)
    residual = torch.randn(shape.m, shape.n, dtype=BF16, device="cuda")
    adding = functools.partial(ops.matmul, bias=residual), functools.partial(torch.addmm, residual)
    calls = {
        "with a residual": (BF16, *adding),
        "in int8": (torch.int8, ops.matmul, torch._int_mm),
        "in tf32": (torch.float32, ops.matmul, torch.mm),
    }
    torch.set_float32_matmul_precision("high")
    for case, (dtype, *functions) in calls.items():
        inputs = timing.cold_inputs(functools.partial(shape.operands, dtype))
        yield from compare("Other calls", f"{shape} {case}", inputs, shape.flops, *functions)
    torch.set_float32_matmul_precision("highest")


def run():
    for kind, sizes in KINDS.items():
        for shape in (Shape(*size) for size in sizes):
            yield from product(kind, shape, others=quack_tuned_for(shape))
    for size in DEEP:
        yield from product("Deep", Shape(*size), rounds=5)
    for size in KINDS["Large"][:2]:
        yield from product("Large, sustained", Shape(*size), **SUSTAINED)
    compiled = {"torch.compile": torch.compile(lambda a, b: a @ b, dynamic=False)}
    for size in UNALIGNED:
        yield from product("Unaligned", Shape(*size), others=compiled, rounds=5)
    yield from with_gelu(Shape(16384, 3072, 768))
    for fast in False, True:
        for size in FLOAT8:
            yield from in_float8(Shape(*size), fast)
    yield from other_calls()
