"""An accumulator on Blackwell: one warp fills a buffer of tensor memory as others read one."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product
from typing import Any

import cutlass
from cutlass import Constexpr, Float16, Int32, Numeric, Uint16, Uint32, cute
from cutlass.cute import arch

from tilekit import _dsl, cluster, ldst, numeric, trace, warp
from tilekit.errors import require
from tilekit.fragment.fragment import Fragment
from tilekit.fragment.layout import BAND
from tilekit.mma import tmem, umma
from tilekit.mma.operands import K_BYTES, k_steps
from tilekit.mma.tmem import LANES, Tmem
from tilekit.mma.umma import SCALE_COLUMNS
from tilekit.roles import Role
from tilekit.sync.mbarrier import Mbarrier
from tilekit.sync.pipeline import FullStage, warps_with_mmas_in_flight
from tilekit.target import WARPGROUP


@dataclass(frozen=True, init=False)
class TmemSums:
    """What `Accumulator` is on sm_100a. Tile number t uses buffer t % `buffers`."""

    memory: Tmem
    full: Mbarrier
    empty: Mbarrier
    blank: cute.Tensor
    """For each buffer, the last tile that ended with no MMA, and whose sums are therefore zero."""
    tile: cute.Tensor
    started: cute.Tensor
    shape: Constexpr[tuple[int, int]]
    dtype: Constexpr[type[Numeric]]
    role: Constexpr[Role]
    issuer: Constexpr[Role]
    buffers: Constexpr[int]
    number: Constexpr[int]
    """Which of the kernel's accumulators it is."""

    def __init__(
        self,
        shape: tuple[int, int],
        role: Role,
        dtype: type[Numeric],
        issuer: Role | None,
        pair: bool,
        buffers: int | None,
    ) -> None:
        call, columns = "mma.Accumulator", shape[0] // LANES * shape[1]
        require(
            shape[0] % LANES == 0 and role.warps in (4, 8) and role.copies == 1,
            f"{call}: in tensor memory M must be a multiple of {LANES}, read by 4 or 8 warps; "
            f"the shape is {shape}, for {role}.",
        )
        require(
            issuer is None or issuer.warps == 1, f"{call}: the issuer is one warp, not {issuer}."
        )
        buffers = buffers or (2 if issuer and 2 * columns <= tmem.COLUMNS else 1)
        blank = trace.allocate_shared("an accumulator's flags", 4 * buffers, 4)
        blank = cute.make_tensor(cute.recast_ptr(blank, dtype=Int32), buffers)
        thread = arch.linear_thread_idx()
        ldst.sts32(blank, -1, thread < buffers, index=thread)
        vars(self).update(
            memory=tmem.allocate(buffers * columns, Uint32, pair=pair),
            full=Mbarrier.allocate(1, buffers, publish=False),
            empty=Mbarrier.allocate(role.warps * (1 + pair), buffers),
            blank=blank,
            tile=trace.cell(-1),
            started=trace.cell(0),
            shape=shape,
            dtype=dtype,
            role=role,
            issuer=issuer
            or replace(role, warps=1, registers=None, name=f"{role.name}'s first warp"),
            buffers=buffers,
            number=next(trace.once("accumulators", count)),
        )
        # The barriers' own synchronisation need not publish the flags, which a peer also writes.
        (cluster.sync if pair else arch.sync_threads)()

    def _turn(self, tile: Int32) -> tuple[Int32, Int32]:
        """A tile's buffer, and the parity of its use of that buffer."""
        return tile & (self.buffers - 1), (tile >> self.buffers - 1) & 1

    def _slab(self, number: int) -> Tmem:
        slabs, buffer = self.shape[0] // LANES, self._turn(self.tile[0])[0]
        return self.memory.part(buffer * slabs + number, self.shape[1])

    def _issuing(self) -> Any:
        here = self.issuer.active()
        return here & (cluster.rank() == 0) if self.memory.pair and here is not False else here

    def _steps(self) -> list[str]:
        """The calls of `begin` and `end` that have been traced so far."""
        return trace.once(("accumulator steps", self.number), list)

    def _require_in_order(self, call: str, holds: object) -> None:
        require(
            holds,
            f"{call}: on Blackwell, other warps issue the MMAs than read the sums. Put the MMAs "
            "under `if acc.begin():`, and after that the reading under `if acc.end():`.",
        )

    def begin(self) -> Any:
        self._steps().append("begin")
        previous, pair = self.tile[0], self.memory.pair
        self.tile[0], self.started[0] = previous + 1, 0
        with _dsl.when(self.role.active()), _dsl.when(previous >= 0):
            tmem.fence_before_sync()
            warp.sync()
            read = self.empty[self._turn(previous)[0]]
            read.arrive(warp.elect(), peer=0 if pair else None, relaxed=pair)
        issuing = self._issuing()
        with _dsl.when(issuing):
            buffer, parity = self._turn(previous + 1)
            self.empty[buffer].wait(parity ^ 1, relaxed=pair, name="a free accumulator")
        return issuing

    def end(self) -> Any:
        self._require_in_order("Accumulator.end", self._steps())
        self._steps().append("end")
        (buffer, parity), pair = self._turn(self.tile[0]), self.memory.pair
        with _dsl.when(self._issuing()):
            cutlass.if_generate(
                self.started[0] != 0,
                lambda: umma.commit(self.full[buffer], pair=pair, multicast=pair),
                lambda: self._end_blank(buffer),
            )
        reading = self.role.active()
        with _dsl.when(reading):
            self.full[buffer].wait(parity, name="a finished accumulator")
            tmem.fence_after_sync()
        warps_with_mmas_in_flight().difference_update(self.role.warp_range)
        return reading

    def _end_blank(self, buffer: Int32) -> None:
        with warp.elected():
            for peer in (0, 1) if self.memory.pair else (None,):
                ldst.sts32(self.blank, self.tile[0], index=buffer, peer=peer)
                self.full[buffer].arrive(peer=peer)

    def mma(self, a: Any, b: cute.Tensor, stages: tuple[FullStage, ...], scales: Any) -> None:
        call, pair = "Accumulator.mma", self.memory.pair
        self._require_in_order(call, self._steps()[-1:] == ["begin"])
        require(
            not isinstance(a, Fragment),
            f"{call}: on Blackwell `a` comes from shared or tensor memory. Store it to a Tmem.",
        )
        for stage in stages:
            require(
                self.issuer in stage.pipeline.consumers and stage.pipeline.pair == pair,
                f"{call}: the stage must be of a pipeline with `consumer=acc.issuer`, "
                "and with a map that has `pair=True` exactly if the accumulator does.",
            )
        left, right = a if isinstance(a, Tmem) else umma.Descriptor(a), umma.Descriptor(b)
        ks = k_steps(
            (self.shape[0], self.shape[1] // (1 + pair)), left.shape, right.shape, right.dtype
        )
        instruction = umma.Instruction(
            *(LANES * (1 + pair), self.shape[1], left.dtype, right.dtype, self.dtype),
            a_k_major=isinstance(left, Tmem) or left.k_major,
            b_k_major=right.k_major,
            pair=pair,
            scaling=scales and ("nvfp4" if right.dtype is umma.FP4 else "mxfp8"),
        )
        # A block of scales has 4 for each row. A step of MXFP8 takes one, and of NVFP4 all.
        sharing = 4 if instruction.scaling == "mxfp8" else 1
        require(len(ks) % sharing == 0, f"{call}: with mxfp8, K must be a multiple of 128.")
        started = self.started[0] != 0
        tmem.fence_after_sync()
        with warp.elected(call):
            if scales:
                a_scales, b_scales = (
                    self._stage_scales(*operand, len(ks) // sharing)
                    for operand in zip("ab", scales, self.shape, strict=True)
                )
            for (i, k), slab in product(enumerate(ks), range(self.shape[0] // LANES)):
                block, scale_index = divmod(i, sharing)
                umma.issue(
                    instruction,
                    self._slab(slab),
                    left.part(i, K_BYTES // 4)
                    if isinstance(left, Tmem)
                    else left.at(LANES * slab, k),
                    right.at(0, k),
                    i > 0 or started,
                    scales=scales and (a_scales[block].part(slab, SCALE_COLUMNS), b_scales[block]),
                    scale_index=scale_index,
                )
            for stage in stages:
                free = stage.pipeline.empty[stage.index]
                umma.commit(free, pair=pair, multicast=stage.pipeline.blocks > 1)
                stage.pipeline.await_releases_at_exit()
        self.started[0] = 1

    def _stage_scales(self, name: str, scales: cute.Tensor, rows: int, deep: int) -> list[Tmem]:
        """Copy an operand's scales to tensor memory. Say where each block along K is."""
        call = "Accumulator.mma"
        high, found = -(-rows // LANES), umma.scale_blocks(call, scales)
        require(
            found == high * deep,
            f"{call}: `{name}` needs {high} x {deep} blocks of scales, but got {found}.",
        )
        reserve = partial(tmem.allocate, found * SCALE_COLUMNS, pair=self.memory.pair)
        memory = trace.once(("scales", self.number, name, found), reserve)
        for k, row in product(range(deep), range(high)):
            umma.copy_scales(scales, row * deep + k, memory.part(k * high + row, SCALE_COLUMNS))
        return [memory.part(k, high * SCALE_COLUMNS) for k in range(deep)]

    def read(self) -> Fragment:
        self._require_in_order("Accumulator.read", self._steps()[-1:] == ["end"])
        groups, tile = self.role.warps // WARPGROUP, self.tile[0]
        words = cute.make_rmem_tensor(self.shape[0] * self.shape[1] // self.role.threads, Uint32)
        loaded = []
        for band in range(self.shape[0] // (BAND * self.role.warps)):
            slab, half = divmod(band * groups, 2)
            lower_half = self.role.warp() >> 2 if groups == 2 else bool(half)
            loaded += numeric.elements(self._slab(slab).load("16x256b", lower_half=lower_half))
        words.store(numeric.vector(loaded))
        with _dsl.when(ldst.lds32(self.blank, index=self._turn(tile)[0]) == tile):
            words.fill(0)
        # A half-precision sum has a column to itself.
        values = words.load().to(Uint16) if self.dtype is Float16 else words.load()
        return Fragment(
            numeric.bitcast(values, self.dtype), self.shape, self.role, by_quarters=True
        )
