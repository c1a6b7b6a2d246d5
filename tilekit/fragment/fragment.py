"""A tile held in the registers of a role, in the layout that the MMAs produce."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cutlass import AddressSpace, Constexpr, Int32, Int64, Numeric, cute

from tilekit import analysis, ldst, numeric, target, warp
from tilekit.errors import require
from tilekit.ldst.address import contiguous_axis
from tilekit.roles import Role
from tilekit.tile import offsets, require_shared

BAND = 16
"""The rows that one warp holds together."""


@dataclass(frozen=True)
class Fragment:
    """A matrix spread over the threads of `role`.

    Its rows are dealt out to the warps in bands of 16. Of every 8 columns of a band, lane l holds
    columns 2 * (l % 4) and the next, first in row l // 4 and then in the row 8 below it. `values`
    is this thread's share, band after band, left to right.
    """

    values: cute.TensorSSA
    shape: Constexpr[tuple[int, int]]
    role: Constexpr[Role]
    by_quarters: Constexpr[bool] = False
    """Whether the bands are dealt as tensor memory lies: of each 128 rows, 32 to each warp % 4."""

    @property
    def dtype(self) -> type[Numeric]:
        return self.values.dtype

    @property
    def bands(self) -> int:
        """How many bands each warp holds."""
        return self.shape[0] // (BAND * self.role.warps)

    def map(self, function: Callable[[cute.TensorSSA], cute.TensorSSA]) -> "Fragment":
        """Apply an elementwise function, written for a `cute.TensorSSA`."""
        values = function(self.values)
        require(
            isinstance(values, cute.TensorSSA) and values.shape == self.values.shape,
            f"Fragment.map: the function must return one value for each it gets, not {values}.",
        )
        return replace(self, values=values)

    def to(self, dtype: type[Numeric]) -> "Fragment":
        """Convert each element, as `tilekit.convert` does."""
        return replace(self, values=numeric.convert(self.values, dtype))

    def piece(self, band: int, column: int, width: int) -> cute.TensorSSA:
        """This thread's values in `width` columns of one of its warp's bands."""
        first = (band * self.shape[1] + column) // 2
        return self.values[first : first + width // 2]

    def first_row(self, band: int) -> Int32:
        """Where one of this warp's bands starts."""
        turn = band * self.role.warps + self.role.warp()
        return BAND * ((turn & -8) + 2 * (turn & 3) + (turn >> 2 & 1) if self.by_quarters else turn)

    def store(self, tensor: cute.Tensor, index: tuple[Any, Any] = (0, 0)) -> None:
        """Write tile `index` of a matrix in global or shared memory. The whole role calls.

        Values are converted to the matrix's type, and those outside a global matrix are dropped.
        """
        call = "Fragment.store"
        self.role.require_caller(call)
        require(
            isinstance(tensor, cute.Tensor) and cute.rank(tensor) == len(cute.wrap(index)) == 2,
            f"{call}: expected a matrix and two indices, not {tensor} and {index}.",
        )
        if analysis.unreachable():
            return
        converted = self.to(tensor.element_type)
        top, left = (i * n for i, n in zip(index, self.shape, strict=True))
        if tensor.memspace == AddressSpace.smem:
            for axis, start in enumerate((top, left)):
                end = self.shape[axis] + (start if isinstance(start, int) else 0)
                require(
                    end <= cute.size(tensor, [axis]),
                    f"{call}: tile {index} of shape {self.shape} lies outside {tensor.shape}.",
                )
        write = write_shared if tensor.memspace == AddressSpace.smem else _write_global
        for band in range(self.bands):
            write(converted.piece(band, 0, self.shape[1]), tensor, top + self.first_row(band), left)


def _pairs(values: cute.TensorSSA) -> Iterator[tuple[int, int, cute.TensorSSA]]:
    """Each two neighbours of a band: their row and column, less the lane's own, and the two."""
    for i in range(cute.size(values.shape) // 2):
        yield 8 * (i % 2), 8 * (i // 2), values[2 * i : 2 * i + 2]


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
            part = values[first : min(first + 8, count)]
            ldst.stmatrix(tile, part, index=index, transpose=axis == 0)
        return
    row, column = _lane_origin(row, column)
    for down, right, pair in _pairs(values):
        if axis == 1 and all(offset % 2 == 0 for offset in outer):
            ldst.SharedStore(2 * width)(tile, pair, index=(row + down, (column + right) >> 1))
        else:
            for i, value in enumerate(pair.to_elements()):
                ldst.SharedStore(width)(tile, value, index=(row + down, column + right + i))


def _write_global(values: cute.TensorSSA, matrix: cute.Tensor, row: Any, column: Any) -> None:
    require(
        cute.depth(matrix.layout) == 1, f"Fragment.store: {matrix.layout} is not a plain matrix."
    )
    (rows, columns), (pitch, step), width = matrix.shape, matrix.stride, values.dtype.width
    paired = (
        isinstance(step, int)
        and step == 1
        and cute.get_divisibility(pitch) % 2 == cute.get_divisibility(columns) % 2 == 0
        and matrix.iterator.alignment >= 2 * width // 8
    )
    ahead = (Int32(row) >= 0) & (Int32(column) >= 0)  # A tile is wholly before the matrix, or not.
    row, column = _lane_origin(row, column)
    origin = matrix.iterator + (Int64(row) * pitch + Int64(column) * step)
    for down, right, pair in _pairs(values):
        for i, value in enumerate([pair] if paired else pair.to_elements()):
            inside = ahead & (row + down < rows) & (right + i < columns - column)
            pointer = origin + (Int64(pitch) * down + Int64(step) * (right + i))
            ldst.GlobalStore(2 * width if paired else width)(pointer, value, inside)
