"""Which GEMM configuration suits a shape, from an estimate of the time that each would take."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch

from tilekit.kernels.tiling import Config

MAX_KERNELS = 11
"""For one N and K, whatever M is. The kernel that packs an operand makes it a dozen."""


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
    """A product whose result has contiguous rows. For the estimate, `m` may be an array."""

    m: Any
    n: int
    k: int
    batch: int = 1
    itemsize: int = 2
    out_itemsize: int = 2
    k_major: tuple[bool, bool] = (True, True)
    misaligned: bool = False
    """Whether the operands' rows start between cache lines."""
    aligned_output: bool = True
    epilogue: float = 0.0
    """How much work it has, where a bias and a GELU make 1."""
    promote: bool = False


class Choice(NamedTuple):
    config: Config
    parts: int = 0
    """With stream-K, among how many clusters at most a tile is shared."""

    def transposed(self) -> "Choice":
        """The same work, for the product whose result is the transpose."""
        return self._replace(config=replace(self.config, swap=not self.config.swap))


class Rates(NamedTuple):
    """Hopper's constants, in ns and bytes. `python -m benchmarks.calibrate` fits them."""

    launch: float = 1700
    cluster_launch: float = 500
    exit_barrier: float = 450
    cycle: float = 0.55
    step: float = 30
    load: float = 115
    misaligned_load: float = 0.3
    narrow_load: float = 0.2
    shared_load: float = 12000
    multicast: float = 0.5
    overlap: float = 6
    power: float = 0.58
    load_power: float = 0.002
    memory: float = 0.88
    tile: float = 250
    store: float = 45
    backlog: float = 0.15
    ping_pong: float = 0.02
    exchange: float = 25
    handover: float = 2000
    publish: float = 30
    gather: float = 100
    gather_latency: float = 300
    skew: float = 0.1
    smooth: float = 5
    swapped_store: float = 0.3


HOPPER = Rates()


def _ceil(a: Any, b: Any) -> Any:
    return -(-a // b)


def _blend(power: float, *times: Any) -> Any:
    """The longest, and a little more if the others come close."""
    return sum(time**power for time in times) ** (1 / power)


def _work(choice: Choice, problem: Problem, gpu: Gpu) -> tuple[Any, ...]:
    """The clusters' tiles, how many can run at once, the steps of each, and those of a share."""
    config, (x, y, z) = choice.config, choice.config.cluster
    rows, columns = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
    tiles = problem.batch * _ceil(rows, config.m * x) * _ceil(columns, config.n * y)
    resident, depth = gpu.multiprocessors // (x * y * z), _ceil(problem.k, config.k)
    share = numpy.maximum(
        _ceil(tiles % resident * depth, resident), _ceil(depth, choice.parts or 1)
    )
    return tiles, resident, depth, share


def estimate(choice: Choice, problem: Problem, gpu: Gpu, rates: Rates = HOPPER) -> Any:
    """Nanoseconds: the slowest of an SM's work, the power limit and memory, and what is serial."""
    config, r = choice.config, rates
    (x, y, z), m, n, k_bytes = config.cluster, config.m, config.n, config.k * problem.itemsize
    tiles, resident, depth, share = _work(choice, problem, gpu)
    rounds = _ceil(tiles, resident)
    shared = (tiles % resident > 0) & (share < depth)
    steps = _ceil(depth, z) * (rounds - shared) + shared * _ceil(share, z)

    # One step. A narrow MMA waits for shared memory.
    mma = m * k_bytes / 2048 * numpy.maximum(n / 2, 16 + n / 4) * r.cycle
    k_major = problem.k_major[:: -1 if config.swap else 1]
    narrow = [(1 - major) * (side % 64 > 0) for major, side in zip(k_major, (m, n), strict=True)]
    waste = 1 + r.misaligned_load * problem.misaligned
    landed = k_bytes * waste * (m + n * (1 + r.narrow_load * narrow[1]))
    fetched = k_bytes * waste * (m + n - r.multicast * (m - m / y + n - n / x))
    step = _blend(r.overlap, mma, landed / r.load) + r.step
    all_steps = tiles * depth * x * y

    # What a tile's end costs, in full for the last one.
    stored = m * n / z * problem.out_itemsize * (1 + r.swapped_store * config.swap)
    store = stored / r.store * (1 + 1.0 * (1 - problem.aligned_output))
    function = m * n / z * 0.04 * problem.epilogue
    exchange = (z > 1) * 2 * m * n / r.exchange
    backlog, ping_pong = config.overlap == "backlog", config.overlap == "ping-pong"
    exposed = 1 - backlog * (1 - r.backlog) - backlog * 0.3 * (1 - problem.aligned_output) * -1
    between = (1 - ping_pong) * (r.tile + store * exposed + function + exchange)
    between += ping_pong * numpy.maximum(store * r.ping_pong, 2 * (store + function) - depth * step)
    partial, others = 4 * m * n / z, _ceil(depth, share) - (depth % share == 0)
    handover = r.handover + partial / r.publish + others * (r.gather_latency + partial / r.gather)

    sm = steps * step + (rounds - 1) * between
    flops = problem.batch * problem.m * problem.n * problem.k * problem.itemsize / 8192
    power = (flops * r.power + all_steps * fetched * r.load_power) / gpu.multiprocessors
    traffic = all_steps * fetched / r.shared_load
    inputs = (problem.m + problem.n) * problem.k * problem.itemsize
    nbytes = problem.batch * (inputs + problem.m * problem.n * problem.out_itemsize)
    memory = nbytes / (gpu.bandwidth * r.memory)
    skewed = shared * (tiles % resident * depth / all_steps * x * y) * (depth % share > 0)
    busy = _blend(r.smooth, sm, power, traffic * (1 + r.skew * skewed), memory)
    start = r.launch + (x * y * z > 1) * r.cluster_launch + (x * y > 1) * r.exit_barrier
    return start + busy + (1 + ping_pong * 0.3) * (store + function) + exchange + shared * handover


def _configs(problem: Problem) -> Iterator[tuple[Config, bool]]:
    """Each configuration that can compute the problem, and whether it may use stream-K."""
    k, promote = 128 // problem.itemsize, problem.promote
    backlog: Any = "backlog" if problem.out_itemsize <= 2 else None
    alone, sharing, split = (1, 1, 1), (1, 2, 1), (1, 1, 2)
    for cluster in alone, sharing:
        yield Config(128, 256, k, cluster, None if promote else backlog), True
        yield Config(256, 128, k, cluster, None if promote else backlog), False
        yield Config(128, 192, k, cluster, None if promote else backlog), True
        if not promote:
            yield Config(192, 192, k, cluster), False
            yield Config(128, 192, k, cluster, "ping-pong"), False
            yield Config(128, 128, k, cluster, "ping-pong"), False
    for m, n in (128, 224), (128, 160), (192, 128), (128, 128), (128, 96), (192, 64), (128, 64):
        if not promote or m * n <= 128 * 160:
            yield Config(m, n, k, alone, backlog), n in (64, 128)
    for m, n in (64, 256), (64, 192), (64, 128), (64, 96):
        yield Config(m, n, k), False
    for m, n in (128, 128), (128, 64), (64, 128):
        yield Config(m, n, k, split), m == 128
    for m, n in (64, 64), (64, 32):
        yield Config(m, n, 2 * k), True
    yield Config(64, 64, 2 * k, split), True
    for m, n in (64, 16), (64, 32), (128, 16), (128, 32), (128, 64), (128, 96):
        yield Config(m, n, 2 * k if n < 64 else k, swap=True), m == 64
        if m == 64:
            yield Config(m, n, 2 * k, split, swap=True), False


def candidates(problem: Problem, gpu: Gpu) -> list[list[Choice]]:
    """The choices, grouped by the kernel that they run."""
    kernels = []
    for config, stream_k in _configs(problem):
        config = replace(config, promote=problem.promote, blocks=gpu.multiprocessors)
        kernels.append([Choice(config)])
        if stream_k:
            kernels.append([Choice(config, parts) for parts in (2, 3, 4, 6, 8, 16)])
    return kernels


@functools.lru_cache(maxsize=1024)
def _shortlist(problem: Problem, gpu: Gpu) -> list[Choice]:
    """The few kernels that together come closest to the best for every M."""
    sizes = replace(problem, m=numpy.geomspace(8, 16384, 67).round())
    kernels = candidates(problem, gpu)
    times = numpy.array([numpy.min([estimate(c, sizes, gpu) for c in k], 0) for k in kernels])
    losses, chosen = (times / times.min(0)) ** 4, set()
    best = numpy.full(len(sizes.m), math.inf)
    for _ in range(MAX_KERNELS):
        chosen.add(pick := int(numpy.minimum(losses, best).sum(1).argmin()))
        best = numpy.minimum(losses[pick], best)
    return [choice for kernel in sorted(chosen) for choice in kernels[kernel]]


def choose(problem: Problem, gpu: Gpu) -> Choice:
    return min(_shortlist(replace(problem, m=0), gpu), key=lambda c: estimate(c, problem, gpu))
