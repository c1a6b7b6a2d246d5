"""Telling one `Constexpr` argument from another, on every call."""

import functools
import types
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False, slots=True)
class _Identity:
    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def token(value: Any, depth: int = 6) -> Any:
    """A key for a constant, within one process.

    Unlike the constant's own equality it tells 1 from 1.0 and 0.0 from -0.0, and it is the same
    for a lambda that is written in the call, and so made anew each time.
    """
    kind = type(value)
    if value is None or kind is int or kind is str:
        return value
    if kind is float or kind is bool:
        return kind, repr(value)
    if isinstance(value, type):
        return value
    parts: Any
    if not depth:  # A function can capture itself.
        return _Identity(value)
    if kind is tuple or kind is list:
        parts = value
    elif kind is types.FunctionType and not value.__dict__:
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # It captures a name that has no value yet.
            return _Identity(value)
        parts = value.__defaults__, value.__kwdefaults__, *cells
        kind = value.__code__, id(value.__globals__)  # type: ignore[assignment]
    elif kind is dict:
        parts = value.items()
    elif kind is functools.partial:
        parts = value.func, value.args, value.keywords
    elif kind is types.MethodType:
        parts = value.__func__, value.__self__
    elif hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__"):
        parts = *value.__dict__, *value.__dict__.values()
    else:
        return _Identity(value)
    return kind, *[token(part, depth - 1) for part in parts]
