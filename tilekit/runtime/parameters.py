"""What the annotations of a launcher's parameters declare."""

import inspect
import types
import typing
from collections.abc import Collection
from typing import Any

import cutlass
from cutlass import Constexpr, Float, Numeric

from tilekit.errors import UsageError


def without(signature: inspect.Signature, names: Collection[str]) -> inspect.Signature:
    return signature.replace(
        parameters=[p for name, p in signature.parameters.items() if name not in names]
    )


def require_among(call: str, role: str, names: Collection[str], known: Collection[str]) -> None:
    """Refuse a list of names, such as `mutates`, that has one too many."""
    if isinstance(names, str) or not set(names) <= set(known):
        raise UsageError(f"{call}: {role} is {names!r}, but must list names from {list(known)}.")


def is_constant(parameter: inspect.Parameter) -> bool:
    return (typing.get_origin(parameter.annotation) or parameter.annotation) is Constexpr


def _alternatives(parameter: inspect.Parameter) -> tuple[Any, ...]:
    annotation = parameter.annotation
    if is_constant(parameter):
        annotation = next(iter(typing.get_args(annotation)), Any)
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if union else (annotation,)


def is_optional(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or types.NoneType in _alternatives(parameter)


def declared_type(parameter: inspect.Parameter) -> Any:
    """The one type that a parameter has when it is not None; None if the annotation leaves that."""
    named = [t for t in _alternatives(parameter) if t not in (types.NoneType, Any, parameter.empty)]
    return named[0] if len(named) == 1 else None


def scalar_type(declared: Any) -> type | None:
    """The Python type for a scalar annotation: `float` for `Float32`."""
    if declared in (bool, int, float):
        return declared
    if isinstance(declared, type) and issubclass(declared, Numeric):
        return (
            bool if declared is cutlass.Boolean else float if issubclass(declared, Float) else int
        )
    return None
