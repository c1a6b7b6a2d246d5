"""A tile held in the registers of a role, in the layout that the MMAs produce."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import cutlass
from cutlass import AddressSpace, Boolean, Constexpr, Int32, Numeric, cute

from tilekit import analysis, numeric, warp
from tilekit.errors import require, require_one_of
from tilekit.fragment import layout
from tilekit.fragment.arithmetic import Arithmetic
from tilekit.fragment.layout import BAND
from tilekit.fragment.memory import Band
from tilekit.fragment.reduction import reduce_along
from tilekit.roles import Role
from tilekit.tile import require_shared
from tilekit.warp.exchange import Combine, combiner


@dataclass(frozen=True)
class Fragment(Arithmetic):
    """A matrix spread over the threads of `role`.

    Its rows are dealt out to the warps in bands of 16. Of every 8 columns of a band, lane l holds
    columns 2 * (l % 4) and the next, first in row l // 4 and then in the row 8 below it. `values`
    is this thread's share, band after band, left to right.

    A fragment of shape (M, 1) or (1, N) is a vector: a thread has the value for each of its rows,
    or of its columns. Operators work elementwise, and broadcast vectors and numbers.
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

    @staticmethod
    def full(
        shape: tuple[int, int], value: Any, like: "Role | Fragment | None" = None
    ) -> "Fragment":
        """A fragment with one number everywhere. A Python float is Float32, and an int Int32.

        It is dealt out as `like` is: a role, by default the whole block, or a fragment.
        """
        if isinstance(like, Fragment):
            return replace(Fragment.full(shape, value, like.role), by_quarters=like.by_quarters)
        role, (rows, columns) = Role.given("Fragment.full", like), shape
        require(
            (rows == 1 or rows % (BAND * role.warps) == 0) and (columns == 1 or columns % 8 == 0),
            f"Fragment.full: the shape is {shape}, but {role} holds a multiple of "
            f"{BAND * role.warps} rows and of 8 columns, or a single row or column.",
        )
        value = cutlass.as_numeric(value)
        return Fragment(numeric.vector([value] * len(layout.places(shape, role))), shape, role)

    def map(self, function: Callable[..., cute.TensorSSA], *others: Any) -> "Fragment":
        """Apply an elementwise function, written for `cute.TensorSSA`.

        It also gets `others`: numbers as they are, and the values of fragments. Those of shape
        (M, 1) or (1, N) broadcast.
        """
        fragments = [self, *(other for other in others if isinstance(other, Fragment))]
        rows, columns = (max(each.shape[axis] for each in fragments) for axis in (0, 1))
        dealt = next(each for each in fragments if each.shape[0] == rows)
        for each in fragments:
            require(
                each.shape[0] in (1, rows)
                and each.shape[1] in (1, columns)
                and each.role == self.role
                and (each.by_quarters == dealt.by_quarters or each.shape[0] == 1),
                f"Fragment.map: a fragment of {each.shape} held by {each.role} does not go with "
                f"one of {rows, columns} held by {self.role}.",
            )
        spread = [
            x._taken((rows, columns)).values if isinstance(x, Fragment) else x
            for x in (self, *others)
        ]
        values = function(*spread)
        require(
            isinstance(values, cute.TensorSSA)
            and cute.size(values.shape) == cute.size(spread[0].shape),
            f"Fragment.map: the function must return one value for each it gets, not {values}.",
        )
        return replace(dealt, values=values, shape=(rows, columns))

    def _taken(self, shape: tuple[int, int], top: int = 0, left: int = 0) -> "Fragment":
        """The part of that shape from (top, left) on. A single row or column repeats."""
        if shape == self.shape:
            return self
        held = self._held()
        rows, columns = (side > 1 for side in self.shape)
        wanted = layout.places(shape, self.role)
        values = [held[(top + row) * rows, (left + column) * columns] for row, column in wanted]
        return replace(self, values=numeric.vector(values), shape=shape)

    def _held(self) -> dict[tuple[int, int], Numeric]:
        places = layout.places(self.shape, self.role)
        return dict(zip(places, self.values.to_elements(), strict=True))

    def __getitem__(self, slices: tuple[slice, slice]) -> "Fragment":
        """Constant ranges of rows and columns: whole bands of every warp, and multiples of 8."""
        require(
            isinstance(slices, tuple) and [type(each) for each in slices] == [slice, slice],
            "Fragment: index it with two slices, as in `fragment[:, 0:64]`.",
        )
        units = 128 if self.by_quarters else BAND * self.role.warps, 8
        ranges = [range(side)[each] for side, each in zip(self.shape, slices, strict=True)]
        for span, side, unit in zip(ranges, self.shape, units, strict=True):
            require(
                span == range(side)
                or (span and span.step == 1 and not (span.start % unit or span.stop % unit)),
                f"Fragment: {span} must start and stop at multiples of {unit}, without a step.",
            )
        return self._taken((len(ranges[0]), len(ranges[1])), ranges[0].start, ranges[1].start)

    def row_indices(self) -> "Fragment":
        """The (M, 1) vector of each row's index. Compare it with `column_indices` for a mask."""
        rows = [self.first_row(band) + down for band in range(self.bands) for down in (0, 8)]
        values = numeric.vector([row + (warp.lane() >> 2) for row in rows] or [Int32(0)])
        return replace(self, values=values, shape=(self.shape[0], 1))

    def column_indices(self) -> "Fragment":
        """The (1, N) vector of each column's index."""
        shape, first = (1, self.shape[1]), 2 * (warp.lane() & 3) * (self.shape[1] > 1)
        values = [first + column for _, column in layout.places(shape, self.role)]
        return replace(self, values=numeric.vector(values), shape=shape)

    def reduce(self, op: Combine, axis: int) -> "Fragment":
        """Combine along an axis, which is kept with a size of 1. The whole role calls.

        `op` is as for `warp.reduce`. Along axis 0 the role's warps meet at a barrier.
        """
        require_one_of("Fragment.reduce", "axis", axis, (0, 1))
        if self.shape[axis] == 1:
            return self
        combine = combiner("Fragment.reduce", op, self.dtype)
        values = reduce_along(axis, (self.fold(op) if axis else self)._held(), combine, self.role)
        shape = (self.shape[0], 1) if axis else (1, self.shape[1])
        return replace(self, values=numeric.vector(values), shape=shape)

    def fold(self, op: Combine) -> "Fragment":
        """Combine every eighth column, into a fragment of 8 columns. No value leaves its thread."""
        require(self.shape[1] > 1, "Fragment.fold takes a tile or a row vector, not a column.")
        combine, totals = (
            combiner("Fragment.fold", op, self.dtype),
            dict[tuple[int, int], Numeric](),
        )
        for (row, column), value in self._held().items():
            place = row, column % 8
            totals[place] = combine(totals[place], value) if column >= 8 else value
        return replace(self, values=numeric.vector(list(totals.values())), shape=(self.shape[0], 8))

    def sum(self, axis: int) -> "Fragment":
        """The sums along an axis, as `reduce` gives them."""
        return self.reduce("add", axis)

    def max(self, axis: int) -> "Fragment":
        """The largest values along an axis, as `reduce` gives them."""
        return self.reduce("max", axis)

    def min(self, axis: int) -> "Fragment":
        """The smallest values along an axis, as `reduce` gives them."""
        return self.reduce("min", axis)

    def any(self) -> Boolean:
        """Whether any truth that this warp holds is true: for skipping work that is rarely due."""
        require(self.dtype is Boolean, "Fragment.any takes truths, such as a comparison gives.")
        return warp.ballot(functools.reduce(operator.or_, self.values.to_elements())) != 0

    def to(self, dtype: type[Numeric]) -> "Fragment":
        """Convert each element, as `tilekit.convert` does."""
        return replace(self, values=numeric.convert(self.values, dtype))

    def piece(self, band: int, column: int, width: int) -> cute.TensorSSA:
        """This thread's values in `width` columns of one of its warp's bands."""
        first = (band * self.shape[1] + column) // 2
        return numeric.part(self.values, first, width // 2)

    def first_row(self, band: Any) -> Int32:
        """Where one of this warp's bands starts."""
        turn = band * self.role.warps + self.role.warp()
        return BAND * ((turn & -8) + 2 * (turn & 3) + (turn >> 2 & 1) if self.by_quarters else turn)

    @staticmethod
    def load(
        tensor: cute.Tensor,
        index: tuple[Any, ...] = (0, 0),
        *,
        like: "Fragment | Role",
        shape: tuple[int, int] | None = None,
    ) -> "Fragment":
        """Read tile `index` of a matrix in global or shared memory. The whole role calls.

        It has the matrix's type, and is dealt out as `like` is: a role, or a fragment. `shape` may
        be a vector's, and defaults to that of the fragment, or else of the whole shared tile.
        Outside a global matrix it reads zeros, though a `broadcast` axis may repeat past its end.
        """
        call = "Fragment.load"
        if shape is None and isinstance(like, Role):
            require_shared(call, tensor)
            shape = cute.size(tensor, [0]), cute.size(tensor, [1])
        like = Fragment.full(shape or cast(Fragment, like).shape, 0.0, like)
        bands = like._bands_in(call, tensor, index)
        if analysis.unreachable():
            return like.to(tensor.element_type)
        if isinstance(tensor.stride[-2], int) and tensor.stride[-2] == 0:
            return replace(like, values=numeric.vector(bands[0].read() * len(bands)))
        return replace(like, values=numeric.vector([x for band in bands for x in band.read()]))

    def store(
        self,
        tensor: cute.Tensor,
        index: tuple[Any, ...] = (0, 0),
        *,
        where: "Fragment | None" = None,
    ) -> None:
        """Write tile `index` of a matrix in global or shared memory. The whole role calls.

        Values are converted to the matrix's type. Those outside a global matrix are dropped, as are
        those where the mask `where` is false. One of shape (M, 1) keeps the stores wide. A global
        tensor may have more axes before the matrix's, each with an index.
        """
        bands = self._bands_in("Fragment.store", tensor, index)
        if analysis.unreachable():
            return
        values = numeric.convert(self.values, tensor.element_type)
        masks: list[Any] = [None] * len(bands)
        if where is not None:
            whole = self.map(lambda _, mask: mask, where)
            require(
                (whole.shape, whole.dtype) == (self.shape, Boolean),
                f"Fragment.store: `where` must be a mask that broadcasts to {self.shape}.",
            )
            masks = _cut(
                (where if where.shape[1] == 1 < where.shape[0] else whole).values, len(bands)
            )
        for band, part, mask in zip(bands, _cut(values, len(bands)), masks, strict=True):
            band.write(part, mask)

    def _bands_in(self, call: str, tensor: cute.Tensor, index: tuple[Any, ...]) -> list[Band]:
        """Where this warp's bands lie in tile `index` of a tensor."""
        self.role.require_caller(call)
        require(
            isinstance(tensor, cute.Tensor) and cute.rank(tensor) == len(cute.wrap(index)) >= 2,
            f"{call}: expected a matrix and an index for each axis, not {tensor} and {index}.",
        )
        require(
            tensor.memspace == AddressSpace.smem or cute.depth(tensor.layout) == 1,
            f"{call}: {tensor.layout} does not have plain axes.",
        )
        (rows, columns), batch = self.shape, index[:-2]
        top, left = index[-2] * rows, index[-1] * columns
        for axis, start in enumerate((top, left) if tensor.memspace == AddressSpace.smem else ()):
            end = self.shape[axis] + (start if isinstance(start, int) else 0)
            require(
                not batch and end <= cute.size(tensor, [axis]),
                f"{call}: tile {index} of shape {self.shape} lies outside {tensor.shape}.",
            )
        tops = [top + self.first_row(band) for band in range(self.bands)] or [top]
        return [Band(call, tensor, (*batch, row, left), (min(rows, BAND), columns)) for row in tops]


def _cut(values: cute.TensorSSA, parts: int) -> list[cute.TensorSSA]:
    size = cute.size(values.shape) // parts
    return [numeric.part(values, i * size, size) for i in range(parts)]
