"""128-bit vectors that start between multiples of 16 bytes."""

import itertools
from typing import Any

from cutlass import Int32, Uint32, cute, select_

from tilekit import numeric, ptx
from tilekit.ldst.global_memory import ldg128


def shifted(low: cute.TensorSSA, high: cute.TensorSSA, nbytes: Int32) -> cute.TensorSSA:
    """The four words that start `nbytes` into two vectors. Registers have no run-time index."""
    words = numeric.registers(low, Uint32) + numeric.registers(high, Uint32)
    for step in 2, 1:
        moves = nbytes & 4 * step != 0
        words = [Uint32(select_(moves, *pair)) for pair in zip(words[step:], words, strict=False)]
    pairs = itertools.pairwise(words)
    return numeric.vector(
        [ptx.emit("shf.r.wrap.b32", Uint32, *p, 8 * nbytes, pure=True) for p in pairs]
    )


def ldg128_unaligned(ptr: cute.Pointer, pred: Any = True) -> cute.TensorSSA:
    """Load 128 bits of the pointer's type from any address. Each thread calls. PTX: `ld.global`.

    It reads the one or two aligned vectors that they lie in, so up to 15 bytes on either side.
    """
    skew = Int32(ptr.toint()) & 15
    first = cute.make_ptr(Uint32, ptr.toint() & -16, ptr.memspace, assumed_align=16)
    low, high = ldg128(first, pred), ldg128(first + 4, (skew != 0) & pred)
    return numeric.bitcast(shifted(low, high, skew), ptr.dtype)
