"""Matrix products on the tensor cores."""

from tilekit.mma import wgmma
from tilekit.mma.accumulator import Accumulator
from tilekit.mma.descriptor import Descriptor

__all__ = ["Accumulator", "Descriptor", "wgmma"]
