"""`attention`."""

import math

import torch
from cutlass import Constexpr

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels import attention as kernels
from tilekit.kernels.chain import Tiling
from tilekit.ops import forward, operands, rules
from tilekit.runtime.plans import Launch

Tensor = torch.Tensor
WIDTHS = (64, 128, 256)

_kernel = runtime.function(kernels.attention, aligned_ends=["out"])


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
    if scale is None:
        scale = 0.0
    elif not 1e-30 < scale < 1e30:
        raise UsageError(f"attention: `scale` is {scale}, but must be from 1e-30 to 1e30.")
    return _attention(q, k, v, None, float(scale), bool(is_causal))


def _result(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool) -> Tensor:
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
        return q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
    return q.new_empty(q.shape)


def tiling_for(q: Tensor, keys: int, causal: bool) -> Tiling:
    width = q.shape[3]
    return Tiling(128, 64 if width == 256 else 128, width)


def _bind(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, is_causal: Constexpr[bool]
) -> Launch:
    rules.require_hopper("attention", q)
    (batch, heads, length, width), queries, results = q.shape, q, out
    if length == 1 and not is_causal:  # The heads that share their keys fill one tile.
        queries, results = (x.view(batch, k.shape[1], heads // k.shape[1], width) for x in (q, out))
    tensors = [operands.readable(*each) for each in ((queries, q), (k, k), (v, v))]
    tensors.append(forward.written(results, out))
    tiling = tiling_for(queries, k.shape[2], is_causal)
    launch, default = forward.bind(_kernel, tensors, 1.0, is_causal, tiling), 1 / math.sqrt(width)
    return lambda q, k, v, out, scale: launch(q, k, v, out, scale or default)


_attention = forward.op("attention", _result, _bind)
