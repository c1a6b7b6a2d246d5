"""A tile of sums on the tensor cores, which is never seen while an MMA is writing it."""

from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Constexpr, Float32, Numeric, cute

from tilekit import analysis, target, trace
from tilekit.errors import refusal, require, require_one_of
from tilekit.fragment.fragment import Fragment
from tilekit.mma.register_sums import PromotedSums, RegisterSums
from tilekit.mma.tmem import Tmem
from tilekit.mma.tmem_sums import TmemSums
from tilekit.roles import Role
from tilekit.sync.pipeline import FullStage, warps_with_mmas_in_flight
from tilekit.sync.registers import registers_at_launch
from tilekit.target import WARPGROUP

_SPARE_REGISTERS = 26  # With fewer, ptxas drops the budget or fails.


@dataclass(frozen=True, init=False)
class Accumulator:
    """An (M, N) tile of sums for the warpgroups of `role`, on Hopper or on Blackwell.

    The whole block makes it, before the roles part. For each tile of the output:

        if acc.begin():
            acc.mma(a_tile, b_tile)  # As often as needed.
        if acc.end():
            sums = acc.read()

    On Hopper the role does both, so the conditions are true there and may be left out.

    Args:
        role: Reads the sums. By default the whole block.
        issuer: On Blackwell, a warp of its own that issues the next tile's MMAs while the role
            reads this one's. It runs the same code as the role. Without one, the role's first
            warp issues. On Hopper it idles.
        pair: On Blackwell, the two blocks of a cluster multiply as one. Each has its own M rows,
            and holds half of `b`.
        buffers: On Blackwell, the tiles that tensor memory holds: by default 2 if there is an
            issuer and they fit.
        promote: On Hopper, 8-bit floats are summed with only about 14 bits. With `promote`, `mma`
            sums each 128 products apart, waits, and adds them in fp32. That takes more registers.
    """

    sums: RegisterSums | TmemSums
    shape: Constexpr[tuple[int, int]]
    role: Constexpr[Role]
    dtype: Constexpr[type[Numeric]]

    def __init__(
        self,
        shape: tuple[int, int],
        role: Role | None = None,
        *,
        dtype: type[Numeric] = Float32,
        issuer: Role | None = None,
        pair: bool = False,
        buffers: Literal[1, 2] | None = None,
        promote: bool = False,
    ) -> None:
        call = "mma.Accumulator"
        trace.require_kernel(call)
        (target.UMMA if pair else target.WGMMA_OR_UMMA).require(call + " for a pair" * pair)
        require_one_of(call, "buffers", buffers, (None, 1, 2))
        role = Role.given(call, role)
        require(
            role.warps % WARPGROUP == role.first_warp % WARPGROUP == 0,
            f"{call} needs whole warpgroups of four warps, but has {role}.",
        )
        require(
            isinstance(shape, tuple)
            and len(shape) == 2
            and all(type(side) is int and side > 0 for side in shape)
            and shape[1] <= 256
            and shape[1] % 8 == 0,
            f"{call}: the shape is {shape}, but must be constant, N a multiple of 8 up to 256.",
        )
        needed = shape[0] * shape[1] * dtype.width // (32 * role.threads)
        promote = promote and bool(target.WGMMA)
        needed += promote * PromotedSums.width(shape[1]) // 2
        available = role.registers or registers_at_launch()
        require(
            needed + _SPARE_REGISTERS <= available,
            f"{call}: {shape} takes {needed} registers of each thread and its MMAs "
            f"{_SPARE_REGISTERS} more, but {role} has {available}. Use more warps, a larger "
            "register budget or a smaller tile.",
        )
        sums = (
            (PromotedSums if promote else RegisterSums)(shape, role, dtype)
            if target.WGMMA
            else TmemSums(shape, role, dtype, issuer, pair, buffers)
        )
        vars(self).update(sums=sums, shape=shape, role=role, dtype=dtype)

    @property
    def issuer(self) -> Role:
        """The warps that issue the MMAs on this target: the consumer of the operands' pipeline."""
        return self.sums.issuer

    def begin(self) -> Any:
        """Start a tile, with sums of zero. True in the warps that issue its MMAs.

        The role and the issuer call. The last tile's sums can no longer be read.
        """
        return self.sums.begin()

    def end(self) -> Any:
        """Finish the tile. The role and the issuer call, and it is true in the role."""
        return self.sums.end()

    def mma(
        self,
        a: cute.Tensor | Fragment | Tmem,
        b: cute.Tensor,
        *,
        scales: tuple[cute.Tensor, cute.Tensor] | None = None,
        release: FullStage | tuple[FullStage, ...] = (),
    ) -> None:
        """Start adding `a @ b.T`, for `a` of shape (M, K) and `b` of shape (N, K).

        Args:
            a: A tile in shared memory, with either axis contiguous, as `b` is. Or a `Fragment`
                on Hopper, or a `Tmem` on Blackwell. A fragment keeps its registers until the next
                wait. In a run-time loop that has none, each trip waits after its last such MMA.
            scales: On Blackwell, the block scales of `a` and `b` in shared memory, by 128 rows and
                then along K (see `umma.SCALE_BYTES`). 8-bit floats are MXFP8, and 4-bit NVFP4.
            release: Stages that go back to their producer once the MMA has finished with them.
                On Hopper that is noticed at the next MMA, or when the stage or the sums are needed.
                Any other buffer must stay as it is until the sums are read.
        """
        call = "Accumulator.mma"
        self.issuer.require_caller(call)
        stages = _noted(call, release)
        if scales is not None or isinstance(a, Tmem):
            target.UMMA.require(f"{call} with scales or from tensor memory")
        if analysis.unreachable():
            return
        warps_with_mmas_in_flight().update(self.issuer.warp_range)
        if isinstance(self.sums, TmemSums):
            self.sums.mma(a, b, stages, scales)
        else:
            self.sums.mma(a, b, stages)

    def read(self) -> Fragment:
        """The sums, once their MMAs have finished. The whole role calls.

        On Hopper, MMAs that other accumulators started later go on running, if they were started in
        the same loop body or branch as this call.
        """
        self.role.require_caller("Accumulator.read")
        if analysis.unreachable():
            count = self.shape[0] * self.shape[1] // self.role.threads
            return Fragment(cute.full(count, 0, self.dtype), self.shape, self.role)
        return self.sums.read()

    def wait(self, *, release: FullStage | tuple[FullStage, ...] = ()) -> None:
        """On Hopper: wait as `read` does, and release the stages that the MMAs were reading.

        `release` names more, which no later MMA and no load reads. An `mma` that is left to release
        a stage waits for the one before it, and this way it does not.
        """
        sums, stages = self._in_registers("Accumulator.wait"), _noted("Accumulator.wait", release)
        sums.wait()
        for stage in stages:
            stage.pipeline.signal_free(stage.index, after_reads=False)

    def write(self, fragment: Fragment) -> None:
        """On Hopper: replace the sums, as when rescaling them between two MMAs."""
        sums = self._in_registers("Accumulator.write")
        require(
            isinstance(fragment, Fragment)
            and (fragment.shape, fragment.role) == (self.shape, self.role),
            f"Accumulator.write: expected a fragment of shape {self.shape} held by {self.role}.",
        )
        sums.write(fragment)

    def _in_registers(self, call: str) -> RegisterSums:
        self.role.require_caller(call)
        if not isinstance(self.sums, RegisterSums):
            raise refusal(f"{call} needs sm_90a, but the target is {target.current().name}.")
        return self.sums


def _noted(call: str, release: FullStage | tuple[FullStage, ...]) -> tuple[FullStage, ...]:
    stages = release if isinstance(release, tuple) else (release,)
    require(
        all(isinstance(stage, FullStage) for stage in stages),
        f"{call}: `release` takes what `pipeline.wait()` returned.",
    )
    for stage in () if analysis.unreachable() else stages:
        stage.note_release(call)
    return stages
