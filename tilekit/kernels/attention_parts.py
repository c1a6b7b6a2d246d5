"""Finishes an attention whose keys were shared among several blocks."""

from typing import Any

import cutlass
from cutlass import Float32, cute

import tilekit as tk
from tilekit.kernels.online_softmax import LOWEST, normalizer


@cute.kernel
def merge_kernel(
    sums: cute.Tensor, softmaxes: cute.Tensor, out: cute.Tensor, scale: Float32
) -> None:
    (row, head, batch), column = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()
    top, total, value = Float32(LOWEST), Float32(0), Float32(0)
    for part in cutlass.range(sums.shape[2], unroll=8):
        at = batch, head, part, row
        own = softmaxes[(*at, 0)]
        new_top = cute.arch.fmax(top, own)
        decay, weight = tk.exp2((top - new_top) * scale), tk.exp2((own - new_top) * scale)
        top, total = new_top, total * decay + softmaxes[(*at, 1)] * weight
        value = value * decay + sums[(*at, column)] * weight
    out[batch, head, row, column] = out.element_type(value * normalizer(tk.vector([total]))[0])


def merge_parts(
    sums: cute.Tensor,
    softmaxes: cute.Tensor,
    out: cute.Tensor,
    scale: Float32,
    width: int,
    stream: Any,
) -> None:
    """Both are fp32 of shape (batch, heads, parts, queries, ...): the weighted sums of the values,
    and the `top` and the `total` of an `OnlineSoftmax`.
    """
    grid = out.shape[2], out.shape[1], out.shape[0]
    merge_kernel(sums, softmaxes, out, scale).launch(
        grid=grid, block=width, stream=stream, use_pdl=True
    )
