"""The element types that tensor cores multiply, and what each accumulates in."""

from dataclasses import dataclass

import cutlass
from cutlass import Float16, Float32, Int32, Numeric

from tilekit.errors import require
from tilekit.numeric.conversion import FLOAT8

K_BYTES = 32
"""How much of a row one instruction takes, whatever the type."""


@dataclass(frozen=True)
class _Kind:
    names: dict[type[Numeric], str]
    accumulators: tuple[type[Numeric], ...]


_KINDS = (
    _Kind({Float16: "f16"}, (Float32, Float16)),
    _Kind({cutlass.BFloat16: "bf16"}, (Float32,)),
    _Kind({cutlass.TFloat32: "tf32", Float32: "tf32"}, (Float32,)),
    _Kind(FLOAT8, (Float32, Float16)),
    _Kind({cutlass.Int8: "s8", cutlass.Uint8: "u8"}, (Int32,)),
)
_ACCUMULATORS: dict[type[Numeric], str] = {Float32: "f32", Float16: "f16", Int32: "s32"}


def type_names(
    call: str, d: type[Numeric], a: type[Numeric], b: type[Numeric]
) -> tuple[str, str, str]:
    """The PTX names of the types of `d += a @ b.T`, if tensor cores have that product."""
    kinds = [kind for kind in _KINDS if a in kind.names and b in kind.names]
    require(
        kinds,
        f"{call}: tensor cores cannot multiply {a.__name__} by {b.__name__}. Both must be Float16, "
        "both BFloat16, both 32-bit floats (read as tf32), or both 8-bit floats or integers.",
    )
    (kind,) = kinds
    require(
        d in kind.accumulators,
        f"{call}: {a.__name__} accumulates in "
        f"{' or '.join(dtype.__name__ for dtype in kind.accumulators)}, not in {d.__name__}.",
    )
    return _ACCUMULATORS[d], kind.names[a], kind.names[b]


def register_type(accumulator: type[Numeric]) -> type[Numeric]:
    """Half-precision sums travel two to a register."""
    return cutlass.Uint32 if accumulator is Float16 else accumulator


def k_steps(
    sums: tuple[int, int], a: tuple[int, int], b: tuple[int, int], dtype: type[Numeric]
) -> range:
    """Where along K each instruction of `sums += a @ b.T` starts, given the three shapes."""
    step = 8 * K_BYTES // dtype.width
    require(
        (a[0], b[0]) == sums and a[1] == b[1] and b[1] % step == 0,
        f"Accumulator.mma: `a` must be ({sums[0]}, K) and `b` ({sums[1]}, K), with K a multiple of "
        f"{step}; they are {a} and {b}. `tilekit.transpose` exchanges a tile's axes.",
    )
    return range(0, b[1], step)
