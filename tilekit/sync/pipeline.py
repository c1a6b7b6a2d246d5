"""A ring of shared-memory stages between a producer and its consumers."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import cutlass
from cutlass import Constexpr, Int32, Uint32, cute

from tilekit import _dsl, analysis, cluster, ptx, target, trace, warp
from tilekit.errors import UsageError, name_of, require, require_constant, user_line
from tilekit.roles import Role, require_callers
from tilekit.sync import fence
from tilekit.sync.mbarrier import Mbarrier, allocate_at_entry, require_whole_block
from tilekit.target import WARPGROUP
from tilekit.tile import Tile, stage_of

_NOTHING_HELD = -1


def finish_mmas() -> None:
    ptx.emit("wgmma.wait_group.sync.aligned", 0)


def warps_with_mmas_in_flight() -> set[int]:
    """Those that have started an accumulator's MMAs, in the code so far, and not yet waited."""
    return trace.once("MMAs in flight", set)


class Source(Protocol):
    """What a pipeline needs to know of a `tma.Map`."""

    @property
    def tile(self) -> Tile: ...

    @property
    def sharers(self) -> int: ...

    @property
    def pair(self) -> bool: ...

    def prefetch(self) -> None: ...


@dataclass(frozen=True, init=False)
class Pipeline:
    """`stages` buffers for each operand, and the barriers that hand them back and forth.

    An operand is a `tma.Map` if TMA fills its buffer, or a `Tile` if the producer's threads do,
    with stores, cp.async or bulk copies. Arrival counts follow from the roles and the cluster,
    and bytes from the copies issued. Every consumer role reads every stage: of a role with copies,
    one copy does, and the others `skip` it. Both sides default to the whole block. The whole block
    makes the pipeline, before the roles part.

    With a multicast, a cluster's blocks meet before they exit, which costs about 0.4 µs. If every
    stage that is filled is also released, pass `drain=True`: the producer waits for that instead.
    """

    buffers: tuple[cute.Tensor, ...]
    full: Mbarrier
    empty: Mbarrier
    head: cute.Tensor
    tail: cute.Tensor
    held: cute.Tensor
    stages: Constexpr[int]
    producer: Constexpr[Role]
    consumers: Constexpr[tuple[Role, ...]]
    blocks: Constexpr[int]
    """How many blocks must release a stage: with a multicast, all in one plane of the cluster."""
    pair: Constexpr[bool]
    """Whether a pair of blocks fills each stage together, for the first block's consumer alone."""
    filled_by_threads: Constexpr[bool]
    released_by_threads: Constexpr[bool]

    def __init__(
        self,
        *operands: Source | Tile,
        stages: int,
        producer: Role | None = None,
        consumer: Role | tuple[Role, ...] | None = None,
        drain: bool = False,
    ) -> None:
        trace.require_kernel("Pipeline")
        require_constant("Pipeline", "stages", stages, 1, 64)
        maps = [operand for operand in operands if not isinstance(operand, Tile)]
        require(
            operands and all(hasattr(source, "tile") for source in maps),
            "Pipeline: pass a tma.Map or a Tile for each buffer of a stage.",
        )
        producer = Role.given("Pipeline", producer)
        require(producer.copies == 1, f"Pipeline: the producer, {producer}, cannot have copies.")
        listed = consumer if isinstance(consumer, tuple | list) else [consumer]
        consumers = tuple(Role.given("Pipeline", role) for role in listed)
        pair = any(source.pair for source in maps)
        blocks = cluster.plane() if pair or any(source.sharers > 1 for source in maps) else 1
        drain = drain and blocks > 1 and not pair
        tiles = [operand if isinstance(operand, Tile) else operand.tile for operand in operands]
        by_threads = len(maps) < len(operands)
        # Each warp commits, and each thread that may have used cp.async reports on its copies.
        fills = producer.warps + by_threads * producer.threads
        # A warp releases as one, except where racecheck would then miss its other lanes' reads.
        each_thread = by_threads and blocks == 1 and not target.UMMA
        frees = sum(role.threads if each_thread else role.warps for role in consumers)
        fills, frees = (2 * fills, frees) if pair else (fills, blocks * frees)
        require(not (pair and by_threads), "Pipeline: only TMA can fill the stages of a pair.")
        vars(self).update(stages=stages, producer=producer, consumers=consumers)
        vars(self).update(blocks=blocks, pair=pair, filled_by_threads=by_threads)
        vars(self).update(released_by_threads=each_thread)

        def set_up() -> None:
            with _dsl.when(warp.index() == producer.first_warp):
                for source in maps:
                    source.prefetch()
            vars(self).update(
                buffers=tuple(tile.allocate(stages) for tile in tiles),
                full=replace(allocate_at_entry(fills, stages), awaited=drain),
                empty=replace(allocate_at_entry(frees, stages), awaited=drain),
                # Waiting for parity 1 of a fresh barrier returns at once: every stage starts free.
                head=trace.cell(0, 1),
                tail=trace.cell(0, 0),
                held=trace.cell(_NOTHING_HELD),
            )

        require_whole_block()
        trace.finally_check(partial(self._check_protocol, self._uses(), user_line()))
        trace.at_entry(object(), set_up)  # From there, an MMA or the exit can always reach it.
        if drain:
            for role in consumers:  # Sums that are never read leave their last stage held.
                role.at_end(lambda: self._release_if_held(self.held[0]))
            self.await_releases_at_exit()

    def acquire(self) -> "FreeStage":
        """Wait until the next stage is free. Every warp of the producer calls."""
        self.producer.require_caller("Pipeline.acquire")
        self.note("acquire")
        index, parity = self._advance(self.head)
        if self.producer in self.consumers:
            self._release_if_held(index)
        shared = self.blocks > 1
        self.empty[index].wait(
            parity,
            scope="cluster" if shared else "cta",
            relaxed=shared,
            name=f"stage {{}} of {self._name()} to be released",
            number=index,
        )
        if shared:
            ptx.emit("fence.acquire.sync_restrict::shared::cluster.cluster")
        return FreeStage(self, index, self._tiles(index))

    def wait(self) -> "FullStage":
        """Wait until the next stage is full. Every warp of the consumers calls."""
        self.require_consumer("Pipeline.wait")
        self.note("wait")
        index, parity = self._advance(self.tail)
        self._release_if_held(index)
        self.full[index].wait(
            parity,
            scope="cluster" if self.pair else "cta",
            name=f"stage {{}} of {self._name()} to be filled",
            number=index,
        )
        if self.filled_by_threads and target.SM_90:
            fence.async_proxy()  # An MMA or a TMA store may read what the threads wrote.
        return FullStage(self, index, self._tiles(index))

    def skip(self, count: Any) -> None:
        """Pass over stages that another copy of the consumer reads. Every warp of this one calls.

        A wait tells only two phases apart, so the next must come after the other copy's last.
        `Turns` sees to that.
        """
        if analysis.unreachable():
            return
        self.require_consumer("Pipeline.skip")
        require(
            all(role.copies > 1 for role in self.consumers),
            "Pipeline.skip: only a role with `copies` may leave a stage to others.",
        )
        ahead = Uint32(self.tail[0] + count)
        laps = ahead // Uint32(self.stages)
        self.tail[0] = Int32(ahead - laps * self.stages)
        self.tail[1] ^= Int32(laps & 1)

    def _name(self) -> str:
        return trace.once(("name", id(self)), lambda: name_of(self, "a pipeline"))

    def _uses(self) -> dict[str, float]:
        """For each step of the protocol, how often the code so far may take it."""
        return trace.once(("uses", id(self)), lambda: defaultdict(float))

    def note(self, step: str) -> None:
        if not analysis.unreachable():
            self._uses()[step] += analysis.repetitions()

    def _check_protocol(self, uses: dict[str, float], line: str) -> None:
        if uses["wait"] and not uses["commit"]:
            problem = "is waited for, but nobody fills it. Call `tma.fill`, or `commit` each stage"
        elif uses["acquire"] > self.stages and not uses["release"]:
            problem = (
                f"may be filled more than its {self.stages} stages' worth, but nobody releases a "
                "stage. Call `stage.release()`, or pass `release=stage` to the MMA"
            )
        else:
            return
        raise UsageError(f"A pipeline {problem}.\n  at {line}")

    def require_consumer(self, call: str) -> None:
        require_callers(call, *self.consumers)

    def _release_if_held(self, index: Int32) -> None:
        """The caller is about to wait for a stage. If its own MMA holds that one, let it go."""
        if target.WGMMA and all(role.warps % WARPGROUP == 0 for role in self.consumers):
            with _dsl.when((self.held[0] != _NOTHING_HELD) & (self.held[0] == index)):
                finish_mmas()
                self.release_held()

    def await_releases_at_exit(self) -> None:
        """Keep the block until every stage is free: no barrier waits for `tcgen05.commit`."""

        def drain() -> None:
            for _ in range(self.stages):
                self.acquire()

        trace.once(("drained", id(self)), lambda: self.producer.at_end(drain))

    def release_held(self) -> None:
        """Release the stage that an MMA was reading, if there is one. The MMA has finished."""
        index = self.held[0]
        with _dsl.when(index != _NOTHING_HELD):
            self.signal_free(index, after_reads=False)
        self.held[0] = _NOTHING_HELD

    def signal_free(self, index: Int32, *, after_reads: bool) -> None:
        """Arrive for this warp, in every block whose copies land in the stage."""
        free = self.empty[index]
        if self.blocks == 1:
            free.arrive(self.released_by_threads or warp.elect("Stage.release"))
            return
        if after_reads:
            fence.release_shared()
        peer = cluster.depth_rank() * self.blocks + warp.lane()
        free.arrive(warp.lane() < self.blocks, peer=peer, relaxed=True)

    def _advance(self, cursor: cute.Tensor) -> tuple[Int32, Int32]:
        index, parity = cursor[0], cursor[1]
        last = index == self.stages - 1
        cursor[0] = Int32(cutlass.select_(last, Int32(0), index + 1))
        cursor[1] = parity ^ Int32(last)
        return index, parity

    def _tiles(self, index: Int32) -> tuple[Any, ...]:
        return tuple(stage_of(buffer, index) for buffer in self.buffers)


@dataclass(frozen=True)
class FreeStage:
    """The producer's turn at a stage: fill `tiles`, then `commit`."""

    pipeline: Constexpr[Pipeline]
    index: Int32
    tiles: tuple[cute.Tensor, ...]

    @property
    def barrier(self) -> Mbarrier:
        """The barrier that copies into this stage report to."""
        full = replace(self.pipeline.full[self.index], private=self.pipeline.blocks == 1)
        return full.of_pair() if self.pipeline.pair else full

    def commit(self) -> None:
        """Hand the stage over, as soon as the copies issued for it land. Every warp calls."""
        self.pipeline.producer.require_caller("Stage.commit")
        self.pipeline.note("commit")
        if self.pipeline.filled_by_threads:
            warp.require_whole("Stage.commit")
            self.barrier.arrive_after_copies()
        warp.sync()
        pair = self.pipeline.pair
        self.barrier.arrive(warp.elect("Stage.commit"), peer=0 if pair else None, relaxed=pair)


@dataclass(frozen=True)
class FullStage:
    """A consumer's turn at a stage: read `tiles`, then `release`, or let an MMA release it."""

    pipeline: Constexpr[Pipeline]
    index: Int32
    tiles: tuple[cute.Tensor, ...]

    def release(self) -> None:
        """Give the stage back once this warp's reads of it are done. Every warp calls."""
        self.note_release("Stage.release")
        warp.require_whole("Stage.release")
        if analysis.callers().warps & warps_with_mmas_in_flight():
            require(
                target.WGMMA,
                "Stage.release: an MMA may still be reading the stage. Pass it as `release=stage`.",
            )
            finish_mmas()
        if target.SM_90:
            fence.async_proxy()  # Or a refill by TMA could overtake a load still under way.
        warp.sync()
        self.pipeline.signal_free(self.index, after_reads=True)

    def note_release(self, call: str) -> None:
        """Check a release, whoever makes it."""
        self.pipeline.require_consumer(call)
        self.pipeline.note("release")
        here = set(_dsl.branches())
        earlier: list[set[Any]] = trace.once(("released", _dsl.identity(self.index)), list)
        require(
            not any(there <= here or here <= there for there in earlier),
            f"{call}: this stage has already been released. A second time would let the producer "
            "overwrite a later one while it is read.",
        )
        earlier.append(here)

    def hold(self) -> None:
        """Leave the release to `Pipeline.release_held`. An MMA that reads the stage calls."""
        self.pipeline.held[0] = self.index
