"""Operators on fragments, all of which are `Fragment.map`."""

import abc
import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from cutlass import Boolean, cute

from tilekit import numeric
from tilekit.errors import refusal, require
from tilekit.warp.exchange import Combine, combiner

Self = TypeVar("Self", bound="Arithmetic")


class _Operator(Protocol):
    def __get__(self, fragment: Self, owner: type, /) -> Callable[[Any], Self]: ...


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[_Operator, _Operator]:
    def forward(self: Self, other: Any) -> Self:
        return self.map(function, other)

    def reflected(self: Self, other: Any) -> Self:
        return self.map(lambda right, left: function(left, right), other)

    return cast(_Operator, forward), cast(_Operator, reflected)


def _opposite(mask: cute.TensorSSA) -> cute.TensorSSA:
    require(mask.dtype is Boolean, f"Fragment: `~` takes a mask, not {mask.dtype.__name__} values.")
    return operator.eq(mask, False)


class Arithmetic(abc.ABC):
    """`==` is left to compare the objects, as the DSL needs. For values there is `equals`."""

    @abc.abstractmethod
    def map(self: Self, function: Callable[..., cute.TensorSSA], *others: Any) -> Self: ...

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)

    def equals(self: Self, other: Any) -> Self:
        """`==` in each place."""
        return self.map(operator.eq, other)

    def __neg__(self: Self) -> Self:
        return self.map(operator.neg)

    def __invert__(self: Self) -> Self:
        """The opposite of a mask."""
        return self.map(_opposite)

    def __bool__(self) -> bool:
        raise refusal(
            "A fragment has a truth in each place, and none as a whole. Combine masks with `&`, "
            "`|` and `~`, choose with `tk.where`, or branch on `mask.any()`."
        )


def _each(op: Combine) -> Callable[[Any, Any], cute.TensorSSA]:
    def apply(left: cute.TensorSSA, right: Any) -> cute.TensorSSA:
        lefts = numeric.elements(left)
        rights = right.to_elements() if isinstance(right, cute.TensorSSA) else [right] * len(lefts)
        return numeric.vector(list(map(combiner("Fragment", op, left.dtype), lefts, rights)))

    return apply


def maximum(left: Self, right: Any) -> Self:
    """The larger in each place, of a fragment and of another or a number. A NaN wins."""
    return left.map(_each("max"), right)


def minimum(left: Self, right: Any) -> Self:
    """The smaller in each place, of a fragment and of another or a number. A NaN wins."""
    return left.map(_each("min"), right)


def where(mask: Self, chosen: Any, otherwise: Any) -> Self:
    """Choose between fragments or numbers, by a fragment of truths such as a comparison gives."""
    return mask.map(cute.where, chosen, otherwise)
