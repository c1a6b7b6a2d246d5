"""Reading PTX: the instructions that one thread meets, with their integer operands folded.

Nothing is executed. There is no memory and no floating point, so a value that depends on either
is None, and a branch on such a value is an error.
"""

import operator
import re
from dataclasses import dataclass
from functools import cache
from itertools import repeat

SHARED_BASE = 1024
TMEM_BASE = 4096
"""What any word of shared memory reads as. No real column is this high, so its absence shows."""
_PEER_SHIFT = 24

_ARITHMETIC = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max},
    **dict.fromkeys(("mov", "cvt", "cvta", "shfl"), lambda value, *_: value),
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: int(a / b),
    "selp": lambda a, b, first: a if first else b,
    "bfe": lambda value, start, bits: value >> start & (1 << bits) - 1,
    "mapa": lambda address, peer: peer + 1 << _PEER_SHIFT | address,
}


@dataclass(frozen=True)
class Step:
    """An instruction. An operand in brackets or braces is a tuple, unless it has one element."""

    opcode: str
    operands: tuple

    def __contains__(self, pattern):
        return bool(re.search(pattern, self.opcode))


def named(steps, pattern):
    return [step for step in steps if pattern in step]


def located(address, rank):
    """The block and the offset that a shared address names in block `rank`."""
    peer, offset = divmod(address, 1 << _PEER_SHIFT)
    return peer - 1 if peer else rank, offset


@cache
def _parse(ptx):
    """The statements, as (guard, opcode, operands), and where each label points."""
    body = re.sub(r"//.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    body = re.sub(r"wait: (\S+) done,([^;]*;).*?out:", r"\1 \2", body)  # A spin is one step.
    statements, labels = [], {}
    for text in body.split(";"):
        prefix, text = re.fullmatch(r"((?:[\s{}]|[$\w]+:\s)*)(.*)", text, re.DOTALL).groups()
        labels |= dict.fromkeys(re.findall(r"[$\w]+", prefix), len(statements))
        if found := re.match(r"(?:@(\S+)\s+)?([a-z]\S*)(.*)", text, re.DOTALL):
            operands = re.findall(r"\[.*?\]|\{.*?\}|[^,\s]+", found[3])
            operands = [re.findall(r"[^\s,|{}\[\]]+", operand) for operand in operands]
            statements.append((found[1], found[2], operands))
    return statements, labels


@cache
def _fold(opcode, sources):
    """The result of an integer instruction; None for any other."""
    name, *modifiers = opcode.split(".")
    types = re.findall(r"\.([bsu])(\d+)", opcode.replace(".pred", ".b1"))
    if None in sources or not types or re.search(r"\.b?f\d|mad\.hi\.", opcode):
        return None
    kind, bits = types[-1][0], int(types[-1][1])
    half = (kind == "s") << bits - 1
    sources = [(value + half) % (1 << bits) - half for value in sources]
    if name == "setp":
        return int(getattr(operator, modifiers[0])(*sources))
    if name not in _ARITHMETIC:
        return None
    result = _ARITHMETIC[name](*sources) >> bits * ("hi" in modifiers)
    return result % (1 << int(types[0][1]) * (1 + ("wide" in modifiers)))


@cache
def _literal(token):
    return int(token.rstrip("U"), 0) if re.fullmatch(r"-?(\d+|0x\w+?)U?", token) else None


def _fast_divisor(name, divisor):
    """Its fields in a parameter: itself, and the multiplier and shifts of Granlund's division."""
    bits = (divisor - 1).bit_length()
    multiplier = ((1 << bits) - divisor << 32) // divisor + 1
    shifts = min(bits, 1), max(bits - 1, 0)
    return {name: [divisor], f"{name}+4": [multiplier], f"{name}+8": shifts}


def walk(ptx, thread=0, *, rank=0, blocks=1, integers=(), divisors=(), extent=None):
    """The steps of one thread in a grid of one cluster. Lane 0 is the one elected.

    `integers` are the kernel's 32-bit parameters, `divisors` its last fast divisors, and `extent`
    is every dynamic side of a tensor. A tensor map folds to its number among the kernel's maps.
    """
    statements, labels = _parse(ptx)
    names = re.findall(r"\.param \.u32 (\w+)", ptx)
    parameters = {name: [value] for name, value in zip(names, integers, strict=False)}
    names = re.findall(r"\.param \.align 4 \.b8 (\w+)\[12\]", ptx)
    for name, divisor in zip(reversed(names), reversed(divisors), strict=False):
        parameters |= _fast_divisor(name, divisor)
    known = {name: i for i, name in enumerate(re.findall(r"\.param \.align 64 \.b8 (\w+)", ptx))}
    known |= {"__dynamic_shmem__0": SHARED_BASE, "%tid.x": thread, "%laneid": thread % 32}
    known |= dict.fromkeys(("%ctaid.x", "%cluster_ctaid.x", "%cluster_ctarank"), rank)
    known |= dict.fromkeys(("%tid.y", "%tid.z", "%ctaid.y", "%cluster_ctaid.y"), 0)
    known["%nctaid.x"] = blocks

    def value(token):
        if _literal(token) is not None:
            return _literal(token)
        base, _, offset = token.partition("+")
        return None if known.get(base) is None else known[base] + int(offset or 0)

    steps, position = [], 0
    while statements[position][1] != "ret":
        guard, opcode, operands = statements[position]
        position += 1
        if guard:
            condition = known[guard.lstrip("!")]
            assert condition is not None or not opcode.startswith("bra"), f"{guard} is unknown"
            if condition == guard.startswith("!"):
                continue
        values = [tuple(map(value, tokens)) for tokens in operands]
        values = [group[0] if len(group) == 1 else group for group in values]
        name, results = opcode.split(".")[0], operands[0] if operands else []
        if name == "bra":
            position = labels[results[0]]
        elif name == "elect":
            known[results[1]] = int(thread % 32 == 0)
        elif opcode.startswith("ld.param"):
            known |= zip(results, parameters.get(operands[1][0], repeat(extent)), strict=False)
        elif name == "mov" and len(results) == 2:
            halves = (None, None) if values[1] is None else divmod(values[1], 1 << 32)
            known[results[1]], known[results[0]] = halves
        elif name == "mov" and isinstance(values[1], tuple):
            low, high = values[1][:2]
            known[results[0]] = None if None in values[1] else high << int(opcode[5:]) // 2 | low
        elif name in _ARITHMETIC or name == "setp":
            known[results[0]] = _fold(opcode, tuple(values[1:]))
        elif opcode.startswith("tcgen05.ld"):
            # Each word gets a label of its own, so that it can be followed to its store.
            words = tuple(range(len(steps) << 8, (len(steps) << 8) + len(results)))
            known |= zip(results, words, strict=True)
            steps.append(Step(opcode, (words, values[1])))
        else:
            steps.append(Step(opcode, tuple(values)))
            if opcode == "ld.shared.b32":
                known[results[0]] = TMEM_BASE
    return steps
