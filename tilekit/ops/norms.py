"""`softmax` and `rms_norm`, along the last axis."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels import rows
from tilekit.ops import outputs, rules, views
from tilekit.runtime.arguments import TensorKind

Tensor = torch.Tensor
MAX_LENGTH = 2**18
_HALVES = (torch.bfloat16, torch.float16)

_softmax_kernel, _rms_norm_kernel = runtime.function(rows.softmax), runtime.function(rows.rms_norm)


def softmax(x: Tensor) -> Tensor:
    """The softmax of each row of a bfloat16 or float16 tensor, computed in fp32.

    Rows have at most 2^18 elements, and any strides. There is no backward.
    """
    return _softmax(x, None)


def rms_norm(x: Tensor, weight: Tensor, eps: float | None = None) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * weight` for each row, with the limits of `softmax`.

    `weight` is a vector of the type of `x`. `eps` defaults to float32's epsilon, as in torch.
    """
    return _rms_norm(x, weight, None, torch.finfo(torch.float32).eps if eps is None else eps)


def _check(call: str, x: Tensor, **weights: Tensor) -> None:
    rules.require_tensor(call, "x", x, _HALVES)
    if x.dim() == 0 or x.shape[-1] > MAX_LENGTH:
        raise UsageError(
            f"{call}: `x` has shape {tuple(x.shape)}, but needs a last axis of at most "
            f"{MAX_LENGTH} elements."
        )
    for name, weight in weights.items():
        rules.require_tensor(call, name, weight, [x.dtype])
        if weight.shape != x.shape[-1:]:
            raise UsageError(
                f"{call}: `{name}` has shape {tuple(weight.shape)}, but must be a vector with an "
                f"element for each of the {x.shape[-1]} columns of `x`."
            )


def _spread(length: int, *tensors: Tensor) -> rows.Spread:
    """About 32 elements to a thread, or 64 once a row fills a block."""
    kinds = [TensorKind.of(tensor, ends=True) for tensor in tensors]
    unit = 8 if all(k.aligned_ends and k.contiguous == k.rank - 1 for k in kinds) else 1
    size = 1 << (length - 1).bit_length()
    threads = 512 if size > 2**17 else min(max(size // 32, 4), 256)
    blocks = max(size // (64 * threads), 1)
    return rows.Spread(threads, math.ceil(length / (blocks * threads * unit)), unit, blocks)


def _plan(
    call: str,
    kernel: runtime.Function,
    named: dict[str, Tensor],
    out: Tensor | None,
    *scalars: float,
) -> Callable[..., Tensor]:
    """A function of the tensors `named`, then `out` or None, then the scalars."""
    _check(call, **named)
    x, *weights = named.values()
    if out is not None:
        rules.require_out(call, out, tuple(x.shape), [x.dtype], of="result")
    rules.admit(call, named)
    y = x.new_empty(x.shape) if out is None else out
    if x.numel() > views.MAX_SIZE * x.shape[-1]:
        raise UsageError(f"{call}: `x` has more than {views.MAX_SIZE} rows. Split it.")
    new, place, launch = outputs.allocator(y), len(named), None
    if x.numel():
        matrices = x, y
        with contextlib.suppress(RuntimeError):  # Else the kernel takes the axes one by one.
            matrices = x.view(-1, x.shape[-1]), y.view(-1, x.shape[-1])
        tensors = matrices[0], *weights, matrices[1]
        bound = kernel.bind(*tensors, *scalars, _spread(x.shape[-1], *tensors))
        launch = views.after([*map(views.like, tensors, (x, *weights, y))], bound)

    def run(*values: Any) -> Tensor:
        y = new() if values[place] is None else values[place]
        if launch:
            launch(*values[:place], y, *values[place + 1 :])
        return y

    return run


def _plan_softmax(x: Tensor, out: Tensor | None) -> Callable[..., Tensor]:
    return _plan("softmax", _softmax_kernel, {"x": x}, out)


def _plan_rms_norm(x: Tensor, weight: Tensor, out: Tensor | None, eps: float) -> Callable[..., Any]:
    return _plan("rms_norm", _rms_norm_kernel, {"x": x, "weight": weight}, out, eps)


def _trace_softmax(x: Tensor, out: None) -> Tensor:
    _check("softmax", x)
    _softmax_op(x, y := x.new_empty(x.shape))
    return y


def _trace_rms_norm(x: Tensor, weight: Tensor, out: None, eps: float) -> Tensor:
    _check("rms_norm", x, weight=weight)
    _rms_norm_op(x, weight, y := x.new_empty(x.shape), eps)
    return y


_softmax = runtime.planned(_plan_softmax, traced=_trace_softmax)
_rms_norm = runtime.planned(_plan_rms_norm, traced=_trace_rms_norm)
_softmax_op = runtime.custom_op("tilekit::softmax", _softmax, mutates=["out"])
_rms_norm_op = runtime.custom_op("tilekit::rms_norm", _rms_norm, mutates=["out"])
