"""Kernels that hold each row in registers: some lanes, a block or a cluster to a row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, select_

import tilekit as tk
from tilekit import ldst, warp
from tilekit.kernels.online_softmax import LOWEST


@dataclass(frozen=True)
class Spread:
    """How a row is dealt to threads."""

    threads: int
    """In each block."""
    vectors: int
    """For each thread."""
    unit: int = 8
    """The elements of a vector."""
    blocks: int = 1
    ragged: bool = False
    """Whether rows start anywhere. 32 threads then take one more element each, at the two ends."""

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
    """This thread's share of its row, along the last axis, of tensors shaped like `result`."""

    def __init__(self, result: cute.Tensor, spread: Spread) -> None:
        thread, threads, shape = (
            Uint32(cute.arch.thread_idx()[0]),
            Uint32(spread.threads),
            result.shape,
        )
        row = (
            Uint32(cute.arch.block_idx()[0]) * (spread.block // spread.threads) + thread // threads
        )
        self.spread, self.index = spread, [row]
        for size in map(Uint32, reversed(shape[1:-1])):
            self.index[:1] = self.index[0] // size, self.index[0] % size
        length = Int32(select_(Int64(self.index[0]) < shape[0], Int32(shape[-1]), Int32(0)))
        me, head, end = tk.cluster.rank() * spread.threads + Int32(thread % threads), 0, length
        self.pieces: list[tuple[Int32, Any, int]] = []
        """For each access: its first column, whether that exists, and its elements."""
        if spread.ragged:  # The ends are long enough for unaligned loads to stay within the row.
            head = 8 + (-Int32(self._start(result).toint()) >> 1 & 7)
            end = head + (length - head - 8 & -8)
            column = Int32(select_(me < head, me, end + me - head))
            self.pieces.append((column, Uint32(column) < Uint32(length), 1))
        for i in range(spread.vectors):
            column = head + (me + i * spread.blocks * spread.threads) * spread.unit
            self.pieces.append((column, column < end, spread.unit))
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()

    def _start(self, tensor: cute.Tensor) -> cute.Pointer:
        """A tensor of one axis serves every row."""
        steps = zip(self.index, cute.wrap(tensor.stride)[:-1], strict=False)
        return tensor.iterator + sum(Int64(i) * step for i, step in steps)

    def _accesses(self, tensor: cute.Tensor) -> Iterator[tuple[cute.Pointer, Any, int]]:
        start, step = self._start(tensor), cute.wrap(tensor.stride)[-1]
        return ((start + Int64(at) * step, inside, size) for at, inside, size in self.pieces)

    def load(self, tensor: cute.Tensor, outside: float = 0.0) -> cute.TensorSSA:
        dtype, values = tensor.element_type, []
        for pointer, inside, size in self._accesses(tensor):
            if self.spread.ragged and size > 1:
                loaded = ldst.ldg128_unaligned(pointer, inside)
            else:
                loaded = ldst.GlobalLoad(size * dtype.width)(pointer, inside, dtype=dtype)
            loaded = loaded if size > 1 else tk.vector([loaded])
            if outside:
                loaded = select_(inside, loaded, cute.full_like(loaded, outside))
                loaded = cute.TensorSSA(loaded, (size,), dtype)
            values += loaded.to(Float32).to_elements()
        return tk.vector(values)

    def store(self, tensor: cute.Tensor, values: cute.TensorSSA) -> None:
        values, first = values.to(tensor.element_type), 0
        for pointer, inside, size in self._accesses(tensor):
            ldst.GlobalStore(size * values.dtype.width)(
                pointer, tk.part(values, first, size), inside
            )
            first += size

    def reduce(self, value: Any, op: Callable[[Any, Any], Any]) -> Any:
        if self.spread.threads <= 32:
            return warp.reduce(value, op, self.spread.threads)
        return tk.reduce(value, op, over_cluster=True)


def _exp(x: Any) -> Any:
    return tk.exp2(x * math.log2(math.e))


def merge_softmaxes(left: cute.TensorSSA, right: cute.TensorSSA) -> cute.TensorSSA:
    """Each is a maximum, and the sum of the exponentials of the values less that."""
    top = cute.math.max(left[0], right[0])
    return tk.vector([top, left[1] * _exp(left[0] - top) + right[1] * _exp(right[0] - top)])


@cute.kernel
def softmax_kernel(x: cute.Tensor, y: cute.Tensor, spread: Constexpr[Spread]) -> None:
    row = Row(y, spread)
    values = row.load(x, outside=-math.inf)
    # Each thread starts from its own maximum, so the threads meet only once.
    own = values.reduce(cute.ReductionOp.MAX, Float32(LOWEST), 0)
    powers = _exp(values - own)
    whole = row.reduce(
        tk.vector([own, powers.reduce(cute.ReductionOp.ADD, 0.0, 0)]), merge_softmaxes
    )
    row.store(y, powers * (_exp(own - whole[0]) / whole[1]))


@cute.jit
def softmax(x: cute.Tensor, y: cute.Tensor, stream: Any, spread: Constexpr[Spread]) -> None:
    spread.launch(softmax_kernel(x, y, spread), x, stream)


@cute.kernel
def rms_norm_kernel(
    x: cute.Tensor, weight: cute.Tensor, y: cute.Tensor, eps: Float32, spread: Constexpr[Spread]
) -> None:
    row = Row(y, spread)
    values = row.load(x)
    squares = row.reduce((values * values).reduce(cute.ReductionOp.ADD, 0.0, 0), lambda a, b: a + b)
    row.store(y, values * cute.math.rsqrt(squares / Float32(x.shape[-1]) + eps) * row.load(weight))


@cute.jit
def rms_norm(
    x: cute.Tensor,
    weight: cute.Tensor,
    y: cute.Tensor,
    eps: Float32,
    stream: Any,
    spread: Constexpr[Spread],
) -> None:
    spread.launch(rms_norm_kernel(x, weight, y, eps, spread), x, stream)
