"""Loads and stores of an explicit width in shared memory: this block's, or a peer's."""

from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Numeric

from tilekit import _dsl, cluster, ptx, trace
from tilekit.errors import require_one_of
from tilekit.ldst.access import Access
from tilekit.ldst.hints import Scope, scope_modifier


def _modifiers(access: Access, peer: Any, order: Any, scope: Scope | None) -> str:
    """Also redirects the access to `peer`."""
    if peer is not None:
        access.address = cluster.peer_address(access.call, access.address, peer)
        trace.at_entry("peers have started", cluster.sync)
    scope = scope or ("cta" if peer is None else "cluster")
    ordering = order and f"{order}.{scope_modifier(access.call, scope)}"
    return ptx.opcode(ordering, "shared" if peer is None else "shared::cluster")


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
        access = Access(f"lds{self.bits}", self.bits, "shared", ptr, index, pred)
        require_one_of(access.call, "order", order, (None, "relaxed", "acquire"))
        return access.load(f"ld.{_modifiers(access, peer, order, scope)}", dtype)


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
            access = Access(f"sts{self.bits}", self.bits, "shared", ptr, index, pred)
            require_one_of(access.call, "order", order, (None, "relaxed", "release"))
            access.store(f"st.{_modifiers(access, peer, order, scope)}", value)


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
