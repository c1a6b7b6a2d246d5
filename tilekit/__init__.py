"""Tile primitives for NVIDIA's CuTe DSL."""

from tilekit import clock, cluster, ldst, mma, tma, warp
from tilekit.errors import KernelFault, UsageError
from tilekit.fragment import Fragment, maximum, minimum, where
from tilekit.numeric import bitcast, convert, exp2, gelu, packed, part, relu, silu, vector
from tilekit.profiling import region
from tilekit.roles import Role
from tilekit.schedule import ClusterSum, StreamK, TileOrder, TriangleOrder
from tilekit.sync import (
    Mbarrier,
    NamedBarrier,
    Pipeline,
    Team,
    Turns,
    barrier,
    fence,
    grid_barrier,
    launch_cooperative,
    let_next_kernel_start,
    reduce,
    set_registers,
    wait_for_previous_kernel,
)
from tilekit.target import multiprocessors
from tilekit.tile import Tile, broadcast, transpose

__version__ = "0.1.0"

__all__ = [
    "ClusterSum",
    "Fragment",
    "KernelFault",
    "Mbarrier",
    "NamedBarrier",
    "Pipeline",
    "Role",
    "StreamK",
    "Team",
    "Tile",
    "TileOrder",
    "TriangleOrder",
    "Turns",
    "UsageError",
    "barrier",
    "bitcast",
    "broadcast",
    "clock",
    "cluster",
    "convert",
    "exp2",
    "fence",
    "gelu",
    "grid_barrier",
    "launch_cooperative",
    "ldst",
    "let_next_kernel_start",
    "maximum",
    "minimum",
    "mma",
    "multiprocessors",
    "packed",
    "part",
    "reduce",
    "region",
    "relu",
    "set_registers",
    "silu",
    "tma",
    "transpose",
    "vector",
    "wait_for_previous_kernel",
    "warp",
    "where",
]
