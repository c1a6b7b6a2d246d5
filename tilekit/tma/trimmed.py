"""Loads that stop at a tensor's last row."""

from dataclasses import dataclass
from typing import Any, NoReturn

import cutlass
from cutlass import Int32, Int64, Uint32, select_

from tilekit import _dsl, ptx, warp
from tilekit.errors import refusal, require
from tilekit.tma.map import Map


@dataclass(frozen=True, init=False, repr=False)
class TrimmedMap(Map):
    """A `Map` of matrix tiles, whose loads leave the buffer's rows past the end as they are.

    TMA takes about three times as long to fill a row as to fetch one. An MMA's operand needs no
    fill there, since those rows only make sums that are never stored. Columns are filled as usual.
    """

    last_rows: _dsl.TensorMap | None
    """If rows are contiguous: the descriptor for a box that the tensor ends in."""

    def _encode(self, options: dict[str, Any]) -> Any:
        require(
            len(self.box) == 2 and not self.pair,
            "tma.TrimmedMap: the tile must be a matrix, and not that of a pair.",
        )
        rows = Int32(Uint32(self._rows() - 1) % Uint32(self.box[0])) + 1
        last = self._describe((rows, self.box[1]), options) if self.tile.inner else None
        vars(self).update(last_rows=last)
        return super()._encode(options)

    def _rows(self) -> Int32:
        return Int32(self.extents[self.tile_axes[0]])

    def _rows_from(self, origin: tuple[Any, ...]) -> Int32:
        return self._rows() - origin[self.tile_axes[0]]

    def at(self, *coordinates: Any) -> NoReturn:
        raise refusal("tma.TrimmedMap: its tiles are reached by index, as `map[i, j]`.")

    def bytes_from(self, origin: tuple[Any, ...]) -> Any:
        rows = cutlass.min(cutlass.max(self._rows_from(origin), 0), self.tile.shape[0])
        if self.last_rows is None:  # Only whole boxes can be left out.
            rows = Int32(Uint32(rows + self.box[0] - 1) // Uint32(self.box[0])) * self.box[0]
        return rows * (self.tile.nbytes // self.tile.shape[0])

    def has_copy_from(self, origin: tuple[Any, ...]) -> Any:
        return self._rows_from(origin) > 0

    def operands(self, origin: tuple[Any, ...]) -> tuple[str, str, ptx.At, list[Any]]:
        rank, mode, where, taps = super().operands(origin)
        if self.last_rows is not None:
            short = self._rows_from(origin) < self.box[0]
            descriptor = Int64(select_(short, self.last_rows.address(), where.address))
            where = ptx.At(descriptor, where.coordinates)
        return rank, mode, where, taps

    def prefetch(self) -> None:
        super().prefetch()
        if self.last_rows is not None:
            ptx.emit("prefetch.tensormap", ptx.At(self.last_rows.address()), pred=warp.elect())
