"""What can be proved about traced code: which threads reach a call, and how an address is aligned.

Where nothing can be proved, the answers err on the side of the user's code being right.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from tilekit import _dsl, trace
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


def _apply(op: str, left: int | None, right: int | None) -> int | None:
    if op == "&" and 0 in (left, right):
        return 0
    if left is None or right is None or (op in ("//", "%") and right == 0):
        return None
    if op not in _EXACT_WHEN_NEGATIVE and min(left, right) < 0:
        return None  # Python's rounding and unsigned comparison are not the GPU's.
    return _OPERATORS[op.removeprefix("u")](left, right)


class Callers:
    """The threads of a block that may reach the code being traced.

    Each enclosing `if` is evaluated for each thread. A condition that depends on anything but the
    thread's position and constants rules out no thread.
    """

    def __init__(self, branches: list[tuple[Any, bool]]) -> None:
        block = _dsl.launch_shape()[0]
        x, y, z = block or _LARGEST_BLOCK
        self._all = range(x * y * z)
        self._registers = {"laneid": [t % WARP for t in self._all]}
        if block:
            self._registers |= {
                "tid.x": [t % x for t in self._all],
                "tid.y": [t // x % y for t in self._all],
                "tid.z": [t // (x * y) for t in self._all],
                **{f"ntid.{a}": [n] * len(self._all) for a, n in zip("xyz", block, strict=True)},
            }
        self.values = cache(self._values)
        self.may_vary = cache(self._may_vary)
        conditions = [(_dsl.term(value), outcome) for value, outcome in branches]
        self.threads = set(self._all).intersection(*(self._where(*each) for each in conditions))
        self._open = [term for term, _ in conditions if not self._is_known(term)]

    @cached_property
    def warps(self) -> set[int]:
        return {thread // WARP for thread in self.threads}

    @property
    def exact(self) -> bool:
        """Whether all of `threads` do get here."""
        return not self._open

    @property
    def may_diverge(self) -> bool:
        """Whether an unknown condition may leave out some of a warp's `threads`."""
        return any(map(self.may_vary, self._open))

    def _values(self, term: Term) -> list[Any]:
        """What each thread computes, or None where that is unknown."""
        if term.op == "constant":
            return [term.args[0]] * len(self._all)
        if term.op == "register" and term.args[0] in self._registers:
            return self._registers[term.args[0]]
        if term.op in ("register", "opaque"):
            return [None] * len(self._all)
        operands = [self.values(operand) for operand in term.args]
        if term.op == "first lane":
            return [operands[0][t - t % WARP] for t in self._all]
        if term.op == "select":
            return [c if c is None else a if c else b for c, a, b in zip(*operands, strict=True)]
        return [_apply(term.op, *pair) for pair in zip(*operands, strict=True)]

    def _where(self, term: Term, outcome: bool) -> set[int]:
        if term.op in ("&", "|"):
            left, right = (self._where(side, outcome) for side in term.args)
            return left & right if (term.op == "&") == outcome else left | right
        return {
            t for t, value in enumerate(self.values(term)) if value in (None, outcome, -outcome)
        }

    def _is_known(self, term: Term) -> bool:
        values = self.values(term)
        return all(values[thread] is not None for thread in self.threads)

    def _may_vary(self, term: Term) -> bool:
        """Whether a value may differ between the calling lanes of a warp."""
        if self._is_known(term):
            values = self.values(term)
            return len({(t // WARP, values[t]) for t in self.threads}) > len(self.warps)
        if term.op == "register":
            return term.args[0].startswith("tid")
        operands = [operand for operand in term.args if isinstance(operand, Term)]
        return term.op != "first lane" and any(map(self.may_vary, operands))

    def must_vary(self, term: Term) -> bool:
        """Whether a value surely differs between the calling lanes of some warp."""
        if self._is_known(term):
            return self.may_vary(term)
        if term.op not in ("+", "-", "*"):
            return False
        return any(
            self.must_vary(one)
            and (
                other.op == "constant" and other.args != (0,)
                if term.op == "*"
                else not self.may_vary(other)
            )
            for one, other in (term.args, term.args[::-1])
        )


def callers() -> Callers:
    branches = _dsl.branches()
    return trace.once(("callers", *branches), lambda: Callers(branches))


def block_threads() -> int:
    """The number of threads in the block, or the most it can be if it is dynamic."""
    return math.prod(_dsl.launch_shape()[0] or _LARGEST_BLOCK)


def unreachable() -> bool:
    """Whether no thread gets here, so that long code need not be traced."""
    return not callers().threads


def congruence(value: Any) -> tuple[int, int]:
    """(m, r) such that an integer, or a pointer's address in bits, is m * k + r for some k."""

    @cache
    def solve(term: Term) -> tuple[int, int]:
        if term.op == "constant":
            return 0, term.args[0]
        if term.op == "opaque":
            return term.args[0], 0
        if term.op not in ("+", "-", "*"):
            return 1, 0
        (m, r), (n, s) = map(solve, term.args)
        if term.op == "*":
            return math.gcd(m * n, m * s, n * r), r * s
        return math.gcd(m, n), _OPERATORS[term.op](r, s)

    return solve(_dsl.term(value))


def never_multiple(value: Any, factor: int) -> bool:
    """Whether an integer, or a pointer's address in bits, cannot be a multiple of `factor`."""
    modulus, remainder = congruence(value)
    return remainder % math.gcd(modulus, factor) != 0
