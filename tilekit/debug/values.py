"""What PTX's integer instructions compute in every thread of a block, as far as can be known.

A run-time value that a whole warp shares, such as an argument or a block index, is given several
trial values at once. What comes out the same in all trials does not depend on it.
"""

import math
import operator
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from tilekit.debug.listing import Instruction, names_in
from tilekit.target import WARP

# Zero, a multiple of all the banks, and numbers without a pattern.
_TRIAL_FACTORS = np.array([0, 128, 2, 1, 1, 1, 1, 1])[:, None]
TRIALS = len(_TRIAL_FACTORS)
_INTEGER = re.compile(r"[bsu]\d+$|pred$")
_FLOAT = re.compile(r"b?f\d|tf32|u?e\dm\d|[su]16x2")
_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_SHARED_BY_A_BLOCK = ("%ctaid", "%nctaid", "%ntid", "%cluster", "%ncluster", "%smid", "%nsmid")


@dataclass(frozen=True, eq=False)
class Value:
    """One register of every thread."""

    bits: np.ndarray
    """By trial and thread."""
    exact: np.ndarray
    """By thread: whether no run-time value went into it."""
    data: bool = False
    """Whether it comes from something unknown that differs between lanes, such as loaded data."""

    def could_be(self, truth: bool) -> np.ndarray:
        return ~self.exact | ((self.bits[0] != 0) == truth)


def _cut(bits: np.ndarray, kind: str) -> np.ndarray:
    """The number that a register holds when it is read as a type such as `s32`."""
    spare = 63 if kind == "pred" else 64 - int(kind[1:])
    return bits << spare >> spare if kind[0] == "s" or not spare else bits & (1 << 64 - spare) - 1


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


def _permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
    both, result = b << 32 | a, np.zeros_like(a)
    for i in range(4):
        byte = both >> 8 * (selector >> 4 * i & 7) & 255
        result |= np.where(selector >> 4 * i & 8, (byte >> 7) * 255, byte) << 8 * i
    return result


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mov", "cvt", "cvta"), np.positive),
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "div": _divide,
    "rem": lambda a, b: a - _divide(a, b) * b,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    "bfi": lambda a, b, start, n: b & ~((1 << n) - 1 << start) | (a & (1 << n) - 1) << start,
    "prmt": _permute,
}


class Threads:
    """The threads of a block, padded to whole warps."""

    def __init__(self, block: Sequence[int] | None) -> None:
        count = math.prod(block or [WARP])
        self.index = np.arange(-(-count // WARP) * WARP)
        self.present = self.index < count
        self._special = {"%laneid": self.index % WARP, "WARP_SZ": WARP}
        for i, axis in enumerate("xyz" if block else ""):
            assert block
            self._special[f"%tid.{axis}"] = self.index // math.prod(block[:i]) % block[i]
            self._special[f"%ntid.{axis}"] = block[i]

    def constant(self, number: Any) -> Value:
        bits = np.broadcast_to(np.asarray(number, np.int64), (TRIALS, self.index.size))
        return Value(bits, np.ones_like(self.present))

    def _unknown(self, name: str, data: bool = False) -> Value:
        """Trial values: the same ones whenever they are asked for by this name."""
        random = np.random.default_rng(zlib.crc32(name.encode()))
        trials = _TRIAL_FACTORS * random.integers(1, 1024, (TRIALS, self.index.size if data else 1))
        return Value(self.constant(trials).bits, np.zeros_like(self.present), data)

    def read(self, operand: str, registers: Mapping[str, Value]) -> Value:
        """A register, a literal, or a sum of those as in an address."""
        if operand in registers:
            return registers[operand]
        if operand.startswith("!"):
            value = self.read(operand[1:], registers)
            return replace(value, bits=~value.bits & 1)
        if "+" in operand:
            terms = [self.read(term.strip(), registers) for term in operand.split("+")]
            return _derived(sum(term.bits for term in terms), terms)
        if literal := re.fullmatch(r"(-?(?:0x[\da-fA-F]+|[1-9]\d*|0))U?", operand):
            return self.constant((int(literal[1], 0) + 2**63) % 2**64 - 2**63)
        if operand in self._special:
            return self.constant(self._special[operand])
        if "_shmem_" in operand:  # Where a buffer starts only rotates the banks.
            return self.constant(0)
        shared = operand.startswith(_SHARED_BY_A_BLOCK) or "_param_" in operand
        return self._unknown(operand, data=not shared)

    def execute(
        self, instruction: Instruction, registers: Mapping[str, Value], active: np.ndarray
    ) -> list[Value]:
        """The values of an instruction's outputs."""
        name, modifiers, outputs = instruction.name, instruction.modifiers, instruction.outputs
        sources = [part.strip() for o in instruction.operands[1:] for part in _parts(o)]
        inputs = [self.read(source, registers) for source in sources]
        kinds = [modifier for modifier in modifiers if _INTEGER.match(modifier)]
        known: list[Value] = []
        if name == "ld":
            if "local" not in modifiers and _is_uniform(inputs[0]):
                known = [self._unknown(f"{sources[0]} {i}") for i in range(len(outputs))]
        elif name == "elect":
            leaders = np.repeat(active.reshape(-1, WARP).argmax(1), WARP)
            known = [self.constant(leaders), self.constant(self.index % WARP == leaders)]
        elif name == "shfl":
            known = self._shuffle(instruction, *inputs[:3])
        elif name in ("vote", "redux"):
            known = [self._unknown(outputs[0])]
        elif name == "mov" and len(inputs) != len(outputs):
            known = _repack(inputs, len(outputs), int(instruction.opcode[-2:]))
        elif kinds and not any(_FLOAT.match(m) or m in ("sat", "relu") for m in modifiers):
            known = _calculate(name, modifiers, kinds, inputs)
            if name == "setp" and known and _is_uniform(known[0]) and not known[0].exact.any():
                # Trial values would hardly ever make an equality true.
                outcome = self._unknown(outputs[0])
                known = [replace(outcome, bits=outcome.bits & 1)]
        return known + [self._unknown(output, data=True) for output in outputs[len(known) :]]

    def _shuffle(
        self, shuffle: Instruction, value: Value, lane: Value, clamp: Value
    ) -> list[Value]:
        mode, own = shuffle.modifiers[1], self.index % WARP
        if not (clamp.exact.all() and (clamp.bits == (0 if mode == "up" else WARP - 1)).all()):
            return []
        if mode == "idx" and value.data and _is_uniform(lane):
            return [self._unknown(shuffle.outputs[0])]
        step = lane.bits % WARP
        source = {"idx": step, "bfly": own ^ step, "up": own - step, "down": own + step}[mode]
        source = self.index - own + np.where((source >= 0) & (source < WARP), source, own)
        moved = replace(value, exact=value.exact[source[0]])
        return [_derived(np.take_along_axis(value.bits, source, 1), [moved, lane])]


def _parts(operand: str) -> list[str]:
    return operand[1:-1].split(",") if operand[0] in "[{" else [operand]


def _derived(bits: Any, inputs: Sequence[Value]) -> Value:
    exact = reduce(operator.and_, (value.exact for value in inputs))
    return Value(bits, exact, any(value.data for value in inputs))


def _is_uniform(value: Value) -> bool:
    warps = value.bits.reshape(TRIALS, -1, WARP)
    return not value.data and bool((warps == warps[..., :1]).all())


def _repack(inputs: Sequence[Value], outputs: int, width: int) -> list[Value]:
    """A `mov` that joins registers, or splits one."""
    step = width // len(inputs)
    whole = sum(_cut(value.bits, f"b{step}") << i * step for i, value in enumerate(inputs))
    return [_derived(whole >> i * width // outputs, inputs) for i in range(outputs)]


def _calculate(
    name: str, modifiers: list[str], kinds: list[str], inputs: list[Value]
) -> list[Value]:
    """The result of integer arithmetic, or nothing for an instruction that is not modelled."""
    kind = kinds[-1]
    width = 1 if kind == "pred" else int(kind[1:])
    numbers = [_cut(value.bits, kind) for value in inputs] if width <= 64 else []
    if not numbers or "cc" in modifiers:
        return []
    if name in ("mul", "mad"):
        a, b = numbers[:2]
        if "hi" in modifiers:
            bits = (a.astype(object) * b.astype(object) >> width).astype(np.int64)
        else:
            bits = a * b
        bits = bits + inputs[2].bits if name == "mad" else bits
    elif name == "setp" and len(inputs) == 2:
        a, b = numbers if kind[0] == "s" else (number.astype(np.uint64) for number in numbers)
        bits = getattr(operator, _COMPARISONS.get(modifiers[0], modifiers[0]))(a, b)
    elif name == "bfe":
        a, start, length = numbers
        bits = a >> start & (1 << length) - 1
        bits = bits << 64 - length >> 64 - length if kind[0] == "s" else bits
    elif name == "shr" and kind[0] != "s":
        bits = numbers[0].astype(np.uint64) >> numbers[1].astype(np.uint64)
    elif name in _ARITHMETIC and (name != "prmt" or len(modifiers) == 1):
        if name == "selp":
            numbers[2] &= 1
        bits = _ARITHMETIC[name](*numbers)
    else:
        return []
    bits = bits.astype(np.int64)
    result = _derived(
        bits if "wide" in modifiers or name == "setp" else _cut(bits, kinds[0]), inputs
    )
    if kind == "pred" and name in ("and", "or"):  # One side can settle it.
        settled = ~(inputs[0].could_be(name == "and") & inputs[1].could_be(name == "and"))
        result = replace(result, exact=result.exact | settled)
    return [result]


def sources_of(instruction: Instruction) -> list[str]:
    """The names that an instruction's outputs depend on."""
    return names_in(" ".join([instruction.guard or "", *instruction.operands[1:]]))
