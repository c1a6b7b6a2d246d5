"""Barriers in shared memory that count arrivals and bytes, phase after phase."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from cutlass import AddressSpace, Boolean, Constexpr, Int32, Int64, cute
from cutlass.cute import arch

from tilekit import _dsl, analysis, checked, cluster, numeric, profiling, ptx, target, trace
from tilekit.errors import name_of, require, require_constant, require_one_of, require_range
from tilekit.ldst.access import Access
from tilekit.ldst.address import address
from tilekit.sync import fence

_MAX_COUNT = 2**20 - 1
_BYTES = 8
_WAIT_LOOP = "{ .reg .pred done; wait: PROBE done, $0, $1; @done bra out; bra wait; out: }"


@dataclass(frozen=True)
class Mbarrier:
    """One mbarrier, or the first of several. Each method acts once for each calling thread.

    A phase completes when its arrivals are in and so are the bytes that it expects. Phases
    alternate in parity, starting from 0.
    """

    address: Int32
    count: Constexpr[int] = 1
    private: Constexpr[bool] = False
    """Whether it guards a buffer that is freed without regard to other blocks."""
    pair: Constexpr[bool] = False
    """Whether both blocks of a pair report their loads to the first block's barrier."""
    awaited: Constexpr[bool] = False
    """Whether its block waits for all that peers send it, which saves a barrier at the exit."""

    @staticmethod
    def allocate(arrivals: Any, count: int = 1, *, publish: bool = True) -> "Mbarrier":
        """Make `count` barriers, ready for use in the whole cluster. The whole block calls.

        To set up several kinds with one synchronisation, pass `publish=False` to all but the last.
        """
        call = "Mbarrier.allocate"
        trace.require_kernel(call)
        require_constant(call, "count", count, 1, 1024)
        require_whole_block()
        memory = trace.allocate_shared(f"{count} x mbarrier", _BYTES * count, _BYTES)
        barriers = Mbarrier(memory.toint(), count)
        with _dsl.when(arch.linear_thread_idx() == 0):
            for i in range(count):
                barriers[i].init(arrivals)
        if publish:
            _publish()
        return barriers

    @staticmethod
    def at(pointer: cute.Pointer, count: int = 1) -> "Mbarrier":
        """Barriers in shared memory that you allocated. Nothing is initialised."""
        trace.require_kernel("Mbarrier.at")
        return Mbarrier(address("Mbarrier.at", pointer, "shared", _BYTES), count)

    @staticmethod
    def given(call: str, barrier: Any) -> "Mbarrier":
        require(
            isinstance(barrier, Mbarrier),
            f"{call}: expected an Mbarrier, such as `stage.barrier` or `Mbarrier.at(pointer)`.",
        )
        return barrier

    @property
    def pointer(self) -> cute.Pointer:
        """The barrier as the DSL's own calls take it."""
        return cute.make_ptr(Int64, self.address, AddressSpace.smem)

    def __getitem__(self, index: Any) -> "Mbarrier":
        require_range("Mbarrier", "index", index, 0, self.count - 1)
        return replace(self, address=self.address + _BYTES * Int32(index), count=1)

    def __iter__(self) -> Iterator["Mbarrier"]:
        return (self[i] for i in range(self.count))

    def of_pair(self) -> "Mbarrier":
        """The same, for a `tma.load` that both blocks of a pair make and the first waits for."""
        target.UMMA.require("Mbarrier.of_pair")
        cluster.require_pair("Mbarrier.of_pair")
        return replace(self, pair=True)

    def init(self, arrivals: Any) -> None:
        """Start at phase 0, with this many arrivals to a phase. PTX: `mbarrier.init`."""
        require_range("Mbarrier", "arrivals", arrivals, 1, _MAX_COUNT)
        ptx.emit("mbarrier.init.shared.b64", ptx.At(self.address), Int32(arrivals))

    def invalidate(self) -> None:
        """End the barrier's life, so that its memory can be reused. PTX: `mbarrier.inval`."""
        ptx.emit("mbarrier.inval.shared.b64", ptx.At(self.address))

    def arrive(
        self,
        pred: Any = True,
        *,
        count: Any = None,
        expect_bytes: Any = None,
        peer: Any = None,
        relaxed: bool = False,
    ) -> None:
        """Arrive, here or at the same barrier in block `peer`. PTX: `mbarrier.arrive`.

        Unless `relaxed`, this thread's earlier writes are visible to whoever waits for the phase.
        Either `count` makes it that many arrivals, or `expect_bytes` first adds to the bytes due.
        """
        call = "Mbarrier.arrive"
        require(count is None or expect_bytes is None, f"{call}: pass `count` or `expect_bytes`.")
        require_range(call, "count", count, 1, _MAX_COUNT)
        require_range(call, "expect_bytes", expect_bytes, 0, _MAX_COUNT)
        amounts = [Int32(amount) for amount in (count, expect_bytes) if amount is not None]
        if amounts or relaxed:
            target.SM_90.require(f"{call} with these options")
        where, space, scope = self._reach(call, peer)
        order = target.SM_90 and f"{'relaxed' if relaxed else 'release'}.{scope}"
        name = ptx.opcode("mbarrier.arrive", expect_bytes is not None and "expect_tx", order, space)
        ptx.emit(f"{name}.b64", "_", where, *amounts, pred=pred)

    def arrive_after_copies(self, *, counted: bool = True) -> None:
        """Arrive once this thread's cp.async copies have landed. PTX: `cp.async.mbarrier.arrive`.

        If not `counted`, it holds the phase open until then but is not one of its arrivals.
        """
        name = ptx.opcode("cp.async.mbarrier.arrive", counted and "noinc", "shared.b64")
        ptx.emit(name, ptx.At(self.address))

    def expect(self, nbytes: Any, pred: Any = True, *, peer: Any = None) -> None:
        """Add to the bytes that this phase waits for. PTX: `mbarrier.expect_tx`.

        tilekit's own copies do this themselves.
        """
        call = "Mbarrier.expect"
        target.SM_90.require(call)
        require_range(call, "nbytes", nbytes, 0, _MAX_COUNT)
        where, space, scope = self._reach(call, peer)
        ptx.emit(f"mbarrier.expect_tx.relaxed.{scope}.{space}.b64", where, Int32(nbytes), pred=pred)

    def send(self, ptr: Any, value: Any, *, peer: Any, index: Any = None) -> None:
        """Store 32, 64 or 128 bits in block `peer`, as `sts` would here. PTX: `st.async`.

        The bytes count at this barrier in that block, which must `expect` them.
        """
        call = "Mbarrier.send"
        require_one_of(call, "the size of `value`", numeric.bit_size(value), (32, 64, 128))
        access = Access(call, numeric.bit_size(value), "shared", ptr, index, True)
        access.address = cluster.peer_address(call, access.address, peer, awaited=self.awaited)
        name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        access.store(name, value, self._reach(call, peer)[0])

    def _reach(self, call: str, peer: Any) -> tuple[ptx.At, str, str]:
        if peer is None:
            return ptx.At(self.address), "shared", "cta"
        there = cluster.peer_address(call, self.address, peer, awaited=self.awaited)
        return ptx.At(there), "shared::cluster", "cluster"

    def _probe(self, parity: Any, scope: str | None, relaxed: bool, suspend: bool) -> str:
        require_range("Mbarrier.wait", "parity", parity, 0, 1)
        require_one_of("Mbarrier.wait", "scope", scope, (None, "cta", "cluster"))
        if not target.SM_90:
            return "mbarrier.test_wait.parity.shared.b64"
        scope = scope or ("cluster" if cluster.size() > 1 else "cta")
        order = "relaxed" if relaxed else "acquire"
        return f"mbarrier.{'try' if suspend else 'test'}_wait.parity.{order}.{scope}.shared.b64"

    def try_wait(
        self,
        parity: Any,
        *,
        scope: Literal["cta", "cluster"] | None = None,
        relaxed: bool = False,
        suspend: bool = True,
    ) -> Boolean:
        """Whether the phase of this parity is complete. PTX: `mbarrier.try_wait.parity`.

        It may first sleep for a short while; with `suspend=False` it is `mbarrier.test_wait`.
        """
        probe = self._probe(parity, scope, relaxed, suspend)
        done: Boolean = ptx.emit(probe, Boolean, ptx.At(self.address), Int32(parity))
        return done

    def wait(
        self,
        parity: Any,
        *,
        scope: Literal["cta", "cluster"] | None = None,
        relaxed: bool = False,
        name: str | None = None,
        number: Any = 0,
    ) -> None:
        """Wait until the phase of this parity is complete. PTX: a loop on `mbarrier.try_wait`.

        The writes of those who arrived are then visible, as far as `scope`, which is by default
        the cluster if there is one. Checked mode and timelines call it `name`, in which `{}`
        stands for `number`.
        """
        name, probe = (
            name or name_of(self, "an mbarrier"),
            self._probe(parity, scope, relaxed, True),
        )
        with profiling.region(profiling.WAIT + name.replace(" {}", "")):
            if checked.enabled():
                what = name.replace("{}", "{0}") + ", in a phase of parity {1}"
                checked.bounded_wait(
                    lambda: self.try_wait(parity, scope=scope, relaxed=relaxed),
                    what,
                    number,
                    parity,
                )
            else:
                ptx.emit(_WAIT_LOOP.replace("PROBE", probe), ptx.At(self.address), Int32(parity))


def allocate_at_entry(arrivals: int, count: int) -> Mbarrier:
    """`Mbarrier.allocate` as the kernel starts, where one synchronisation publishes them all."""

    def publish() -> Int32:
        mark = _dsl.placeholder()
        _publish()
        return mark

    with _dsl.before(trace.at_entry("barriers are published", publish)):
        return Mbarrier.allocate(arrivals, count, publish=False)


def _publish() -> None:
    if cluster.size() > 1:
        fence.mbarrier_init()
        cluster.arrive(relaxed=True)
        cluster.wait()
    else:
        if target.SM_90:
            fence.async_proxy()
        arch.sync_threads()


def require_whole_block() -> None:
    callers = analysis.callers()
    require(
        len(callers.threads) in (0, analysis.block_threads()),
        f"Barriers and pipelines are set up by the whole block, but only warps "
        f"{sorted(callers.warps)} get here. Move this before the roles part.",
    )
