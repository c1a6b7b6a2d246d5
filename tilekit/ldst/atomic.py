"""Atomic updates of global or shared memory. Each thread calls."""

from dataclasses import dataclass
from typing import Any, Literal

import cutlass
from cutlass import AddressSpace, BFloat16, Numeric, Uint16, Uint32, Uint64, cute

from tilekit import numeric, ptx, target
from tilekit.errors import require
from tilekit.ldst.access import Access
from tilekit.ldst.address import locate
from tilekit.ldst.hints import Scope, choice, scope_modifier
from tilekit.numeric.conversion import HALVES

Order = Literal["relaxed", "acquire", "release", "acq_rel"]

_INTEGERS = {cutlass.Int32: "s32", Uint32: "u32", cutlass.Int64: "s64", Uint64: "u64"}
_FLOATS = {cutlass.Float32: "f32", cutlass.Float64: "f64"}
_BITWISE = {dtype: f"b{dtype.width}" for dtype in _INTEGERS}
_ANY = {dtype: f"b{dtype.width}" for dtype in (*_INTEGERS, *_FLOATS)}
TYPES: dict[str, dict[type[Numeric], str]] = {
    "add": {**_INTEGERS, cutlass.Int64: "u64", **_FLOATS, **HALVES},
    **dict.fromkeys(("min", "max"), _INTEGERS),
    **dict.fromkeys(("and", "or", "xor"), _BITWISE),
    **dict.fromkeys(("exch", "cas"), _ANY),
}
"""For each operation, the element types that it takes, with their names in PTX."""


@dataclass(frozen=True)
class Atomic:
    """`atomic.add` and its kin."""

    op: str

    def __call__(
        self,
        ptr: Any,
        value: Any,
        pred: Any = True,
        *,
        index: Any = None,
        expected: Any = None,
        scope: Scope = "gpu",
        order: Order = "relaxed",
        peer: Any = None,
        fetch: bool = True,
    ) -> Any:
        """Combine `value` into memory, and return what was there. PTX: `atom`, or `red`.

        Args:
            ptr: A pointer, or a tensor together with `index`, as for `ldg` and `lds`.
            value: Of the memory's type. `add` also takes a vector of two Float16 or BFloat16.
            pred: Where it is false, nothing changes and the result is zero.
            expected: For `compare_exchange`: what memory must hold for `value` to replace it.
            scope: The threads among which the update is atomic.
            peer: The rank of the block whose shared memory is meant.
            fetch: If false, returns nothing and does not wait for memory.
        """
        call = f"atomic.{self.op}"
        element = locate(call, ptr, index, None)
        dtype = self._pointee(call, ptr, value) if index is None else ptr.element_type
        require(
            dtype in TYPES[self.op],
            f"{call} takes {', '.join(t.__name__ for t in TYPES[self.op])}, not {dtype.__name__}.",
        )
        require(
            (expected is not None) == (self.op == "cas"),
            f"{call}: `expected` goes with `compare_exchange`, which needs it.",
        )
        require(
            fetch or (order in ("relaxed", "release") and self.op not in ("exch", "cas")),
            f"{call}: an exchange, or an update that acquires, always fetches.",
        )
        require(
            dtype.is_float or not any(isinstance(v, float) for v in (value, expected)),
            f"{call}: the memory holds {dtype.__name__}, but the value is a float.",
        )
        if dtype is BFloat16:
            target.SM_90.require(f"{call} of BFloat16")
        values = [
            dtype(v) if isinstance(v, int | float) else v
            for v in (expected, value)
            if v is not None
        ]
        pair = dtype in HALVES and isinstance(value, cute.TensorSSA) and value.shape == (2,)
        require(
            all(
                getattr(v, "dtype", None) is dtype and (pair or isinstance(v, Numeric))
                for v in values
            ),
            f"{call}: the memory holds {dtype.__name__}, so the value must be one"
            f"{', or a vector of two' * (dtype in HALVES)}.",
        )
        bits = dtype.width * (2 if pair else 1)
        shared = element.memspace == AddressSpace.smem
        access = Access(call, bits, "shared" if shared else "global", ptr, index, pred, peer)
        name = ptx.opcode(
            "atom" if fetch else "red",
            choice(call, "order", order, Order),
            scope_modifier(call, scope),
            access.space,
            self.op,
            dtype in HALVES and "noftz",
            TYPES[self.op][dtype] + "x2" * pair,
        )
        word = (
            dtype
            if self.op == "add" and dtype in _FLOATS
            else {16: Uint16, 32: Uint32, 64: Uint64}[bits]
        )
        operands = [ptx.At(access.address), *(numeric.bitcast(v, word) for v in values)]
        old = ptx.emit(name, *[word] * fetch, *operands, pred=access.pred)
        return numeric.bitcast(old, dtype) if fetch else None

    def _pointee(self, call: str, pointer: cute.Pointer, value: Any) -> type[Numeric]:
        """The DSL's pointers are all signed, so the value says whether an integer is."""
        if isinstance(value, Numeric) and value.dtype.mlir_type == pointer.dtype.mlir_type:
            return value.dtype
        require(
            self.op not in ("min", "max") or pointer.dtype not in _INTEGERS,
            f"{call}: a pointer does not say whether its integers are signed. Pass a typed value "
            "of their width, such as Uint32(1), or a tensor and an index.",
        )
        return pointer.dtype


add = Atomic("add")
minimum = Atomic("min")
maximum = Atomic("max")
bitwise_and = Atomic("and")
bitwise_or = Atomic("or")
bitwise_xor = Atomic("xor")
exchange = Atomic("exch")
compare_exchange = Atomic("cas")
