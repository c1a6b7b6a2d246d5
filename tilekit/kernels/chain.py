"""Two products in a row, `f(a @ b.T) @ c.T`, whose middle stays in registers. For Hopper."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

import tilekit as tk
from tilekit import mma, target, tma
from tilekit.kernels.tiling import ChainConfig

Steps = tuple[Int32, Int32]
"""The first, and the one after the last. There is at least one."""


@dataclass(frozen=True)
class Chain:
    """The main loop. The role `load` calls `fill`, and `math` the rest."""

    maps: tuple[Any, ...]
    pipes: tuple[tk.Pipeline, ...]
    first: mma.Accumulator
    second: mma.Accumulator
    turns: tk.Turns
    outbox: tma.Outbox | None

    @staticmethod
    def start(maps: tuple[Any, ...], config: ChainConfig) -> "Chain":
        """The whole block calls, before the roles part."""
        target.WGMMA.require("Attention or an MLP")
        load, math, outbox = config.team.load, config.team.math, None
        pipes = tuple(
            tk.Pipeline(map, stages=stages, producer=load, consumer=math)
            for map, stages in zip(maps[:3], config.stages, strict=True)
        )
        first, second = (mma.Accumulator((config.m, n), math) for n in (config.n, config.width))
        turns = tk.Turns(math.warpgroups)
        if isinstance(maps[3], tma.Map):
            outbox = tma.Outbox(maps[3], math, per_warp=True)
        tk.wait_for_previous_kernel()
        tk.let_next_kernel_start()
        return Chain(maps, pipes, first, second, turns, outbox)

    @cute.jit
    def fill(self, index: tuple[Any, ...], batch: tuple[Any, ...], steps: Steps) -> None:
        """Load tile `index` of `a`, and those tiles of matrix `batch` of `b` and of `c`."""
        (a, b, c, _), (a_pipe, b_pipe, c_pipe) = self.maps, self.pipes
        first, end = steps
        if const_expr(a_pipe.stages == 1):
            tma.prefetch(a[index])
        tma.fill(b_pipe, b[(*batch, first, 0)])
        tma.fill(a_pipe, a[index])
        for step in cutlass.range(first + 1, end, unroll=1):
            tma.fill(b_pipe, b[(*batch, step, 0)])
            tma.fill(c_pipe, c[(*batch, 0, step - 1)])
        tma.fill(c_pipe, c[(*batch, 0, end - 1)])

    @cute.jit
    def multiply(self, steps: Steps, f: Constexpr[Any], state: Any) -> tuple[Any, tk.Fragment]:
        """The last state, and the sums.

        `f(state, step, tile)` gives the next state, the new tile, and any factor for earlier sums.
        It runs while the tensor cores finish the step before, and then serve another warpgroup.
        """
        first, second, turns = self.first, self.second, self.turns
        (a_pipe, b_pipe, c_pipe), dtype = self.pipes, self.maps[0].tile.dtype
        a, b = a_pipe.wait(), b_pipe.wait()
        first.begin()
        first.mma(*a.tiles, *b.tiles)
        first.wait(release=b)
        state, tile, _ = f(state, steps[0], first.read())
        middle = tile.to(dtype)
        second.begin()
        for step in cutlass.range(steps[0] + 1, steps[1], unroll=1):
            b = b_pipe.wait()
            turns.wait()
            first.begin()
            first.mma(*a.tiles, *b.tiles)
            c = c_pipe.wait()
            second.mma(middle, *c.tiles)
            turns.pass_on()
            first.wait(release=b)
            state, tile, factor = f(state, step, first.read())
            second.wait(release=c)
            middle = tile.to(dtype)
            if const_expr(factor is not None):
                # Most factors are 1, but only for wide sums is that worth finding out.
                if second.shape[1] <= 128 or (factor < 1.0).any():
                    second.write(second.read() * factor)
        a.release()
        c = c_pipe.wait()
        second.mma(middle, *c.tiles)
        second.wait(release=c)
        return state, second.read()

    def store(self, index: tuple[Any, ...], result: tk.Fragment) -> None:
        if self.outbox:
            self.outbox.store(index, result)
        else:
            result.store(self.maps[3], index)
