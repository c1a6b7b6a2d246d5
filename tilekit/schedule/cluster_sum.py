"""Split-K within a cluster: partial sums meet in the blocks' shared memory."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Numeric, cute, select_

from tilekit import cluster, ldst, numeric, trace, warp
from tilekit.errors import require
from tilekit.fragment.fragment import Fragment
from tilekit.roles import Role
from tilekit.sync import fence
from tilekit.sync.mbarrier import Mbarrier, allocate_at_entry
from tilekit.target import WARP
from tilekit.tile import Tile

_VECTOR = 4


@dataclass(frozen=True, init=False)
class ClusterSum:
    """Adds up fragments of `shape` over the blocks along a cluster's z axis, in a fixed order.

    Each block gets an equal share of the columns, so all of them share the epilogue. A warp deals
    only with the same warp of its peers. The whole block makes it, before the roles part.
    """

    inbox: cute.Tensor
    """By sender, vector and thread."""
    full: Mbarrier
    empty: Mbarrier
    parity: cute.Tensor
    shape: Constexpr[tuple[int, int]]
    role: Constexpr[Role]
    parts: Constexpr[int]

    def __init__(
        self, shape: tuple[int, int], role: Role | None = None, *, dtype: type[Numeric] = Float32
    ) -> None:
        role, parts = Role.given("ClusterSum", role), trace.cluster_shape("ClusterSum")[2]
        require(
            parts > 1 and shape[1] % (8 * parts) == 0 and dtype.width == 32,
            f"ClusterSum needs 32-bit sums, and 2 or more blocks along the cluster's z that each "
            f"get a multiple of 8 columns. It has {parts} for {shape[1]} of {dtype.__name__}.",
        )
        everyone, vectors = role.all_copies, shape[0] * shape[1] // (parts * role.threads * _VECTOR)
        vars(self).update(
            inbox=Tile(
                dtype, (parts - 1, vectors, everyone.threads * _VECTOR), swizzle=0
            ).allocate(),
            full=replace(allocate_at_entry(1, everyone.warps), awaited=True),
            empty=replace(allocate_at_entry(parts - 1, everyone.warps), awaited=True),
            parity=trace.at_entry(object(), lambda: trace.cell(0)),
            shape=shape,
            role=role,
            parts=parts,
        )
        role.at_end(self._await_reads)  # A peer's arrival at a block that has ended is a fault.

    def _await_reads(self) -> None:
        empty = self.empty[self.role.all_copies.warp()]
        empty.wait(self.parity[0] ^ 1, relaxed=True, name="the peers to have read the last sums")

    def add(self, fragment: Fragment, index: tuple[Any, ...]) -> tuple[Fragment, tuple[Any, ...]]:
        """This block's columns of the total for tile `index`, and their index as a narrower tile.

        The whole role calls, in every block.
        """
        self.role.require_caller("ClusterSum.add")
        require(
            (fragment.shape, fragment.role, fragment.dtype)
            == (self.shape, self.role, self.inbox.element_type),
            f"ClusterSum.add: expected {self.shape} sums of {self.inbox.element_type.__name__}, "
            f"held by {self.role}.",
        )
        everyone, z, width = self.role.all_copies, cluster.depth_rank(), self.shape[1] // self.parts
        full, empty, parity = (
            self.full[everyone.warp()],
            self.empty[everyone.warp()],
            self.parity[0],
        )
        shares = [fragment[:, i * width : (i + 1) * width] for i in range(self.parts)]
        total = cute.make_rmem_tensor(shares[0].values.shape, fragment.dtype)

        self._await_reads()
        self.parity[0] = parity ^ 1
        for owner, share in enumerate(shares):
            send = partial(self._send, share.values, owner, full)
            cutlass.if_generate(z == owner, partial(total.store, share.values), send)
        full.arrive(warp.elect(), expect_bytes=(self.parts - 1) * WARP * 4 * cute.size(total))
        full.wait(parity, name="the peers' partial sums")

        for sender in range(self.parts - 1):
            for i in range(cute.size(total) // _VECTOR):
                part = cute.local_tile(total, (_VECTOR,), (i,))
                arrived = ldst.lds128(self.inbox, index=(sender, i, everyone.thread()))
                part.store(part.load() + arrived)
        warp.sync()
        fence.release_shared()
        lane = warp.lane()
        empty.arrive((lane < self.parts) & (lane != z), peer=self._rank(lane), relaxed=True)
        return replace(shares[0], values=total.load()), (*index[:-1], index[-1] * self.parts + z)

    def _rank(self, z: Any) -> Int32:
        return cluster.rank() + (z - cluster.depth_rank()) * cluster.plane()

    def _send(self, values: cute.TensorSSA, owner: int, full: Mbarrier) -> None:
        z, thread = cluster.depth_rank(), self.role.all_copies.thread()
        sender = Int32(select_(z > owner, z - 1, z))
        for i in range(cute.size(values.shape) // _VECTOR):
            vector = numeric.part(values, i * _VECTOR, _VECTOR)
            full.send(self.inbox, vector, index=(sender, i, thread), peer=self._rank(owner))
