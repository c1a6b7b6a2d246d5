"""A tile held in the registers of a role, in the layout that the MMAs produce."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cutlass import AddressSpace, Constexpr, Int32, Numeric, cute

from tilekit import analysis, numeric
from tilekit.errors import require
from tilekit.fragment.memory import read_global, write_global, write_shared
from tilekit.roles import Role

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

    def first_row(self, band: Any) -> Int32:
        """Where one of this warp's bands starts."""
        turn = band * self.role.warps + self.role.warp()
        return BAND * ((turn & -8) + 2 * (turn & 3) + (turn >> 2 & 1) if self.by_quarters else turn)

    def columns(self, start: int, stop: int) -> "Fragment":
        """The columns from `start` up to `stop`, which are constant multiples of 8."""
        require(
            all(type(n) is int and n % 8 == 0 for n in (start, stop))
            and 0 <= start < stop <= self.shape[1],
            f"Fragment.columns: {start} to {stop} must be constant multiples of 8, in order, "
            f"from 0 to {self.shape[1]}.",
        )
        pieces = [self.piece(band, start, stop - start) for band in range(self.bands)]
        values = numeric.vector([value for piece in pieces for value in piece.to_elements()])
        return replace(self, values=values, shape=(self.shape[0], stop - start))

    @staticmethod
    def load(tensor: cute.Tensor, index: tuple[Any, ...], *, like: "Fragment") -> "Fragment":
        """Read tile `index` of a global matrix, dealt out as `like` is. The whole role calls.

        Outside the matrix it reads zeros. For a row or a column vector, pass its `broadcast`.
        """
        *batch, top, left = like._corner("Fragment.load", tensor, index)
        if analysis.unreachable():
            return like.to(tensor.element_type)
        repeats = isinstance(tensor.stride[-2], int) and tensor.stride[-2] == 0
        values: list[Numeric] = []
        for band in range(1 if repeats else like.bands):
            values += read_global(tensor, (*batch, top + like.first_row(band), left), like.shape[1])
        return replace(like, values=numeric.vector(values * (like.bands if repeats else 1)))

    def store(self, tensor: cute.Tensor, index: tuple[Any, ...] = (0, 0)) -> None:
        """Write tile `index` of a matrix in global or shared memory. The whole role calls.

        Values are converted to the matrix's type, and those outside a global matrix are dropped.
        A global tensor may have more axes before the matrix's, each with an index.
        """
        call = "Fragment.store"
        *batch, top, left = self._corner(call, tensor, index)
        if analysis.unreachable():
            return
        converted, shared = self.to(tensor.element_type), tensor.memspace == AddressSpace.smem
        for axis, start in enumerate((top, left) if shared else ()):
            end = self.shape[axis] + (start if isinstance(start, int) else 0)
            require(
                not batch and end <= cute.size(tensor, [axis]),
                f"{call}: tile {index} of shape {self.shape} lies outside {tensor.shape}.",
            )
        for band in range(self.bands):
            values, row = converted.piece(band, 0, self.shape[1]), top + self.first_row(band)
            if shared:
                write_shared(values, tensor, row, left)
            else:
                write_global(values, tensor, (*batch, row, left))

    def _corner(self, call: str, tensor: cute.Tensor, index: tuple[Any, ...]) -> tuple[Any, ...]:
        """The coordinates of a tile's first element."""
        self.role.require_caller(call)
        require(
            isinstance(tensor, cute.Tensor) and cute.rank(tensor) == len(cute.wrap(index)) >= 2,
            f"{call}: expected a matrix and an index for each axis, not {tensor} and {index}.",
        )
        return *index[:-2], index[-2] * self.shape[0], index[-1] * self.shape[1]
