"""Staged stores: registers to shared memory to global memory, with the waits and fences between."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from tilekit import _dsl, analysis, trace
from tilekit.errors import require, require_constant
from tilekit.fragment.fragment import Fragment
from tilekit.fragment.layout import BAND
from tilekit.fragment.memory import Band
from tilekit.ldst.hints import L2
from tilekit.roles import Role
from tilekit.sync import fence
from tilekit.sync.barriers import barrier
from tilekit.tile import stage_of
from tilekit.tma import tiled
from tilekit.tma.groups import Reduction, wait_stores
from tilekit.tma.map import Box, Map


@dataclass(frozen=True, init=False)
class Outbox:
    """`stages` buffers through which `role` sends tiles to a mapped tensor.

    With `per_warp`, each warp has buffers of its own and waits for no other. That is the fastest
    way to store a fragment, and takes a map whose tile has 16 rows. A map of a `tk.transpose`
    stores the transpose. List the tensor in `aligned_ends` of `runtime.function`, and the code for
    rows that end within 16 bytes is left out where it is not needed.
    """

    map: Map
    buffers: cute.Tensor
    next_stage: cute.Tensor
    stages: Constexpr[int]
    role: Constexpr[Role]
    per_warp: Constexpr[bool]

    def __init__(
        self, map: Map, role: Role | None = None, *, stages: int = 2, per_warp: bool = False
    ) -> None:
        trace.require_kernel("tma.Outbox")
        require(isinstance(map, Map), f"tma.Outbox: expected a tma.Map, not {type(map).__name__}.")
        require_constant("tma.Outbox", "stages", stages, 1, 64)
        role = Role.given("tma.Outbox", role)
        vars(self).update(
            map=map,
            buffers=map.tile.allocate(
                stages * (role.all_copies.warps if per_warp else role.copies)
            ),
            next_stage=trace.cell(0),
            stages=stages,
            role=role,
            per_warp=per_warp,
        )

    @contextmanager
    def staging(
        self, box: Box, *, reduce: Reduction | None = None, l2: L2 | Int64 | None = None
    ) -> Iterator[cute.Tensor]:
        """`with outbox.staging(c[i, j]) as tile:` gives a free buffer, and then sends it.

        The whole role calls, or with `per_warp` any of its warps.
        """
        (replace(self.role, name="senders") if self.per_warp else self.role).require_caller(
            "tma.Outbox"
        )
        stage = self.next_stage[0]
        self.next_stage[0] = Int32(cutlass.select_(stage == self.stages - 1, Int32(0), stage + 1))
        sender = self.role.all_copies.warp() if self.per_warp else self.role.copy()
        tile = stage_of(self.buffers, stage + self.stages * sender)
        wait_stores(self.stages - 1)
        if not self.per_warp:
            barrier(self.role)
        yield tile
        if not self.per_warp:
            fence.async_proxy()
            barrier(self.role)
        with _dsl.when(self.per_warp or self.role.warp() == 0):
            tiled.store(box, tile, reduce=reduce, l2=l2)

    def store(
        self,
        index: Any,
        fragment: Fragment,
        *,
        reduce: Reduction | None = None,
        l2: L2 | Int64 | None = None,
    ) -> None:
        """Convert a fragment and send it to `index`, which counts tiles of the fragment's shape.

        The whole role calls. The fragment goes out in pieces of the map's tile. `index` may also be
        the first of those, as `map.at` gives it.
        """
        self.require_fragment("tma.Outbox.store", fragment)
        if analysis.unreachable():
            return
        converted, width = fragment.to(self.map.tile.dtype), self.map.tile.shape[1]
        corner = index if isinstance(index, Box) else self.map.scaled(index, fragment.shape)
        for band, column in product(range(fragment.bands), range(0, fragment.shape[1], width)):
            piece = converted.piece(band, column, width)
            self.send(piece, corner, fragment, band, column, reduce=reduce, l2=l2)

    def require_fragment(self, call: str, fragment: Fragment) -> None:
        require(
            isinstance(fragment, Fragment) and fragment.role == self.role,
            f"{call}: expected a fragment of {self.role}, such as `accumulator.read()` gives.",
        )
        self.role.require_caller(call)
        piece, columns = self.map.tile.shape, fragment.shape[1]
        rows = BAND * (1 if self.per_warp else self.role.warps)
        require(
            len(piece) == 2 and piece[0] == rows and columns % piece[1] == piece[1] % 8 == 0,
            f"{call}: the map's tile is {piece}, but must have {rows} rows, and a multiple of 8 "
            f"columns that divides the fragment's {columns}.",
        )
        require(
            self.per_warp or not fragment.by_quarters or self.role.warps == 8,
            f"{call}: four warps hold tensor memory's rows apart, so they need `per_warp=True`.",
        )

    def send(
        self, piece: cute.TensorSSA, corner: Box, of: Fragment, band: Any, column: Any, **how: Any
    ) -> None:
        """Send one piece of a fragment whose first element belongs at `corner`."""
        top = of.first_row(band) if self.per_warp else band * self.map.tile.shape[0]
        with self.staging(corner.moved((top, column)), **how) as tile:
            row = 0 if self.per_warp else of.first_row(0)
            Band("tma.Outbox", tile, (row, 0), (BAND, self.map.tile.shape[1])).write(piece)
