"""Float16 and BFloat16 arithmetic on vectors, two elements to an instruction, rounded once."""

from typing import Any

from cutlass import BFloat16, Numeric, Uint32, cute

from tilekit import ptx, target
from tilekit.errors import require
from tilekit.numeric.bits import map_words
from tilekit.numeric.conversion import HALVES

_BF16_ONES, _BF16_NEGATIVE_ZEROS = 0x3F803F80, 0x80008000


def _apply(op: str, *values: Any) -> cute.TensorSSA:
    call, first = f"packed.{op}", values[0]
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


def add(a: cute.TensorSSA, b: cute.TensorSSA) -> cute.TensorSSA:
    """PTX: `add.rn.f16x2`, `add.rn.bf16x2`."""
    return _apply("add", a, b)


def mul(a: cute.TensorSSA, b: cute.TensorSSA) -> cute.TensorSSA:
    """PTX: `mul.rn.f16x2`, `mul.rn.bf16x2`."""
    return _apply("mul", a, b)


def fma(a: cute.TensorSSA, b: cute.TensorSSA, c: cute.TensorSSA) -> cute.TensorSSA:
    """`a * b + c`. PTX: `fma.rn.f16x2`, `fma.rn.bf16x2`."""
    return _apply("fma", a, b, c)


def minimum(a: cute.TensorSSA, b: cute.TensorSSA) -> cute.TensorSSA:
    """A number wins over a NaN. PTX: `min.f16x2`, `min.bf16x2`."""
    return _apply("min", a, b)


def maximum(a: cute.TensorSSA, b: cute.TensorSSA) -> cute.TensorSSA:
    """A number wins over a NaN. PTX: `max.f16x2`, `max.bf16x2`."""
    return _apply("max", a, b)
