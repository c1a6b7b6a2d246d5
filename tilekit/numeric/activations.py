"""Activations of Float32 vectors, each in as few instructions as it can take."""

import math

from cutlass import Float32, cute

from tilekit import ptx
from tilekit.errors import require
from tilekit.numeric.bits import elements, shaped_like


def _each(opcode: str, x: cute.TensorSSA, *others: str) -> cute.TensorSSA:
    require(
        x.dtype is Float32,
        f"exp2, relu, gelu and silu take Float32 values, not {x.dtype.__name__}. Convert them.",
    )
    return shaped_like(x, [ptx.emit(opcode, Float32, v, *others, pure=True) for v in elements(x)])


def exp2(x: cute.TensorSSA) -> cute.TensorSSA:
    """2 to the power `x`, to within 2 ulp, and 0 below 2^-126. PTX: `ex2.approx.ftz`."""
    return _each("ex2.approx.ftz.f32", x)


def relu(x: cute.TensorSSA) -> cute.TensorSSA:
    """`max(x, 0)`, which keeps a NaN, as torch's does. PTX: `max.NaN`."""
    return _each("max.NaN.f32", x, "0.0")


def gelu(x: cute.TensorSSA) -> cute.TensorSSA:
    """GELU in its tanh form, to within 2^-11 of `x`. PTX: `tanh.approx`."""
    scale, half = math.sqrt(2 / math.pi), 0.5 * x
    return half * _each("tanh.approx.f32", x * (x * x * (0.044715 * scale) + scale)) + half


def silu(x: cute.TensorSSA) -> cute.TensorSSA:
    """`x * sigmoid(x)`, to within 2^-11 of `x`. PTX: `tanh.approx`."""
    half = 0.5 * x
    return half * _each("tanh.approx.f32", half) + half
