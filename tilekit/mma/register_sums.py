"""An accumulator on Hopper: sums in the registers of the warpgroups that issue WGMMA."""

from dataclasses import dataclass, field
from itertools import count, product, takewhile
from typing import Any

from cutlass import Constexpr, Numeric, cute

from tilekit import _dsl, analysis, numeric, trace
from tilekit.errors import require
from tilekit.fragment.fragment import Fragment
from tilekit.mma import wgmma
from tilekit.mma.operands import k_steps
from tilekit.roles import Role
from tilekit.sync.pipeline import FullStage, Pipeline, finish_mmas, warps_with_mmas_in_flight
from tilekit.target import WARPGROUP


@dataclass
class _Group:
    """The MMAs of one call."""

    accumulator: int
    releases: bool
    scopes: list[Any] = field(default_factory=_dsl.scopes)
    awaited: bool = False
    """Whether a wait in the same scope covers them."""
    finished: bool = False
    """Whether one there or further out does. One further in may never run."""


def _groups() -> list[_Group]:
    return trace.once("groups of MMAs", list)


def _wait(pending: int, *slabs: cute.Tensor) -> None:
    wgmma.wait(pending, *slabs)
    here = _dsl.scopes()[0]
    within = [group for group in _groups() if here in group.scopes]
    for group in within[: len(within) - pending]:
        group.awaited, group.finished = group.awaited or group.scopes[0] == here, True
    if not all(group.finished for group in _groups()):
        warps_with_mmas_in_flight().update(analysis.callers().warps)


def _finish_within_loop() -> None:
    """See that the last MMA ends in this trip of the loop, since the next may rewrite its `a`."""
    group, end = _groups()[-1], _dsl.placeholder()
    ends: dict[Any, Any] = trace.once("MMAs from registers", dict)
    ends[group.scopes[0]] = end

    def wait_unless_awaited() -> None:
        if ends[group.scopes[0]] is end and not group.awaited:
            with _dsl.before(end):
                finish_mmas()

    trace.at_exit(wait_unless_awaited)


@dataclass(frozen=True, init=False)
class RegisterSums:
    """What `Accumulator` is on sm_90a."""

    slabs: tuple[cute.Tensor, ...]
    """The registers: one tensor for each 64 rows that this warpgroup holds."""
    started: cute.Tensor
    """Whether the registers hold the sums. If not, the sums are zero."""
    shape: Constexpr[tuple[int, int]]
    role: Constexpr[Role]
    number: Constexpr[int]
    """Which of the kernel's accumulators it is."""

    def __init__(self, shape: tuple[int, int], role: Role, dtype: type[Numeric]) -> None:
        (m, n), rows = shape, wgmma.M * role.warps // WARPGROUP
        require(
            m % rows == 0,
            f"mma.Accumulator: the shape is {shape}, but with {role.warps} warps M must be a "
            f"multiple of {rows}.",
        )
        slabs = tuple(cute.make_rmem_tensor(n // 2, dtype) for _ in range(m // rows))
        vars(self).update(slabs=slabs, started=trace.cell(0), shape=shape, role=role)
        vars(self).update(number=next(trace.once("accumulators", count)))

    @property
    def issuer(self) -> Role:
        return self.role

    def begin(self) -> Any:
        self.started[0] = 0  # The next MMA overwrites instead of adding.
        for slab in self.slabs:
            wgmma.forget(slab)
        return self.role.active()

    def end(self) -> Any:
        return self.role.active()

    def mma(self, a: Any, b: cute.Tensor, stages: tuple[FullStage, ...]) -> None:
        left, right = (
            a if isinstance(a, Fragment) else wgmma.Descriptor(a).pinned(),
            wgmma.Descriptor(b),
        )
        ks = k_steps(self.shape, left.shape, right.shape, right.dtype)
        operands = [
            [self._a(left, slab, k, ks.step) for k in ks] for slab in range(len(self.slabs))
        ]
        self._multiply(operands, [right.at(0, k) for k in ks], stages)
        if isinstance(a, Fragment) and _dsl.loops():
            _finish_within_loop()

    def _multiply(
        self, a: list[list[Any]], b: list[wgmma.Descriptor], stages: tuple[FullStage, ...]
    ) -> None:
        """`a` has the operands of each slab, and both have one for each instruction along K."""
        started = self.started[0] != 0
        wgmma.fence()
        for i, right in enumerate(b):
            for slab, left in zip(self.slabs, a, strict=True):
                wgmma.issue(slab, left[i], right, accumulate=i > 0 or started)
        wgmma.commit()
        _groups().append(_Group(self.number, bool(stages)))
        self.started[0] = 1
        if stages:
            self._release_when_done(stages)

    def _a(self, a: wgmma.Descriptor | Fragment, slab: int, k: int, step: int) -> Any:
        if isinstance(a, wgmma.Descriptor):
            groups = self.role.warps // WARPGROUP
            group = self.role.warp() >> 2 if groups > 1 else 0
            return a.at(wgmma.M * (slab * groups + group), k)
        require(
            a.role == self.role and a.dtype.width == 16,
            f"Accumulator.mma: a fragment as `a` must be 16-bit and held by {self.role}.",
        )
        return a.piece(slab, k, step)

    def _release_when_done(self, stages: tuple[FullStage, ...]) -> None:
        """Keep this MMA in flight, and release what the one before it was reading."""
        pipelines = {id(stage.pipeline): stage.pipeline for stage in stages}
        require(
            len(pipelines) == len(stages),
            "Accumulator.mma: `release` takes at most one stage of each pipeline.",
        )
        self._holding().update(pipelines)
        _wait(1)
        self._release_held()
        for stage in stages:
            stage.hold()
        if any(self._would_stall(pipeline) for pipeline in pipelines.values()):
            _wait(0, *self.slabs)
            self._release_held()

    def _would_stall(self, pipeline: Pipeline) -> bool:
        """Whether holding a stage could stop a producer that is only a part of this role."""
        shared = set(pipeline.producer.warp_range) & set(self.role.warp_range)
        return bool(shared) and pipeline.producer not in pipeline.consumers

    def _holding(self) -> dict[int, Pipeline]:
        return trace.once(("held stages", self.role), dict)

    def _release_held(self) -> None:
        for pipeline in self._holding().values():
            pipeline.release_held()

    def wait(self) -> None:
        """MMAs of other accumulators that were surely issued after these ones go on running."""
        here = _dsl.scopes()[0]

        def is_later(group: _Group) -> bool:
            return group.accumulator != self.number and group.scopes[0] == here

        later = list(takewhile(is_later, reversed(_groups())))[:7]
        _wait(len(later), *self.slabs)
        if not any(group.releases for group in later):
            self._release_held()

    def read(self) -> Fragment:
        self.wait()
        with _dsl.when(self.started[0] == 0):
            for slab in self.slabs:
                slab.fill(0)
                wgmma.pin(slab)  # Or the branch becomes a select of every sum, in every tile.
        values = [value for slab in self.slabs for value in slab.load().to_elements()]
        return Fragment(numeric.vector(values), self.shape, self.role)

    def write(self, fragment: Fragment) -> None:
        self.wait()
        for band, slab in enumerate(self.slabs):
            slab.store(fragment.to(slab.element_type).piece(band, 0, self.shape[1]))
            wgmma.pin(slab)
        self.started[0] = 1


@dataclass(frozen=True, init=False)
class PromotedSums(RegisterSums):
    """The same with `promote`: the tensor cores never see the running sums.

    While one warpgroup adds, another has the tensor cores.
    """

    def __init__(self, shape: tuple[int, int], role: Role, dtype: type[Numeric]) -> None:
        super().__init__(shape, role, dtype)
        self._clear()

    @staticmethod
    def width(columns: int) -> int:
        """How many columns are summed apart at a time."""
        return 128 if columns == 256 else columns

    def begin(self) -> Any:
        self._clear()
        return self.role.active()

    def _clear(self) -> None:
        for slab in self.slabs:
            slab.fill(0)
        self.started[0] = 1

    def _multiply(
        self, a: list[list[Any]], b: list[wgmma.Descriptor], stages: tuple[FullStage, ...]
    ) -> None:
        width = self.width(self.shape[1])
        parts = [*product(range(0, len(b), 4), range(len(a)), range(0, self.shape[1], width))]
        for first, slab, column in parts:
            apart = cute.make_rmem_tensor(width // 2, self.slabs[0].element_type)
            wgmma.fence()
            for i in range(first, min(first + 4, len(b))):
                wgmma.issue(apart, a[slab][i], b[i].at(column, 0), accumulate=i > first)
            wgmma.commit()
            _groups().append(_Group(self.number, False))
            _wait(0, apart)
            for stage in stages if (first, slab, column) == parts[-1] else ():
                stage.pipeline.signal_free(stage.index, after_reads=False)
            sums = cute.local_tile(self.slabs[slab], (width // 2,), (column // width,))
            sums.store(sums.load() + apart.load())
            wgmma.pin(sums)
