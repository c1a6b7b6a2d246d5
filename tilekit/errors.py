"""Errors that name the value, the rule and the remedy, at the user's line."""

import linecache
import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from tilekit import _dsl

_LIBRARIES = {"tilekit", "cutlass", *sys.stdlib_module_names}


class UsageError(ValueError):
    """A call broke a rule of tilekit or of the hardware."""


def _user_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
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


def require_range(call: str, argument: str, value: object, low: int, high: int) -> None:
    """Refuse a static value outside `low..high`. A run-time value passes."""
    require(
        not isinstance(value, int) or low <= value <= high,
        f"{call}: `{argument}` is {value}, but must be from {low} to {high}.",
    )


def require_before_launch(holds: Any, message: str, *values: Any) -> None:
    """Check a condition in a launcher: now if it is static, and otherwise on every call.

    Each `{}` in the message stands for one of the integer `values`.
    """
    if isinstance(holds, bool):
        require(holds, message.format(*values))
        return
    template = _with_source(message).replace("%", "%%").replace("{}", "%lld", len(values))
    _dsl.abandon_launch(~holds, UsageError, template, values)
