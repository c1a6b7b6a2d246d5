"""Float16 and BFloat16 arithmetic on vectors, two elements to an instruction, rounded once.

After the first operand, a Python number stands for a vector.
"""

from typing import Any

from cutlass import BFloat16, Float16, Numeric, Uint32, cute

from tilekit import ptx, target
from tilekit.errors import require, require_constant, require_one_of, require_type
from tilekit.numeric.bits import bitcast, map_words
from tilekit.numeric.conversion import HALVES

_BF16_ONES, _BF16_NEGATIVE_ZEROS = 0x3F803F80, 0x80008000


def _apply(op: str, *values: Any) -> cute.TensorSSA:
    call, first = f"packed.{op}", values[0]
    if isinstance(first, cute.TensorSSA):
        values = tuple(
            cute.full_like(first, v) if isinstance(v, int | float) else v for v in values
        )
    require(
        all(
            isinstance(v, cute.TensorSSA) and (v.dtype, v.shape) == (first.dtype, first.shape)
            for v in values
        )
        and first.dtype in HALVES,
        f"{call}: expected vectors of one shape, all Float16 or all BFloat16.",
    )

    def word(*words: Numeric) -> Numeric:
        name, operands = op, list(words)
        if first.dtype is BFloat16 and not target.SM_90 and op in ("add", "mul"):
            # Before sm_90, fma is the only arithmetic on bf16. These forms of it are exact.
            a, b = words
            name = "fma"
            operands = (
                [a, Uint32(_BF16_ONES), b] if op == "add" else [a, b, Uint32(_BF16_NEGATIVE_ZEROS)]
            )
        rounding = name not in ("min", "max") and "rn"
        return ptx.emit(
            ptx.opcode(name, rounding, f"{HALVES[first.dtype]}x2"), Uint32, *operands, pure=True
        )

    return map_words(call, word, *values)


def add(a: cute.TensorSSA, b: cute.TensorSSA | float) -> cute.TensorSSA:
    """PTX: `add.rn.f16x2`, `add.rn.bf16x2`."""
    return _apply("add", a, b)


def mul(a: cute.TensorSSA, b: cute.TensorSSA | float) -> cute.TensorSSA:
    """PTX: `mul.rn.f16x2`, `mul.rn.bf16x2`."""
    return _apply("mul", a, b)


def fma(a: cute.TensorSSA, b: cute.TensorSSA | float, c: cute.TensorSSA | float) -> cute.TensorSSA:
    """`a * b + c`. PTX: `fma.rn.f16x2`, `fma.rn.bf16x2`."""
    return _apply("fma", a, b, c)


def minimum(a: cute.TensorSSA, b: cute.TensorSSA | float) -> cute.TensorSSA:
    """A number wins over a NaN. PTX: `min.f16x2`, `min.bf16x2`."""
    return _apply("min", a, b)


def maximum(a: cute.TensorSSA, b: cute.TensorSSA | float) -> cute.TensorSSA:
    """A number wins over a NaN. PTX: `max.f16x2`, `max.bf16x2`."""
    return _apply("max", a, b)


def unpack4(
    values: cute.TensorSSA, nibble: int, dtype: type[Numeric], zero: int = 0
) -> cute.TensorSSA:
    """That unsigned 4-bit field of each 16-bit value, less `zero`, as exact Float16 or BFloat16.

    Field 0 is the lowest. PTX: `shr`, `lop3`, `add`.
    """
    call = "packed.unpack4"
    require_type(call, "values", values, cute.TensorSSA)
    require_one_of(call, "dtype", dtype, HALVES)
    require(
        values.dtype.width == 16,
        f"{call}: `values` are {values.dtype.__name__}. View the weights as 16-bit integers.",
    )
    require_constant(call, "nibble", nibble, 0, 3)
    require_constant(call, "zero", zero, 0, 15)
    # The field becomes the low bits of the power of two whose last place is worth 1.
    power, bits = (1024, 0x64006400) if dtype is Float16 else (128, 0x43004300)

    def word(pair: Numeric) -> Numeric:
        return ptx.emit("lop3.b32", Uint32, pair >> 4 * nibble, 0x000F000F, bits, 0xEA, pure=True)

    return add(bitcast(map_words(call, word, values), dtype), -(power + zero))
