"""`scaled_matmul`: a product of 8-bit floats, whose epilogue applies the scales."""

from collections.abc import Callable
from typing import Any

import torch
from cutlass import Constexpr

from tilekit import runtime
from tilekit.ops import rules
from tilekit.ops.epilogues import Finish
from tilekit.ops.products import launcher

Tensor = torch.Tensor


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b)` for 8-bit floats, with the shapes of `torch.matmul`.

    The scales are float32: one for a tensor, or of shape (M, 1) for `a` and (1, N) for `b`. An
    operand whose K is not contiguous is copied first. There is no backward.

    Args:
        fast_accum: On Hopper, large tiles leave the whole sum to the tensor cores, which keep about
            14 bits of it. By default each 128 products are added to an fp32 sum.
    """
    return _scaled(a, b, scale_a, scale_b, out_dtype, fast_accum)


def _plan_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: Constexpr[Any],
    fast_accum: Constexpr[bool],
    out: Tensor | None = None,
) -> Callable[..., Tensor]:
    result = rules.of_scaled_matmul(a, b, scale_a, scale_b, out_dtype)
    if out is not None:
        rules.require_out("scaled_matmul", out, result.shape, [out_dtype])
    inputs = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    launch = launcher("scaled_matmul", inputs, out, result, Finish(scaled=True), not fast_accum)
    return lambda a, b, scale_a, scale_b, out: launch(a, b, out, scale_a, scale_b)


def _trace_scaled(out_dtype: torch.dtype, fast_accum: bool, out: None, **inputs: Tensor) -> Tensor:
    shape, dtype = rules.of_scaled_matmul(**inputs, out_dtype=out_dtype)
    result = inputs["a"].new_empty(shape, dtype=dtype)
    _scaled_op(*inputs.values(), result, fast_accum)
    return result


def _scaled_into(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor, fast_accum: bool
) -> None:
    _scaled(a, b, scale_a, scale_b, out.dtype, fast_accum, out)


_scaled = runtime.planned(_plan_scaled, traced=_trace_scaled)
_scaled_op = runtime.custom_op("tilekit::scaled_matmul", _scaled_into, mutates=["out"])
