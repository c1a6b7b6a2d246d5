"""`conv2d`."""

import math
from dataclasses import replace
from numbers import Integral

import torch
from cutlass import Constexpr
from torch.nn import functional

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels import conv
from tilekit.kernels.tiling import Config, with_either_start
from tilekit.ops import forward, gemms, operands, rules
from tilekit.ops.costs import Problem
from tilekit.runtime.arguments import TensorKind
from tilekit.runtime.plans import Launch
from tilekit.tma.im2col import corners_of

Tensor = torch.Tensor
Pair = int | tuple[int, int]
TILES = with_either_start(
    *(Config(128, n, overlap="backlog") for n in (256, 192, 160, 128, 64)),
    Config(256, 128, overlap="backlog"),
    *(Config(m, n, overlap="ping-pong") for m, n in ((192, 128), (256, 64))),
    *(Config(m, n, cluster=(1, 1, 2)) for m, n in ((128, 128), (128, 64), (64, 64))),
    Config(64, 64),
)

_kernel = runtime.function(conv.conv2d, aligned_ends=["out"])


def conv2d(
    x: Tensor, w: Tensor, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """As `torch.conv2d` with one group and no bias, in bfloat16 or float16. No backward.

    `x` is (N, C, H, W) and `w` (K, C, R, S). Each is copied first unless it is in channels-last
    format with a multiple of 8 channels. The result is in that format. Strides go up to 8.
    """
    window = (
        _pair("stride", stride, 1),
        _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
    )
    return _conv2d(x, w, None, *window[0], *window[1], *window[2])


def _pair(name: str, value: Pair, least: int) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(each, Integral) and each >= least for each in pair):
        raise UsageError(f"conv2d: `{name}` is {value!r}, not one or two integers from {least} on.")
    return tuple(map(int, pair))


def _result(x: Tensor, w: Tensor, **window: int) -> Tensor:
    rules.require_halves("conv2d", x=x, w=w)
    if (
        x.dim() != 4
        or w.dim() != 4
        or x.shape[1] != w.shape[1]
        or min(*x.shape[1:], *w.shape[1:]) == 0
    ):
        raise UsageError(
            f"conv2d: the shapes are {tuple(x.shape)} and {tuple(w.shape)}, but must be "
            "(N, C, H, W) and (K, C, R, S), of which only N and K may be 0."
        )
    sides = []
    for axis, name in (2, "h"), (3, "w"):
        reach = window[f"dilation_{name}"] * (w.shape[axis] - 1) + 1
        padded = x.shape[axis] + 2 * window[f"padding_{name}"]
        if padded < reach:
            raise UsageError(
                f"conv2d: the filter spans {reach} pixels on axis {axis}, but `x` has {padded} "
                "with its padding."
            )
        sides.append((padded - reach) // window[f"stride_{name}"] + 1)
    filters, row = w.shape[0], sides[1] * w.shape[0]
    return x.new_empty_strided((x.shape[0], filters, *sides), (sides[0] * row, 1, row, filters))


def _folded(x: Tensor, w: Tensor, stride: int, padding: int) -> list[Tensor]:
    """The same convolution with a filter one pixel wide, whose channels are a whole row of taps.

    TMA takes as long for a pixel of three channels as for one of 32.
    """
    (_, channels, _, taps), x, w = w.shape, x.permute(0, 2, 3, 1), w.permute(0, 2, 3, 1)
    rows = functional.pad(x.flatten(2), (padding * channels,) * 2)
    windows = rows.unfold(2, taps * channels, stride * channels)
    return [each.permute(0, 3, 1, 2) for each in (windows, w.flatten(2).unsqueeze(2))]


def _bind(
    x: Tensor,
    w: Tensor,
    out: Tensor,
    stride_h: Constexpr[int],
    stride_w: Constexpr[int],
    padding_h: Constexpr[int],
    padding_w: Constexpr[int],
    dilation_h: Constexpr[int],
    dilation_w: Constexpr[int],
) -> Launch:
    filters, channels, *taps = w.shape
    window = (stride_h, stride_w), (padding_h, padding_w), (dilation_h, dilation_w)
    corners_of("conv2d", list(zip(taps, *window, strict=True)))
    if channels < 8 and 1 < taps[1] <= 64 // channels and dilation_w == 1:
        rest = stride_h, 1, padding_h, 0, dilation_h, 1
        return lambda x, w, out: _conv2d(*_folded(x, w, stride_w, padding_w), out, *rest)
    tensors = [operands.readable(each.permute(0, 2, 3, 1), each) for each in (x, w)]
    tensors.append(pixels := forward.written(out.permute(0, 2, 3, 1).view(-1, filters), out))
    depth = math.prod(taps) * math.ceil(channels / 64) * 64
    aligned = TensorKind.of(pixels.tensor, ends=False).aligned
    problem = Problem(
        len(pixels.tensor),
        filters,
        depth,
        aligned_output=aligned,
        repeats=max(math.prod(taps) / (stride_h * stride_w), 1),
    )
    config = gemms.config_for(TILES, problem, x.device)
    config = replace(config, k=next(k for k in (16, 32, 64) if k >= min(channels, 64)))
    return forward.bind(_kernel, tensors, tuple(taps), *window, config)


_conv2d = forward.op("conv2d", _result, _bind)
