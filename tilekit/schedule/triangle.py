"""An even deal of tiles whose work grows with their row, as under a causal mask."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, select_
from cutlass.cute import arch

from tilekit.schedule.order import TileOrder, ceil_div, quotient_and_rest

_ROWS_PER_LAP = 16


@dataclass(frozen=True, init=False)
class TriangleOrder(TileOrder):
    """A `TileOrder` of one column and no cluster, in which later rows take longer.

    The batch goes in groups of matrices, few enough to stay in L2. A group's tiles are dealt from
    the last row up, to the blocks back and forth, so each block's share is nearly the same.
    """

    group: Uint32
    groups: Uint32
    last_group: Uint32
    """The size of the last one, which takes in the matrices that are left over."""

    def __init__(self, rows: Any, *, batch: tuple[Any, ...] = (), blocks: Any = None) -> None:
        super().__init__(rows, 1, batch=batch, blocks=blocks)

    def _deal(self, turns: Int32, resident: Int32) -> None:
        rows = cutlass.max(self.cluster_rows, Uint32(1))
        matrices = cutlass.max(Uint32(math.prod(self.batch)), Uint32(1))
        # A group fills nearly a whole number of laps, there and back.
        tiles = Uint32(2 * resident * ceil_div(rows, _ROWS_PER_LAP))
        group = cutlass.min(cutlass.max(tiles // rows, Uint32(1)), matrices)
        groups, rest = quotient_and_rest(matrices, group)
        vars(self).update(group=group, groups=groups, last_group=group + rest)
        vars(self).update(clusters=cutlass.min(cutlass.max(turns, 1), resident))

    def _seat(self, round: Uint32) -> Uint32:
        """Which of a round's tiles this block takes."""
        block = arch.block_idx()[0]
        return Uint32(select_(round & 1 == 0, block, self.clusters - 1 - block))

    def _turns_in(self, group: Uint32) -> Uint32:
        rounds, rest = quotient_and_rest(group * self.cluster_rows, self.clusters)
        return rounds + Uint32(self._seat(rounds) < rest)

    def _first_turn(self) -> Int32:
        return Int32(0)

    def _step(self) -> Int32:
        return Int32(1)

    def _end_of_turns(self) -> Int32:
        turns = (self.groups - 1) * self._turns_in(self.group) + self._turns_in(self.last_group)
        return Int32(select_(math.prod(self.batch) == 0, Uint32(0), turns))

    def __getitem__(self, turn: Any) -> tuple[Int32, ...]:
        each = self._turns_in(self.group)
        group = cutlass.min(Uint32(turn) // each, self.groups - 1)
        round = Uint32(turn) - group * each
        size = select_(group == self.groups - 1, self.last_group, self.group)
        row, matrix = quotient_and_rest(round * Uint32(self.clusters) + self._seat(round), size)
        batch = self._batch_index(group * self.group + matrix)
        return tuple(map(Int32, (*batch, self.cluster_rows - 1 - row, 0)))
