"""The cross entropy of the logits x @ w.T, of which each tile leaves only a number for each row."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, select_

import tilekit as tk
from tilekit import warp
from tilekit.kernels import gemm
from tilekit.kernels.online_softmax import LOWEST, OnlineSoftmax, merge
from tilekit.kernels.output import Output
from tilekit.kernels.tiling import Config

_THREADS = 1024


@dataclass(frozen=True)
class _LogSumExp(Output):
    """Its operands are the columns of each row's target, and of the logit there."""

    classes: Int32

    @cute.jit
    def fold(self, index: tuple[Int32, ...], logits: tk.Fragment) -> tk.Fragment:
        (targets, picked), (rows, width), (m, n) = self.operands, logits.shape, index
        target = (
            tk.Fragment.load(targets, (m, 0), like=logits, shape=(rows, 1)).to(Int32) - n * width
        )
        if (n + 1) * width > self.classes:
            logits = tk.where(logits.column_indices() < self.classes - n * width, logits, -math.inf)
        here = (target >= 0) & (target < width)
        if here.any():
            logit = tk.where(logits.column_indices().equals(target), logits, 0.0).sum(1)
            logit.store(picked, (m, 0), where=here)
        softmax, _, _ = OnlineSoftmax.start(rows, logits).take(logits, math.log2(math.e))
        return softmax.top + softmax.total().map(lambda x: cute.math.log(x, fastmath=True))


@cute.kernel
def _losses_kernel(
    parts: cute.Tensor, target: cute.Tensor, losses: cute.Tensor, classes: Int32, ignored: Int64
) -> None:
    """A warp for each row, whose loss replaces its target's logit."""
    row = Int64(cute.arch.block_idx()[0]) * (_THREADS // 32) + warp.index()
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()
    if row < parts.shape[0]:
        own = tk.vector([Float32(LOWEST), Float32(0)])
        for tile in cutlass.range(warp.lane(), parts.shape[1], 32, unroll=4):
            own = merge(own, tk.vector([parts[row, tile], Float32(1)]))
        top, total = warp.reduce(own, merge).to_elements()
        if warp.lane() == 0:
            label, loss = Int64(target[row, 0]), top - losses[row, 0] + cute.math.log(total)
            loss = select_((label >= 0) & (label < classes), loss, Float32(math.nan))
            losses[row, 0] = Float32(select_(label == ignored, Float32(0), loss))


@cute.kernel
def _total_kernel(
    losses: cute.Tensor, target: cute.Tensor, out: cute.Tensor, ignored: Int64, mean: Constexpr
) -> None:
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()
    total, count = Float32(0), Int32(0)
    for row in cutlass.range(cute.arch.thread_idx()[0], losses.shape[0], _THREADS, unroll=8):
        total, count = total + losses[row, 0], count + Int32(target[row, 0] != ignored)
    out[0] = tk.reduce(total) / Float32(tk.reduce(count)) if const_expr(mean) else tk.reduce(total)


@cute.jit
def cross_entropy(
    x: cute.Tensor,
    w: cute.Tensor,
    target: cute.Tensor,
    parts: cute.Tensor,
    losses: cute.Tensor,
    out: cute.Tensor | None,
    ignored: Int64,
    stream: Any,
    mean: Constexpr[bool],
    config: Constexpr[Config],
) -> None:
    """`target` and `losses` are columns, and `parts` has a column for each tile of the classes."""
    classes, how = Int32(w.shape[0]), {"block": _THREADS, "stream": stream, "use_pdl": True}
    output = _LogSumExp(parts, (config.m, 1), (target, losses), None, classes)
    gemm.launch(gemm.a_map(x, config), gemm.b_map(w, config), output, config, stream)
    blocks = cute.ceil_div(Int32(x.shape[0]), _THREADS // 32)
    _losses_kernel(parts, target, losses, classes, ignored).launch(grid=blocks, **how)
    if const_expr(out is not None):
        _total_kernel(losses, target, out, ignored, mean).launch(grid=1, **how)
