"""An estimate of the time that a GEMM takes on Hopper, for many configurations at once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch
from numpy import maximum, minimum, where

from tilekit.kernels.tiling import BAND_ROWS, MAX_STAGES, Config
from tilekit.ops.rates import HOPPER, Rates

LINE = 128
"""The bytes of a cache line."""

_STAGE_MEMORY = 214 * 1024  # About what `Config.buffers` leaves for stages, whatever the outbox.


class Gpu(NamedTuple):
    multiprocessors: int
    bandwidth: float
    """Of its memory, in bytes for each ns."""

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Gpu":
        card = torch.cuda.get_device_properties(device)
        return Gpu(card.multi_processor_count, card.memory_clock_rate * card.memory_bus_width / 4e6)


@dataclass(frozen=True)
class Problem:
    """A product whose result has contiguous rows. Pairs describe `a` and `b`."""

    m: Any
    n: Any
    """One of the two may be an array."""
    k: int
    batch: int = 1
    itemsize: int = 2
    out_itemsize: int = 2
    k_major: tuple[bool, bool] = (True, True)
    pitches: tuple[Any, Any] = (0, 0)
    """The bytes from row to row, modulo a cache line."""
    aligned_output: bool = True
    epilogue: float = 0.0
    """How much work it has, where a bias and a GELU make 1."""
    crowded: bool = False
    """Whether the epilogue's operands take many registers."""
    float8: bool = False
    promote: bool = False
    repeats: float = 1
    """How often each element of `a` occurs in it, as among the patches of a convolution."""


class Choice(NamedTuple):
    config: Config
    parts: int = 0
    """With stream-K: among about how many clusters, at most, a tile is shared."""

    def transposed(self) -> "Choice":
        """The same work, for the product whose result is the transpose."""
        return self._replace(config=replace(self.config, swap=not self.config.swap))


def _ceil(a: Any, b: Any) -> Any:
    return numpy.ceil(a / b)


def _halvings(unit: int, size: Any) -> Any:
    """How often `unit` must be halved to divide `size`."""
    return numpy.log2(unit / numpy.gcd(numpy.int64(size), unit))


def _blend(sharpness: float, *times: Any) -> Any:
    """The longest, and a little more if the others come close."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def packing_nanoseconds(problem: Problem, packs: Sequence[bool], gpu: Gpu) -> float:
    """What it takes to copy those of `a` and `b` for which `packs` is true."""
    copied = itertools.compress((problem.m, problem.n), packs)
    nbytes = [2 * problem.batch * rows * problem.k * problem.itemsize for rows in copied]
    return sum(2.5 * HOPPER.launch + each / (0.6 * gpu.bandwidth) for each in nbytes)


class _Work(NamedTuple):
    """How a problem falls on the clusters."""

    rows: Any
    columns: Any
    down: Any
    across: Any
    depth: Any
    rounds: Any
    clusters: Any
    parts: Any
    """Among how many clusters each tile of the last round is shared."""
    uneven: Any
    """Whether clusters' shares span tiles, so that they are all at different steps."""


class Model:
    """Estimates for a list of choices. Each attribute is a column, with a row for each choice."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        def column(read: Callable[[Config], Any]) -> Any:
            return numpy.array([[read(choice.config)] for choice in choices], float)

        self.m, self.n, self.k, self.blocks, self.swap, self.promote, self.trim, self.half = (
            column(attrgetter(name))
            for name in ("m", "n", "k", "blocks", "swap", "promote", "trim", "half")
        )
        self.x, self.y, self.z = numpy.array([c.config.cluster for c in choices], float).T[
            ..., None
        ]
        self.backlog = column(lambda config: config.overlap == "backlog")
        self.size, self.pdl = self.x * self.y * self.z, column(attrgetter("pdl"))
        self.ping_pong = column(lambda config: config.overlap == "ping-pong")
        self.parts = numpy.array([[choice.parts or 1] for choice in choices], float)

    def nanoseconds(self, problem: Problem, gpu: Gpu, r: Rates = HOPPER) -> Any:
        """The slowest of an SM's work, the power limit and memory, plus what overlaps none."""
        work = self._work(problem)
        cycles, step = self._step(problem, work, gpu, r)
        last, between = self._tile_end(problem, work, step, r)
        steps = _ceil(work.depth, self.z)
        sm = (work.rounds - 1) * (steps * step + between) + _ceil(steps, work.parts) * step

        all_steps = problem.batch * work.down * work.across * work.depth * self.x * self.y
        energy = cycles * r.power * (1 + r.read_power * 256 / self.n)
        busy = _blend(r.power_overlap, sm, all_steps * energy / gpu.multiprocessors)
        multicast, streamed = self.x * self.y > 1, self.parts > 1
        busy = busy * (1 + self.trim * r.trim + streamed * r.stream_k + multicast * r.coupling)
        # Rule out what wins too rarely to foresee: a single round whose blocks are all at different
        # steps, and clusters of four on aligned operands.
        aligned = problem.pitches[0] + problem.pitches[1] == 0
        busy = where(work.uneven & (work.rounds == 1) | (self.size > 2) & aligned, 4 * busy, busy)
        memory = self._memory_bytes(problem, work, r) / (gpu.bandwidth * r.memory)

        start = r.launch + multicast * r.multicast
        start = start + (1 - self.pdl) * r.late_start - self.half * r.early_start
        first = r.first_stage * (self.m + self.n) * self.k * problem.itemsize
        return start + first + _blend(r.memory_overlap, busy, memory) + last

    def _oriented(self, of_a: Any, of_b: Any) -> tuple[Any, Any]:
        return where(self.swap, of_b, of_a), where(self.swap, of_a, of_b)

    def _work(self, problem: Problem) -> _Work:
        """As `TileOrder` and `StreamK` deal it."""
        rows, columns = self._oriented(problem.m, problem.n)
        down, across = _ceil(rows, self.m * self.x), _ceil(columns, self.n * self.y)
        tiles, depth = problem.batch * down * across, _ceil(problem.k, self.k)
        resident = self.blocks // self.size
        rounds, left = _ceil(tiles, resident), (tiles - 1) % resident + 1
        parts = depth / maximum(_ceil(left * depth, resident), _ceil(depth, self.parts))
        streamed = where(rounds > 1, resident, _ceil(tiles * parts, 1))
        clusters = where(self.parts > 1, streamed, _ceil(tiles, rounds))
        even = tiles * _ceil(parts, 1) <= resident
        clusters = where(even, tiles * _ceil(parts, 1), clusters)
        return _Work(
            rows, columns, down, across, depth, rounds, clusters, parts, ~even & (parts > 1)
        )

    def _footprint(self, work: _Work, clusters: Any) -> tuple[Any, Any]:
        """The rows and the columns of tiles that so many neighbouring clusters cover."""
        band = maximum(BAND_ROWS // (self.m * self.x), clusters / work.across)
        rows = minimum(minimum(work.down, band), clusters)
        return rows, clusters / rows

    def _memory_bytes(self, problem: Problem, work: _Work, r: Rates) -> Any:
        """What is read once, some of what later rounds read again, and what is written."""
        once = problem.batch * (problem.m / problem.repeats + problem.n)
        rows, columns = self._footprint(work, work.clusters / work.parts)
        each = rows * self.m * self.x + columns * self.n * self.y
        again = maximum(each * (work.rounds + work.uneven) - once, 0)
        read = (once + again * r.reread) * problem.k * problem.itemsize
        read = read * (1 + r.short_reads * (self.k * problem.itemsize <= LINE))
        return read + problem.batch * problem.m * problem.n * problem.out_itemsize * r.write

    def _step(self, problem: Problem, work: _Work, gpu: Gpu, r: Rates) -> tuple[Any, Any]:
        """A step's cycles on the tensor cores, and its time."""
        m, n, x, y, k_bytes = self.m, self.n, self.x, self.y, self.k * problem.itemsize
        # An MMA takes 64 rows and 32 bytes of K. A narrow one waits for shared memory.
        cycles = m / 64 * k_bytes / 32 * maximum(n / 2, 16 + n / 4)
        multiply = cycles * r.cycle * (1 + self.promote * r.promotion)

        # Rows that straddle cache lines, and narrow ones, take more requests.
        k_major, pitches = self._oriented(*problem.k_major), self._oriented(*problem.pitches)
        a_slow, b_slow = (
            where(along, r.misaligned, r.misaligned_across) * (_halvings(LINE, pitch) / 3) ** 2
            for along, pitch in zip(k_major, pitches, strict=True)
        )
        b_slow = b_slow + r.narrow * ~k_major[1] * (2 ** _halvings(64, n) - 1)
        crowd = (work.clusters * self.size / gpu.multiprocessors) ** r.crowding
        a, b = k_bytes * work.rows / (work.down * x), k_bytes * work.columns / (work.across * y)
        # Only rows that are contiguous along K can be left out one by one.
        a_cost = where(k_major[0], a, k_bytes * m) * (1 + a_slow * crowd)
        b_cost = where(k_major[1], b, k_bytes * n) * (1 + b_slow * crowd)
        load = (a_cost / y + b_cost / x) / r.issue

        free = _STAGE_MEMORY / (1 + self.half) - 4 * m * (n - n / self.z)
        latency = r.latency / (minimum(free // (k_bytes * (m + n)), MAX_STAGES) - 1 + self.half)
        a, b = a * x * (1 + a_slow * r.slow_port), b * y * (1 + b_slow * r.slow_port)
        port = self._through_a_port(work, a * self.z, b * self.z, gpu, r) / r.port
        time = _blend(r.step_overlap, multiply, load, latency, port) + r.step

        # Filling is slow, and holds up the blocks that have the last rows or columns.
        filled = maximum(work.down * m * x - work.rows, work.across * n * y - work.columns)
        edge = load + minimum(filled, 256) * (1 - self.trim) * k_bytes * r.fill
        affected = minimum(1 / work.rounds + r.edge / minimum(work.down, work.across), 1)
        return cycles, time + maximum(edge - time, 0) * affected

    def _through_a_port(self, work: _Work, a: Any, b: Any, gpu: Gpu, r: Rates) -> Any:
        """The bytes of a step for the busiest GPC.

        Its SMs share a port to L2, where requests for the same tile merge if they come at about the
        same time. Blocks that start early have random neighbours, and pack into the GPCs that
        finish first. Those that start in order have neighbours of their own patch. Over a long
        round or many rounds, blocks drift apart.
        """
        blocks = work.clusters * self.size
        packed = 2 * blocks > gpu.multiprocessors * (1 + self.half)
        share = minimum(r.packing / where(packed, blocks, gpu.multiprocessors), 1)
        tiles = zip(self._footprint(work, work.clusters), (a, b), strict=True)
        merged = sum(n * (1 - (1 - share) ** (work.clusters / n)) * size for n, size in tiles)

        steps, later = work.depth / (self.z * work.parts), (work.rounds - 1) * work.depth
        drift = r.drift * (work.rounds == 1) * (1 - numpy.exp(-((steps / r.drift_steps) ** 2)))
        drift = drift + r.round_drift * (1 - numpy.exp(-later / r.round_drift_steps))
        drift = drift + r.tile_drift * minimum((work.rounds - 1) / work.depth, 2)
        ordered = (1 - self.pdl) * ~work.uneven * numpy.exp(-later / r.order_steps)
        nbytes = merged + (share * work.clusters * (a + b) - merged) * drift
        return nbytes * r.in_order**ordered * (1 + r.shared_b * (self.x > 1))

    def _tile_end(self, problem: Problem, work: _Work, step: Any, r: Rates) -> tuple[Any, Any]:
        """The time that the last tile's end takes, and that of each earlier one."""
        width = self.n / self.z
        values = self.m * width
        by_lanes = r.unaligned_store + r.narrow_store * _halvings(128, width)
        slower = self.swap * r.swapped_store + (1 - problem.aligned_output) * by_lanes
        slower = slower + r.narrow_piece * (2 ** _halvings(64, width) - 1)
        slower = slower + problem.aligned_output * r.ragged_store * _halvings(
            LINE, problem.n * problem.out_itemsize
        )
        store = values * problem.out_itemsize * (1 + slower) / r.store
        function = values * problem.epilogue * r.function
        exchange = (self.z > 1) * (r.exchange_latency + 4 * values * (self.z - 1) / r.exchange)

        exposed = where(self.backlog, r.backlog, 1) * store + function + exchange
        alone = (store + function) * (1 + r.ping_pong)  # One warpgroup does all of it.
        between = where(self.ping_pong, maximum(alone - work.depth * step, 0), exposed)
        last = where(self.ping_pong, alone, store + function + exchange)

        gather = _ceil(work.parts - 1, 1) * (r.gather_latency + 4 * values / r.gather)
        handover = r.handover + 4 * values / r.publish + gather
        return last + (work.parts > 1) * handover, between
