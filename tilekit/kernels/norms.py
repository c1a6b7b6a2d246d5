"""Softmax and RMSNorm along the last axis."""

import functools
import math
import operator
from typing import Any

from cutlass import Constexpr, Float32, cute

import tilekit as tk
from tilekit.kernels.online_softmax import LOWEST, exp, merge
from tilekit.kernels.row import Row, Spread


def _sum(vectors: Any) -> Float32:
    return sum(value for vector in vectors for value in vector.to_elements())


@cute.kernel
def softmax_kernel(x: cute.Tensor, y: cute.Tensor, spread: Constexpr[Spread]) -> None:
    row = Row(x, y, spread, outside=-math.inf)
    # Each thread starts from its own maximum, so the threads meet only once.
    values = (value for vector in row for value in vector.to_elements())
    own = functools.reduce(cute.arch.fmax, values, Float32(LOWEST))
    whole = row.reduce(tk.vector([own, _sum(exp(vector - own) for vector in row)]), merge)
    factor = exp(own - whole[0]) / whole[1]
    row.store(exp(vector - own) * factor for vector in row)


@cute.jit
def softmax(x: cute.Tensor, y: cute.Tensor, stream: Any, spread: Constexpr[Spread]) -> None:
    spread.launch(softmax_kernel(x, y, spread), x, stream)


@cute.kernel
def rms_norm_kernel(
    x: cute.Tensor, weight: cute.Tensor, y: cute.Tensor, eps: Float32, spread: Constexpr[Spread]
) -> None:
    row = Row(x, y, spread)
    own, weights = _sum(vector * vector for vector in row), row.load(weight)
    squares = row.reduce(own, operator.add)
    factor = cute.math.rsqrt(squares / Float32(x.shape[-1]) + eps)
    row.store(vector * factor * scale for scale, vector in zip(weights, row, strict=True))


@cute.jit
def rms_norm(
    x: cute.Tensor,
    weight: cute.Tensor,
    y: cute.Tensor,
    eps: Float32,
    stream: Any,
    spread: Constexpr[Spread],
) -> None:
    spread.launch(rms_norm_kernel(x, weight, y, eps, spread), x, stream)
