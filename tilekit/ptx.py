"""One PTX instruction as one Python call."""

import re
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Numeric

from tilekit import _dsl


@dataclass(frozen=True)
class At:
    """The operand `[address]`, or `[address, {coordinates}]`."""

    address: Any
    coordinates: list[Any] | None = None


@dataclass(frozen=True)
class InOut:
    """A register that the instruction reads and writes. Its new value is returned."""

    value: Numeric


def _constraint(dtype: type[Numeric]) -> str:
    if dtype.is_float and dtype.width > 16:
        return {32: "f", 64: "d"}[dtype.width]
    return {1: "b", 16: "h", 32: "r", 64: "l"}[dtype.width]


def opcode(*parts: object) -> str:
    """Join an instruction's name and modifiers, leaving out those that are None or False."""
    return ".".join(str(part) for part in parts if part)


def emit(template: str, *operands: Any, pred: Any = True, pure: bool = False) -> Any:
    """Emit `template operands...;` and return its outputs: None, one value or a list.

    An operand is a DSL value (an input), a DSL type (an output), a Python int or str (written as
    it is), `At`, `InOut`, or a list of those (a vector). A template that has `$0`, `$1`...
    places its operands itself. Where `pred` is false nothing runs: outputs are zero, and an `InOut`
    keeps its value. A `pure` instruction may be merged, moved or removed.
    """
    outputs: list[type[Numeric]] = []
    inputs: list[tuple[Numeric, str]] = []

    def render(operand: Any) -> str:
        if isinstance(operand, list):
            return "{" + ", ".join(map(render, operand)) + "}"
        if isinstance(operand, At):
            parts = [part for part in (operand.address, operand.coordinates) if part is not None]
            return "[" + ", ".join(map(render, parts)) + "]"
        if isinstance(operand, int | str):
            return str(operand)
        if isinstance(operand, Numeric):
            inputs.append((operand, _constraint(operand.dtype)))
            return f"\0{len(inputs) - 1}\0"
        if isinstance(operand, InOut):
            inputs.append((operand.value, str(len(outputs))))
            operand = operand.value.dtype
        outputs.append(operand)
        return f"${len(outputs) - 1}"

    rendered = [render(operand) for operand in operands]
    if "$" in template:
        text = re.sub(r"\$(\d+)", lambda match: rendered[int(match[1])], template)
    else:
        text = f"{template} {', '.join(rendered)};"
    if pred is not True:
        tied = {kind for _, kind in inputs}
        fresh = [(i, dtype) for i, dtype in enumerate(outputs) if str(i) not in tied]
        zeros = [f"mov.b{dtype.width} ${i}, 0; " for i, dtype in fresh]
        text = f"{''.join(zeros)}@{render(Boolean(pred))} {text}"
    # Inputs are numbered after the outputs, so their numbers are known only now.
    text = re.sub("\0(\\d+)\0", lambda match: f"${int(match[1]) + len(outputs)}", text)

    constraints = [f"={_constraint(dtype)}" for dtype in outputs] + [kind for _, kind in inputs]
    constraints += [] if pure else ["~{memory}"]
    values = [value for value, _ in inputs]
    results = _dsl.inline_asm(text, ",".join(constraints), outputs, values, pure=pure)
    return results if len(results) > 1 else next(iter(results), None)
