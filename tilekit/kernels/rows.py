"""Kernels that hold each row in registers: some lanes, a block or a cluster to a row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

import tilekit as tk
from tilekit import ldst, warp

_LOWEST = -3.4028234e38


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
    """This thread's share of its row of tensors of `shape`, along their last axis."""

    def __init__(self, shape: tuple[Any, ...], spread: Spread) -> None:
        thread, threads = Uint32(cute.arch.thread_idx()[0]), Uint32(spread.threads)
        row = (
            Uint32(cute.arch.block_idx()[0]) * (spread.block // spread.threads) + thread // threads
        )
        self.spread, self.index = spread, [row]
        for size in map(Uint32, reversed(shape[1:-1])):
            self.index[:1] = self.index[0] // size, self.index[0] % size
        self.length = cutlass.select_(Int64(self.index[0]) < shape[0], Int32(shape[-1]), Int32(0))
        self.first = (tk.cluster.rank() * spread.threads + Int32(thread % threads)) * spread.unit
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()

    def _vectors(self, tensor: cute.Tensor) -> Iterator[tuple[cute.Pointer, Any]]:
        """Where each is, and whether it exists. A tensor of one axis serves every row."""
        *outer, step = cute.wrap(tensor.stride)
        start = tensor.iterator + sum(Int64(i) * n for i, n in zip(self.index, outer, strict=False))
        apart = self.spread.blocks * self.spread.threads * self.spread.unit
        for column in (self.first + i * apart for i in range(self.spread.vectors)):
            yield start + Int64(column) * step, column < self.length

    def load(self, tensor: cute.Tensor, outside: float = 0.0) -> cute.TensorSSA:
        dtype, values = tensor.element_type, []
        load = ldst.GlobalLoad(self.spread.unit * dtype.width)
        for pointer, inside in self._vectors(tensor):
            loaded = load(pointer, inside, dtype=dtype).to(Float32)
            for value in loaded.to_elements() if self.spread.unit > 1 else [loaded]:
                values.append(
                    Float32(cutlass.select_(inside, value, outside)) if outside else value
                )
        return tk.vector(values)

    def store(self, tensor: cute.Tensor, values: cute.TensorSSA) -> None:
        unit, values = self.spread.unit, values.to(tensor.element_type)
        store = ldst.GlobalStore(unit * values.dtype.width)
        for i, (pointer, inside) in enumerate(self._vectors(tensor)):
            store(pointer, tk.part(values, i * unit, unit), inside)

    def reduce(self, value: Any, op: Callable[[Any, Any], Any]) -> Any:
        if self.spread.threads <= 32:
            return warp.reduce(value, op, self.spread.threads)
        return tk.reduce(value, op, over_cluster=True)


def _exp(x: Any) -> Any:
    return cute.math.exp2(x * math.log2(math.e), fastmath=True)


def _merge(left: cute.TensorSSA, right: cute.TensorSSA) -> cute.TensorSSA:
    """Each is a maximum, and the sum of the exponentials of the values less that."""
    top = cutlass.max(left[0], right[0])
    return tk.vector([top, left[1] * _exp(left[0] - top) + right[1] * _exp(right[0] - top)])


@cute.kernel
def softmax_kernel(x: cute.Tensor, y: cute.Tensor, spread: Constexpr[Spread]) -> None:
    row = Row(x.shape, spread)
    values = row.load(x, outside=-math.inf)
    # Each thread starts from its own maximum, so the threads meet only once.
    own = values.reduce(cute.ReductionOp.MAX, Float32(_LOWEST), 0)
    powers = _exp(values - own)
    whole = row.reduce(tk.vector([own, powers.reduce(cute.ReductionOp.ADD, 0.0, 0)]), _merge)
    row.store(y, powers * (_exp(own - whole[0]) / whole[1]))


@cute.jit
def softmax(x: cute.Tensor, y: cute.Tensor, stream: Any, spread: Constexpr[Spread]) -> None:
    spread.launch(softmax_kernel(x, y, spread), x, stream)


@cute.kernel
def rms_norm_kernel(
    x: cute.Tensor, weight: cute.Tensor, y: cute.Tensor, eps: Float32, spread: Constexpr[Spread]
) -> None:
    row = Row(x.shape, spread)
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
