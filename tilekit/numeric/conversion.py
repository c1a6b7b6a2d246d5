"""Conversions between number types, the 8-bit floats among them."""

from typing import Any

import cutlass
from cutlass import Float16, Float32, Numeric, Uint16, Uint32, cute

from tilekit import ptx, target
from tilekit.errors import require
from tilekit.numeric.bits import elements, registers, shaped_like, vector

HALVES: dict[type[Numeric], str] = {Float16: "f16", cutlass.BFloat16: "bf16"}
FLOAT8: dict[type[Numeric], str] = {cutlass.Float8E4M3FN: "e4m3", cutlass.Float8E5M2: "e5m2"}


def convert(value: Any, dtype: type[Numeric]) -> Any:
    """A number or a vector as `dtype`, with floats rounded to nearest. PTX: `cvt`.

    Going to 16 bits, infinities stay infinite. Going to an 8-bit float, whatever is too large
    becomes the largest finite value.
    """
    require(
        isinstance(value, Numeric | cute.TensorSSA) and isinstance(dtype, cutlass.NumericMeta),
        f"convert: expected a DSL number or vector and a DSL type, not {value!r} and {dtype!r}.",
    )
    if value.dtype is dtype:
        return value
    if value.dtype in FLOAT8:
        name = f"cvt.rn.f16x2.{FLOAT8[value.dtype]}x2"
        halves = [
            ptx.emit(name, Uint32, *registers(vector(p), Uint16), pure=True) for p in _pairs(value)
        ]
        return convert(shaped_like(value, registers(vector(halves), Float16)), dtype)
    if dtype in FLOAT8:
        name = f"cvt.rn.satfinite.{FLOAT8[dtype]}x2.f32"
        pairs = _pairs(value.to(Float32))
        packed = [ptx.emit(name, Uint16, high, low, pure=True) for low, high in pairs]
        return shaped_like(value, registers(vector(packed), dtype))
    return value.to(dtype)


def _pairs(value: Any) -> list[list[Numeric]]:
    """The hardware converts 8-bit floats two at a time. An odd last one is doubled."""
    target.SM_89.require("Converting an 8-bit float")
    scalars = elements(value)
    return [[scalars[i], scalars[min(i + 1, len(scalars) - 1)]] for i in range(0, len(scalars), 2)]
