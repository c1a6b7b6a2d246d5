"""What loads and stores of every width and address space have in common."""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Numeric, Uint8, Uint16, Uint32, cute

from tilekit import _dsl, cluster, numeric, ptx, target, trace
from tilekit.errors import refusal, require
from tilekit.ldst.address import (
    Space,
    address,
    ensure_aligned,
    ensure_allocated,
    ensure_inside,
    locate,
)


class Access:
    """One access of `bits` bits, checked, and ready to be emitted with any modifiers."""

    def __init__(
        self,
        call: str,
        bits: int,
        space: Space,
        where: Any,
        index: Any,
        pred: Any,
        peer: Any = None,
    ) -> None:
        self.call, self.bits, self.pred = call, bits, predicate(call, pred)
        self.pointer = locate(call, where, index, bits)
        self.typed = isinstance(where, cute.Tensor)
        self.element: Any = where.element_type if self.typed else where.dtype
        # Before sm_100, 256 bits take two instructions.
        self.instruction_bits = bits if bits < 256 or target.SM_100 else 128
        self.address = address(call, self.pointer, space, self.instruction_bits // 8)
        ensure_aligned(call, self.address, self.instruction_bits // 8, self.pred)
        ensure_inside(call, where, index, bits, self.pred)
        if space == "shared":
            ensure_allocated(call, self.address, bits // 8, self.pred)
        self.space: str = space
        if peer is not None:
            require(space == "shared", f"{call}: `peer` goes with shared memory.")
            self.address, self.space = (
                cluster.peer_address(call, self.address, peer),
                "shared::cluster",
            )
            trace.at_entry("peers have started", cluster.sync)
        self.word: Any = {8: Uint8, 16: Uint16}.get(bits, Uint32)
        self.words = self.instruction_bits // self.word.width
        self.suffix = ptx.opcode(self.words > 1 and f"v{self.words}", f"b{self.word.width}")

    def _addresses(self) -> list[ptx.At]:
        steps = range(0, self.bits // 8, self.instruction_bits // 8)
        return [ptx.At(self.address + step if step else self.address) for step in steps]

    def load(self, opcode: str, dtype: Any, *extra: Any) -> Any:
        dtype = dtype or (self.element if self.typed else self.word)
        require(
            isinstance(dtype, cutlass.NumericMeta) and 1 < dtype.width <= self.bits,
            f"{self.call}: `dtype` must be a DSL number type of at most {self.bits} bits, "
            f"not {dtype}.",
        )
        register = Uint16 if self.word is Uint8 else self.word  # PTX has no 8-bit registers.
        outputs = [register] * self.words if self.words > 1 else register
        words: list[Numeric] = []
        for at in self._addresses():
            loaded = ptx.emit(f"{opcode}.{self.suffix}", outputs, at, *extra, pred=self.pred)
            words += loaded if self.words > 1 else [self.word(loaded)]
        return numeric.bitcast(numeric.vector(words) if len(words) > 1 else words[0], dtype)

    def store(self, opcode: str, value: Any, *extra: Any) -> None:
        words = numeric.registers(self._checked_value(value), self.word)
        for i, at in enumerate(self._addresses()):
            part = words[i * self.words : (i + 1) * self.words]
            operand = part if self.words > 1 else Uint16(part[0]) if self.bits == 8 else part[0]
            ptx.emit(f"{opcode}.{self.suffix}", at, operand, *extra, pred=self.pred)

    def _checked_value(self, value: Any) -> Any:
        value = self._as_dsl(value)
        name, bits = value.dtype.__name__, numeric.bit_size(value)
        require(
            bits == self.bits and value.dtype is not Boolean,
            f"{self.call} stores {self.bits} bits, but the value has {bits} "
            f"({bits // value.dtype.width} x {name}). Convert it, or use the store of that width.",
        )
        require(
            not self.typed
            or value.dtype is self.word
            or value.dtype.mlir_type == self.element.mlir_type,
            f"{self.call}: the tensor holds {self.element.__name__}, but the value is {name}. "
            f"Convert it with `.to({self.element.__name__})`, or store through a pointer.",
        )
        return value

    def _as_dsl(self, value: Any) -> Any:
        if isinstance(value, Numeric | cute.TensorSSA):
            return value
        if isinstance(value, cute.Tensor):
            return value.load()
        if isinstance(value, cutlass.Vector):
            return numeric.vector(value.to_elements())
        if _dsl.is_raw_value(value):
            return cutlass.as_numeric(value)
        if isinstance(value, tuple | list) and value:
            elements = [self.element(x) if type(x) in (int, float) else x for x in value]
            if all(isinstance(x, Numeric) and x.dtype is elements[0].dtype for x in elements):
                return numeric.vector(elements)
        elif type(value) is float:
            fits = self.element.is_float and (self.typed or self.element.width == self.bits)
            return (self.element if fits else Float32)(value)
        elif type(value) is int:
            if self.typed and self.element.is_float:
                return self.element(value)
            width = self.word.width
            require(
                -(1 << width - 1) <= value < 1 << width,
                f"{self.call}: {value} does not fit in {width} bits.",
            )
            return self.word(value % (1 << width))
        raise refusal(
            f"{self.call}: the value must be a number, a vector, a register tensor or a tuple of "
            f"numbers of one type, not {value!r}."
        )


def predicate(call: str, pred: Any) -> Any:
    """True, or a DSL Boolean. A number counts as true if it is not zero."""
    if isinstance(pred, int | float):
        return True if pred else Boolean(False)
    if _dsl.is_raw_value(pred) and not isinstance(pred, cutlass.Vector):
        pred = cutlass.as_numeric(pred)
    require(
        isinstance(pred, Numeric),
        f"{call}: `pred` must be a Boolean or a number, not {type(pred).__name__}.",
    )
    return pred if isinstance(pred, Boolean) else pred != 0
