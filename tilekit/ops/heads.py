"""`attention`."""

import math
import types
from collections.abc import Callable
from dataclasses import replace

import numpy
import torch
from cutlass import Constexpr

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels import attention as kernels
from tilekit.kernels.tiling import ChainConfig
from tilekit.ops import forward, operands, outputs, rules
from tilekit.ops.costs import Gpu
from tilekit.runtime.plans import Launch

Tensor = torch.Tensor
WIDTHS = (64, 128, 256)

# The microseconds that each takes for a step, and besides for a tile, on an H200.
CONFIGS = {
    ChainConfig(192, 128, 64): (1.4, 1.0),
    ChainConfig(128, 128, 64): (1.1, 0.5),
    ChainConfig(64, 128, 64, (2, 4, 4)): (0.8, 0.5),
    ChainConfig(128, 128, 128): (1.48, 1.2),
    ChainConfig(64, 128, 128): (1.0, 0.8),
    ChainConfig(128, 80, 256, (1, 2, 2), outbox=False): (1.65, 2.6),
    ChainConfig(128, 64, 256, (1, 2, 2)): (1.37, 2.5),
    ChainConfig(64, 80, 256, (1, 2, 2)): (1.1, 2),
}

_kernel = runtime.function(kernels.attention, aligned_ends=["out", "sums"])


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v`, as `scaled_dot_product_attention` with `enable_gqa`.

    The tensors are (batch, heads, length, width), in bfloat16 or float16, with a width of 64, 128
    or 256 and any strides. `k` and `v` may have fewer heads. Hopper only, and with no backward.

    Args:
        is_causal: Query i sees the keys 0 to i, as in torch, whatever the two lengths.
        scale: A positive number, by default `1 / sqrt(width)`.
    """
    return _attention(q, k, v, None, None if scale is None else float(scale), bool(is_causal))


def _result(q: Tensor, k: Tensor, v: Tensor, scale: float | None, is_causal: bool) -> Tensor:
    rules.require_halves("attention", q=q, k=k, v=v)
    if not (
        q.dim() == k.dim() == 4
        and k.shape == v.shape
        and q.shape[0] == k.shape[0]
        and q.shape[3] == k.shape[3]
        and any(q.shape[3] == width for width in WIDTHS)
        and (k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0)
        and (k.shape[2] > 0 or q.numel() == 0)
    ):
        raise UsageError(
            f"attention: the shapes are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. "
            "`q` must be (batch, heads, queries, width), with a width of 64, 128 or 256, and `k` "
            "and `v` (batch, a divisor of heads, at least one key, width)."
        )
    if q.stride(1) < q.stride(2):  # As in torch, the heads then merge again without a copy.
        _, heads, length, width = q.shape
        return q.new_empty_strided(q.shape, (length * heads * width, width, heads * width, 1))
    return q.new_empty(q.shape)


def config_for(shape: torch.Size, keys: int, causal: bool, gpu: Gpu) -> ChainConfig:
    """The one whose busiest SM should finish first."""
    batch, heads, queries, width = shape

    def microseconds(config: ChainConfig) -> float:
        ends = config.m * numpy.arange(1, math.ceil(queries / config.m) + 1)
        seen = numpy.minimum(ends if causal else ends + keys, keys)
        step, tile = CONFIGS[config]
        tiles = numpy.ceil(seen / config.n) * step + tile
        rounds = batch * heads * len(tiles) / gpu.multiprocessors
        if causal:  # The shares are even, but for about half of the last round's range.
            return max(tiles.max(), (rounds + 0.5 / rounds) * tiles.mean() * (rounds > 1))
        return math.ceil(rounds) * tiles.mean()

    return min((config for config in CONFIGS if config.width == width), key=microseconds)


def _parts(shape: torch.Size, keys: int, config: ChainConfig, gpu: Gpu) -> int:
    """Among how many blocks to share a tile's keys. Merging them costs about four steps."""
    tiles, steps = shape[0] * shape[1] * math.ceil(shape[2] / config.m), math.ceil(keys / config.n)
    parts = max(min(gpu.multiprocessors // tiles, steps // 2), 1)
    return parts if math.ceil(steps / parts) + 4 <= steps else 1


def _bind(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float | None, is_causal: Constexpr[bool]
) -> Launch:
    rules.require_hopper("attention", q)
    (batch, heads, length, width), queries, results = q.shape, q, out
    if length == 1 and not is_causal:  # The heads that share their keys fill one tile.
        queries, results = (x.view(batch, k.shape[1], heads // k.shape[1], width) for x in (q, out))
    tensors = [operands.readable(*each) for each in ((queries, q), (k, k), (v, v))]
    tensors.append(forward.written(results, out))
    gpu = Gpu.of(q.device)
    config = config_for(queries.shape, k.shape[2], is_causal, gpu)
    workspaces: list[Callable[[], Tensor | None]] = [types.NoneType] * 2
    if not is_causal and (parts := _parts(queries.shape, k.shape[2], config, gpu)) > 1:
        config, shape = replace(config, outbox=False), (*queries.shape[:2], parts, queries.shape[2])
        empty = (q.new_empty(*shape, columns, dtype=torch.float32) for columns in (width, 2))
        workspaces = list(map(outputs.allocator, empty))
    sums, softmaxes = workspaces
    launch = forward.bind(_kernel, tensors, 1.0, sums(), softmaxes(), is_causal, config)

    def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float | None) -> None:
        if scale is not None and not 1e-30 < scale < 1e30:
            raise UsageError(f"attention: `scale` is {scale}, but must be from 1e-30 to 1e30.")
        launch(q, k, v, out, scale or width**-0.5, sums(), softmaxes())

    return run


_attention = forward.op("attention", _result, _bind)
