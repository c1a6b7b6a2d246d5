"""Whole tiles moved by threads, for tensors that TMA cannot describe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import AddressSpace, Constexpr, Int32, Int64, Uint32, cute

from tilekit import _dsl, numeric
from tilekit.errors import name_of, require, require_one_of, require_type
from tilekit.ldst import cp_async
from tilekit.ldst.address import contiguous_axis, locate
from tilekit.ldst.global_memory import GlobalLoad, GlobalStore
from tilekit.ldst.shared_memory import SharedLoad, SharedStore
from tilekit.roles import Role
from tilekit.tile import Tile, require_shared


@dataclass(frozen=True)
class _Vector:
    """One vector of one thread, in one tensor."""

    pointer: cute.Pointer
    present: Any
    """Whether this thread has such a vector: the tile may not divide evenly among the threads."""
    inside: Any
    """How many of its elements lie in the tensor. All of them, if None."""


@dataclass(frozen=True)
class TileCopy:
    """Moves tiles among global memory, shared memory and registers, `bits` bits at a time.

    The threads of `role`, by default the whole block, take the tile's vectors in turn along its
    inner axis, and all of them call. `index` counts tiles. Outside a global tensor, loads give
    zeros and stores do nothing. Use a barrier between writing shared memory and reading it.
    """

    tile: Constexpr[Tile]
    bits: Constexpr[int]
    role: Constexpr[Role | None] = None

    def __post_init__(self) -> None:
        require_type("TileCopy", "tile", self.tile, Tile)
        widths = [bits for bits in (8, 16, 32, 64, 128) if bits >= self.tile.dtype.width]
        require_one_of("TileCopy", "bits", self.bits, widths)
        require(
            self.tile.shape[self.tile.inner] % self._count == 0,
            f"TileCopy: the rows of a tile of {self.tile} are not whole {self.bits}-bit vectors.",
        )

    @property
    def _count(self) -> int:
        return self.bits // self.tile.dtype.width

    def load(self, tensor: cute.Tensor, index: Any = None) -> cute.TensorSSA:
        """This thread's share of a tile of a global or shared tensor, vector after vector."""
        require_type("TileCopy.load", "tensor", tensor, cute.Tensor)
        kind = SharedLoad if tensor.memspace == AddressSpace.smem else GlobalLoad
        dtype, values = self.tile.dtype, []
        for vector in self._vectors("TileCopy.load", tensor, index):
            whole = self._has(vector, self._count - 1)
            loaded = numeric.elements(kind(self.bits)(vector.pointer, whole, dtype=dtype))
            if self._may_straddle(tensor):
                registers = cute.make_rmem_tensor(self._count, dtype)
                registers.store(numeric.vector(loaded))
                for i, there in self._stragglers(vector):
                    registers[i] = kind(dtype.width)(vector.pointer + i, there, dtype=dtype)
                loaded = numeric.elements(registers.load())
            values += loaded
        return numeric.vector(values)

    def store(self, tensor: cute.Tensor, values: cute.TensorSSA, index: Any = None) -> None:
        """Write what `load` gave, or values laid out like it, converted to the tensor's type."""
        require_type("TileCopy.store", "tensor", tensor, cute.Tensor)
        kind = SharedStore if tensor.memspace == AddressSpace.smem else GlobalStore
        vectors, count = list(self._vectors("TileCopy.store", tensor, index)), self._count
        require(
            isinstance(values, cute.TensorSSA) and cute.size(values.shape) == count * len(vectors),
            f"TileCopy.store: expected {count * len(vectors)} values a thread, not {values}.",
        )
        values = numeric.convert(values, self.tile.dtype)
        for n, vector in enumerate(vectors):
            part = numeric.part(values, n * count, count)
            kind(self.bits)(vector.pointer, part, self._has(vector, count - 1))
            if self._may_straddle(tensor):
                for i, there in self._stragglers(vector):
                    kind(self.tile.dtype.width)(vector.pointer + i, numeric.part(part, i, 1), there)

    def load_async(self, tensor: cute.Tensor, index: Any, buffer: cute.Tensor) -> None:
        """Start copying a tile of a global tensor to shared memory with cp.async.

        Finish with `cp_async.wait` and a barrier, or with a pipeline stage's `commit`.
        """
        call = "TileCopy.load_async"
        require_one_of(call, "bits", self.bits, (32, 64, 128))
        require_shared(call, buffer)
        targets = self._vectors(call, buffer, None)
        for source, target in zip(self._vectors(call, tensor, index), targets, strict=True):
            nbytes = None if source.inside is None else source.inside * self.tile.itemsize
            with _dsl.when(source.present):
                bits: Any = self.bits
                cp_async.copy(source.pointer, target.pointer, bits, source_bytes=nbytes)

    def _has(self, vector: _Vector, element: int) -> Any:
        return (
            vector.present if vector.inside is None else (vector.inside > element) & vector.present
        )

    def _stragglers(self, vector: _Vector) -> Iterator[tuple[int, Any]]:
        """In a branch for the vector that a row ends in: each element, and whether it exists."""
        with _dsl.when(self._has(vector, 0) & (vector.inside < self._count)):
            yield from ((i, vector.inside > i) for i in range(self._count - 1))

    def _may_straddle(self, tensor: cute.Tensor) -> bool:
        extent = cute.wrap(tensor.shape)[self.tile.inner]
        return (
            tensor.memspace != AddressSpace.smem
            and cute.get_divisibility(extent) % self._count != 0
        )

    def _vectors(self, call: str, tensor: cute.Tensor, index: Any) -> Iterator[_Vector]:
        tile, count, role = self.tile, self._count, Role.given(call, self.role)
        role.require_caller(call)
        index = (0,) * len(tile.shape) if index is None else cute.wrap(index)
        self._check(call, tensor, index)
        grid = [n // count if axis == tile.inner else n for axis, n in enumerate(tile.shape)]
        total = math.prod(grid)
        for first in range(0, total, role.threads):
            number = Uint32(role.thread()) + first
            present = first + role.threads <= total or number < Uint32(total)
            position: list[Any] = [0] * len(grid)
            for axis in tile.order:
                position[axis] = Int32(number % Uint32(grid[axis])) + index[axis] * grid[axis]
                number //= Uint32(grid[axis])
            pointer = locate(call, tensor, tuple(position), self.bits)
            shared = tensor.memspace == AddressSpace.smem
            yield _Vector(pointer, present, None if shared else self._inside(tensor, position))

    def _inside(self, tensor: cute.Tensor, position: list[Any]) -> Int32:
        extents, inner = cute.wrap(tensor.shape), self.tile.inner
        left = Int64(extents[inner]) - Int64(position[inner]) * self._count
        valid = left > 0
        for axis, at in enumerate(position):
            valid &= (at >= 0) & (at < extents[axis])
        return Int32(cutlass.select_(valid, Int32(cutlass.min(left, Int64(self._count))), Int32(0)))

    def _check(self, call: str, tensor: cute.Tensor, index: Any) -> None:
        tile, name = self.tile, name_of(tensor, "the tensor")
        require(
            cute.rank(tensor) == len(index) == len(tile.shape)
            and tensor.element_type.mlir_type == tile.dtype.mlir_type,
            f"{call}: {name} is {tensor.element_type.__name__} of shape {tensor.shape} and the "
            f"index is {index}, which do not suit a tile of {tile}.",
        )
        require(
            self._count == 1 or contiguous_axis(call, tensor.layout) == tile.inner,
            f"{call}: the tile's inner axis is {tile.inner}, but {name} is contiguous along "
            f"another. Set the tile's `inner`, or copy {tile.dtype.width} bits at a time.",
        )
        if tensor.memspace == AddressSpace.smem:
            require(
                all(
                    n * (i + 1 if isinstance(i, int) else 1) <= cute.size(tensor, [axis])
                    for axis, (i, n) in enumerate(zip(index, tile.shape, strict=True))
                ),
                f"{call}: tile {index} of {tile} lies outside {name}, of shape {tensor.shape}.",
            )
            return
        require(cute.depth(tensor.layout) <= 1, f"{call}: {name} must have plain axes.")
        steps = [
            cute.get_divisibility(step) * tile.dtype.width
            for axis, step in enumerate(cute.wrap(tensor.stride))
            if axis != tile.inner
        ]
        known = math.gcd(8 * tensor.iterator.alignment, *steps)
        require(
            known >= self.bits,
            f"{call}: the rows of {name} are known to be aligned to {known} bits, not {self.bits}. "
            f"Copy {known} bits at a time, or declare its alignment and its strides' divisors.",
        )
