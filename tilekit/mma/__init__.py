"""Matrix products on the tensor cores."""

from tilekit.mma import wgmma
from tilekit.mma.accumulator import Accumulator
from tilekit.mma.descriptor import Descriptor
from tilekit.mma.warp_level import warp_mma

__all__ = ["Accumulator", "Descriptor", "warp_mma", "wgmma"]
