"""A block of Llama 3 8B with random weights, on `tilekit.ops` and in plain PyTorch.

Both go through torch.compile, which supplies the rotary embedding and the update of the cache.
Run it: python examples/llama_block.py
"""

import functools
from typing import NamedTuple

import torch
from torch.nn import functional

from tilekit import ops
from tilekit.debug import timing

HEAD, EPS = 128, 1e-5
randn = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


class Weights(NamedTuple):
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor

    @staticmethod
    def random(width=4096, hidden=14336, kv_heads=8):
        shapes = [(width + 2 * kv_heads * HEAD, width), (width, width)]
        shapes += [(hidden, width), (hidden, width), (width, hidden)]
        norms = (1 + randn(width) / 10 for _ in range(2))
        return Weights(*norms, *(randn(shape) / shape[1] ** 0.5 for shape in shapes))


def rotated(x, turns):
    (first, second), (cos, sin) = x.chunk(2, -1), turns
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def into_heads(qkv, cache, turns):
    """The queries, and the cache's keys and values with these tokens' as their last."""
    kv_heads, tokens = cache.shape[2], qkv.shape[1]
    heads = qkv.unflatten(-1, (-1, HEAD)).transpose(1, 2)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    cache[:, :, :, -tokens:] = torch.stack([rotated(k, turns), v])
    return rotated(q.transpose(1, 2), turns[:, :, None]).transpose(1, 2), *cache


def with_tilekit(w, x, cache, turns):
    qkv = ops.matmul(ops.rms_norm(x, w.attention_norm, EPS), w.qkv.T)
    mixed = ops.attention(*into_heads(qkv, cache, turns), is_causal=x.shape[1] > 1)
    x = ops.matmul(mixed.transpose(1, 2).flatten(2), w.out.T, bias=x)
    return ops.matmul(ops.swiglu(ops.rms_norm(x, w.mlp_norm, EPS), w.gate, w.up), w.down.T, bias=x)


def with_torch(w, x, cache, turns):
    qkv = functional.rms_norm(x, x.shape[-1:], w.attention_norm, EPS) @ w.qkv.T
    mixed = functional.scaled_dot_product_attention(
        *into_heads(qkv, cache, turns), is_causal=x.shape[1] > 1, enable_gqa=True
    )
    x = x + mixed.transpose(1, 2).flatten(2) @ w.out.T
    normed = functional.rms_norm(x, x.shape[-1:], w.mlp_norm, EPS)
    return x + (functional.silu(normed @ w.gate.T) * (normed @ w.up.T)) @ w.down.T


def inputs(w, batch, tokens, past):
    """A whole prompt with no past, or one token after a past."""
    kv_heads = (len(w.qkv) - len(w.out)) // (2 * HEAD)
    positions, pairs = torch.arange(past, past + tokens), torch.arange(0, HEAD, 2)
    angles = torch.outer(positions, 500_000 ** (-pairs / HEAD)).cuda()
    cache = randn(2, batch, kv_heads, past + tokens, HEAD)
    return randn(batch, tokens, len(w.out)), cache, torch.stack([angles.cos(), angles.sin()])


def check(block, w, x, cache, turns):
    """Against float32, the error must be under twice that of PyTorch in bfloat16."""
    exact = with_torch(Weights(*(each.float() for each in w)), x.float(), cache.float(), turns)
    ours, theirs = ((f(w, x, cache.clone(), turns) - exact).norm() for f in (block, with_torch))
    assert ours < 2 * theirs, f"The error is {ours}, and PyTorch's {theirs}."


if __name__ == "__main__":
    weights = Weights.random()
    blocks = {"tilekit": with_tilekit, "torch.compile": with_torch}
    blocks = {name: torch.compile(f, fullgraph=True, dynamic=False) for name, f in blocks.items()}
    cases = {"prefill, 4096 tokens": (1, 4096, 0), "decode, 16 after 2047": (16, 1, 2047)}
    for case, sizes in cases.items():
        arguments = weights, *inputs(weights, *sizes)
        check(blocks["tilekit"], *arguments)
        ours, theirs = timing.compare(blocks, [arguments]).values()
        print(f"{case}: {ours * 1e6:.0f} µs, {theirs / ours:.2f} times as fast as torch.compile")
