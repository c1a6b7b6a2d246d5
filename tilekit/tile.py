"""A tile: the element type, shape and swizzle of a buffer in shared memory."""

import math
from dataclasses import dataclass
from typing import Any

from cutlass import AddressSpace, Constexpr, Numeric, cute

from tilekit import _dsl, analysis, trace
from tilekit.errors import require, require_constant, require_one_of

_ALIGNMENT = 128  # What TMA asks of every buffer, swizzled or not.


@dataclass(frozen=True, init=False)
class Tile:
    """How a buffer is laid out in shared memory, in a form that TMA and the MMAs accept.

    Axis `inner` is contiguous. With a swizzle it is cut into spans of that many bytes, and the
    tile is stored span by span, with the 16-byte pieces of each row permuted so that reading down
    a column meets no bank conflict. A swizzle of 16 cuts but does not permute; 0 does neither.
    The default is the widest of 128, 64 and 32 that fits.
    """

    dtype: Constexpr[type[Numeric]]
    shape: Constexpr[tuple[int, ...]]
    swizzle: Constexpr[int]
    inner: Constexpr[int]

    def __init__(
        self,
        dtype: type[Numeric],
        shape: tuple[int, ...],
        *,
        swizzle: int | None = None,
        inner: int = -1,
    ) -> None:
        require(
            isinstance(shape, tuple) and shape and all(type(n) is int and n > 0 for n in shape),
            f"Tile: the shape must be a tuple of positive constants, not {shape}.",
        )
        require(
            isinstance(dtype, type) and issubclass(dtype, Numeric) and dtype.width >= 8,
            f"Tile: the dtype must be a DSL type of 8 bits or more, such as Float16, not {dtype}.",
        )
        require_constant("Tile", "inner", inner, -len(shape), len(shape) - 1)
        require_one_of("Tile", "swizzle", swizzle, (None, 0, 16, 32, 64, 128))
        row_bytes, rows = shape[inner] * dtype.width // 8, math.prod(shape) // shape[inner]
        if swizzle is None:
            swizzle = next((s for s in (128, 64, 32) if row_bytes % s == 0 and rows % 8 == 0), 0)
        require(
            not swizzle or row_bytes % swizzle == 0,
            f"Tile: rows of {row_bytes} bytes are not a multiple of the {swizzle}-byte swizzle. "
            "Widen the rows, or narrow the swizzle.",
        )
        vars(self).update(dtype=dtype, shape=shape, swizzle=swizzle, inner=inner % len(shape))

    def __str__(self) -> str:
        swizzle = f"swizzle {self.swizzle}" if self.swizzle else "no swizzle"
        return f"{'x'.join(map(str, self.shape))} {self.dtype.__name__}, {swizzle}"

    @property
    def itemsize(self) -> int:
        return self.dtype.width // 8

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def alignment(self) -> int:
        """The swizzle's pattern repeats every 8 rows, and a buffer starts where it does."""
        return max(_ALIGNMENT, 8 * self.swizzle)

    @property
    def span(self) -> int:
        """The elements of the inner axis that are stored together."""
        return self.swizzle // self.itemsize or self.shape[self.inner]

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the fastest in memory to the slowest."""
        return self.inner, *(a for a in reversed(range(len(self.shape))) if a != self.inner)

    def modes(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The CuTe shape and stride, before the swizzle."""
        shape: list[Any] = list(self.shape)
        stride: list[Any] = [1] * len(shape)
        step = self.span
        for axis in self.order[1:]:
            stride[axis], step = step, step * shape[axis]
        if self.span < shape[self.inner]:
            shape[self.inner] = (self.span, shape[self.inner] // self.span)
            stride[self.inner] = (1, step)
        return tuple(shape), tuple(stride)

    def offset(self, *coordinates: Any) -> Any:
        """How many bytes into the buffer an element lies, after the swizzle."""
        require(
            len(coordinates) == len(self.shape),
            f"Tile.offset: a tile of {self} takes {len(self.shape)} coordinates.",
        )
        column, step = coordinates[self.inner], self.span
        elements = column - column // step * step
        for axis in self.order[1:]:
            elements, step = elements + coordinates[axis] * step, step * self.shape[axis]
        elements += column // self.span * step
        return swizzled(elements * self.itemsize, _swizzle_bits(self.swizzle), 4, 3)

    def allocate(self, stages: int | None = None) -> cute.Tensor:
        """Allocate the buffer in shared memory. With `stages`, a last axis counts that many."""
        trace.require_kernel("Tile.allocate")
        require_constant("Tile.allocate", "stages", stages, 1, 1024)
        shape, stride = self.modes()
        pitch = -(-self.nbytes // self.alignment) * self.alignment
        if stages is not None:
            shape, stride = (*shape, stages), (*stride, pitch // self.itemsize)
        memory = trace.allocate_shared(
            f"{stages or 1} x tile of {self}", pitch * (stages or 1), self.alignment
        )
        bits = _swizzle_bits(self.swizzle)
        swizzle = cute.make_swizzle(bits, 4, 3) if bits else None
        pointer = cute.recast_ptr(memory, swizzle, self.dtype)
        return _dsl.view(pointer, cute.make_layout(shape, stride=stride), self.dtype)

    def require_layout(self, call: str, buffer: cute.Tensor) -> None:
        """Refuse a buffer that is not laid out as this tile."""
        require_shared(call, buffer)
        found = f"{buffer.element_type.__name__} {buffer.layout}, swizzle {swizzle_bytes(buffer)}"
        require(
            buffer.element_type.mlir_type == self.dtype.mlir_type
            and swizzle_bytes(buffer) == (self.swizzle if self.swizzle > 16 else 0)
            and offsets(buffer) == list(map(_axis_offsets, *self.modes())),
            f"{call}: expected a tile of {self}, but the buffer is {found}. "
            "Allocate it with the map's `tile.allocate()`, and pass one stage at a time.",
        )
        require(
            not analysis.never_multiple(buffer.iterator, 8 * _ALIGNMENT),
            f"{call}: the buffer does not start at a multiple of {_ALIGNMENT} bytes.",
        )


def _swizzle_bits(swizzle: int) -> int:
    return max(0, swizzle.bit_length() - 5)


def swizzled(address: Any, bits: int, base: int, shift: int) -> Any:
    """A byte address under CuTe's swizzle S<bits, base, shift>."""
    moved = address & ((1 << bits) - 1 << base + max(shift, 0))
    return address ^ (moved >> shift if shift > 0 else moved << -shift)


def _axis_offsets(shape: Any, stride: Any) -> list[int]:
    result = [0]
    for n, step in zip(cute.flatten_to_tuple(shape), cute.flatten_to_tuple(stride), strict=True):
        result = [offset + i * step for i in range(n) for offset in result]
    return result


def require_shared(call: str, buffer: Any) -> None:
    """Refuse anything but a tensor in shared memory whose layout is known while tracing."""
    require(
        isinstance(buffer, cute.Tensor) and buffer.memspace == AddressSpace.smem,
        f"{call}: expected a tensor in shared memory, such as `Tile.allocate` gives, not {buffer}.",
    )
    require(
        isinstance(buffer.layout, cute.Layout) and cute.is_static(buffer.layout),
        f"{call}: the layout must be static, with any swizzle on the pointer, not {buffer.layout}.",
    )


def offsets(buffer: cute.Tensor) -> list[list[int]]:
    """For each axis of a static tensor, the offset of each of its elements, before any swizzle."""
    return list(map(_axis_offsets, cute.wrap(buffer.shape), cute.wrap(buffer.stride)))


def swizzle_bytes(buffer: cute.Tensor) -> int:
    """The span of a tensor's swizzle: 32, 64 or 128, or 0 if it has none."""
    bits, base, shift = _dsl.swizzle_of(buffer.iterator)
    require(
        bits == 0 or (bits <= 3 and (base, shift) == (4, 3)),
        f"TMA and the MMAs know the swizzles S<1..3,4,3>, not S<{bits},{base},{shift}>.",
    )
    return 16 << bits if bits else 0


def stage_of(buffers: cute.Tensor, stage: Any) -> cute.Tensor:
    """One stage of what `Tile.allocate(stages)` returned."""
    return buffers[(*[None] * (cute.rank(buffers) - 1), stage)]


def transpose(tensor: cute.Tensor) -> cute.Tensor:
    """A view of a tensor with its last two axes exchanged. No data moves."""
    require(cute.rank(tensor) >= 2, f"transpose: expected a matrix, not shape {tensor.shape}.")
    *batch, rows, columns = range(cute.rank(tensor))
    layout = cute.select(tensor.layout, [*batch, columns, rows])
    return _dsl.view(tensor.iterator, layout, tensor.element_type)


def broadcast(tensor: cute.Tensor, along: tuple[bool, ...]) -> cute.Tensor:
    """A view that repeats the first index of each axis for which `along` is true.

    Those strides are then known to be 0, so a fragment loads each value only once. It suits a
    tensor that torch has expanded.
    """
    require(
        len(along) == cute.rank(tensor),
        f"broadcast: `along` needs an entry for each of {cute.rank(tensor)} axes, not {along}.",
    )
    stride = tuple(0 if repeat else step for repeat, step in zip(along, tensor.stride, strict=True))
    layout = cute.make_layout(tensor.shape, stride=stride)
    return _dsl.view(tensor.iterator, layout, tensor.element_type)
