"""Cache hints and memory ordering: the modifiers of a load or a store."""

from typing import Any, Literal, get_args

from cutlass import Int64

from tilekit import ptx, target, trace
from tilekit.errors import require, require_one_of
from tilekit.ldst.address import address

LoadCache = Literal["nc", "ca", "cg", "cs", "lu", "cv"]
StoreCache = Literal["wb", "cg", "cs", "wt"]
L1 = Literal["evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate"]
L2 = Literal["evict_normal", "evict_unchanged", "evict_first", "evict_last"]
Scope = Literal["cta", "cluster", "gpu", "sys"]


def choice(call: str, argument: str, value: Any, literal: Any) -> Any:
    """`value`, if it is None or one of the options that the `Literal` type lists."""
    require_one_of(call, argument, value, (None, *get_args(literal)))
    return value


def scope_modifier(call: str, scope: Scope) -> str:
    require_one_of(call, "scope", scope, get_args(Scope))
    if scope == "cluster":
        target.SM_90.require(f"{call} at cluster scope")
    return scope


def l2_policy(priority: L2, fraction: float = 1.0) -> Int64:
    """A policy that gives `priority` in L2 to that fraction of accesses. PTX: `createpolicy`.

    Every call that has an `l2` argument takes one, or a priority's name for a fraction of 1.
    """
    trace.require_kernel("l2_policy")
    choice("l2_policy", "priority", priority, L2)
    require(0 < fraction <= 1, f"l2_policy: `fraction` is {fraction}, but must be in (0, 1].")
    name = f"createpolicy.fractional.L2::{priority}.b64"
    policy: Int64 = ptx.emit(name, Int64, f"{fraction:f}", pure=True)
    return policy


def l2_hint(call: str, l2: L2 | Int64 | None) -> tuple[str | None, list[Int64]]:
    """The modifier, and the operands to append, for an `l2` argument."""
    if l2 is None:
        return None, []
    policy = l2 if isinstance(l2, Int64) else l2_policy(choice(call, "l2", l2, L2))
    return "L2::cache_hint", [policy]


def prefetch(pointer: Any, pred: Any = True, *, level: Literal["L1", "L2"] = "L2") -> None:
    """Bring the cache line at a global pointer into a cache. PTX: `prefetch.global`."""
    trace.require_kernel("prefetch")
    require_one_of("prefetch", "level", level, ("L1", "L2"))
    ptx.emit(
        f"prefetch.global.{level}", ptx.At(address("prefetch", pointer, "global", 1)), pred=pred
    )
