"""Errors that name the value, the rule and the remedy, at the user's line."""

import linecache
import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from cutlass import Integer, cute

from tilekit import _dsl

_LIBRARIES = {"tilekit", "cutlass", *sys.stdlib_module_names}


class UsageError(ValueError, TypeError):
    """A call broke a rule of tilekit or of the hardware."""


def _in_library(frame: FrameType) -> bool:
    """The kernels count as users: their messages are cached, so must not name who called them."""
    generated = frame.f_code.co_filename.startswith("<call of")
    module = frame.f_globals.get("__name__", "tilekit" * generated)
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("tilekit.kernels.")


class KernelFault(RuntimeError):
    """A kernel in checked mode stopped itself."""


def _user_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and _in_library(frame):
        frame = frame.f_back
    return frame


def user_line() -> str:
    """`file:line` of the innermost call from outside tilekit."""
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(value: object, default: str) -> str:
    """What the calling code calls `value`, in backticks."""
    frame: FrameType | None = _user_frame()
    names = [name for name, local in frame.f_locals.items() if local is value] if frame else []
    return f"`{names[0]}`" if names else default


def _with_source(message: str) -> str:
    frame = _user_frame()
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"{message}\n  at {user_line()}: {source}"


def refusal(message: str) -> UsageError:
    """The error to raise for a mistake found while tracing."""
    return UsageError(_with_source(message))


def require(holds: object, message: str) -> None:
    """Refuse, while tracing, unless a static condition holds."""
    if not holds:
        raise refusal(message)


def require_one_of(call: str, argument: str, value: object, allowed: Collection[object]) -> None:
    choices = ", ".join(repr(choice) for choice in allowed if choice is not None)
    require(value in allowed, f"{call}: `{argument}` is {value!r}, but must be one of {choices}.")


def require_type(call: str, argument: str, value: object, kind: Any) -> None:
    names = " or ".join(each.__name__ for each in getattr(kind, "__args__", (kind,)))
    require(
        isinstance(value, kind),
        f"{call}: `{argument}` is a {type(value).__name__}, but must be a {names}.",
    )


def require_range(call: str, argument: str, value: object, low: int, high: int) -> None:
    """Refuse what is not an integer, or is a static one outside `low..high`. None passes."""
    require(
        low <= value <= high if isinstance(value, int) else value is None or cute.is_integer(value),
        f"{call}: `{argument}` is {value}, but must be from {low} to {high}"
        f"{'' if isinstance(value, int) else ', and an integer'}.",
    )


def require_constant(call: str, argument: str, value: object, low: int, high: int) -> None:
    """`require_range`, for a value that must be known while tracing."""
    require(
        value is None or type(value) is int,
        f"{call}: `{argument}` must be a constant integer, but its type is {type(value).__name__}."
        + " A loop's index is one in `cutlass.range_constexpr`." * isinstance(value, Integer),
    )
    require_range(call, argument, value, low, high)


def require_before_launch(holds: Any, message: str, *values: Any, where: str = "") -> None:
    """Check a condition in a launcher: now if it is static, and otherwise on every call.

    Each `{}` in the message stands for one of the integer `values`. The error points at `where`,
    by default the user's line.
    """
    if isinstance(holds, bool):
        require(holds, message.format(*values))
        return
    template = f"{message}\n  at {where}" if where else _with_source(message)
    template = template.replace("%", "%%").replace("{}", "%lld", len(values))
    _dsl.abandon_launch(~holds, UsageError, template, values)
