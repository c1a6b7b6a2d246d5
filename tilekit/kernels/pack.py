"""Copy matrices of any strides into rows that TMA can read."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int64, const_expr, cute

import tilekit as tk
from tilekit import ldst, warp

SIDE = 32
"""A tile has this many rows, of this many 16-byte vectors."""
WARPS = 8


@cute.kernel
def pack_kernel(
    source: cute.Tensor, packed: cute.Tensor, order: tk.TileOrder, down: Constexpr[bool]
) -> None:
    dtype, (rows, columns) = source.element_type, source.shape[-2:]
    unit, load = 128 // dtype.width, ldst.GlobalLoad(dtype.width)
    tk.wait_for_previous_kernel()
    tk.let_next_kernel_start()
    for turn in order.mine():
        index, vectors = order[turn], []
        for i in cutlass.range_constexpr(SIDE // WARPS):
            along, across = warp.lane(), SIDE // WARPS * warp.index() + i
            row = SIDE * index[-2] + (along if const_expr(down) else across)
            column = SIDE * index[-1] + (across if const_expr(down) else along)
            at = zip((*index[:-2], row, column * unit), source.stride, strict=True)
            first = source.iterator + sum([Int64(x) * step for x, step in at])
            left = cutlass.select_(row < rows, cutlass.Int32(columns) - column * unit, 0)
            values = [
                load(first + j * source.stride[-1], left > j, dtype=dtype) for j in range(unit)
            ]
            inside = (row < rows) & (column * unit < packed.shape[-1])
            vectors += [(tk.vector(values), inside, (*index[:-2], row, column))]
        for vector, inside, where in vectors:
            ldst.stg128(packed, vector, inside, index=where)


@cute.jit
def pack(source: cute.Tensor, packed: cute.Tensor, stream: Any, down: Constexpr[bool]) -> None:
    """`packed` has aligned rows of whole vectors, and gets zeros past the end of the source's.

    With `down`, neighbouring lanes read down a column, which suits a column-major source.
    """
    width = SIDE * 128 // packed.element_type.width
    counts = cute.ceil_div(packed.shape[-2], SIDE), cute.ceil_div(packed.shape[-1], width)
    order = tk.TileOrder(*counts, batch=packed.shape[:-2], band=1, blocks=2**20)
    kernel = pack_kernel(source, packed, order, down)
    kernel.launch(grid=order.grid, block=32 * WARPS, stream=stream, use_pdl=True)
