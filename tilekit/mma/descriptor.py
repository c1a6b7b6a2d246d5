"""An MMA operand in shared memory: what both generations' descriptors say about its layout."""

import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from cutlass import Constexpr, Int32, Numeric, cute

from tilekit import analysis, trace
from tilekit.errors import require
from tilekit.tile import offsets, require_shared, swizzle_bytes

Self = TypeVar("Self", bound="SharedOperand")


@dataclass(frozen=True, init=False)
class SharedOperand:
    """A (rows, K) matrix in shared memory, as tensor cores read it. Either axis may be contiguous.

    The hardware reads the matrix in blocks of 8 lines of one span each. A span is the swizzle's
    width, or 16 bytes without one.
    """

    start: Int32
    """The address, in units of 16 bytes."""
    dtype: Constexpr[type[Numeric]]
    shape: Constexpr[tuple[int, int]]
    swizzle: Constexpr[int]
    k_major: Constexpr[bool]
    span_stride: Constexpr[int]
    """Bytes from one span of a line to the next."""
    block_stride: Constexpr[int]
    """Bytes from one group of 8 lines to the next."""

    def __init__(self, tile: cute.Tensor) -> None:
        call = "An MMA operand"
        trace.require_kernel(call)
        require_shared(call, tile)
        require(cute.rank(tile) == 2, f"{call} must be a matrix, not of shape {tile.shape}.")
        itemsize, swizzle = tile.element_type.width // 8, swizzle_bytes(tile)
        rows, k = ([offset * itemsize for offset in axis] for axis in offsets(tile))
        k_major = k[:2] == [0, itemsize]
        along, lines = (k, rows) if k_major else (rows, k)
        span = swizzle or 16
        per_span = span // itemsize
        span_stride = along[per_span] if len(along) > per_span else 0
        block_stride = lines[8] if len(lines) > 8 else 0
        require(
            along
            == [i % per_span * itemsize + i // per_span * span_stride for i in range(len(along))]
            and lines == [i % 8 * span + i // 8 * block_stride for i in range(len(lines))]
            and span_stride % 16 == block_stride % 16 == 0
            and not analysis.never_multiple(tile.iterator, 8 * 16),
            f"{call} cannot have the layout {tile.layout} with swizzle {swizzle}. "
            "Give its Tile or its map a swizzle of 16, 32, 64 or 128 bytes.",
        )
        vars(self).update(
            start=(tile.iterator.toint() & 0x3FFFF) >> 4,
            dtype=tile.element_type,
            shape=(len(rows), len(k)),
            swizzle=swizzle,
            k_major=k_major,
            span_stride=span_stride,
            block_stride=block_stride,
        )

    def at(self: Self, row: Any, k: int) -> Self:
        """The part from (row, k) on. `row` is a multiple of 64, and `k` one of 32 bytes."""
        itemsize, span = self.dtype.width // 8, self.swizzle or 16
        step = 64 if self.k_major else max(64, span // itemsize)
        require(
            not analysis.never_multiple(row, step) and k * itemsize % 32 == 0 and k < self.shape[1],
            f"Descriptor.at: the row must be a multiple of {step}, and k a multiple of "
            f"{32 // itemsize} below {self.shape[1]}.",
        )
        if self.k_major:
            per_row = self.block_stride // 8
            k_bytes = k * itemsize % span + k * itemsize // span * self.span_stride
        else:
            per_row = self.span_stride * itemsize // span
            k_bytes = k // 8 * self.block_stride
        rows = self.shape[0] - (row if isinstance(row, int) else 0)
        moved = copy.copy(self)
        vars(moved).update(
            start=self.start + (row * per_row >> 4) + (k_bytes >> 4),
            shape=(rows, self.shape[1] - k),
        )
        return moved

    @property
    def strides(self) -> tuple[int, int]:
        """What the ISA calls the leading dimension byte offset and the stride dimension one."""
        if self.k_major or self.swizzle:
            return self.span_stride, self.block_stride
        return self.block_stride, self.span_stride
