"""The order in which a persistent kernel's blocks visit the tiles of its output."""

from dataclasses import dataclass
from typing import Any, NoReturn

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute
from cutlass.cute import arch

from tilekit import cluster, target, trace
from tilekit.errors import refusal, require, require_before_launch, require_constant, require_range


@dataclass(frozen=True, init=False)
class TileOrder:
    """Deals `rows` x `columns` tiles out to the blocks of a persistent kernel.

    The blocks of a cluster take neighbouring rows of one column, so they can share that column's
    operand. If `rows` does not divide evenly, some get a row past the end, where TMA reads zeros
    and writes nothing. Tiles are visited in bands `band` rows high, back and forth, so that those
    in flight together share their operands in L2.

    Make it in the launcher, and launch with `grid=order.grid` and the same `cluster`. There are at
    most `blocks` blocks: by default, one for each SM.
    """

    cluster_rows: Uint32
    columns: Uint32
    clusters: Int32
    cluster: Constexpr[int]
    band: Constexpr[int]

    def __init__(
        self, rows: Any, columns: Any, *, cluster: int = 1, band: int = 16, blocks: Any = None
    ) -> None:
        trace.require_launcher("TileOrder")
        require_constant("TileOrder", "cluster", cluster, 1, 16)
        require_constant("TileOrder", "band", band, 1, 1024)
        require_range("TileOrder", "blocks", blocks, cluster, 2**20)
        cluster_rows = cute.ceil_div(rows, cluster)
        turns = Int64(cluster_rows) * Int64(columns)
        require_before_launch(turns < 2**30, "TileOrder: {} tiles are more than 2^30.", turns)
        resident = Int32(target.multiprocessors() if blocks is None else blocks) // cluster
        # Blocks that would not save a round only draw power, which lowers the others' clock.
        work = cutlass.max(Int32(turns), 1)
        rounds = (work - 1) // cutlass.max(resident, 1) + 1
        vars(self).update(
            cluster_rows=Uint32(cluster_rows),
            columns=Uint32(columns),
            clusters=Int32((work - 1) // rounds + 1),
            cluster=cluster,
            band=max(band // cluster, 1),
        )

    @property
    def grid(self) -> tuple[Any, int, int]:
        return self.clusters * self.cluster, 1, 1

    def mine(self) -> Any:
        """The turns that this block takes: `for turn in order.mine(): m, n = order[turn]`."""
        shape = trace.cluster_shape("TileOrder")
        require(
            shape == (self.cluster, 1, 1),
            f"TileOrder: it was made for clusters of {self.cluster}, but the launch has {shape}.",
        )
        first, step = arch.block_idx()[0] // self.cluster, arch.grid_dim()[0] // self.cluster
        # A generator here would lose the updates that the loop's body makes to scalars.
        return cutlass.range(first, Int32(self.cluster_rows * self.columns), step, unroll=1)

    def __iter__(self) -> NoReturn:
        raise refusal("Loop over a TileOrder as `for turn in order.mine(): m, n = order[turn]`.")

    def __getitem__(self, turn: Any) -> tuple[Int32, Int32]:
        """The row and the column of this block's tile in that turn."""
        band, within = _divmod(Uint32(turn), self.columns * self.band)
        top = band * self.band
        column, row = _divmod(
            within, Uint32(cutlass.min(self.cluster_rows - top, Uint32(self.band)))
        )
        column = Uint32(cutlass.select_(band & 1 == 0, column, self.columns - 1 - column))
        return Int32(top + row) * self.cluster + cluster.rank(), Int32(column)


def _divmod(dividend: Any, divisor: Any) -> tuple[Uint32, Uint32]:
    quotient = Uint32(dividend) // Uint32(divisor)
    return quotient, Uint32(dividend) - quotient * Uint32(divisor)
