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

Tiles = Iterator[tuple[Config, bool]]

_PARTS = (2, 3, 4, 5, 6, 7, 8, 12, 16)
_SHARE_A, _SHARE_B, _SPLIT = (1, 2, 1), (2, 1, 1), (1, 1, 2)


def _spread(least: int, most: int, count: int, unit: int = 8) -> Any:
    return numpy.ceil(numpy.geomspace(least, most, count) / unit) * unit


def _ladder(*groups: tuple[Any, float]) -> Any:
    """Values of M to plan for, and under each how much it counts."""
    return numpy.array([(size, weight) for sizes, weight in groups for size in sizes], float).T


_POWERS = 2 ** numpy.arange(3, 15)
_TOKENS = _ladder(
    (_POWERS[:2], 18),
    (_POWERS[2:], 5),
    ([*3 * _POWERS[5:10], *5 * _POWERS[5:9]], 1.6),
    ([*_spread(20, 190, 10), *_spread(200, 8000, 128), *_spread(8500, 16000, 8)], 1),
)
# A weight's gradient, whose M is the width of a layer.
_WIDTHS = _ladder((_spread(100, 32000, 128, unit=128), 1), (_spread(20, 16000, 12), 1))


def _family(m: int, widths: Iterable[int], streamed: Iterable[int] = (), **options: Any) -> Tiles:
    """Tiles that differ in width. Those that are `streamed` have a stream-K kernel too."""
    for n in widths:
        lines = 2 if m == 64 and n <= 64 else 1  # A step of so small a tile would be too short.
        yield Config(m, n, lines * LINE, **options), n in streamed


def _tiles() -> Tiles:
    """The configurations, for elements of one byte."""
    backlog: dict[str, Any] = {"overlap": "backlog"}
    yield from _family(128, (256, 208, 176, 128, 80, 64), [256], **backlog)
    yield from _family(192, (192, 160, 144, 128), **backlog)
    yield from _family(256, [160])
    yield from _family(64, [256], **backlog)
    yield from _family(64, (160, 128, 64, 48, 32), [64])
    # Blocks that start in order, for a long K.
    yield from _family(128, (256, 192, 128, 112, 96, 80, 64), (128, 64), pdl=False, **backlog)
    yield from _family(192, (192, 128), pdl=False, **backlog)
    yield from _family(128, [128], pdl=False, overlap="ping-pong")
    yield from _family(64, (192, 128, 64), (128, 64), pdl=False)
    # Multicast, for many rounds or for rows that start between cache lines.
    yield from _family(128, (256, 224, 160, 144, 128), (256, 128), cluster=_SHARE_A, **backlog)
    yield from _family(192, (192, 128), cluster=_SHARE_A, **backlog)
    yield from _family(256, [160], cluster=_SHARE_A)
    yield from _family(128, (192, 128), cluster=_SHARE_A, overlap="ping-pong")
    yield from _family(64, [192], cluster=_SHARE_A)
    yield from _family(128, [256], cluster=_SHARE_B, **backlog)
    yield from _family(256, [128], cluster=_SHARE_B, **backlog)
    yield from _family(64, [64], cluster=_SHARE_B)
    yield from _family(128, (128, 64), (128, 64), cluster=(1, 4, 1), **backlog)
    yield from _family(128, [128], cluster=(2, 2, 1), **backlog)
    yield from _family(64, [64], [64], cluster=(2, 2, 1))
    # The transposed product, whose narrow side fits M closely.
    yield from _family(192, (176, 96), swap=True)
    yield from _family(128, (224, 144), swap=True)
    yield from _family(128, (176, 96), [96], swap=True, pdl=False)
    yield from _family(64, [96], swap=True, pdl=False)
    yield from _family(64, [160], swap=True)
    # A small M.
    yield from _family(128, (80, 64), cluster=_SPLIT)
    yield from _family(64, (32, 16), [16], swap=True, half=True)
    yield from _family(64, (32, 16), swap=True, half=True, cluster=_SPLIT)


def _adapted(config: Config, problem: Problem, gpu: Gpu) -> Config | None:
    """The configuration for this problem, unless its registers or its stores would not do."""
    sums = config.m * config.n // config.team.math.threads
    # Small tiles wait for memory, so they can afford to be accurate.
    promote = problem.promote or (problem.float8 and config.m * config.n <= 8192)
    ping_pong, wide = config.overlap == "ping-pong", config.m > 64 and config.n > 128
    if promote and (sums > 128 or ping_pong or config.m == 192 or 192 < config.n < 256):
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
    blocks = gpu.multiprocessors
    if math.prod(config.cluster) == 4:  # These find room on only 120 of 132 SMs.
        blocks = blocks * 10 // 11
    if blocks < math.prod(config.cluster):
        return None
    return replace(config, overlap=overlap, promote=promote, trim=trim, blocks=blocks)


def candidates(problem: Problem, gpu: Gpu) -> list[list[Choice]]:
    """The choices for a problem of this kind, grouped by the kernel that they run."""
    kernels = []
    for tile, stream_k in _tiles():
        if config := _adapted(replace(tile, k=tile.k // problem.itemsize), problem, gpu):
            kernels.append([Choice(config)])
            kernels += [[Choice(config, parts) for parts in _PARTS]] * stream_k
    return kernels


def fastest_of(tiles: Iterable[Config], problem: Problem, gpu: Gpu) -> Config:
    """For another kernel on the GEMM's main loop, which has a short list of its own."""
    choices = [Choice(config) for tile in tiles if (config := _adapted(tile, problem, gpu))]
    return choices[int(Model(choices).nanoseconds(problem, gpu).argmin())].config


def _sized(problem: Problem, size: Any, transposed: bool) -> Problem:
    """The problem with another M, or with another N if it is the transpose of the user's."""
    pitches = list(problem.pitches)
    if not problem.k_major[transposed]:
        pitches[transposed] = size * problem.itemsize % LINE
    sizes = {"n" if transposed else "m": size}
    return replace(problem, **sizes, pitches=(pitches[0], pitches[1]))


@functools.lru_cache(maxsize=1024)
def _shortlist(problem: Problem, gpu: Gpu, transposed: bool) -> tuple[list[Choice], Model]:
    """The choices of the few kernels that together come closest to the best for every M.

    With the kernels that pack operands, and that for a single row, they make a dozen at most.
    """
    kernels = candidates(problem, gpu)
    model = Model([choice for kernel in kernels for choice in kernel])
    sizes, weights = _TOKENS if any(problem.k_major) else _WIDTHS
    times = model.nanoseconds(_sized(problem, sizes, transposed), gpu)
    times = numpy.minimum.reduceat(times, numpy.cumsum([0, *map(len, kernels[:-1])]))
    losses = weights * (times / times.min(0)) ** 24  # The worst cases count most.
    count = 11 if problem.k_major[transposed] else 9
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
    for packs in itertools.product(*([False, True][: 1 + bool(each)] for each in problem.pitches)):
        a, b = (0 if packed else was for was, packed in zip(problem.pitches, packs, strict=True))
        times = model.nanoseconds(replace(problem, pitches=(a, b)), gpu)
        total = times.min() + packing_nanoseconds(problem, packs, gpu)
        options.append((total, choices[int(times.argmin())], packs))
    return min(options, key=lambda option: option[0])[1:]
