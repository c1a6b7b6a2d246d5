"""Where in a matrix a thread's values of one band lie, and the accesses that reach them."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, Numeric, Uint32, cute, select_

from tilekit import ldst, numeric, target, warp
from tilekit.fragment import layout
from tilekit.ldst.address import contiguous_axis
from tilekit.roles import Role
from tilekit.tile import offsets, require_shared


class _Place(NamedTuple):
    """One access, for one value or for two neighbours."""

    where: Any
    index: Any
    inside: Any
    size: int


def _is_constant(stride: Any, value: int) -> bool:
    return isinstance(stride, int) and stride == value


class Band(NamedTuple):
    """What one warp holds together: 16 rows of a tile or of a column vector, or a row vector."""

    call: str
    tensor: cute.Tensor
    corner: tuple[Any, ...]
    """The coordinates of its first element."""
    shape: tuple[int, int]

    def read(self) -> list[Numeric]:
        """This thread's values, with zeros outside a global tensor."""
        dtype, loaded, values = self.tensor.element_type, {}, []
        if self._moves_matrices():
            for _, count, how in self._matrices():
                values += numeric.elements(ldst.ldmatrix(self.tensor, count // 2, **how))
            return values
        load = ldst.SharedLoad if self._shared else ldst.GlobalLoad
        for place in list(self._places()):  # All alive at once, so that their ids differ.
            if id(place) not in loaded:
                where, index, inside, size = place
                value = load(size * dtype.width)(where, inside, index=index, dtype=dtype)
                loaded[id(place)] = numeric.elements(value)
            values += loaded[id(place)]
        return values

    def write(self, values: cute.TensorSSA, mask: cute.TensorSSA | None = None) -> None:
        """Drop what lies outside a global tensor, and the values for which `mask` is false.

        The mask has a truth for each value, or for each of this thread's two rows.
        """
        if mask is None and self._moves_matrices() and target.SM_90:
            for first, count, how in self._matrices():
                ldst.stmatrix(self.tensor, numeric.part(values, first, count), **how)
            return
        truths = [True, True] if mask is None else list(mask.to_elements())
        by_rows = len(truths) < cute.size(values.shape) or mask is None
        if by_rows and self._has_whole_vectors():
            self._write_vectors(values, truths)
            return
        store = ldst.SharedStore if self._shared else ldst.GlobalStore
        # Several lanes hold each value of a vector, and the first of them writes it.
        copies = 28 * (self.shape[0] == 1) + 3 * (self.shape[1] == 1)
        for i, (where, index, inside, size) in enumerate(self._places(pairs=by_rows)):
            inside = inside & (warp.lane() & copies == 0) if copies else inside
            inside = inside & truths[i * size // 2 % 2 if by_rows else i]
            part = numeric.part(values, i * size, size)
            store(size * values.dtype.width)(where, part, inside, index=index)

    def _has_whole_vectors(self) -> bool:
        halves = self.tensor.element_type.width == 16 and not self._shared
        return halves and self.shape[0] > 1 and self.shape[1] % 32 == 0 and self._in_units_of(8)

    def _in_units_of(self, elements: int) -> bool:
        """Whether a global tensor's rows are known to start and to end on such multiples."""
        tensor, (*steps, step) = self.tensor, self.tensor.stride
        return (
            _is_constant(step, 1)
            and all(cute.get_divisibility(n) % elements == 0 for n in (*steps, tensor.shape[-1]))
            and tensor.iterator.alignment >= elements * tensor.element_type.width // 8
        )

    def _write_vectors(self, values: cute.TensorSSA, rows: list[Any]) -> None:
        """Four lanes trade their pairs of 32 columns, and each stores 8 neighbours."""
        words, (*_, row, column), lane = numeric.registers(values, Uint32), self.corner, warp.lane()
        starts = list(product((0, 8), range(0, self.shape[1], 32)))
        places = self._global_places(row + (lane >> 2), column + 8 * (lane & 3), starts, 8)
        for (down, right), place in zip(starts, places, strict=True):
            four = words[right // 4 + down // 8 :: 2][:4]
            for step, i, j in (1, 0, 1), (1, 2, 3), (2, 0, 2), (2, 1, 3):
                upper = lane & step != 0
                got = warp.shuffle_xor(Uint32(select_(upper, four[i], four[j])), step)
                four[i], four[j] = (
                    Uint32(select_(upper, *x)) for x in ((got, four[i]), (four[j], got))
                )
            ldst.stg128(place.where, numeric.vector(four), place.inside & rows[down // 8])

    @property
    def _shared(self) -> bool:
        return bool(self.tensor.memspace == AddressSpace.smem)

    def _lines_start_on(self, elements: int) -> bool:
        require_shared(self.call, self.tensor)
        across = offsets(self.tensor)[1 - contiguous_axis(self.call, self.tensor.layout)]
        return all(offset % elements == 0 for offset in across)

    def _moves_matrices(self) -> bool:
        halves = self.tensor.element_type.width == 16
        return self._shared and halves and 1 not in self.shape and self._lines_start_on(8)

    def _matrices(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """For each `ldmatrix` or `stmatrix`: its first value, how many it moves, its options."""
        (row, column), count, lane = self.corner, self.shape[1] // 2, warp.lane()
        by_rows = contiguous_axis(self.call, self.tensor.layout) == 1
        for first in range(0, count, 8):
            # Each 8 lanes point at one matrix: the two halves of 8 columns, then of 8 more.
            size, half = min(8, count - first), (lane >> 3) & 1
            block = (column + 2 * first) // 8 + (lane >> 4 if size == 8 else 0)
            if by_rows:
                index = (row + 8 * half + (lane & 7), block)
            else:
                index = (row // 8 + half, 8 * block + (lane & 7))
            yield first, size, {"index": index, "transpose": not by_rows}

    def _places(self, pairs: bool = True) -> Iterator[_Place]:
        """In the values' order. Repeats are the same object."""
        *_, row, column = self.corner
        row = row + (warp.lane() >> 2) if self.shape[0] > 1 else row
        column = column + 2 * (warp.lane() & 3) if self.shape[1] > 1 else column
        if self._shared:
            pairs = (
                self._lines_start_on(2)
                and pairs
                and contiguous_axis(self.call, self.tensor.layout) == 1
            )
        size = 1 + (pairs and self.shape[1] > 1 and (self._shared or self._in_units_of(2)))
        starts = layout.places(self.shape, Role(1))[::size]
        if not self._shared:
            return self._global_places(row, column, starts, size)
        indices = ((row + down, (column + right) >> size - 1) for down, right in starts)
        return (_Place(self.tensor, index, True, size) for index in indices)

    def _global_places(
        self, row: Any, column: Any, starts: list[tuple[int, int]], size: int
    ) -> Iterator[_Place]:
        """Those that lie at `starts` from this lane's row and column."""
        tensor, (*batch, top, left) = self.tensor, self.corner
        (*_, rows, columns), (*_, pitch, step) = tensor.shape, tensor.stride
        # A tile lies wholly before the matrix, or not at all.
        rows = Int32(select_((Int32(top) >= 0) & (Int32(left) >= 0), Int32(rows), Int32(-(2**31))))
        coordinates = zip((*batch, row, column), tensor.stride, strict=True)
        origin = tensor.iterator + sum(Int64(at) * stride for at, stride in coordinates)
        known: dict[tuple[int, int], _Place] = {}
        for down, right in starts:
            down, right = down * (not _is_constant(pitch, 0)), right * (not _is_constant(step, 0))
            if (down, right) not in known:
                inside = (row + down < rows) & (right < columns - column)
                pointer = origin + (Int64(pitch) * down + Int64(step) * right)
                known[down, right] = _Place(pointer, None, inside, size)
            yield known[down, right]
