"""Values moving between the lanes of a warp. The whole warp calls.

`width`, a power of two, divides the warp into groups that each act as a warp of their own.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal

import cutlass
from cutlass import Boolean, Int32, Numeric, Uint32, cute
from cutlass.cute import arch

from tilekit import numeric, ptx
from tilekit.errors import require, require_one_of, require_range
from tilekit.target import WARP
from tilekit.warp.lanes import require_whole

Combine = Literal["add", "min", "max", "and", "or", "xor"] | Callable[[Any, Any], Any]

_BITWISE = ("and", "or", "xor")
_ALL_LANES = -1


def _shuffle(call: str, mode: str, value: Any, lane: Any, width: int) -> Any:
    require_whole(call)
    require_one_of(call, "width", width, (1, 2, 4, 8, 16, 32))
    require_range(call, "lane", lane, 0, WARP - 1)
    if not isinstance(value, cute.TensorSSA):
        value = cutlass.as_numeric(value)
    bounds = (WARP - width) << 8 | (0 if mode == "up" else WARP - 1)
    lane = lane if isinstance(lane, int) else Int32(lane)

    def move(word: Numeric) -> Numeric:
        return ptx.emit(f"shfl.sync.{mode}.b32", Uint32, word, lane, bounds, _ALL_LANES)

    return numeric.map_words(call, move, value)


def shuffle(value: Any, lane: Any, width: int = WARP) -> Any:
    """The `value`, a number or a vector, of that lane of the group. PTX: `shfl.sync.idx`."""
    return _shuffle("warp.shuffle", "idx", value, lane, width)


def shuffle_xor(value: Any, mask: Any, width: int = WARP) -> Any:
    """The `value` of the lane whose index differs in the bits of `mask`. PTX: `shfl.sync.bfly`."""
    return _shuffle("warp.shuffle_xor", "bfly", value, mask, width)


def shuffle_up(value: Any, distance: Any, width: int = WARP) -> Any:
    """The `value` of a lower lane, or this lane's if the group has none. PTX: `shfl.sync.up`."""
    return _shuffle("warp.shuffle_up", "up", value, distance, width)


def shuffle_down(value: Any, distance: Any, width: int = WARP) -> Any:
    """The `value` of a higher lane, or this lane's if the group has none. PTX: `shfl.sync.down`."""
    return _shuffle("warp.shuffle_down", "down", value, distance, width)


def ballot(pred: Any) -> Uint32:
    """A bit for each lane where `pred` is true. PTX: `vote.sync.ballot`."""
    require_whole("warp.ballot")
    return Uint32(arch.vote_ballot_sync(Boolean(pred)))


def _extreme(name: str) -> Callable[[Any, Any], Any]:
    """One instruction that keeps a NaN. On floats, `cutlass.max` takes four."""

    def choose(left: Any, right: Any) -> Any:
        if left.dtype is cutlass.Float32:
            return ptx.emit(f"{name}.NaN.f32", left.dtype, left, left.dtype(right), pure=True)
        return getattr(cutlass, name)(left, right)

    return choose


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{"add": operator.add, "min": _extreme("min"), "max": _extreme("max")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
}


def combiner(call: str, op: Combine, dtype: type[Numeric]) -> Callable[[Any, Any], Any]:
    """The function of two values that `op` stands for."""
    if callable(op):
        return op
    require_one_of(call, "op", op, _OPERATORS)
    require(
        not (op in _BITWISE and dtype.is_float),
        f"{call}: {op!r} takes integers, not {dtype.__name__}.",
    )
    return lambda left, right: dtype(_OPERATORS[op](left, right))


def reduce(value: Any, op: Combine = "add", width: int = WARP) -> Any:
    """Combine a number over each group, and give every lane the result.

    `op` may also be a commutative function of two values, which can then be vectors.
    PTX: `redux.sync` for 32-bit integers over the whole warp, and otherwise `shfl.sync.bfly`.
    """
    call = "warp.reduce"
    require_whole(call)
    require_one_of(call, "width", width, (1, 2, 4, 8, 16, 32))
    if isinstance(value, cute.TensorSSA):
        require(callable(op), f"{call} takes one number from each lane, unless `op` is a function.")
    else:
        value = cutlass.as_numeric(value)
    dtype, combine = value.dtype, combiner(call, op, value.dtype)
    if dtype in (Int32, Uint32) and width == WARP and not callable(op):
        kind = "b32" if op in _BITWISE else "s32" if dtype.signed else "u32"
        return ptx.emit(f"redux.sync.{op}.{kind}", dtype, value, _ALL_LANES)
    for step in reversed(range(width.bit_length() - 1)):
        value = combine(value, shuffle_xor(value, 1 << step))
    return value
