"""Values as bits: what lets one instruction carry any element type."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Numeric, cute

from tilekit.errors import require


def vector(scalars: Sequence[Numeric]) -> cute.TensorSSA:
    """Scalars of one type as one vector."""
    dtype = getattr(scalars[0], "dtype", None) if scalars else None
    require(
        dtype and all(isinstance(x, Numeric) and x.dtype is dtype for x in scalars),
        "vector: expected DSL numbers of one type.",
    )
    return cute.TensorSSA(
        cutlass.Vector.from_elements(tuple(scalars), dtype), (len(scalars),), dtype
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
    require(isinstance(dtype, cutlass.NumericMeta), f"bitcast: {dtype} is not a DSL number type.")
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
    return elements(bitcast(value, dtype))


def elements(value: Any) -> list[Numeric]:
    """A scalar or a vector as a list of scalars."""
    return [value] if isinstance(value, Numeric) else list(value.to_elements())


def part(values: cute.TensorSSA, first: int, count: int) -> cute.TensorSSA:
    """`count` values from `first` on. Unlike a slice, it still works once QuACK is imported."""
    flat = values.reshape((cute.size(values.shape),))
    sliced = cutlass.Vector.__getitem__(flat, slice(first, first + count))
    return cute.TensorSSA(sliced, (count,), values.dtype)


def shaped_like(value: Any, scalars: Sequence[Numeric]) -> Any:
    """The first of `scalars`, as many as `value` has, in its form."""
    if isinstance(value, Numeric):
        return scalars[0]
    return vector(scalars[: cute.size(value.shape)]).reshape(value.shape)


def map_words(call: str, function: Callable[..., Numeric], *values: Any) -> Any:
    """Apply a function of 32-bit words to like scalars or vectors, padded if need be."""
    first = values[0]
    dtype, count = first.dtype, bit_size(first) // first.dtype.width
    require(dtype.width >= 8, f"{call}: convert the {dtype.__name__} to 8 bits or more first.")
    padding = -count % max(1, 32 // dtype.width)

    def words(value: Any) -> list[Numeric]:
        if padding:
            scalars = elements(value)
            value = vector(scalars + scalars[:1] * padding)
        return registers(value, cutlass.Uint32)

    results = [function(*column) for column in zip(*map(words, values), strict=True)]
    return shaped_like(first, registers(vector(results), dtype))
