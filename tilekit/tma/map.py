"""A tensor map: what TMA must know to move tiles of one global tensor."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from cutlass import Constexpr, Int32, Uint32, cute

from tilekit import _dsl, analysis, checked, cluster, ptx, target, warp
from tilekit.errors import name_of, refusal, require
from tilekit.tile import Tile
from tilekit.tma.rules import GRANULE, check_tensor, choose_box, encoding, hardware_layout


@dataclass(frozen=True, init=False)
class Map:
    """A global tensor, cut into tiles. Make it in the launcher and pass it to the kernel.

    Args:
        tensor: Of rank 1 to 5, with one axis of stride 1.
        tile: An extent for each axis, or None where a tile takes a single index and drops the
            axis. A tile too large for one copy takes several.
        swizzle: As for `Tile`.
        multicast: The blocks of a cluster that load the same tile, each fetching a part for all:
            a count along x, or counts along (x, y).
        pair: On Blackwell, with `multicast=2`: each block keeps just the half that it fetches,
            along the tile's first axis, as the MMA of a pair wants its B.
        l2_promotion: The granularity, in bytes, with which loads fill L2.
        fill: What a load reads outside the tensor.

    `map[i, j]` is the tile with that index, and `map.at(row, column)` the one that starts at
    that element. The tensor's rules are checked while tracing where its type settles them, and
    otherwise on each call, before the launch.
    """

    descriptor: _dsl.TensorMap
    tensor: cute.Tensor
    tile: Constexpr[Tile]
    tile_axes: Constexpr[tuple[int, ...]]
    """The tensor's axis for each axis of the tile."""
    box: Constexpr[tuple[int, ...]]
    """The part of the tile that one copy moves."""
    multicast: Constexpr[tuple[int, int]]
    pair: Constexpr[bool]
    name: Constexpr[str]

    def __init__(
        self,
        tensor: cute.Tensor,
        tile: tuple[int | None, ...],
        *,
        swizzle: int | None = None,
        multicast: int | tuple[int, int] = 1,
        pair: bool = False,
        l2_promotion: Literal[0, 64, 128, 256] = 128,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        name = name_of(tensor, "the tensor")
        inner = check_tensor("tma.Map", name, tensor)
        require(
            isinstance(tile, tuple) and len(tile) == cute.rank(tensor),
            f"tma.Map: {name} has {cute.rank(tensor)} axes, so its tile needs as many "
            f"entries, not {tile}. Use None for an axis that the tile drops.",
        )
        require(
            tile[inner] is not None,
            f"tma.Map: the tile cannot drop axis {inner} of {name}, which is the contiguous one.",
        )
        axes = tuple(axis for axis, extent in enumerate(tile) if extent is not None)
        shape = tuple(extent for extent in tile if extent is not None)
        if pair:
            target.UMMA.require("tma.Map for a pair")
            require(
                multicast == 2 and shape[0] % 2 == 0,
                "tma.Map: `pair` needs `multicast=2`, and a tile whose first side is even.",
            )
            shape, multicast = (shape[0] // 2, *shape[1:]), 1
        layout = Tile(tensor.element_type, shape, swizzle=swizzle, inner=axes.index(inner))
        self._lay_out(name, tensor, layout, axes, multicast, pair)
        vars(self)["descriptor"] = self._encode(encoding("tma.Map", layout, l2_promotion, fill))

    def _encode(self, options: dict[str, Any]) -> Any:
        return self._describe(self.box, options)

    def _describe(self, sides: tuple[Any, ...], options: dict[str, Any]) -> _dsl.TensorMap:
        box = dict(zip(self.tile_axes, sides, strict=True))
        return _dsl.tiled_tensor_map(
            self.tensor.iterator,
            self.tile.dtype,
            *hardware_layout("tma.Map", self.name, self.tensor, self.order),
            [box.get(axis, 1) for axis in self.order],
            **options,
        )

    def _lay_out(
        self,
        name: str,
        tensor: cute.Tensor,
        layout: Tile,
        axes: tuple[int, ...],
        multicast: Any,
        pair: bool,
    ) -> None:
        sharers = multicast if isinstance(multicast, tuple) else (multicast, 1)
        require(
            len(sharers) == 2 and min(sharers) > 0 and math.prod(sharers) <= 16,
            f"tma.Map: `multicast` is {multicast}, but must count from 1 to 16 blocks.",
        )
        vars(self).update(
            tensor=tensor,
            tile=layout,
            tile_axes=axes,
            box=choose_box(layout, math.prod(sharers)),
            multicast=sharers,
            pair=pair,
            name=name,
        )

    def __repr__(self) -> str:
        return f"Map({self.tile})"

    @property
    def sharers(self) -> int:
        return math.prod(self.multicast)

    @property
    def inner(self) -> int:
        """The tensor's contiguous axis."""
        return self.tile_axes[self.tile.inner]

    @property
    def order(self) -> tuple[int, ...]:
        """The tensor's axes as the hardware lists them."""
        others = reversed(range(cute.rank(self.tensor)))
        return self.inner, *(axis for axis in others if axis != self.inner)

    @property
    def extents(self) -> tuple[Any, ...]:
        """The shape of the tensor that is cut into tiles."""
        return cute.wrap(self.tensor.shape)

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape of what one index names: a tile, or the two of a pair."""
        return self.tile.shape[0] * (1 + self.pair), *self.tile.shape[1:]

    def count(self, axis: int) -> Any:
        """How many tiles cover an axis of the tensor."""
        sides = dict(zip(self.tile_axes, self.sides, strict=True))
        last, side = self.extents[axis] - 1, sides.get(axis % len(self.extents), 1)
        return (
            last // side + 1 if isinstance(last, int) else Int32(Uint32(last) // Uint32(side) + 1)
        )

    def __getitem__(self, index: Any) -> "Box":
        return self.scaled(index, self.sides)

    def scaled(self, index: Any, shape: tuple[int, ...]) -> "Box":
        """The tile at the start of block `index`, if the tensor is cut into blocks of `shape`."""
        side = dict(zip(self.tile_axes, shape, strict=True))
        if checked.enabled():
            for axis, at in enumerate(self._coordinates(index)):
                self._ensure_index(axis, Int32(at), side.get(axis, 1))
        return Box(self, tuple(i * side.get(a, 1) for a, i in enumerate(self._coordinates(index))))

    def _ensure_index(self, axis: int, index: Int32, side: int) -> None:
        """A cluster's last blocks may be past the end. For anything else outside, there is `at`."""
        count = (Int32(self.extents[axis]) - 1) // side + 1
        checked.ensure(
            lambda: (index >= 0) & (index < count + cluster.size() - 1),
            f"tma.Map: index {{}} is outside the {{}} tiles that axis {axis} of {self.name} has",
            *(index, count),
        )

    def at(self, *coordinates: Any) -> "Box":
        """The tile whose first element has these coordinates. They may lie outside the tensor."""
        start, elements = self._coordinates(coordinates)[self.inner], GRANULE // self.tile.itemsize
        rule = f"on axis {self.inner} of {self.name} must start at a multiple of {elements}"
        if analysis.never_multiple(start, elements):
            raise refusal(
                f"tma.Map.at: a tile {rule} elements ({GRANULE} bytes), not at "
                f"{start if isinstance(start, int) else 'this offset'}. "
                "Round the start down and skip the extra elements, or use ldst."
            )
        if not isinstance(start, int):
            checked.ensure(
                lambda: start & (elements - 1) == 0, f"a tile {rule}, not at {{}}", start
            )
        return Box(self, coordinates)

    def _coordinates(self, index: Any) -> tuple[Any, ...]:
        index, rank = cute.wrap(index), len(self.extents)
        require(
            len(index) == rank and all(map(cute.is_integer, index)),
            f"tma.Map: {self.name} has {rank} axes, so it takes {rank} integers, not {index}.",
        )
        return tuple(index)

    def bytes_from(self, origin: tuple[Any, ...]) -> Any:
        """How many land when the tile that starts at `origin` is loaded."""
        return self.tile.nbytes

    def has_copy_from(self, origin: tuple[Any, ...]) -> Any:
        """Whether a load makes the copy that starts at `origin`."""
        return True

    def operands(self, origin: tuple[Any, ...]) -> tuple[str, str, ptx.At, list[Any]]:
        """For a copy that starts at `origin`: its rank and mode, its address and its offsets."""
        coordinates = [Int32(origin[axis]) for axis in self.order]
        return f"{len(origin)}d", "tile", ptx.At(self.descriptor.address(), coordinates), []

    def prefetch(self) -> None:
        """Fetch the descriptor ahead of its first use. A warp calls. PTX: `prefetch.tensormap`."""
        pred = warp.elect("tma.Map.prefetch")
        ptx.emit("prefetch.tensormap", ptx.At(self.descriptor.address()), pred=pred)


@dataclass(frozen=True)
class Box:
    """One tile of a mapped tensor: what `map[...]` and `map.at(...)` give."""

    map: Map
    origin: tuple[Any, ...]

    def moved(self, offsets: Any) -> "Box":
        """The same, shifted along the tile's axes."""
        shift = dict(zip(self.map.tile_axes, offsets, strict=True))
        return Box(self.map, tuple(start + shift.get(a, 0) for a, start in enumerate(self.origin)))
