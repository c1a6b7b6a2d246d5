"""`ops.attention` in bf16, against the faster of cuDNN and, if installed, FlashAttention-4."""

import functools
import importlib.util
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.results import measure
from benchmarks.shapes import random
from tilekit import ops
from tilekit.debug import timing

# Batch, heads, heads of the keys, queries, keys, width.
OTHERS = [
    *[(1, 32, 8, 3000, 3000, 128), (3, 12, 12, 1500, 1500, 64), (1, 8, 8, 1024, 1024, 128)],
    *[(1, 16, 16, 5000, 5000, 256), (64, 12, 12, 197, 197, 64)],
]
DECODE = [(16, 32, 8, 1, 4096, 128), (1, 32, 8, 1, 4096, 128)]


def cudnn(q, k, v, is_causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=True
        )


def flash(q, k, v, is_causal):
    from flash_attn.cute import flash_attn_func

    out, _ = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=is_causal)
    return out.transpose(1, 2)


def case(group, size, is_causal):
    batch, heads, kv_heads, queries, keys, width = size
    shapes = [(batch, heads, queries, width), *[(batch, kv_heads, keys, width)] * 2]
    inputs = timing.cold_inputs(lambda: [random(*shape) for shape in shapes])
    ours, peer, other = (
        functools.partial(f, is_causal=is_causal) for f in (ops.attention, cudnn, flash)
    )
    others = {"FA4": other} if importlib.util.find_spec("flash_attn") else {}
    for function in ours, *others.values():
        torch.testing.assert_close(function(*inputs[0]), peer(*inputs[0]), atol=0.02, rtol=0.02)
    name = f"{batch}x{heads}/{kv_heads}x{keys}x{width}" + " causal" * is_causal
    work = 4 * batch * heads * queries * keys * width / (1 + is_causal) / 1e12
    (row,) = measure(
        group, {name: ours}, ("cuDNN", peer), inputs, work, "TFLOP/s", others, rounds=5
    )
    peers = {"cuDNN": row.peer_seconds, **row.others}
    return replace(row, peer="best peer", peer_seconds=min(peers.values()), others=peers)


def run():
    for width in 64, 128, 256:
        for is_causal in False, True:
            for length in 1024, 2048, 4096, 8192, 16384:
                size = 16384 // length, 2048 // width, 2048 // width, length, length, width
                yield case(f"Attention, width {width}", size, is_causal)
    for size in OTHERS:
        yield from (case("Attention, other sizes", size, causal) for causal in (False, True))
    yield from (case("Attention, one query", size, False) for size in DECODE)
