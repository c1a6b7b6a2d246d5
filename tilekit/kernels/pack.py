"""Copy matrices of any strides into rows that TMA can read."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute

import tilekit as tk
from tilekit import ldst, warp

WARPS, _EACH = 8, 4
_VECTORS = 32 * WARPS * _EACH
"""Those of 16 bytes in a tile."""


def _elements(first: cute.Pointer, step: Any, count: Int32) -> cute.TensorSSA:
    """A vector of elements `step` apart, with zeros after `count` of them."""
    dtype, load = first.dtype, ldst.GlobalLoad(first.dtype.width)
    return tk.vector(
        [load(first + i * step, count > i, dtype=dtype) for i in range(128 // dtype.width)]
    )


@cute.kernel
def pack_kernel(
    source: cute.Tensor,
    packed: cute.Tensor,
    order: tk.TileOrder,
    down: Constexpr[bool],
    width: Constexpr[int],
) -> None:
    (rows, columns), step = source.shape[-2:], source.stride[-1]
    unit, wide = 128 // source.element_type.width, isinstance(step, int) and step == 1
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()
    for turn in order.mine():
        index, loaded = order[turn], []
        for i in cutlass.range_constexpr(_EACH):
            lane, number = Uint32(warp.lane()), Uint32(_EACH * warp.index() + i)
            number = (
                (number // width * 32 + lane) * width + number % width
                if down
                else 32 * number + lane
            )
            row = _VECTORS // width * index[-2] + Int32(number // width)
            column = width * index[-1] + Int32(number % width)
            at = zip((*index[:-2], row, column * unit), source.stride, strict=True)
            first = source.iterator + sum([Int64(x) * step for x, step in at])
            left = Int32(cutlass.select_(row < rows, Int32(columns) - column * unit, 0))
            # At a row's ends, an unaligned load would reach outside it.
            middle = (column > 0) & (left >= 2 * unit)
            vector = ldst.ldg128_unaligned(first, middle) if wide else _elements(first, step, left)
            loaded += [(vector, first, left, middle, row, column)]
        for i in cutlass.range_constexpr(_EACH):
            vector, first, left, middle, row, column = loaded[i]
            if const_expr(wide):
                if (left > 0) & ~middle:
                    vector = _elements(first, step, left)
            inside = (row < rows) & (column * unit < packed.shape[-1])
            ldst.stg128(packed, vector, inside, index=(*index[:-2], row, column))


@cute.jit
def pack(
    source: cute.Tensor,
    packed: cute.Tensor,
    stream: Any,
    down: Constexpr[bool],
    width: Constexpr[int],
) -> None:
    """`packed` has aligned rows of whole vectors, and gets zeros past the end of the source's.

    A tile is `width` vectors wide. With `down`, neighbouring lanes read down a column, which suits
    a column-major source.
    """
    columns = width * 128 // packed.element_type.width
    counts = (
        cute.ceil_div(packed.shape[-2], _VECTORS // width),
        cute.ceil_div(packed.shape[-1], columns),
    )
    order = tk.TileOrder(*counts, batch=packed.shape[:-2], band=1, blocks=2**20)
    kernel = pack_kernel(source, packed, order, down, width)
    kernel.launch(grid=order.grid, block=32 * WARPS, stream=stream, use_pdl=True)
