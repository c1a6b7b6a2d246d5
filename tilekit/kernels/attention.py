"""out = softmax(scale * q @ k.T) @ v, for tensors of shape (batch, heads, length, width)."""

import functools
import math
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Uint32, const_expr, cute

import tilekit as tk
from tilekit.kernels.chain import Chain
from tilekit.kernels.online_softmax import OnlineSoftmax
from tilekit.kernels.tiling import ChainConfig

_reciprocal = functools.partial(cute.math.rcp, approx=True, ftz=True)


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


@cute.kernel
def attention_kernel(
    maps: tuple[Any, ...],
    order: tk.TileOrder,
    scale: Float32,
    group: Uint32,
    causal: Constexpr[bool],
    config: Constexpr[ChainConfig],
) -> None:
    chain, team, keys = Chain.start(maps, config), config.team, Int32(maps[1].extents[2])

    def load() -> None:
        for turn in order.mine():
            batch, head, m, _ = order[turn]
            shared = batch, Int32(Uint32(head) // group)
            chain.fill((batch, head, m, 0), shared, _steps(m, keys, causal, config))

    def attend() -> None:
        for turn in order.mine():
            batch, head, m, _ = order[turn]
            weigh = functools.partial(
                _weigh,
                scale=scale,
                first_row=m * config.m,
                keys=keys,
                causal=causal,
            )
            start = OnlineSoftmax.start(config.m, team.math)
            softmax, sums = chain.multiply(_steps(m, keys, causal, config), weigh, start)
            # As in torch, a row whose scores are all minus infinity gives zeros.
            total = softmax.total()
            factor = tk.where(total > 0.0, total.map(_reciprocal), 0.0)
            chain.store((batch, head, m, 0), sums * factor)

    team.run(load=load, math=attend)


def _steps(m: Int32, keys: Int32, causal: bool, config: ChainConfig) -> Int32:
    """The tiles of keys that tile `m` of the queries sees."""
    seen = cutlass.min((m + 1) * config.m, keys) if causal else keys
    return Int32(Uint32(seen + config.n - 1) // Uint32(config.n))


@cute.jit
def attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.Tensor,
    scale: Float32,
    stream: Any,
    causal: Constexpr[bool],
    config: Constexpr[ChainConfig],
) -> None:
    """`scale` is positive. Each head of `k` and `v` serves a group of neighbouring ones of `q`."""
    maps = config.maps(q, k, tk.transpose(v), out)
    if const_expr(causal):
        order: tk.TileOrder = tk.TriangleOrder(maps[0].count(2), batch=q.shape[:2])
    else:
        order = tk.TileOrder(maps[0].count(2), 1, batch=q.shape[:2])
    group = Uint32(q.shape[1]) // Uint32(k.shape[1])
    kernel = attention_kernel(maps, order, scale * math.log2(math.e), group, causal, config)
    config.team.launch(kernel, grid=order.grid, stream=stream, use_pdl=True)
