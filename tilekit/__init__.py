"""Tile primitives for NVIDIA's CuTe DSL."""

from tilekit import cluster, ldst, mma, tma, warp
from tilekit.errors import UsageError
from tilekit.fragment import Fragment
from tilekit.numeric import bitcast, vector
from tilekit.roles import Role
from tilekit.schedule import TileOrder, multiprocessors
from tilekit.sync import (
    Mbarrier,
    NamedBarrier,
    Pipeline,
    Team,
    barrier,
    fence,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from tilekit.tile import Tile, transpose

__version__ = "0.1.0"

__all__ = [
    "Fragment",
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
    "cluster",
    "fence",
    "ldst",
    "let_next_kernel_start",
    "mma",
    "multiprocessors",
    "tma",
    "transpose",
    "vector",
    "wait_for_previous_kernel",
    "warp",
]
