"""Where in a matrix a thread's values of one band lie, and the accesses that reach them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Numeric, cute, select_

from tilekit import ldst, numeric, target, warp
from tilekit.errors import require
from tilekit.ldst.address import contiguous_axis
from tilekit.tile import offsets, require_shared


def _pairs(values: cute.TensorSSA) -> Iterator[tuple[int, int, cute.TensorSSA]]:
    """Each two neighbours of a band: their row and column, less the lane's own, and the two."""
    for i in range(cute.size(values.shape) // 2):
        yield 8 * (i % 2), 8 * (i // 2), numeric.part(values, 2 * i, 2)


def _lane_origin(row: Any, column: Any) -> tuple[Int32, Int32]:
    return row + (warp.lane() >> 2), column + 2 * (warp.lane() & 3)


def write_shared(values: cute.TensorSSA, tile: cute.Tensor, row: Any, column: Any) -> None:
    """Write one band to shared memory, with its first element at (row, column)."""
    require_shared("Fragment.store", tile)
    count, lane, width = cute.size(values.shape), warp.lane(), values.dtype.width
    axis = contiguous_axis("Fragment.store", tile.layout)
    outer = offsets(tile)[1 - axis]
    if width == 16 and target.SM_90 and all(offset % 8 == 0 for offset in outer):
        for first in range(0, count, 8):
            # Each 8 lanes point at one matrix: the two halves of 8 columns, then of 8 more.
            half, block = (lane >> 3) & 1, (column + 2 * first) // 8 + (lane >> 4)
            if axis == 1:
                index = (row + 8 * half + (lane & 7), block)
            else:
                index = (row // 8 + half, 8 * block + (lane & 7))
            part = numeric.part(values, first, min(8, count - first))
            ldst.stmatrix(tile, part, index=index, transpose=axis == 0)
        return
    row, column = _lane_origin(row, column)
    for down, right, pair in _pairs(values):
        if axis == 1 and all(offset % 2 == 0 for offset in outer):
            ldst.SharedStore(2 * width)(tile, pair, index=(row + down, (column + right) >> 1))
        else:
            for i, value in enumerate(pair.to_elements()):
                ldst.SharedStore(width)(tile, value, index=(row + down, column + right + i))


class _Place(NamedTuple):
    """One access to global memory, for one value or for two neighbours."""

    pointer: cute.Pointer
    inside: Any
    size: int


def _is_constant(stride: Any, value: int) -> bool:
    return isinstance(stride, int) and stride == value


def _places(
    call: str, tensor: cute.Tensor, corner: tuple[Any, ...], width: int
) -> Iterator[_Place]:
    """The places of `width` columns, in the values' order. Repeats are the same object."""
    require(cute.depth(tensor.layout) == 1, f"{call}: {tensor.layout} does not have plain axes.")
    *batch, row, column = corner
    (*_, rows, columns), (*steps, pitch, step) = tensor.shape, tensor.stride
    paired = (
        _is_constant(step, 1)
        and all(cute.get_divisibility(n) % 2 == 0 for n in (*steps, pitch, columns))
        and tensor.iterator.alignment >= 2 * tensor.element_type.width // 8
    )
    # A tile lies wholly before the matrix, or not at all.
    rows = Int32(select_((Int32(row) >= 0) & (Int32(column) >= 0), Int32(rows), Int32(-(2**31))))
    row, column = _lane_origin(row, column)
    coordinates = zip((*batch, row, column), tensor.stride, strict=True)
    origin = tensor.iterator + sum(Int64(at) * stride for at, stride in coordinates)
    known: dict[tuple[int, int], _Place] = {}
    for first in range(0, width // 2, 1 + paired):
        down = 0 if _is_constant(pitch, 0) else 8 * (first // 2 % 2)
        right = 0 if _is_constant(step, 0) else 8 * (first // 4) + first % 2
        if (down, right) not in known:
            inside = (row + down < rows) & (right < columns - column)
            pointer = origin + (Int64(pitch) * down + Int64(step) * right)
            known[down, right] = _Place(pointer, inside, 1 + paired)
        yield known[down, right]


def write_global(values: cute.TensorSSA, tensor: cute.Tensor, corner: tuple[Any, ...]) -> None:
    """Write one band, with its first element at `corner`, and drop what lies outside."""
    places = _places("Fragment.store", tensor, corner, 2 * cute.size(values.shape))
    for i, (pointer, inside, count) in enumerate(places):
        part = numeric.part(values, i * count, count)
        ldst.GlobalStore(count * values.dtype.width)(pointer, part, inside)


def read_global(tensor: cute.Tensor, corner: tuple[Any, ...], width: int) -> list[Numeric]:
    """This thread's values of one band, with zeros outside the tensor."""
    dtype, loaded, values = tensor.element_type, {}, []
    for place in _places("Fragment.load", tensor, corner, width):
        if id(place) not in loaded:
            load = ldst.GlobalLoad(place.size * dtype.width)
            loaded[id(place)] = numeric.elements(load(place.pointer, place.inside, dtype=dtype))
        values += loaded[id(place)]
    return values
