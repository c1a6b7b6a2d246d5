"""What can be proved about traced code: which threads reach a call, and how an address is aligned.

Both answers err on the side of the user's code being right.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from tilekit import _dsl
from tilekit._dsl import Term
from tilekit.target import WARP

_LARGEST_BLOCK = (1024, 1, 1)
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"//": operator.floordiv, "%": operator.mod, "<<": operator.lshift, ">>": operator.rshift},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor},
    **{"==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_EXACT_WHEN_NEGATIVE = {"+", "-", "*", "==", "!=", "<", "<=", ">", ">="}


def block_threads() -> int:
    """The number of threads in the block, or the most it can be if it is dynamic."""
    return math.prod(_dsl.launch_shape()[0] or _LARGEST_BLOCK)


def calling_threads() -> set[int]:
    """The threads of a block that may reach the code being traced.

    Evaluates each enclosing `if` for each thread. A condition that depends on anything but the
    thread's position and constants rules out no thread.
    """
    block = _dsl.launch_shape()[0]
    x, y, z = block or _LARGEST_BLOCK
    threads = range(x * y * z)
    registers = {"laneid": [t % WARP for t in threads]}
    if block:
        registers |= {
            "tid.x": [t % x for t in threads],
            "tid.y": [t // x % y for t in threads],
            "tid.z": [t // (x * y) for t in threads],
            **{f"ntid.{axis}": [n] * len(threads) for axis, n in zip("xyz", block, strict=True)},
        }

    @cache
    def values(term: Term) -> list[int] | None:
        if term.op == "constant":
            return [term.args[0]] * len(threads)
        if term.op in ("register", "multiple"):
            return registers.get(term.args[0])
        left, right = values(term.args[0]), values(term.args[1])
        if left is None or right is None:
            return None
        if term.op not in _EXACT_WHEN_NEGATIVE and min(*left, *right) < 0:
            return None  # Python's rounding and unsigned comparison are not the GPU's.
        if term.op in ("//", "%") and 0 in right:
            return None
        return list(map(_OPERATORS[term.op.removeprefix("u")], left, right))

    def where(term: Term, outcome: bool) -> set[int]:
        if term.op in ("&", "|"):
            left, right = (where(side, outcome) for side in term.args)
            return left & right if (term.op == "&") == outcome else left | right
        known = values(term)
        return {t for t in threads if known is None or bool(known[t]) == outcome}

    return set(threads).intersection(*(where(*condition) for condition in _dsl.conditions()))


def unreachable() -> bool:
    """Whether no thread gets here, so that long code need not be traced."""
    return not calling_threads()


def calling_warps() -> set[int]:
    return {thread // WARP for thread in calling_threads()}


def congruence(value: Any) -> tuple[int, int]:
    """(m, r) such that an integer, or a pointer's address in bits, is m * k + r for some k."""

    @cache
    def solve(term: Term) -> tuple[int, int]:
        if term.op == "constant":
            return 0, term.args[0]
        if term.op == "multiple":
            return term.args[0], 0
        if term.op not in ("+", "-", "*"):
            return 1, 0
        (m, r), (n, s) = map(solve, term.args)
        if term.op == "*":
            return math.gcd(m * n, m * s, n * r), r * s
        return math.gcd(m, n), _OPERATORS[term.op](r, s)

    return (0, value) if isinstance(value, int) else solve(_dsl.term(value))


def never_multiple(value: Any, factor: int) -> bool:
    """Whether an integer, or a pointer's address in bits, cannot be a multiple of `factor`."""
    modulus, remainder = congruence(value)
    return remainder % math.gcd(modulus, factor) != 0
