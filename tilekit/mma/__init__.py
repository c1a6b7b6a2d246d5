"""Matrix products on the tensor cores."""

from tilekit.mma import tmem, umma, wgmma
from tilekit.mma.accumulator import Accumulator
from tilekit.mma.tmem import Tmem
from tilekit.mma.warp_level import warp_mma

__all__ = ["Accumulator", "Tmem", "tmem", "umma", "warp_mma", "wgmma"]
