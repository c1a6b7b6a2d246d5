"""Two products in a row, `f(a @ b.T) @ c.T`, whose middle stays in registers. For Hopper."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

import tilekit as tk
from tilekit import mma, target, tma


@dataclass(frozen=True)
class Tiling:
    """A block takes `m` rows of `a`, and in each step `n` rows of `b` and columns of `c`."""

    m: int
    n: int
    width: int
    """Of `a`, and of the result."""
    stages: int = 2
    outbox: int = 1
    """Its stages for each warp. With none, the result goes straight from registers."""
    cluster: int = 1
    """The blocks that share `b` and `c`."""
    a_in_registers: bool = False
    warps: int = 0
    turns: bool = True
    a_stages: int = 1
    loop: int = 1

    @property
    def team(self) -> tk.Team:
        warps = self.warps or self.m // 16
        most, few = {8: (240, 24), 12: (160, 32), 16: (112, 32)}.get(warps, (None, None))
        return tk.Team(math=tk.Role(warps, most), load=tk.Role(1, few))

    def maps(self, *tensors: cute.Tensor) -> tuple[Any, ...]:
        """Those of `a`, `b`, `c` and the result, which have the same number of batch axes."""
        (a, b, c, out), batch = tensors, [None] * (cute.rank(tensors[0]) - 2)
        return (
            tma.Map(a, (*batch, self.m, self.width)),
            tma.Map(b, (*batch, self.n, self.width), multicast=self.cluster),
            tma.Map(c, (*batch, self.width, self.n), multicast=self.cluster),
            tma.Map(out, (*batch, 16, 64)) if self.outbox else out,
        )


@dataclass(frozen=True)
class Chain:
    """The main loop. The role `load` calls `fill`, and `math` the rest."""

    maps: tuple[Any, ...]
    pipes: tuple[tk.Pipeline, ...]
    first: mma.Accumulator
    second: mma.Accumulator
    turns: tk.Turns
    outbox: tma.Outbox | None
    tiling: Constexpr[Tiling]

    @staticmethod
    def start(maps: tuple[Any, ...], tiling: Tiling) -> "Chain":
        """The whole block calls, before the roles part."""
        target.WGMMA.require("Attention or an MLP")
        load, math, outbox = tiling.team.load, tiling.team.math, None
        pipes = tuple(
            tk.Pipeline(map, stages=stages, producer=load, consumer=math)
            for map, stages in zip(
                maps[:3], (tiling.a_stages, tiling.stages, tiling.stages), strict=True
            )
        )
        first, second = (mma.Accumulator((tiling.m, n), math) for n in (tiling.n, tiling.width))
        turns = tk.Turns(math.warpgroups if tiling.turns else math)
        if tiling.outbox:
            outbox = tma.Outbox(maps[3], math, stages=tiling.outbox, per_warp=True)
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()
        return Chain(maps, pipes, first, second, turns, outbox, tiling)

    @cute.jit
    def fill(self, index: tuple[Any, ...], batch: tuple[Any, ...], steps: Int32) -> None:
        """Load tile `index` of `a`, and `steps` tiles of matrix `batch` of `b` and of `c`."""
        (a, b, c, _), (a_pipe, b_pipe, c_pipe) = self.maps, self.pipes
        tma.fill(b_pipe, b[(*batch, 0, 0)])
        tma.fill(a_pipe, a[index])
        for step in cutlass.range(1, steps, unroll=1):
            tma.fill(b_pipe, b[(*batch, step, 0)])
            tma.fill(c_pipe, c[(*batch, 0, step - 1)])
        tma.fill(c_pipe, c[(*batch, 0, steps - 1)])

    @cute.jit
    def multiply(self, steps: Int32, f: Constexpr[Any], state: Any) -> tuple[Any, tk.Fragment]:
        """The last state, and the sums.

        `f(state, step, tile)` gives the next state, the new tile, and any factor for earlier sums.
        It runs while the tensor cores finish the step before, and then serve another warpgroup.
        """
        first, second, turns = self.first, self.second, self.turns
        (a_pipe, b_pipe, c_pipe), dtype = self.pipes, self.maps[0].tile.dtype
        held = a_pipe.wait()
        a = held.tiles[0]
        if const_expr(self.tiling.a_in_registers):
            a = tk.Fragment.load(a, like=first.role)
            held.release()
        first.begin()
        _multiply(first, a, b_pipe.wait())
        state, tile, factor = f(state, 0, first.read())
        second.begin()
        if const_expr(self.tiling.loop == 0):
            middle = tile.to(dtype)
            for step in cutlass.range(1, steps, unroll=1):
                b = b_pipe.wait()
                turns.wait()
                first.begin()
                _multiply(first, a, b)
                _multiply(second, middle, c_pipe.wait())
                turns.pass_on()
                state, tile, factor = f(state, step, first.read())
                second.wait()
                middle = tile.to(dtype)
                if const_expr(factor is not None):
                    second.write(second.read() * factor)
            if const_expr(not self.tiling.a_in_registers):
                held.release()
            _multiply(second, middle, c_pipe.wait())
        else:
            middle, c = tile.to(dtype), c_pipe.wait()
            for step in cutlass.range(1, steps, unroll=1):
                b = b_pipe.wait()
                turns.wait()
                first.begin()
                _multiply(first, a, b)
                _multiply(second, middle, c)
                turns.pass_on()
                state, tile, factor = f(state, step, first.read())
                c = c_pipe.wait()
                second.wait()
                middle = tile.to(dtype)
                if const_expr(factor is not None):
                    second.write(second.read() * factor)
            if const_expr(not self.tiling.a_in_registers):
                held.release()
            _multiply(second, middle, c)
        return state, second.read()

    def store(self, index: tuple[Any, ...], result: tk.Fragment) -> None:
        if self.outbox:
            self.outbox.store(index, result)
        else:
            result.store(self.maps[3], index)


def _multiply(sums: mma.Accumulator, left: Any, right: Any) -> None:
    sums.mma(left, *right.tiles, release=right)
