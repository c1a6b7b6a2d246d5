"""Loads and stores of an explicit width in shared memory: this block's, or a peer's."""

from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Int32, Numeric

from tilekit import _dsl, ptx
from tilekit.errors import require_one_of
from tilekit.ldst.access import Access
from tilekit.ldst.hints import Scope, scope_modifier


def _modifiers(access: Access, order: Any, scope: Scope | None) -> str:
    scope = scope or ("cta" if access.space == "shared" else "cluster")
    return ptx.opcode(order and f"{order}.{scope_modifier(access.call, scope)}", access.space)


@dataclass(frozen=True)
class SharedLoad:
    """`lds8` to `lds128`."""

    bits: int

    def __call__(
        self,
        ptr: Any,
        pred: Any = True,
        *,
        index: Any = None,
        dtype: type[Numeric] | None = None,
        peer: Any = None,
        order: Literal["relaxed", "acquire"] | None = None,
        scope: Scope | None = None,
    ) -> Any:
        """Load exactly this many bits from shared memory. Each thread calls. PTX: `ld.shared`.

        A swizzled pointer reaches the bytes that tensor indexing does. With `peer`, a rank in
        the cluster, it reads the same place in that block. The other arguments are those of `ldg`.
        """
        access = Access(f"lds{self.bits}", self.bits, "shared", ptr, index, pred, peer)
        require_one_of(access.call, "order", order, (None, "relaxed", "acquire"))
        return access.load(f"ld.{_modifiers(access, order, scope)}", dtype)


@dataclass(frozen=True)
class SharedStore:
    """`sts8` to `sts128`."""

    bits: int

    def __call__(
        self,
        ptr: Any,
        value: Any,
        pred: Any = True,
        *,
        index: Any = None,
        peer: Any = None,
        order: Literal["relaxed", "release"] | None = None,
        scope: Scope | None = None,
        loc: Any = None,
        ip: Any = None,
    ) -> None:
        """Store exactly this many bits to shared memory. Each thread calls. PTX: `st.shared`.

        The arguments are those of `stg` and `lds`.
        """
        with _dsl.located(loc, ip):
            access = Access(f"sts{self.bits}", self.bits, "shared", ptr, index, pred, peer)
            require_one_of(access.call, "order", order, (None, "relaxed", "release"))
            access.store(f"st.{_modifiers(access, order, scope)}", value)


def shared_address(ptr: Any, peer: Any = None) -> Int32:
    """The 32-bit address that PTX takes for a shared pointer, here or in block `peer`.

    Any swizzle is applied. PTX: `cvta.to.shared` for a generic pointer, and `mapa` for a peer.
    """
    return Access("shared_address", 8, "shared", ptr, None, True, peer).address


lds8 = SharedLoad(8)
lds16 = SharedLoad(16)
lds32 = SharedLoad(32)
lds64 = SharedLoad(64)
lds128 = SharedLoad(128)
sts8 = SharedStore(8)
sts16 = SharedStore(16)
sts32 = SharedStore(32)
sts64 = SharedStore(64)
sts128 = SharedStore(128)
