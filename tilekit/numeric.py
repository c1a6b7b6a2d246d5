"""Values as bits: what lets one instruction carry any element type."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Numeric, cute

from tilekit.errors import require


def vector(elements: Sequence[Numeric]) -> cute.TensorSSA:
    """Scalars of one type as one vector."""
    dtype = elements[0].dtype
    return cute.TensorSSA(
        cutlass.Vector.from_elements(tuple(elements), dtype), (len(elements),), dtype
    )


def bit_size(value: Any) -> int:
    count: int = 1 if isinstance(value, Numeric) else cute.size(value.shape)
    return count * value.dtype.width


def bitcast(value: Any, dtype: type[Numeric]) -> Any:
    """The bits of a scalar or a vector as `dtype`: a scalar if they make one element.

    The first element has the lowest bits, as it does in memory.
    """
    require(
        isinstance(value, Numeric | cute.TensorSSA) and value.dtype.width > 1,
        f"bitcast: expected a DSL number or vector, not {type(value).__name__}.",
    )
    bits = bit_size(value)
    require(
        bits % dtype.width == 0,
        f"bitcast: {bits} bits are not a whole number of {dtype.__name__} values.",
    )
    if isinstance(value, Numeric):
        if bits == dtype.width:
            return value.bitcast(dtype)
        value = vector([value])
    result = value.bitcast(dtype)
    return result.to_elements()[0] if bits == dtype.width else result


def registers(value: Any, dtype: type[Numeric]) -> list[Numeric]:
    """The bits of a scalar or a vector as a list of `dtype` scalars."""
    result = bitcast(value, dtype)
    return [result] if isinstance(result, Numeric) else list(result.to_elements())
