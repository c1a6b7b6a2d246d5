"""Which configuration of the GEMM a product gets: the one with the lowest estimated time."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy

from tilekit.kernels.tiling import Config
from tilekit.ops.costs import LINE, Choice, Gpu, Model, Problem, packing_nanoseconds

_PARTS = (2, 3, 4, 5, 6, 7, 8, 12, 16)
_SHARE_A, _SPLIT = (1, 2, 1), (1, 1, 2)

# Values of M to plan for: round ones count more, and those of decoding most.
_POWERS = 2.0 ** numpy.arange(3, 15)
_RAGGED = numpy.concatenate([numpy.geomspace(12, 200, 16), numpy.geomspace(200, 16000, 96)])
_LADDER = numpy.concatenate(
    [*[_POWERS] * 3, *[_POWERS[:2]] * 16, 3 * _POWERS[5:10], 5 * _POWERS[5:9], _RAGGED // 8 * 8 + 8]
)


def _tiles(k: int) -> Iterator[tuple[Config, bool]]:
    """The configurations, for `k` elements to a cache line, and whether each has stream-K too."""
    for cluster in (1, 1, 1), _SHARE_A:
        yield Config(128, 256, k, cluster, "backlog"), True
        yield Config(192, 192, k, cluster, "backlog"), False
        yield Config(128, 192, k, cluster, "ping-pong"), False
        yield Config(128, 128, k, cluster, "ping-pong"), False
    for n in 224, 192, 176, 160, 144, 128, 112, 96, 80, 64:
        yield Config(128, n, k, overlap="backlog"), n % 64 == 0
    yield Config(256, 160, k), False
    for n in 128, 96:
        yield Config(192, n, k, overlap="backlog"), n == 128
    for n in 256, 192, 160, 128, 96, 80, 64, 32:
        yield Config(64, n, k if n > 64 else 2 * k), n == 64
    for m, n in (128, 112), (64, 192), (64, 128), (64, 96):
        yield Config(m, n, k, _SHARE_A), False
    for m, n in (128, 160), (128, 128), (128, 96), (128, 80), (128, 64), (64, 64):
        yield Config(m, n, k if m > 64 else 2 * k, _SPLIT), n >= 128
    for m, n in (128, 224), (128, 160), (128, 96), (64, 160), (192, 96):
        yield Config(m, n, k, swap=True), False
    for n, cluster in itertools.product((16, 32), ((1, 1, 1), _SPLIT)):
        yield Config(64, n, 2 * k, cluster, swap=True, half=True), n == 16 and cluster != _SPLIT


def _adapted(config: Config, problem: Problem, gpu: Gpu) -> Config | None:
    """The configuration for this problem, unless its registers or its stores would not do."""
    sums = config.m * config.n // config.team.math.threads
    # Small tiles wait for memory, so they can afford to be accurate.
    promote = problem.promote or (problem.float8 and config.m * config.n <= 8192)
    ping_pong, wide = config.overlap == "ping-pong", config.m > 64 and config.n > 128
    if promote and (sums > 128 or ping_pong or config.m == 192 or config.n == 224):
        return None
    if sums > 160 and (problem.crowded or problem.float8):
        return None
    if wide and config.n % 128 and not problem.aligned_output:
        return None
    no_room = problem.out_itemsize > 2 or problem.crowded or promote
    no_room = no_room or (config.m == 192 and problem.epilogue > 0)
    overlap = None if no_room and not ping_pong else config.overlap
    # Trimming costs the largest tile 1%, and its twin that shares A serves ragged sizes.
    trim = (config.m, config.n) != (128, 256) or config.cluster == _SHARE_A
    return replace(config, overlap=overlap, promote=promote, trim=trim, blocks=gpu.multiprocessors)


def candidates(problem: Problem, gpu: Gpu) -> list[list[Choice]]:
    """The choices for a problem of this kind, grouped by the kernel that they run."""
    kernels = []
    for tile, stream_k in _tiles(LINE // problem.itemsize):
        if config := _adapted(tile, problem, gpu):
            kernels.append([Choice(config)])
            kernels += [[Choice(config, parts) for parts in _PARTS]] * stream_k
    return kernels


def fastest_of(tiles: Iterable[Config], problem: Problem, gpu: Gpu) -> Config:
    """For another kernel on the GEMM's main loop, which has a short list of its own."""
    choices = [Choice(config) for tile in tiles if (config := _adapted(tile, problem, gpu))]
    return choices[int(Model(choices).nanoseconds(problem, gpu).argmin())].config


def _sized(problem: Problem, size: Any, transposed: bool) -> Problem:
    """The problem with another M, or with another N if it is the transpose of the user's."""
    misaligned = list(problem.misaligned)
    if not problem.k_major[transposed]:
        misaligned[transposed] = size * problem.itemsize % LINE > 0
    sizes = {"n" if transposed else "m": size}
    return replace(problem, **sizes, misaligned=(misaligned[0], misaligned[1]))


@functools.lru_cache(maxsize=1024)
def _shortlist(problem: Problem, gpu: Gpu, transposed: bool) -> tuple[list[Choice], Model]:
    """The choices of the few kernels that together come closest to the best for every M.

    With the kernels that pack operands, and that for a single row, they make a dozen at most.
    """
    kernels = candidates(problem, gpu)
    model = Model([choice for kernel in kernels for choice in kernel])
    times = model.nanoseconds(_sized(problem, _LADDER, transposed), gpu)
    times = numpy.minimum.reduceat(times, numpy.cumsum([0, *map(len, kernels[:-1])]))
    losses, count = (times / times.min(0)) ** 12, 11 if problem.k_major[transposed] else 9
    chosen: deque[int] = deque(maxlen=count - 1)
    for _ in range(3 * count):  # Each pick is made again, twice, in the light of the others.
        others = list(chosen)
        best = losses[others].min(0, initial=math.inf)
        chosen.append(pick := int(numpy.minimum(losses, best).sum(1).argmin()))
    choices = [choice for kernel in sorted({*others, pick}) for choice in kernels[kernel]]
    return choices, Model(choices)


def choose(problem: Problem, gpu: Gpu, transposed: bool = False) -> tuple[Choice, tuple[bool, ...]]:
    """The fastest choice, and for each operand whether to copy it into aligned rows first."""
    choices, model = _shortlist(_sized(problem, 0, transposed), gpu, transposed)
    options = []
    for packs in itertools.product(*([False, True][: 1 + each] for each in problem.misaligned)):
        a, b = (was and not packed for was, packed in zip(problem.misaligned, packs, strict=True))
        times = model.nanoseconds(replace(problem, misaligned=(a, b)), gpu)
        total = times.min() + packing_nanoseconds(problem, packs, gpu)
        options.append((total, choices[int(times.argmin())], packs))
    return min(options, key=lambda option: option[0])[1:]
