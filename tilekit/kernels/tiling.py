"""How a GEMM, or a chain of two, is cut up among blocks and warps."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from cutlass import cute

import tilekit as tk
from tilekit import tma

BAND_ROWS = 2048
"""With so many rows to a band, the tiles in flight form about a square."""

_SM_BYTES = 228 * 1024
_OTHER_BYTES = 2048  # Of each block: the driver's, and barriers.
MAX_STAGES = 8
_BUDGETS = {8: (232, 40), 12: (160, 32)}  # By the warps that multiply: theirs, and the loader's.


@dataclass(frozen=True)
class Config:
    """The shape of the work that one block does."""

    m: int = 128
    n: int = 256
    k: int = 64
    cluster: tuple[int, int, int] = (1, 1, 1)
    """Blocks along M, which share B; along N, which share A; and along K, which add their sums."""
    overlap: Literal["backlog", "ping-pong"] | None = None
    """On Hopper: how a tile's epilogue runs beside the next tile's MMAs."""
    swap: bool = False
    """Whether to compute c.T = b.T @ a.T, since only a tile's second axis can be narrow."""
    promote: bool = False
    """As for `mma.Accumulator`."""
    pair: bool = False
    """On Blackwell: the two blocks multiply as one, and each holds half of B."""
    trim: bool = False
    """Whether operands go through a `tma.TrimmedMap`, which suits ragged tiles."""
    half: bool = False
    """Whether to leave half of an SM's memory free, for the next kernel's block to start in."""
    pdl: bool = True
    """Whether blocks may start early. They then land on whichever SMs fall free, and not in order,
    so fewer of their requests to L2 merge."""
    stages: int | None = None
    """By default, as many as fit."""
    blocks: int | None = None
    """The most blocks to launch: by default, one for each SM."""

    @property
    def team(self) -> tk.Team:
        copies = 2 if self.overlap == "ping-pong" else 1
        warps = 4 if copies > 1 else 8 if self.m % 128 == 0 else self.m // 16
        most, few = _BUDGETS.get(warps * copies, (None, None))
        math = tk.Role(warps, most, copies=copies)
        return tk.Team(math=math, load=tk.Role(1, few), issue=tk.Role(1, few))

    @property
    def stored(self) -> tuple[int, int]:
        """The part of a tile that each block finishes."""
        return self.m, self.n // self.cluster[2]

    @property
    def staggered(self) -> bool:
        """Whether warpgroups end the last tile in turn, so that its store overlaps MMAs."""
        return self.team.math.warps > 4 and self.stored[1] == self.n >= 128 and not self.promote

    @property
    def map(self) -> type[tma.Map]:
        """The kind of map for an operand."""
        return tma.TrimmedMap if self.trim else tma.Map

    @property
    def sharing_a(self) -> dict[str, Any]:
        """The options of the map of A that follow from the cluster."""
        return {"multicast": (1, self.cluster[1])}

    @property
    def sharing_b(self) -> dict[str, Any]:
        return {"multicast": self.cluster[0], "pair": self.pair}

    def buffers(self, stage_bytes: int, piece_bytes: int) -> tuple[int, int]:
        """The stages of the pipeline, and those of each warp's outbox, which gets what is left."""
        math = self.team.math
        inbox = 4 * math.copies * self.m * (self.n - self.stored[1])
        free = _SM_BYTES // (1 + self.half) - _OTHER_BYTES - inbox
        outbox = piece_bytes * math.all_copies.warps
        stages = self.stages or min((free - outbox) // stage_bytes, MAX_STAGES)
        return stages, min((free - stages * stage_bytes) // max(outbox, 1), 4)


def with_either_start(*configs: Config) -> list[Config]:
    """These, and twins that start in order. Clusters never do, so they get none."""
    return [*configs, *(replace(c, pdl=False) for c in configs if c.cluster == (1, 1, 1))]


@dataclass(frozen=True)
class ChainConfig:
    """A block takes `m` rows of `a`, and in each step `n` rows of `b` and columns of `c`."""

    m: int
    n: int
    width: int
    """Of `a`, and of the result."""
    stages: tuple[int, int, int] = (2, 2, 2)
    """For `a`, `b` and `c`."""
    outbox: bool = True
    """Whether there is room for one. If not, the result goes straight from registers."""

    @property
    def team(self) -> tk.Team:
        # Two accumulators and a softmax need 8 more registers than a GEMM, and `load` fewer.
        most, few = {**_BUDGETS, 8: (240, 24)}.get(self.m // 16, (None, None))
        return tk.Team(math=tk.Role(self.m // 16, most), load=tk.Role(1, few))

    def maps(self, *tensors: cute.Tensor) -> tuple[Any, ...]:
        """Those of `a`, `b`, `c` and the result, which have the same number of batch axes."""
        (a, b, c, out), batch = tensors, [None] * (cute.rank(tensors[0]) - 2)
        kind = tma.Map if out.iterator.alignment >= 16 else tma.UnalignedMap
        return (
            tma.Map(a, (*batch, self.m, self.width)),
            tma.Map(b, (*batch, self.n, self.width)),
            tma.Map(c, (*batch, self.width, self.n)),
            kind(out, (*batch, 16, 64)) if self.outbox else out,
        )
