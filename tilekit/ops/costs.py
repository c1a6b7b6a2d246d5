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
    misaligned: tuple[Any, Any] = (False, False)
    """Whether rows start between cache lines."""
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


class Rates(NamedTuple):
    """The model's constants, in ns and bytes. `python -m benchmarks.calibrate` fits them."""

    launch: float = 2070
    exit_barrier: float = 539
    cycle: float = 0.569
    promotion: float = 0.248
    step: float = 8.53
    load: float = 329
    issue: float = 262
    misaligned: float = 3.52
    narrow: float = 3.3
    fill: float = 0.0121
    edge: float = 0.649
    trim: float = 0.00778
    stream_k: float = 0.0222
    latency: float = 946
    port: float = 1660
    packing: float = 34.3
    abreast: float = 0.591
    drift: float = 0.156
    drift_steps: float = 53.3
    step_overlap: float = 6.92
    power: float = 0.431
    read_power: float = 0.0866
    port_power: float = 0.00482
    power_overlap: float = 4.47
    memory: float = 1.01
    short_reads: float = 0.0252
    write: float = 1.34
    memory_overlap: float = 2.96
    tile: float = 174
    store: float = 85.3
    swapped_store: float = 0.803
    unaligned_store: float = 1.09
    narrow_store: float = 5.65
    narrow_piece: float = 0.123
    function: float = 0.0345
    backlog: float = 0.347
    ping_pong: float = 0.116
    exchange: float = 25.8
    exchange_latency: float = 113
    handover: float = 751
    publish: float = 60.5
    gather: float = 125
    gather_latency: float = 137


HOPPER = Rates()


def _ceil(a: Any, b: Any) -> Any:
    return numpy.ceil(a / b)


def _blend(sharpness: float, *times: Any) -> Any:
    """The longest, and a little more if the others come close."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def packing_nanoseconds(problem: Problem, packs: Sequence[bool], gpu: Gpu) -> float:
    """What it takes to copy those of `a` and `b` for which `packs` is true."""
    copied = itertools.compress((problem.m, problem.n), packs)
    nbytes = [2 * problem.batch * rows * problem.k * problem.itemsize for rows in copied]
    return sum(1.5 * HOPPER.launch + each / (0.6 * gpu.bandwidth) for each in nbytes)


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
    even: Any
    """Whether each cluster has a part of one tile, and its neighbours that part of others."""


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
        self.ping_pong = column(lambda config: config.overlap == "ping-pong")
        self.parts = numpy.array([[choice.parts or 1] for choice in choices], float)

    def nanoseconds(self, problem: Problem, gpu: Gpu, r: Rates = HOPPER) -> Any:
        """The slowest of an SM's work, the power limit and memory, plus what overlaps none."""
        work = self._work(problem)
        cycles, step, traffic = self._step(problem, work, gpu, r)
        last, between = self._tile_end(problem, work, step, r)
        steps = _ceil(work.depth, self.z)
        sm = (work.rounds - 1) * (steps * step + between) + _ceil(steps, work.parts) * step

        all_steps = problem.batch * work.down * work.across * work.depth * self.x * self.y
        energy = cycles * r.power * (1 + r.read_power * 256 / self.n) + traffic * r.port_power
        busy = _blend(r.power_overlap, sm, all_steps * energy / gpu.multiprocessors)

        read = (problem.m / problem.repeats + problem.n) * problem.k * problem.itemsize
        read = read * (1 + r.short_reads * (self.k * problem.itemsize <= LINE))
        written = problem.m * problem.n * problem.out_itemsize * r.write
        memory = problem.batch * (read + written) / (gpu.bandwidth * r.memory)
        busy = _blend(
            r.memory_overlap,
            busy * (1 + self.trim * r.trim + (self.parts > 1) * r.stream_k),
            memory,
        )
        return r.launch + busy + last + (self.x * self.y > 1) * r.exit_barrier

    def _oriented(self, of_a: Any, of_b: Any) -> tuple[Any, Any]:
        return where(self.swap, of_b, of_a), where(self.swap, of_a, of_b)

    def _work(self, problem: Problem) -> _Work:
        """As `TileOrder` and `StreamK` deal it."""
        rows, columns = self._oriented(problem.m, problem.n)
        down, across = _ceil(rows, self.m * self.x), _ceil(columns, self.n * self.y)
        tiles, depth = problem.batch * down * across, _ceil(problem.k, self.k)
        resident = self.blocks // (self.x * self.y * self.z)
        rounds, left = _ceil(tiles, resident), (tiles - 1) % resident + 1
        parts = depth / maximum(_ceil(left * depth, resident), _ceil(depth, self.parts))
        streamed = where(rounds > 1, resident, _ceil(tiles * parts, 1))
        clusters = where(self.parts > 1, streamed, _ceil(tiles, rounds))
        even = tiles * _ceil(parts, 1) <= resident
        clusters = where(even, tiles * _ceil(parts, 1), clusters)
        return _Work(rows, columns, down, across, depth, rounds, clusters, parts, even)

    def _step(self, problem: Problem, work: _Work, gpu: Gpu, r: Rates) -> tuple[Any, Any, Any]:
        """A step's cycles on the tensor cores, its time, and a block's bytes from L2."""
        m, n, x, y, k_bytes = self.m, self.n, self.x, self.y, self.k * problem.itemsize
        # An MMA takes 64 rows and 32 bytes of K. A narrow one waits for shared memory.
        cycles = m / 64 * k_bytes / 32 * maximum(n / 2, 16 + n / 4)
        multiply = cycles * r.cycle * (1 + self.promote * r.promotion)

        a = k_bytes * work.rows / (work.down * x)
        b = k_bytes * work.columns / (work.across * y)
        misaligned, k_major = self._oriented(*problem.misaligned), self._oriented(*problem.k_major)
        narrow = ~k_major[1] * (64 / numpy.gcd(n.astype(int), 64) - 1)
        # Only rows that are contiguous along K can be left out one by one.
        a_cost = where(k_major[0], a, k_bytes * m) * (1 + r.misaligned * misaligned[0])
        b_cost = where(k_major[1], b, k_bytes * n) * (
            1 + r.misaligned * misaligned[1] + r.narrow * narrow
        )
        issued = a_cost / y + b_cost / x
        load = maximum((a + b) / r.load, issued / r.issue)

        free = _STAGE_MEMORY / (1 + self.half) - 4 * m * (n - n / self.z)
        latency = r.latency / (minimum(free // (k_bytes * (m + n)), MAX_STAGES) - 1 + self.half)
        port, traffic = self._through_a_port(work, a * x * self.z, b * y * self.z, gpu, r)
        time = _blend(r.step_overlap, multiply, load, latency, port / r.port) + r.step

        # Filling is slow, and holds up the blocks that have the last rows or columns.
        filled = maximum(work.down * m * x - work.rows, work.across * n * y - work.columns)
        edge = load + minimum(filled, 256) * (1 - self.trim) * k_bytes * r.fill
        affected = minimum(1 / work.rounds + r.edge / minimum(work.down, work.across), 1)
        return cycles, time + maximum(edge - time, 0) * affected, traffic

    def _through_a_port(self, work: _Work, a: Any, b: Any, gpu: Gpu, r: Rates) -> tuple[Any, Any]:
        """The bytes of a step for the fullest group of SMs, and for a block on average.

        The SMs of a GPC share a port to L2, where requests for the same tile merge. If a whole grid
        cannot start beside the one before it, its blocks pack into the groups that finish first.
        In one long round they drift apart, and fewer requests merge.
        """
        blocks = work.clusters * self.x * self.y * self.z
        packed = 2 * blocks > gpu.multiprocessors * (1 + self.half)
        share = minimum(r.packing / where(packed, blocks, gpu.multiprocessors), 1)
        phases = where(work.rounds == 1, work.parts ** where(work.even, r.abreast, 1), 1)
        together = work.clusters / phases
        band = maximum(BAND_ROWS // (self.m * self.x), together / work.across)
        rows = minimum(minimum(work.down, band), together)
        tiles = (rows, a), (together / rows, b)
        nbytes = phases * sum(n * (1 - (1 - share) ** (together / n)) * size for n, size in tiles)
        apart = share * work.clusters * (a + b)
        steps = (work.rounds == 1) * work.depth / (self.z * work.parts)
        drift = r.drift * (1 - numpy.exp(-((steps / r.drift_steps) ** 2)))
        return nbytes + (apart - nbytes) * drift, nbytes / (share * blocks)

    def _tile_end(self, problem: Problem, work: _Work, step: Any, r: Rates) -> tuple[Any, Any]:
        """The time that the last tile's end takes, and that of each earlier one."""
        values = self.m * self.n / self.z
        by_lanes = r.unaligned_store + r.narrow_store * (self.n / self.z % 128 > 0)
        slower = self.swap * r.swapped_store + (not problem.aligned_output) * by_lanes
        slower = slower + r.narrow_piece * (64 / numpy.gcd((self.n / self.z).astype(int), 64) - 1)
        store = values * problem.out_itemsize * (1 + slower) / r.store
        function = values * problem.epilogue * r.function
        exchange = (self.z > 1) * (r.exchange_latency + 4 * values * (self.z - 1) / r.exchange)

        exposed = r.tile + where(self.backlog, r.backlog, 1) * store + function + exchange
        alone = (store + function) * (1 + r.ping_pong)  # One warpgroup does all of it.
        between = where(self.ping_pong, maximum(alone - work.depth * step, 0), exposed)
        last = where(self.ping_pong, alone, store + function + exchange)

        gather = _ceil(work.parts - 1, 1) * (r.gather_latency + 4 * values / r.gather)
        handover = r.handover + 4 * values / r.publish + gather
        return last + (work.parts > 1) * handover, between
