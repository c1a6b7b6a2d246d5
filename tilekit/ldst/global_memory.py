"""Loads and stores of an explicit width in global memory."""

from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Int64, Numeric

from tilekit import _dsl, ptx
from tilekit.errors import require, require_one_of
from tilekit.ldst.access import Access
from tilekit.ldst.hints import L1, L2, LoadCache, Scope, StoreCache, choice, l2_hint, scope_modifier


def _modifiers(call: str, cache: Any, l1: L1 | None, order: Any, scope: Scope) -> str:
    require(
        not (cache and order),
        f"{call}: an access with order={order!r} takes no cache={cache!r}. Drop one of them.",
    )
    require(
        not l1 or cache in (None, "nc"),
        f"{call}: cache={cache!r} already decides what L1 does. Drop it, or drop l1={l1!r}.",
    )
    ordering = order and f"{order}.{scope_modifier(call, scope)}"
    return ptx.opcode(ordering, "global", cache, choice(call, "l1", l1, L1) and f"L1::{l1}")


@dataclass(frozen=True)
class GlobalLoad:
    """`ldg8` to `ldg256`."""

    bits: int

    def __call__(
        self,
        ptr: Any,
        pred: Any = True,
        *,
        index: Any = None,
        dtype: type[Numeric] | None = None,
        cache: LoadCache | None = None,
        l1: L1 | None = None,
        l2: L2 | Int64 | None = None,
        prefetch: Literal[64, 128, 256] | None = None,
        order: Literal["relaxed", "acquire"] | None = None,
        scope: Scope = "gpu",
    ) -> Any:
        """Load exactly this many bits from global memory. Each thread calls. PTX: `ld.global`.

        Args:
            ptr: A pointer, or a tensor together with `index`.
            pred: Where it is false, nothing is read and the result is zero.
            index: A coordinate for each axis. On the contiguous one it counts whole vectors.
            dtype: The result's element type. A tensor's own by default; for a pointer, unsigned
                words. One element comes back as a scalar, and several as a vector.
            cache: A cache operator. "nc" promises that the kernel does not write this memory.
            l1: An eviction priority in L1.
            l2: An eviction priority in L2, or a policy from `l2_policy`.
            prefetch: Also bring this many bytes around the address into L2.
            order: Makes the load atomic among the threads in `scope`, 32 bits at a time.
        """
        call = f"ldg{self.bits}"
        access = Access(call, self.bits, "global", ptr, index, pred)
        choice(call, "cache", cache, LoadCache)
        require_one_of(call, "prefetch", prefetch, (None, 64, 128, 256))
        require_one_of(call, "order", order, (None, "relaxed", "acquire"))
        hint, policy = l2_hint(call, l2)
        modifiers = _modifiers(call, cache, l1, order, scope)
        opcode = ptx.opcode("ld", modifiers, hint, prefetch and f"L2::{prefetch}B")
        return access.load(opcode, dtype, *policy)


@dataclass(frozen=True)
class GlobalStore:
    """`stg8` to `stg256`."""

    bits: int

    def __call__(
        self,
        ptr: Any,
        value: Any,
        pred: Any = True,
        *,
        index: Any = None,
        cache: StoreCache | None = None,
        l1: L1 | None = None,
        l2: L2 | Int64 | None = None,
        order: Literal["relaxed", "release"] | None = None,
        scope: Scope = "gpu",
        loc: Any = None,
        ip: Any = None,
    ) -> None:
        """Store exactly this many bits to global memory. Each thread calls. PTX: `st.global`.

        `value` is a scalar, vector, register tensor or tuple of exactly that size, and its bits
        are stored unchanged. Nothing is written where `pred` is false. The other arguments are
        those of the loads.
        """
        call = f"stg{self.bits}"
        with _dsl.located(loc, ip):
            access = Access(call, self.bits, "global", ptr, index, pred)
            choice(call, "cache", cache, StoreCache)
            require_one_of(call, "order", order, (None, "relaxed", "release"))
            hint, policy = l2_hint(call, l2)
            modifiers = _modifiers(call, cache, l1, order, scope)
            access.store(ptx.opcode("st", modifiers, hint), value, *policy)


def __ldg(ptr: Any, dtype: type[Numeric], *, loc: Any = None, ip: Any = None) -> Numeric:
    """One read-only element, under CUDA's name: `ldg` with cache="nc". PTX: `ld.global.nc`."""
    width = getattr(getattr(ptr, "dtype", None), "width", dtype.width)
    require(
        width == dtype.width >= 8,
        f"__ldg: the pointer's elements have {width} bits, but {dtype.__name__} has {dtype.width}.",
    )
    with _dsl.located(loc, ip):
        return GlobalLoad(width)(ptr, dtype=dtype, cache="nc")


ldg8 = GlobalLoad(8)
ldg16 = GlobalLoad(16)
ldg32 = GlobalLoad(32)
ldg64 = GlobalLoad(64)
ldg128 = GlobalLoad(128)
ldg256 = GlobalLoad(256)
stg8 = GlobalStore(8)
stg16 = GlobalStore(16)
stg32 = GlobalStore(32)
stg64 = GlobalStore(64)
stg128 = GlobalStore(128)
stg256 = GlobalStore(256)
