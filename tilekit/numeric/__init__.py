"""Numbers: their bits, their conversions, and packed arithmetic."""

from tilekit.numeric import packed
from tilekit.numeric.activations import exp2, gelu, relu, silu
from tilekit.numeric.bits import bit_size, bitcast, elements, map_words, part, registers, vector
from tilekit.numeric.conversion import convert

__all__ = [
    "bit_size",
    "bitcast",
    "convert",
    "elements",
    "exp2",
    "gelu",
    "map_words",
    "packed",
    "part",
    "registers",
    "relu",
    "silu",
    "vector",
]
