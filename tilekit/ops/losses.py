"""`linear_cross_entropy`."""

import math
from typing import Literal

import torch
from cutlass import Constexpr

from tilekit import runtime
from tilekit.errors import UsageError
from tilekit.kernels.cross_entropy import cross_entropy
from tilekit.kernels.tiling import Config
from tilekit.ops import forward, gemms, operands, outputs, rules
from tilekit.ops.costs import Problem
from tilekit.runtime.plans import Launch

Tensor = torch.Tensor
_CALL = "linear_cross_entropy"
TILES = Config(128, 144, overlap="ping-pong"), Config(64, 192), Config(64, 96)

_kernel = runtime.function(cross_entropy)


def linear_cross_entropy(
    x: Tensor,
    w: Tensor,
    target: Tensor,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """`cross_entropy(x @ w.T, target)` in float32, without ever storing the logits.

    `x` is (..., width) and `w` (classes, width), in bfloat16 or float16. `target` has a class for
    each row of `x`, as int64 or int32. A row whose class does not exist has a loss of NaN, unless
    that is `ignore_index`. There is no backward.
    """
    return _loss(x, w, target, None, ignore_index, reduction)


def _result(x: Tensor, w: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    rules.require_halves(_CALL, x=x, w=w)
    rules.require_weight(_CALL, "w", w, "`x`", x.shape)
    rules.require_tensor(_CALL, "target", target, (torch.int64, torch.int32))
    if target.shape != x.shape[:-1] or w.shape[0] == 0:
        raise UsageError(
            f"{_CALL}: `target` has shape {tuple(target.shape)} and `w` {w.shape[0]} classes, but "
            f"each of the {tuple(x.shape[:-1])} rows of `x` needs one of at least one class."
        )
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"{_CALL}: `reduction` is {reduction!r}, not 'mean', 'sum' or 'none'.")
    return x.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)


def _bind(
    x: Tensor,
    w: Tensor,
    target: Tensor,
    out: Tensor,
    ignore_index: int,
    reduction: Constexpr[str],
) -> Launch:
    if not target.numel():
        return lambda x, w, target, out, _: out.fill_(math.nan if reduction == "mean" else 0)
    tensors = [operands.rows(x), operands.readable(w, w, (-1, -2))]
    (rows, depth), classes = tensors[0].tensor.shape, len(w)
    problem = Problem(rows, classes, depth, out_itemsize=0, epilogue=1.5)
    config = gemms.config_for(TILES, problem, x.device)
    new_parts, new_losses = (
        outputs.allocator(out.new_empty(rows, columns))
        for columns in (math.ceil(classes / config.n), 1)
    )

    def others(target: Tensor, out: Tensor) -> tuple[Tensor | None, ...]:
        results = (out.view(-1, 1), None) if reduction == "none" else (new_losses(), out.view(1))
        return target.reshape(-1, 1), new_parts(), *results

    mean = reduction == "mean"
    launch = forward.bind(_kernel, tensors, *others(target, out), ignore_index, mean, config)
    return lambda x, w, target, out, ignored: launch(x, w, *others(target, out), ignored)


_loss = forward.op(_CALL, _result, _bind)
