"""Tiles of several tensors that land in one buffer, so that one MMA multiplies them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, cute

from tilekit import _dsl
from tilekit.errors import require
from tilekit.tile import Tile
from tilekit.tma.map import Box, Map


@dataclass(frozen=True, init=False)
class Stack:
    """Like maps, as one map for loads: its tile has the rows of each of theirs in turn.

    Their tiles are matrices, whose rows are contiguous and one span of the swizzle long.
    """

    maps: tuple[Map, ...]
    tile: Constexpr[Tile]
    sharers: Constexpr[int]
    pair: Constexpr[bool]

    def __init__(self, *maps: Map) -> None:
        require(
            maps
            and all(isinstance(each, Map) and not each.pair for each in maps)
            and len({(each.tile, each.multicast) for each in maps}) == 1,
            "tma.Stack: pass maps with one tile and one multicast, and none for a pair.",
        )
        part = maps[0].tile
        require(
            len(part.shape) == 2
            and (part.inner, part.span) == (1, part.shape[1])
            and part.nbytes % part.alignment == 0,
            f"tma.Stack: tiles of {part} cannot be stacked. They need a multiple of 8 rows, each "
            "contiguous and of 32, 64 or 128 bytes.",
        )
        tile = Tile(part.dtype, (len(maps) * part.shape[0], part.shape[1]), swizzle=part.swizzle)
        vars(self).update(maps=maps, tile=tile, sharers=maps[0].sharers, pair=False)

    def count(self, axis: int) -> Any:
        """How many tiles cover an axis of the first tensor."""
        return self.maps[0].count(axis)

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.tile, tuple(each[index] for each in self.maps))

    def prefetch(self) -> None:
        for each in self.maps:
            each.prefetch()


@dataclass(frozen=True)
class Boxes:
    """One tile of a `Stack`."""

    tile: Constexpr[Tile]
    boxes: tuple[Box, ...]

    def parts(self, buffer: cute.Tensor) -> Iterator[tuple[Box, cute.Tensor]]:
        """Each box, and its rows of the buffer."""
        self.tile.require_layout("tma.load", buffer)
        for i, box in enumerate(self.boxes):
            rows = cute.local_tile(buffer, box.map.tile.shape, (i, 0))
            yield box, _dsl.view(rows.iterator, rows.layout, self.tile.dtype)
