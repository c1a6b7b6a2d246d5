"""The MMA of one warp on operands in registers, which every target has."""

from cutlass import Numeric, Uint32, cute

from tilekit import numeric, ptx, target, warp
from tilekit.errors import require
from tilekit.mma.operands import register_type, type_names


def warp_mma(a: cute.TensorSSA, b: cute.TensorSSA, c: cute.TensorSSA) -> cute.TensorSSA:
    """`a @ b.T + c` for `a` of 16 rows and `b` of 8. The whole warp calls. PTX: `mma.sync`.

    A thread has 128 bits of `a` and 64 of `b` for 32 bytes of K, or half that for 16 bytes. Both
    are as `ldmatrix` gives them: for each 16 bytes of K, `a` has rows 0 to 7 and then 8 to 15.
    `c` and the result have 4 values, laid out as a `Fragment`. 32-bit floats are read as tf32.
    """
    call = "warp_mma"
    warp.require_whole(call)
    require(
        all(isinstance(x, cute.TensorSSA | Numeric) for x in (a, b, c)),
        f"{call}: expected three vectors of DSL numbers.",
    )
    sums, left, right = type_names(call, c.dtype, a.dtype, b.dtype)
    bits, float8 = numeric.bit_size(a), left.startswith("e")
    require(
        bits in ((128,) if float8 else (64, 128))
        and (2 * numeric.bit_size(b), len(numeric.elements(c))) == (bits, 4),
        f"{call}: a thread has 128 bits of `a`, 64 of `b` and 4 values of `c`"
        f"{'' if float8 else ', or half as much of `a` and `b`'}; these have {bits} bits, "
        f"{numeric.bit_size(b)} bits and {len(numeric.elements(c))} values.",
    )
    if float8:
        target.SM_89.require(f"{call} of 8-bit floats")
    register = register_type(c.dtype)
    addends = numeric.registers(c, register)
    name = (
        f"mma.sync.aligned.m16n8k{2 * bits // a.dtype.width}.row.col.{sums}.{left}.{right}.{sums}"
    )
    factors = [numeric.registers(factor, Uint32) for factor in (a, b)]
    results = ptx.emit(name, [register] * len(addends), *factors, addends)
    return numeric.bitcast(numeric.vector(results), c.dtype)
