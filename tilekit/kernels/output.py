"""The second half of a GEMM: from the accumulator, through an epilogue, to global memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

import tilekit as tk
from tilekit import mma, tma
from tilekit.kernels.tiling import Config

Epilogue = Callable[..., cute.TensorSSA]
"""An elementwise function of the sums, and of each operand's values in the same places."""


@dataclass(frozen=True)
class Output:
    """Where the sums go, and what happens to them on the way. The launcher makes it."""

    c: Any
    """A map of what one warp sends at a time, or a tensor that is written from registers."""
    shape: Constexpr[tuple[int, int]]
    """What a block stores of each tile."""
    operands: tuple[cute.Tensor, ...]
    epilogue: Constexpr[Epilogue | None]

    @classmethod
    def of(
        cls,
        c: cute.Tensor,
        shape: tuple[int, int],
        operands: tuple[cute.Tensor, ...] = (),
        epilogue: Epilogue | None = None,
    ) -> "Output":
        """The operands have the shape of `c`."""
        if any(isinstance(step, int) and step == 1 for step in c.stride[-2:]):
            kind, nbytes = (tma.Map, 128) if c.iterator.alignment >= 16 else (tma.UnalignedMap, 256)
            width = math.gcd(shape[1], 8 * nbytes // c.element_type.width)
            c = kind(c, (*[None] * (cute.rank(c) - 2), 16, width))
        return cls(c, shape, operands, epilogue)

    def fold(self, index: tuple[Int32, ...], sums: tk.Fragment) -> tk.Fragment:
        """From a whole tile of sums to one of `shape`: a subclass's place to combine columns."""
        return sums

    @property
    def piece_bytes(self) -> int:
        return self.c.tile.nbytes if isinstance(self.c, tma.Map) else 0

    def writer(self, acc: mma.Accumulator, config: Config, stages: int) -> "Writer":
        """The whole block calls, before the roles part."""
        outbox = backlog = peers = None
        if isinstance(self.c, tma.Map):
            outbox = tma.Outbox(self.c, acc.role, stages=stages, per_warp=True)
        if outbox and config.overlap == "backlog":
            backlog = tma.Backlog(outbox, self.shape)
        if config.cluster[2] > 1:
            peers = tk.ClusterSum(acc.shape, acc.role, dtype=acc.dtype)
        return Writer(self, outbox, backlog, peers)


@dataclass(frozen=True)
class Writer:
    """An `Output` within a block."""

    output: Output
    outbox: tma.Outbox | None
    backlog: tma.Backlog | None
    peers: tk.ClusterSum | None

    def between_steps(self) -> None:
        if self.backlog:
            self.backlog.send_piece()

    def flush(self) -> None:
        if self.backlog:
            self.backlog.flush()

    def finish(self, acc: mma.Accumulator, order: tk.TileOrder, turn: Int32) -> None:
        """Add up what other blocks have of this turn's tile, and store this block's part."""
        self.flush()
        index, sums = order[turn], acc.read()
        if self.peers:
            sums, index = self.peers.add(sums, index)
        if isinstance(order, tk.StreamK):
            sums, complete = order.combine(turn, sums)
            cutlass.if_generate(complete, lambda: self._store(index, sums))
        else:
            self._store(index, sums)

    def _store(self, index: tuple[Int32, ...], sums: tk.Fragment) -> None:
        with tk.region("epilogue"):
            sums = self.output.fold(index, sums)
            if self.backlog:
                self.backlog.put(index, self._apply(index, sums))
            elif not self.outbox:
                self._apply(index, sums).store(self.output.c, index)
            else:
                self._store_strips(self.outbox, index, sums)

    def _store_strips(
        self, outbox: tma.Outbox, index: tuple[Int32, ...], sums: tk.Fragment
    ) -> None:
        """Strip by strip, the epilogue's operands need few registers."""
        corner, width = outbox.map.scaled(index, sums.shape), outbox.map.tile.shape[1]
        strips = sums.shape[1] // width
        for i in range(strips):
            strip = sums[:, i * width : (i + 1) * width]
            strip = self._apply((*index[:-1], index[-1] * strips + i), strip)
            outbox.store(corner.moved((0, i * width)), strip)

    def _apply(self, index: tuple[Int32, ...], sums: tk.Fragment) -> tk.Fragment:
        epilogue = self.output.epilogue
        if epilogue is None:
            return sums
        tiles = [tk.Fragment.load(x, index, like=sums).values for x in self.output.operands]
        return sums.map(lambda values: epilogue(values, *tiles))
