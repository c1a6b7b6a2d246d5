"""Blackwell's tensor memory: 128 lanes of 512 columns of 32 bits, beside the tensor cores."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cutlass import Constexpr, Float32, Int32, Numeric, Uint32, cute
from cutlass.cute import arch

from tilekit import _dsl, analysis, cluster, ldst, numeric, ptx, target, trace, warp
from tilekit.errors import require, require_one_of, require_range
from tilekit.target import WARP

LANES = 128
COLUMNS = 512

Shape = Literal["32x32b", "16x64b", "16x128b", "16x256b"]
_WORDS = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}
"""The registers that one repetition of each shape gives a thread."""


def fence_before_sync() -> None:
    """Order tcgen05 work before a signal. PTX: `tcgen05.fence::before_thread_sync`."""
    target.UMMA.require("tmem.fence_before_sync")
    ptx.emit("tcgen05.fence::before_thread_sync")


def fence_after_sync() -> None:
    """Order tcgen05 work after a wait. PTX: `tcgen05.fence::after_thread_sync`."""
    target.UMMA.require("tmem.fence_after_sync")
    ptx.emit("tcgen05.fence::after_thread_sync")


def cta_group(call: str, pair: bool) -> str:
    """The modifier that says who takes part, which is the same throughout a kernel."""
    trace.require_kernel(call)
    target.UMMA.require(call)
    require(
        trace.once("pair", lambda: pair) == pair,
        f"{call}: a kernel works either in pairs of blocks or without, but this one does both.",
    )
    if pair:
        cluster.require_pair(call)
    return f"cta_group::{1 + pair}"


def _require_uniform(call: str, argument: str, value: Any) -> None:
    require(
        isinstance(value, int) or not analysis.callers().must_vary(_dsl.term(value)),
        f"{call}: `{argument}` must be the same in all the threads of a warp.",
    )


@dataclass(frozen=True)
class Tmem:
    """Some columns of tensor memory, in all 128 lanes. `memory[start:stop]` is a part of them."""

    address: Int32
    columns: Constexpr[int]
    dtype: Constexpr[type[Numeric]] = Float32
    """What it holds. Narrow types are packed, and as an MMA's operand a lane is a row."""
    pair: Constexpr[bool] = False

    @property
    def shape(self) -> tuple[int, int]:
        return LANES, 32 * self.columns // self.dtype.width

    def __getitem__(self, columns: slice) -> "Tmem":
        require(
            isinstance(columns, slice)
            and all(isinstance(end, int | None) for end in (columns.start, columns.stop)),
            "Tmem: indexing takes a slice with constant ends. For a run-time place, use `part`.",
        )
        start, stop = columns.start or 0, self.columns if columns.stop is None else columns.stop
        require(
            0 <= start < stop <= self.columns and columns.step is None,
            f"Tmem: columns {start}:{stop} are not among its {self.columns}.",
        )
        return replace(self, address=self.address + start, columns=stop - start)

    def part(self, index: Any, columns: int) -> "Tmem":
        """Part `index`, which may be a run-time value, of parts of that many columns."""
        _require_uniform("Tmem.part", "index", index)
        first = index * columns if isinstance(index, int) else 0
        return replace(self[first : first + columns], address=self.address + index * columns)

    def _pieces(self, call: str, shape: str, lower_half: Any) -> list[tuple[str, ptx.At, int]]:
        """The instructions that cover the columns: each one's modifiers, address and registers."""
        warp.require_whole(call)
        target.UMMA.require(call)
        require_one_of(call, "shape", shape, _WORDS)
        width, words = int(shape[3:-1]) // 32, _WORDS[shape]
        require(
            self.columns % width == 0 and self.columns // width * words < 255,
            f"{call}: with shape {shape}, the {self.columns} columns must be a multiple of {width} "
            "and fit in a thread's registers. Take a slice of them.",
        )
        require(
            shape != "32x32b" or lower_half is False,
            f"{call}: shape 32x32b covers all 32 of the warp's lanes, so it has no `lower_half`.",
        )
        require_range(call, "lower_half", lower_half, 0, 1)
        _require_uniform(call, "lower_half", lower_half)
        # A warp reaches only its own quarter of the lanes.
        lane = WARP * (warp.index() & 3) + 16 * Int32(lower_half)
        pieces, column = [], 0
        while column < self.columns:
            repeats = min(128 // words, 1 << ((self.columns - column) // width).bit_length() - 1)
            where = ptx.At(self.address + (lane << 16) + column)
            pieces.append((f"sync.aligned.{shape}.x{repeats}.b32", where, repeats * words))
            column += repeats * width
        return pieces

    def load(self, shape: Shape = "32x32b", *, lower_half: Any = False) -> cute.TensorSSA:
        """Read this warp's lanes. The whole warp calls. PTX: `tcgen05.ld`, `tcgen05.wait::ld`.

        Warp w has lanes 32 * (w % 4) and the 31 after. With shape 32x32b each thread gets one lane.
        The others cover 16 lanes, the first unless `lower_half`; 16x256b gives a `Fragment`'s band.
        """
        words: list[Numeric] = []
        for modifiers, where, count in self._pieces("Tmem.load", shape, lower_half):
            text = f"tcgen05.ld.{modifiers} $0, $1; tcgen05.wait::ld.sync.aligned;"
            loaded = ptx.emit(text, [Uint32] * count, where)
            words += loaded if count > 1 else [loaded]
        return numeric.bitcast(numeric.vector(words), self.dtype)

    def store(self, values: Any, shape: Shape = "32x32b", *, lower_half: Any = False) -> None:
        """Write what `load` would read. The whole warp calls. PTX: `tcgen05.st` and its wait."""
        pieces = self._pieces("Tmem.store", shape, lower_half)
        words = numeric.registers(values, Uint32)
        needed = sum(count for *_, count in pieces)
        require(
            len(words) == needed and values.dtype is self.dtype,
            f"Tmem.store: each thread must give {32 * needed} bits of {self.dtype.__name__}, not "
            f"{32 * len(words)} of {values.dtype.__name__}.",
        )
        for modifiers, where, count in pieces:
            ptx.emit(f"tcgen05.st.{modifiers}", where, words[:count])
            words = words[count:]
        ptx.emit("tcgen05.wait::st.sync.aligned")


@dataclass
class _Arena:
    """A kernel's one hardware allocation, which `allocate` shares out."""

    base: Int32
    size: Int32
    taken: list[int] = field(default_factory=list)


def allocate(columns: int, dtype: type[Numeric] = Float32, *, pair: bool = False) -> Tmem:
    """Take columns of tensor memory until the kernel ends. With `pair`, in both blocks of a pair.

    All of a kernel's requests make one `tcgen05.alloc` as it starts, of the next power of two,
    and one `tcgen05.dealloc` as it ends. So call it from anywhere, and free nothing.
    """
    call = "tmem.allocate"
    group = cta_group(call, pair)
    require(type(columns) is int and columns > 0, f"{call}: `columns` must be a positive constant.")
    threads = analysis.block_threads()
    require(threads % WARP == 0, f"{call} needs whole warps, but the block has {threads} threads.")
    arena = trace.at_entry("tensor memory", lambda: _open(group, pair))
    first = sum(arena.taken)
    arena.taken.append(-(-columns // 16) * 16)
    require(
        sum(arena.taken) <= COLUMNS,
        f"{call}: the kernel asks for {' + '.join(map(str, arena.taken))} columns, "
        f"but tensor memory has {COLUMNS}. Narrow the tile, or give the accumulator `buffers=1`.",
    )
    return trace.at_entry(
        ("columns", first), lambda: Tmem(arena.base + first, columns, dtype, pair)
    )


def _synchronise(pair: bool) -> None:
    """A barrier for the block or the pair, which also orders their tcgen05 work."""
    fence_before_sync()
    (cluster.sync if pair else arch.sync_threads)()
    fence_after_sync()


def _open(group: str, pair: bool) -> _Arena:
    slot, size = trace.allocate_shared("tensor memory's address", 4, 4), _dsl.placeholder()
    if pair:
        cluster.sync()  # The two blocks allocate together, so both must have started.
    first_warp = warp.index() == 0
    with _dsl.when(first_warp):
        ptx.emit(f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32", ptx.At(slot.toint()), size)
        ptx.emit(f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned")
    _synchronise(pair)
    arena = _Arena(arch.make_warp_uniform(ldst.lds32(slot, dtype=Int32)), size)

    def close() -> None:
        _synchronise(pair)
        with _dsl.when(first_warp):
            ptx.emit(f"tcgen05.dealloc.{group}.sync.aligned.b32", arena.base, size)
        _dsl.define(size, lambda: max(32, 1 << (sum(arena.taken) - 1).bit_length()))

    trace.at_exit(close)
    return arena
