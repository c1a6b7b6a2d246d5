"""Numbers: their bits, their conversions, and packed arithmetic."""

from tilekit.numeric import packed
from tilekit.numeric.bits import bit_size, bitcast, elements, map_words, registers, vector
from tilekit.numeric.conversion import convert

__all__ = [
    "bit_size",
    "bitcast",
    "convert",
    "elements",
    "map_words",
    "packed",
    "registers",
    "vector",
]
