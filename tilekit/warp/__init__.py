"""What the 32 threads of a warp do together."""

from tilekit.warp.exchange import ballot, reduce, shuffle, shuffle_down, shuffle_up, shuffle_xor
from tilekit.warp.lanes import (
    called_by_one_lane,
    elect,
    elected,
    index,
    lane,
    require_uniform,
    require_warpgroups,
    require_whole,
    sync,
)

__all__ = [
    "ballot",
    "called_by_one_lane",
    "elect",
    "elected",
    "index",
    "lane",
    "reduce",
    "require_uniform",
    "require_warpgroups",
    "require_whole",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sync",
]
