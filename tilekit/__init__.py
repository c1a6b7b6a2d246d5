"""Tile primitives for NVIDIA's CuTe DSL."""

from tilekit import clock, cluster, ldst, mma, tma, warp
from tilekit.errors import KernelFault, UsageError
from tilekit.fragment import Fragment
from tilekit.numeric import bitcast, convert, packed, vector
from tilekit.profiling import region
from tilekit.roles import Role
from tilekit.schedule import TileOrder
from tilekit.sync import (
    Mbarrier,
    NamedBarrier,
    Pipeline,
    Team,
    barrier,
    fence,
    grid_barrier,
    launch_cooperative,
    let_next_kernel_start,
    set_registers,
    wait_for_previous_kernel,
)
from tilekit.target import multiprocessors
from tilekit.tile import Tile, transpose

__version__ = "0.1.0"

__all__ = [
    "Fragment",
    "KernelFault",
    "Mbarrier",
    "NamedBarrier",
    "Pipeline",
    "Role",
    "Team",
    "Tile",
    "TileOrder",
    "UsageError",
    "barrier",
    "bitcast",
    "clock",
    "cluster",
    "convert",
    "fence",
    "grid_barrier",
    "launch_cooperative",
    "ldst",
    "let_next_kernel_start",
    "mma",
    "multiprocessors",
    "packed",
    "region",
    "set_registers",
    "tma",
    "transpose",
    "vector",
    "wait_for_previous_kernel",
    "warp",
]
