"""Stores that TMA cannot make, made by a warp's lanes from the same tile in shared memory."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import cutlass
from cutlass import Int32, Int64, Uint32, cute, select_

from tilekit import _dsl, ldst, warp
from tilekit.errors import refusal
from tilekit.ldst.unaligned import shifted
from tilekit.target import WARP
from tilekit.tma.map import Box, Map
from tilekit.tma.rules import GRANULE


@dataclass(frozen=True, init=False, repr=False)
class UnalignedMap(Map):
    """A `Map`, for stores only, of a tensor whose rows need not start on multiples of 16 bytes.

    The storing warp's lanes write each tile, in aligned vectors but for the ends of its rows, so
    wide tiles do best. A store has read its buffer when it returns.
    """

    def _encode(self, options: dict[str, Any]) -> None:
        return None

    def operands(self, origin: tuple[Any, ...]) -> NoReturn:
        raise refusal(f"tma.UnalignedMap: {self.name} is for stores only. Load it with ldst.")

    def prefetch(self) -> None:
        """There is no descriptor to fetch."""


def store_by_lanes(box: Box, tile: cute.Tensor, reduce: str | None) -> None:
    layout = box.map.tile
    vectors = len(layout.shape) == 2 and layout.nbytes % (GRANULE * WARP) == 0
    if vectors and not reduce and not warp.called_by_one_lane():
        _store_vectors(box, tile)
    else:
        _store_elements(box, tile, reduce)


def _locate(box: Box, position: list[Any]) -> tuple[cute.Pointer, Any]:
    """Where an element of the tile belongs, and whether that is in the tensor."""
    tensor, inside, offset = box.map.tensor, True, Int64(0)
    for axis, at in enumerate(box.moved(position).origin):
        inside &= at < box.map.extents[axis]
        offset += Int64(at) * cute.wrap(tensor.stride)[axis]
    return tensor.iterator + offset, inside


def _store_elements(box: Box, tile: cute.Tensor, reduce: str | None) -> None:
    layout = box.map.tile
    first, step = (0, 1) if warp.called_by_one_lane() else (warp.lane(), WARP)
    rolled = cutlass.LoopUnroll(disable=True)
    for element in cutlass.for_generate(first, math.prod(layout.shape), step, unroll=rolled):
        position = [0] * len(layout.shape)
        for axis in layout.order:
            rest = element // layout.shape[axis]
            position[axis], element = element - rest * layout.shape[axis], rest
        pointer, inside = _locate(box, position)
        with _dsl.when(inside):
            value = tile[tuple(position)]
            if reduce:
                ldst.atomic.Atomic(reduce)(pointer, layout.dtype(value), fetch=False)
            else:
                pointer.store(value)
        cutlass.yield_out()


def _store_vectors(box: Box, tile: cute.Tensor) -> None:
    """Each row goes as a head of single elements, then aligned vectors, then a tail."""
    layout, inner = box.map.tile, box.map.inner
    unit, width = GRANULE // layout.itemsize, layout.shape[layout.inner]
    across = width // unit
    length = Int32(cutlass.min(Int64(box.map.extents[inner] - box.origin[inner]), Int64(width)))
    # A plain map comes here only for its last tiles, which do not merit the registers.
    unroll = cutlass.LoopUnroll(count=4 if isinstance(box.map, UnalignedMap) else 1)
    for step in cutlass.for_generate(layout.nbytes // (GRANULE * WARP), unroll=unroll):
        number = Uint32(step * WARP + warp.lane())
        row, column = Int32(number // Uint32(across)), Int32(number % Uint32(across))

        def at(position: Any, row: Int32 = row) -> tuple[Any, Any]:
            return (row, position) if layout.inner else (position, row)

        start, inside = _locate(box, list(at(0)))
        skew = -Int32(start.toint()) & GRANULE - 1
        head = skew >> layout.itemsize.bit_length() - 1
        low, high = (
            ldst.lds128(tile, index=at(i)) for i in (column, cutlass.min(column + 1, across - 1))
        )
        first = head + column * unit
        vector = shifted(low, high, skew)
        ldst.stg128(start + first, vector, inside & (first + unit <= length))
        tail = head + (cutlass.max(length - head, 0) & -unit)
        for offset in range(0, 2 * unit, across):
            edge = column + offset
            element = Int32(select_(edge < unit, edge, tail + edge - unit))
            wanted = inside & (element < length) & ((edge < head) | (edge >= unit))
            value = ldst.SharedLoad(layout.dtype.width)(tile, wanted, index=at(element))
            ldst.GlobalStore(layout.dtype.width)(start + element, value, wanted)
        cutlass.yield_out()
