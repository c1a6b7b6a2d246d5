"""How many blocks of a kernel fit on one SM."""

from dataclasses import dataclass

from cutlass import Arch
from cutlass.memory import get_smem_capacity_in_bytes

from tilekit.target import REGISTER_FILE, WARP

_SCHEDULERS = 4  # Each has a quarter of the registers, and a warp takes all its own from one.
_RESERVED_BYTES = 1024  # Of shared memory, for each block.
_WARPS_AND_BLOCKS = {
    **dict.fromkeys((80, 90, 100, 103), (64, 32)),
    **dict.fromkeys((86, 87), (48, 16)),
    **dict.fromkeys((89, 110, 120, 121), (48, 24)),
}


@dataclass(frozen=True)
class Occupancy:
    """`limits` has the blocks that each resource alone would allow."""

    limits: dict[str, int]

    @property
    def blocks(self) -> int:
        return min(self.limits.values())

    @property
    def limited_by(self) -> tuple[str, ...]:
        return tuple(name for name, blocks in self.limits.items() if blocks == self.blocks)

    def __str__(self) -> str:
        return f"{self.blocks}, limited by {' and '.join(self.limited_by)}"


def occupancy(arch: str, threads: int | None, registers: int, shared: int) -> Occupancy | None:
    """None if the block's size is chosen at run time, or the target's limits are not known."""
    version = 10 * Arch[arch].major + Arch[arch].minor
    if threads is None or version not in _WARPS_AND_BLOCKS:
        return None
    (most_warps, most_blocks), warps = _WARPS_AND_BLOCKS[version], -(-threads // WARP)
    warps_per_scheduler = REGISTER_FILE // _SCHEDULERS // (WARP * _round_up(registers, 8))
    capacity = get_smem_capacity_in_bytes(f"sm_{version}") + _RESERVED_BYTES
    return Occupancy(
        {
            "registers": warps_per_scheduler * _SCHEDULERS // warps,
            "shared memory": capacity // _round_up(shared + _RESERVED_BYTES, 128),
            "threads": most_warps // warps,
            "block slots": most_blocks,
        }
    )


def _round_up(number: int, unit: int) -> int:
    return max(1, -(-number // unit)) * unit
