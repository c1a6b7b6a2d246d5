"""A tile of sums on the tensor cores, which is never seen while an MMA is writing it."""

from dataclasses import dataclass

from cutlass import Constexpr, Float32, Numeric, cute

from tilekit import _dsl, numeric, target, trace
from tilekit.errors import require
from tilekit.fragment.fragment import Fragment
from tilekit.mma import wgmma
from tilekit.mma.descriptor import Descriptor
from tilekit.mma.operands import K_BYTES
from tilekit.roles import Role
from tilekit.sync.pipeline import FullStage, Pipeline
from tilekit.target import WARPGROUP


@dataclass(frozen=True, init=False)
class Accumulator:
    """An (M, N) tile of sums, held by the warpgroups of `role`: by default the whole block.

    It starts at zero. All threads of the role call each method.
    """

    slabs: tuple[cute.Tensor, ...]
    """The registers: one tensor for each 64 rows that this warpgroup holds."""
    started: cute.Tensor
    """Whether the registers hold the sums. If not, the sums are zero."""
    shape: Constexpr[tuple[int, int]]
    role: Constexpr[Role]

    def __init__(
        self, shape: tuple[int, int], role: Role | None = None, *, dtype: type[Numeric] = Float32
    ) -> None:
        call = "mma.Accumulator"
        trace.require_kernel(call)
        target.WGMMA.require(call)
        role = role or Role.whole_block(call)
        require(
            role.warps % WARPGROUP == role.first_warp % WARPGROUP == 0,
            f"{call} needs whole warpgroups of four warps, but has {role}.",
        )
        (m, n), rows = shape, wgmma.M * role.warps // WARPGROUP
        require(
            m > 0 and m % rows == 0 and 0 < n <= 256 and n % 8 == 0,
            f"{call}: the shape is {shape}, but with {role.warps} warps M must be a multiple of "
            f"{rows}, and N a multiple of 8 up to 256.",
        )
        needed = m * n * dtype.width // (32 * role.threads)
        require(
            needed < (role.registers or 255),
            f"{call}: {shape} takes {needed} registers of each thread, but {role} has "
            f"{role.registers or 255}. Use more warps, or a smaller tile.",
        )
        slabs = tuple(cute.make_rmem_tensor(n // 2, dtype) for _ in range(m // rows))
        vars(self).update(slabs=slabs, started=trace.cell(0), shape=shape, role=role)

    def zero(self) -> None:
        """Set the sums to zero. It costs nothing: the next MMA overwrites instead of adding."""
        self.started[0] = 0

    def mma(
        self,
        a: cute.Tensor | Fragment,
        b: cute.Tensor,
        *,
        release: FullStage | tuple[FullStage, ...] = (),
    ) -> None:
        """Start adding `a @ b.T`, for `a` of shape (M, K) and `b` of shape (N, K).

        Both are tiles in shared memory, with either axis contiguous, or `a` is a fragment. The
        stages in `release` go back to their producer once the MMA has finished with them. Any
        other buffer must stay as it is until `wait` or `read`.
        """
        call = "Accumulator.mma"
        self.role.require_caller(call)
        stages = release if isinstance(release, tuple) else (release,)
        require(
            all(isinstance(stage, FullStage) for stage in stages),
            f"{call}: `release` takes what `pipeline.wait()` returned.",
        )
        left = a if isinstance(a, Fragment) else Descriptor(a)
        right = Descriptor(b)
        depth, step = right.shape[1], 8 * K_BYTES // right.dtype.width
        require(
            (left.shape, right.shape[0]) == ((self.shape[0], depth), self.shape[1])
            and depth % step == 0,
            f"{call}: for sums of shape {self.shape}, `a` must be ({self.shape[0]}, K) and `b` "
            f"({self.shape[1]}, K), with K a multiple of {step}; they are {left.shape} and "
            f"{right.shape}. `tilekit.transpose` exchanges a tile's axes.",
        )
        ks = range(0, depth, step)
        operands = [[self._a(left, slab, k, step) for k in ks] for slab in range(len(self.slabs))]
        started = self.started[0] != 0
        wgmma.fence()
        for i, k in enumerate(ks):
            for slab, parts in zip(self.slabs, operands, strict=True):
                wgmma.issue(slab, parts[i], right.at(0, k), accumulate=k > 0 or started)
        wgmma.commit()
        self.started[0] = 1
        if stages:
            self._release_when_done(stages)

    def _a(
        self, a: Descriptor | Fragment, slab: int, k: int, step: int
    ) -> Descriptor | cute.TensorSSA:
        if isinstance(a, Descriptor):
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
        pipelines = [stage.pipeline for stage in stages]
        require(
            len({id(pipeline.held) for pipeline in pipelines}) == len(pipelines),
            "Accumulator.mma: `release` takes at most one stage of each pipeline.",
        )
        self._holding().update({id(pipeline.held): pipeline for pipeline in pipelines})
        wgmma.wait(1)
        self._release_held()
        for stage in stages:
            stage.hold()
        if any(pipeline.stages == 1 for pipeline in pipelines):
            self.wait()  # The next MMA could never start: it needs this very stage.

    def _holding(self) -> dict[int, Pipeline]:
        return trace.once(("held stages", self.role), dict)

    def _release_held(self) -> None:
        for pipeline in self._holding().values():
            pipeline.release_held()

    def wait(self) -> None:
        """Wait for the role's MMAs, and release the stages that they were reading."""
        self.role.require_caller("Accumulator.wait")
        wgmma.wait(0, *self.slabs)
        self._release_held()

    def read(self) -> Fragment:
        """Wait for the MMAs, and return the sums."""
        self.wait()
        with _dsl.when(self.started[0] == 0):
            for slab in self.slabs:
                slab.fill(0)
        values = [value for slab in self.slabs for value in slab.load().to_elements()]
        return Fragment(numeric.vector(values), self.shape, self.role)

    def write(self, fragment: Fragment) -> None:
        """Replace the sums, as when rescaling them between two MMAs."""
        require(
            (fragment.shape, fragment.role) == (self.shape, self.role),
            f"Accumulator.write: expected a fragment of shape {self.shape} held by {self.role}.",
        )
        self.wait()
        for band, slab in enumerate(self.slabs):
            slab.store(fragment.piece(band, 0, self.shape[1]).to(slab.element_type))
            wgmma.pin(slab)
        self.started[0] = 1
