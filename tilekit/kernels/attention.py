"""out = softmax(scale * q @ k.T) @ v, for tensors of shape (batch, heads, length, width)."""

import math
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Uint32, const_expr, cute

import tilekit as tk
from tilekit.kernels.attention_parts import merge_parts
from tilekit.kernels.chain import Chain, Steps
from tilekit.kernels.online_softmax import OnlineSoftmax, normalizer
from tilekit.kernels.tiling import ChainConfig


@cute.jit
def _weigh(
    softmax: OnlineSoftmax,
    step: Int32,
    scores: tk.Fragment,
    scale: Float32,
    first_row: Int32,
    keys: Int32,
    causal: Constexpr[bool],
) -> tuple[OnlineSoftmax, tk.Fragment, tk.Fragment]:
    """Mask the keys past the end, or past a row's own position, and take the softmax's step."""
    start = step * scores.shape[1]
    seen_by_all = cutlass.min(first_row + 1, keys) if const_expr(causal) else keys
    if start + scores.shape[1] > seen_by_all:
        seen = tk.minimum(scores.row_indices() + (first_row + 1), keys) if causal else keys
        scores = tk.where(scores.column_indices() < seen - start, scores, -math.inf)
    return softmax.take(scores, scale)


def _steps(
    m: Int32, part: Int32, keys: Int32, parts: Any, causal: bool, config: ChainConfig
) -> Steps:
    """The tiles of keys that tile `m` of the queries sees, or one of `parts` even shares."""
    seen = cutlass.min((m + 1) * config.m, keys) if causal else keys
    count = Uint32(seen + config.n - 1) // Uint32(config.n)
    if parts is None:
        return 0, Int32(count)
    return Int32(count * Uint32(part) // parts), Int32(count * Uint32(part + 1) // parts)


@cute.kernel
def attention_kernel(
    maps: tuple[Any, ...],
    softmaxes: cute.Tensor | None,
    order: tk.TileOrder,
    scale: Float32,
    group: Uint32,
    causal: Constexpr[bool],
    config: Constexpr[ChainConfig],
) -> None:
    chain, team, keys = Chain.start(maps, config), config.team, Int32(maps[1].extents[2])
    parts = None if softmaxes is None else Uint32(softmaxes.shape[2])

    def load() -> None:
        for turn in order.mine():
            batch, head, m, part = order[turn]
            steps = _steps(m, part, keys, parts, causal, config)
            chain.fill((batch, head, m, 0), (batch, Int32(Uint32(head) // group)), steps)

    def attend() -> None:
        for turn in order.mine():
            batch, head, m, part = order[turn]
            steps = _steps(m, part, keys, parts, causal, config)
            weigh = partial(_weigh, scale=scale, first_row=m * config.m, keys=keys, causal=causal)
            softmax, sums = chain.multiply(steps, weigh, OnlineSoftmax.start(config.m, team.math))
            if const_expr(softmaxes is None):
                chain.store((batch, head, m, 0), sums * softmax.total().map(normalizer))
            else:
                chain.store((batch, head, part, m, 0), sums)
                softmax.top.store(softmaxes, (batch, head, part, m, 0))
                softmax.total().store(softmaxes, (batch, head, part, m, 1))

    team.run(load=load, math=attend)


@cute.jit
def attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.Tensor,
    scale: Float32,
    sums: cute.Tensor | None,
    softmaxes: cute.Tensor | None,
    stream: Any,
    causal: Constexpr[bool],
    config: Constexpr[ChainConfig],
) -> None:
    """`scale` is positive. Each head of `k` and `v` serves a group of neighbouring ones of `q`.

    With `sums` and `softmaxes`, as for `merge_parts`, several blocks share the keys of a tile.
    """
    maps = config.maps(q, k, tk.transpose(v), out if sums is None else sums)
    group, scale = Uint32(q.shape[1]) // Uint32(k.shape[1]), scale * math.log2(math.e)
    if const_expr(causal):
        order: tk.TileOrder = tk.TriangleOrder(maps[0].count(2), batch=q.shape[:2])
    else:
        order = tk.TileOrder(
            maps[0].count(2), 1 if sums is None else sums.shape[2], batch=q.shape[:2]
        )
    kernel = attention_kernel(maps, softmaxes, order, scale, group, causal, config)
    config.team.launch(kernel, grid=order.grid, stream=stream, use_pdl=True)
    if const_expr(sums is not None):
        merge_parts(sums, softmaxes, out, scale, config.width, stream)
