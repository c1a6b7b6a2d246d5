"""A row that is read once and kept on the chip, by some lanes, a block or a cluster."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute, if_generate, select_

import tilekit as tk
from tilekit import ldst, warp


@dataclass(frozen=True)
class Spread:
    """How a row of 16-bit values is dealt to threads."""

    threads: int
    """In each block."""
    vectors: int
    """For each thread."""
    unit: int = 8
    """The elements of a vector."""
    blocks: int = 1
    ragged: bool = False
    """Whether rows start anywhere. 32 threads then take one more element each, at the two ends."""
    shared: bool = False
    """Whether vectors wait in shared memory, which holds more of them than registers do."""

    @property
    def block(self) -> int:
        """Rows of a warp or less share a block."""
        return self.threads if self.threads > 32 else 128

    def launch(self, kernel: Any, x: cute.Tensor, stream: Any) -> None:
        clusters = cute.ceil_div(Int32(math.prod(x.shape[:-1])), self.block // self.threads)
        cluster = {"cluster": (1, self.blocks, 1)} if self.blocks > 1 else {}
        grid = clusters, self.blocks, 1
        kernel.launch(grid=grid, block=self.block, stream=stream, use_pdl=True, **cluster)


class Row:
    """This thread's share of its row of `x`. It yields fp32 vectors, padded with `outside`."""

    def __init__(
        self, x: cute.Tensor, result: cute.Tensor, spread: Spread, outside: float = 0.0
    ) -> None:
        self.spread, self.result, self.outside = spread, result, outside
        thread, threads = Uint32(cute.arch.thread_idx()[0]), Uint32(spread.threads)
        first_row = Uint32(cute.arch.block_idx()[0]) * (spread.block // spread.threads)
        self.index = [first_row + thread // threads]
        for size in map(Uint32, reversed(x.shape[1:-1])):
            self.index[:1] = self.index[0] // size, self.index[0] % size
        length = Int32(select_(Int64(self.index[0]) < x.shape[0], Int32(x.shape[-1]), Int32(0)))
        self.pieces = self._deal(
            tk.cluster.rank() * spread.threads + Int32(thread % threads), length
        )
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()
        self.held = self._hold(x)

    def _deal(self, thread: Int32, length: Int32) -> list[tuple[Int32, Any, int]]:
        """For each access: its first column, whether that exists, and its number of elements."""
        spread, head, end, pieces = self.spread, 0, length, []
        if spread.ragged:  # The ends are long enough for unaligned loads to stay within the row.
            head = 8 + (-Int32(self._start(self.result).toint()) >> 1 & 7)
            end = head + (length - head - 8 & -8)
            column = Int32(select_(thread < head, thread, end + thread - head))
            pieces.append((column, Uint32(column) < Uint32(length), 1))
        for i in range(spread.vectors):
            column = head + (thread + i * spread.blocks * spread.threads) * spread.unit
            pieces.append((column, column < end, spread.unit))
        return pieces

    def _start(self, tensor: cute.Tensor) -> cute.Pointer:
        """A tensor of one axis serves every row."""
        steps = zip(self.index, cute.wrap(tensor.stride)[:-1], strict=False)
        return tensor.iterator + sum(Int64(i) * step for i, step in steps)

    def _accesses(self, tensor: cute.Tensor) -> list[tuple[cute.Pointer, Any, int]]:
        start, step = self._start(tensor), cute.wrap(tensor.stride)[-1]
        return [(start + Int64(at) * step, inside, size) for at, inside, size in self.pieces]

    def _load(self, pointer: cute.Pointer, inside: Any, size: int) -> cute.TensorSSA:
        if size == 1:
            return tk.vector([ldst.GlobalLoad(16)(pointer, inside, dtype=pointer.dtype)])
        if self.spread.ragged:
            return ldst.ldg128_unaligned(pointer, inside)
        return ldst.ldg128(pointer, inside, dtype=pointer.dtype)

    def _hold(self, x: cute.Tensor) -> list[cute.TensorSSA | cute.Pointer]:
        """Each vector, or its place in shared memory."""
        spread, accesses = self.spread, self._accesses(x)
        if not spread.shared:
            return [self._load(*access) for access in accesses]
        memory = tk.Tile(x.element_type, (spread.vectors, 8 * spread.block), swizzle=0).allocate()
        first = memory.iterator + 8 * cute.arch.thread_idx()[0]
        slots = [first + 8 * spread.block * i for i in range(spread.vectors)]
        ends, middle = accesses[: -spread.vectors], accesses[-spread.vectors :]

        def copy() -> None:
            for (pointer, inside, _), slot in zip(middle, slots, strict=True):
                ldst.cp_async.copy(pointer, slot, pred=inside)

        def shift() -> None:
            for access, slot in zip(middle, slots, strict=True):
                ldst.sts128(slot, self._load(*access))

        if spread.ragged:
            if_generate(middle[0][0].toint() & 15 == 0, copy, shift)
        else:
            copy()
        held = [self._load(*access) for access in ends] + slots
        ldst.cp_async.wait()
        return held

    def __iter__(self) -> Iterator[cute.TensorSSA]:
        for held, (_, inside, size) in zip(self.held, self.pieces, strict=True):
            vector = held
            if isinstance(held, cute.Pointer):  # Or ptxas keeps one pass's loads for the next.
                vector = ldst.lds128(held, dtype=held.dtype, order="relaxed", scope="cta")
            if self.outside:
                padding = cute.full_like(vector, self.outside)
                vector = cute.TensorSSA(select_(inside, vector, padding), (size,), vector.dtype)
            yield vector.to(Float32)

    def load(self, tensor: cute.Tensor) -> Iterator[cute.TensorSSA]:
        """The same places of another tensor. Aligned loads take few registers, and start now."""
        loads = (self._load(*access) for access in self._accesses(tensor))
        return (vector.to(Float32) for vector in (loads if self.spread.ragged else list(loads)))

    def store(self, vectors: Iterable[cute.TensorSSA]) -> None:
        dtype = self.result.element_type
        for (pointer, inside, size), vector in zip(
            self._accesses(self.result), vectors, strict=True
        ):
            ldst.GlobalStore(16 * size)(pointer, vector.to(dtype), inside)

    def reduce(self, value: Any, op: Callable[[Any, Any], Any]) -> Any:
        """Combine a value from each thread of the row."""
        if self.spread.threads <= 32:
            return warp.reduce(value, op, self.spread.threads)
        return tk.reduce(value, op, over_cluster=True)
