"""Barriers, fences, pipelines and roles: who waits for whom."""

from tilekit.sync import fence
from tilekit.sync.barriers import NamedBarrier, barrier
from tilekit.sync.dependent_launch import let_next_kernel_start, wait_for_previous_kernel
from tilekit.sync.grid import grid_barrier, launch_cooperative
from tilekit.sync.mbarrier import Mbarrier
from tilekit.sync.pipeline import FreeStage, FullStage, Pipeline
from tilekit.sync.reduction import reduce
from tilekit.sync.registers import set_registers
from tilekit.sync.team import Team
from tilekit.sync.turns import Turns

__all__ = [
    "FreeStage",
    "FullStage",
    "Mbarrier",
    "NamedBarrier",
    "Pipeline",
    "Team",
    "Turns",
    "barrier",
    "fence",
    "grid_barrier",
    "launch_cooperative",
    "let_next_kernel_start",
    "reduce",
    "set_registers",
    "wait_for_previous_kernel",
]
