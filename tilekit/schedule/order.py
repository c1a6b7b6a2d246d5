"""The order in which a persistent kernel's blocks visit the tiles of its output."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute
from cutlass.cute import arch

from tilekit import cluster, ptx, target, trace
from tilekit.errors import refusal, require, require_before_launch, require_constant, require_range

_PATCH = 4


@dataclass(frozen=True)
class Steps:
    """`count` steps from `first` on, in the order to take them: `steps[i]` is the i-th."""

    first: Int32
    count: Int32
    start: Int32
    stride: Int32

    def __getitem__(self, i: Any) -> Int32:
        step = self.start + i * self.stride
        return Int32(cutlass.select_(step < self.first + self.count, step, step - self.count))

    def __iter__(self) -> NoReturn:
        raise refusal("Loop over Steps as `for i in range(steps.count): k = steps[i]`.")


@dataclass(frozen=True, init=False)
class TileOrder:
    """Deals `rows` x `columns` tiles out to the blocks of a persistent kernel.

    Tiles are visited in bands `band` rows high, back and forth, so that those in flight together
    share their operands in L2. Without clusters a band goes four columns at a time, row by row. On
    an idle Hopper 16 blocks in a row land in one GPC, where their requests for one tile merge, and
    so they need only 8 tiles a step. Make it in the launcher, and launch with `grid=order.grid` and
    the same `cluster`.

    Args:
        depth: The steps along K that a tile takes, for `steps`.
        batch: The sizes of axes before the matrix's. Each adds an entry to a tile's index.
        cluster: Blocks along x take neighbouring rows, and those along y neighbouring columns, so
            that they can share operands. If the tiles do not divide evenly, some blocks get one
            past the end, where TMA reads zeros and writes nothing. Blocks along z take the same
            tile and a part of its steps each: see `ClusterSum`.
        blocks: The most blocks to launch: by default, one for each SM.
    """

    cluster_rows: Uint32
    cluster_columns: Uint32
    clusters: Int32
    depth: Int32
    batch: tuple[Uint32, ...]
    divisors: dict[str, cute.FastDivmodDivisor]
    """A plain division would delay a block's first load by about 0.1 µs."""
    cluster: Constexpr[tuple[int, int, int]]
    band: Constexpr[int]

    def __init__(
        self,
        rows: Any,
        columns: Any,
        depth: Any = 1,
        *,
        batch: tuple[Any, ...] = (),
        cluster: int | tuple[int, ...] = 1,
        band: int = 16,
        blocks: Any = None,
    ) -> None:
        call, shape = type(self).__name__, (*cute.wrap(cluster), 1, 1)[:3]
        trace.require_launcher(call)
        require_constant(call, "cluster", math.prod(shape), 1, 16)
        require_constant(call, "band", band, 1, 1024)
        require_range(call, "blocks", blocks, math.prod(shape), 2**20)
        rows, columns = cute.ceil_div(rows, shape[0]), cute.ceil_div(columns, shape[1])
        turns = math.prod(map(Int64, (*batch, rows, columns)))
        require_before_launch(turns < 2**30, f"{call}: {{}} tiles are more than 2^30.", turns)
        message = f"{call}: a tile has {{}} steps, but must have from 1 to 2^27."
        require_before_launch((depth > 0) & (depth < 2**27), message, depth)
        vars(self).update(
            cluster_rows=Uint32(rows),
            cluster_columns=Uint32(columns),
            depth=Int32(depth),
            batch=tuple(map(Uint32, batch)),
            cluster=shape,
            band=max(band // shape[0], 1),
            divisors={},
        )
        blocks = Int32(target.multiprocessors() if blocks is None else blocks)
        self._deal(Int32(turns), cutlass.max(blocks // math.prod(shape), 1))
        self._divide_by(
            round=self.clusters,
            matrix=rows * columns,
            band=columns * cutlass.min(rows, self.band),
            last_band=quotient_and_rest(rows, self.band)[1],
            last_patch=quotient_and_rest(columns, self._patch)[1],
        )

    @property
    def _patch(self) -> int:
        """The columns of a band that are visited together."""
        return _PATCH if math.prod(self.cluster) == 1 else 1

    def _divide_by(self, **divisors: Any) -> None:
        for name, divisor in divisors.items():
            self.divisors[name] = cute.FastDivmodDivisor(cutlass.max(Int32(divisor), 1))

    def _divmod(self, dividend: Any, name: str) -> tuple[Uint32, Uint32]:
        quotient, rest = divmod(Int32(dividend), self.divisors[name])
        return Uint32(quotient), Uint32(rest)

    def _divmod_part(self, dividend: Any, left: Any, size: int, last: str) -> list[Uint32]:
        """Divide by `size`, or by the divisor named `last` if less than that is `left`."""
        both = zip(self._divmod(dividend, last), quotient_and_rest(dividend, size), strict=True)
        return [Uint32(cutlass.select_(left < size, *pair)) for pair in both]

    def _deal(self, turns: Int32, resident: Int32) -> None:
        # Blocks that would not save a round only draw power, which lowers the others' clock.
        work = cutlass.max(turns, 1)
        vars(self).update(clusters=ceil_div(work, ceil_div(work, resident)))

    @property
    def grid(self) -> tuple[Any, int, int]:
        return self.clusters * self.cluster[0], *self.cluster[1:]

    def mine(self) -> Any:
        """The turns that this block takes: `for turn in order.mine(): m, n = order[turn]`."""
        self._require_cluster()
        # A generator here would lose the updates that the loop's body makes to scalars.
        return cutlass.range(self._first_turn(), self._end_of_turns(), self._step(), unroll=1)

    def is_last(self, turn: Any) -> Boolean:
        """Whether this block takes no turn after that one."""
        return turn + self._step() >= self._end_of_turns()

    def _step(self) -> Int32:
        return arch.grid_dim()[0] // self.cluster[0]

    def _require_cluster(self) -> None:
        shape = trace.cluster_shape("TileOrder")
        require(
            shape == self.cluster,
            f"TileOrder: it was made for clusters of {self.cluster}, but the launch has {shape}.",
        )

    def _first_turn(self) -> Int32:
        return arch.block_idx()[0] // self.cluster[0]

    def _end_of_turns(self) -> Int32:
        return Int32(math.prod(self.batch, start=self.cluster_rows * self.cluster_columns))

    def __iter__(self) -> NoReturn:
        raise refusal("Loop over a TileOrder as `for turn in order.mine(): m, n = order[turn]`.")

    def __getitem__(self, turn: Any) -> tuple[Int32, ...]:
        """The index of this block's tile in that turn: any batch axes, its row and its column."""
        rows, columns, (x, y, _) = self.cluster_rows, self.cluster_columns, self.cluster
        matrix, turn = self._divmod(turn, "matrix") if self.batch else (0, turn)
        band, within = self._divmod(turn, "band")
        top = band * self.band
        height = cutlass.min(rows - top, Uint32(self.band))
        column, row = self._divmod_part(within, height, self.band, "last_band")
        if self._patch > 1:
            left = column & ~(self._patch - 1)
            row, right = self._divmod_part(
                within - left * height, columns - left, self._patch, "last_patch"
            )
            column = left + right
        column = cutlass.select_(band & 1 == 0, column, columns - 1 - column)
        down, across, _ = cluster.index()
        index = *self._batch_index(matrix), (top + row) * x + down, column * y + across
        # Left to itself, the compiler divides where the index is used, and not while MMAs run.
        return tuple(ptx.emit("mov.b32", Int32, Int32(at)) for at in index)

    def _batch_index(self, matrix: Uint32) -> list[Uint32]:
        index = [matrix] if self.batch else []
        for size in reversed(self.batch[1:]):
            index[:1] = quotient_and_rest(index[0], size)
        return index

    def steps(self, turn: Any) -> Steps:
        """This block's steps along K in that turn.

        Every other round runs backwards, so it starts with what the last one left in L2.
        """
        first, count = self._part_of(Int32(0), self.depth)
        back = Int32(self._divmod(turn, "round")[0]) & 1
        return Steps(first, count, first + back * (count - 1), 1 - 2 * back)

    def _part_of(self, start: Int32, count: Int32) -> tuple[Int32, Int32]:
        """This block's part of its cluster's steps."""
        parts, z = self.cluster[2], cluster.depth_rank()
        if parts == 1:  # Knowing that there is a step, the compiler drops the case of no MMA.
            return start, cutlass.max(count, 1)
        first, end = (Int32(Uint32(count * i) // Uint32(parts)) for i in (z, z + 1))
        return start + first, end - first


def ceil_div(dividend: Any, divisor: Any) -> Int32:
    """For numbers that are not negative."""
    return Int32((Uint32(dividend) + Uint32(divisor) - 1) // Uint32(divisor))


def quotient_and_rest(dividend: Any, divisor: Any) -> tuple[Uint32, Uint32]:
    quotient = Uint32(dividend) // Uint32(divisor)
    return quotient, Uint32(dividend) - quotient * Uint32(divisor)
