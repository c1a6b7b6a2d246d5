"""A warp's moves of 8x8 matrices of 16-bit values between shared memory and MMA registers."""

from typing import Any

from cutlass import Numeric, Uint32

from tilekit import numeric, ptx, target, warp
from tilekit.errors import require, require_one_of
from tilekit.ldst.address import address, ensure_aligned, locate


def _row(call: str, where: Any, index: Any) -> ptx.At:
    warp.require_whole(call)
    row = address(call, locate(call, where, index, 128), "shared", 16)
    ensure_aligned(call, row, 16)
    return ptx.At(row)


def _opcode(call: str, matrices: int, transpose: bool) -> str:
    return ptx.opcode(call, f"sync.aligned.m8n8.x{matrices}", transpose and "trans", "shared.b16")


def ldmatrix(
    ptr: Any,
    matrices: int = 4,
    *,
    index: Any = None,
    transpose: bool = False,
    dtype: type[Numeric] | None = None,
) -> Any:
    """Load 1, 2 or 4 matrices. The whole warp calls. PTX: `ldmatrix`.

    Lane 8 * i + r points at the 16 bytes of row r of matrix i, as it would for `lds128`. Lane l
    gets 32 bits of each matrix: columns 2 * (l % 4) and the next, of row l // 4. The result's
    type is as for `lds`.
    """
    require_one_of("ldmatrix", "matrices", matrices, (1, 2, 4))
    row = _row("ldmatrix", ptr, index)
    words = ptx.emit(_opcode("ldmatrix", matrices, transpose), [Uint32] * matrices, row)
    dtype = dtype or (Uint32 if index is None else ptr.element_type)
    return numeric.bitcast(numeric.vector(words) if matrices > 1 else words, dtype)


def stmatrix(ptr: Any, value: Any, *, index: Any = None, transpose: bool = False) -> None:
    """Store a matrix for each 32 bits of `value`: `ldmatrix` in reverse. PTX: `stmatrix`."""
    row = _row("stmatrix", ptr, index)
    target.SM_90.require("stmatrix")
    words = numeric.registers(value, Uint32)
    require(
        index is None
        or value.dtype is Uint32
        or value.dtype.mlir_type == ptr.element_type.mlir_type,
        f"stmatrix: the tensor does not hold {value.dtype.__name__}. Convert the value first.",
    )
    require(
        len(words) in (1, 2, 4),
        f"stmatrix stores 32, 64 or 128 bits a thread, but the value has {32 * len(words)}.",
    )
    ptx.emit(_opcode("stmatrix", len(words), transpose), row, words)
