"""Clusters: a block's place in one, and the addresses of its peers' shared memory."""

import math
from typing import Any

from cutlass import Int32, Uint32
from cutlass.cute import arch

from tilekit import ptx, target, trace
from tilekit.errors import require, require_range


def size() -> int:
    """The number of blocks in the cluster, known while tracing."""
    trace.require_kernel("cluster.size")
    return math.prod(trace.cluster_shape("cluster.size"))


def rank() -> Int32:
    """This block's index in its cluster. PTX: `%cluster_ctarank`."""
    return arch.block_idx_in_cluster() if size() > 1 else Int32(0)


def plane() -> int:
    """The blocks of the cluster that have one z, and so can share a multicast."""
    return math.prod(trace.cluster_shape("cluster.plane")[:2])


def index() -> tuple[Int32, ...]:
    """This block's x, y and z in its cluster, from its rank: `%cluster_ctaid` is slow to read."""
    x, y, z = trace.cluster_shape("cluster.index")
    number = Uint32(rank())
    return tuple(
        Int32(number // Uint32(step) % Uint32(size) if size > 1 else 0)
        for size, step in ((x, 1), (y, x), (z, x * y))
    )


def depth_rank() -> Int32:
    """This block's z in its cluster."""
    return index()[2]


def require_pair(call: str) -> None:
    require(
        trace.cluster_shape(call) == (2, 1, 1),
        f"{call}: a pair of blocks is a cluster of (2, 1, 1), but the launch has "
        f"{trace.cluster_shape(call)}.",
    )


def arrive(*, relaxed: bool = False) -> None:
    """Arrive at the cluster's barrier. Every thread calls. PTX: `barrier.cluster.arrive`.

    Unless `relaxed`, this thread's earlier writes are visible to whoever completes `wait`.
    """
    target.SM_90.require("cluster.arrive")
    ptx.emit(ptx.opcode("barrier.cluster.arrive", relaxed and "relaxed"))


def wait() -> None:
    """Wait until the whole cluster has arrived. Every thread calls. PTX: `barrier.cluster.wait`."""
    target.SM_90.require("cluster.wait")
    ptx.emit("barrier.cluster.wait")


def sync() -> None:
    """`arrive`, then `wait`."""
    arrive()
    wait()


def outlive_peers() -> None:
    """Keep this block from exiting while a peer may still reach into it, and the reverse."""
    trace.at_exit(sync)


def peer_address(call: str, address: Int32, peer: Any, *, awaited: bool = False) -> Int32:
    """Where a shared address of this block lies in block `peer`. PTX: `mapa`.

    The cluster meets before it exits, unless the access is `awaited`: the peer waits for it.
    """
    target.SM_90.require(f"{call} with a peer")
    require_range(call, "peer", peer, 0, size() - 1)
    if not awaited:
        outlive_peers()
    mapped: Int32 = ptx.emit("mapa.shared::cluster.u32", Int32, address, Int32(peer), pure=True)
    return mapped
