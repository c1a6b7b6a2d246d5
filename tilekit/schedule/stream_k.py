"""Stream-K: the tiles of a last, partial round are cut along K, so that every block has work."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute, select_

from tilekit import _dsl, cluster, ldst, numeric, trace, warp
from tilekit.errors import require, require_before_launch
from tilekit.fragment.fragment import Fragment
from tilekit.schedule.order import Steps, TileOrder, ceil_div
from tilekit.sync.polling import wait_until
from tilekit.target import MAX_WARPS, WARP

_VECTOR = 4
_FLAG_WORDS = 32  # A flag has a cache line to itself.

_READY = 0x7FA7_91C3_FFB5_2E69
"""What a flag holds from when its sums are written until they are read. The workspace needs no
clearing, since nothing else leaves these 64 bits there: as floats they are two signalling NaNs."""


@dataclass(frozen=True, init=False)
class StreamK(TileOrder):
    """A `TileOrder` whose blocks share the steps of the tiles that would not fill a round.

    With fewer tiles than blocks that is split-K. Pass each turn's sums through `combine`. They are
    added in a fixed order, so the results repeat bit for bit.

    Args:
        workspace: An aligned vector of `workspace_size` 32-bit elements, holding anything. Launches
            that may run at the same time each need their own.
        shape: That of the fragments to combine.
        min_steps: The fewest steps worth giving a cluster.
    """

    workspace: cute.Tensor
    whole: Int32
    """The tiles that are not shared."""
    shared_steps: Int32
    share: Int32
    """The cluster in place p takes this many of the shared tiles' steps, from p * `share` on."""
    pitch: Int32
    """From a shared tile's first step to the next's: `depth`, or whole shares if there is room."""
    apart: Int32
    """The places between two tiles' shares of the same part, which neighbouring clusters take."""
    shape: Constexpr[tuple[int, int]]

    def __init__(
        self,
        rows: Any,
        columns: Any,
        depth: Any,
        workspace: cute.Tensor,
        shape: tuple[int, int],
        *,
        min_steps: Any = 1,
        batch: tuple[Any, ...] = (),
        cluster: int | tuple[int, ...] = 1,
        band: int = 16,
        blocks: Any = None,
    ) -> None:
        vars(self).update(workspace=workspace, shape=shape, share=Int32(min_steps))
        super().__init__(
            rows, columns, depth, batch=batch, cluster=cluster, band=band, blocks=blocks
        )
        require(
            cute.rank(workspace) == 1
            and workspace.element_type.width == 32
            and workspace.iterator.alignment >= 16,
            "StreamK: the workspace must be a vector of 32-bit elements, aligned to 16 bytes.",
        )
        needed = self.workspace_size(shape, Int64(self.clusters * math.prod(self.cluster)))
        message = "StreamK: the workspace has {} elements, but needs {}."
        require_before_launch(cute.size(workspace) >= needed, message, cute.size(workspace), needed)

    @staticmethod
    def workspace_size(shape: tuple[int, int], blocks: Any) -> Any:
        """The 32-bit elements that `blocks` blocks need to combine fragments of `shape`."""
        return blocks * (math.prod(shape) + MAX_WARPS * _FLAG_WORDS)

    def _deal(self, turns: Int32, resident: Int32) -> None:
        whole = turns // resident * resident
        steps = Int64(resident) * Int64(self.depth)
        require_before_launch(steps < 2**30, "StreamK: a round's {} steps are over 2^30.", steps)
        steps = (turns - whole) * self.depth
        # A warp's lanes each watch one of the other clusters of a tile.
        fewest = cutlass.max(ceil_div(steps, resident), ceil_div(self.depth, WARP - 1))
        share = cutlass.min(cutlass.max(self.share, fewest), self.depth)
        parts = ceil_div(self.depth, share)
        even = (turns > 0) & (Int64(turns) * parts <= resident)
        pitch = Int32(select_(even, parts * share, self.depth))
        steps = (turns - whole) * pitch
        clusters = select_(whole > 0, resident, cutlass.max(ceil_div(steps, share), 1))
        vars(self).update(whole=whole, shared_steps=steps, share=share, clusters=Int32(clusters))
        vars(self).update(pitch=pitch, apart=parts)
        self._divide_by(pitch=pitch, abreast=select_(even, turns, Int32(1)))

    def _place(self) -> Int32:
        """This cluster's among the shares. Neighbours that read the same tiles spare L2."""
        part, tile = self._divmod(self._first_turn(), "abreast")
        return Int32(tile * self.apart + part)

    def _my_share(self) -> tuple[Int32, Int32, Int32]:
        """This cluster's first shared step, the end of them, and the last tile that they are in."""
        start = self._place() * self.share
        stop = cutlass.min(start + self.share, self.shared_steps)
        return start, stop, Int32(self._divmod(cutlass.max(stop - 1, 0), "pitch")[0])

    def _end_of_turns(self) -> Int32:
        start, stop, last = self._my_share()
        tiles = select_(start < stop, 1 + Int32(start < last * self.pitch), Int32(0))
        return self.whole + Int32(tiles) * self._step()

    def _work(self, turn: Int32) -> tuple[Int32, Int32, Int32]:
        """The tile of a turn, and the cluster's steps in it.

        The later of two shared tiles goes first, and the last cluster of a tile adds up. So blocks
        wait only for those that started before them, and those have waited for nobody.
        """
        start, stop, last = self._my_share()
        tile = last - Int32(turn >= self.whole + self.clusters)
        start, stop = (step - tile * self.pitch for step in (start, stop))
        shared = self.whole + tile, cutlass.max(start, 0), cutlass.min(stop, self.depth)
        both = zip((turn, Int32(0), self.depth), shared, strict=True)
        tile, start, stop = (Int32(select_(turn < self.whole, *pair)) for pair in both)
        return tile, start, stop

    def __getitem__(self, turn: Any) -> tuple[Int32, ...]:
        return super().__getitem__(self._work(turn)[0])

    def steps(self, turn: Any) -> Steps:
        """L2 keeps up only if blocks read the same steps at the same time.

        So a share that lies within one tile starts from a multiple of its length, and wraps round.
        The parts of a share that spans two tiles are in step as they are.
        """
        _, start, stop = self._work(turn)
        first, count = self._part_of(start, stop - start)
        ahead = ceil_div(first, cutlass.max(count, 1)) * count
        start = select_(stop - start == self.share, ahead, first)
        usual, whole = super().steps(turn), turn < self.whole
        start, stride = select_(whole, usual.start, start), select_(whole, usual.stride, Int32(1))
        return Steps(first, count, Int32(start), Int32(stride))

    def combine(self, turn: Any, fragment: Fragment) -> tuple[Fragment, Boolean]:
        """The tile's total, and whether this block has it and is to store it. The role calls."""
        trace.require_kernel("StreamK.combine")
        fragment.role.require_caller("StreamK.combine")
        require(
            fragment.shape == self.shape and fragment.dtype.width == 32,
            f"StreamK.combine: expected 32-bit sums of shape {self.shape}, not {fragment.shape} "
            f"of {fragment.dtype.__name__}.",
        )
        tile, start, stop = self._work(turn)
        total = cute.make_rmem_tensor(fragment.values.shape, fragment.dtype)
        total.store(fragment.values)
        with _dsl.when(stop < self.depth):
            self._publish(fragment)
        with _dsl.when((stop == self.depth) & (start > 0)):
            first = Uint32((tile - self.whole) * self.pitch) // Uint32(self.share)
            self._gather(fragment, total, Int32(first))
        return replace(fragment, values=total.load()), stop == self.depth

    def _flag(self, fragment: Fragment, place: Int32) -> cute.Pointer:
        """That of this warp's counterpart in the cluster of that place. Its sums follow it."""
        block = place * cluster.size() + cluster.rank()
        words = _FLAG_WORDS + WARP * cute.size(fragment.values.shape)
        return (
            self.workspace.iterator + (block * fragment.role.warps + fragment.role.warp()) * words
        )

    def _vectors(self, fragment: Fragment, place: Int32) -> list[cute.Pointer]:
        first = self._flag(fragment, place) + (_FLAG_WORDS + _VECTOR * warp.lane())
        return [first + WARP * i for i in range(0, cute.size(fragment.values.shape), _VECTOR)]

    def _publish(self, fragment: Fragment) -> None:
        for i, pointer in enumerate(self._vectors(fragment, self._place())):
            ldst.stg128(pointer, numeric.part(fragment.values, i * _VECTOR, _VECTOR), cache="cg")
        warp.sync()
        flag = self._flag(fragment, self._place())
        ldst.stg64(flag, Int64(_READY), warp.lane() == 0, order="release")

    def _gather(self, fragment: Fragment, total: cute.Tensor, first: Int32) -> None:
        watched = first + warp.lane()
        flag, watching = self._flag(fragment, watched), watched < self._place()

        def all_ready() -> Boolean:
            seen = ldst.ldg64(flag, watching, dtype=Int64, order="acquire")
            return warp.ballot(watching & (seen != _READY)) == 0

        wait_until(all_ready, "the partial sums of other blocks")
        warp.sync()
        ldst.stg64(flag, Int64(0), watching)
        unroll = cutlass.LoopUnroll(count=max(32 // cute.size(total), 1))
        for other in cutlass.for_generate(first, self._place(), unroll=unroll):
            for i, pointer in enumerate(self._vectors(fragment, other)):
                part = cute.local_tile(total, (_VECTOR,), (i,))
                part.store(part.load() + ldst.ldg128(pointer, dtype=fragment.dtype, cache="cg"))
            cutlass.yield_out()
